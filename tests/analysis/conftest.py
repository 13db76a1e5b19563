from itertools import pairwise

import numpy as np
import pytest

from streamloc import Localizations
from streamloc.simulation.structures import STRUCTURES


def _simulate_static_table(
    structure, frames=2000, rate=8, beads=0, on_frames=2, precision=6.0, spread=0.3, field_nm=10_000.0, seed=0
):
    """Return a drift-free table without simulating a movie. `blink` is the blink index, and is negative for beads."""
    rng = np.random.default_rng(seed)
    blink_count = int(frames * rate)
    sites = np.r_[
        STRUCTURES[structure](rng, blink_count, (field_nm, field_nm))["position"],
        field_nm * rng.random((beads, 2)) @ (1, 1j),
    ]
    lengths = rng.geometric(1 / on_frames, blink_count)
    frame = np.repeat(rng.integers(-10, frames, blink_count) - lengths.cumsum() + lengths, lengths) + np.arange(
        lengths.sum()
    )
    blink = np.r_[np.repeat(np.arange(blink_count), lengths), np.repeat(np.arange(-beads, 0), frames)]
    frame = np.r_[frame, np.tile(np.arange(frames), beads)]
    errors = np.where(blink < 0, 2, precision * rng.lognormal(0, spread, len(frame)))
    positions = sites[blink] + errors * (rng.normal(size=len(frame)) + 1j * rng.normal(size=len(frame)))
    columns = {"frame": frame, "x_nm": positions.real, "y_nm": positions.imag, "precision_nm": errors, "blink": blink}
    table = Localizations(columns | {"photons": 36_000 / errors**2})[(frame >= 0) & (frame < frames)]
    return table[np.argsort(table["frame"], kind="stable")]


@pytest.fixture(scope="session")
def make_static_table():
    return _simulate_static_table


@pytest.fixture(scope="session")
def split_into_chunks():
    def split_table(table, frame_count):
        boundaries = np.searchsorted(table["frame"], np.arange(0, table["frame"][-1] + frame_count + 1, frame_count))
        return [table[start:stop] for start, stop in pairwise(boundaries)]

    return split_table
