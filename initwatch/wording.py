"""Names, numbers and paragraphs as plain text. Whatever the user wrote stays text, and never drives a terminal."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Collection, Sequence

NAMED_LAYERS = 6
SHORT_PREFIX = 12
WIDTH = 80


def printable(text: str) -> str:
    """`text` on one line, with control and other invisible characters escaped as Python would."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.rstrip("\n").split("\n")]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_sentence(message: str) -> str:
    return printable(message.split("\n")[0].split(". ")[0].removesuffix(".")) + "."


def layer_label(name: str) -> str:
    """The name to show. The root module's is empty, which would read as a gap."""
    return printable(name) or "(model)"


def shared_prefix(names: Collection[str]) -> str:
    """The start that all `names` share, up to a dot. It leaves a word before each index: `layers.0`, not `0`."""
    names = [name for name in names if name]
    if len(names) < 2:
        return ""
    parts = os.path.commonprefix(names).split(".")[:-1]  # noqa: RUF071
    while parts and any(name.split(".")[len(parts)].isdecimal() for name in names):
        parts.pop()
    return "".join(f"{part}." for part in parts)


def layer_list(names: Sequence[str]) -> str:
    """A few of `names`, with a long prefix that they share said once."""
    prefix = shared_prefix(names)
    prefix = prefix if len(prefix) > SHORT_PREFIX else ""
    labels = [layer_label(name.removeprefix(prefix)) for name in (*names[:NAMED_LAYERS], *names[NAMED_LAYERS:][-1:])]
    remarks = [f"under {printable(prefix[:-1])}"] if prefix else []
    text = ", ".join(labels)
    if len(names) > NAMED_LAYERS:
        text, remarks = f"{', '.join(labels[:3])} ... {labels[-1]}", [f"{len(names):,} in all", *remarks]
    return f"{text} ({', '.join(remarks)})" if remarks else text


def wrapped(text: str, indent: str = "") -> list[str]:
    """Lines for a terminal, with a hanging indent. A long name or path runs over the width, and is never broken."""
    wrapper = textwrap.TextWrapper(WIDTH, indent, indent + "  ", break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in printable_lines(text) for line in wrapper.wrap(paragraph)]


def code_lines(code: str) -> list[str]:
    """Code at the margin and unwrapped, between empty lines, so that it can be pasted as it is."""
    return ["", *printable_lines(code.expandtabs(4)), ""]


def joined(paragraphs: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
