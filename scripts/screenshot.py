"""Trains two small networks and photographs the TensorBoard tab, for the README and the manual.

    python scripts/screenshot.py

It needs chromium on PATH and the `dev` extra.
"""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from outputs import digits, serving  # noqa: E402

STEPS = 1001
# Each picture ends under the last part that it is to show.
PICTURES = {"tab.png": ("light", ".iw-profiles"), "tab-dark.png": ("dark", "[data-part=table]")}
WIDTH, MARGIN = 1360, 22


def main():
    with tempfile.TemporaryDirectory() as logs:
        digits.train(f"{logs}/he", he=True, steps=STEPS)
        digits.train(f"{logs}/torch-default", he=False, steps=STEPS)
        with serving.tensorboard(f"--logdir={logs}") as url, serving.chromium() as browser:
            serving.wait_for(lambda: serving.get_json(f"{url}data/plugins_listing")["initwatch"]["enabled"])
            for name, (theme, last_part) in PICTURES.items():
                page = browser.new_page(viewport={"width": WIDTH, "height": 2400}, color_scheme=theme)
                tab = serving.open_tab(page, url)
                serving.wait_until_drawn(tab)
                tab.get_by_label("Overlay he").check()
                tab.wait_for_selector("[data-profile=grad_norm_ratio] .legendtext")
                page.mouse.move(0, 0)
                box = tab.locator(last_part).bounding_box()
                clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + MARGIN}
                page.screenshot(path=ROOT / "docs" / "images" / name, clip=clip)
                page.close()


if __name__ == "__main__":
    main()
