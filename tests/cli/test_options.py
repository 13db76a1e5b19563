from typing import Literal

import pytest
import typer
from pydantic import Field
from typer.testing import CliRunner

from streamloc import Camera, InputError, Settings
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import Workers
from streamloc.core.model import Model

CAMERA = "--pixel-size 108 --offset 0 --electrons-per-adu 0.25"


class ExtraOptions(Model):
    flavour: Literal["plain", "mint"] = Field(default="plain", description="A choice")
    wrapped: bool = Field(default=True, description="A switch")


def parse_flags(line):
    received = []
    app = typer.Typer(rich_markup_mode=None)

    @app.command()
    @expand_model_flags
    def command(camera: Camera, settings: Settings, other: ExtraOptions, workers: Workers = None):
        received.extend([camera, settings, other, workers])

    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    return received or result.output


def test_omitted_flags_use_the_model_defaults():
    assert parse_flags(CAMERA) == [
        Camera(pixel_size_nm=108, offset=0, electrons_per_adu=0.25),
        Settings(),
        ExtraOptions(),
        None,
    ]


def test_every_field_has_a_flag():
    flags = "--em-gain 30 --read-noise 0 --method radial --overlaps keep --psf-sigma 140 --box 9 --workers 3"
    assert parse_flags(f"{CAMERA} {flags} --flavour mint --no-wrapped") == [
        Camera(pixel_size_nm=108, offset=0, electrons_per_adu=0.25, em_gain=30, read_noise_e=0),
        Settings(method="radial", overlaps="keep", psf_sigma_nm=140, box=9),
        ExtraOptions(flavour="mint", wrapped=False),
        3,
    ]


def test_help_shows_units_and_defaults():
    text = " ".join(parse_flags("--help").split())
    assert "--pixel-size NM" in text
    assert "A choice [default: plain]" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--offset 100 --electrons-per-adu 1", "^no pixel size: pass --pixel-size in nm, typically 80 to 160$"),
        ("--pixel-size 100", "(?s)pass --offset.*pass --electrons-per-adu"),
        (f"{CAMERA} --pixel-size 0.108", "^--pixel-size: "),
        (f"{CAMERA} --offset nan", "^--offset: .*finite"),
        (f"{CAMERA} --box 8", "^--box: must be odd"),
    ],
)
def test_validation_error_names_the_flag(line, message):
    with pytest.raises(InputError, match=message):
        parse_flags(line)


def test_settings_file_accepts_field_or_flag_names_and_flags_override_it(tmp_path):
    text = "\ufeff# PALM\r\nmethod = 'least-squares'\r\nthreshold = 4\r\nmin-photons = 140\r\npsf = 'beads.psf'"
    (file := tmp_path / "palm.toml").write_bytes(text.encode())
    expected = Settings(method="least-squares", threshold=4.5, min_photons=140, psf=tmp_path / "beads.psf")
    assert parse_flags(f"{CAMERA} --settings {file} --threshold 4.5")[1] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold = 4", '"treshold", which is not a setting: use method, '),
        ("[settings]\nthreshold = 4", "outside any"),
        ("threshold = 4,5", "not TOML .*line 1"),
        ("method = radial", "in 'quotes'"),
        (r'psf = "D:\beads.psf"', "backslash"),
        ("box = 8", ": must be odd"),
        ("psf-sigma = 140\npsf_sigma_nm = 150", "psf_sigma_nm twice"),
    ],
)
def test_settings_file_error_names_the_file(text, message, tmp_path):
    (file := tmp_path / "palm.toml").write_text(text)
    with pytest.raises(InputError, match=f"palm.toml.*{message}"):
        parse_flags(f"{CAMERA} --settings {file}")
