"""The fluorophores' state model: dark → on → dark or bleached. Times are in frames."""

from math import ceil

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from streamloc.simulation.scene import Scene

_BLINK_DTYPE = np.dtype([("molecule", np.intp), ("start", float), ("stop", float), ("brightness", float)])
_SATURATING_RATE = 10.0  # activations per molecule per frame at which practically all are on


class Fluorophores:
    """A finite pool of fluorophores. A frame's cost scales with the number activated, not with the pool's size."""

    def __init__(self, rng: Generator, scene: Scene) -> None:
        self._rng, self._scene = rng, scene
        self._is_dark = np.ones(scene.molecules, bool)
        self._active_blinks = np.empty(0, _BLINK_DTYPE)
        self.unbleached_count = scene.molecules
        # A blink with a random start time overlaps one frame more than its duration, on average.
        self._activation_rate = scene.emitters_per_frame / (1 + (scene.on_frames or 0)) / scene.molecules
        for _ in range(ceil(5 * (scene.on_frames or 0))):  # reach the steady state before the first frame
            self.advance_frame(activation=1)

    def advance_frame(self, activation: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Advance one frame. Return the indices of the molecules that emitted in it, and their expected photons."""
        blinks = np.concatenate(
            [self._active_blinks, self._activate_molecules(min(activation * self._activation_rate, _SATURATING_RATE))]
        )
        photons = blinks["brightness"] * (np.minimum(blinks["stop"], 1) - np.maximum(blinks["start"], 0))
        self._deactivate_molecules(blinks["molecule"][blinks["stop"] <= 1])
        self._active_blinks = blinks[blinks["stop"] > 1]
        self._active_blinks["start"] -= 1
        self._active_blinks["stop"] -= 1
        return blinks["molecule"], photons

    def _activate_molecules(self, rate: float) -> NDArray[np.void]:
        rng, scene = self._rng, self._scene
        activated = np.unique(rng.integers(scene.molecules, size=rng.poisson(rate * scene.molecules)))
        activated = activated[self._is_dark[activated]]
        self._is_dark[activated] = False
        blinks = np.zeros(len(activated), _BLINK_DTYPE)
        blinks["molecule"] = activated
        blinks["brightness"] = scene.photons * rng.lognormal(
            -(scene.photon_spread**2) / 2, scene.photon_spread, len(activated)
        )
        if scene.on_frames is None:
            blinks["stop"] = 1
        else:
            blinks["start"] = rng.random(len(activated))
            blinks["stop"] = blinks["start"] + rng.exponential(scene.on_frames, len(activated))
        return blinks

    def _deactivate_molecules(self, molecules: NDArray[np.intp]) -> None:
        survivors = molecules[self._rng.random(len(molecules)) >= 1 / (self._scene.blinks or np.inf)]
        self._is_dark[survivors] = True
        self.unbleached_count -= len(molecules) - len(survivors)
