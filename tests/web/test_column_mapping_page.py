"""The import form, and the upload route behind it, take a column mapping and other programs' formats."""

import pytest
import scipy.io
from playwright.sync_api import expect

from streamloc import open_run


@pytest.mark.parametrize("page", ["status of 422|net::ERR_"], indirect=True)
def test_unrecognized_csv_is_opened_with_the_suggested_mapping(page, server, tmp_path):
    (path := tmp_path / "spots.csv").write_text("t,pos_x,pos_y & more\n1,1.5,2\n2,3,4.25\n")
    form = page.locator(".empty-state")
    form.get_by_label("Table").set_input_files(path)
    form.get_by_role("button", name="Open").click()
    expect(form.get_by_role("alert")).to_contain_text('Its columns are "t", "pos_x", "pos_y & more"')
    form.get_by_label("Column mapping").fill("x=pos_x:um\ny=pos_y & more:um\n\nframe=t\n")
    form.get_by_role("button", name="Open").click()
    expect(page.get_by_role("region", name="Reconstruction")).to_contain_text("2 localizations")
    (run,) = server.analyzer.registry.runs.values()
    assert open_run(run.directory).localizations()["y_nm"].tolist() == [2000, 4250]


def test_smap_mat_file_is_opened(page, tmp_path):
    scipy.io.savemat(path := tmp_path / "a_sml.mat", {"saveloc": {"loc": {"xnm": [1.0, 900], "ynm": [5.0, 700]}}})
    page.locator(".empty-state").get_by_label("Table").set_input_files(path)
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("region", name="Reconstruction")).to_contain_text("2 localizations")
