"""The pages on rules and repair are true: their examples run, and report what the text says."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from initwatch.rules.catalogue import NAMES
from initwatch.rules.thresholds import Thresholds

ROOT = Path(__file__).parents[2]
RULE_PAGES = ROOT / "initwatch" / "pages"
GUIDES = [ROOT / "docs" / "rules.md", ROOT / "docs" / "repair.md", ROOT / "docs" / "scaling.md"]

each_rule = pytest.mark.parametrize("name", NAMES)


def page_of(name):
    return (RULE_PAGES / f"{name}.md").read_text(encoding="utf-8")


def examples_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def example_of(name):
    [source] = examples_in(page_of(name))
    return source


def stated(name, pattern):
    """The groups of the sentence on the rule's page that matches `pattern`."""
    sentence = re.search(pattern, " ".join(page_of(name).split()))
    assert sentence, f"{name}.md has no sentence like {pattern!r}"
    return sentence.groups()


def report_from(source):
    namespace = {}
    exec(source, namespace)
    return namespace["report"]


def leaders_and_findings(report):
    """Each rule that fired, with the finding that leads it and its own."""
    return {own.rule: (leader, own) for leader in report.findings for own in (leader, *leader.consequences)}


def test_every_rule_has_a_page():
    assert {path.stem for path in RULE_PAGES.glob("*.md")} == set(NAMES)


def test_the_pages_list_every_threshold_and_no_other():
    tables = "".join(page_of(name).partition("## [Thresholds]")[2] for name in NAMES)
    assert set(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE)) == {field.name for field in fields(Thresholds)}


@each_rule
def test_the_example_reports_what_the_page_says(name):
    cause, led_by = stated(name, rf"This reports `{name}` with cause `(\S+)`(?:, as a consequence of `(\S+)`)?\.")
    leader, finding = leaders_and_findings(report_from(example_of(name)))[name]
    assert (finding.cause, leader.rule) == (cause, led_by or name)
    assert ROOT / finding.page == RULE_PAGES / f"{name}.md"


@each_rule
def test_the_healthy_twin_reports_nothing(name):
    remedy, fault = stated(name, r"With `([^`]+)` in place of `([^`]+)`, it reports nothing\.")
    report = report_from(example_of(name).replace(fault, remedy))
    assert report.ok
    assert report.findings == []


@each_rule
def test_switching_the_rule_off_silences_it(name):
    with_rules = rf"functools.partial(\g<0>, rules=initwatch.Rules(off=[{name!r}]))"
    source = "import functools\n" + re.sub(r"initwatch\.(check|watch)", with_rules, example_of(name))
    report = report_from(source)
    assert report.layers
    assert name not in leaders_and_findings(report)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=f"{guide.stem}-{number}")
        for guide in GUIDES
        for number, source in enumerate(examples_in(guide.read_text(encoding="utf-8")), 1)
    ],
)
def test_a_guides_example_passes_its_own_assertions(source):
    assert "\nassert " in source
    exec(source, {})


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *RULE_PAGES.glob("*.md")]
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
