"""Compare activation feedback with a fixed level and htSMLM's rule: `python benchmarks/feedback.py [--plot FILE]`.

Frames are rendered and analyzed, but the clock is simulated, so the results do not depend on the computer.
"""

import argparse
from dataclasses import replace

import numpy as np
from closed_loop import STEP_S, StreamlocController, Trial, run_trial

from streamloc import Settings

WINDOW_S = 2
SCENARIOS = {
    "bleaching": {},
    "1 s of delay": {"delay_s": 1, "duration_s": 40},
    "1 s of undeclared delay": {"delay_s": 1, "delay_is_declared": False, "duration_s": 30},
    "3 s of lost focus": {"initial_level": 1, "defocus_interval_s": (10, 13), "duration_s": 25},
    "3 s of soft focus": {"initial_level": 1, "defocus_interval_s": (10, 13), "defocus_factor": 2, "duration_s": 25},
    "10 times too dense": {"initial_level": 10, "duration_s": 20},
}
PLOTTED_SCENARIOS = ["bleaching", "1 s of delay", "3 s of lost focus", "10 times too dense"]


class FixedController:
    """Holds the trial's `initial_level`, or 1 if that is 0."""

    state = ""

    def __init__(self, trial, scene, set_point):
        self.level = trial.initial_level or 1

    def step(self, results, now):
        pass


class HtSmlmController:
    """Changes the pulse length p, in µs, by 0.1 + 0.4 p (1 − N/N₀) every 100 ms. N is the detections minus beads."""

    state = ""
    PULSE_US = 100  # pulse length at a laser level of 1

    def __init__(self, trial, scene, set_point):
        self.level, self.ceiling = trial.initial_level, trial.limits.ceiling
        self.bead_count, self.set_point = scene.beads, set_point

    def step(self, results, now):
        if results:
            spot_count, frame_count = np.sum(
                [(len(result.spots.frame), len(result.chunk)) for result, _ in results], axis=0
            )
            error = 1 - max(spot_count / frame_count - self.bead_count, 0) / self.set_point
            change = 0.1 / self.PULSE_US + 0.4 * self.level * error
            self.level = min(max(self.level + change, 0), self.ceiling)


CONTROLLERS = {"streamloc": StreamlocController, "fixed level": FixedController, "htSMLM's rule": HtSmlmController}


def summarize_traces(traces):
    converged = [trace.get_converged_ratios(WINDOW_S) for trace in traces]
    rate = np.mean(traces[0].usable) * 60 / STEP_S  # for the seed that every controller runs
    if not all(map(len, converged)):
        return f"never converges; {rate:,.0f} usable per minute"
    fraction_within = min(np.mean(abs(ratios - 1) <= 0.2) for ratios in converged)
    overshoot = max(trace.get_converged_ratios(0.5).max() for trace in traces)
    return f"within 20% for {fraction_within:.1%}, overshoot {overshoot:.2f}×; {rate:,.0f} usable per minute"


def plot_traces(traces, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        2, len(PLOTTED_SCENARIOS), figsize=(13, 5), sharex="col", sharey="row", layout="constrained"
    )
    for (density_axes, level_axes), scenario in zip(axes.T, PLOTTED_SCENARIOS, strict=True):
        density_axes.axhspan(0.8, 1.2, color="0.88")
        for order, name in enumerate(CONTROLLERS):
            trace = traces[scenario, name][0]
            times, ratios = STEP_S * np.arange(1, len(trace.level) + 1), trace.compute_running_mean(1)
            label = f"{name}: {np.mean(trace.usable) * 60 / STEP_S / 1000:.0f}k"
            density_axes.plot(times[: len(ratios)] + 0.5, ratios, linewidth=1.2, label=label, zorder=5 - order)
            level_axes.plot(times, trace.level, linewidth=1.2, zorder=5 - order)
        density_axes.set(title=scenario, yscale="log", ylim=(0.03, 3000))
        density_axes.legend(title="usable a minute", fontsize=8, title_fontsize=8, loc="upper right").set_zorder(9)
        level_axes.set(xlabel="seconds", yscale="log", ylim=(0.03, 130))
    axes[0, 0].set_ylabel("true density ÷ set point")
    axes[1, 0].set_ylabel("laser level")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--overlaps", default=Settings().overlaps)
    parser.add_argument("--side", type=int, default=Trial.frame_size, help="frame size in pixels")
    parser.add_argument("--fps", type=int, default=Trial.fps)
    parser.add_argument("--plot", help="image file to write; requires matplotlib")
    options = parser.parse_args()
    base, traces = Trial(frame_size=options.side, fps=options.fps, settings=Settings(overlaps=options.overlaps)), {}
    for scenario, changes in SCENARIOS.items():
        trial = replace(base, **changes)
        for name, controller_class in CONTROLLERS.items():
            if controller_class is StreamlocController or scenario in PLOTTED_SCENARIOS:
                seeds = range(options.seeds if controller_class is StreamlocController else 1)
                traces[scenario, name] = [run_trial(replace(trial, seed=seed), controller_class) for seed in seeds]
                print(f"{scenario}, {name}: {summarize_traces(traces[scenario, name])}", flush=True)
                trial = replace(trial, duration_s=STEP_S * len(traces[scenario, "streamloc"][0].level))
    if options.plot:
        plot_traces(traces, options.plot)


if __name__ == "__main__":
    main()
