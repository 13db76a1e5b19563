"""The tokens of the dashboard's links."""

import pytest
from playwright.sync_api import expect

from streamloc.server.access import AccessPolicy, Grant


@pytest.mark.parametrize("page", ["net::ERR_|WebSocket"], indirect=True)
def test_tab_that_was_open_before_a_restart_turns_the_laser_off(page, server, make_acquisition, wait_until):
    expect(page.locator(".empty-state")).to_contain_text(server.analyzer.address)
    server.close()
    server.start()
    with make_acquisition(server) as acquisition:
        wait_until(lambda: acquisition.client.stored > 5)
        page.get_by_role("button", name="Laser off").click()
        wait_until(lambda: acquisition.level == 0)


@pytest.mark.parametrize("page", ["net::ERR_|403|WebSocket"], indirect=True)
def test_page_respects_full_view_only_and_invalid_tokens(page, server, make_acquisition, wait_until):
    off_button = page.get_by_role("button", name="Laser off")
    with make_acquisition(server) as acquisition:
        wait_until(lambda: acquisition.client.stored > 5)
        off_button.click()
        wait_until(lambda: acquisition.level == 0)

        page.goto("about:blank")
        page.goto(server.link.rpartition(".")[0])
        expect(page.get_by_text("view only")).to_be_visible()
        expect(off_button).to_be_disabled()
        expect(page.get_by_role("button", name="Region")).to_have_count(0)
        expect(page.locator(".feedback :is(button, input, select):enabled")).to_have_count(0)
        for name, form in {"Settings": ".settings", "Runs": ".table-import"}.items():
            page.get_by_role("button", name=name).click()
            expect(page.get_by_role("dialog")).to_contain_text("This link is view-only")
            expect(page.locator(f"{form} :is(button, input, select):enabled")).to_have_count(0)
        page.get_by_role("button", name="Download").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="ThunderSTORM table").click()
        assert "x [nm]" in download.value.path().read_text()

    for url in (f"{server.url}/#token=wrong", server.url):
        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text("no valid token")
        expect(page.locator(".top-bar > :enabled, .top-bar input:enabled")).to_have_text(["?"])


def test_another_microscopes_link_in_an_open_tab_switches_the_whole_page(browser, secured_server, make_acquisition):
    server, policy = secured_server, AccessPolicy(secured_server.keyring)
    links = {name: f"{server.url}/#token={policy.create_token(Grant(name, can_write=True))}" for name in "ab"}
    with browser.new_page() as page, make_acquisition(server, server.keys["a"]):
        page.goto(links["a"])
        expect(page.get_by_role("status")).to_have_text("running")
        page.goto(links["b"])
        expect(page.get_by_role("status")).to_have_text("waiting")
        expect(page.get_by_role("button", name="Laser off")).to_be_disabled()
        page.get_by_role("button", name="Settings").click()
        expect(page.get_by_role("dialog")).to_contain_text("Applies to later runs of b.")
        page.get_by_label("Threshold").fill("8")
        with page.expect_response("**/api/settings?*"):
            page.keyboard.press("Enter")
        with page.expect_response("**/api/preview"):
            page.get_by_role("switch", name="Preview").click()

        page.goto(server.link)
        expect(page.get_by_role("alert")).to_have_text("Another microscope is in Preview. This run is being recorded.")
        expect(page.get_by_role("status")).to_have_text("running")
    assert [server.analyzer.registry.setups.get_state(name).settings.threshold for name in "ab"] == [5, 8]
