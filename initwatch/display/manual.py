"""The rules' pages, which ship with the package, for `initwatch explain` and for the cards of findings."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files

_LINK = re.compile(r"\[([^\]]+)\]\((?!\w+:)([^)#]*\.md)(?:#[^)]*)?\)")
_LINKED_HEADING = re.compile(r"^(#+ )\[([^\]]+)\]\([^)]*\)", re.MULTILINE)


@cache
def pages() -> dict[str, str]:
    """Each rule's page as Markdown, by the rule's name. Links to other files are spelt out in words."""
    paths = sorted((files("initwatch") / "pages").iterdir(), key=lambda path: path.name)
    return {
        path.name[:-3]: _LINK.sub(_spelt_out, _LINKED_HEADING.sub(r"\1\2", path.read_text(encoding="utf-8")))
        for path in paths
        if path.name.endswith(".md")
    }


def summary(rule: str) -> str:
    """The paragraph under the page's title."""
    return " ".join(pages()[rule].split("\n\n")[1].split())


@cache
def page_html(rule: str) -> str:
    """The page less its title."""
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable("table").render(pages()[rule].partition("\n")[2])


def _spelt_out(link: re.Match[str]) -> str:
    text, target = link.groups()
    if "/" in target:
        return f"{text} ({target.lstrip('./')} in initwatch's repository)"
    return f"{text} (`initwatch explain {target[:-3]}`)"
