"""Run a simulated microscope, the real pipeline and a controller in a closed loop, on a simulated clock."""

import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from scipy.spatial import KDTree

from streamloc import Goal, Localizations, Settings
from streamloc.core.frames import FrameChunk
from streamloc.execution.pipeline import Pipeline
from streamloc.io.runs.info import RunInfo
from streamloc.live.feedback.loop import FeedbackLoop
from streamloc.live.feedback.meter import DensityMeter
from streamloc.simulation import CELL, Microscope
from streamloc.wire.messages import VERSION, Hello, LaserLimits, LaserReport

STEP_S = 0.1
MATCH_RADIUS_NM = 50  # a localization is usable within this distance of a true emitter
CELL_SIZE_NM = 700
MIN_ON_PHOTONS = 200  # a blink with fewer photons lasts under 5% of the frame, and is undetectable


@dataclass(frozen=True)
class Trial:
    """Parameters of one simulated run. A laser level of 1 gives the unbleached sample about its set point."""

    seed: int = 0
    frame_size: int = 128
    fps: int = 50
    sample_lifetime_s: float = 120  # time until the sample is bleached at the set point
    duration_s: float = math.inf  # the run ends then, or at `min_pool_fraction` of unbleached molecules
    min_pool_fraction: float = 1 / 20
    initial_level: float = 0
    delay_s: float = 0  # from exposure to analysis
    delay_is_declared: bool = True  # whether the frame timestamps include that delay
    defocus_interval_s: tuple[float, float] = (0, 0)  # start and end of the focus loss
    defocus_factor: float = 5
    initial_decay_s: float = 0  # time constant of an initial phase with the fluorophores on
    limits: LaserLimits = field(default_factory=lambda: LaserLimits(ceiling=100))
    settings: Settings = field(default_factory=Settings)


@dataclass
class Trace:
    """One value per step. `ratio` is the true density ÷ the set point."""

    ratio: list = field(default_factory=list)
    level: list = field(default_factory=list)
    pool: list = field(default_factory=list)
    usable: list = field(default_factory=list)
    state: list = field(default_factory=list)

    def compute_running_mean(self, window_s):
        """Return the running mean of `ratio` over `window_s`. Element k starts at step k."""
        step_count = round(window_s / STEP_S)
        return np.convolve(self.ratio, np.ones(step_count) / step_count, "valid")

    def get_converged_ratios(self, window_s):
        """Return the running mean of `ratio`, from the first step at which it is within 20% of the set point."""
        ratios = self.compute_running_mean(window_s)
        return ratios[np.maximum.accumulate(abs(ratios - 1) <= 0.2)]


class StreamlocController:
    def __init__(self, trial, scene, set_point):
        height, width = scene.shape
        frame_fields = {"camera": scene.camera, "height": height, "width": width}
        hello = Hello(
            version=VERSION, run="closed-loop", dtype="uint16", laser=trial.limits, goal=Goal(), **frame_fields
        )
        started, settings = datetime.fromtimestamp(0, UTC), trial.settings.model_dump()
        self.now, self.level = 0.0, trial.initial_level
        self.loop = FeedbackLoop(
            hello, RunInfo(id=hello.run, name="", started=started, settings=settings, **frame_fields), self.get_time
        )
        self.meter = DensityMeter(scene.camera, scene.shape, None, self.loop.density_tracker.fits_overlaps)
        self.loop.handle_laser_report(LaserReport(time_s=0, cause="read", level=self.level))
        self.loop.arm()

    def get_time(self):
        return self.now

    @property
    def state(self):
        return self.loop.get_status()["state"]

    def step(self, results, now):
        self.now = now
        for result, times in results:
            if reading := self.meter.add(result, times, self.loop.is_crowded):
                self.loop.handle_reading(reading)
        if command := self.loop.poll_command():
            self.level = command.level or 0
            self.loop.handle_laser_report(
                LaserReport(time_s=now, cause="command", level=self.level, frame=command.frame)
            )


def build_scene(trial):
    """Return the scene and its emitters per frame at the default set point, computed from the ground truth only."""
    scene = CELL.model_copy(update={"shape": (trial.frame_size,) * 2, "seed": trial.seed, "structure": "filaments"})
    probe = Microscope(scene.model_copy(update={"molecules": 50_000, "density_per_um2": 1e6 / trial.frame_size**2}))
    truth = probe.snap()[1]
    cell_count = round(scene.size_nm[0] / CELL_SIZE_NM)
    limits = [(0, length_nm) for length_nm in scene.size_nm]
    counts = np.histogram2d(truth["x_nm"], truth["y_nm"], cell_count, limits)[0]
    field_um2 = math.prod(scene.size_nm) / 1e6
    area_um2 = field_um2 / cell_count**2 * counts.sum() ** 2 / (counts * (counts - 1)).sum()
    overlap_fraction = 0.1 if trial.settings.overlaps in ("reject", "keep") else 0.35
    set_point = -math.log(1 - overlap_fraction) / (math.pi * (3 * scene.psf_sigma_nm / 1000) ** 2) * area_um2
    molecules = round(set_point / (1 + scene.on_frames) * trial.fps * trial.sample_lifetime_s / scene.blinks)
    return scene.model_copy(update={"molecules": molecules, "density_per_um2": set_point / field_um2}), set_point


def run_trial(trial, controller_class=StreamlocController):
    scene, set_point = build_scene(trial)
    microscope, controller = Microscope(scene), controller_class(trial, scene, set_point)
    trace, queue = Trace(), deque()
    frames_per_step, now = round(STEP_S * trial.fps), 0.0
    with ThreadPoolExecutor(1) as executor:
        pipeline = Pipeline(scene.camera, trial.settings, executor, immutable_pixels=True)
        while now < trial.duration_s and microscope.unbleached_count > trial.min_pool_fraction * scene.molecules:
            initial_activation = 100 * math.exp(-now / trial.initial_decay_s) if trial.initial_decay_s else 0
            microscope.activation = controller.level + initial_activation
            start_s, end_s = trial.defocus_interval_s
            microscope.defocus(trial.defocus_factor if start_s <= now < end_s else 1)
            first_frame = microscope.frame_index
            frames, truths = zip(*(microscope.snap() for _ in range(frames_per_step)), strict=True)
            chunk = FrameChunk(first_frame, np.stack(frames))
            futures = pipeline.submit(chunk) or [pipeline.submit_provisional(chunk)]
            # As in a live run, a held frame is measured once, from its provisional result.
            results = [future.result() for future in futures if future.result().chunk.first_frame >= first_frame]
            now = microscope.frame_index / trial.fps
            undeclared_delay_s = 0 if trial.delay_is_declared else trial.delay_s
            queue.append(
                [(result, undeclared_delay_s + _compute_frame_times(result.chunk, trial.fps)) for result in results]
            )
            controller.step(queue.popleft() if len(queue) > round(trial.delay_s / STEP_S) else [], now)
            emitters = Localizations.concatenate(truths)
            truth = _to_points(emitters)[(emitters["molecule"] >= 0) & (emitters["photons"] >= MIN_ON_PHOTONS)]
            found = np.concatenate([_to_points(result.localizations) for result in results])
            distance, matches = KDTree(truth).query(found, distance_upper_bound=MATCH_RADIUS_NM)
            trace.usable.append(len(set(matches[distance < np.inf])))
            trace.ratio.append(len(truth) / frames_per_step / set_point)
            trace.level.append(controller.level)
            trace.pool.append(microscope.unbleached_count / scene.molecules)
            trace.state.append(controller.state)
    return trace


def _compute_frame_times(chunk, fps):
    return (chunk.first_frame + 1 + np.arange(len(chunk))) / fps


def _to_points(table):
    return np.column_stack([table["x_nm"], table["y_nm"], 1e3 * table["frame"]])
