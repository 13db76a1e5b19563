"""Flags that describe a simulated microscope. Each one that is given overrides a field of a preset scene."""

from collections.abc import Collection
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import Field, create_model

from streamloc.calibration.camera.profile import read_profile
from streamloc.cli.flags import build_model
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.model import Model
from streamloc.core.placement import Placement
from streamloc.simulation.scene import CAMERAS, Biplane, Scene

CameraName = Annotated[
    str, typer.Option("--camera", metavar="NAME", help=f"{', '.join(CAMERAS)}, or a profile; other flags override it")
]
BIPLANE_PREFIX = "biplane_"  # prefixes the flag of each `Biplane` field


def create_scene_flags_model(scene_fields: Collection[str], biplane_fields: Collection[str]) -> Any:
    """Return a model of `scene_fields`, `biplane_fields` and the camera's fields, all optional.

    Their limits are not checked until `build_scene` merges them into a scene.
    """
    field_groups: list[tuple[str, type[Model], Collection[str]]] = [
        ("", Scene, scene_fields),
        ("", Camera, _get_flag_field_names(Camera)),
        (BIPLANE_PREFIX, Biplane, biplane_fields),
    ]
    fields: dict[str, Any] = {"biplane": (bool, Field(default=False, description="Two planes, on halves of the chip"))}
    for prefix, model, names in field_groups:
        for name in (name for name in _get_flag_field_names(model) if name in names):
            field = model.model_fields[name]
            note = "" if model is Camera or field.default is None else f"  [default: {field.default}]"
            field_info = Field(default=None, title=field.title, description=f"{field.description}{note}")
            fields[prefix + name] = _simplify_annotation(field.annotation), field_info
    return create_model("Flags", __base__=Model, **fields)


def _get_flag_field_names(model: type[Model]) -> list[str]:
    return [name for name in model.model_fields if name not in ("camera", "biplane", "maps")]


def _simplify_annotation(annotation: Any) -> Any:
    """Return `annotation` without `| None` and without constraints, including those on a tuple's items."""
    type_arguments = get_args(annotation)
    if get_origin(annotation) is Annotated or type(None) in type_arguments:
        return _simplify_annotation(type_arguments[0])
    return (
        tuple.__class_getitem__(tuple(map(_simplify_annotation, type_arguments)))
        if get_origin(annotation) is tuple
        else annotation
    )


def build_scene(base: Scene, camera_name: str, flags: Model) -> Scene:
    specified = flags.model_dump(exclude_unset=True)
    biplane = specified.pop("biplane", False)
    biplane_values = {
        name.removeprefix(BIPLANE_PREFIX): specified.pop(name)
        for name in list(specified)
        if name.startswith(BIPLANE_PREFIX)
    }
    if biplane_values and not biplane:
        raise InputError("the --biplane-* flags need --biplane too")
    camera = _build_camera(
        camera_name, {name: specified.pop(name) for name in _get_flag_field_names(Camera) if name in specified}
    )
    fields = dict(base) | specified | {"camera": camera.model_copy(update={"maps": None})}
    try:
        fields["biplane"] = build_model(Biplane, biplane_values) if biplane else None
    except InputError as error:
        raise InputError(str(error).replace("--", "--biplane-")) from None
    scene = build_model(Scene, fields)
    if camera.maps:  # place the frames at the origin of the calibrated region
        maps = camera.maps.model_copy(update={"corner": camera.maps.corner or (0, 0)})
        shape = (
            scene.shape
            if "shape" in specified
            else tuple(map(min, scene.shape, (maps.height, maps.width), strict=True))
        )
        camera = camera.model_copy(update={"maps": maps.crop_to_frames(shape, Placement(maps.corner, None))})
        return scene.replace_fields(camera=camera, shape=shape)
    return scene


def _build_camera(name: str, specified: dict[str, Any]) -> Camera:
    if name in CAMERAS:
        return build_model(Camera, dict(CAMERAS[name]) | specified)
    try:
        fields = read_profile(name).get_fields(None)
    except InputError as error:
        raise InputError(f"--camera takes {', '.join(CAMERAS)} or a profile, and {error}") from None
    return build_model(Camera, fields | specified)
