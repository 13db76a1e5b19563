"""Compare the stated intervals of FWHM, NeNA, FRC and the forecast with simulated truth, over many seeds.

python benchmarks/evidence_coverage.py [SEEDS] [fwhm | nena | frc ...]
"""

import sys
from collections import defaultdict

import numpy as np
import scipy.fft

from streamloc import Localizations
from streamloc.analysis import DriftTracker, FrcTracker, NenaTracker, merge_blinks
from streamloc.analysis.forecast import compute_precision_limit_nm, forecast_resolution
from streamloc.render.profile import compute_line_profile
from streamloc.render.raster import get_zero_shift
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.section import Line
from streamloc.render.view_options import ViewOptions
from streamloc.simulation.structures import STRUCTURES

FPS, FIELD_NM, PRECISION_NM = 100, 8000.0, 6.0
CHECKPOINTS_S = (1, 3, 10, 30, 100)
RUN_S = 4 * CHECKPOINTS_S[-1]
# name: (structure, molecules, blinks per frame, mean blinks until a molecule bleaches, drift in nm per second)
SAMPLES = {
    "filaments": ("filaments", 200_000, 4, np.inf, 0),
    "pores": ("pores", 8000, 1, np.inf, 0),
    "cell": ("cell", 300_000, 6, np.inf, 0),
    "bleaching cell": ("cell", 30_000, 8, 3, 0),
    "drifting filaments": ("filaments", 200_000, 4, np.inf, 1),
}


def simulate_rows(rng, positions, start_frames):
    """Return the rows of blinks at `positions` (x + iy) that last two frames on average, with their true `error_nm`."""
    lengths = rng.geometric(0.5, len(positions))
    frames = np.repeat(start_frames - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    precisions = PRECISION_NM * rng.lognormal(0, 0.3, len(frames))
    errors = precisions * (rng.normal(size=(len(frames), 2)) @ (1, 1j))
    points = np.repeat(positions, lengths) + errors
    columns = {"frame": frames, "x_nm": points.real, "y_nm": points.imag, "precision_nm": precisions}
    return Localizations(columns | {"error_nm": abs(errors)})[np.argsort(frames, kind="stable")]


def simulate_run(rng, structure, molecule_count, rate, mean_blinks):
    """Return the molecules' positions, and the table of `RUN_S` seconds in which they blink at random times."""
    molecules = STRUCTURES[structure](rng, molecule_count, (FIELD_NM, FIELD_NM))["position"]
    indices = rng.integers(molecule_count, size=rate * FPS * RUN_S)
    frames = np.sort(rng.integers(FPS * RUN_S, size=len(indices)))
    if np.isfinite(mean_blinks):
        order = np.argsort(indices, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
        is_alive = ranks < rng.geometric(1 / mean_blinks, molecule_count)[indices]
        indices, frames = indices[is_alive], frames[is_alive]
    return molecules, simulate_rows(rng, molecules[indices], frames)


def compute_structure_factor(molecules, pixel_nm=4.0, size=3072):
    """Return frequencies per nm, and the ring means of the squared Fourier transform of the true positions."""
    image = np.zeros((size, size), np.float32)
    np.add.at(image, ((molecules.imag / pixel_nm).astype(int), (molecules.real / pixel_nm).astype(int)), 1)
    rings = np.hypot(size * np.fft.fftfreq(size)[:, None], np.arange(size // 2 + 1)).round().astype(int).ravel()
    power = np.bincount(rings, abs(scipy.fft.rfft2(image)).ravel() ** 2) / np.bincount(rings) / len(molecules) ** 2
    frequency, floor = np.arange(len(power)) / (size * pixel_nm), 1 / len(molecules)
    power = floor + (power - floor) / np.sinc(frequency * pixel_nm) ** 2  # undoes the blur of the pixels
    return frequency[1 : size // 2], power[1 : size // 2]


def compute_true_resolution(frequency, structure_factor, blinks):
    """Return where the expected FRC, S / (S + 1), falls below 1/7, at the product's frequency resolution of 6%."""
    precisions = blinks["precision_nm"][:: 1 + len(blinks) // 500]
    snr = len(blinks) / 2 * structure_factor * np.exp(-2 * (np.pi * np.outer(frequency, precisions)) ** 2).mean(1) ** 2
    weights = np.exp(-0.5 * (np.subtract.outer(frequency, frequency) / (1 / 4096 + 0.06 * frequency[:, None])) ** 2)
    return 1 / frequency[np.argmax(weights @ (snr / (snr + 1)) / weights.sum(axis=1) < 1 / 7)]


def iter_fwhm_results(seed):
    rng, line = np.random.default_rng(seed), Line(x0_nm=0, y0_nm=500, x1_nm=1000, y1_nm=500, width_nm=200)
    for blink_count in (5, 20, 50, 100, 300, 3000):
        shapes = {"bar": rng.uniform(440, 560, blink_count), "Gaussian": rng.normal(500, 50.5, blink_count)}
        for shape, x_nm in shapes.items():  # both have an FWHM of 120 nm
            reconstruction = Reconstruction(1000, 1000)
            reconstruction.add(simulate_rows(rng, x_nm + 500j, rng.integers(30_000, size=blink_count)))
            profile = compute_line_profile(reconstruction, line, ViewOptions(), get_zero_shift)
            yield f"FWHM, {shape}, {blink_count} blinks", profile["fwhm_nm"], profile["fwhm_range_nm"], 120


def iter_nena_results(seed):
    for name, (*sample, _) in SAMPLES.items():
        table = simulate_run(np.random.default_rng(seed), *sample)[1]
        for seconds in (0.3, 1, 10, 100):
            (tracker := NenaTracker()).add(rows := table[table["frame"] < FPS * seconds])
            result, true_nm = tracker.result(), np.sqrt(np.mean(rows["error_nm"] ** 2) / 2)
            yield (
                f"NeNA, {name}, {seconds} s",
                result and result.precision_nm,
                result and result.precision_range_nm,
                true_nm,
            )


def iter_frc_results(seed):
    """Yield the FRC at each checkpoint, and its longest forecast with the FRC of the run that ends at that time."""
    for name, (*sample, drift_nm_per_s) in SAMPLES.items():
        molecules, still = simulate_run(np.random.default_rng(seed), *sample)
        table = Localizations(still.columns | {"x_nm": still["x_nm"] + drift_nm_per_s * still["frame"] / FPS})
        blinks, spectrum = merge_blinks(still), compute_structure_factor(molecules)
        is_stationary = np.isinf(sample[-1]) and not drift_nm_per_s  # else the structure factor is not the truth
        for seconds in CHECKPOINTS_S:
            rows, label = table[table["frame"] < FPS * seconds], f"{name}, {seconds} s"
            frc, drift = measure_frc(rows, drift_nm_per_s, DriftTracker.current)
            if is_stationary:
                true_nm = compute_true_resolution(*spectrum, blinks[blinks["frame"] < FPS * seconds])
                yield f"FRC, {label}", frc.resolution_nm, frc.resolution_range_nm, true_nm
            (nena := NenaTracker()).add(rows)
            limit_nm, times_s = compute_precision_limit_nm(nena.result(), PRECISION_NM), np.linspace(0, seconds, 50)
            counts = np.searchsorted(blinks["frame"], FPS * times_s)
            if forecasts := forecast_resolution(frc, times_s, counts, limit_nm, (drift and drift.error_nm) or 0):
                forecast = forecasts[-1]
                rows = table[table["frame"] < FPS * (seconds + 60 * forecast.minutes)]
                final_nm = measure_frc(rows, drift_nm_per_s, DriftTracker.refined)[0].resolution_nm or np.inf
                yield f"Forecast, {label}", forecast.resolution_nm, forecast.range_nm, max(final_nm, limit_nm)
            else:
                yield f"Forecast, {label}", None, None, None


def measure_frc(rows, has_drift, get_drift):
    tracker, drift = FrcTracker(), None
    if has_drift:
        (drift_tracker := DriftTracker()).add(rows)
        rows = (drift := get_drift(drift_tracker)).apply(rows)
    tracker.add(rows)
    return tracker.result(), drift


def main(seed_count, names):
    sweeps = {"fwhm": iter_fwhm_results, "nena": iter_nena_results, "frc": iter_frc_results}
    print(f"{'':40} answered  covered  value / truth  interval / value")
    for name in names or sweeps:
        results = defaultdict(list)
        for seed in range(seed_count):
            for label, value, interval, truth in sweeps[name](seed):
                results[label] += [(value, *interval, truth)] if value else []
        for label, rows in results.items():
            value, low, high, truth = np.reshape(rows, (-1, 4)).T
            text = f"{label:40} {len(rows):4}/{seed_count:<4}"
            if rows:
                text += f"{np.sum((low <= truth) & (truth <= high)):7}"
                text += f"  {min(value / truth):6.2f} to {max(value / truth):.2f}"
                text += f"  {np.median(low / value):.2f} to {np.median(high / value):.2f}"
            print(text, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20, sys.argv[2:])
