import json
import tracemalloc
import warnings

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import yaml

from streamloc import Camera, InputError, Localizations, StreamlocError, read_table
from streamloc.core.localizations import COLUMNS, ELLIPSE_COLUMNS, OPTIONAL_COLUMNS
from streamloc.io.tables import FORMATS, TableInfo, write_table

pytestmark = pytest.mark.filterwarnings("error")

CAMERA = Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.1, read_noise_e=3)
INFO = TableInfo(source={"movie": "µ: #1"}, width=2048, height=2048, frames=9, camera=CAMERA, settings={"box": 7})
TABLE = Localizations(dict(zip(COLUMNS, np.random.default_rng(0).uniform(60, 2e5, (len(COLUMNS), 50)), strict=True)))
HEADER = [
    *("id", "frame", "x [nm]", "y [nm]", "sigma [nm]"),
    *("intensity [photon]", "offset [photon]", "bkgstd [photon]", "uncertainty_xy [nm]"),
]


def test_batches_form_one_thunderstorm_table_at_full_precision(tmp_path, monkeypatch):
    monkeypatch.setattr("streamloc.io.tables.BLOCK_ROWS", 7)
    write_table(path := tmp_path / "µ table.CSV", (TABLE[:20], TABLE[:0], TABLE[20:]), INFO)
    saved = pd.read_csv(path)
    assert list(saved) == [*HEADER, "uncertainty [nm]"]
    np.testing.assert_array_equal(saved["id"], np.arange(1, 51))
    np.testing.assert_array_equal(saved["frame"], TABLE["frame"] + 1)
    column_indices = {"x_nm": 2, "y_nm": 3, "sigma_nm": 4, "photons": 5, "background": 6, "precision_nm": 8}
    for name, index in column_indices.items():
        np.testing.assert_array_equal(saved[HEADER[index]].astype(np.float32), TABLE[name])


def test_background_noise_is_shot_and_read_noise_and_never_nan(tmp_path):
    write_table(tmp_path / "table.csv", [Localizations(TABLE[:2].columns | {"background": [16, -50]})], INFO)
    assert list(pd.read_csv(tmp_path / "table.csv")["bkgstd [photon]"]) == pytest.approx([5, 3], abs=0.01)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("batches", [[], [TABLE], [Localizations(TABLE.columns | {"z_nm": TABLE["y_nm"] / -300})]])
def test_every_format_round_trips(suffix, batches, tmp_path):
    write_table(tmp_path / f"table{suffix}", batches, INFO)
    written, read = Localizations.concatenate(batches), read_table(tmp_path / f"table{suffix}")
    assert ("z_nm" in read) == ("z_nm" in written)
    for name, column in written.columns.items():
        np.testing.assert_allclose(read[name], column, rtol=1e-6)


def test_every_format_records_settings_and_version(tmp_path):
    for suffix in FORMATS:
        write_table(tmp_path / f"a{suffix}", [TABLE], INFO)
    records = [
        *(json.loads((tmp_path / name).read_bytes()) for name in ("a.csv.json", "a.smap.csv.json")),
        yaml.safe_load((tmp_path / "a.yaml").read_text("ascii"))["streamloc"],
        json.loads(pyarrow.parquet.read_schema(tmp_path / "a.parquet").metadata[b"streamloc"]),
    ]
    assert [TableInfo(**record) for record in records] == [INFO] * 4
    (tmp_path / "a.yaml").unlink()
    assert len(read_table(tmp_path / "a.hdf5")) == 50


@pytest.mark.parametrize("suffix", FORMATS)
def test_write_memory_is_independent_of_row_count(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("streamloc.io.tables.BLOCK_ROWS", 1000)
    write_table(tmp_path / f"warm{suffix}", [TABLE], INFO)
    tracemalloc.start()
    write_table(tmp_path / f"table{suffix}", (TABLE[np.arange(1000) % 50] for _ in range(100)), INFO)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000 * 32 / 3


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), StreamlocError)],
)
def test_failed_write_keeps_existing_file_and_removes_temporary_files(
    suffix, failure, expected_error, tmp_path, monkeypatch
):
    def iter_batches():
        yield TABLE
        raise failure

    monkeypatch.setattr("streamloc.io.tables.BLOCK_ROWS", 7)
    (path := tmp_path / f"table{suffix}").write_text("old")
    with pytest.raises(expected_error):
        write_table(path, iter_batches(), INFO, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_file_created_during_write_is_not_overwritten(tmp_path):
    def iter_batches():
        (tmp_path / "table.csv").write_text("external")
        yield TABLE

    with pytest.raises(InputError, match="--overwrite"):
        write_table(tmp_path / "table.csv", iter_batches(), INFO)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["external"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("old.csv", "pass --overwrite"),
        ("old.hdf5", r"old\.yaml exists"),
        ("movie.hdf5", r"the \.yaml that movie\.raw needs"),
        ("table.xlsx", r"end its name in .*\.csv"),
        ("absent/table.csv", "absent does not exist"),
        ("directory.csv", "is a directory"),
        pytest.param("x" * 300 + ".csv", "cannot be written", id="too long"),
    ],
)
def test_invalid_path_is_rejected_before_batches_are_consumed(name, message, tmp_path):
    for existing_name in ("old.csv", "old.yaml", "movie.raw"):
        (tmp_path / existing_name).touch()
    (tmp_path / "directory.csv").mkdir()
    with pytest.raises(StreamlocError, match=message):
        write_table(tmp_path / name, (pytest.fail("a batch was consumed") for _ in "1"), INFO)


def test_rows_outside_picasso_field_are_written_with_warning(tmp_path):
    with pytest.warns(UserWarning, match="Picasso will not show 1 rows"):
        write_table(tmp_path / "a.hdf5", [Localizations(TABLE[:2].columns | {"x_nm": [-30, 50]})], INFO)
    assert list(read_table(tmp_path / "a.hdf5")["x_nm"]) == pytest.approx([-30, 50])


CSV = '"id","frame","x [nm]","y [nm]","uncertainty [nm]"\n1,1.0,1250.5,80.25,9\n2,3.0,7,2000,1000000\n'


def write_and_read_csv(directory, text, **options):
    (directory / "a.csv").write_bytes(text.encode())
    return read_table(directory / "a.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n").rstrip(),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace("\n", "\r"),
        CSV.replace(",", ", ").upper(),
        "Cell 3, day 2\n\n" + CSV.replace("\n", ",,\n,,,,,,\n \n"),
        "frame,x [um],y [µm],uncertainty_xy [nm]\n1,1.2505,0.08025,9\n3,0.007,2,1e6\n",
        "y [px],x [px],frame,uncertainty [px]\n0.8025,12.505,0,0.09\n20,0.07,2,1e4\n",
        "ID,frame,xnm,ynm,znm,locprecnm \n1,1,1300.5,130.25,0,9\n2,3,57,2050,0,1e6\n",
    ],
)
def test_csv_dialects_and_units_give_the_same_table(text, tmp_path):
    table = write_and_read_csv(tmp_path, text, pixel_size_nm=100)
    expected = {"frame": [0, 2], "x_nm": [1250.5, 7], "y_nm": [80.25, 2000], "precision_nm": [9, 1e6]}
    assert list(table.columns) == list(COLUMNS)
    for name, column in table.columns.items():
        np.testing.assert_allclose(column, expected.get(name, np.nan), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no header"),
        ("x,y\n1,2\n", '"x" has no unit'),
        ("x [px],y [px]\n1,2\n", "give the pixel size"),
        ("xnm,ynm\n1,2\n", "give the pixel size"),
        ("x [nm],y [nm],x [um]\n1,2,3\n", "keep one"),
        ("x [nm];y [nm]\n1.234;12\n", '"1.234" could have thousands separators'),
        ('x [nm],y [nm]\n"1,234",12.5\n', "thousands separators"),
        ("x [nm],y [nm]\n1,5,2,5\n", "does not match the header"),
        (CSV.replace("2000", "2000 nm"), r'row 2 has "2000 nm" for "y \[nm\]"'),
        (CSV.replace("3.0", "2.5"), "row 2 has an invalid frame number"),
        (CSV + "Total,4,1257.5,2080.25,1000009", 'row 3 has "Total"'),
        (CSV[:-12], "does not match the header"),
    ],
)
def test_ambiguous_table_error_names_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
        write_and_read_csv(tmp_path, text)


def test_dropped_columns_and_rows_warn(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = write_and_read_csv(tmp_path, "frame,x [nm],y [nm],intensity [ADU]\n1,NaN,2,3\n2,4,5,6\n")
    assert (list(table["x_nm"]), np.isnan(table["photons"]).all()) == ([4], True)
    assert "not in photons" in str(caught[0].message) and "1 rows without a position" in str(caught[1].message)


def test_picasso_pixel_size_is_read_from_yaml_history(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["locs"] = np.array([(4, 0, 1.5)], [("frame", "u4"), ("x", "f4"), ("y", "f4")])
    with pytest.raises(InputError, match=r"metadata file a\.yaml is missing"):
        read_table(path)
    assert read_table(path, pixel_size_nm=90)["x_nm"] == 45
    (tmp_path / "a.yaml").write_text("Pixelsize: 1e9\n---\nPixelsize: 130\n")
    assert [read_table(path)[name] for name in ("frame", "x_nm", "y_nm")] == [4, 65, 260]
    (tmp_path / "a.yaml").write_text("Camera.Pixelsize: 160\n---\nPixelsize: 130\n")
    with pytest.warns(UserWarning, match="130 nm, but of 160 nm for the camera"):
        assert read_table(path)["x_nm"] == 80


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("names", [ELLIPSE_COLUMNS, OPTIONAL_COLUMNS])
def test_optional_columns_round_trip(suffix, names, tmp_path):
    extra_columns = {name: np.random.default_rng(seed).uniform(1, 90, len(TABLE)) for seed, name in enumerate(names)}
    extra_columns |= {
        "sigma_nm": np.sqrt(extra_columns["sigma1_nm"] * extra_columns["sigma2_nm"]),
        "angle_deg": extra_columns["angle_deg"] - 45,
    }
    write_table(tmp_path / f"table{suffix}", [written := Localizations(TABLE.columns | extra_columns)], INFO)
    read = read_table(tmp_path / f"table{suffix}")
    for name, column in written.columns.items():
        np.testing.assert_allclose(read[name], column, rtol=1e-6)


def test_empty_z_column_and_rows_with_nan_z_are_dropped(tmp_path):
    header = "x [nm],y [nm],z [nm],uncertainty_z [nm],angle [rad]\n"
    for name, rows in {"empty": "1,2,,,\n", "zero": "1,2,0,0,\n", "some": "1,2,3,4,0.5\n5,6,NaN,7,1\n"}.items():
        (tmp_path / f"{name}.csv").write_text(header + rows)
    assert [list(read_table(tmp_path / f"{name}.csv").columns) for name in ("empty", "zero")] == [list(COLUMNS)] * 2
    with pytest.warns(UserWarning, match="left out 1 rows"):
        table = read_table(tmp_path / "some.csv")
    assert [*table["z_nm"], *table["angle_deg"]] == pytest.approx([3, 28.648], abs=1e-3)


@pytest.mark.parametrize("suffix", [".csv", ".smap.csv", ".hdf5", ".parquet"])
def test_fiducial_column_round_trips(suffix, tmp_path):
    is_fiducial = np.arange(len(TABLE)) % 3 == 0
    write_table(tmp_path / f"table{suffix}", [Localizations(TABLE.columns | {"fiducial": is_fiducial})], INFO)
    np.testing.assert_array_equal(read_table(tmp_path / f"table{suffix}")["fiducial"], is_fiducial, strict=True)


def test_empty_fiducial_cell_is_a_molecule(tmp_path):
    (tmp_path / "table.csv").write_text("frame,x [nm],y [nm],fiducial\n1,5,5,\n1,900,5,1\n")
    assert read_table(tmp_path / "table.csv")["fiducial"].tolist() == [False, True]
