"""The table of localizations."""

from collections.abc import Collection, Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.core.errors import InputError

if TYPE_CHECKING:
    import pandas
    import pyarrow

Columns = dict[str, NDArray[Any]]
type TableLike = Localizations | Mapping[str, ArrayLike] | pandas.DataFrame | pyarrow.Table

COLUMNS: dict[str, type[np.generic]] = {
    "frame": np.int64,  # from 0
    "x_nm": np.float32,  # along columns, from the outer corner of the first pixel
    "y_nm": np.float32,
    "photons": np.float32,
    "background": np.float32,  # photons per pixel
    "sigma_nm": np.float32,  # the spot's width, as a Gaussian's standard deviation
    "precision_nm": np.float32,  # standard error of x, and of y
}
# Columns that only some PSF models produce, all float32. In-plane angles run from +x towards +y.
OPTIONAL_COLUMNS = (
    "z_nm",
    "z_precision_nm",
    "sigma1_nm",  # an elliptical spot's width along `angle_deg`
    "sigma2_nm",  # its width perpendicular to `angle_deg`
    "angle_deg",
    "polar_deg",  # a dipole's tilt from the optical axis, 0 to 90
    "azimuth_deg",  # its in-plane direction, 0 to 360
    "angle_precision_deg",  # standard error of the dipole's axis, in either direction
)
ELLIPSE_COLUMNS = ("sigma1_nm", "sigma2_nm", "angle_deg")
_COLUMN_DTYPES = dict.fromkeys(OPTIONAL_COLUMNS, np.float32) | COLUMNS | {"fiducial": np.bool_}
_REPR_COLUMN_COUNT, _PREVIEW_ROW_COUNT = 10, 5


class Localizations:
    """NumPy columns of equal length, a row per molecule per frame.

    `table["x_nm"]` is a column; `table[mask]`, `table[rows]` and `table[a:b]` are tables; `len(table)` counts rows.
    `columns` is a dict of arrays, a pandas DataFrame, an Arrow table or another `Localizations`.
    """

    def __init__(self, columns: TableLike) -> None:
        self.columns: Columns = {name: _convert_column(name, column) for name, column in _iter_columns(columns)}
        if len(set(map(len, self.columns.values()))) > 1:
            lengths = ", ".join(f"{name} has {len(column):,}" for name, column in self.columns.items())
            raise InputError(f"the columns must have equal lengths, but {lengths}")

    @classmethod
    def empty(cls) -> Self:
        return cls(dict.fromkeys(COLUMNS, ()))

    @classmethod
    def concatenate(cls, tables: Iterable[Localizations]) -> Self:
        parts = list(tables) or [cls.empty()]
        parts = [part for part in parts if len(part)] or parts[:1]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        parts = [part.with_columns(names) for part in parts]
        return cls({name: np.concatenate([part[name] for part in parts]) for name in names})

    def with_columns(self, names: Collection[str]) -> Self:
        """Return the table with all columns in `names`.

        Missing `ELLIPSE_COLUMNS` are derived from `sigma_nm`, since a round spot is an ellipse with equal widths.
        A missing `fiducial` column is False. Any other missing column raises `InputError`.
        """
        if "fiducial" in names and "fiducial" not in self:
            return type(self)(self.columns | {"fiducial": self.is_fiducial}).with_columns(names)
        if not (missing := [name for name in names if name not in self.columns]):
            return self
        if unknown := [name for name in missing if name not in ELLIPSE_COLUMNS]:
            raise InputError(f"only some of the rows have {', '.join(unknown)}: keep these tables separate")
        ellipse_defaults = self["sigma_nm"], self["sigma_nm"], np.zeros(len(self))
        return type(self)(self.columns | {name: ellipse_defaults[ELLIPSE_COLUMNS.index(name)] for name in missing})

    @property
    def is_fiducial(self) -> NDArray[np.bool_]:
        """The `fiducial` column, or all False if the table has none."""
        return self.columns["fiducial"] if "fiducial" in self else np.zeros(len(self), bool)

    @property
    def middle_frames(self) -> NDArray[np.int64]:
        """The frame at which each position applies: `frame`, or the middle one of a merged blink."""
        return (self["frame"] + self["last_frame"]) // 2 if "last_frame" in self else self["frame"]

    def select_molecules(self) -> Self:
        """Return the rows that are not marked as fiducials, without a copy if that is all of them."""
        return self[np.flatnonzero(~self["fiducial"])] if self.is_fiducial.any() else self

    def translate(self, x_nm: float, y_nm: float, frame_count: int = 0) -> Self:
        """Return the table with these offsets added to x, y and the frame numbers. It shares the other columns."""
        offsets = {"x_nm": x_nm, "y_nm": y_nm, "frame": frame_count, "last_frame": frame_count}
        shifted = {name: self[name] + offset for name, offset in offsets.items() if offset and name in self}
        return type(self)(self.columns | shifted)

    @overload
    def __getitem__(self, key: str) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, key: slice | NDArray[Any]) -> Self: ...
    def __getitem__(self, key: str | slice | NDArray[Any]) -> NDArray[Any] | Self:
        if isinstance(key, int | np.integer):
            raise TypeError(f"a table has no scalar index: use table[[{key}]] for a row, or table.columns")
        if not isinstance(key, str):
            return type(self)({name: column[key] for name, column in self.columns.items()})
        if key not in self.columns:
            raise KeyError(f"no column {key!r}: the table has {', '.join(self.columns)}")
        return self.columns[key]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __eq__(self, other: object) -> bool:
        """Compare names and values, in any column order. NaN, which marks a missing value, equals NaN."""
        return (
            isinstance(other, Localizations)
            and self.columns.keys() == other.columns.keys()
            and all(
                np.array_equal(column, other[name], equal_nan=column.dtype.kind == other[name].dtype.kind == "f")
                for name, column in self.columns.items()
            )
        )

    def __repr__(self) -> str:
        names, omitted_count = list(self.columns)[:_REPR_COLUMN_COUNT], len(self.columns) - _REPR_COLUMN_COUNT
        suffix = f" and {omitted_count} more columns" * (omitted_count > 0)
        return f"<Localizations: {len(self):,} rows of {', '.join(names)}{suffix}>"

    def _repr_html_(self) -> str:
        """Return the first and last rows as an HTML table, for Jupyter."""
        indices: list[int | None] = [*range(min(len(self), 2 * _PREVIEW_ROW_COUNT))]
        if len(self) > len(indices):
            indices[_PREVIEW_ROW_COUNT:] = [None, *range(len(self) - _PREVIEW_ROW_COUNT, len(self))]
        header = "".join(f"<th>{escape(name)}</th>" for name in ("", *self.columns))
        rows = (
            f"<tr><th>{'…' if index is None else index}</th>"
            + "".join(
                f"<td>{'…' if index is None else _format_cell(each[index])}</td>" for each in self.columns.values()
            )
            + "</tr>"
            for index in indices
        )
        return f"<table><tr>{header}</tr>{''.join(rows)}</table><p>{len(self):,} localizations</p>"

    def to_arrow(self) -> pyarrow.Table:
        import pyarrow

        return pyarrow.table(self.columns)

    def to_pandas(self) -> pandas.DataFrame:
        """Return the table as a DataFrame. Requires pandas, which streamloc does not install."""
        import pandas

        return pandas.DataFrame(self.columns)


def as_localizations(table: TableLike, required: Collection[str] = ("frame", "x_nm", "y_nm")) -> Localizations:
    """Return `table` as a `Localizations` that shares its memory where possible, and has the `required` columns."""
    result = table if isinstance(table, Localizations) else Localizations(table)
    if missing := [name for name in required if name not in result]:
        raise InputError(
            f"the table lacks {', '.join(missing)}, and has {', '.join(result.columns) or 'no columns'}: "
            "rename its columns, with lengths in nm, or load its file with read_table"
        )
    return result


def _iter_columns(table: Any) -> Iterable[tuple[str, ArrayLike]]:
    if isinstance(table, dict):
        return table.items()
    if isinstance(table, Localizations):
        return table.columns.items()
    if not hasattr(table, "items") and not hasattr(table, "column_names"):
        raise InputError(
            f"a table must be a dict of columns, a DataFrame or an Arrow table, not {type(table).__name__}: "
            "load a file with read_table"
        )
    items = list(table.items() if hasattr(table, "items") else zip(table.column_names, table.columns, strict=True))
    if len(columns := {str(name): column for name, column in items}) < len(items):
        raise InputError("the table has two columns of the same name: rename or drop one")
    return columns.items()


def _convert_column(name: str, column: ArrayLike) -> NDArray[Any]:
    """Return `column` as a 1D array, of the standard dtype if `name` has one."""
    array, dtype = np.asarray(column), _COLUMN_DTYPES.get(name)
    if array.ndim != 1:
        raise InputError(f"the column {name} must have one value per row, but its shape is {array.shape}")
    if dtype is None or array.dtype == dtype:
        return array
    try:
        numbers = array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the column {name} must be numeric: {error}") from None
    if dtype is np.int64 and not np.isfinite(numbers).all():
        raise InputError(f"the column {name} must have integers, without missing values")
    return numbers > 0 if dtype is np.bool_ else numbers.astype(dtype)


def _format_cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, np.floating) else escape(str(value))
