"""Measure recall, false positives and error against emitter density, for each way of handling overlaps.

    pip install -e ".[bench]"
    pip install --no-deps picassosr==1.0.0
    python benchmarks/density.py [-o docs/density.png]

streamloc uses its defaults. Picasso uses, at each density, the threshold that scores best against the ground truth.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from matplotlib.figure import Figure
from peer_tools import prepare_picasso, to_table

import streamloc
from streamloc.analysis.scoring import Score, compute_score
from streamloc.simulation import SCMOS, simulate

DENSITIES = (0.1, 0.2, 0.5, 1, 2, 3, 5, 7, 10)  # per µm²
SAMPLE = {"shape": (64, 64), "camera": SCMOS, "photons": 2000, "photon_spread": 0.3, "background": 20}
EMITTER_COUNT, MIN_FRAMES = 1000, 32  # per movie
BORDER_NM = 500  # not scored, so that a tool is not penalized for its border margin
GRADIENTS = (1000, 2000, 4000, 8000)
PANELS = {
    "Recall (%)": lambda result: 100 * result.recall,
    "False positives (% of found)": lambda result: 100 - 100 * result.precision,
    "RMS error (nm)": lambda result: result.rmse_nm,
}


def score_interior(found, truth) -> Score:
    limits_nm = np.array(SAMPLE["shape"]) * SCMOS.pixel_size_nm - BORDER_NM
    return compute_score(found, truth, within=(BORDER_NM, BORDER_NM, limits_nm[1], limits_nm[0]))


def score_tuned_picasso(frames, truth) -> Score:
    with tempfile.TemporaryDirectory() as directory:
        movie = Path(directory, "movie.tif")
        tifffile.imwrite(movie, frames, photometric="minisblack")
        runs = [prepare_picasso(movie, SCMOS, 1, gradient, iterations=100) for gradient in GRADIENTS]
    scores = [score_interior(to_table(get_positions(work())), truth) for work, get_positions in runs]
    return max(scores, key=lambda result: result.efficiency)


def compare_tools(density: float) -> dict[str, Score]:
    per_frame = density * math.prod(SAMPLE["shape"]) * (SCMOS.pixel_size_nm / 1000) ** 2
    frames, truth = simulate(max(round(EMITTER_COUNT / per_frame), MIN_FRAMES), density_per_um2=density, **SAMPLE)
    return {
        "reject": score_interior(streamloc.localize(frames, SCMOS, overlaps="reject"), truth),
        "fit": score_interior(streamloc.localize(frames, SCMOS, overlaps="fit"), truth),
        "compressed sensing": score_interior(streamloc.deconvolve(frames, SCMOS).emitters, truth),
        "Picasso": score_tuned_picasso(frames, truth),
    }


def plot_scores(rows: list[dict[str, Score]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, (label, get_value) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for tool, marker in zip(rows[0], "os^x", strict=True):
            axes.semilogx(DENSITIES, [get_value(row[tool]) for row in rows], marker=marker, markersize=4, label=tool)
        axes.set(xlabel="Emitters per µm² in a frame", ylabel=label, ylim=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("density.png"))
    output, rows = parser.parse_args().output, []
    print(f"| Per µm² | Tool | {' | '.join(PANELS)} | Efficiency |\n|--:|---|--:|--:|--:|--:|")
    for density in DENSITIES:
        rows.append(compare_tools(density))
        for tool, result in rows[-1].items():
            figures = " | ".join(f"{get_value(result):5.1f}" for get_value in PANELS.values())
            print(f"| {density:4g} | {tool:18} | {figures} | {result.efficiency:5.1f} |", flush=True)
    plot_scores(rows, output)


if __name__ == "__main__":
    main()
