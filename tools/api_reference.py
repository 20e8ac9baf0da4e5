"""Writes docs/api.md from the docstrings: `python -m tools.api_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools import public_api

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
HEADER = """# API reference

Generated from the docstrings by `python -m tools.api_reference`. Only these names are public. The
examples run in the tests, with `torch`, `torchops`, `np` and their section's names in scope."""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: {4}.*)?\n)+)", re.M)


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title == "Returns":
        return f"**Returns:** {body}\n\n"
    items = re.sub(r"^(\S[^:\n]*): ", r"- `\1`: ", body, flags=re.M)
    return f"**{title}:**\n\n{items}\n\n"


def markdown(value: Any) -> str:
    text = _SECTION.sub(_section, inspect.cleandoc(value.__doc__ or "") + "\n")
    text = re.sub(r":(?:func|class|meth|attr|mod):`", "`", text)
    return re.sub(r"(?<!`)``(?!`)", "`", text).strip()


def _entry(name: str, value: Any) -> Iterator[str]:
    members = public_api.members(value)
    calls = [public_api.call(name, value)]
    calls += [public_api.call(f"    .{key}", member) for key, member in members.items()]
    wrapped = [textwrap.fill(call, 100, subsequent_indent=" " * 8) for call in calls]
    yield f"### `{name}`"
    yield "\n".join(["```text", *wrapped, "```"])
    yield markdown(value)
    for key, member in members.items():
        if member.__doc__:
            yield f"**`.{key}`**: {markdown(member)}"


def render() -> str:
    blocks = [HEADER]
    for module in public_api.MODULES:
        blocks.append(f"## `{module}`")
        for name, value in public_api.callables(module).items():
            blocks.extend(_entry(name, value))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
