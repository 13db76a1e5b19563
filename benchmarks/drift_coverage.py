"""Compare the stated drift error with the true error, and count false drift, over many samples, lengths and seeds.

python benchmarks/drift_coverage.py [SEEDS]
"""

import sys

import numpy as np

from streamloc import Localizations
from streamloc.analysis import DriftTracker
from streamloc.simulation.structures import STRUCTURES

FIELD_SIZE_NM = 8000.0
SAMPLES = {  # structure, events per frame, mean frames per event, events per burst, bead count
    "filaments": ("filaments", 8, 2, 1, 0),
    "pores": ("pores", 4, 2, 1, 0),
    "cell, bursts": ("cell", 6, 2, 5, 0),
    "cell, sparse": ("cell", 1, 2, 1, 0),
    "cell, long events": ("cell", 1, 30, 1, 0),
    "uniform, bursts": ("uniform", 4, 2, 5, 0),
    "uniform, long events": ("uniform", 0.3, 80, 1, 0),
    "origami": ("origami", 0.15, 25, 1, 0),
    "origami, busy": ("origami", 0.5, 60, 1, 0),
    "few sites": ("sites", 0.1, 10, 1, 0),
    "lattice": ("lattice", 5, 2, 1, 0),
    "bars": ("bars", 8, 2, 1, 0),
    "uniform, 1 bead": ("uniform", 2, 2, 1, 1),
    "cell, 3 beads": ("cell", 4, 2, 1, 3),
}
FRAME_COUNTS = (100, 400, 1500, 4000)
PATHS = ("still", "creep", "walk")


def sample_sites(rng, structure, count):
    if structure == "origami":  # 3 × 4 sites, 20 nm apart, on a perturbed grid
        centres = 1200 * (np.arange(25) // 5 + 1j * (np.arange(25) % 5)) + rng.normal(0, 40, (25, 2)) @ (1, 1j)
        return rng.choice(centres, count) + 20 * (rng.integers(3, size=count) + 1j * rng.integers(4, size=count))
    if structure == "sites":
        return rng.choice(FIELD_SIZE_NM * rng.random((6, 2)) @ (1, 1j), count)
    if structure == "lattice":
        return rng.uniform(120, 300) * np.exp(2j * np.pi * rng.random()) * rng.integers(25, size=(count, 2)) @ (1, 1j)
    return STRUCTURES[structure](rng, count, (FIELD_SIZE_NM, FIELD_SIZE_NM))["position"]


def make_drift_path(rng, name, frame_count):
    """Return x + iy in nm for each frame."""
    t = np.linspace(0, 1, frame_count)
    if name == "creep":
        return np.sqrt(frame_count) * np.exp(2j * np.pi * rng.random()) * (3 * t - 2j * np.expm1(-3 * t))
    steps = rng.normal(0, 0.5, (frame_count, 2)) @ (1, 1j)
    return (np.cumsum(steps) - steps[0]) * (name == "walk")


def simulate_table(sample, path_name, frame_count, seed):
    """Return a table of `sample`, and its true drift."""
    structure, event_rate, on_frames, burst_length, bead_count = SAMPLES[sample]
    rng = np.random.default_rng([seed, frame_count])
    lead_frames = 5 * on_frames + 100  # simulated before the first frame, to reach the steady state
    molecule_count = int((frame_count + lead_frames) * event_rate / burst_length)
    sites = np.repeat(sample_sites(rng, structure, molecule_count), burst_length)
    starts = np.repeat(rng.integers(-lead_frames, frame_count, molecule_count), burst_length)
    starts += rng.geometric(1 / 30, len(sites))
    lengths = rng.geometric(1 / on_frames, len(sites))
    frame = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    precision = np.r_[6 * rng.lognormal(0, 0.3, len(frame)), np.full(bead_count * frame_count, 2)]
    frame = np.r_[frame, np.tile(np.arange(frame_count), bead_count)]
    beads = FIELD_SIZE_NM * rng.random((bead_count, 2)) @ (1, 1j)
    positions = np.r_[np.repeat(sites, lengths), np.repeat(beads, frame_count)]
    positions += precision * (rng.normal(size=(len(frame), 2)) @ (1, 1j))
    path = make_drift_path(rng, path_name, frame_count)
    positions += path.take(frame, mode="clip")
    table = Localizations({"frame": frame, "x_nm": positions.real, "y_nm": positions.imag, "precision_nm": precision})
    table = table[(frame >= 0) & (frame < frame_count)]
    return table[np.argsort(table["frame"], kind="stable")], path


def estimate_drifts(table):
    """Return the online and the refined estimate."""
    tracker = DriftTracker()
    tracker.add(table)
    return tracker.current(), tracker.refined()


def compute_error_ratio(drift, path):
    """Return the true RMS error over the stated one, or NaN if no error is stated or frames are reported as lost."""
    if drift.error_nm is None or drift.lost:
        return np.nan
    frames = np.arange(int(drift.frames[-1]) + 1)
    return np.std(drift.at(frames) @ (1, 1j) - path[frames]) / drift.error_nm


def main(seed_count):
    print("Still runs that were moved, jumped or lost; drifting runs measured; median and maximum of true/stated error")
    for sample in SAMPLES:
        false_counts, ratios = np.zeros(2, int), []
        for frame_count in FRAME_COUNTS:
            for seed in range(seed_count):
                for path_name in PATHS:
                    table, path = simulate_table(sample, path_name, frame_count, seed)
                    drifts = estimate_drifts(table)
                    if path_name == "still":
                        false_counts += [bool(drift.applied or drift.jumps or drift.lost) for drift in drifts]
                    else:
                        ratios.append([compute_error_ratio(drift, path) for drift in drifts])
        cells = []
        for name, false_count, values in zip(("online", "refined"), false_counts, np.transpose(ratios), strict=True):
            measured = values[np.isfinite(values)]
            median, maximum = np.quantile(measured, (0.5, 1)) if len(measured) else (np.nan, np.nan)
            cells.append(f"{name}: {false_count:2} {len(measured):3}/{len(values)} {median:4.1f} {maximum:4.1f}")
        print(f"{sample:22}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
