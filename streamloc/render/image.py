"""Render the entire field as one image or z stack, for export."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy  # its submodules load on first use

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.render import kernels
from streamloc.render.colour_planes import AZIMUTH_SPAN_DEG, PLANE_COUNTS, ColourProperty, compute_table_weights
from streamloc.render.kernels import Floats
from streamloc.render.points import DEFAULT_PRECISION_NM, MAX_PRECISION_NM
from streamloc.render.z_distribution import ZDistribution

DEFAULT_PIXEL_NM = 10.0
DEFAULT_MAX_SIZE = 8192
MAX_PIXELS = 1 << 29  # 2 GB of float32
MAX_STACK_SIZE, MAX_SLICES = 2048, 1000
MAX_PIXELS_PER_PASS = 1 << 26  # a stack is rendered in passes of at most this many pixels
# A stack omits rows that lie more than the margin beyond these quantiles of z.
Z_OUTLIER_FRACTION, Z_OUTLIER_MARGIN_NM = 5e-4, 500.0


def choose_image_grid(
    width_nm: float, height_nm: float, pixel_nm: float | None = None, max_size: int = DEFAULT_MAX_SIZE
) -> tuple[float, tuple[int, int]]:
    """Return the pixel size in nm and the image's (height, width). Raise `InputError` if `pixel_nm` is out of range.

    The default is DEFAULT_PIXEL_NM, increased if a side would exceed `max_size` pixels.
    """
    if pixel_nm is None:
        pixel_nm = max(DEFAULT_PIXEL_NM, math.ceil(max(width_nm, height_nm) / max_size))
    min_pixel_nm = max(math.ceil(10 * math.sqrt(width_nm * height_nm / MAX_PIXELS)) / 10, 0.5)
    if not min_pixel_nm <= pixel_nm <= 1e5:
        raise InputError(
            f"an image of this field cannot have pixels of {pixel_nm:g} nm: choose {min_pixel_nm:g} to 100000 nm"
        )
    return pixel_nm, (math.ceil(height_nm / pixel_nm), math.ceil(width_nm / pixel_nm))


def render_image(batches: Iterable[Localizations], pixel_nm: float, shape: tuple[int, int]) -> Floats:
    """Return localizations per pixel, each drawn as a Gaussian of its precision. The outer corner is the origin."""
    image = np.zeros((1, *shape), np.float32)
    for batch in batches:
        _draw_batch(batch, np.empty((0, len(batch))), pixel_nm, image)
    return np.asarray(image[0])


class PropertyImage:
    """The image of `render_image`, followed by the planes that give each pixel's mean of the property `by`."""

    def __init__(self, pixel_nm: float, shape: tuple[int, int], by: ColourProperty | None) -> None:
        self.planes = np.zeros((1 + PLANE_COUNTS[by], *shape), np.float32)  # unwritten zero pages use no memory
        self.row_count = 0
        self._pixel_nm, self._by = pixel_nm, by
        self._z_distribution, self._frame_span = ZDistribution(), (math.inf, -math.inf)

    def add(self, batch: Localizations) -> None:
        if not len(batch):
            return
        _draw_batch(batch, compute_table_weights(self._by, batch), self._pixel_nm, self.planes)
        self._z_distribution, self.row_count = self._z_distribution.merge_table(batch), self.row_count + len(batch)
        first, last = self._frame_span
        self._frame_span = min(first, int(batch["frame"].min())), max(last, int(batch.middle_frames.max()))

    def compute_colour_span(self) -> tuple[float, float]:
        """Return the range of the property that the hues should cover."""
        if self._by == "depth":
            return self._z_distribution.compute_span_nm()
        return AZIMUTH_SPAN_DEG if self._by == "azimuth" else self._frame_span if self.row_count else (0, 0)


def compute_slice_edges(batches: Iterable[Localizations], slice_nm: float) -> Floats:
    """Return the z edges of slices that cover the sample, at multiples of `slice_nm`. A 2D table gets one slice."""
    distribution, low, high = ZDistribution(), math.inf, -math.inf
    for batch in batches:
        if "z_nm" in batch and len(batch):
            distribution = distribution.merge_table(batch)
            low = min(low, batch["z_nm"].min())
            high = max(high, batch["z_nm"].max())
    if not distribution.row_count:
        return np.array([-slice_nm / 2, slice_nm / 2], np.float32)
    low_quantile, high_quantile = distribution.compute_span_nm(tail_fraction=Z_OUTLIER_FRACTION)
    low, high = max(low, low_quantile - Z_OUTLIER_MARGIN_NM), min(high, high_quantile + Z_OUTLIER_MARGIN_NM)
    slice_nm *= math.ceil((high - low + 1) / slice_nm / MAX_SLICES)
    return slice_nm * np.arange(math.floor(low / slice_nm), math.floor(high / slice_nm) + 2, dtype=np.float32)


def render_slices(
    batches: Callable[[], Iterable[Localizations]], pixel_nm: float, shape: tuple[int, int], edges_nm: Floats
) -> Iterator[Floats]:
    """Yield one image per slice of `edges_nm`, in ascending z. `batches` is called once per pass.

    Each localization is distributed over the slices by its z precision. The outermost slices include the tails.
    """
    edges = np.r_[-np.inf, edges_nm[1:-1], np.inf]
    slices_per_pass = max(MAX_PIXELS_PER_PASS // math.prod(shape), 1)
    for first in range(0, len(edges) - 1, slices_per_pass):
        images = np.zeros((min(slices_per_pass, len(edges) - 1 - first), 1, *shape), np.float32)
        for batch in batches():
            z = batch["z_nm"] if "z_nm" in batch else np.zeros(len(batch))
            sigma = _get_clipped_precision(batch, "z_precision_nm").clip(1)
            in_range = (edges_nm[0] <= z) & (z <= edges_nm[-1])
            for image, low, high in zip(images, edges[first:], edges[first + 1 :], strict=False):
                indices = np.flatnonzero(
                    in_range & (low - kernels.RADIUS_SIGMAS * sigma < z) & (z < high + kernels.RADIUS_SIGMAS * sigma)
                )
                fractions = np.diff(scipy.special.ndtr(([[low], [high]] - z[indices]) / sigma[indices]), axis=0)
                _draw_batch(batch[indices], fractions, pixel_nm, image)
        yield from images[:, 0]


def _get_clipped_precision(batch: Localizations, name: str) -> Floats:
    precision_nm = batch[name] if name in batch else np.full(len(batch), np.nan, np.float32)
    return np.asarray(np.nan_to_num(precision_nm, nan=DEFAULT_PRECISION_NM[name]).clip(0, MAX_PRECISION_NM[name]))


def _draw_batch(batch: Localizations, weights: np.typing.ArrayLike, pixel_nm: float, image: Floats) -> None:
    points = np.column_stack([batch["x_nm"], batch["y_nm"], _get_clipped_precision(batch, "precision_nm")])
    scratch = np.empty(image.shape[2], np.float32)
    kernels.splat_points(points, np.ascontiguousarray(weights, np.float32), 0.0, 0.0, float(pixel_nm), image, scratch)
