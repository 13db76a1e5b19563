"""Columns that streamloc does not define are kept by every reader and writer."""

import h5py
import numpy as np
import pandas as pd
import pytest

from streamloc import Localizations, read_table
from streamloc.analysis import merge_blinks
from streamloc.io.tables import FORMATS, TableInfo, read_contents, write_table
from streamloc.simulation import SCMOS

pytestmark = pytest.mark.filterwarnings("error")

INFO = TableInfo(source={}, width=64, height=64, frames=9, camera=SCMOS, settings={})
STANDARD_COLUMNS = {"frame": [0, 1, 5], "x_nm": [700, 701, 90], "y_nm": [80, 80, 900]} | {
    name: [7, 8, 9] for name in ("photons", "background", "sigma_nm", "precision_nm")
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_extra_columns_round_trip(suffix, tmp_path):
    extra_columns = {"channel": [1, 1, -1], 'chi², "raw"': [-0.123456789012, 2.5, 1e9], "background_noise": [3.5, 4, 5]}
    for written in (table := Localizations(STANDARD_COLUMNS | extra_columns), merge_blinks(table)):
        write_table(tmp_path / f"a{suffix}", [written], INFO, overwrite=True)
        read = read_table(tmp_path / f"a{suffix}")
        assert read.columns.keys() == written.columns.keys() and read["channel"].dtype.kind == "i"
        for name in written.columns.keys() - STANDARD_COLUMNS:
            np.testing.assert_array_equal(read[name], written[name], name)


@pytest.mark.parametrize("suffix", [".csv", ".hdf5"])
def test_extra_column_does_not_replace_a_column_of_the_format(suffix, tmp_path):
    write_table(tmp_path / f"a{suffix}", [Localizations(STANDARD_COLUMNS | {"x": [1, 2, 3], "z": [4, 5, 6]})], INFO)
    read = read_table(tmp_path / f"a{suffix}")
    assert read["x_nm"] == pytest.approx(STANDARD_COLUMNS["x_nm"]) and "z_nm" not in read
    assert [read["source_x"].tolist(), read["source_z"].tolist()] == [[1, 2, 3], [4, 5, 6]]


def test_csv_keeps_ids_and_other_units_and_warns_of_text(tmp_path):
    header = "id;frame;x [nm];y [nm];intensity [ADU];file;ratio;detections;"
    (path := tmp_path / "a.csv").write_bytes(
        f"{header}\n4;1;1,5;2;30;µ.tif;0,125;0\n;;;;;;;\n9;2;3;4;50;b.tif;;1\n".encode("latin-1")
    )
    contents = read_contents(path, None)
    assert [message.split('"')[1] for message in contents.warning_messages] == ["intensity [ADU]", "file", "detections"]
    write_table(tmp_path / "b.csv", [Localizations(contents.columns)], INFO)
    saved = pd.read_csv(tmp_path / "b.csv")
    assert "intensity [photon]" not in saved
    expected = {"id": [4, 9], "intensity [ADU]": [30, 50], "ratio": [0.125, np.nan], "source_detections": [0, 1]}
    np.testing.assert_array_equal(saved[list(expected)].T, list(expected.values()))


def test_picasso_fields_round_trip(tmp_path):
    names = ("x", "y", "photons", "sx", "sy", "bg", "lpx", "lpy", "net_gradient")
    locs = np.zeros(20, [("frame", "u4"), *((name, "f4") for name in names), ("group", ">i4")])
    for seed, name in enumerate(locs.dtype.names):
        locs[name] = np.random.default_rng(seed).uniform(1, 50, len(locs))
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["locs"] = locs
    write_table(tmp_path / "b.hdf5", [read_table(tmp_path / "a.hdf5", pixel_size_nm=100)], INFO)
    with h5py.File(tmp_path / "b.hdf5") as file:
        assert set(file["locs"].dtype.names) == set(locs.dtype.names)
        for name in locs.dtype.names:
            np.testing.assert_allclose(file["locs"][name], locs[name], rtol=1e-6)
