"""Cuts the manual's pictures out of meshfold's own reports. Needs Chromium and the package `playwright`.

python examples/lessons/pictures.py docs
"""

import shutil
import sys
import tempfile
from pathlib import Path

from gate import halves, interleaved
from playwright.sync_api import Page, sync_playwright
from product import product

import meshfold as mf

CHIP, ENGINES = "Each core", "Where the engines' time goes"


def cut_out(page: Page, compiled: mf.Compiled, heading: str, path: Path, tab: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        compiled.report(report := Path(folder, "report.html"))
        page.goto(report.as_uri())
        if tab:
            page.get_by_role("button", name=tab, exact=True).click()
        page.locator("section.card", has=page.get_by_role("heading", name=heading)).last.screenshot(path=path)


def whole_page(page: Page, compiled: mf.Compiled, path: Path) -> None:
    """Down to the end of the timelines."""
    with tempfile.TemporaryDirectory() as folder:
        compiled.report(report := Path(folder, "report.html"))
        page.set_viewport_size({"width": 1200, "height": 1000})
        page.goto(report.as_uri())
        box = page.locator("section.card", has=page.get_by_role("heading", name=ENGINES)).last.bounding_box()
        page.screenshot(
            path=path, full_page=True, clip={"x": 0, "y": 0, "width": 1200, "height": box["y"] + box["height"] + 12}
        )


def main(folder: Path) -> None:
    a, square, w = (mf.Tensor(shape, "bf16") for shape in ((1024, 512), (512, 512), (512, 1024)))
    by_hand = mf.compile(product, a, square, target="wormhole", plan=Path(__file__).with_name("product.json"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 1000})
        cut_out(page, by_hand, CHIP, folder / "lessons/multicast.png", tab="who reads a")
        cut_out(page, by_hand, ENGINES, folder / "lessons/waves.png")
        for kernel, name in ((interleaved, "slow.png"), (halves, "mended.png")):
            cut_out(page, mf.compile(kernel, square, w, target="wormhole"), ENGINES, folder / "lessons" / name)
        whole_page(
            page, mf.compile("matmul", *[mf.Tensor((4096, 4096), "bf16")] * 2, target="wormhole"), folder / "report.png"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
