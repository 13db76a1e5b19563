"""The registry of density estimators, each with the size of the tiles and frame batches that it processes."""

from collections.abc import Callable
from typing import NamedTuple

from streamloc.deconvolution.compressed_sensing import run_compressed_sensing
from streamloc.deconvolution.deconstorm import run_deconstorm
from streamloc.deconvolution.emitter_extraction import Emitters, extract_emitters
from streamloc.deconvolution.forward_model import ForwardModel, Stack
from streamloc.deconvolution.three_b import run_three_b

Estimate = tuple[Stack, Emitters | None]


class Method(NamedTuple):
    estimate: Callable[[ForwardModel, Stack, tuple[int, ...]], Estimate]  # (model, a tile's photons, random seed)
    tile_size: int  # maximum side length in pixels, excluding the margin
    frame_count: int  # frames that are solved jointly
    chain_count: int = 1  # independent estimates that are averaged


def _estimate_by_compressed_sensing(model: ForwardModel, photons: Stack, seed: tuple[int, ...]) -> Estimate:
    solution = run_compressed_sensing(model, photons)
    return solution.compute_image(), extract_emitters(solution)


METHODS = {
    "compressed-sensing": Method(_estimate_by_compressed_sensing, tile_size=40, frame_count=32),
    "deconstorm": Method(
        lambda model, photons, _: (run_deconstorm(model, photons).compute_image(), None), tile_size=32, frame_count=64
    ),
    "3b": Method(
        lambda model, photons, seed: (run_three_b(model, photons, seed), None),
        tile_size=20,
        frame_count=256,
        chain_count=8,
    ),
}
