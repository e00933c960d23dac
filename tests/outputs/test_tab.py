"""A real TensorBoard in a real browser."""

import base64
import math
import re
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
from outputs import digits, serving
from outputs.synthetic import HE, MARKUP, names, record, transformer, vanishing, write_run
from playwright.sync_api import expect

from initwatch import Finding, LayerStats, StepRecord
from initwatch.logbook import Logbook

LAYERS = names(10)
MARKUP_RUN = "<img src=x onerror=hit=1> é&%#"
RATIO = "[data-profile=grad_norm_ratio]"
HEAT, TIMELINE, STEP = (f"[data-part={part}]" for part in ("heat", "timeline", "step"))
RUN_NAMES = "#runs tbody td:first-child"
LAYER_NAMES = ".iw-layers tbody td:nth-child(2)"
NAN = vanishing(
    LAYERS[4:5],
    rule="non-finite",
    cause="code",
    step=137,
    source="train.py:12",
    source_line="loss = -p.log()  # <b>",
    consequences=(vanishing(LAYERS[6:7], message="Dead units.", step=150),),
)
TRAINING = """
import sys, torch, initwatch
torch.manual_seed(0)
model, start = torch.nn.Linear(4, 4), int(sys.argv[2])
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with initwatch.watch(model, optimizer, log_dir=sys.argv[1], start_step=start, every=1):
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""

expect.set_options(timeout=30_000)


def broken_from_the_fifth_layer(step):
    broken = dict.fromkeys(LAYERS[4:], LayerStats(*[math.nan] * 5, kind="Linear"))
    return StepRecord(step, record(step, LAYERS).layers | broken)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs é")
    digits.train(logs / "digits" / "default", he=False, steps=5)
    digits.train(logs / "digits" / "he", he=True, steps=5)
    write_run(logs / MARKUP_RUN, [MARKUP, *LAYERS], range(3), findings=[vanishing([MARKUP], message=MARKUP)])
    write_run(logs / "deep", names(300), range(2))
    write_run(logs / "llama", [], range(3), recorded=transformer)
    for name, at_the_nan in (("nan", broken_from_the_fifth_layer), ("nan, old", StepRecord)):
        records = {0: record(0, LAYERS), 100: record(100, LAYERS), 137: at_the_nan(137)}
        write_run(logs / name, LAYERS, range(160), 1, [NAN], lambda step: 1.0 if step < 137 else math.nan, records.get)
    spike = Finding("spike", "info", "data", "Loss spike: it came back.", step=30_000)
    records = {step: record(step, LAYERS) for step in (0, 30_000, 50_000)}
    write_run(
        logs / "long", LAYERS, range(60_000), 1, [spike], lambda step: 90.0 if step == 30_000 else 1.5, records.get
    )
    write_run(logs / "healthy", LAYERS, range(0, 300, 10))
    write_run(logs / "faulty", LAYERS, range(300), fade=1e-8)
    (logs / "events.out.tfevents.noise").write_bytes(bytes(range(256)))
    with serving.tensorboard(f"--logdir={logs}", "--path_prefix=/behind/proxy") as url:
        yield url


@pytest.fixture
def tab(page, url):
    frame = serving.open_tab(page, url)
    serving.wait_until_drawn(frame)
    return frame


@pytest.fixture
def bare_tab(page, url):
    """The tab without TensorBoard's page around it, which takes seconds to load."""
    page.route("**/favicon.ico", lambda route: route.fulfill(status=204))  # only TensorBoard's page names an icon
    page.goto(f"{url}data/plugin_entry.html?name=initwatch")
    return page


def pick(tab, run):
    tab.get_by_role("radio", name=run, exact=True).check()
    expect(tab.locator("#name")).to_have_text(run)
    expect(tab.locator("#panel")).to_have_attribute("data-run", run)


def ranges(tab, plot):
    return tab.locator(plot).evaluate("(plot) => [plot.layout.xaxis.range, plot.layout.yaxis.range]")


def zoom(page, plot, left=0.4, right=0.6, top=0.4, bottom=0.6):
    area = page.locator(f"{plot} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + left * box["width"], box["y"] + top * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + right * box["width"], box["y"] + bottom * box["height"], steps=2)
    page.mouse.up()
    serving.wait_for(lambda: page.locator(plot).evaluate("(plot) => plot.layout.xaxis.autorange === false"))


def highlighted(tab):
    return tab.locator(RATIO).evaluate("(plot) => plot.layout.shapes.filter((shape) => shape.name == 'finding')")


def test_a_faulty_run_from_the_keyboard(page, tab):
    expect(tab.locator(".iw-verdict")).to_contain_text("1 alarm (vanishing)")
    expect(tab.locator(".iw-finding")).to_contain_text("cause: init, step 0")
    expect(tab.locator("[data-part=step]")).to_have_text("0")
    expect(tab.get_by_role("button", name="Highlight")).to_have_attribute("aria-pressed", "false")
    tab.get_by_role("button", name="Highlight").press("Enter")
    expect(tab.locator("tr.iw-selected")).to_have_count(6)
    assert serving.wait_for(lambda: highlighted(tab))
    assert {(shape["x0"], shape["x1"]) for shape in highlighted(tab)} == {(-0.5, 5.5)}

    tab.get_by_role("button", name="Copy").press("Enter")
    page.context.grant_permissions(["clipboard-read"])
    assert page.evaluate("navigator.clipboard.readText()") == HE

    tab.get_by_role("button", name="Highlight").press("Enter")
    expect(tab.locator("tr.iw-selected")).to_have_count(0)
    tab.get_by_role("slider").press("End")
    last = record(299, LAYERS, 1e-8).layers[LAYERS[0]].grad_norm_ratio
    expect(tab.locator(".iw-layers tbody tr").first).to_contain_text(f"{last:.2g}")
    tab.get_by_role("button", name="Highlight").press("Space")
    expect(tab.locator("[data-part=step]")).to_have_text("0")

    tab.get_by_label("Statistic").select_option("dead_fraction")
    expect(tab.locator("[data-part=heat] .colorbar")).to_contain_text("100%")
    tab.locator("[data-part=heat] .nsewdrag").click()
    expect(tab.locator("[data-part=step]")).not_to_have_text("0")
    tab.get_by_label("Statistic").select_option("saturated_fraction")
    expect(tab.locator("[data-part=heat]")).to_contain_text("No layer has this statistic")


def test_a_healthy_run_a_comparison_and_the_theme(page, tab):
    tab.get_by_role("radio", name="healthy").check()
    expect(tab.locator(".iw-verdict")).to_contain_text("No alarm; checked 10 layers at step 290.")
    expect(tab.locator(".iw-finding")).to_have_count(0)
    tab.get_by_label("Overlay faulty").check()
    tab.get_by_label("Overlay deep").check()
    expect(tab.locator(f"{RATIO} .legendtext")).to_have_text(["healthy", "deep (step 1)", "faulty"])
    assert highlighted(tab) == []

    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator("html")).to_have_css("background-color", "rgb(48, 48, 48)")
    expect(tab.locator(f"{RATIO} .legendtext").first).to_have_css("fill", "rgb(238, 238, 238)")


def test_real_runs_before_and_after_the_fix(bare_tab):
    bare_tab.get_by_role("radio", name="digits/default").check()
    bare_tab.get_by_label("Overlay digits/he").check()
    expect(bare_tab.locator(f"{RATIO} .legendtext")).to_have_text(["digits/default", "digits/he"])
    expect(bare_tab.locator(".iw-verdict")).to_contain_text("(vanishing); checked 39 layers at step 4.")
    expect(bare_tab.locator(".iw-advice .iw-code").first).to_contain_text("kaiming_normal_")
    bare_tab.get_by_role("button", name="Highlight").first.click()
    expect(bare_tab.locator("tr.iw-selected").first).to_contain_text("fc1")
    expect(bare_tab.locator("#runs tr", has_text="digits/he")).to_contain_text("no alarm")


def test_the_table_sorts_filters_and_scrolls_through_all_layers(bare_tab):
    bare_tab.get_by_role("radio", name="deep").check()
    layers, cells = record(1, names(300)).layers, bare_tab.locator(LAYER_NAMES)
    expect(cells).to_have_count(100)
    for shown in (200, 300):
        bare_tab.locator(".iw-layers .iw-table").evaluate("(table) => table.scrollTo(0, table.scrollHeight)")
        expect(cells).to_have_count(shown)
    bare_tab.get_by_label("Filter layers").fill("BLOCKS.14")
    for _ in range(2):
        bare_tab.get_by_role("button", name="Activation std").press("Enter")
    matching = [name for name in layers if name.startswith("blocks.14")]
    expect(cells).to_have_text(sorted(matching, key=lambda name: -layers[name].activation_std))


def test_markup_in_names_stays_text(bare_tab):
    bare_tab.get_by_role("radio", name=MARKUP_RUN).check()
    bare_tab.get_by_label("Overlay healthy").check()
    expect(bare_tab.locator(f"{RATIO} .legendtext").first).to_have_text(MARKUP_RUN)
    for place in (".iw-finding p", ".iw-finding dd", ".iw-layers tbody tr"):
        expect(bare_tab.locator(place)).to_contain_text([MARKUP])
    expect(bare_tab.locator(f"{HEAT} .ytick text")).to_contain_text([MARKUP[-15:]])
    bare_tab.locator(RATIO).evaluate("(plot) => Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 0 }])")
    expect(bare_tab.locator(f"{RATIO} .hovertext")).to_contain_text(MARKUP)
    assert bare_tab.locator("img").count() == 0


def test_repeated_blocks_and_the_filter(bare_tab):
    pick(bare_tab, "llama")
    expect(bare_tab.locator(f"{RATIO} .legendtext")).to_contain_text(["residual stream", "q_proj", "down_proj"])
    expect(bare_tab.locator(f"{RATIO} .xtick text")).to_have_text(list("01234567"))
    expect(bare_tab.locator(f"{HEAT} .ytick")).to_contain_text(["residual stream", "q_proj", "down_proj"])
    expect(bare_tab.locator(RATIO)).not_to_contain_text("usual range")
    for query, count in (("self_attn ", 32), ("*q_proj", 8), ("layers.3.*_proj mlp", 2), ("(", 0)):
        bare_tab.get_by_label("Filter layers").fill(query)
        expect(bare_tab.locator(LAYER_NAMES)).to_have_count(count)
    expect(bare_tab.locator(".iw-layers output")).to_have_text("Nothing matches “(”.")

    bare_tab.set_viewport_size({"width": 420, "height": 800})
    serving.wait_for(lambda: 220 < bare_tab.locator(f"{HEAT} .nsewdrag").bounding_box()["width"] < 420)
    assert bare_tab.evaluate("document.documentElement.scrollWidth") <= 420


def test_a_run_that_went_nan_shows_where(bare_tab):
    pick(bare_tab, "nan")
    expect(bare_tab.locator(STEP)).to_have_text("137")
    expect(bare_tab.locator(RATIO)).to_contain_text("NaN or inf")
    expect(bare_tab.locator(".iw-layers tbody tr:has(.iw-broken)")).to_have_count(6)
    expect(bare_tab.locator(".iw-finding")).to_contain_text("train.py:12loss = -p.log()  # <b>")
    expect(bare_tab.locator(".iw-finding")).to_contain_text("Dead units. (step 150, layer blocks.3.fc)")

    pick(bare_tab, "nan, old")
    expect(bare_tab.locator("[data-part=provenance]")).to_contain_text("for step 137, so these are of step 100.")
    expect(bare_tab.locator(".iw-verdict")).to_contain_text("checked 10 layers")
    expect(bare_tab.locator(LAYER_NAMES)).to_have_count(10)


def test_the_timeline_keeps_a_spike_goes_to_it_and_shows_every_step_when_zoomed(bare_tab):
    pick(bare_tab, "long")
    loss = "(plot) => [[...plot._fullData[0].x], [...plot._fullData[0].y]]"
    steps, losses = bare_tab.locator(TIMELINE).evaluate(loss)
    assert len(steps) < 3000 and steps[losses.index(90)] == 30_000
    expect(bare_tab.locator(STEP)).to_have_text("50000")
    bare_tab.locator(f"{TIMELINE} .point").click(force=True)
    expect(bare_tab.locator(STEP)).to_have_text("30000")
    zoom(bare_tab, TIMELINE, 0.495, 0.52, 0.5, 0.5)
    serving.wait_for(lambda: {*range(30_000, 30_500)} <= {*bare_tab.locator(TIMELINE).evaluate(loss)[0]})
    assert 29_000 < ranges(bare_tab, TIMELINE)[0][0] < 30_000
    bare_tab.locator(f"{TIMELINE} .nsewdrag").first.dblclick(delay=20)
    serving.wait_for(lambda: bare_tab.locator(TIMELINE).evaluate(loss)[0] == steps)


def test_zooms_end_with_their_run_or_statistic(bare_tab):
    pick(bare_tab, "digits/he")
    pick(bare_tab, "faulty")
    whole = ranges(bare_tab, RATIO)
    assert whole[1][0] < -8
    zoom(bare_tab, RATIO, top=0.3, bottom=0.5)
    zoom(bare_tab, RATIO, top=0.3, bottom=0.5)
    low, high = ranges(bare_tab, RATIO)[1]
    assert high - low < 1 and bare_tab.locator(f"{RATIO} .ytick text").count() >= 2
    bare_tab.locator(f"{RATIO} .nsewdrag").dblclick(delay=20)
    serving.wait_for(lambda: ranges(bare_tab, RATIO)[1] == pytest.approx(whole[1], abs=0.05))

    zoom(bare_tab, HEAT, top=0.7, bottom=0.95)
    bare_tab.get_by_label("Statistic").select_option("weight_grad_norm")
    serving.wait_for(lambda: ranges(bare_tab, HEAT) == [[-0.5, 299.5], [4.5, -0.5]])


def test_the_sweep_table_sorts_and_filters_and_a_run_keeps_its_colour(bare_tab):
    pick(bare_tab, "nan")
    cells = bare_tab.locator("#runs tr[data-key=nan] td")
    expect(cells).to_contain_text(["nan", "non-finite", "code", "137", "nan", "NaN"])
    for _ in range(2):
        bare_tab.get_by_role("button", name="Last loss").click()
    expect(bare_tab.locator(RUN_NAMES).first).to_have_text("nan")
    bare_tab.get_by_label("Filter runs").fill("alarm l")
    expect(bare_tab.locator(RUN_NAMES)).to_contain_text(["llama", "long", "healthy"])
    bare_tab.get_by_label("Filter runs").fill("")

    colour = cells.locator(".iw-swatch").evaluate("(swatch) => swatch.style.background")
    expect(bare_tab.locator(f"{RATIO} .js-line").first).to_have_css("stroke", colour)
    pick(bare_tab, "healthy")
    bare_tab.get_by_label("Overlay nan", exact=True).check()
    expect(bare_tab.locator(f"{RATIO} .scatterlayer .trace").nth(1).locator(".js-line")).to_have_css("stroke", colour)


def test_the_address_restores_the_view(page, tab):
    pick(tab, "nan, old")
    tab.get_by_label(f"Overlay {MARKUP_RUN}").check()
    tab.get_by_role("slider").press("Home")
    tab.get_by_label("Statistic").select_option("update_ratio")
    tab.get_by_role("button", name="#").dblclick()
    tab.get_by_role("button", name="Run", exact=True).click()
    tab.get_by_label("Filter layers").fill("fc *")
    serving.wait_for(lambda: "fc%20*" in page.evaluate("location.hash"))
    for name in ("text", "initwatch"):  # TensorBoard rewrites the address as it changes tabs
        page.get_by_text(name, exact=True).first.click()
    serving.wait_for(lambda: re.match(r"#initwatch&.*fc%20\*", page.evaluate("location.hash")))
    page.set_viewport_size({"width": 900, "height": 500})
    page.reload()
    tab = page.wait_for_selector("iframe[src*='name=initwatch']").content_frame()
    expect(tab.locator(f"{RATIO} .legendtext")).to_have_text(["nan, old", MARKUP_RUN])
    expect(tab.locator(STEP)).to_have_text("0")
    expect(tab.get_by_label("Statistic")).to_have_value("update_ratio")
    expect(tab.locator(LAYER_NAMES)).to_have_text(LAYERS[-2::-2])
    expect(tab.locator("#runs [aria-sort=ascending]")).to_have_text("Run")
    expect(tab.locator("#runs tr[data-key='nan, old']")).to_be_in_viewport()
    page.evaluate("location.hash = '#initwatch&p.initwatch.run=healthy'")
    expect(tab.locator("#name")).to_have_text("healthy")


def test_a_saved_picture_has_the_dark_themes_background(bare_tab):
    serving.wait_until_drawn(bare_tab)
    bare_tab.evaluate("document.body.classList.add('dark-mode')")
    expect(bare_tab.locator(f"{RATIO} .xtick text").first).to_have_css("fill", "rgb(238, 238, 238)")
    with bare_tab.expect_download() as download:
        bare_tab.locator(f"{RATIO} .modebar-btn").last.click()
    corner = """async (png) => {
        const image = Object.assign(new Image(), { src: `data:image/png;base64,${png}` });
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    }"""
    assert bare_tab.evaluate(corner, base64.b64encode(download.value.path().read_bytes()).decode()) == [48, 48, 48, 255]


def test_the_empty_state_gives_way_to_a_live_run_until_the_server_stops(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 700})  # not the fixture: its requests will fail
    with serving.tensorboard(f"--logdir_spec=named:{Path('not yet').resolve()}", "--load_fast=false") as url:
        page.goto(f"{url}data/plugin_entry.html?name=initwatch")
        expect(page.get_by_text("No initwatch run here yet")).to_be_visible()

        book = Logbook("not yet/live", None, 0, pytest.fail, writes=True)
        expect(page.locator(".iw-verdict")).to_contain_text("No data")
        expect(page.locator("#name")).to_have_text("named/live")
        for step in range(3):
            book.write_record(record(step, LAYERS), [])
        write_run("not yet/other", LAYERS, range(2))
        expect(page.locator(STEP)).to_have_text("2")

        # Whatever the run does now, the zoom, the slider and the focus stay where the user put them.
        zoom(page, RATIO)
        zoomed = ranges(page, RATIO)
        page.get_by_role("slider").press("ArrowLeft")
        page.get_by_label("Overlay named/other").focus()
        book.write_record(record(3, LAYERS, 1e-8), [])
        book.write_verdict([vanishing(LAYERS[:3], step=3)], [], is_complete=True)
        write_run("not yet/a newcomer", LAYERS, range(2))
        expect(page.locator(".iw-verdict")).to_contain_text("1 alarm (vanishing); checked 10 layers at step 3.")
        expect(page.locator(RUN_NAMES)).to_have_count(3)
        expect(page.locator(STEP)).to_have_text("1")
        expect(page.get_by_label("Overlay named/other")).to_be_focused()
        page.get_by_role("slider").press("End")
        serving.wait_for(lambda: page.locator(RATIO).evaluate("(plot) => plot._fullData[0].y[0] < 1e-6"))
        assert ranges(page, RATIO) == zoomed

        book.write_verdict([], ["Watching stopped."], is_complete=False)
        book.close()
        expect(page.locator(".iw-verdict.iw-empty")).to_contain_text("Watching stopped.")
        expect(page.locator("#runs tr[data-key='named/live']")).to_contain_text("incomplete")

    page.mouse.wheel(0, 5000)
    page.get_by_role("radio", name="named/other").evaluate("(radio) => radio.click()")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("#panel")).to_be_hidden()
    page.close()


def test_a_run_of_two_processes_as_the_whole_log_directory(page):
    for start in ("0", "4"):
        subprocess.run([sys.executable, "-c", TRAINING, "resumed", start], check=True)
    with serving.tensorboard(f"--logdir={Path('resumed').resolve()}", "--load_fast=false") as url:
        page.route("**/favicon.ico", lambda route: route.fulfill(status=204))
        page.goto(f"{url}data/plugin_entry.html?name=initwatch")
        expect(page.locator("#name")).to_have_text("resumed")
        expect(page.locator(".iw-verdict")).to_contain_text("No alarm; checked 1 layer at step 9.")
        expect(page.locator(f"{HEAT} .xtick")).to_contain_text(list("0123456789"))
        page.close()


def test_tensorboard_activates_the_tab_and_fills_its_own(url):
    def active():
        return {name for name, plugin in serving.get_json(f"{url}data/plugins_listing").items() if plugin["enabled"]}

    serving.wait_for(lambda: {"initwatch", "scalars", "custom_scalars", "text"} <= active())
    serving.wait_for(lambda: "faulty" in serving.get_json(f"{url}data/plugin/text/tags"))
    [entry] = serving.get_json(f"{url}data/plugin/text/text?run=faulty&tag=initwatch/findings")
    assert "Vanishing gradients" in entry["text"]
    assert serving.get_json(f"{url}data/plugin/custom_scalars/layout")["category"][0]["title"] == "initwatch"
    assert serving.get_json(f"{url}data/plugin/initwatch/overview?run=faulty")["steps"] == list(range(300))


@pytest.mark.parametrize(
    ("query", "status"),
    [("overview?run=gone", 404), ("overview", 400), ("step?run=faulty&step=x", 400), ("heat?run=faulty", 400)],
)
def test_a_wrong_request_is_refused(url, query, status):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        serving.get_json(f"{url}data/plugin/initwatch/{query}")
    assert refusal.value.code == status
