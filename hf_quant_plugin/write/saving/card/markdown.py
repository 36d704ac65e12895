"""Rendering a Markdown template so that no value can turn into markup."""

from functools import cache
from importlib.resources import files
from typing import Any

import regex
from jinja2 import Environment, FunctionLoader, StrictUndefined

#: The characters to escape. An underscore inside a word means nothing, and a list or a rule can only begin a value.
_SPECIAL = regex.compile(r"[\\`*\[\]<>|#~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d+)[.)](?= |$)")


class Verbatim(str):
    """A string of Markdown that is safe as it is, and so is not escaped."""


def one_line(value: object) -> str:
    """A value as one line of printable text, with single spaces."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())


def escape(value: object) -> str:
    """A value as one line of Markdown that shows as plain text."""
    return value if isinstance(value, Verbatim) else _SPECIAL.sub(r"\\\g<0>", one_line(value))


def fenced(code: str, language: str) -> Verbatim:
    """A Markdown code block, with a fence longer than any run of backticks in the code."""
    fence = "`" * max([3, *(len(run) + 1 for run in regex.findall("`+", code))])
    return Verbatim(f"{fence}{language}\n{code}\n{fence}")


def render(template: str, **values: Any) -> str:
    """Render one of this package's Jinja templates, escaping every value that it prints."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    loader = FunctionLoader(lambda name: files(__package__).joinpath(name).read_text("utf-8"))
    environment = Environment(
        loader=loader, finalize=escape, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(verbatim=Verbatim, fenced=fenced, number=_number)
    return environment


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
