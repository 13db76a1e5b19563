"""Forecast the resolution after more acquisition time, from the FRC and the history of the blink count."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from streamloc.analysis.precision import Nena
from streamloc.analysis.resolution import CONFIDENCE_SIGMAS, MAX_FORECAST_FACTOR, Frc

FORECAST_MINUTES: tuple[float, ...] = (1, 2, 5, 10, 30)
RATE_WINDOW_S, MAX_RATE_WINDOW_FRACTION = 30.0, 0.25  # the blink rate is measured in the last two such windows
RATE_MARGIN = 1.2  # on the number of future blinks
# Repeated blinks of a molecule add to the FRC only until it bleaches, so the signal-to-noise ratio grows with a power
# of the blink count between this and 1.
MIN_GROWTH_EXPONENT = 0.5
LIMIT_MARGIN = 1.05  # on the precision's FWHM, whose estimate changes as the run continues
MAX_DRIFT_SNR_FACTOR = 3.0
MAX_RANGE_RATIO = 4.0  # of a range's ends; a forecast that is less certain is omitted


@dataclass(frozen=True)
class Forecast:
    minutes: float
    resolution_nm: float  # at least the precision's FWHM
    range_nm: tuple[float, float]
    gain: float  # relative improvement of the FRC resolution, at the higher of the recent and the run's mean blink rate


def compute_precision_limit_nm(nena: Nena | None, reported_precision_nm: float) -> float:
    """Return the FWHM of the localization error: by `nena`, or else by the RMS `reported_precision_nm`."""
    return math.sqrt(8 * math.log(2)) * (nena.precision_nm if nena else reported_precision_nm)


def forecast_resolution(
    frc: Frc, times_s: ArrayLike, blink_counts: ArrayLike, limit_nm: float, drift_error_nm: float = 0
) -> list[Forecast]:
    """Return a forecast for each of `FORECAST_MINUTES` that adds at most three times the blinks so far.

    `blink_counts` is cumulative, at `times_s` from the run's start on. `limit_nm` is the finest resolution to predict.
    `drift_error_nm` is the error of the drift correction in `frc`, which the end of the run may remove.
    The list is empty if there is not enough data.
    """
    times_s, blink_counts = np.asarray(times_s, float), np.asarray(blink_counts, float)
    if not (resolution_nm := frc.resolution_nm) or (elapsed_s := float(times_s[-1] - times_s[0])) <= 0:
        return []
    window_s = min(RATE_WINDOW_S, MAX_RATE_WINDOW_FRACTION * elapsed_s)
    window_counts = np.diff(np.interp(times_s[-1] - window_s * np.array([2, 1, 0]), times_s, blink_counts))
    earlier_rate, rate = ((window_counts + 1) / window_s).tolist()
    decay_per_s = max(math.log(earlier_rate / rate), 1e-9) / window_s
    max_rate = max(rate, earlier_rate, float(blink_counts[-1]) / elapsed_s)
    max_minutes = (MAX_FORECAST_FACTOR - 1) * frc.blinks / max_rate / 60
    drift_factor = math.exp(min(2 * (math.pi * drift_error_nm / resolution_nm) ** 2, math.log(MAX_DRIFT_SNR_FACTOR)))

    def predict_growth(duration_s: float, decay_per_s: float) -> float:
        """Return the blinks in `duration_s` at a rate that decays by `decay_per_s`, relative to those so far."""
        return -float(rate) * math.expm1(-decay_per_s * duration_s) / decay_per_s / frc.blinks

    def find_resolution_nm(snr_factor: float, offset_sigmas: float = 0) -> float:
        return frc.find_crossing_nm(snr_factor, offset_sigmas) or resolution_nm

    forecasts = []
    for minutes in [value for value in FORECAST_MINUTES if value <= max_minutes] or [float(f"{max_minutes:.2g}")]:
        duration_s = 60 * minutes
        max_growth = max_rate * duration_s / frc.blinks
        min_growth = predict_growth(duration_s, 2 * decay_per_s) / RATE_MARGIN
        expected_nm, low_nm, high_nm = (
            max(value, limit_nm)
            for value in (
                find_resolution_nm(1 + predict_growth(duration_s, decay_per_s)),
                find_resolution_nm((1 + RATE_MARGIN * max_growth) * drift_factor, CONFIDENCE_SIGMAS),
                find_resolution_nm((1 + min_growth) ** MIN_GROWTH_EXPONENT, -CONFIDENCE_SIGMAS),
            )
        )
        low_nm, high_nm = low_nm / LIMIT_MARGIN if low_nm == limit_nm else low_nm, max(high_nm, limit_nm * LIMIT_MARGIN)
        gain = 1 - find_resolution_nm(1 + max_growth) / resolution_nm
        if high_nm <= MAX_RANGE_RATIO * low_nm:
            forecasts.append(Forecast(minutes, expected_nm, (low_nm, high_nm), gain))
    return forecasts
