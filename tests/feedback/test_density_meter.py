"""The density meter and the feedback loop's holds, on spots of known density."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from streamloc import Goal, InputError, Localizations
from streamloc.core.frames import FrameChunk
from streamloc.core.spots import Spots, SpotStatus
from streamloc.io.runs.info import RunInfo
from streamloc.live.feedback.loop import FeedbackLoop
from streamloc.live.feedback.meter import DensityMeter
from streamloc.localization.result import ChunkResult
from streamloc.simulation import SCMOS
from streamloc.wire.goal import Region
from streamloc.wire.messages import Hello, LaserLimits, LaserReport

FRAME_FORMAT = {"camera": SCMOS, "height": 210, "width": 280}
INITIAL_HOLD_READINGS = 10  # the loop ignores its first second, in which the beads and the area are estimated


def iter_readings(region=None, bead_count=0, adu=150, step=10, camera=SCMOS):
    """Yield readings of 8 spots per frame in the top-left 14 × 7 µm. Windows of 10 frames start `step` frames apart."""
    rng, meter = np.random.default_rng(0), DensityMeter(camera, (210, 280), region, fits_overlaps=True)
    bead_positions, pixels = rng.uniform(0, 20_000, (bead_count, 2)), np.full((10, 210, 280), adu, np.uint16)
    for first_frame in range(0, 60 * step, step):
        positions = [
            [*rng.uniform(0, (14_000, 7000), (8, 2)), *bead_positions + rng.normal(0, 30, (bead_count, 2))]
            for _ in range(10)
        ]
        frames = first_frame + np.arange(10)
        spots = Spots(
            frames.repeat(8 + bead_count),
            *np.concatenate(positions).T,
            *(np.zeros(10 * (8 + bead_count), dtype) for dtype in (np.uint8, bool)),
        )
        result = ChunkResult(FrameChunk(first_frame, pixels), Localizations.concatenate([]), spots, 130, 7)
        if reading := meter.add(result, frames / 100):
            yield reading


@pytest.fixture(scope="module")
def reading():
    return list(iter_readings())[-1]


def test_density_is_relative_to_labelled_area_and_excludes_beads():
    converged_readings = list(iter_readings(bead_count=6))[INITIAL_HOLD_READINGS:]
    assert np.mean([each.emitters_per_frame / each.area_um2 for each in converged_readings]) == pytest.approx(
        8 / 98, rel=0.05
    )
    overlap_fraction = sum(each.overlap_count for each in converged_readings) / sum(
        each.spot_count for each in converged_readings
    )
    assert overlap_fraction == pytest.approx(1 - np.exp(-np.pi * 0.39**2 * 7 / 98), abs=0.015)


def test_marked_fiducials_are_excluded_from_the_first_reading():
    positions = np.random.default_rng(0).uniform(0, 20_000, (2, 200))
    spots = Spots(np.arange(20).repeat(10), *positions, np.zeros(200, np.uint8), np.arange(200) % 10 < 3)
    result = ChunkResult(FrameChunk(0, np.full((20, 210, 280), 150, np.uint16)), Localizations.empty(), spots, 130, 7)
    assert DensityMeter(SCMOS, (210, 280), None, fits_overlaps=True).add(result, np.arange(20) / 100).spot_count == 140


def test_only_spots_in_the_region_are_counted():
    converged_readings = list(iter_readings(Region(left_nm=7000, top_nm=0, width_nm=1e6, height_nm=3500)))[
        INITIAL_HOLD_READINGS:
    ]
    assert np.mean([each.emitters_per_frame for each in converged_readings]) == pytest.approx(2, rel=0.1)
    assert converged_readings[-1].area_um2 == pytest.approx(24.5, rel=0.1)


def test_saturated_and_dropped_fractions_are_measured(reading):
    degraded_reading = list(iter_readings(adu=4095, step=40))[-1]
    assert (degraded_reading.saturated_fraction, degraded_reading.dropped_fraction) == pytest.approx(
        (1, 0.75), abs=0.01
    )
    assert (reading.saturated_fraction, reading.dropped_fraction) == (0, 0)
    camera = SCMOS.model_copy(update={"saturation_adu": 3000})
    assert next(iter_readings(adu=3500, camera=camera)).saturated_fraction == pytest.approx(1, abs=0.01)


class LoopDriver:
    """Feeds a `FeedbackLoop` the same reading every 0.1 s of a simulated clock."""

    def __init__(self, reading, **goal):
        self.now, self.reading = 0.0, reading
        goal = Goal(**{"unit": "per_frame", "set_point": 16} | goal)
        hello = Hello(
            version=1, run="12345678", dtype="uint16", laser=LaserLimits(ceiling=100), goal=goal, **FRAME_FORMAT
        )
        info = RunInfo(
            id="", name="", started=datetime.fromtimestamp(0, UTC), settings={"overlaps": "keep"}, **FRAME_FORMAT
        )
        self.loop = FeedbackLoop(hello, info, lambda: self.now)
        self.loop.handle_laser_report(LaserReport(time_s=0, cause="read", level=4))
        self.levels_before_arming = self.advance(2)

    def advance(self, duration_s, age_s=0, has_frames=True, **changes):
        """Advance the clock, with `changes` applied to the reading, and return the commanded levels."""
        commands = []
        for _ in range(round(10 * duration_s)):
            self.now += 0.1
            if has_frames:
                self.loop.handle_reading(replace(self.reading, time_s=self.now - age_s, **changes))
            else:  # a sender repeats its report while the camera pauses
                self.loop.handle_laser_report(LaserReport(time_s=self.now, cause="read", level=4))
            commands.append(self.loop.poll_command())
        return [command.level for command in commands if command]


def test_unarmed_loop_gives_advice_and_sends_no_command(reading):
    driver = LoopDriver(reading)
    assert driver.levels_before_arming == []
    assert driver.loop.get_status()["message"] == "Raise the activation 2.0-fold, to about 7.9."


def test_dna_paint_gets_advice_on_the_imager_and_cannot_be_armed(reading):
    loop = LoopDriver(reading, paint=True, set_point=2).loop
    assert loop.get_status()["message"] == "Lower the imager concentration 4.0-fold."
    with pytest.raises(InputError, match="DNA-PAINT"):
        loop.arm()


@pytest.mark.parametrize(
    ("changes", "state", "expected_text"),
    [
        ({"age_s": 4}, "stale", "new frames"),
        ({"has_frames": False}, "stale", "new frames"),
        ({"dropped_fraction": 0.5}, "dropped", "dropped"),
        ({"saturated_fraction": 0.1}, "saturated", "saturated"),
        ({"spot_count": 0, "covered_fraction": 0, "overlap_count": 0}, "blind", "focus"),
    ],
)
def test_invalid_readings_hold_the_level_with_a_reason_until_timeout(reading, changes, state, expected_text):
    driver = LoopDriver(reading)
    driver.loop.arm()
    assert driver.advance(1)[-1] > 4
    driver.advance(1, **changes)
    assert len(set(driver.advance(5, **changes))) == 1
    status = driver.loop.get_status()
    assert (status["state"], status["armed"], expected_text in status["message"]) == (state, True, True)
    assert driver.advance(11, **changes)[-1] is None
    assert expected_text in driver.loop.get_status()["notice"]


def test_armed_loop_sends_no_level_before_its_first_fresh_reading(reading):
    driver = LoopDriver(reading)
    driver.loop.arm()
    assert driver.advance(5, age_s=60) == []
    assert driver.advance(1)[-1] > 4


def test_slew_rate_is_limited_and_integrator_does_not_wind_up(reading):
    driver = LoopDriver(reading, set_point=60)
    driver.loop.arm()
    levels = driver.advance(60)
    assert levels[-1] == 100
    assert max(np.divide(levels[1:], levels[:-1])) < 1.07
    driver.loop.set_goal(Goal(unit="per_frame", set_point=4))
    assert driver.advance(1)[-1] < 80


def test_persistent_drop_in_focused_spots_becomes_the_baseline(reading):
    driver = LoopDriver(reading, set_point=8)
    driver.loop.arm()
    driver.advance(8)
    hold_level = driver.advance(7, spot_count=20)[-1]
    assert driver.loop.get_status()["state"] == "blind"
    assert driver.advance(4, spot_count=20)[-1] > 2 * hold_level


def test_3d_reading_ignores_spot_width_and_noise_peaks():
    statuses = np.tile(np.uint8([SpotStatus.ACCEPTED] * 6 + [SpotStatus.OUT_OF_RANGE] * 2 + [SpotStatus.FAINT] * 9), 20)
    positions = np.random.default_rng(0).uniform(0, 20_000, (2, len(statuses)))
    spots = Spots(np.arange(20).repeat(17), *positions, statuses, np.zeros(len(statuses), bool))
    table = Localizations({"frame": np.arange(20).repeat(6), "sigma_nm": np.full(120, 300), "z_nm": np.zeros(120)})
    result = ChunkResult(FrameChunk(0, np.full((20, 210, 280), 150, np.uint16)), table, spots, 130, 7)
    reading = DensityMeter(SCMOS, (210, 280), None, fits_overlaps=True).add(result, np.arange(20) / 100)
    assert (reading.spot_count, reading.blurred_count) == (160, 20)
