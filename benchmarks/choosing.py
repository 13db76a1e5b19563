"""Draw the plots of docs/choosing.md from new simulations, and print their data.

    python benchmarks/choosing.py [PLOT ...] [-o docs]

Every registered estimator runs through the whole pipeline, so the errors are those of the spots that it accepts.
All five plots take about 90 s of CPU time, including compilation.
"""

import argparse
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from fits import make_blocks, measure_cpu_seconds, measure_fit_rate
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import streamloc
from streamloc.analysis.scoring import match_localizations
from streamloc.estimators import METHODS
from streamloc.simulation import IDEAL, Scene, crlb, draw, simulate
from streamloc.simulation.structures import BAR_PERIODS_NM, compute_bar_phase

SCENE = Scene(shape=(260, 260), camera=IDEAL, photons=1000, background=10)
SPACING_NM, LATTICE_SIZE = 2000, 12  # of the square lattice of isolated emitters
UNSCORED_FRAMES, FRAME_COUNT = 16, 96  # the first frames, before the background is estimated, are not scored
MIN_RECALL = 0.9  # below this, the error depends more on which spots were accepted than on the estimator
STYLES = {
    name: {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.2}
    for name, colour, marker in zip(METHODS, cycle(colormaps["tab10"].colors), cycle("os^vD<>"), strict=False)
}
STYLES["mle, Airy"] = STYLES["mle"] | {"linestyle": "--", "markerfacecolor": "white"}
OVERLAPS = {name: {"overlaps": name} for name in ("keep", "reject", "fit")}
OVERLAPS["keep, p ≥ 0.001"] = {"overlaps": "keep", "min_p_value": 0.001}


def make_lattice(rng):
    """Return frames and positions, as x + iy. The lattice is shifted in each frame, so that spots are not static."""
    frame, row, column = np.indices((FRAME_COUNT, LATTICE_SIZE, LATTICE_SIZE)).reshape(3, -1)
    shifts = rng.uniform(1000, 1000 + SPACING_NM, (FRAME_COUNT, 2))[frame] + rng.uniform(-50, 50, (len(frame), 2))
    return frame, SPACING_NM * (column + 1j * row) + shifts @ [1, 1j]


def build_error_ratio_function(z_nm=0, **changes):
    """Simulate isolated spots, and return a function from settings to the per-axis RMS error ÷ the CRLB."""
    scene = SCENE.replace_fields(**changes)
    frame, positions = make_lattice(np.random.default_rng(0))
    movie, truth = draw(scene, positions.real, positions.imag, frame=frame, z_nm=z_nm)
    truth, bound = truth[truth["frame"] >= UNSCORED_FRAMES], crlb(scene, z_nm=z_nm)["x_nm"]

    def compute_error_ratio(**settings):
        table = streamloc.localize(movie, scene.camera, overlaps="keep", progress=False, **settings)
        found_indices, truth_indices = match_localizations(table, truth)
        if len(found_indices) < MIN_RECALL * len(truth):
            return np.nan
        errors = [table[axis][found_indices] - truth[axis][truth_indices] for axis in ("x_nm", "y_nm")]
        return np.sqrt(np.mean(np.square(errors))) / bound

    return compute_error_ratio


def evaluate_methods(ratio_functions):
    rows = [[compute_error_ratio(method=name) for name in METHODS] for compute_error_ratio in ratio_functions]
    return dict(zip(METHODS, np.transpose(rows), strict=True))


def plot_panel(axes, title, x_label, xs, lines, *, log=False, **style):
    print(f"\n{title}\n{x_label:>32}", *(f"{str(x).split()[0]:>8.8}" for x in xs))
    for name, values in lines.items():
        axes.plot(xs, values, label=name, **STYLES.get(name, {"marker": "o", "markersize": 3}) | style)
        print(f"{name:>32}", *(f"{value:8.3f}" for value in values))
    axes.set(title=title, xlabel=x_label)
    if log:
        axes.set_xscale("log")
        axes.set_xticks(xs, map(str, xs))
        axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)


def format_crlb_axes(figure):
    for axes in figure.axes:
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(ylim=(0.98, 1.5))
    figure.axes[0].set_ylabel("RMS error ÷ Cramér-Rao bound")
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside right center", frameon=False)


def plot_precision(figure):
    low_axes, high_axes, background_axes = figure.subplots(1, 3, sharey=True)
    for axes, background, photons in (
        (low_axes, 1, (100, 300, 1000, 3000, 10000)),
        (high_axes, 30, (500, 1000, 3000, 10000)),
    ):
        lines = evaluate_methods(
            build_error_ratio_function(photons=photon_count, background=background) for photon_count in photons
        )
        plot_panel(axes, f"Background of {background} a pixel", "Photons", photons, lines, log=True)
    levels = (0.1, 1, 3, 10, 30, 100)
    lines = evaluate_methods(build_error_ratio_function(background=level) for level in levels)
    plot_panel(background_axes, "1,000 photons", "Background, photons a pixel", levels, lines, log=True)
    format_crlb_axes(figure)


def plot_robustness(figure):
    width_axes, shape_axes = figure.subplots(1, 2, sharey=True)
    compute_error_ratio, factors = build_error_ratio_function(), (0.7, 0.85, 1, 1.15, 1.3)
    lines = {}
    for name, estimator in METHODS.items():
        shape_settings = {"psf_shape": "fixed-width"} if "fixed-width" in estimator.shapes else {}
        lines[name] = [
            compute_error_ratio(method=name, psf_sigma_nm=factor * SCENE.psf_sigma_nm, box=7, **shape_settings)
            for factor in factors
        ]
    plot_panel(width_axes, "A wrong width, held fixed", "Given width ÷ true width", factors, lines)
    truths = {
        "Gaussian": {},
        "Airy": {"psf": "airy"},
        "Richards-\nWolf": {"psf": "richards-wolf"},
        "Gibson-\nLanni": {"psf": "gibson-lanni"},
        "R-W, 300 nm\nout of focus": {"psf": "richards-wolf", "z_nm": 300},
    }
    ratio_functions = [build_error_ratio_function(**truth) for truth in truths.values()]
    lines = evaluate_methods(ratio_functions) | {
        "mle, Airy": [compute_error_ratio(psf_shape="airy") for compute_error_ratio in ratio_functions]
    }
    plot_panel(shape_axes, "A PSF that is not Gaussian", "True PSF", list(truths), lines)
    format_crlb_axes(figure)


def plot_speed(figure):
    movie, blocks = simulate(500, SCENE, density_per_um2=0.2)[0], make_blocks(1 << 18)

    def measure_pipeline_rate(name):
        work = partial(streamloc.localize, movie, IDEAL, method=name, overlaps="reject", workers=1, progress=False)
        return len(work()) / measure_cpu_seconds(work)

    rates = {
        "The estimator and the shape test": partial(measure_fit_rate, blocks),
        "From frames to table": measure_pipeline_rate,
    }
    for axes, (title, measure_rate) in zip(figure.subplots(1, 2, sharey=True), rates.items(), strict=True):
        millions = {name: measure_rate(name) / 1e6 for name in METHODS}
        print(title, {name: round(value, 2) for name, value in millions.items()})
        bar_container = axes.barh(list(millions), millions.values(), color=[STYLES[name]["color"] for name in millions])
        axes.bar_label(bar_container, fmt="%.2f", padding=3)
        axes.set(title=title, xlabel="Million spots a CPU second")
        axes.margins(x=0.12)
    figure.axes[0].invert_yaxis()


def count_pair_outcomes(photons, separation_nm):
    """Return, per `OVERLAPS` mode, the % of singles kept, pairs merged and pairs resolved. 25% of sites are pairs."""
    rng = np.random.default_rng(0)
    frame, positions = make_lattice(rng)
    paired = rng.random(len(frame)) < 0.25
    offsets = paired * separation_nm / 2 * np.exp(2j * np.pi * rng.random(len(frame)))
    all_positions = np.concatenate([positions + offsets, (positions - offsets)[paired]])
    movie, _ = draw(
        SCENE, all_positions.real, all_positions.imag, frame=np.concatenate([frame, frame[paired]]), photons=photons
    )
    sites, scored, counts = np.c_[1e4 * frame, positions.real, positions.imag], frame >= UNSCORED_FRAMES, {}
    for name, settings in OVERLAPS.items():
        table = streamloc.localize(movie, IDEAL, progress=False, **settings)
        tree = KDTree(np.c_[1e4 * table["frame"], table["x_nm"], table["y_nm"]])
        nearby_counts = tree.query_ball_point(sites, separation_nm / 2 + 250, return_length=True)
        is_at_midpoint = tree.query(sites)[0] < max(separation_nm / 4, 50)
        outcomes = (
            (nearby_counts == 1)[scored & ~paired],
            ((nearby_counts == 1) & is_at_midpoint)[scored & paired],
            nearby_counts[scored & paired] == 2,
        )
        counts[name] = [100 * outcome.mean() for outcome in outcomes]
    return counts


def plot_pairs(figure):
    singles, merged, resolved = figure.subplots(1, 3)
    photons, separations = (200, 300, 1000, 3000, 10000), (0, 50, 100, 130, 160, 200, 300, 350, 400, 500, 600)

    def get_percentages(trials, outcome):
        return {name: [trial[name][outcome] for trial in trials] for name in OVERLAPS}

    trials = [count_pair_outcomes(photon_count, 300) for photon_count in photons]
    plot_panel(singles, "Singles reported once", "Photons", photons, get_percentages(trials, 0), log=True)
    trials = [count_pair_outcomes(SCENE.photons, separation) for separation in separations]
    plot_panel(
        merged, "Pairs reported as one, between the two", "Separation (nm)", separations, get_percentages(trials, 1)
    )
    plot_panel(resolved, "Pairs reported as two", "Separation (nm)", separations, get_percentages(trials, 2))
    singles.set(ylabel="%", ylim=(99, 100.05))
    singles.legend(title="overlaps")


def plot_bars(figure):
    scene = SCENE.replace_fields(shape=(48, 48), structure="bars", density_per_um2=1.5, photons=2000, photon_spread=0.3)
    movie, truth = simulate(4000, scene)
    tables = {"Truth": truth}
    tables |= {
        name: streamloc.localize(movie, IDEAL, progress=False, **settings) for name, settings in OVERLAPS.items()
    }
    figure.set_size_inches(12, 5)
    *image_axes, contrast_axes = figure.subplot_mosaic([list(tables), ["contrast"] * len(tables)]).values()
    contrasts, edges = {}, np.arange(0, scene.size_nm[0] + 1, 25)
    for axes, (name, table) in zip(image_axes, tables.items(), strict=True):
        image = np.histogram2d(table["y_nm"], table["x_nm"], [edges, edges])[0]
        axes.imshow(image, cmap="gray", vmax=np.percentile(image, 99))
        axes.set(title=f"{name}\n{len(table):,} rows", xticks=[], yticks=[])
        phase, period = compute_bar_phase(table["x_nm"], table["y_nm"], scene.size_nm)
        contrasts[name] = [2 * np.mean(phase[period == period_nm] < 0.5) - 1 for period_nm in BAR_PERIODS_NM]
    del contrasts["Truth"]
    plot_panel(contrast_axes, "", "Period of the bars (nm)", BAR_PERIODS_NM, contrasts)
    contrast_axes.set(ylabel="(bar − gap) ÷ (bar + gap)", ylim=(0, 1), xticks=BAR_PERIODS_NM)
    contrast_axes.legend(title="overlaps")


PLOTS = {
    "precision": plot_precision,
    "speed": plot_speed,
    "robustness": plot_robustness,
    "pairs": plot_pairs,
    "bars": plot_bars,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plots", nargs="*", metavar="PLOT", help=f"Of {', '.join(PLOTS)}; all if none is named")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs", help="A directory")
    arguments = parser.parse_args()
    if unknown := set(arguments.plots) - PLOTS.keys():
        parser.error(f"there is no plot {', '.join(unknown)}: choose from {', '.join(PLOTS)}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.plots or PLOTS:
        figure = Figure(figsize=(12, 4), layout="constrained")
        PLOTS[name](figure)
        figure.savefig(arguments.output / f"choosing-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
