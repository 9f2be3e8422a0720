"""Remakes resources/report.png, the picture in docs/first-model.md, from the demo's generated photographs.

Run `python resources/screenshot.py` with the `dev` extra installed and `chromium` on PATH.
"""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from aptos import main

PICTURE = Path(__file__).absolute().with_name("report.png")


def screenshot(page_file: Path) -> Image.Image:
    """The whole page, in two columns."""
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page(viewport={"width": 1120, "height": 800})
        page.goto(page_file.absolute().as_uri())
        whole = Image.open(io.BytesIO(page.screenshot(full_page=True)))
        split = round(page.get_by_text("Learning curves").evaluate("h => h.getBoundingClientRect().top")) - 24
    picture = Image.new("RGB", (2 * whole.width, max(split, whole.height - split)), "white")
    picture.paste(whole.crop((0, 0, whole.width, split)))
    picture.paste(whole.crop((0, split, *whole.size)), (whole.width, 0))
    return picture.point(lambda level: level | 3)  # 64 levels a channel make a smaller file


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main.demo("demo")
        screenshot(main.report("demo/run", mistakes=3)).save(PICTURE, optimize=True)
