"""Trains a few small networks and photographs the TensorBoard tab, for the README and the manual.

    python scripts/screenshot.py

It needs chromium on PATH and the `dev` extra.
"""

import math
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from outputs import digits, serving  # noqa: E402

STEPS, SWEEP_STEPS = 1001, 300
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1.0)
MARGIN = 22


def photograph(browser, logs, name, theme, width, view, last_part):
    """The picture ends under `last_part`."""
    with serving.tensorboard(f"--logdir={logs}") as url:
        serving.wait_for(lambda: serving.get_json(f"{url}data/plugins_listing")["initwatch"]["enabled"])
        page = browser.new_page(viewport={"width": width, "height": 2400}, color_scheme=theme)
        tab = serving.open_tab(page, url, **view)
        serving.wait_until_drawn(tab)
        box = tab.locator(last_part).bounding_box()
        clip = {"x": 0, "y": 0, "width": width, "height": box["y"] + box["height"] + MARGIN}
        page.screenshot(path=ROOT / "docs" / "images" / name, clip=clip)
        page.close()


def main():
    with tempfile.TemporaryDirectory() as logs:
        digits.train(f"{logs}/relu/he", he=True, steps=STEPS)
        digits.train(f"{logs}/relu/torch-default", he=False, steps=STEPS)
        for rate in RATES:
            digits.train_transformer(f"{logs}/sweep/lr={rate:g}", rate, SWEEP_STEPS, {})
        digits.train_transformer(f"{logs}/sweep/bad-data", 1e-3, SWEEP_STEPS, {137: 300, 260: math.nan})
        with serving.chromium() as browser:
            relu, sweep = {"run": "torch-default", "overlay": "he"}, {"run": "bad-data", "step": 250}
            photograph(browser, f"{logs}/relu", "tab.png", "light", 1360, relu, ".iw-profiles")
            photograph(browser, f"{logs}/sweep", "tab-dark.png", "dark", 1560, sweep, "[data-part=heat]")


if __name__ == "__main__":
    main()
