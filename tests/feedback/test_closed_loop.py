"""The feedback loop on rendered frames with a simulated clock. `ratio` is the true density / the set point."""

import numpy as np
import pytest
from closed_loop import Trial, run_trial

from streamloc import Settings
from streamloc.wire.messages import LaserLimits

REJECT = {"settings": Settings(overlaps="reject"), "frame_size": 96}
FIT = {"settings": Settings(), "frame_size": 64}  # the default; its higher set point needs a smaller field
DISTURBANCES = {  # changes to the trial, and a state that the loop must enter
    "delay": ({"delay_s": 1, "duration_s": 30}, "steering"),
    "undeclared-delay": ({"delay_s": 1, "delay_is_declared": False, "duration_s": 30}, "steering"),
    "lost-focus": ({"initial_level": 1, "defocus_interval_s": (7, 10), "duration_s": 20}, "blind"),
    "soft-focus": ({"initial_level": 1, "defocus_interval_s": (7, 10), "defocus_factor": 2, "duration_s": 15}, "blind"),
    "10x": ({"initial_level": 10, "duration_s": 10}, "steering"),
    "60x": ({"initial_level": 60, "duration_s": 14, "sample_lifetime_s": 1000}, "dense"),
    "bright-start": ({"initial_decay_s": 1, "duration_s": 24, "sample_lifetime_s": 1000}, "bright"),
    "whole-numbers": ({"limits": LaserLimits(ceiling=20, whole_numbers=True), "duration_s": 12}, "steering"),
}

for_each_overlap_mode = pytest.mark.parametrize("mode", [REJECT, FIT], ids=["reject", "fit"])


def run_small_trial(mode, **changes):
    return run_trial(Trial(fps=30, **mode | changes))


@for_each_overlap_mode
@pytest.mark.parametrize("seed", [0, 1])
def test_density_stays_at_the_set_point_while_the_pool_shrinks_twentyfold(mode, seed):
    trace = run_small_trial(mode, seed=seed, sample_lifetime_s=90)
    ratios = trace.get_converged_ratios(2)
    assert trace.pool[-1] <= 1 / 20
    assert len(ratios) > 0.85 * len(trace.ratio)
    assert np.mean(abs(ratios - 1) <= 0.2) >= 0.95


@for_each_overlap_mode
@pytest.mark.parametrize(("changes", "state"), DISTURBANCES.values(), ids=DISTURBANCES)
def test_disturbance_does_not_double_the_density(mode, changes, state):
    trace = run_small_trial(mode, **changes)
    assert state in trace.state
    assert trace.state[-1] == "steering"
    assert trace.get_converged_ratios(1).max() < 2
    assert np.mean(trace.ratio[-30:]) == pytest.approx(1, abs=0.25)


@for_each_overlap_mode
def test_level_does_not_rise_during_initial_bright_phase(mode):
    trace = run_small_trial(mode, initial_decay_s=2, duration_s=6, sample_lifetime_s=5000, initial_level=0.2)
    assert set(trace.state) <= {"bright", "dense", "blind"}
    assert max(trace.level) <= 0.2


@for_each_overlap_mode
@pytest.mark.parametrize("defocus_factor", [2, 5, 10])
def test_persistent_defocus_turns_the_laser_off(mode, defocus_factor):
    trace = run_small_trial(
        mode, initial_level=1, defocus_interval_s=(5, 99), defocus_factor=defocus_factor, duration_s=22, frame_size=64
    )
    assert max(trace.level[50:]) < 1.5 * trace.level[49]
    assert trace.level[-1] == 0


@for_each_overlap_mode
def test_depleted_sample_is_reported_and_turns_the_laser_off(mode):
    trace = run_small_trial(
        mode,
        initial_level=1,
        sample_lifetime_s=6,
        min_pool_fraction=-1,
        duration_s=35,
        frame_size=64,
        limits=LaserLimits(ceiling=3),
    )
    assert "used-up" in trace.state
    assert (max(trace.level), trace.level[-1]) == (3, 0)
