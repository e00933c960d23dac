"""What the outputs cost: writing a step, the size of the logs, `initwatch report`, and opening the tab.

    python benchmarks/tab.py

The tab is timed from the click on it until both profiles, the heat map and the table are drawn. It needs chromium.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from outputs import serving, synthetic

from initwatch import LayerStats, StepRecord
from initwatch.records import STATISTICS
from initwatch.tensorboard.writer import EventWriter

LAYERS, STEPS, ROUNDS = 1000, 500, 3
STEPS_OF_A_MILLION = 2100  # what the default schedule records
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write_steps(log_dir, layers, steps):
    """The worst case: long names, and every figure of every layer. Returns CPU seconds per step."""
    names = [f"model.decoder.layers.{i}.self_attn.q_proj" for i in range(layers)]
    stats = {name: LayerStats(*[1.5] * len(STATISTICS), kind="Linear") for name in names}
    writer = EventWriter(str(log_dir))
    start = time.process_time()
    for step in range(steps):
        writer.write_step(StepRecord(step, stats), {"initwatch/grad_norm": 1.0, "initwatch/alarms": 0})
    writer.close()
    return (time.process_time() - start) / steps


def command_seconds(*arguments):
    start = time.perf_counter()
    status = subprocess.run([sys.executable, "-m", "initwatch", "report", *arguments], capture_output=True).returncode
    assert status == 1
    return time.perf_counter() - start


def tab_seconds(browser, log_dir):
    """A new server and an empty browser cache: the plugin has read nothing yet."""
    with serving.tensorboard(f"--logdir={log_dir}") as url, browser.new_context() as context:
        scalars = f"{url}data/plugin/scalars/scalars?run=.&tag=initwatch/alarms"
        serving.wait_for(lambda: serving.get_json(f"{url}data/plugin/scalars/tags").get("."))
        serving.wait_for(lambda: len(serving.get_json(scalars)) == STEPS)
        page = context.new_page()
        page.set_viewport_size({"width": 1400, "height": 900})
        page.goto(f"{url}#text")
        tab = page.get_by_text("initwatch", exact=True).first
        tab.wait_for()
        page.wait_for_load_state("networkidle")
        start = time.perf_counter()
        tab.click()
        frame = page.wait_for_selector("iframe[src*='name=initwatch']").content_frame()
        serving.wait_until_drawn(frame)
        frame.evaluate(PAINTED)
        return time.perf_counter() - start


def show(what, figure, unit, target=None):
    outcome = "" if target is None else f"  target < {target} {unit}: {'met' if figure < target else 'MISSED'}"
    print(f"{what:<62}{figure:8.2f} {unit:<2}{outcome}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for layers, target in ((100, 0.3), (200, None), (2000, None)):
            seconds = write_steps(f"{scratch}/{layers}", layers, 200)
            show(f"CPU time to write a step, {layers:,} layers", seconds * 1e3, "ms", target)
        write_steps(f"{scratch}/size", LAYERS, STEPS_OF_A_MILLION)
        size = sum(path.stat().st_size for path in Path(scratch, "size").iterdir())
        show(f"logs of {LAYERS:,} layers and {STEPS_OF_A_MILLION:,} recorded steps", size / 1e6, "MB", 200)

        run = f"{scratch}/run"
        synthetic.write_run(run, synthetic.names(LAYERS), range(STEPS), fade=1e-8)
        print(f"A run of {LAYERS:,} layers and {STEPS} recorded steps:")
        show("  initwatch report", command_seconds(run), "s")
        show("  initwatch report --html", command_seconds(run, "--html", f"{scratch}/report.html"), "s")
        with serving.chromium() as browser:
            rounds = [tab_seconds(browser, run) for _ in range(ROUNDS)]
        each = ", ".join(f"{seconds:.2f}" for seconds in rounds)
        show(f"  first opening of the tab, median of {each}", statistics.median(rounds), "s", 3)


if __name__ == "__main__":
    main()
