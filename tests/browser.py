"""Opens a report in Chromium, and tells what a reader would meet there."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

LAPTOP, PHONE = 1280, 360
_NAMES = ("chromium", "chromium-browser", "google-chrome")


@dataclass(frozen=True)
class Page:
    text: str
    overflow: int  # pixels by which the page is wider than the window
    images: int
    broken_images: list[str]  # their `alt` texts
    outside_requests: list[str]  # addresses other than the file itself; none is fetched


def open_page(path: Path, width: int, screenshot: Path | None = None) -> Page:
    """Skips the calling test if there is no Chromium."""
    chromium = next(filter(None, map(shutil.which, _NAMES)), None)
    if chromium is None:
        pytest.skip(f"needs one of {', '.join(_NAMES)} on PATH")
    address, requests = path.resolve().as_uri(), []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        # With the page's own security policy in force, a stray request would go unnoticed.
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, bypass_csp=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
        return Page(
            text=page.inner_text("body"),
            overflow=page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"),
            images=page.evaluate("document.images.length"),
            broken_images=page.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.alt)"),
            outside_requests=[url for url in requests if url != address],
        )
