import base64
import io
import os
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")  # not "session": Playwright occupies the thread's event loop while it runs
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome", "chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page's tests need chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, server, request):
    """The open dashboard. The test fails if the page throws, logs an error or sends a request to another server.

    The indirect parameter is a pattern for expected console errors. The default matches those of a stopped server.
    """
    errors, expected_error_pattern = [], getattr(request, "param", "net::ERR_")

    def record_console_error(message):
        if message.type == "error" and not re.search(expected_error_pattern, message.text):
            errors.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 760}, locale="en-GB") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_error)
        page.on("request", lambda sent: sent.url.startswith(f"{server.url}/") or errors.append(sent.url))
        page.goto(server.link)
        yield page
    assert errors == []


@pytest.fixture
def read_canvas_rgb():
    """A function that returns the red, green and blue planes of a panel's canvas."""

    def read_planes(panel):
        url = panel.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        return np.moveaxis(np.asarray(image.convert("RGB"), int), -1, 0)

    return read_planes
