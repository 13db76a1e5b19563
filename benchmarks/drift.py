"""Measure the residual drift after correction, and the CPU cost, on simulated tables of several structures and drifts.

python benchmarks/drift.py [SEEDS]
"""

import sys
import time

import numpy as np

from streamloc import Localizations
from streamloc.analysis.drift.tracker import estimate_drift
from streamloc.simulation.structures import STRUCTURES

FIELD_SIZE_NM = 12_800.0
SAMPLES = {  # structure, frame count, blinks per frame, bead count, blinks per burst
    "filaments": ("filaments", 4000, 8, 0, 1),
    "pores": ("pores", 4000, 8, 0, 1),
    "cell, bursts": ("cell", 4000, 8, 0, 5),
    "cell, sparse": ("cell", 4000, 1, 0, 1),
    "cell, short": ("cell", 200, 15, 0, 1),
    "cell, long": ("cell", 20_000, 30, 0, 1),
    "uniform": ("uniform", 4000, 8, 0, 1),
    "uniform, bursts": ("uniform", 4000, 8, 0, 5),
    "uniform, 1 bead": ("uniform", 4000, 8, 1, 1),
    "cell, 3 beads": ("cell", 4000, 8, 3, 1),
}


def make_drift_paths(frame_count, rng):
    t = np.linspace(0, 1, frame_count)
    walk = np.cumsum(rng.normal(size=frame_count) + 1j * rng.normal(size=frame_count)) * 20 / np.sqrt(frame_count)
    return {
        "still": 0j * t,
        "5 nm": 5 * t + 0j,
        "creep": 200 * t - 150j * np.expm1(-4 * t),
        "fast": 1500 * t + 500j * t**2,
        "swing": 40 * np.sin(25 * t) + 30j * t,
        "walk": walk - walk[0],
        "30 nm step": 50 * t + 30j * (t > 0.4),
        "2 µm jump": 50 * t + (1600 - 1200j) * (t > 0.6),
    }


def make_drift_free_blinks(rng, structure, frame_count, blinks_per_frame, bead_count, burst_length):
    """Return the frames, complex positions and precisions of blinks that last 2 frames on average."""
    molecule_count = frame_count * blinks_per_frame // burst_length
    sites = np.repeat(
        STRUCTURES[structure](rng, molecule_count, (FIELD_SIZE_NM, FIELD_SIZE_NM))["position"], burst_length
    )
    starts = np.repeat(rng.integers(frame_count, size=molecule_count), burst_length) + rng.geometric(1 / 30, len(sites))
    lengths = rng.geometric(0.5, len(sites))
    frame = (np.repeat(starts - lengths.cumsum(), lengths) + np.arange(lengths.sum())) % frame_count
    precision = np.r_[6 * rng.lognormal(0, 0.3, len(frame)), np.full(bead_count * frame_count, 2)]
    frame = np.r_[frame, np.tile(np.arange(frame_count), bead_count)]
    positions = np.r_[
        np.repeat(sites, lengths), np.repeat(FIELD_SIZE_NM * rng.random((bead_count, 2)) @ (1, 1j), frame_count)
    ]
    positions += precision * (rng.normal(size=len(frame)) + 1j * rng.normal(size=len(frame)))
    order = np.argsort(frame)
    return frame[order], positions[order], precision[order]


def main(seed_count):
    print("Residual RMS in nm, maximum over seeds. - not corrected, ! reported as lost")
    print(f"{'':16}", *(f"{name:>11}" for name in make_drift_paths(2, np.random.default_rng())), " µs per row")
    for name, sample in SAMPLES.items():
        results, costs = {}, []
        for seed in range(seed_count):
            rng = np.random.default_rng(seed)
            frame, positions, precision = make_drift_free_blinks(rng, *sample)
            for path_name, path in make_drift_paths(sample[1], rng).items():
                drifted = positions + path[frame]
                table = Localizations(
                    {"frame": frame, "x_nm": drifted.real, "y_nm": drifted.imag, "precision_nm": precision}
                )
                started = time.process_time()
                drift = estimate_drift(table)
                costs.append(1e6 * (time.process_time() - started) / len(table))
                residual_nm = np.std(drift.at(np.arange(len(path))) @ (1, 1j) - path)
                results.setdefault(path_name, []).append(
                    (residual_nm, "!" if drift.lost else " " if drift.applied else "-")
                )
        cells = (f"{residual_nm:10.1f}{mark}" for residual_nm, mark in map(max, results.values()))
        print(f"{name:16}", *cells, f"{np.median(costs):8.2f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
