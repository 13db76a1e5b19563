"""Score a table from any program against the ground truth, and detect mismatched frame or axis conventions."""

import os
import warnings
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from streamloc.analysis.scoring import RADIUS_NM, Box, Score, compute_score, match_localizations
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike, as_localizations
from streamloc.core.model import Model
from streamloc.io.tables import read_table

type TableSource = TableLike | str | os.PathLike[str]

SAMPLE_ROWS = 20_000  # approximate sample size for detecting a convention mismatch
MAX_CHANCE_MATCHES = 10  # differences of up to this many matches are attributed to chance


class EvaluationOptions(Model):
    radius_nm: float = Field(default=RADIUS_NM, gt=0, le=5000, description="Maximum lateral distance within a pair")
    axial_nm: float = Field(default=500, gt=0, description="Maximum distance in z within a pair")
    z: bool = Field(default=True, description="Score z too, if both tables have it")
    min_photons: float = Field(default=0, ge=0, description="Exclude dimmer true emitters and their matches")
    within_nm: Box | None = Field(
        default=None, title="LEFT TOP RIGHT BOTTOM", description="Count only this region, in nm"
    )
    pixel_size_nm: float | None = Field(default=None, description="For a table in pixels, or SMAP's")
    frame_shift: int = Field(default=0, ge=-(2**40), le=2**40, description="Added to the table's frame numbers")
    shift_nm: tuple[float, float, float] = Field(
        default=(0, 0, 0), title="X Y Z", description="nm added to the table's positions"
    )
    flip_z: bool = Field(default=False, description="Negate the table's z")

    @model_validator(mode="after")
    def _validate_region(self) -> Self:
        if (box := self.within_nm) and not (box[0] < box[2] and box[1] < box[3]):
            raise ValueError("within_nm: give left, top, right and bottom, in that order")
        return self


@dataclass(frozen=True)
class Evaluation(Score):
    drift_corrected: bool | None = None  # whether the drift-free truth scores better; None if the truth has no drift


def evaluate(table: TableSource, truth: TableSource, **keywords: Any) -> Evaluation:
    """Score `table` against `truth`, each a table or a path. The keywords are the fields of `EvaluationOptions`.

    Warn if `table` would match far better with shifted frame numbers, with x and y swapped, or with z negated.
    """
    options = EvaluationOptions(**keywords)
    found, true_table = (_load_table(source, options) for source in (table, truth))
    if not len(true_table):
        raise InputError("the truth has no rows: check that it is the second of the two tables")
    if options.min_photons and not ("photons" in true_table and np.isfinite(true_table["photons"]).all()):
        raise InputError(
            f"min_photons is {options.min_photons:g}, but the truth does not give every emitter's photons: "
            "omit --min-photons"
        )
    found = _apply_corrections(found, options)
    axial_nm = options.axial_nm if "z_nm" in found and "z_nm" in true_table else None
    truths: dict[bool | None, Localizations] = {None: true_table}
    if "drift_x_nm" in true_table:
        drift_free = {
            name: true_table[name] - true_table[f"drift_{name}"]
            for name in true_table.columns
            if f"drift_{name}" in true_table
        }
        truths = {False: true_table, True: Localizations(true_table.columns | drift_free)}
    limits: dict[str, Any] = {"axial_nm": axial_nm, "within": options.within_nm, "min_photons": options.min_photons}
    scores = {
        corrected: compute_score(found, candidate, options.radius_nm, **limits)
        for corrected, candidate in truths.items()
    }
    corrected = max(scores, key=lambda key: np.nan_to_num(scores[key].efficiency, nan=-np.inf))
    if len(found) and (warning := _find_convention_mismatch(found, truths[corrected], options)):
        warnings.warn(warning, stacklevel=2)
    return Evaluation(**asdict(scores[corrected]), drift_corrected=corrected)


def _load_table(source: TableSource, options: EvaluationOptions) -> Localizations:
    if isinstance(source, str | os.PathLike):
        source = read_table(source, pixel_size_nm=options.pixel_size_nm)
    table = as_localizations(source)
    return Localizations({name: column for name, column in table.columns.items() if options.z or name != "z_nm"})


def _apply_corrections(table: Localizations, options: EvaluationOptions) -> Localizations:
    signs = {"x_nm": 1, "y_nm": 1, "z_nm": -1 if options.flip_z else 1}
    corrected = {
        name: signs[name] * table[name] + shift_nm
        for name, shift_nm in zip(signs, options.shift_nm, strict=True)
        if name in table
    }
    return Localizations(table.columns | corrected | {"frame": table["frame"] + options.frame_shift})


def _find_convention_mismatch(found: Localizations, truth: Localizations, options: EvaluationOptions) -> str | None:
    """Return a warning if few rows match, or if another frame numbering or axis convention fits clearly better."""
    lag = int(truth["frame"].min() - found["frame"].min())
    lags, frames = {-1, 1, lag} - {0}, np.unique(found["frame"])[:: len(found) // SAMPLE_ROWS + 1]
    found = found[np.isin(found["frame"], frames)]
    truth = truth[np.isin(truth["frame"], np.add.outer([0, *lags], frames))]

    def count_matches(**replaced_columns: Any) -> int:
        return len(match_localizations(Localizations(found.columns | replaced_columns), truth, options.radius_nm)[0])

    match_counts = {
        f"with other frame numbers: pass --frame-shift {options.frame_shift + offset}": count_matches(
            frame=found["frame"] + offset
        )
        for offset in lags
    } | {"with x and y swapped: check its header": count_matches(x_nm=found["y_nm"], y_nm=found["x_nm"])}
    found_indices, truth_indices = match_localizations(found, truth, options.radius_nm)
    best = max(match_counts, key=match_counts.__getitem__)
    if match_counts[best] > 1.1 * len(found_indices) + min(MAX_CHANCE_MATCHES, len(found) // 2):
        return f"the table fits the truth far better {best}"
    if len(found_indices) < len(found) / 10:
        return "under 10% of the rows match the truth: check that both tables are of the same movie, and their units"
    if "z_nm" in found and "z_nm" in truth and len(found_indices) > MAX_CHANCE_MATCHES:
        z, true_z = found["z_nm"][found_indices].astype(float), truth["z_nm"][truth_indices].astype(float)
        if np.var(z + true_z) < np.var(z - true_z) / 2:
            return (
                f"the table's z has the opposite sign to the truth's: {'omit' if options.flip_z else 'pass'} --flip-z"
            )
    return None
