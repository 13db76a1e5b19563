"""Load exported tables with Picasso and locan.

`python run.py setup` installs those; STREAMLOC_PEERS can name another environment that has them.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from streamloc import Camera, InputError, Localizations, read_table
from streamloc.io.tables import TableInfo, write_table

TEST_DIRECTORY = Path(__file__).parent
PEER_ENVIRONMENT = Path(os.environ.get("STREAMLOC_PEERS", TEST_DIRECTORY.parents[1] / ".venv" / "peers"))
PEER_PYTHON = PEER_ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

PIXEL_SIZE_NM, ROW_COUNT = 108, 500
RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0, 2050, ROW_COUNT), RNG.uniform(0, 301, ROW_COUNT)  # in pixels from the first pixel's centre
X[0], Y[1] = 0, 0
X[2], Y[3] = 2050, 301  # outside the field, as after drift correction
FRAMES, Z = np.arange(ROW_COUNT) // 3, RNG.uniform(-500, 500, ROW_COUNT)
COLUMNS_2D = {"frame": FRAMES, "x_nm": (X + 0.5) * PIXEL_SIZE_NM, "y_nm": (Y + 0.5) * PIXEL_SIZE_NM}
COLUMNS_2D |= {name: RNG.uniform(1, 200, ROW_COUNT) for name in ("photons", "sigma_nm", "precision_nm")}
COLUMNS_2D["background"] = RNG.normal(0, 5, ROW_COUNT)
COLUMNS_2D["fiducial"] = np.arange(ROW_COUNT) % 7 == 0
COLUMNS_3D = {
    "z_nm": Z,
    "z_precision_nm": abs(Z) / 10,
    "sigma1_nm": COLUMNS_2D["sigma_nm"] * 2,
    "sigma2_nm": COLUMNS_2D["sigma_nm"] / 2,
}
COLUMNS_3D |= {"angle_deg": Z / 6, "polar_deg": abs(Z) / 6, "azimuth_deg": Z % 360, "angle_precision_deg": abs(Z) / 99}
LATERAL_LENGTH_COLUMNS = ("x_nm", "y_nm", "sigma_nm", "sigma1_nm", "sigma2_nm", "precision_nm")


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    if not PEER_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Picasso and locan are missing: python run.py setup")
    table_directory = tmp_path_factory.mktemp("tables")
    camera = Camera(pixel_size_nm=PIXEL_SIZE_NM, offset=100, electrons_per_adu=0.5)
    info = TableInfo(source={"movie": "样品"}, width=2048, height=300, frames=200, camera=camera, settings={})
    for name, columns in {"2d": COLUMNS_2D, "3d": COLUMNS_2D | COLUMNS_3D}.items():
        for suffix in (".csv", ".smap.csv", ".hdf5"):
            write_table(table_directory / f"{name}{suffix}", [Localizations(columns)], info)
    # Picasso writes its settings to the home directory.
    home_variables = {"HOME": str(table_directory), "USERPROFILE": str(table_directory)}
    subprocess.run(
        [PEER_PYTHON, TEST_DIRECTORY / "peer_readers.py", table_directory],
        check=True,
        env=os.environ | home_variables,
        timeout=600,
    )
    return table_directory


@pytest.mark.parametrize("name", ["2d", "3d"])
@pytest.mark.parametrize(
    ("reader", "axis_format", "first_centre", "first_frame"),
    [
        ("picasso {}.hdf5", "{}", 0, 0),
        ("picasso {}.csv", "{}", 0.5, 0),  # Picasso keeps ThunderSTORM's origin
        ("locan {}.csv", "position_{}", 0.5, 1),
        ("locan {}.smap.csv", "position_{}", 1, 1),
    ],
)
def test_peer_reads_all_rows_with_correct_coordinates_and_frames(
    name, reader, axis_format, first_centre, first_frame, table_directory
):
    table = json.loads((table_directory / "read.json").read_text())[reader.format(name)]
    x, y, frames = (np.array(table[column]) for column in (axis_format.format("x"), axis_format.format("y"), "frame"))
    actual_order, expected_order = np.argsort(x), np.argsort(X)  # Picasso's import reorders rows
    np.testing.assert_array_equal(frames[actual_order], FRAMES[expected_order] + first_frame)
    np.testing.assert_allclose(x[actual_order] / PIXEL_SIZE_NM - first_centre, X[expected_order], atol=0.001)
    np.testing.assert_allclose(y[actual_order] / PIXEL_SIZE_NM - first_centre, Y[expected_order], atol=0.001)
    if name == "3d":
        np.testing.assert_allclose(
            np.array(table[axis_format.format("z")])[actual_order], Z[expected_order], atol=0.001
        )


@pytest.mark.parametrize(
    ("reader", "peer_names"),
    [
        ("picasso 3d.hdf5", {"z_precision_nm": "lpz", "sigma1_nm": "sx", "sigma2_nm": "sy", "angle_deg": "angle"}),
        ("picasso 3d.csv", {"sigma1_nm": "sx", "sigma2_nm": "sy"}),
        ("locan 3d.csv", {"z_precision_nm": "uncertainty_z", "sigma1_nm": "psf_sigma_x", "sigma2_nm": "psf_sigma_y"}),
    ],
)
def test_peer_maps_widths_and_z_precision_to_its_columns(reader, peer_names, table_directory):
    table = json.loads((table_directory / "read.json").read_text())[reader]
    for column_name, peer_name in peer_names.items():
        np.testing.assert_allclose(np.sort(table[peer_name]), np.sort(COLUMNS_3D[column_name]), rtol=1e-5)


@pytest.mark.parametrize("reader", ["picasso 2d.hdf5", "locan 2d.csv", "locan 2d.smap.csv"])
def test_peer_keeps_the_fiducial_column(reader, table_directory):
    table = json.loads((table_directory / "read.json").read_text())[reader]
    np.testing.assert_array_equal(table["fiducial"], COLUMNS_2D["fiducial"])


def test_table_saved_by_picasso_is_read(table_directory):
    table = read_table(table_directory / "resaved-3d.hdf5")
    for name, column in (COLUMNS_2D | COLUMNS_3D).items():
        if name not in LATERAL_LENGTH_COLUMNS:
            np.testing.assert_allclose(table[name], column, rtol=1e-6)


@pytest.mark.parametrize("name", LATERAL_LENGTH_COLUMNS)
def test_lateral_lengths_saved_by_picasso_are_read_in_nm(name, table_directory):
    table = read_table(table_directory / "resaved-3d.hdf5")
    np.testing.assert_allclose(table[name], (COLUMNS_2D | COLUMNS_3D)[name], rtol=1e-6)


def test_unknown_picasso_format_version_is_rejected(table_directory, tmp_path):
    for suffix in (".hdf5", ".yaml"):
        shutil.copy(table_directory / f"resaved-3d{suffix}", tmp_path)
    with h5py.File(tmp_path / "resaved-3d.hdf5", "r+") as file:
        file.attrs["picasso_format"] = "2.0"
    with pytest.raises(InputError, match=r"picasso_format is '2\.0'"):
        read_table(tmp_path / "resaved-3d.hdf5")
