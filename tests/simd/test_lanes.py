import numba
import numpy as np
import pytest

from streamloc.simd import LANE_COUNT, clip, exp_of_negative, inlined, load, log, sqrt, store, where


@inlined
def evaluate_formulas(inputs, outputs):
    x = load(inputs, 0)
    store(outputs, 0, exp_of_negative(-abs(x)))
    store(outputs, 1, log(abs(x)))
    store(outputs, 2, clip(x, -1.0, 2.0))
    store(outputs, 3, where((x > 1.0) | ~(x >= -1.0), sqrt(abs(x)), 1 / x))


@numba.njit
def evaluate_vectorized(inputs, outputs):
    evaluate_formulas(inputs, outputs)


@numba.njit
def evaluate_per_lane(inputs, outputs):
    for lane in range(LANE_COUNT):
        evaluate_formulas(inputs[:, lane], outputs[:, lane])


@pytest.mark.parametrize("evaluate", [evaluate_formulas, evaluate_vectorized, evaluate_per_lane])
def test_python_vector_and_scalar_modes_match_numpy(evaluate):
    outputs = np.empty((4, LANE_COUNT), np.float32)
    values = np.geomspace(1e-6, 29, 50 * LANE_COUNT) * np.resize([1, -1], 50 * LANE_COUNT)
    for x in values.astype("f4").reshape(-1, LANE_COUNT):
        evaluate(x[None], outputs)
        expected = [np.exp(-abs(x)), np.log(abs(x)), x.clip(-1, 2), np.where(abs(x) > 1, np.sqrt(abs(x)), 1 / x)]
        np.testing.assert_allclose(outputs, expected, rtol=1e-5)


def test_clip_maps_nan_to_lower_bound():
    outputs = np.empty((4, LANE_COUNT), np.float32)
    evaluate_vectorized(np.full((1, LANE_COUNT), np.nan, np.float32), outputs)
    assert (outputs[2] == -1).all()
