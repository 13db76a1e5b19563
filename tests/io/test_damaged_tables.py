"""Seeded properties of the table, sidecar and settings parsers: any input is read, or raises `InputError`."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import vendor_tables
from hypothesis import given, settings
from hypothesis import strategies as st

from streamloc import Camera, InputError, read_table
from streamloc.cli.settings_file import read_settings
from streamloc.io.sidecars import read_inf, read_yaml
from streamloc.io.tables import FORMATS, TableInfo, write_table
from streamloc.io.tables.column_mapping import ColumnMapping

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

TOKENS = [*"[]{}()=:,;.\"'#&*!-\\\t\n\r \0µ1x", "---\n", "a: ", "&a ", "*a", "!!python/name:os.system ", "9" * 5000]
TOKENS += ["Pixelsize", "Width", "psf", "threshold", "y", ":nm", ":px1", "frame", "1e999", "\ufeff", "²"]
texts = st.lists(st.sampled_from(TOKENS), max_size=25).map("".join)


def write_export(directory, suffix):
    table = read_table(source := vendor_tables.write_oni(directory))
    source.unlink()
    camera = Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1)
    info = TableInfo(source={}, width=100, height=100, frames=8, camera=camera, settings={})
    write_table(path := directory / f"a{suffix}", [table], info)
    return path


def assert_valid(table):
    assert len({column.shape for column in table.columns.values()}) == 1
    assert np.isfinite(table["x_nm"]).all() and np.isfinite(table["y_nm"]).all() and (table["frame"] >= 0).all()


@pytest.mark.parametrize("name", [*vendor_tables.WRITERS, *FORMATS])
def test_corrupt_table_is_valid_or_rejected_with_bounded_memory(name, tmp_path, corrupt_files):
    path = write_export(tmp_path, name) if name in FORMATS else vendor_tables.WRITERS[name][0](tmp_path)
    read_table(path)
    tracemalloc.start()
    try:
        for seed in corrupt_files(tmp_path.iterdir(), 15):
            with suppress(InputError):
                assert_valid(read_table(path))
            assert tracemalloc.get_traced_memory()[1] < 100e6, seed
    finally:
        tracemalloc.stop()


@seeded
@given(
    rows=st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 2), min_size=1, max_size=5),
    dialect=st.sampled_from([",.", ";,", "\t.", "\t,", "|."]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    prefix=st.sampled_from(["", "\ufeff", "Cell 3\n\n"]),
    padding=st.sampled_from(["", " ", '"']),
)
def test_any_dialect_gives_the_written_values(rows, dialect, newline, prefix, padding, tmp_path_factory):
    lines = [["a", "b"], *([f"{value:.9e}".replace(".", dialect[1]) for value in row] for row in rows)]
    text = prefix + newline.join(dialect[0].join(padding + cell + padding for cell in line) for line in lines)
    (path := tmp_path_factory.getbasetemp() / "dialect.csv").write_bytes(text.encode())
    table = read_table(path, columns={"x": "a:nm", "y": "b:nm"})
    assert list(zip(table["x_nm"], table["y_nm"], strict=True)) == rows


@seeded
@given(x=texts, other=texts)
def test_any_mapping_is_valid_or_rejected(x, other, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "mapped.csv").write_text("x,y,frame\n1,2,3\n")
    for assignments in ([f"x={x}", "y=y:nm"], ["x=x:nm", "y=y:nm", other]):
        with suppress(InputError):
            assert_valid(read_table(path, columns=ColumnMapping.parse_assignments(assignments), pixel_size_nm=100))


@seeded
@given(key=st.sampled_from(["", "Width: ", "Width = ", "psf = ", "threshold = "]), text=texts)
def test_any_sidecar_or_settings_file_is_read_or_rejected(key, text, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "sidecar").write_bytes((key + text).encode())
    for read in (
        lambda: read_settings(path, {"psf": "--psf", "threshold": "--threshold"}),
        lambda: read_yaml(path)[0].get_integer("Width"),
        lambda: read_yaml(path)[0].get_pixel_size_nm("Width"),
        lambda: read_inf(path).get_integer("Width"),
    ):
        with suppress(InputError):
            read()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 10**6, "nesting"),
        ("- " * 500, "50 levels"),
        ("- a\n" * 10**6, "200,000 entries"),
        ("#" * 5 * 10**6, "over 4 MB"),
    ],
    ids=["brackets", "deep", "long", "large"],
)
def test_huge_yaml_sidecar_is_refused(text, message, tmp_path):
    path = write_export(tmp_path, ".hdf5")
    path.with_suffix(".yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(path)
