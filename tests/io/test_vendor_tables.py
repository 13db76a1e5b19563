"""Other programs' tables, and any CSV with a column mapping, are read in streamloc's units, origin and frames."""

import ast
import csv

import h5py
import numpy as np
import pytest
import vendor_tables
from vendor_tables import EXPECTED, FRAME, PIXEL_NM, WRITERS, X_NM, Y_NM, write_text

from streamloc import Camera, InputError, Localizations, read_table
from streamloc.io.tables import TableInfo, write_table
from streamloc.io.tables.column_mapping import ColumnMapping

pytestmark = pytest.mark.filterwarnings("ignore:.*is not in photons")

CAMERA = Camera(pixel_size_nm=PIXEL_NM, offset=0, electrons_per_adu=1)
INFO = TableInfo(source={}, width=100, height=100, frames=8, camera=CAMERA, settings={})


def assert_expected_columns(table, missing_names=()):
    for name, column in EXPECTED.items():
        np.testing.assert_allclose(table[name], np.nan if name in missing_names else column, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", WRITERS)
def test_vendor_table_is_converted_and_survives_a_csv_round_trip(name, tmp_path):
    write, missing_names, pixel_size_nm = WRITERS[name]
    assert_expected_columns(table := read_table(write(tmp_path), pixel_size_nm=pixel_size_nm), missing_names)
    for path in tmp_path / "export.csv", tmp_path / "export.smap.csv":
        write_table(path, [table], INFO)
        assert_expected_columns(exported := read_table(path), missing_names)
        for column_name, column in table.columns.items():
            actual = exported.columns.get(column_name, exported.columns.get(f"source_{column_name}"))
            np.testing.assert_allclose(actual, column, rtol=1e-5, err_msg=column_name)


@pytest.mark.parametrize("name", ["elyra", "nstorm", "oni", "decode csv"])
def test_vendor_table_saved_by_a_spreadsheet_is_read(name, tmp_path):
    write, missing_names, _ = WRITERS[name]
    text = (path := write(tmp_path)).read_bytes().decode("latin-1").replace("\0", "")
    rows = list(csv.reader(text.splitlines(), delimiter="\t" if "\t" in text else ","))
    width = max(map(len, rows))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        for row in [["Cell 3"], *rows, []]:
            cells = [
                cell if "#" in row[0] or "Voxel" in cell else cell.replace(".", ",").replace("-", "−").upper()
                for cell in row
            ]
            csv.writer(file, delimiter=";").writerow(cells + [""] * (width - len(row)))
    assert_expected_columns(read_table(path), missing_names)


def test_row_of_totals_in_an_elyra_table_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("Index\tPosition X [nm]\tPosition Y [nm]\n1\t2\t3\nTotal\t2\t3\n")
    with pytest.raises(InputError, match='row 2 has "Total"'):
        read_table(path)


def test_header_that_a_spreadsheet_quoted_whole_is_read(tmp_path):
    (path := tmp_path / "a.csv").write_text('"id,""x [nm]"",""y [nm]"""\n1,2.5,3\n')
    assert read_table(path)["x_nm"].tolist() == [2.5]


def test_channels_keep_their_numbers_or_are_numbered_by_name(tmp_path):
    assert read_table(vendor_tables.write_nstorm(tmp_path, [647, 488, 647]))["channel"].tolist() == [647, 488, 647]
    with pytest.warns(UserWarning) as caught:
        table = read_table(vendor_tables.write_nstorm(tmp_path, ["Cy5", "Z Rejected", "405/647"]))
    assert table["channel"].tolist() == [1, 0]
    assert "0 for '405/647', 1 for 'Cy5'" in str(caught[0].message) and "left out 1 rows" in str(caught[1].message)


def test_origin_that_cannot_be_converted_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="origin of rapidSTORM.*give the pixel size"):
        assert read_table(vendor_tables.write_rapidstorm(tmp_path))["x_nm"] == pytest.approx(X_NM - PIXEL_NM / 2)


def test_smap_file_that_picasso_wrote_has_picassos_origin(tmp_path):
    fields = {"xnm": X_NM - PIXEL_NM / 2, "ynm": Y_NM - PIXEL_NM / 2, "frame": FRAME + 1}
    saveloc = {"loc": fields, "info": {"roi": [0, 0, 100, 100], "cam_pixelsize_um": [PIXEL_NM / 1000] * 2}}
    assert read_table(vendor_tables.write_smap_7(tmp_path, saveloc=saveloc))["x_nm"] == pytest.approx(X_NM)


def test_thunderstorm_export_has_both_precision_headings_and_numbers_that_java_parses(tmp_path):
    table = read_table(vendor_tables.write_elyra(tmp_path))
    write_table(tmp_path / "a.csv", [Localizations(table.columns | {"ratio": [np.inf, -np.inf, 1]})], INFO)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[0]["uncertainty [nm]"] == rows[0]["uncertainty_xy [nm]"] == "8.5"
    assert [rows[0]["offset [photon]"], rows[0]["ratio"], rows[1]["ratio"]] == ["NaN", "Infinity", "-Infinity"]
    assert read_table(tmp_path / "a.csv")["ratio"].tolist() == [np.inf, -np.inf, 1]


@pytest.mark.parametrize("kind", ["link", "external storage", "unwritten", "aliases"])
@pytest.mark.parametrize(
    ("write", "group_name"), [(vendor_tables.write_decode_hdf5, "data"), (vendor_tables.write_smap_73, "saveloc/loc")]
)
def test_hdf5_formats_refuse_other_files_and_implausible_sizes(write, group_name, kind, tmp_path):
    with h5py.File(path := write(tmp_path), "r+") as file:
        group = file[group_name]
        if kind == "link":
            file.move(group_name, "moved")
            file[group_name] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
        elif kind == "external storage":
            group.create_dataset("extra", 3, "f8", external=[(str(tmp_path / "other.bin"), 0, 24)])
        elif kind == "unwritten":
            group.create_dataset("extra", 10**10, "f8", chunks=(4096,))
        else:
            dataset = group.create_dataset("extra", data=np.zeros(60_000), compression="gzip")
            group.update({f"alias{index}": dataset for index in range(100)})
    with pytest.raises(InputError, match=r"is a link|stored in other files|declares [\d,]+ rows"):
        read_table(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"xnm": np.zeros(10**6), "ynm": np.zeros(10**6)}, "expands to over"),
        (dict.fromkeys(("xnm", "ynm"), np.zeros(10**6, np.uint8)), "declares 1,000,000 rows"),
        ({"xnm": X_NM, "ynm": Y_NM[:2]}, "ynm has 2 rows"),
        ({"x": X_NM}, "no saveloc.loc with xnm"),
    ],
)
def test_invalid_mat_file_error_names_the_cause(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_table(vendor_tables.write_smap_7(tmp_path, saveloc={"loc": fields}))


@pytest.mark.parametrize(
    ("x_values", "x_source"),
    [
        (X_NM / 1000, "pos: x:um"),
        (X_NM / PIXEL_NM, "POS: X:px"),
        (X_NM / PIXEL_NM - 0.5, "pos: x:px0"),
        (X_NM / PIXEL_NM + 0.5, "pos: x:px1"),
    ],
)
def test_mapping_converts_units_and_origins(x_values, x_source, tmp_path):
    columns = {"t": FRAME, "pos: x": x_values, "b [µm]": Y_NM / 1000, "dye": [3, 1, 3], "chi2": 0.5}
    path = write_text(tmp_path / "a.csv", columns, ";", title="Cell 3\n")
    mapping = {"x": x_source, "y": "b [µm]", "frame": "t:0", "channel": "dye"}
    table = read_table(path, columns=mapping, pixel_size_nm=PIXEL_NM)
    for name, column in {"x_nm": X_NM, "y_nm": Y_NM, "frame": FRAME, "channel": [3, 1, 3], "chi2": 0.5}.items():
        np.testing.assert_allclose(table[name], column, rtol=1e-6)


def test_table_without_a_header_is_mapped_by_column_number(tmp_path):
    (path := tmp_path / "a.csv").write_text("1,2.5,3\n2,4,5\n")
    table = read_table(path, columns={"frame": "column1", "x": "column2:nm", "y": "column3:nm"})
    assert (table["frame"].tolist(), table["x_nm"].tolist()) == ([0, 1], [2.5, 4])


def test_error_for_unrecognized_table_lists_columns_and_a_usable_mapping(tmp_path):
    path = write_text(tmp_path / "a.csv", {"index": 1, "pos_x": X_NM, "pos_y": Y_NM, "n_frame": FRAME + 1})
    with pytest.raises(InputError, match=r'"index", "pos_x", "pos_y", "n_frame".* x=pos_x:UNIT') as caught:
        read_table(path)
    table = read_table(path, columns=ast.literal_eval(str(caught.value).partition("columns=")[2].replace("UNIT", "nm")))
    assert (table["y_nm"].tolist(), table["frame"].tolist()) == (Y_NM.tolist(), FRAME.tolist())


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["x=a:nm"], "y: Field required"),
        (["x=a:nm", "x=b:nm"], "x twice"),
        (["x"], "no heading"),
        (["x=a:nm", "y=b:nm", "colour=b"], "'colour' is not one of x, y"),
        (["x=a", "y=b:nm"], '"a" has no unit'),
        (["x=a:feet", "y=b:nm"], 'no column "a:feet".*nm, um or px'),
        (["x=a:nm", "y=b:nm", "z=c:nm"], 'no column "c". Its columns are "a", "b"'),
        (["x=a:px", "y=b:px"], "give the pixel size"),
    ],
)
def test_invalid_mapping_error_names_the_cause(assignments, message, tmp_path):
    path = write_text(tmp_path / "a.csv", {"a": X_NM, "b": Y_NM})
    with pytest.raises(InputError, match=message):
        read_table(path, columns=ColumnMapping.parse_assignments(assignments))


def test_mapping_for_a_binary_table_is_refused(tmp_path):
    with pytest.raises(InputError, match="not delimited text"):
        read_table(vendor_tables.write_smap_7(tmp_path), columns={"x": "a:nm", "y": "b:nm"})
