"""Read Nikon nd2 files with the nd2 package."""

import re
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import nd2
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import Axis, MovieChoice, select_index, select_planes
from streamloc.io.movies.limits import BoundedFile, check_declared_size
from streamloc.io.movies.mapping import LOST_DATA_MESSAGE
from streamloc.io.movies.movie import CONVERSION_ADVICE, Movie
from streamloc.io.reading import convert_pixel_size


class _UnmappedFile:
    """A proxy for `file`. nd2 would memory-map a plain file, and losing its pages would end the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class Nd2Movie(Movie):
    def __init__(self, path: Path, choice: MovieChoice) -> None:
        with ExitStack() as cleanup_on_error:
            stream: Any = _UnmappedFile(cleanup_on_error.enter_context(BoundedFile(path)))
            self._file = file = cleanup_on_error.enter_context(nd2.ND2File(stream))
            self._size_bytes = path.stat().st_size
            if file.is_rgb:
                raise InputError("its frames are RGB: save the camera's monochrome frames, or one channel")
            sizes = dict(file.sizes)
            shape = sizes.pop("Y"), sizes.pop("X")
            channels = [] if file.is_legacy else file.metadata.channels or []
            # All channels of a time point are stored as one frame.
            channel_axis = Axis("C", sizes.pop("C", 1), tuple(channel.channel.name for channel in channels))
            stored_count = _count_stored_planes(file)
            sizes = _extend_time_loop(sizes, stored_count)
            loop_axes = [Axis("R" if code == "P" else code, size, is_spatial=True) for code, size in sizes.items()]
            self._channel = select_index(channel_axis, choice.channel)
            self._planes = select_planes(loop_axes, choice.model_copy(update={"channel": None}))
            self.expected_frame_count = len(self._planes)
            stored_planes = range(self._planes.start, min(self._planes.stop, stored_count), self._planes.step)
            super().__init__(len(stored_planes), shape)
            check_declared_size(path, prod(shape) * channel_axis.size * file.dtype.itemsize)
            self._read_camera_settings(file.text_info.get("capturing", ""))
            if channels and channels[0].volume.axesCalibrated[0]:
                self.pixel_size_nm = convert_pixel_size(*channels[0].volume.axesCalibration[:2], "um")
            self.files = (path,)
            self._resources.enter_context(cleanup_on_error.pop_all())

    def _read_camera_settings(self, text: str) -> None:
        """Take the values on which all channels in `text`, the description of the capture settings, agree."""
        if len(binnings := set(re.findall(r"\bBinning: *(\d+)", text))) == 1:
            self.placement = Placement.from_tags({"Binning": binnings.pop()})
        gains, modes = re.findall(r"\bMultiplier: *(\d+)", text), re.findall(r"\bReadout Mode: *(.*)", text)
        if len(set(gains)) == 1 and modes and all(mode.startswith("EM") for mode in modes):
            self.set_camera_settings(em_gain=gains[0])

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._allocate_frames(stop - start, self._file.dtype)
        for plane, frame in zip(self._planes[start:stop], pixels, strict=True):
            frame[:] = self._file.read_frame(plane).reshape(-1, *self.shape)[self._channel]
        if self.files[0].stat().st_size < self._size_bytes:  # nd2 returns zeros for a frame beyond the end
            raise InputError(LOST_DATA_MESSAGE)
        return pixels


def _count_stored_planes(file: nd2.ND2File) -> int:
    """Count the planes in the file's index, since nd2 returns zeros for a declared plane that is not stored."""
    if file.is_legacy:
        return file.attributes.sequenceCount
    reader: Any = file._rdr  # the index has no public accessor
    indices = sorted(int(name[13:-1]) for name in reader.chunkmap if name.startswith(b"ImageDataSeq|"))
    if (gap := next((number for number, index in enumerate(indices) if number != index), None)) is not None:
        raise InputError(f"plane {gap} is missing, but later ones exist: copy or save it again")
    return len(indices)


def _extend_time_loop(sizes: dict[str, int], stored_count: int) -> dict[str, int]:
    """Return the loop `sizes`, outermost first, with enough time points for `stored_count` planes."""
    if stored_count <= (declared_count := prod(sizes.values())):
        return sizes
    if next(iter(sizes), "T") != "T":
        raise InputError(
            f"it holds {stored_count:,} planes, but its loops declare {declared_count:,}, "
            f"so their positions and slices are unknown: {CONVERSION_ADVICE}"
        )
    planes_per_time_point = declared_count // sizes.get("T", 1)
    return sizes | {"T": -(-stored_count // planes_per_time_point)}
