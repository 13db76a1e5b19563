"""A table never makes its reader open another file, or use far more memory or time than its size warrants."""

import json

import h5py
import numpy as np
import pyarrow.parquet
import pytest

from streamloc import InputError, read_table

ROWS = np.array([(0, 11, 22)], [("frame", "<u4"), ("x", "<f4"), ("y", "<f4")])
METADATA = np.array(json.dumps([{"Pixelsize": 100}]), "S")


def refer_to_other_file(file, name, data, kind, directory):
    with h5py.File(other_path := str(directory / "other.hdf5"), "w") as other_file:
        other_file["data"] = data
    if kind == "external storage":
        data.tofile(directory / "other.bin")
        file.create_dataset(name, data.size, data.dtype, external=[(str(directory / "other.bin"), 0, data.nbytes)])
    elif kind == "virtual dataset":
        layout = h5py.VirtualLayout(data.shape, data.dtype)
        layout[...] = h5py.VirtualSource(other_path, "data", data.shape, data.dtype)
        file.create_virtual_dataset(name, layout)
    elif kind == "external link":
        file[name] = h5py.ExternalLink(other_path, "data")
    else:
        file["group"], file[name] = h5py.ExternalLink(other_path, "/"), h5py.SoftLink("/group/data")


@pytest.mark.parametrize("kind", ["external storage", "virtual dataset", "external link", "soft link"])
@pytest.mark.parametrize("name", ["locs", "metadata"])
def test_hdf5_that_refers_to_another_file_is_refused(name, kind, tmp_path):
    datasets = {"locs": ROWS, "metadata": METADATA}
    with h5py.File(path := tmp_path / "table.hdf5", "w") as file:
        refer_to_other_file(file, name, datasets.pop(name), kind, tmp_path)
        file.update(datasets)
    with pytest.raises(InputError, match=f"/{name} is (a link|stored in other files)"):
        read_table(path)


def create_double_compression():
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_deflate(9)
    return {"data": ROWS, "compression": "lzf", "dcpl": properties}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"shape": 400_000_000, "chunks": (4096,)}, "declares 400,000,000 rows"),
        ({"shape": 5000, "chunks": (4096,)}, "not all were written"),
        ({"shape": 5000}, "not all were written"),
        ({"data": ROWS.repeat(10**6), "compression": "gzip"}, "declares 1,000,000 rows"),
        ({"data": ROWS, "maxshape": (None,), "chunks": (10**6,), "compression": "gzip"}, "declares 1,000,000 rows"),
        (create_double_compression(), "more than once"),
    ],
)
def test_hdf5_that_declares_more_than_it_holds_is_refused(options, expected_message, tmp_path):
    with h5py.File(path := tmp_path / "table.hdf5", "w") as file:
        file.create_dataset("locs", dtype=ROWS.dtype, **options)
    with pytest.raises(InputError, match=expected_message):
        read_table(path, pixel_size_nm=100)


def test_compressed_hdf5_with_a_text_field_is_read(tmp_path):
    rows = np.zeros(100_000, [*ROWS.dtype.descr, ("label", "S8")])
    rows["x"] = np.random.default_rng(0).uniform(0, 256, len(rows))
    with h5py.File(path := tmp_path / "table.hdf5", "w") as file:
        file.create_dataset("locs", data=rows, compression="gzip", shuffle=True, fletcher32=True)
    with pytest.warns(UserWarning, match='"label" is not numeric'):
        assert read_table(path, pixel_size_nm=100)["x_nm"] == pytest.approx(100 * rows["x"] + 50)


def test_parquet_is_not_expanded_without_limit(tmp_path):
    path, zeros = tmp_path / "table.parquet", np.zeros(10**6, np.float32)
    pyarrow.parquet.write_table(pyarrow.table({"x_nm": zeros, "y_nm": zeros}), path)
    with pytest.raises(InputError, match="declares 1,000,000 rows"):
        read_table(path)
    pyarrow.parquet.write_table(pyarrow.table({"x_nm": [1.0], "y_nm": [2.0], "label": ["text"]}), path)
    with pytest.warns(UserWarning, match='"label" is not numeric'):
        assert "label" not in read_table(path)


@pytest.mark.parametrize("title", ["a(" + " " * 50_000 + "b", "a" + "( " * 25_000], ids=["spaces", "brackets"])
def test_long_title_with_an_open_bracket_is_skipped(title, tmp_path):
    (path := tmp_path / "table.csv").write_text(f"{title}\nframe,x ( um ),y [nm]\n1,2,3\n")
    assert read_table(path)["x_nm"].tolist() == [2000]


def test_text_with_thousands_of_columns_is_refused(tmp_path):
    (path := tmp_path / "table.csv").write_text("x [nm],y [nm]" + ",a" * 20_000 + "\n1,2" + ",3" * 20_000)
    with pytest.raises(InputError, match="declares 20,002 fields"):
        read_table(path)
