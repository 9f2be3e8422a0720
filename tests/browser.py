"""Opens a report in Chromium, and tells what a reader would meet there."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Page, sync_playwright

LAPTOP, PHONE = 1280, 360
_NAMES = ("chromium", "chromium-browser", "google-chrome")


def review_data(path: Path | str) -> dict:
    """What a report holds about its photographs."""
    return json.loads(re.search('<script id="review-data".*?>(.*?)</script>', Path(path).read_text())[1])


@contextmanager
def browse(path: Path, width: int) -> Iterator[Page]:
    """Afterwards, the page must fit its window, and have had no error, broken image or request to the outside.

    Skips the calling test if there is no Chromium.
    """
    chromium = next(filter(None, map(shutil.which, _NAMES)), None)
    if chromium is None:
        pytest.skip(f"needs one of {', '.join(_NAMES)} on PATH")
    address, requests, errors = path.resolve().as_uri(), [], []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        # A request that the page's own security policy stops shows up here.
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        assert (errors, [url for url in requests if url != address]) == ([], [])
