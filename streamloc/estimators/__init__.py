"""Estimators of a molecule's position in its box, one per module. Each implements `Method`."""

from collections.abc import Callable
from typing import NamedTuple

from streamloc.backends.cpu.criteria import Criterion, LeastSquaresCriterion, MaximumLikelihood
from streamloc.backends.cpu.method import Method
from streamloc.core.errors import InputError
from streamloc.estimators.centroid import Centroid
from streamloc.estimators.fluorobancroft import FluoroBancroft
from streamloc.estimators.fourier_phase import FourierPhase
from streamloc.estimators.gaussian_mask import GaussianMask
from streamloc.estimators.least_squares import LeastSquares
from streamloc.estimators.mle import Mle
from streamloc.estimators.plug_ins import Boxes, FixedPosition, Located, PlugIn, find_entry_points, load_plug_in
from streamloc.estimators.radial_symmetry import RadialSymmetry
from streamloc.estimators.separable_mle import SeparableMle
from streamloc.estimators.virtual_window import VirtualWindow
from streamloc.estimators.weighted_least_squares import WeightedLeastSquares, WeightedSquares
from streamloc.psf.gaussian import Gaussian
from streamloc.psf.shapes import SHAPES

__all__ = ["METHODS", "Boxes", "Estimator", "Located", "find_estimator", "list_method_names"]


class Estimator(NamedTuple):
    make_method: Callable[[Gaussian], Method]
    description: str  # completes "spots were localized by" in a paper's methods section; {} is the PSF
    shapes: tuple[str, ...] = ("gaussian",)
    criterion: Criterion | None = None  # set if the method fits each pixel, and so supports masks and joint fits
    plug_in: PlugIn | None = None  # finds the positions, in Python, before the method runs


_ALL_SHAPES, _SEPARABLE_SHAPES = tuple(SHAPES), ("gaussian", "fixed-width", "free-width", "elliptical")

METHODS = {
    "mle": Estimator(Mle, "maximum-likelihood fitting of {}", _ALL_SHAPES, MaximumLikelihood()),
    "separable-mle": Estimator(
        SeparableMle, "maximum-likelihood fitting of {} to row and column sums", _SEPARABLE_SHAPES
    ),
    "least-squares": Estimator(LeastSquares, "least-squares fitting of {}", _ALL_SHAPES, LeastSquaresCriterion()),
    "weighted-least-squares": Estimator(
        WeightedLeastSquares,
        "least-squares fitting of {}, weighted by the model's variance",
        _ALL_SHAPES,
        WeightedSquares(),
    ),
    "gaussian-mask": Estimator(GaussianMask, "a Gaussian mask", ("gaussian", "fixed-width")),
    "radial": Estimator(RadialSymmetry, "their centre of radial symmetry"),
    "centroid": Estimator(Centroid, "their centre of mass above a threshold"),
    "virtual-window": Estimator(VirtualWindow, "their virtual window centre of mass"),
    "fluorobancroft": Estimator(FluoroBancroft, "fluoroBancroft triangulation"),
    "fourier-phase": Estimator(FourierPhase, "the phase of their first Fourier coefficients"),
}


def list_method_names() -> list[str]:
    """Return the built-in method names, then those of plug-ins. A plug-in cannot override a built-in method."""
    return [*METHODS, *sorted(find_entry_points().keys() - METHODS.keys())]


def find_estimator(name: str) -> Estimator:
    """Return the built-in or plug-in estimator called `name`. Raise `InputError` if there is none."""
    if name in METHODS:
        return METHODS[name]
    if name not in find_entry_points():
        raise InputError(f"{name!r} is not one of {', '.join(list_method_names())}")
    return Estimator(FixedPosition, name, plug_in=PlugIn(name, load_plug_in(name)))
