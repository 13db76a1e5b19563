"""Measure the residual z drift after correction, on simulated 3D tables that also drift by 250 nm laterally.

python benchmarks/drift_z.py [SEEDS]
"""

import sys
import time

import numpy as np

from streamloc import Localizations
from streamloc.analysis.drift.tracker import estimate_drift
from streamloc.simulation.structures import STRUCTURES

FIELD_SIZE_NM, FRAMES, PRECISION_NM, Z_PRECISION_NM = 12_800.0, 4000, 8, 20
SAMPLES = {  # structure, thickness in nm, blinks per frame, bead count, blinks per burst
    "filaments": ("filaments", 700, 8, 0, 1),
    "pores": ("pores", 300, 8, 0, 1),
    "cell, bursts": ("cell", 700, 8, 0, 5),
    "cell, sparse": ("cell", 700, 1, 0, 1),
    "flat, uniform": ("uniform", 0, 8, 0, 1),
    "cloud": ("uniform", 700, 8, 0, 1),
    "cloud, 1 bead": ("uniform", 700, 8, 1, 1),
}


def make_drift_paths(rng):
    t = np.linspace(0, 1, FRAMES)
    walk = np.cumsum(rng.normal(size=FRAMES)) * 40 / np.sqrt(FRAMES)
    return {
        "still": 0 * t,
        "creep": 150 * np.expm1(-3 * t),
        "fast": 600 * t,
        "swing": 50 * np.sin(25 * t),
        "walk": walk - walk[0],
        "jump": 30 * t + 300 * (t > 0.6),
    }


def make_drift_free_table(rng, structure, thickness_nm, blinks_per_frame, bead_count, burst_length):
    """Return a 3D table with lateral drift but no z drift. Blinks last 2 frames on average."""
    molecule_count = FRAMES * blinks_per_frame // burst_length
    sites = STRUCTURES[structure](rng, molecule_count, (FIELD_SIZE_NM, FIELD_SIZE_NM))
    sites = np.c_[
        sites["position"].real,
        sites["position"].imag,
        thickness_nm * (sites["z_fraction"] - 0.5) + sites["z_offset_nm"],
    ]
    starts = np.repeat(rng.integers(FRAMES, size=molecule_count), burst_length)
    starts += rng.geometric(1 / 30, molecule_count * burst_length)
    lengths = rng.geometric(0.5, len(starts))
    frame = (np.repeat(starts - lengths.cumsum(), lengths) + np.arange(lengths.sum())) % FRAMES
    error_scales = np.r_[rng.lognormal(0, 0.3, len(frame)), np.full(bead_count * FRAMES, 0.25)]
    frame = np.r_[frame, np.tile(np.arange(FRAMES), bead_count)]
    bead_positions = np.repeat(rng.random((bead_count, 3)) * (FIELD_SIZE_NM, FIELD_SIZE_NM, 0), FRAMES, axis=0)
    positions = np.r_[np.repeat(np.repeat(sites, burst_length, axis=0), lengths, axis=0), bead_positions]
    x, y, z = rng.normal(positions, np.outer(error_scales, (PRECISION_NM, PRECISION_NM, Z_PRECISION_NM))).T
    columns = {"frame": frame, "x_nm": x + 200 * frame / FRAMES, "y_nm": y + 150 * (frame / FRAMES) ** 2, "z_nm": z}
    columns |= {"precision_nm": PRECISION_NM * error_scales, "z_precision_nm": Z_PRECISION_NM * error_scales}
    return Localizations(columns)[np.argsort(frame)]


def main(seed_count):
    print("Residual z RMS in nm, maximum over seeds. - not corrected")
    print(f"{'':16}", *(f"{name:>9}" for name in make_drift_paths(np.random.default_rng())), " µs per row")
    for name, sample in SAMPLES.items():
        results, costs = {}, []
        for seed in range(seed_count):
            table = make_drift_free_table(rng := np.random.default_rng(seed), *sample)
            for path_name, path in make_drift_paths(rng).items():
                started = time.process_time()
                drift = estimate_drift(Localizations(table.columns | {"z_nm": table["z_nm"] + path[table["frame"]]}))
                costs.append(1e6 * (time.process_time() - started) / len(table))
                estimated = drift.at(np.arange(FRAMES))[:, 2]
                results.setdefault(path_name, []).append((np.std(estimated - path), " " if estimated.any() else "-"))
        cells = (f"{residual_nm:8.1f}{mark}" for residual_nm, mark in map(max, results.values()))
        print(f"{name:16}", *cells, f"{np.median(costs):8.2f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
