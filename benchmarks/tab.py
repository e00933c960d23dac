"""What the outputs cost: writing a step, the size of the logs, `initwatch report`, and opening the tab.

    python benchmarks/tab.py

The tab is timed from the click on it until the timeline, both profiles, the heat map and the table are drawn. The CPU
time beside it is that of the server and the browser together. It needs chromium.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from outputs import serving, synthetic

from initwatch import LayerStats, StepRecord
from initwatch.logbook import Logbook
from initwatch.records import STATISTICS, StepPoint

LAYERS, MILLION, ROUNDS = 1000, 1_000_000, 3
SWEEP_RUNS, SWEEP_STEPS, SWEEP_BLOCKS = 100, 5000, 12
STEPS_PER_WRITE = 20  # the losses are written every few seconds, and so many steps fit into those
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def is_recorded(step):
    """As by the default schedule."""
    return step in (1, 2, 4, 8, 16, 32) or step % (50 if step <= 5000 else 500) == 0


def fullest_layers(count):
    """The worst case: long names, and every statistic of every layer."""
    roles = [f"self_attn.{role}_proj" for role in "abcdefghij"]
    names = [f"model.decoder.layers.{i // len(roles)}.{roles[i % len(roles)]}" for i in range(count)]
    return {name: LayerStats(*(random.random() for _ in STATISTICS), kind="Linear") for name in names}


def write_run(log_dir, layers, steps):
    book = Logbook(log_dir, None, 0, print, writes=True)
    findings = [synthetic.vanishing(list(layers)[:20])]
    book.write_verdict(findings, [], is_complete=True)
    for step in range(steps):
        book.add_point(StepPoint(step, synthetic.falling(step) + random.random(), (1e-3 * (1 - step / steps),)))
        if is_recorded(step):
            book.write_record(StepRecord(step, layers, grad_norm=1.0), findings)
        elif step % STEPS_PER_WRITE == 0:
            book._write()
    book.close()


def cpu_seconds_each(log_dir, write, count):
    book = Logbook(log_dir, None, 0, print, writes=True)
    start = time.process_time()
    for step in range(count):
        write(book, step)
    book.close()
    return (time.process_time() - start) / count


def cpu_seconds_of_children():
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def wait_until_idle():
    def is_idle():
        before = cpu_seconds_of_children()
        time.sleep(0.5)
        return cpu_seconds_of_children() - before < 0.05

    serving.wait_for(is_idle)


def command_seconds(*arguments):
    start = time.perf_counter()
    status = subprocess.run([sys.executable, "-m", "initwatch", "report", *arguments], capture_output=True).returncode
    assert status == 1
    return time.perf_counter() - start


def tab_seconds(browser, log_dir, runs):
    """Wall and CPU time, with a new server and an empty browser cache: the plugin has read nothing yet."""
    with serving.tensorboard(f"--logdir={log_dir}") as url, browser.new_context() as context:
        serving.wait_for(lambda: len(serving.get_json(f"{url}data/plugin/scalars/tags")) == runs)
        wait_until_idle()  # TensorBoard's own loader reads the files as it starts
        page = context.new_page()
        page.set_viewport_size({"width": 1400, "height": 900})
        page.goto(f"{url}#text")
        tab = page.get_by_text("initwatch", exact=True).first
        tab.wait_for()
        wait_until_idle()
        start_cpu, start = cpu_seconds_of_children(), time.perf_counter()
        tab.click()
        frame = page.wait_for_selector("iframe[src*='name=initwatch']").content_frame()
        serving.wait_until_drawn(frame)
        frame.evaluate(PAINTED)
        return time.perf_counter() - start, cpu_seconds_of_children() - start_cpu


def show(what, figure, unit, target=None):
    outcome = "" if target is None else f"  target < {target} {unit}: {'met' if figure < target else 'MISSED'}"
    print(f"{what:<70}{figure:8.2f} {unit:<2}{outcome}", flush=True)


def main():
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        point = StepPoint(0, 1.0, (0.1,))
        seconds = cpu_seconds_each(f"{scratch}/points", lambda book, _: book.add_point(point), 100_000)
        show("CPU time to log a step's loss and rate", seconds * 1e6, "µs")
        for count, target in ((100, 0.3), (2000, None)):
            record = StepRecord(0, fullest_layers(count))
            seconds = cpu_seconds_each(f"{scratch}/{count}", lambda book, _, r=record: book.write_record(r, []), 200)
            show(f"CPU time to write a recorded step, {count:,} layers", seconds * 1e3, "ms", target)

        long, sweep = f"{scratch}/long", f"{scratch}/sweep"
        write_run(long, fullest_layers(LAYERS), MILLION)
        for run in range(SWEEP_RUNS):
            write_run(f"{sweep}/{run}", fullest_layers(10 * SWEEP_BLOCKS), SWEEP_STEPS)
        print(f"A run of {LAYERS:,} layers and {MILLION:,} steps:")
        show("  its logs", sum(path.stat().st_size for path in Path(long).iterdir()) / 1e6, "MB", 200)
        show("  initwatch report", command_seconds(long), "s")
        show("  initwatch report --html", command_seconds(long, "--html", f"{scratch}/report.html"), "s")
        with serving.chromium() as browser:
            for what, log_dir, runs in (("that run", long, 1), (f"{SWEEP_RUNS} runs", sweep, SWEEP_RUNS)):
                wall, cpu = zip(*(tab_seconds(browser, log_dir, runs) for _ in range(ROUNDS)), strict=True)
                each = ", ".join(f"{seconds:.2f}" for seconds in wall)
                show(f"First opening of the tab, {what}, median of {each}", statistics.median(wall), "s", 3)
                show("  its CPU time", statistics.median(cpu), "s")


if __name__ == "__main__":
    main()
