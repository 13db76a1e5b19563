import numpy as np
import pandas as pd
import pyarrow
import pytest

from streamloc import InputError, Localizations

COLUMNS = {"frame": [0, 1, 1], "x_nm": [1.0, 2.0, 3.0], "y_nm": [4.0, 5.0, 6.0], "photons": [7.0, np.nan, 9.0]}


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, pyarrow.table, Localizations])
def test_table_is_built_from_any_columnar_type_and_equals_its_source(convert):
    table = Localizations(convert(COLUMNS))
    assert table == Localizations(COLUMNS) == Localizations(table.to_pandas()) == Localizations(table.to_arrow())
    assert (table["frame"].dtype, table["x_nm"].dtype, len(table)) == (np.int64, np.float32, 3)
    assert table != table[:2] and table != Localizations(COLUMNS | {"photons": [7, 8, 9]}) and table != 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (COLUMNS | {"y_nm": [1]}, "equal lengths, but frame has 3, x_nm has 3, y_nm has 1"),
        (COLUMNS | {"x_nm": 1}, "x_nm must have one value per row"),
        (COLUMNS | {"x_nm": list("abc")}, "x_nm must be numeric"),
        (COLUMNS | {"frame": [0, np.inf, 1]}, "frame must have integers"),
        (pyarrow.table(COLUMNS | {"frame": [0, None, 1]}), "without missing values"),
        (pd.DataFrame([[1, 2]], columns=["x_nm", "x_nm"]), "two columns of the same name"),
        ("table.csv", "load a file with read_table"),
    ],
)
def test_invalid_columns_are_rejected(columns, message):
    with pytest.raises(InputError, match=message):
        Localizations(columns)


def test_representations_are_short_and_escape_text():
    table = Localizations({"<b>": np.arange(10_000)} | {f"extra{index}": np.zeros(10_000) for index in range(50)})
    assert len(repr(table)) < 160 and "10,000 rows" in repr(table)
    html = table._repr_html_()
    assert html.count("<tr>") == 12 and "<td>9999</td>" in html and "<b>" not in html
    assert "0 localizations" in Localizations.empty()._repr_html_()
