"""Remakes resources/mistakes.webp, the picture in docs/mistakes.md, from the demo's generated photographs.

Run `python resources/screenshot.py [DEMO_FOLDER]` with the `dev` extra installed and `chromium` on PATH.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image
from playwright.sync_api import sync_playwright

from aptos import main

PICTURE = Path(__file__).absolute().with_name("mistakes.webp")


def screenshot(page_file: Path) -> Image.Image:
    """The photographs of one cell, above one of them in the viewer."""
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page(viewport={"width": 1120, "height": 680})
        page.goto(page_file.absolute().as_uri())
        page.click("[data-cell=referral-0-1]")
        page.click(".tile")
        page.keyboard.type("h3nHaemorrhages throughout")
        viewer = Image.open(io.BytesIO(page.screenshot()))
        page.click("#close")
        page.locator(".review").evaluate("element => element.scrollIntoView()")
        gallery = Image.open(io.BytesIO(page.screenshot()))
    picture = Image.new("RGB", (gallery.width, 2 * gallery.height))
    picture.paste(gallery)
    picture.paste(viewer, (0, gallery.height))
    return picture


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        demo = Path(sys.argv[1] if sys.argv[1:] else main.demo(Path(scratch, "demo"))["folder"])
        images, labels = demo / "data/test_images", pd.read_csv(demo / "data/test_labels.csv")
        labels.loc[labels.index[labels["diagnosis"].isin([2, 3])][:8], "diagnosis"] = 0  # mistakes to find
        labels.to_csv(file := Path(scratch, "test_labels.csv"), index=False)
        model, report = main.load(demo / "run"), Path(scratch, "report.html")
        main.evaluate(model.predict(images), file, report=report, images=images, model=model)
        screenshot(report).save(PICTURE, quality=80)
