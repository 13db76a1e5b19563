"""Health checks that compare a block of frames with a baseline from earlier blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.activation import ActivationHistory
from streamloc.core.camera import MIN_SHOT_LEVEL_STDS, Camera

FindingText = tuple[str, str]  # (message, action)

DENSE_PER_UM2, DENSE_CROWDED_FRACTION = 1.0, 0.35
SPARSE_PER_UM2, SPARSE_PER_FRAME = 0.005, 5
DEFOCUS_WIDTH_RATIO = 1.15  # relative to the baseline's minimum width
DEFOCUS_FRACTION_INCREASE = 0.3  # in the fraction of spots that are too wide or out of range
# A fit covers only the centre of a very wide spot, so it reports a slightly larger width and far fewer photons.
DIM_DEFOCUS_WIDTH_RATIO, DIM_PHOTON_RATIO = 1.06, 0.5
SUDDEN_LOSS_RATE_RATIO = 0.15  # spots per frame, relative to the preceding blocks
DEFOCUS_BACKGROUND_RATIO = 1.02  # defocus spreads the spots' light into the background, which a lowered laser does not
# Overlapping spots are wide, so the width's baseline restarts when the rate has risen and the spots are no dimmer.
RATE_RISE_RATIO, UNDIMMED_PHOTON_RATIO = 1.5, 0.8
DROPPED_STEP_FACTOR = 0.5  # steps that together lower the rate this much are reported as the cause of a low rate
DEPLETED_RATE_RATIO = 0.2  # spots per frame, relative to the run's mean
MIN_DEPLETED_LEVEL = 0.1  # of the laser's range; a rate at a lower level does not predict that at the ceiling
OUT_OF_RANGE_FRACTION = 0.25
SATURATED_FRACTION = 0.01
BACKGROUND_RISE_RATIO, BACKGROUND_RISE_PHOTONS = 1.5, 5.0
CONVERSION_MISMATCH_RATIO = 1.44  # of variances, at which precisions are wrong by 20%
REPEATED_FRACTION = 0.1
MAX_LAG_S = 2.0
MIN_SPOT_COUNT = 40  # minimum sample size for a mean or a fraction


@dataclass(frozen=True)
class BlockStatistics:
    frame_count: int
    spot_counts: NDArray[Any]  # per frame
    spot_count: int
    density_per_um2: float
    crowded_fraction: float  # this and the next two are fractions of spot_count
    wide_fraction: float
    out_of_range_fraction: float
    sigma_nm: float | None  # None in 3D, where the width depends on z
    photons: float
    brightest_adu: float
    brightest_spot_count: int  # in distinct frames
    repeated_frame_count: int  # copies of the preceding frame
    level_adu: float
    variance_adu: float
    lag_s: float
    laser_fraction: float  # the block's minimum; NaN if it is not reported

    @classmethod
    def from_statistics(cls, rows: Mapping[str, NDArray[Any]], area_um2: float) -> Self:
        frame_count, row_counts = len(rows["frame"]), rows["localizations"]
        spot_counts = rows["detections"] - rows["faint"]  # 3D detection yields many noise peaks
        spot_count = int(spot_counts.sum())
        is_2d = not rows["z_precision_nm"].any()
        brightest_adu = rows["brightest_adu"].max()
        # Noise makes it unlikely that two frames agree in all of these, unless one is a copy of the other.
        fingerprints = np.column_stack([rows[name] for name in ("level_adu", "variance_adu", "brightest_adu")])
        has_noise = rows["variance_adu"] > 0
        is_distinct = ~has_noise
        is_distinct[np.unique(fingerprints, axis=0, return_index=True)[1]] = True
        return cls(
            frame_count=frame_count,
            spot_counts=spot_counts,
            spot_count=spot_count,
            density_per_um2=spot_count / frame_count / area_um2,
            crowded_fraction=rows["crowded"].sum() / max(spot_count, MIN_SPOT_COUNT),
            wide_fraction=rows["wide"].sum() / max(spot_count, MIN_SPOT_COUNT),
            out_of_range_fraction=rows["out_of_range"].sum() / max(spot_count, MIN_SPOT_COUNT),
            sigma_nm=rows["sigma_nm"] @ row_counts / row_counts.sum()
            if is_2d and row_counts.sum() >= MIN_SPOT_COUNT
            else None,
            photons=rows["photons"] @ row_counts / max(row_counts.sum(), 1),
            brightest_adu=float(brightest_adu),
            brightest_spot_count=int(
                rows["at_brightest"][is_distinct & (rows["brightest_adu"] == brightest_adu)].sum()
            ),
            repeated_frame_count=int((has_noise[1:] & (fingerprints[1:] == fingerprints[:-1]).all(axis=1)).sum()),
            level_adu=float(rows["level_adu"].mean()),
            variance_adu=float(rows["variance_adu"].mean()),
            lag_s=float(rows["lag_s"].min()) if "lag_s" in rows else 0.0,
            laser_fraction=float(rows["laser_fraction"].min()) if "laser_fraction" in rows else math.nan,
        )

    @property
    def spots_per_frame(self) -> float:
        return self.spot_count / self.frame_count

    @property
    def is_dense(self) -> bool:
        return self.density_per_um2 > DENSE_PER_UM2 or self.crowded_fraction > DENSE_CROWDED_FRACTION


@dataclass(frozen=True)
class HealthBaseline:
    frame_count: int = 0
    usable_frame_count: int = 0  # frames in blocks that were neither too dense nor defocused
    usable_spot_count: int = 0
    usable_level_sum: float = 0  # of the laser's level over those frames
    recent_spots_per_frame: tuple[float, ...] = ()  # of the last two blocks that were in focus
    recent_photons: tuple[float, ...] = ()  # mean photons per spot in the same blocks
    recent_background: float = math.inf  # in the last block that was in focus
    min_spots_per_frame: float = math.inf  # this and the next four are minima over the usable blocks
    min_sigma_nm: float = math.inf
    min_wide_fraction: float = math.inf
    min_out_of_range_fraction: float = math.inf
    min_background: float = math.inf
    is_defocused: bool = False
    activation: ActivationHistory = field(default_factory=ActivationHistory)

    @property
    def mean_spots_per_frame(self) -> float:
        return self.usable_spot_count / max(self.usable_frame_count, 1)


def run_health_checks(
    block: BlockStatistics, baseline: HealthBaseline, camera: Camera
) -> tuple[dict[str, FindingText], HealthBaseline]:
    """Return the text of each finding that `block` triggers, by kind, and `baseline` updated with `block`."""
    background = (block.level_adu - camera.offset) * camera.photons_per_adu
    if _has_rate_risen(block, baseline):
        baseline = replace(baseline, min_spots_per_frame=math.inf, min_sigma_nm=math.inf, min_wide_fraction=math.inf)
    if not (focus := _check_focus(block, baseline, background)):
        activation = baseline.activation.add_block(
            block.spot_counts, block.laser_fraction, baseline.mean_spots_per_frame
        )
        baseline = replace(baseline, activation=activation)
    low_rate = {} if focus else _check_low_rate(block, baseline)
    repetition = _check_repetition(block)
    texts = {
        "focus_lost": focus,
        # In the first block, background patches are still counted as out of range.
        "out_of_range": None if focus or not baseline.frame_count else _check_z_range(block),
        "saturated": _check_saturation(block),
        "repeated_frames": repetition,
        "too_dense": None if focus else _check_high_density(block),
        "too_sparse": None if focus or low_rate or repetition else _check_low_density(block),
        "rising_background": None if focus or block.is_dense else _check_background(background, baseline),
        **low_rate,
        "camera_mismatch": None if focus or block.is_dense or repetition else _check_camera_noise(block, camera),
        "falling_behind": _check_lag(block),
    }
    baseline = replace(baseline, frame_count=baseline.frame_count + block.frame_count, is_defocused=bool(focus))
    if not focus:
        baseline = replace(
            baseline,
            recent_background=background,
            recent_spots_per_frame=()
            if block.is_dense
            else (*baseline.recent_spots_per_frame[-1:], block.spots_per_frame),
        )
        baseline = replace(
            baseline, recent_photons=() if block.is_dense else (*baseline.recent_photons[-1:], block.photons)
        )
    if not focus and not block.is_dense and block.spot_count:  # without spots the laser may be off
        baseline = replace(
            baseline,
            usable_frame_count=baseline.usable_frame_count + block.frame_count,
            usable_spot_count=baseline.usable_spot_count + block.spot_count,
            usable_level_sum=baseline.usable_level_sum + baseline.activation.level * block.frame_count,
            min_spots_per_frame=min(baseline.min_spots_per_frame, block.spots_per_frame),
            min_sigma_nm=min(baseline.min_sigma_nm, block.sigma_nm or math.inf),
            min_wide_fraction=min(baseline.min_wide_fraction, block.wide_fraction)
            if block.spot_count >= MIN_SPOT_COUNT
            else baseline.min_wide_fraction,
            min_out_of_range_fraction=min(
                baseline.min_out_of_range_fraction,
                block.out_of_range_fraction if block.spot_count >= MIN_SPOT_COUNT else math.inf,
            ),
            min_background=min(baseline.min_background, max(background, 0)),
        )
    return {kind: text for kind, text in texts.items() if text}, baseline


def _has_rate_risen(block: BlockStatistics, baseline: HealthBaseline) -> bool:
    return (
        not baseline.is_defocused
        and not block.is_dense
        and block.spots_per_frame > RATE_RISE_RATIO * baseline.min_spots_per_frame
        and block.photons > UNDIMMED_PHOTON_RATIO * max(baseline.recent_photons, default=0)
    )


def _check_focus(block: BlockStatistics, baseline: HealthBaseline, background: float) -> FindingText | None:
    action = "Refocus, and check the focus lock and the immersion oil"
    recent_rate = max(baseline.recent_spots_per_frame, default=0)
    density_rose = block.is_dense and block.spots_per_frame > 1.5 * recent_rate  # merged spots are also wide
    width_ratio = (
        DIM_DEFOCUS_WIDTH_RATIO
        if block.photons < DIM_PHOTON_RATIO * max(baseline.recent_photons, default=0)
        else DEFOCUS_WIDTH_RATIO
    )
    if not density_rose and block.sigma_nm and block.sigma_nm > width_ratio * baseline.min_sigma_nm:
        return (
            f"Focus is lost: the PSF width has risen from {baseline.min_sigma_nm:.0f} to {block.sigma_nm:.0f} nm",
            action,
        )
    if not density_rose and block.wide_fraction > baseline.min_wide_fraction + DEFOCUS_FRACTION_INCREASE:
        return f"Focus is lost: {block.wide_fraction:.0%} of the spots are too wide to fit", action
    if (
        not density_rose
        and block.out_of_range_fraction > baseline.min_out_of_range_fraction + DEFOCUS_FRACTION_INCREASE
    ):
        return f"Focus is lost: {block.out_of_range_fraction:.0%} of the spots have left the calibrated z range", action
    if (
        recent_rate * block.frame_count >= MIN_SPOT_COUNT
        and block.spots_per_frame < (2 if baseline.is_defocused else 1) * SUDDEN_LOSS_RATE_RATIO * recent_rate
        and background > DEFOCUS_BACKGROUND_RATIO * max(baseline.recent_background, 1)
    ):
        return (
            f"Focus may be lost: spots fell suddenly from {recent_rate:.1f} to {block.spots_per_frame:.1f} per frame, "
            "and the background rose",
            action,
        )
    return None


def _check_z_range(block: BlockStatistics) -> FindingText | None:
    if block.out_of_range_fraction < OUT_OF_RANGE_FRACTION:
        return None
    return (
        f"{block.out_of_range_fraction:.0%} of the spots lie beyond the calibrated z range, and are left out",
        "Focus on the middle of the structure, and check that the PSF calibration is of these optics",
    )


def _check_low_rate(block: BlockStatistics, baseline: HealthBaseline) -> dict[str, FindingText]:
    """Return the finding, by kind, for a rate far below the run's mean. A laser that is known to be lower is none."""
    mean_rate, activation = baseline.mean_spots_per_frame, baseline.activation
    low_rate = DEPLETED_RATE_RATIO * mean_rate
    if mean_rate * block.frame_count < MIN_SPOT_COUNT or block.spots_per_frame >= low_rate:
        return {}
    rates = f"{block.spots_per_frame:.1f} spots per frame, against {mean_rate:.1f} over the run"
    if activation.step_factor < DROPPED_STEP_FACTOR:
        action = "Unless you lowered a laser yourself, check the lasers and the focus"
        return {"rate_dropped": (f"The blinking rate dropped abruptly: {rates}", action)}
    if activation.level >= MIN_DEPLETED_LEVEL and activation.predict_rate(1) < low_rate:
        action = "Refresh the buffer, or stop"
        if math.isnan(block.laser_fraction):
            action = "Raise the activation laser or refresh the buffer; if that brings no more, stop"
        return {"used_up": (f"The sample is nearly bleached: {rates}", action)}
    mean_level = baseline.usable_level_sum / baseline.usable_frame_count
    if math.isnan(block.laser_fraction) or activation.predict_rate(mean_level) >= low_rate:
        return {}
    message = f"Few molecules are blinking: {rates}, with the laser at {activation.level:.0%} of its range"
    return {"low_activation": (message, "Raise the activation laser")}


def _check_saturation(block: BlockStatistics) -> FindingText | None:
    """Report saturation if many spots share the maximum value, which noise makes unlikely without clipping."""
    if block.brightest_spot_count < max(5, SATURATED_FRACTION * block.spot_count):
        return None
    return (
        f"The camera is saturated: {block.brightest_spot_count / block.spot_count:.0%} of the spots reach "
        f"{block.brightest_adu:,.0f} ADU",
        "Lower the gain, the exposure or the excitation, or use a higher bit depth",
    )


def _check_repetition(block: BlockStatistics) -> FindingText | None:
    if block.repeated_frame_count < max(5, REPEATED_FRACTION * block.frame_count):
        return None
    return (
        f"{block.repeated_frame_count / block.frame_count:.0%} of the frames are copies of the preceding frame, "
        "and repeat its molecules",
        "Check the camera's trigger and the program that sends or converts the frames",
    )


def _check_high_density(block: BlockStatistics) -> FindingText | None:
    if not block.is_dense:
        return None
    rejected = f", and {block.crowded_fraction:.0%} overlap too much to use" if block.crowded_fraction >= 0.01 else ""
    return (
        f"Too dense: {block.density_per_um2:.2f} spots per µm² per frame{rejected}",
        "Lower the activation laser or its set point, or wait; for DNA-PAINT, dilute the imager",
    )


def _check_low_density(block: BlockStatistics) -> FindingText | None:
    if block.frame_count < 20 or block.density_per_um2 >= SPARSE_PER_UM2 or block.spots_per_frame >= SPARSE_PER_FRAME:
        return None
    return (
        f"Too sparse: {block.spots_per_frame:.2f} spots per frame",
        "Check the focus and raise the activation laser; for DNA-PAINT, add imager",
    )


def _check_background(photons: float, baseline: HealthBaseline) -> FindingText | None:
    if photons < max(
        BACKGROUND_RISE_RATIO * baseline.min_background, baseline.min_background + BACKGROUND_RISE_PHOTONS
    ):
        return None
    return (
        f"The background has risen from {baseline.min_background:.0f} to {photons:.0f} photons per pixel",
        "Check for room light and the TIRF angle, and lower the activation laser",
    )


def _check_camera_noise(block: BlockStatistics, camera: Camera) -> FindingText | None:
    """Report a mismatch if the background's variance implies another `camera.electrons_per_adu`.

    In ADU, variance = shot / k + (read noise / k)² + 1/12, where k is the electrons per ADU.
    """
    signal, variance = block.level_adu - camera.offset, block.variance_adu - 1 / 12
    if variance <= 0 or signal < MIN_SHOT_LEVEL_STDS * math.sqrt(variance):
        return None  # too dark to estimate k, or the background has been subtracted
    shot = camera.excess_noise * camera.em_gain * signal
    suggested = (shot + math.sqrt(shot**2 + 4 * variance * camera.read_noise_e**2)) / (2 * variance)
    if abs(math.log(suggested / camera.electrons_per_adu)) < math.log(CONVERSION_MISMATCH_RATIO) + 0.75 / math.sqrt(
        block.frame_count
    ):
        return None
    action = "Check the conversion factor, the EM gain and the offset, since photons and precisions depend on them"
    if abs(math.log(suggested * camera.electrons_per_adu)) < 0.25:
        action = "That looks like ADU per electron: give its inverse"
    elif camera.em_gain == 1 and abs(math.log(2 * suggested / camera.electrons_per_adu)) < 0.3:
        action = (
            "An EMCCD doubles the variance like this: give its EM gain separately from the data sheet's conversion "
            "factor. For another camera, check the conversion factor and the offset"
        )
    return (
        f"The data's noise disagrees with the camera's settings: it suggests {float(f'{suggested:.2g}'):g} electrons "
        f"per ADU, not {camera.electrons_per_adu:g}",
        action,
    )


def _check_lag(block: BlockStatistics) -> FindingText | None:
    if block.lag_s < MAX_LAG_S:
        return None
    return (
        f"The analysis fell {block.lag_s:.0f} s behind the camera",
        "Close other programs, give it more workers, or crop the frame or lower the frame rate",
    )
