"""Generate command-line flags from the fields of a model.

    @expand_model_flags
    def command(camera: Camera, settings: Settings, workers: Workers = None) -> None: ...

adds a flag for each field of `Camera` and `Settings`, and passes the validated models to the command.
A parameter named `settings` can also be read from a `--settings` file, which may hold the camera's values too.
A command that reads movies declares `CameraFlags` instead of `Camera`, since a movie may record its pixel size.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic.fields import FieldInfo

from streamloc.calibration.camera.profile import read_profile
from streamloc.cli.console import print_line
from streamloc.cli.options import Corner
from streamloc.cli.settings_file import SettingsFile, read_settings
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.core.placement import Placement

if TYPE_CHECKING:
    from streamloc.io.movies import Movie

_UNIT_SUFFIX_PATTERN = re.compile(
    r"_(nm|e)(?=(?:_min|_max)?$)"
)  # a field's unit becomes its flag's metavar: --pixel-size NM
_MISSING_FIELD_MESSAGES = {
    "pixel_size_nm": "no pixel size: pass --pixel-size in nm, typically 80 to 160",
    "offset": "no camera offset: pass --offset, the ADU that a pixel reads in the dark, often 100",
    "electrons_per_adu": "no conversion factor: pass --electrons-per-adu from the camera's data sheet, often near 0.5, "
    "or measure it with `streamloc calibrate camera`",
}


_PROFILE_FLAGS = {
    "camera_profile": Annotated[
        str | None,
        typer.Option("--camera", metavar="PROFILE", help="From `streamloc calibrate camera`; other flags override it"),
    ],
    "camera_corner": Corner,
}


@dataclass(frozen=True)
class CameraFlags:
    """Camera flags that may still lack the pixel size."""

    values: dict[str, Any]  # only the fields that were given
    profile: str | None = None
    corner: tuple[int, int] | None = None
    fallback_values: dict[str, Any] = dataclasses.field(default_factory=dict)  # which the profile overrides

    def get_fields(self, binning: int | None = None) -> dict[str, Any]:
        profile_values = read_profile(self.profile).get_fields(binning) if self.profile is not None else {}
        return self.fallback_values | profile_values | self.values

    def validate(self) -> None:
        """Raise `InputError` if any field other than the pixel size is missing or invalid."""
        build_model(Camera, {"pixel_size_nm": 100} | self.get_fields())

    def resolve_camera(self, movie: Movie, path: Path) -> Camera:
        """Return the camera for `movie`, and set `movie.placement`.

        A specified pixel size overrides the recorded one, with a warning if they differ by over 1%.
        Other recorded settings apply where neither a flag nor the profile gives a value.
        """
        placement = Placement(self.corner or movie.placement.corner, movie.placement.binning)
        fields = self.get_fields(placement.binning)
        specified_nm, recorded_nm = fields.get("pixel_size_nm"), movie.pixel_size_nm
        try:
            camera = build_model(Camera, {"pixel_size_nm": recorded_nm, **movie.camera_settings} | fields)
        except InputError as error:
            raise InputError(f"{path} has {error}") if specified_nm is None and recorded_nm is None else error from None
        if recorded_nm and abs(camera.pixel_size_nm / recorded_nm - 1) > 0.01:
            warnings.warn(
                f"{path} records a pixel size of {recorded_nm:g} nm: using --pixel-size {specified_nm:g}", stacklevel=2
            )
        for field, recorded in movie.camera_settings.items():
            flag = _to_flag_name(field)
            if field not in fields:
                print_line(f"Using {flag} {recorded:g}, as recorded in {path}")
            elif abs(fields[field] / recorded - 1) > 0.25:  # a calibration differs less from the nominal value
                warnings.warn(f"{path} records {flag} {recorded:g}: using {fields[field]:g}", stacklevel=2)
        try:
            camera = camera.crop_maps(movie.shape, placement)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        movie.placement = placement
        return camera


def expand_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter of `command` that is annotated with a `Model` by one flag per field."""
    parameters = signature(command).parameters.values()
    deferred = {parameter.name for parameter in parameters if parameter.annotation is CameraFlags}
    models: dict[str, type[Model]] = dict.fromkeys(deferred, Camera) | {
        parameter.name: parameter.annotation
        for parameter in parameters
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Model)
    }

    @wraps(command)
    def call_with_models(**values: Any) -> None:
        values_by_model = {
            name: {field: values.pop(field) for field in _get_flag_fields(model)} for name, model in models.items()
        }
        instances: dict[str, Any] = {}
        file = values.pop("settings_file", None)
        file_values = _read_settings_file(file, models) if file else {}
        for name, model_values in values_by_model.items():
            specified = {field: value for field, value in model_values.items() if value is not None}
            if name == "settings":
                stored = {field: file_values[field] for field in model_values if field in file_values}
                origins = {field: f"{field} in {file}" for field in stored.keys() - specified.keys()}
                instances[name] = build_model(models[name], stored | specified, origins)
            elif models[name] is Camera:
                profile, corner = map(values.pop, _PROFILE_FLAGS)
                stored = {field: file_values[field] for field in model_values if field in file_values}
                if profile is None:
                    camera = CameraFlags(stored | specified, file_values.get("camera"), corner)
                else:  # as any flag, --camera overrides the file
                    camera = CameraFlags(specified, profile, corner, stored)
                instances[name] = camera if name in deferred else build_model(Camera, camera.get_fields())
            else:
                instances[name] = build_model(models[name], model_values)
        command(**values, **instances)

    flags = [
        flag.replace(kind=Parameter.KEYWORD_ONLY)
        for parameter in parameters
        for flag in (
            _iter_flag_parameters(models[parameter.name], parameter.name in deferred)
            if parameter.name in models
            else [parameter]
        )
    ]
    if "settings" in models:
        flags.append(Parameter("settings_file", Parameter.KEYWORD_ONLY, default=None, annotation=SettingsFile))
    call_with_models.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    call_with_models.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call_with_models


def _read_settings_file(file: Path, models: dict[str, type[Model]]) -> dict[str, Any]:
    """Return the values in `file` of the model `settings` and, if `models` has a camera, its fields and `camera`."""
    camera_fields = [*_get_flag_fields(Camera)] if Camera in models.values() else []
    fields = [*_get_flag_fields(models["settings"]), *camera_fields, *["camera"] * bool(camera_fields)]
    values = read_settings(file, {field: _to_flag_name(field) for field in fields})
    if not isinstance(values.get("camera", ""), str):
        raise InputError(f"camera in {file} must be a profile's name in 'quotes': put other values outside any [table]")
    camera_values = {field: values[field] for field in camera_fields if field in values}
    placeholders = {"pixel_size_nm": 100, "offset": 0, "electrons_per_adu": 1}
    camera = build_model(Camera, placeholders | camera_values, {field: f"{field} in {file}" for field in camera_values})
    return values | {field: getattr(camera, field) for field in camera_values}


def _get_flag_fields(model: type[Model]) -> dict[str, FieldInfo]:
    """Return the fields of `model` that have a flag."""
    return {name: field for name, field in model.model_fields.items() if name != "maps"}


def _to_flag_name(field: str) -> str:
    return "--" + _UNIT_SUFFIX_PATTERN.sub("", field).replace("_", "-")


def _iter_flag_parameters(model: type[Model], with_movie: bool) -> Iterator[Parameter]:
    """Yield a parameter for each flag of `model`. All default to None, so the model applies its own defaults."""
    for name, annotation in _PROFILE_FLAGS.items() if model is Camera else ():
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    for name, field in _get_flag_fields(model).items():
        flag, unit = _to_flag_name(name), _UNIT_SUFFIX_PATTERN.search(name)
        if field.annotation is bool:
            flag = f"{flag}/--no-{flag[2:]}"
        note = "required" if field.is_required() else f"default: {field.default}"
        if model is Camera and field.is_required():
            note = "required unless recorded" if with_movie and name == "pixel_size_nm" else "required without --camera"
        option = typer.Option(
            flag,
            metavar=field.title or (unit[1].upper() if unit else None),
            help=field.description if field.default is None else f"{field.description}  [{note}]",
        )
        value_type: Any = field.annotation
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type | None, option])


def build_model[ModelT: Model](
    model: type[ModelT], values: dict[str, Any], origins: dict[str, str] | None = None
) -> ModelT:
    """Build `model` from the `values` that are not None, or raise an `InputError` that names the flags at fault.

    `origins` maps each field that did not come from a flag to its name in error messages.
    """
    specified = {name: value for name, value in values.items() if value is not None}
    missing = [name for name, field in model.model_fields.items() if field.is_required() and name not in specified]
    if missing:
        raise InputError(
            "; ".join(_MISSING_FIELD_MESSAGES.get(name, f"pass {_to_flag_name(name)}") for name in missing)
        )
    try:
        return model(**specified)
    except InputError as error:  # replace field names with flag names
        message = str(error).removeprefix(f"{model.__name__}: ")
        names = {name: _to_flag_name(name) for name in values} | (origins or {})
        raise InputError(re.sub(rf"\b({'|'.join(names)})(?=:)", lambda field: names[field[0]], message)) from None
