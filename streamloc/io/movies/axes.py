"""Select one movie's planes from a multidimensional file. Channels, positions and slices are never mixed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from pydantic import ConfigDict, Field

from streamloc.core.errors import InputError
from streamloc.core.model import Model

SELECTABLE_AXES = {"C": "channel", "R": "position", "Z": "slice"}
ALL = "all"  # as a channel or slice: read that axis as time. As a position: ask for the list of all
_MAX_CHANNELS = 8  # a longer "channel" axis, if it is the only axis, is time: some writers default to that label
_MAX_LISTED_NAMES = 8


class MovieChoice(Model):
    """Selects one movie from a file or directory that holds several."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    channel: str | None = Field(default=None, description="Which of several channels: a name, or an index from 0")
    position: str | None = Field(
        default=None, description="Which of several positions: a name, an index from 0, or `all` in localize"
    )
    slice: str | None = Field(default=None, description="Which z slice, from 0; `all` reads a z-stack as frames")
    join: bool = Field(default=False, description="Read a directory's stacks, or a series with gaps, as one movie")


@dataclass(frozen=True)
class Axis:
    code: str  # as in tifffile: T, Z, C, or R for positions; any other code has unknown meaning
    size: int
    names: tuple[str, ...] = ()
    is_spatial: bool = False  # for Z: the metadata shows that the focus moves, so this is not mislabelled time
    is_spectral: bool = False  # for C: the format never labels time as channels


class AmbiguousMovieError(InputError):
    """The file holds several movies. `sizes` maps each axis that still needs a choice to its length."""

    sizes: dict[str, int]
    names: dict[str, tuple[str, ...]]  # of the indices along those axes; empty or incomplete if not recorded


def is_z_step(step: float) -> bool:
    """Return whether `step`, in any unit, is a distance between slices and not an uncalibrated writer's 0 or 1."""
    return bool(step not in (0, 1))


def select_indices(axes: Sequence[Axis], choice: MovieChoice) -> list[int | None]:
    """Return the selected index for each of `axes`, with None for the time axis, if there is one."""
    requested = {code: getattr(choice, axis_name) for code, axis_name in SELECTABLE_AXES.items()}
    names = {(axis.code, name.casefold()) for axis in axes for name in axis.names}
    codes_as_time = {code for code in "CZ" if requested[code] == ALL and (code, ALL) not in names}
    requested |= dict.fromkeys(code for code in requested if requested[code] == ALL and (code, ALL) not in names)
    for code in requested.keys() - {axis.code for axis in axes}:
        select_index(Axis(code, 1), requested[code])
    unselected = [axis for axis in axes if axis.size > 1 and requested.get(axis.code) is None]
    has_single_axis = sum(axis.size > 1 for axis in axes) == 1
    # Many programs save time as Z.
    time_axes = [axis for axis in unselected if axis.code not in SELECTABLE_AXES] or [
        axis
        for axis in unselected
        if axis.code in codes_as_time
        or (axis.code == "Z" and not axis.is_spatial)
        or (axis.code == "C" and has_single_axis and axis.size > _MAX_CHANNELS and not axis.is_spectral)
    ]
    if len(time_axes) > 1:
        sizes = " by ".join(str(axis.size) for axis in time_axes)
        raise InputError(f"it holds {sizes} planes on unlabelled axes: save one movie per file")
    if ambiguous := [axis for axis in unselected if axis not in time_axes]:
        is_z_stack = not time_axes and any(axis.code == "Z" for axis in ambiguous)
        raise _build_ambiguity_error(
            ambiguous, f"; it has no time points, so --slice {ALL} reads its slices as frames" * is_z_stack
        )
    return [None if axis in time_axes else select_index(axis, requested.get(axis.code)) for axis in axes]


def select_planes(axes: Sequence[Axis], choice: MovieChoice) -> range:
    """Return the flat indices of the selected planes, in row-major order over `axes`."""
    start, step, count = 0, 1, 1
    for axis_index, index in enumerate(select_indices(axes, choice)):
        stride = prod(axis.size for axis in axes[axis_index + 1 :])
        if index is None:
            step, count = stride, axes[axis_index].size
        else:
            start += index * stride
    return range(start, start + (count - 1) * step + 1, step) if all(axis.size for axis in axes) else range(0)


def select_index(axis: Axis, requested: str | None) -> int:
    """Resolve `requested`, a name or an index. A name takes precedence, so that channel "647" can be selected."""
    if requested is None:
        if axis.size > 1:
            raise _build_ambiguity_error([axis])
        return 0
    matches = [index for index, name in enumerate(axis.names) if name.casefold() == requested.casefold()]
    if len(matches) == 1:
        return matches[0]
    if (axis.code, requested) == ("R", ALL):
        return select_index(axis, None)
    if requested.isdecimal() and int(requested) < axis.size:
        return int(requested)
    axis_name = SELECTABLE_AXES[axis.code]
    raise InputError(
        f"{requested} does not identify one {axis_name}: "
        + (_describe_axis_options(axis) if axis.size > 1 else f"omit --{axis_name}")
    )


def _build_ambiguity_error(axes: Sequence[Axis], suffix: str = "") -> AmbiguousMovieError:
    error = AmbiguousMovieError("; ".join(map(_describe_axis_options, axes)) + suffix)
    error.names = {SELECTABLE_AXES[axis.code]: axis.names for axis in axes}
    error.sizes = {SELECTABLE_AXES[axis.code]: axis.size for axis in axes}
    return error


def _describe_axis_options(axis: Axis) -> str:
    axis_name = SELECTABLE_AXES[axis.code]
    if any(axis.names) and len(set(axis.names)) == axis.size <= _MAX_LISTED_NAMES:
        options = " or ".join(f'"{name}"' if " " in name else name for name in axis.names)
    else:
        options = f"0 to {axis.size - 1}"
    return f"it holds {axis.size} {axis_name}s, so pass --{axis_name} {options}"


AxisIndices = dict[str, int | str]  # a plane's index or name along each axis, keyed by axis code


def select_indexed_planes(
    planes: Sequence[AxisIndices],
    choice: MovieChoice,
    *,
    names_by_axis: Mapping[str, Sequence[str]] | None = None,
    is_z_spatial: bool = True,
    is_c_spectral: bool = False,
) -> tuple[list[int], list[int]]:
    """Return the indices in `planes` of the selected movie's frames, sorted by time, and their time points.

    If two planes have the same axis indices, the later one is used, as in Micro-Manager. `names_by_axis` has
    the names of an axis's integer indices.
    """
    codes = list(dict.fromkeys(code for plane in planes for code in plane))
    values_by_axis = {code: list(dict.fromkeys(plane[code] for plane in planes if code in plane)) for code in codes}
    axes = []
    for code, values in values_by_axis.items():
        if not any(isinstance(value, str) for value in values):
            values.sort()
        known_names: dict[int | str, str] = dict(enumerate((names_by_axis or {}).get(code, ())))
        names = map(known_names.__getitem__ if known_names.keys() >= set(values) else str, values)
        axes.append(Axis(code, len(values), tuple(names) if code in "CR" else (), is_z_spatial, is_c_spectral))
    indices = dict(zip(codes, select_indices(axes, choice), strict=True))
    fixed = [(code, values_by_axis[code][index]) for code, index in indices.items() if index is not None]
    time_code = next((code for code, index in indices.items() if index is None), "")
    selected = [
        index for index, plane in enumerate(planes) if all(plane.get(code, value) == value for code, value in fixed)
    ]
    index_by_time = {int(planes[index].get(time_code, 0)): index for index in selected}
    if duplicate_count := len(selected) - len(index_by_time):
        message = f"left out {duplicate_count:,} frames with the same time, channel and position as a later frame"
        warnings.warn(message, stacklevel=2)
    times = sorted(index_by_time)
    return [index_by_time[time] for time in times], times


def find_first_gap(times: Sequence[int]) -> int | None:
    """Return the index in `times` that follows the first gap, or None.

    The smallest step counts as normal, since a channel may be acquired at every nth time point.
    """
    steps = [later - earlier for earlier, later in pairwise(times)]
    min_step = min(steps, default=0)
    return next((index for index, step in enumerate(steps, 1) if step > min_step), None)
