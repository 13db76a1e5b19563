"""Iteratively align beads in x, y and z to their average, until both converge."""

from collections.abc import Sequence

import numpy as np

from streamloc.calibration.psf.bead_screening import Bead, BeadRejection
from streamloc.calibration.psf.smoothing import BeadPlanes, SmoothPsf
from streamloc.calibration.psf.stack import Floats, Images
from streamloc.calibration.psf.subpixel_shift import (
    compute_gradients,
    compute_pixel_radii,
    find_center_of_symmetry,
    recenter_images,
)

SHIFT_MARGIN_PX = 2  # padding on each side of a box, for subpixel shifts
MIN_ITERATIONS, MAX_ITERATIONS = 3, 16
XY_TOLERANCE_PX, Z_TOLERANCE_NM = 0.003, 0.5
# A bead is an outlier if its relative residual exceeds both this minimum and this factor times the median.
MIN_OUTLIER_RESIDUAL, OUTLIER_RESIDUAL_FACTOR = 0.04, 2.5


class BeadAlignment:
    """One bead's alignment to the average. Each plane has its own amplitude and background, to allow for flicker."""

    def __init__(self, bead: Bead, box: Images, stage_nm: Floats, scale: float) -> None:
        self.bead, self._center_pixel = bead, np.rint(bead.xy)
        self._box_size = box.shape[-1] - 2 * SHIFT_MARGIN_PX
        border = compute_pixel_radii(box.shape[-1]) > self._box_size / 2
        self._box = box - np.median(box[..., border], axis=-1)[..., None, None]
        self._stage_nm = stage_nm
        self._weights = np.stack(
            [_compute_pixel_weights(neighbours, self._box_size, scale) for neighbours in bead.neighbours]
        )
        for weights, center, (first, last) in zip(self._weights, self._center_pixel, bead.bounds, strict=True):
            pixels = center + np.arange(self._box_size)[:, None] - self._box_size // 2
            columns, rows = ((pixels >= first) & (pixels <= last)).T
            weights *= np.outer(rows, columns)
        self.intensity = self._resample_box() * self._weights
        self._variance = _estimate_noise_variance(self.intensity)

    @property
    def planes(self) -> BeadPlanes:
        return BeadPlanes(self._stage_nm - self.bead.z_nm, self.intensity, self.bead.brightness, self._variance)

    def _resample_box(self) -> Images:
        offsets = enumerate(self.bead.xy - self._center_pixel)
        return np.stack(
            [recenter_images(self._box[:, channel], offset, self._box_size) for channel, offset in offsets], 1
        )

    def initialize_z(self, reference: BeadAlignment, step_nm: float) -> None:
        """Set `bead.z_nm` by cross-correlating the planes with those of `reference`, over at least half of them."""
        planes, reference_planes = (item.intensity.reshape(len(item.intensity), -1) for item in (self, reference))
        correlation = (planes @ reference_planes.T) / (
            np.outer(*(np.linalg.norm(item, axis=1) for item in (planes, reference_planes))) + 1e-12
        )
        min_overlap = (min(correlation.shape) + 1) // 2
        lag = max(
            range(min_overlap - len(planes), len(reference_planes) - min_overlap + 1),
            key=lambda lag: correlation.diagonal(lag).mean(),
        )
        self.bead.z_nm = self._stage_nm[0] - reference._stage_nm[0] - lag * step_nm

    def refine_position(self, psf: SmoothPsf) -> bool:
        """Take one Gauss-Newton step in x, y and z, updating `bead`. Return True if the step is within tolerance."""
        z_nm = self._stage_nm - self.bead.z_nm
        model, covered = psf.evaluate(z_nm), psf.compute_coverage(z_nm).astype(np.float32)[:, None, None, None]
        template = model.copy()
        for channel, neighbours in enumerate(self.bead.neighbours):
            for dx, dy, ratio in neighbours:  # neighbours are assumed to have this bead's shape and z
                template[:, channel] += np.float32(ratio) * recenter_images(model[:, channel], (-dx, -dy))
        template = self._subtract_mean(template)
        amplitudes, residual = self._fit_amplitudes(self._subtract_mean(self._resample_box()), template)
        gradient_x, gradient_y = compute_gradients(model)
        channel_masks = np.eye(model.shape[1], dtype=np.float32)[:, :, None, None]
        derivatives = [gradient * mask for mask in channel_masks for gradient in (gradient_x, gradient_y)] + [
            psf.evaluate(z_nm, 1)
        ]
        jacobian = np.stack(
            [
                (amplitudes * self._fit_amplitudes(self._subtract_mean(derivative), template)[1]).ravel()
                for derivative in derivatives
            ]
        )
        weighted = jacobian * (self._weights * covered).ravel()
        step = -np.linalg.lstsq((weighted @ jacobian.T).astype(float), weighted @ residual.ravel())[0]
        step /= max(1, abs(step[:-1]).max(), abs(step[-1]) / 100)
        residual = self._weights * (residual + (step.astype(np.float32) @ jacobian).reshape(residual.shape))
        self.bead.xy += step[:-1].reshape(-1, 2)
        self.bead.z_nm += float(step[-1])
        self.bead.z_errors = np.c_[z_nm, self._compute_z_errors(jacobian, residual)]
        self.intensity = amplitudes * model + residual
        self._variance = _estimate_noise_variance(residual)
        # The covariance of consecutive planes' residuals measures the difference in shape, free of noise.
        residual *= covered
        covariance = float(np.vdot(residual[1:], residual[:-1]))
        self.bead.relative_residual = float(
            np.sqrt(max(covariance, 0) / (np.sum((amplitudes * model * covered) ** 2) + 1e-12))
        )
        return bool(abs(step[:-1]).max() < XY_TOLERANCE_PX and abs(step[-1]) < Z_TOLERANCE_NM)

    def _compute_z_errors(self, jacobian: Images, residual: Images) -> Floats:
        """Return each plane's individually fitted z minus its stage z, in nm."""
        by_plane = jacobian.reshape(len(jacobian), len(residual), -1).swapaxes(0, 1)
        inverse = np.linalg.pinv((by_plane @ by_plane.swapaxes(1, 2)).astype(float), hermitian=True)
        return np.asarray((inverse @ (by_plane @ residual.reshape(len(residual), -1, 1)))[:, -1, 0])

    def _subtract_mean(self, images: Images) -> Images:
        """Return `images` minus the weighted mean of each plane and channel."""
        means = np.einsum("pcyx,cyx->pc", images, self._weights) / self._weights.sum(axis=(1, 2))
        return np.asarray(images - means[..., None, None])

    def _fit_amplitudes(self, images: Images, template: Images) -> tuple[Images, Images]:
        """Return the least-squares amplitude of `template` in each plane of `images`, and the residual."""
        weighted = template * self._weights
        products = [np.einsum("pcyx,pcyx->p", operand, weighted)[:, None, None, None] for operand in (images, template)]
        amplitudes = products[0] / (products[1] + np.float32(1e-20))
        return amplitudes, images - amplitudes * template


def _estimate_noise_variance(planes: Images) -> float:
    """Return the mean noise variance per pixel, from second differences along z, which suppress the smooth signal."""
    return float(np.median(np.mean(np.diff(planes, 2, axis=0) ** 2, axis=(1, 2, 3)))) / 6


def _compute_pixel_weights(neighbours: Floats, box_size: int, scale: float) -> Images:
    """Return the approximate fraction of each pixel's intensity that comes from the central bead.

    That fraction of the pixel's residual is attributed to the bead, and the rest to its `neighbours`.
    """
    y, x = np.indices((box_size, box_size)) - box_size // 2
    intensities = [
        ratio / (1 + ((x - dx) ** 2 + (y - dy) ** 2) / (2 * scale) ** 2) ** 3 for dx, dy, ratio in neighbours
    ]
    central = 1 / (1 + (x**2 + y**2) / (2 * scale) ** 2) ** 3
    return np.asarray(central / (central + sum(intensities)), np.float32)


def average_beads(alignments: Sequence[BeadAlignment], step_nm: float) -> SmoothPsf:
    """Align the beads and return their average PSF. Set `rejection` on beads whose shape is an outlier.

    The origin is the PSF's centre of symmetry in x and y, and the beads' mean in z.
    """
    reference = sorted(alignments, key=lambda alignment: alignment.bead.brightness)[len(alignments) // 2]
    for alignment in alignments:
        alignment.initialize_z(reference, step_nm)
    for iteration in range(1, MAX_ITERATIONS + 1):
        psf = _build_average_psf(alignments, step_nm)
        converged = [alignment.refine_position(psf) for alignment in alignments]
        residuals = np.array([alignment.bead.relative_residual for alignment in alignments])
        # The worst outliers distort the average, so they are rejected first.
        limit = max(MIN_OUTLIER_RESIDUAL, OUTLIER_RESIDUAL_FACTOR * float(np.median(residuals)), 0.6 * residuals.max())
        if MIN_ITERATIONS <= iteration < MAX_ITERATIONS - 1 and residuals.max() > limit:
            for alignment in alignments:
                alignment.bead.rejection = (
                    BeadRejection.SHAPE_OUTLIER if alignment.bead.relative_residual > limit else None
                )
            alignments = [alignment for alignment in alignments if not alignment.bead.rejection]
        elif iteration >= MIN_ITERATIONS and all(converged):
            break
    return _build_average_psf(alignments, step_nm)


def _build_average_psf(alignments: Sequence[BeadAlignment], step_nm: float) -> SmoothPsf:
    mean_z = np.mean([alignment.bead.z_nm for alignment in alignments])
    for alignment in alignments:
        alignment.bead.z_nm -= float(mean_z)
    psf = SmoothPsf([alignment.planes for alignment in alignments], step_nm)
    planes = psf.evaluate(np.linspace(psf.z_min_nm, psf.z_max_nm, 15))
    for channel in range(planes.shape[1]):
        center = find_center_of_symmetry(planes[:, channel])
        psf.coefficients[:, channel] = recenter_images(psf.coefficients[:, channel], center)
        for alignment in alignments:
            alignment.bead.xy[channel] += center
    return psf
