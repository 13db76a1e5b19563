"""Tests of the plug-in example in docs/localization.md, installed with the metadata layout that pip writes."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import streamloc
from streamloc.core.errors import InputError, StreamlocError
from streamloc.estimators import list_method_names, plug_ins
from streamloc.simulation import SCMOS

DOCS_PATH = Path(__file__).parents[2] / "docs" / "localization.md"
EXTRA_PLUG_INS = """
def shift_x(boxes):
    x, y, precision = squared_centroid(boxes)
    return x + 0.25, y, precision
def return_nan(boxes): return boxes.x * np.nan, boxes.y, boxes.y
def omit_precision(boxes): return boxes.x, boxes.y
def raise_error(boxes): return 1 / 0
"""


@pytest.fixture(autouse=True)
def install_plug_ins(tmp_path, monkeypatch):
    example = re.search(r"```python\n(# my_estimators.py.*?)```", DOCS_PATH.read_text("utf-8"), re.S)[1]
    (tmp_path / "my_estimators.py").write_text(example + EXTRA_PLUG_INS, "utf-8")
    (info := tmp_path / "my_estimators-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-estimators\nVersion: 1.0\n")
    entry_points = {
        "squared-centroid": "squared_centroid",
        "mle": "raise_error",
        "shifted": "shift_x",
        "all-nan": "return_nan",
        "no-precision": "omit_precision",
        "raising": "raise_error",
        "missing": "missing",
    }
    lines = (f"{name} = my_estimators:{function}\n" for name, function in entry_points.items())
    (info / "entry_points.txt").write_text("[streamloc.estimators]\n" + "".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    plug_ins.find_entry_points.cache_clear()
    yield
    sys.modules.pop("my_estimators", None)
    plug_ins.find_entry_points.cache_clear()
    plug_ins.load_plug_in.cache_clear()


def test_plug_in_positions_are_used_in_the_table(make_trial):
    trial = make_trial(2000, spot_count=1000)
    movie = trial.make_movie()
    table, shifted = (trial.localize(movie=movie, method=name) for name in ("squared-centroid", "shifted"))
    errors = trial.compute_errors_nm(table)
    assert len(table) > 0.99 * trial.spot_count and errors.std() < 1.3 * trial.compute_crlb_nm()
    assert np.median(table["precision_nm"]) == pytest.approx(errors.std(), rel=0.15)
    assert np.median(table["photons"]) == pytest.approx(2000, rel=0.03)
    assert trial.compute_errors_nm(shifted).mean(axis=1) == pytest.approx([25, 0], abs=1)


def test_plug_ins_are_listed_and_cannot_override_built_in_methods(blinking_movie):
    assert "squared-centroid" in list_method_names() and list_method_names().count("mle") == 1
    assert len(streamloc.localize(blinking_movie, SCMOS, method="mle"))
    assert not len(streamloc.localize(blinking_movie, SCMOS, method="all-nan"))
    with pytest.raises(InputError, match="one spot at a time"):
        streamloc.Settings(method="squared-centroid", overlaps="fit")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no-precision", "must return x, y and precision"),
        ("raising", "failed: ZeroDivision"),
        ("missing", "could not be"),
    ],
)
def test_plug_in_error_names_the_plug_in(blinking_movie, name, message):
    with pytest.raises(StreamlocError, match=f"'{name}' {message}"):
        streamloc.localize(blinking_movie, SCMOS, method=name)
