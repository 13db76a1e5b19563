"""Richardson-Lucy deconvolution with a linear penalty on each cell's photons, and a background per frame.

The background is a smooth surface, plus a multiple of the model's steady light.
It maximizes Poisson log-likelihood − Σ penalty × photons. The estimators differ in their choice of penalty.
"""

import numpy as np

from streamloc.deconvolution.forward_model import Floats, ForwardModel, SeparableOperator, Stack
from streamloc.deconvolution.steady_light import fit_steady_light, remove_flat_part
from streamloc.simd import RUN_LENGTH, clip, kernel, load_run, maximum, store_run

KNOT_SPACING = 8.0  # PSF widths between background knots, so that the background cannot fit an emitter
MIN_CELL_PHOTONS = 1e-4  # a multiplicative update cannot leave zero
MIN_INITIAL_GAIN = 0.05  # of the steady light, for the same reason
MAX_MOMENTUM = 0.98
SPECKLE_THRESHOLD = 4.0  # a cell is cleared if the photons within its PSF are below this many standard errors
DEBIAS_ITERATIONS = 20
MAX_LOG_STEP = 0.7  # in log photons


class ModelComponent:
    """Positive values, mapped to pixels by the matrices `vertical` and `horizontal`, and their optimizer state."""

    def __init__(self, vertical: Floats, horizontal: Floats, initial: Stack) -> None:
        self.project = SeparableOperator.from_dense(vertical, horizontal)
        self.back_project = SeparableOperator.from_dense(
            *(matrix.T / matrix.sum(axis=0)[:, None] for matrix in (vertical, horizontal))
        )
        self.values: Stack = np.maximum(self.back_project(initial), MIN_CELL_PHOTONS)
        self.penalty = np.zeros_like(self.values)
        self._velocity = np.zeros_like(self.values)

    def step(self, residual: Stack, momentum: float) -> None:
        gradient = self.back_project(residual)
        _update_values(self.values.ravel(), self._velocity.ravel(), gradient.ravel(), self.penalty.ravel(), momentum)


@kernel
def _update_values(values: Stack, velocity: Stack, gradient: Stack, penalty: Stack, momentum: float) -> None:
    """Multiply `values` by the Richardson-Lucy factor, 1 + gradient − penalty, with Nesterov momentum on its log."""
    for start in range(0, len(values), RUN_LENGTH):
        slope = clip(load_run(gradient, start) - load_run(penalty, start), -MAX_LOG_STEP, MAX_LOG_STEP)
        new_velocity = clip(momentum * load_run(velocity, start) + slope, -MAX_LOG_STEP, MAX_LOG_STEP)
        step = slope + momentum * new_velocity
        store_run(velocity, start, new_velocity)
        factor = 1.0 + step * (1.0 + step * (1 / 2 + step * (1 / 6)))
        store_run(values, start, maximum(load_run(values, start) * factor, MIN_CELL_PHOTONS))


class SteadyComponent:
    """The image `photons` times a gain per frame, which follows flicker and bleaching, and its optimizer state."""

    def __init__(self, photons: Stack, frames: Stack, model: ForwardModel) -> None:
        gains, _ = fit_steady_light(frames, photons, np.ones_like(photons), model)
        self._photons, self._weights = photons[..., None], (photons / photons.sum())[..., None]
        self._gains = np.maximum(gains.ravel(), MIN_INITIAL_GAIN)
        self._velocity, self._penalty = np.zeros_like(self._gains), np.zeros_like(self._gains)

    def compute_photons(self) -> Stack:
        return self._photons * self._gains

    def step(self, residual: Stack, momentum: float) -> None:
        _update_values(self._gains, self._velocity, (self._weights * residual).sum((0, 1)), self._penalty, momentum)


def _build_interpolation_matrix(pixel_count: int, spacing: float) -> Floats:
    """Return the matrix that interpolates linearly from knots about `spacing` apart to `pixel_count` pixels."""
    interval_count = max(round(pixel_count / spacing), 1)
    return np.maximum(
        1 - abs((np.arange(pixel_count)[:, None] + 0.5) * interval_count / pixel_count - np.arange(interval_count + 1)),
        0,
    )


class Deconvolution:
    """The solver state for `photons` of shape (frames, rows, columns).

    Its stacks are padded to a multiple of RUN_LENGTH frames by repeating the last frame.
    """

    def __init__(self, model: ForwardModel, photons: Stack) -> None:
        self.model, self.frame_count, self._iteration = model, len(photons), 0
        self.photons = np.pad(
            photons.transpose(1, 2, 0), ((0, 0), (0, 0), (0, -len(photons) % RUN_LENGTH)), "edge"
        ).copy()
        # Read noise is modelled as the shot noise of an offset, which is larger if the background has been subtracted.
        low_quantile = np.quantile(self.photons, 0.05, axis=(0, 1))
        self._offset = np.maximum(model.noise.dark_variance / model.noise.excess_noise, -2 * low_quantile).astype(
            np.float32
        )
        self._counts = np.maximum(self.photons + self._offset, 0)
        shape, spacing = photons.shape[1:], KNOT_SPACING * model.sigma
        self._steady, unsteady_counts = None, self._counts
        if model.steady_photons is not None and (detail := remove_flat_part(model.steady_photons, model)).any():
            self._steady = SteadyComponent(detail, self.photons.transpose(2, 0, 1), model)
            unsteady_counts = self._counts - self._steady.compute_photons()
        initial_background = np.zeros_like(self._counts) + (low_quantile + self._offset).astype(np.float32)
        self._background = ModelComponent(
            _build_interpolation_matrix(shape[0], spacing),
            _build_interpolation_matrix(shape[1], spacing),
            initial_background,
        )
        self.cells = ModelComponent(
            model.build_blur_matrix(shape[0]),
            model.build_blur_matrix(shape[1]),
            (unsteady_counts - initial_background) / model.zoom**2,
        )

    def iterate(self, iterations: int) -> None:
        for _ in range(iterations):
            residual = self.cells.project(self.cells.values)
            residual += self._compute_background_counts()
            np.divide(self._counts, residual, out=residual)
            residual -= 1
            momentum = min(self._iteration / (self._iteration + 3), MAX_MOMENTUM)
            self.cells.step(residual, momentum)
            self._background.step(residual, momentum)
            if self._steady:
                self._steady.step(residual, momentum)
            self._iteration += 1

    def finish(self) -> None:
        """Clear insignificant cells, then remove the penalty's bias in too few iterations for new emitters to form."""
        local_photons = self.cells.back_project(self.cells.project(self.cells.values)) * self.model.spot_area
        noise = self.model.compute_photon_noise(self.cells.back_project(self.compute_background()))
        self.cells.values[local_photons < SPECKLE_THRESHOLD * noise] = MIN_CELL_PHOTONS
        self.cells.penalty[:], self._iteration = 0, 0
        self.iterate(DEBIAS_ITERATIONS)

    def compute_background(self) -> Stack:
        """Return the background photons in each pixel."""
        return self._compute_background_counts() - self._offset

    def _compute_background_counts(self) -> Stack:
        counts = self._background.project(self._background.values)
        if self._steady:
            counts += self._steady.compute_photons()
        return counts

    def compute_expected_photons(self) -> Stack:
        return self.cells.project(self.cells.values) + self.compute_background()

    def compute_gradient_noise(self) -> Stack:
        """Return the standard deviation of each cell's gradient due to noise, at the local mean intensity."""
        steady = self._steady.compute_photons() if self._steady else np.float32(0)
        smooth = self._background.project(self._background.back_project(self.photons - steady))
        intensity = self.cells.back_project(smooth + steady)
        counts = np.maximum(intensity, 0) + self._offset
        return np.asarray(
            self.model.compute_variance(intensity) / (self.model.compute_photon_noise(intensity) * counts), np.float32
        )

    def compute_image(self) -> Stack:
        """Return the photons in each cell, summed over all frames."""
        return self.model.crop_margin((self.cells.values[..., : self.frame_count] - MIN_CELL_PHOTONS).sum(axis=2))
