"""A real TensorBoard and a real browser, for the tests, the benchmark and the screenshot."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def tensorboard(*flags, python=sys.executable):
    """Yields its URL, which ends in a slash."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        with log.open("w") as output:
            command = [python, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", *map(str, flags)]
            server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=scratch)
        try:
            found = wait_for(lambda: re.search(r"at (http://\S+)", log.read_text()) or server.poll() is not None)
            assert found is not True, log.read_text()
            yield found[1]
        finally:
            server.kill()  # its data server ends with it
            server.wait()


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE_FLAGS, "--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


def open_tab(page, url, **view):
    """Returns the tab's frame."""
    page.goto(f"{url}#initwatch" + "".join(f"&p.initwatch.{key}={value}" for key, value in view.items()))
    return page.wait_for_selector("iframe[src*='name=initwatch']").content_frame()


def wait_until_drawn(frame):
    lines = (f"{plot} .scatterlayer .trace" for plot in ("[data-part=timeline]", "[data-profile=grad_norm_ratio]"))
    parts = [*lines, "[data-part=heat] .hm image", ".iw-layers tbody tr"]
    frame.wait_for_function("(parts) => parts.every((part) => document.querySelector(part))", arg=parts)


def get_json(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return json.load(response)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result
