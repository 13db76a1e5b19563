"""A range of a movie's frames, and a region of their pixels."""

import re
from contextlib import nullcontext
from typing import Any, override

from numpy.typing import NDArray
from pydantic import Field, field_validator

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import FrameChunk, as_pixels
from streamloc.core.model import Model
from streamloc.core.placement import Placement
from streamloc.io.movies.movie import Movie
from streamloc.io.reading import translate_read_errors

_RANGE_PATTERN = re.compile(r"([0-9]{0,12}):([0-9]{0,12})")


class MovieCrop(Model):
    frames: str | None = Field(
        default=None,
        title="START:STOP",
        description="Only these frames, from 0 and without STOP; either may be omitted",
    )
    roi: tuple[int, int, int, int] | None = Field(
        default=None, title="X Y WIDTH HEIGHT", description="Only these pixels; the movie's coordinates are kept"
    )

    @field_validator("frames")
    @classmethod
    def _validate_frames(cls, text: str | None) -> str | None:
        if text is not None and not _RANGE_PATTERN.fullmatch(text):
            raise ValueError(f"{text!r} is not START:STOP with frame numbers from 0, such as 1000:5000 or 1000:")
        return text

    def select_frames(self, frame_count: int) -> range:
        """Return the selected frames of a movie of `frame_count`. STOP may be beyond its end."""
        start, stop = (int(text) if text else None for text in (self.frames or ":").split(":"))
        if not (frames := range(frame_count)[start:stop]):
            raise InputError(f"the frames {self.frames} include none of the movie's, which are 0:{frame_count}")
        return frames

    def select_region(self, shape: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the selected x, y, width and height in frames of `shape`."""
        x, y, width, height = region = self.roi or (0, 0, shape[1], shape[0])
        if not (0 <= x < x + width <= shape[1] and 0 <= y < y + height <= shape[0]):
            raise InputError(
                f"the roi of {width} x {height} px at x = {x}, y = {y} is not inside the frames of "
                f"{shape[1]} x {shape[0]} px: give X Y WIDTH HEIGHT in pixels"
            )
        return region


class CroppedMovie(Movie):
    """The part of `source` that `crop` selects, with frames and pixels counted from 0. It does not close `source`."""

    def __init__(self, source: Movie, crop: MovieCrop) -> None:
        self.frames = crop.select_frames(len(source))
        self.left, self.top, width, height = crop.select_region(source.shape)
        super().__init__(len(self.frames), (height, width))
        self._source, self.files = source, source.files
        self._rows, self._columns = slice(self.top, self.top + height), slice(self.left, self.left + width)
        self.copy_metadata(source)
        corner, binning = source.placement
        self.placement = Placement(corner and (corner[0] + self.left, corner[1] + self.top), binning)

    def crop_camera(self, camera: Camera) -> Camera:
        """Return `camera`, which describes the source movie, with its maps cropped to this region."""
        if not (maps := camera.crop_maps(self._source.shape, self._source.placement).maps):
            return camera
        planes = maps.planes[:, self._rows, self._columns]
        cropped_maps = maps.from_planes(planes, name=maps.name, corner=self.placement.corner, binning=maps.binning)
        return camera.model_copy(update={"maps": cropped_maps})

    @override
    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        frames = self.frames[start:stop]
        return self._source._read_frames(frames.start, frames.stop)[:, self._rows, self._columns]

    @override
    def read(self, start: int, stop: int, *, mapped: bool = False) -> FrameChunk:
        """Unlike the base class, name the source's frame number in an error."""
        frames = self.frames[start:stop]
        read_frames = self._source._map_frames if mapped else self._source._read_frames
        with translate_read_errors(self.files[0]) if self.files else nullcontext():
            stored = read_frames(frames.start, frames.start + len(frames))[:, self._rows, self._columns]
            return FrameChunk(frames.start - self.frames.start, as_pixels(stored, frames.start))

    @override
    def count_frames_in(self, pixel_count: int) -> int:
        """Count the source's pixels, since its whole frames are read."""
        return self._source.count_frames_in(pixel_count)

    @override
    def _check_mappings(self) -> None:
        self._source._check_mappings()
