"""Estimate how far motion during an exposure elongates single molecules, so that they are not split into pairs."""

import math

import numpy as np

from streamloc.backends.cpu.emitter_columns import ELONGATION_SQUARED, ELONGATION_VARIANCE, Emitters
from streamloc.localization.multi_emitter.model_selection import MIN_LOG_LIKELIHOOD_GAIN
from streamloc.localization.multi_emitter.resolve import MIN_ELONGATION_STD
from streamloc.localization.spot_samples import compute_quantile

CHI_SQUARED_MEDIAN = 2 * math.log(2)  # with 2 degrees of freedom
MIN_SPOT_COUNT = 5  # so that two pairs cannot set the median
TAIL_PROBABILITY = 0.001  # of a single molecule's elongation exceeding the limit at which it is split


def estimate_motion_elongation_std(spots: Emitters) -> float:
    """Return the `elongation_std` at which hardly any of `spots`, which are single molecules, would be split.

    Return 0 unless most of them are significantly elongated. A Brownian path's elongation has an exponential tail,
    which is extrapolated from the quartiles. The optics elongate all spots equally, and give no such tail.
    """
    if len(spots) < MIN_SPOT_COUNT:
        return 0.0
    squares, variances = spots[:, ELONGATION_SQUARED], spots[:, ELONGATION_VARIANCE]
    median_chi_squared = compute_quantile(squares / (variances + MIN_ELONGATION_STD**2), 0.5)
    if median_chi_squared < CHI_SQUARED_MEDIAN * (1.5 + 8 / math.sqrt(len(spots))):
        return 0.0
    elongations = np.sqrt(np.maximum(squares - variances, 0))
    lower, median, upper = (compute_quantile(elongations, fraction) for fraction in (0.25, 0.5, 0.75))
    tail_scale = (upper - lower) / math.log(3)
    return (median + tail_scale * math.log(0.5 / TAIL_PROBABILITY)) / math.sqrt(2 * MIN_LOG_LIKELIHOOD_GAIN)
