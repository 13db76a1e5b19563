"""Track the steady sources of a scene from one update to the next."""

from dataclasses import replace

from streamloc.core.neighbours import to_points
from streamloc.localization.scene import Scene


def track_steady_sources(scene: Scene, frames: range) -> Scene:
    """Return `scene` with its `steady_sources` linked into `source_tracks`.

    `frames` run from the first frame of scene estimation to the last one that `scene` could be estimated from.
    """
    sources = to_points(scene.steady_sources[:, 0], scene.steady_sources[:, 1]) * scene.camera.pixel_size_nm
    return replace(scene, source_tracks=scene.source_tracks.link_sources(sources, frames))
