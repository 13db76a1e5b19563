"""`analyze`, and the scripts of docs/scripting.md."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import streamloc
from streamloc import InputError, analysis
from streamloc.simulation import simulate

PAGE = Path(__file__).parents[2] / "docs" / "scripting.md"


def test_documented_scripts_give_the_same_tables_and_summary(run_cli):
    blocks = dict(re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE))
    Path("day1").mkdir()
    for name, frames in zip(
        "ab", np.split(simulate(160, shape=(48, 64), density_per_um2=0.3, on_frames=4)[0], 2), strict=True
    ):
        tifffile.imwrite(f"day1/{name}.tif", frames)
    Path("lab.toml").write_text(blocks["toml"])
    for line in blocks[""].splitlines():
        run_cli("", *shlex.split(line)[1:])
    exec(blocks["python"], {})
    for name in "ab":
        table = streamloc.read_table(f"tables/{name}.csv")
        assert len(table) > 50 and table["precision_nm"].max() <= 20 and table["detections"].max() > 1
        assert table == streamloc.read_table(f"results/{name}.csv")
        assert Path(f"figures/{name}.png").exists() and Path(f"results/{name}.png").exists()
        assert "NeNA" in Path(f"reports/{name}_report.html").read_text("utf-8")
    shell_summary, python_summary = (pd.read_csv(name) for name in ("summary.csv", "results/summary.csv"))
    np.testing.assert_allclose(
        shell_summary[["rows", "nena_nm"]], python_summary[["rows", "nena_nm"]], 1e-5, equal_nan=False
    )


def test_analyze_measures_a_csv_with_mapped_columns(run_cli, drifting_table):
    frame, x, y, precision = (drifting_table[name] for name in ("frame", "x_nm", "y_nm", "precision_nm"))
    pd.DataFrame({"t": frame, "u": x / 1000, "v": y / 1000, "e": precision}).to_csv("lab.csv", index=False)
    flags = "--column x=u:um --column y=v:um --column frame=t:0 --column precision=e:nm"
    output = run_cli(f"analyze lab.csv {flags}")
    summary = json.loads(Path("lab_analysis.json").read_bytes())["summary"]
    true_precision_nm = np.sqrt(np.mean(precision[drifting_table["photons"] < 20000] ** 2))
    assert summary["nena_nm"] == pytest.approx(true_precision_nm, rel=0.05)
    assert (summary["drift_nm"], summary["fiducials"]) == (pytest.approx(100, abs=3), 2)
    assert f"{summary['nena_nm']:.1f}" in output and "FRC:" in output and summary["frc_nm"] > 0
    assert "2 fiducial beads" in Path("lab_report.html").read_text("utf-8")
    assert {path.name for path in Path().iterdir()} == {"lab.csv", "lab_analysis.json", "lab_report.html"}
    assert "exists: pass --overwrite" in run_cli(f"analyze lab.csv {flags}", status=1)
    run_cli(f"export lab.csv -o lab.parquet --no-drift {flags}")
    np.testing.assert_allclose(streamloc.read_table("lab.parquet")["x_nm"], x, atol=0.01)


def test_merged_blinks_have_no_nena(drifting_table):
    blinks = analysis.merge_blinks(analysis.remove_fiducials(drifting_table))
    with pytest.warns(UserWarning, match="merged blinks"):
        assert streamloc.analyze_table(blinks).summary["nena_nm"] is None
    with pytest.raises(InputError, match="unmerged"):
        analysis.nena(blinks)
