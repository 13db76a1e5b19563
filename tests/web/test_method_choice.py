import pytest
from playwright.sync_api import expect

import streamloc
from streamloc.simulation import SCMOS


@pytest.mark.parametrize("page", ["422|net::ERR_"], indirect=True)
def test_settings_form_applies_a_method_and_a_photon_limit(page, server, acquisition, blinking_movie):
    streamloc.localize(blinking_movie, SCMOS, method="centroid")  # compiles the kernels in advance
    expect(page.get_by_role("status")).to_have_text("running")
    page.get_by_role("button", name="Settings").click()
    drawer = page.get_by_role("dialog")
    drawer.get_by_label("Method").select_option("centroid")
    drawer.get_by_label("PSF model").select_option("airy")
    drawer.get_by_label("Min. photons").fill("2000")
    drawer.get_by_role("button", name="Apply").click()
    expect(drawer.get_by_role("alert")).to_contain_text("centroid fits no PSF")

    drawer.get_by_label("PSF model").select_option("gaussian")
    drawer.get_by_role("button", name="Apply").click()
    expect(drawer.get_by_role("listitem")).to_contain_text(
        "Method = Centroid; Overlapping spots = Reject; Min. photons = 2000"
    )
    drawer.get_by_role("button", name="Close").click()
    expect(page.locator(".legend .too_dim b")).not_to_have_text("0")
