"""`streamloc evaluate`: score a table against the ground truth with the SMLM challenge's metrics."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from streamloc.analysis import evaluation
from streamloc.analysis.evaluation import Evaluation, EvaluationOptions
from streamloc.cli.console import print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import AsJson

FRACTION_METRICS = ("recall", "precision", "jaccard")


@expand_model_flags
def evaluate(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="From streamloc, ThunderSTORM, Picasso or SMAP")],
    truth: Annotated[Path, typer.Argument(metavar="TRUTH", help="In any of those formats, or the SMLM challenge's")],
    options: EvaluationOptions,
    as_json: AsJson = False,
) -> None:
    """Pair a table's rows with the true emitters of the same frames, and score it as the SMLM challenge does."""
    result = evaluation.evaluate(table, truth, **dict(options))
    if as_json:
        metrics = asdict(result) | {name: getattr(result, name) for name in (*FRACTION_METRICS, "efficiency")}
        print_line(json.dumps(json.loads(json.dumps(metrics), parse_constant=lambda _: None)))
    else:
        for label, value in _build_report_lines(result, options).items():
            print_line(f"{label + ':':12}{value}")


def _build_report_lines(result: Evaluation, options: EvaluationOptions) -> dict[str, str]:
    has_z = result.rmse_z_nm is not None
    tolerance = f"{options.radius_nm:g} nm" + (f", and {options.axial_nm:g} nm in z" if has_z else " laterally")
    lines = {"Paired": f"{result.matched:,} of {result.found:,} found and {result.true:,} true, within {tolerance}"}
    if result.drift_corrected is not None:
        lines["Drift"] = "the table fits the truth best " + (
            "without its drift" if result.drift_corrected else "as it drifts"
        )
    for name in FRACTION_METRICS:
        lines[name.title()] = "undefined" if math.isnan(fraction := getattr(result, name)) else f"{fraction:.1%}"
    if result.matched:
        biases = zip("xyz", (*result.bias_nm, result.bias_z_nm), strict=True)
        lines["RMSE"] = f"{result.rmse_nm:.1f} nm laterally" + (f", {result.rmse_z_nm:.1f} nm in z" if has_z else "")
        lines["Bias"] = ", ".join(f"{bias:+z.1f} nm in {axis}" for axis, bias in biases if bias is not None)
        lines["Efficiency"] = f"{result.efficiency:.1f}"
    return lines
