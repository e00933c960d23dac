"""A real TensorBoard in a real browser."""

import urllib.error
from pathlib import Path

import pytest
from outputs import digits, serving
from outputs.synthetic import HE, MARKUP, names, record, vanishing, write_run
from playwright.sync_api import expect

from initwatch.tensorboard.writer import EventWriter

LAYERS = names(10)
MARKUP_RUN = "<img src=x onerror=hit=1> é&%#"
RATIO = "[data-profile=grad_norm_ratio]"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs é")
    digits.train(logs / "digits" / "default", he=False, steps=5)
    digits.train(logs / "digits" / "he", he=True, steps=5)
    write_run(logs / MARKUP_RUN, [MARKUP, *LAYERS], range(3), findings=[vanishing([MARKUP], message=MARKUP)])
    write_run(logs / "deep", names(300), range(2))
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


def highlighted(tab):
    return tab.locator(RATIO).evaluate("(plot) => plot.layout.shapes.filter((shape) => shape.name == 'finding')")


def test_a_faulty_run_from_the_keyboard(page, tab):
    expect(tab.locator(".iw-verdict")).to_contain_text("1 alarm (vanishing)")
    expect(tab.locator(".iw-finding")).to_contain_text("cause: init, step 0")
    expect(tab.locator("[data-part=step]")).to_have_text("0")
    expect(tab.locator("tr.iw-selected")).to_have_count(6)
    assert {(shape["x0"], shape["x1"]) for shape in highlighted(tab)} == {(-0.5, 5.5)}

    tab.get_by_role("button", name="Copy").press("Enter")
    page.context.grant_permissions(["clipboard-read"])
    assert page.evaluate("navigator.clipboard.readText()") == HE

    tab.get_by_role("button", name="Highlight").press("Enter")
    expect(tab.locator("tr.iw-selected")).to_have_count(0)
    tab.get_by_role("slider").press("End")
    last = record(299, LAYERS, 1e-8).layers[LAYERS[0]].grad_norm_ratio
    expect(tab.locator("tbody tr").first).to_contain_text(f"{last:.2g}")
    tab.get_by_role("button", name="Highlight").press("Space")
    expect(tab.locator("[data-part=step]")).to_have_text("0")

    tab.get_by_label("Statistic").select_option("dead_fraction")
    expect(tab.locator("[data-part=heat] .colorbar")).to_contain_text("100%")
    tab.locator("[data-part=heat] .nsewdrag").click()
    expect(tab.locator("[data-part=step]")).not_to_have_text("0")
    tab.get_by_label("Statistic").select_option("saturated_fraction")
    expect(tab.locator("[data-part=heat]")).to_contain_text("No layer has this figure")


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
    expect(bare_tab.locator("tr.iw-selected").first).to_contain_text("fc1")
    expect(bare_tab.locator("#runs li", has_text="digits/he")).to_contain_text("no alarm")


def test_the_table_sorts_filters_and_scrolls_through_all_layers(bare_tab):
    bare_tab.get_by_role("radio", name="deep").check()
    layers, cells = record(1, names(300)).layers, bare_tab.locator("tbody td:nth-child(2)")
    expect(cells).to_have_count(100)
    for shown in (200, 300):
        bare_tab.locator("[data-part=table]").evaluate("(table) => table.scrollTo(0, table.scrollHeight)")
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
    for place in (".iw-finding p", ".iw-finding dd", "tbody tr", "[data-part=heat] .ytick text"):
        expect(bare_tab.locator(place)).to_contain_text([MARKUP])
    bare_tab.locator(RATIO).evaluate("(plot) => Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 0 }])")
    expect(bare_tab.locator(f"{RATIO} .hovertext")).to_contain_text(MARKUP)
    assert bare_tab.locator("img").count() == 0


def test_the_empty_state_gives_way_to_a_live_run(page):
    with serving.tensorboard(f"--logdir_spec=named:{Path('not yet').resolve()}", "--load_fast=false") as url:
        tab = serving.open_tab(page, url)
        expect(tab.get_by_text("No initwatch run here yet")).to_be_visible()

        writer = EventWriter("not yet/live")
        expect(tab.locator(".iw-verdict")).to_contain_text("No data")
        expect(tab.locator("#runs b")).to_have_text("named/live")
        writer.write_step(record(0, LAYERS), {})
        expect(tab.locator(".iw-verdict")).to_contain_text("No alarm")
        writer.write_step(record(1, LAYERS), {})
        expect(tab.locator("[data-part=step]")).to_have_text("1")

        writer.write_step(record(2, LAYERS, 1e-8), {})
        writer.write_findings([vanishing(LAYERS[:3], step=2)], 2)
        writer.write_step(record(3, LAYERS, 1e-8), {})
        writer.close()
        expect(tab.locator(".iw-verdict")).to_contain_text("1 alarm (vanishing); checked 10 layers at step 3.")
        expect(tab.locator("[data-part=step]")).to_have_text("2")
        expect(tab.locator("tr.iw-selected")).to_have_count(3)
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
