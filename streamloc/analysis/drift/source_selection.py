"""Choose between the drift that the fiducials show and the drift that the image shows."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.analysis.drift.curve import Drift, DriftSource

AGREEMENT_SIGMAS, MIN_DISAGREEMENT_NM = 3.0, 1.0  # a lone bead agrees with the image within their sum, RMS
DISAGREEMENT_QUANTILES = (0.025, 0.975)


def select_drift(source: DriftSource, fiducial: Drift, image: Drift) -> Drift:
    """Return the estimate that `source` asks for, with its disagreement with the other.

    With "auto", beads that agree with each other outrank the image, in which a change of the structure looks like
    drift. A lone bead may have detached, so it is used only if the image does not contradict it.
    """
    if fiducial.error_nm is None or image.error_nm is None:
        return fiducial if source == "fiducials" or (source == "auto" and fiducial.error_nm is not None) else image
    filled = _fill_gaps(fiducial, image)
    frames = np.linspace(filled.frames[0], min(filled.frames[-1], image.frames[-1]), 1000)
    differences = filled.at(frames) - image.at(frames)
    if source == "auto":
        tolerance_nm = AGREEMENT_SIGMAS * np.hypot(fiducial.error_nm, image.error_nm) + MIN_DISAGREEMENT_NM
        is_confirmed = np.linalg.norm(differences.std(axis=0)) < tolerance_nm and fiducial.error_nm < image.error_nm
        selected = filled if fiducial.beads > 1 or image.lost or is_confirmed else image
    else:
        selected = fiducial if source == "fiducials" else image
    ranges_nm = np.diff(np.quantile(differences, DISAGREEMENT_QUANTILES, axis=0), axis=0)
    return replace(selected, disagreement_nm=float(np.linalg.norm(ranges_nm)))


def _fill_gaps(fiducial: Drift, image: Drift) -> Drift:
    """Return `fiducial`, following `image` in its `lost` ranges, where no bead was on."""
    if not fiducial.lost or image.lost:
        return fiducial

    def is_in_gap(frames: ArrayLike) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(np.ravel(fiducial.lost), np.asarray(frames), "right") % 2 == 1)

    borders = np.setdiff1d(fiducial.lost, fiducial.frames[[0, -1]])
    anchors = np.union1d(fiducial.frames[1:-1][~is_in_gap(fiducial.frames[1:-1])], borders)
    anchors = np.union1d(anchors, np.setdiff1d(fiducial.frames[[0, -1]], fiducial.lost))
    offset = Drift(anchors, fiducial.at(anchors) - image.at(anchors))
    frames = np.union1d(np.union1d(anchors, fiducial.frames[[0, -1]]), image.frames[is_in_gap(image.frames)])
    shifts = image.at(frames) + offset.at(frames)
    jumps = tuple(sorted({*fiducial.jumps, *(jump for jump in image.jumps if is_in_gap(jump))}))
    error_nm = max(fiducial.error_nm or 0, image.error_nm or 0)
    return replace(fiducial, frames=frames, shifts_nm=shifts - shifts[0], error_nm=error_nm, jumps=jumps, lost=())
