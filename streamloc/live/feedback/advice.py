"""Feedback messages shown to the user."""

from streamloc.live.feedback.reading_validator import HoldReason

TOLERANCE_FACTOR = 1.25  # a density within this factor of the set point needs no adjustment

HOLD_MESSAGES: dict[HoldReason, str] = {
    "stale": "No new frames: the camera has paused, or the analysis is lagging.",
    "dropped": "Too many frames are being dropped.",
    "saturated": "The camera is saturated.",
    "bright": "Waiting for the initial fluorescence to switch off.",
    "dense": "Too dense to resolve single molecules.",
    "blind": "The molecules have vanished or blurred: check the focus and the imaging laser.",
}
ENDED_MESSAGE = "The acquisition has ended."
UNKNOWN_LASER_NOTICE = "The acquisition is disconnected, so the laser may still be on: check it at the microscope."
DEPLETED_MESSAGE = "The sample is bleached: the maximum activation gives too few molecules."


def format_advice(hold_reason: HoldReason | None, ratio: float, paint: bool, level: float | None) -> str:
    """Return advice for a user who adjusts the density manually. `ratio` is the density divided by its set point."""
    quantity = "the imager concentration" if paint else "the activation"
    if hold_reason:
        return HOLD_MESSAGES[hold_reason] + (f" Lower {quantity} at least threefold." if hold_reason == "dense" else "")
    if 1 / TOLERANCE_FACTOR < ratio < TOLERANCE_FACTOR:
        return f"The density is at its set point: keep {quantity} as it is."
    if ratio < 0.1:
        return f"Almost no molecules are blinking. If the sample is in focus, raise {quantity}."
    target = f", to about {level / ratio:.2g}" if level and not paint else ""
    return f"{'Lower' if ratio > 1 else 'Raise'} {quantity} {max(ratio, 1 / ratio):.1f}-fold{target}."
