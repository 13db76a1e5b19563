"""`streamloc crlb`: compute the Cramér-Rao lower bound for given photon counts, optics and camera."""

import json
import math
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from streamloc import simulation
from streamloc.cli.console import print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import AsJson
from streamloc.cli.scene import CameraName, build_scene, create_scene_flags_model
from streamloc.simulation.scene import OPTICS_FIELDS, Scene

Flags = create_scene_flags_model(["photons", "background", *OPTICS_FIELDS], ["separation_nm", "split"])


@expand_model_flags
def crlb(
    *,
    camera: CameraName = "scmos",
    z: Annotated[
        list[float] | None, typer.Option("--z", metavar="NM", help="The emitter's z; 0 if not given. May be repeated")
    ] = None,
    box: Annotated[int | None, typer.Option(metavar="N", help="Use only N x N pixels around the emitter")] = None,
    free_width: Annotated[bool, typer.Option("--free-width", help="Treat the spot's width as unknown too")] = False,
    flags: Flags,  # type: ignore[valid-type]
    as_json: AsJson = False,
) -> None:
    """Compute the Cramér-Rao bound: the minimum standard deviation of an unbiased estimate for one emitter."""
    scene = build_scene(Scene(), camera, flags)
    bounds = {z_nm: simulation.crlb(scene, z_nm=z_nm, box=box, free_width=free_width) for z_nm in z or [0]}
    if as_json:
        rows = [
            {"at_z_nm": z_nm} | {k: v if v < math.inf else None for k, v in row.items()} for z_nm, row in bounds.items()
        ]
        print_line(json.dumps(rows))
        return
    scene_camera = scene.camera
    print_line(
        f"{scene.photons:g} photons on {scene.background:g} a pixel, {scene.psf} PSF{', biplane' * bool(scene.biplane)}"
    )
    print_line(
        f"{scene_camera.pixel_size_nm:g} nm pixels, EM gain {scene_camera.em_gain:g}, "
        f"read noise {scene_camera.read_noise_e:g} electrons"
    )
    table = Table(box=None, pad_edge=False, header_style="")
    for name in ("at z_nm", *next(iter(bounds.values()))):
        table.add_column(name, justify="right")
    for z_nm, row in bounds.items():
        table.add_row(f"{z_nm:g}", *(f"{value:.2f}" if value < math.inf else "unbounded" for value in row.values()))
    Console(width=200).print(table)
