"""The report file and the notebook displays, in a browser that is offline."""

from pathlib import Path

import plotly.graph_objects as go
from outputs import serving
from outputs.synthetic import HE, MARKUP, names, record, transformer, vanishing, write_run
from playwright.sync_api import expect

from initwatch import Repair, Report
from initwatch.cli import main
from initwatch.display.page import embedded_figure, fragment

LAYERS = [MARKUP, *names(9)]
RATIO = "[data-profile=grad_norm_ratio]"

expect.set_options(timeout=30_000)


def test_the_report_file_is_interactive_on_its_own(page):
    write_run("runs/<b>faulty", LAYERS, range(100), fade=1e-8)
    write_run("runs/healthy", LAYERS, range(100))
    main(["report", "runs", "--html", "report.html"])
    page.context.set_offline(True)
    page.goto(Path("report.html").resolve().as_uri())
    serving.wait_until_drawn(page)
    expect(page.locator(RATIO).first.locator(".legendtext")).to_have_text(["<b>faulty", "healthy"])
    expect(page.locator(".hm")).to_have_count(2)
    page.get_by_role("button", name="Highlight").click()
    expect(page.locator("tr.iw-selected")).to_have_count(6)
    page.get_by_text("About this rule").click()
    expect(page.get_by_role("heading", name="Why it matters")).to_be_visible()
    page.get_by_label("Filter runs").fill("init")
    expect(page.locator(".iw-runs tbody a")).to_have_text(["<b>faulty"])

    # The file has the layers of a few steps only, and says so.
    heat = page.locator("[data-part=heat] .nsewdrag").first
    heat.click(position={"x": heat.bounding_box()["width"] * 0.205, "y": 20})
    expect(page.locator("[data-part=provenance]").nth(1)).to_contain_text("for step 20, so these are of step 14.")
    page.get_by_role("slider").first.press("End")
    expect(page.locator("[data-part=step]").nth(1)).to_have_text("99")
    assert page.locator("img").count() == 0


def test_a_report_and_a_repair_share_a_notebook_that_has_a_module_loader(page):
    before = Report(record(0, LAYERS, 1e-8).layers, [vanishing(LAYERS[:2])])
    repair = Repair("Applied He.", before, Report(record(0, LAYERS).layers), changed=(MARKUP,), code=HE)
    loader = "<script>define = Object.assign(() => console.error('defined'), { amd: {} })</script>"
    page.set_content(f"<!DOCTYPE html>{loader}{before._repr_html_()}{repair._repr_html_()}")
    expect(page.locator(f"{RATIO} .scatterlayer .trace")).to_have_count(3)
    expect(page.locator(f"{RATIO} .legendtext")).to_have_text(["after", "before"])
    expect(page.locator(".iw-verdict")).to_contain_text(["1 alarm", "Before: 1 alarm", "After: No alarm"])
    page.get_by_role("button", name="Highlight").click()
    expect(page.locator("tr.iw-selected")).to_have_count(2)
    assert page.locator("img").count() == 0


def test_a_notebook_groups_repeated_blocks_and_draws_any_figure(page):
    figure = fragment(embedded_figure(go.Figure(go.Scatter(y=[1, 2], name="own", showlegend=True))))
    page.set_content(f"<!DOCTYPE html>{Report.of(transformer(0), None, [])._repr_html_()}{figure}")
    expect(page.locator(".legendtext")).to_contain_text(["residual stream", "q_proj", "down_proj", "own"])


def test_a_notebook_that_runs_no_script_still_shows_findings_and_table():
    markup = Report(record(0, names(4), 1e-8).layers, [vanishing(names(2))])._repr_html_().split("<script>")[0]
    assert "Vanishing gradients" in markup and "kaiming_normal_" in markup and ">blocks.1.act</td>" in markup
