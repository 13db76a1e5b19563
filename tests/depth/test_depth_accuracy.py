"""Compare 3D fits with the ground truth, and with the Cramér-Rao bound (CRLB) of the simulator's PSF."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import streamloc
from streamloc import Localizations
from streamloc.simulation import crlb, draw

MODELS = ["astigmatic", "spline", "biplane", "double-helix", "dipole"]
DEPTH_COUNT, FRAME_COUNT = 7, 490
# Emitters are in every frame, or in every third. In every frame, their wide spots keep the same regions illuminated.
FRAME_STEPS = {"continuous": 1, "intermittent": 3}
# A Gaussian does not model the sharp edges of a defocused spot, which carry much of the information on z.
MAX_CRLB_RATIOS = dict.fromkeys(MODELS, 1.15) | {"astigmatic": 1.3}
MIRROR_FAULT = "0.3% of dipoles are fitted with the opposite tilt, about 100 nm from their position"


class DepthSample(NamedTuple):
    """The localizations at one depth."""

    found: Localizations
    errors: dict[str, np.ndarray]
    bounds: dict[str, float]
    has_correct_tilt: np.ndarray  # all True unless the emitters are dipoles


class Measurement(NamedTuple):
    truth_count: int
    row_count: int
    photon_ratio: float  # mean fitted photons ÷ true photons
    samples: list[DepthSample]


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def mark_xfail(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason))


def list_cases(faults):
    """Return every (model, activity) pair. Those in `faults` are expected to fail, for the reason given there."""
    cases = [(model, activity) for model in MODELS for activity in FRAME_STEPS]
    return [mark_xfail(*case, reason=faults[case]) if case in faults else case for case in cases]


def compute_crlb_ratio(samples, name, *, correct_tilt_only=False):
    """Return the standard deviation of column `name` ÷ its CRLB, as an RMS over the depths."""
    return compute_rms(
        [
            sample.errors[name][sample.has_correct_tilt | (not correct_tilt_only)].std() / sample.bounds[name]
            for sample in samples
        ]
    )


@pytest.fixture(scope="module")
def measure_isolated(get_setup, match_to_truth):
    @cache
    def measure(model, activity):
        """Localize isolated emitters at `DEPTH_COUNT` depths across the usable z range."""
        setup, depth_indices = get_setup(model), np.arange(4 * FRAME_COUNT) % DEPTH_COUNT
        parameters = {"z_nm": setup.sample_depths(DEPTH_COUNT)}
        if model == "dipole":
            parameters["polar_deg"] = np.array([20, 45, 75, 60, 30, 70, 50])
            parameters["azimuth_deg"] = 10 + 50 * np.arange(DEPTH_COUNT)
        columns = {name: values[depth_indices].reshape(-1, 4) for name, values in parameters.items()}
        frames, truth = setup.draw_isolated(FRAME_COUNT, frame_step=FRAME_STEPS[activity], **columns)
        table = setup.localize(frames)
        found, matched = match_to_truth(table, truth)

        samples = []
        for index in range(DEPTH_COUNT):
            rows = matched["molecule"] % DEPTH_COUNT == index
            bounds = crlb(setup.scene, **{name: float(values[index]) for name, values in parameters.items()})
            errors = {name: found[name][rows] - matched[name][rows] for name in bounds.keys() - {"background"}}
            has_correct_tilt = np.ones(rows.sum(), bool)
            if model == "dipole":
                errors["azimuth_deg"] = (errors["azimuth_deg"] + 180) % 360 - 180
                has_correct_tilt &= abs(errors["azimuth_deg"]) < 45
                has_correct_tilt &= abs(errors["polar_deg"]) < 5 * bounds["polar_deg"]
            samples.append(DepthSample(found[rows], errors, bounds, has_correct_tilt))
        return Measurement(len(truth), len(table), found["photons"].mean() / matched["photons"].mean(), samples)

    return measure


@pytest.mark.parametrize(("model", "activity"), list_cases({}))
def test_isolated_emitters_are_found_with_unbiased_z_and_correct_precisions(measure_isolated, model, activity):
    truth_count, row_count, _, samples = measure_isolated(model, activity)
    assert sum(len(sample.found) for sample in samples) > 0.99 * truth_count and row_count < 1.01 * truth_count
    assert sum(np.count_nonzero(~sample.has_correct_tilt) for sample in samples) < 0.01 * truth_count
    for sample in samples:
        z_errors = sample.errors["z_nm"]
        assert abs(z_errors.mean()) < 10
        assert z_errors.std() / compute_rms(sample.found["z_precision_nm"]) == pytest.approx(1, abs=0.2)
    x_scores = np.concatenate([sample.errors["x_nm"] / sample.found["precision_nm"] for sample in samples])
    assert compute_rms(x_scores) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("model", "activity"),
    list_cases({("dipole", activity): f"{MIRROR_FAULT}: lateral scatter is 1.3 × CRLB" for activity in FRAME_STEPS}),
)
def test_position_scatter_reaches_crlb(measure_isolated, model, activity):
    samples = measure_isolated(model, activity).samples
    for name in samples[0].errors.keys() - {"photons"}:
        assert 0.95 < compute_crlb_ratio(samples, name) < MAX_CRLB_RATIOS[model], name


@pytest.mark.parametrize(
    ("model", "activity"),
    list_cases({("dipole", "intermittent"): f"{MIRROR_FAULT}: relative photon scatter is 1.17 × CRLB"}),
)
def test_relative_photon_scatter_reaches_crlb(measure_isolated, model, activity):
    measurement = measure_isolated(model, activity)
    ratio = compute_crlb_ratio(measurement.samples, "photons") / measurement.photon_ratio
    assert 0.95 < ratio < MAX_CRLB_RATIOS[model]


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="photons outside the calibration's image are not counted: 8 to 9% too few, or 19% for the double helix",
)
@pytest.mark.parametrize("model", MODELS)
def test_photon_count_is_unbiased(measure_isolated, model):
    assert measure_isolated(model, "continuous").photon_ratio == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("activity", FRAME_STEPS)
def test_dipoles_with_correct_tilt_reach_crlb(measure_isolated, activity):
    measurement = measure_isolated("dipole", activity)
    samples = measurement.samples
    ratios = {name: compute_crlb_ratio(samples, name, correct_tilt_only=True) for name in samples[0].errors}
    ratios["photons"] /= measurement.photon_ratio
    assert {name: ratio for name, ratio in ratios.items() if not 0.95 < ratio < MAX_CRLB_RATIOS["dipole"]} == {}


def test_dipole_model_removes_lateral_bias_of_isotropic_fit(get_setup, match_to_truth):
    setup = get_setup("dipole")
    frames, truth = setup.draw_isolated(50, z_nm=200, polar_deg=45, azimuth_deg=0)
    shifts = []
    for table in (streamloc.localize(frames, setup.scene.camera, overlaps="keep"), setup.localize(frames)):
        found, matched = match_to_truth(table, truth)
        assert len(found) > 0.9 * len(truth)
        shifts.append(np.mean(found["x_nm"] - matched["x_nm"]))
    assert shifts[0] > 30 and abs(shifts[1]) < 3
    axis_errors = np.hypot(found["polar_deg"] - 45, ((found["azimuth_deg"] + 180) % 360 - 180) * np.sqrt(0.5))
    assert compute_rms(axis_errors / found["angle_precision_deg"]) == pytest.approx(np.sqrt(2), rel=0.25)


@pytest.mark.parametrize("model", MODELS)
def test_multi_emitter_fit_resolves_overlapping_pairs(get_setup, match_to_truth, model):
    setup, rng = get_setup(model), np.random.default_rng(2)
    x, y, frame = setup.sample_positions(60)
    separation_nm = {"biplane": 300, "double-helix": 600, "dipole": 1100}.get(model, 500)
    offsets = separation_nm * np.exp(2j * np.pi * rng.random(x.shape))
    z = rng.uniform(*setup.sample_depths(4)[1:3], (60, 8))
    frames, truth = draw(setup.scene, np.c_[x, x + offsets.real], np.c_[y, y + offsets.imag], z_nm=z, frame=frame)
    resolved_fractions = {}
    for overlaps in ("fit", "keep"):
        found, matched = match_to_truth(table := setup.localize(frames, overlaps=overlaps), truth, 50)
        resolved_fractions[overlaps] = np.count_nonzero(abs(found["z_nm"] - matched["z_nm"]) < 70) / max(
            len(table), len(truth)
        )
    accepted_fraction = len(setup.localize(frames, overlaps="reject")) / len(truth)
    assert resolved_fractions["fit"] > max(0.85, resolved_fractions["keep"] + 0.1) and accepted_fraction < 0.3


def test_least_squares_spline_fit_reports_correct_z_precision(get_setup, match_to_truth):
    setup = get_setup("spline")
    frames, truth = setup.draw_isolated(200, z_nm=np.random.default_rng(3).uniform(-500, 500, (200, 4)))
    found, matched = match_to_truth(setup.localize(frames, method="least-squares"), truth)
    assert len(found) > 0.98 * len(truth)
    assert compute_rms((found["z_nm"] - matched["z_nm"]) / found["z_precision_nm"]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_dim_spots_have_uniform_z_and_subpixel_distributions(get_setup, model):
    setup, rng = get_setup(model), np.random.default_rng(4)
    table = setup.localize(setup.draw_isolated(1000, z_nm=rng.uniform(-500, 500, (1000, 4)), photons=1200)[0])
    for values, limits in ((table["z_nm"], (-400, 400)), (table["x_nm"] % 100, (0, 100))):
        counts = np.histogram(values, 40, limits)[0]
        assert counts.mean() > 70 and counts.var() < 1.8 * counts.mean()
