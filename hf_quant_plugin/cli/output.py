"""Printing for the commands. Results go to standard output, and everything else goes to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

#: The control characters. Names come from other people's files, and a terminal would obey these characters in them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """The text without the control characters that a terminal would obey."""
    return _CONTROL.sub("", str(text))


def one_line(text: object) -> str:
    """The text on a single line, with each run of white space turned into one space."""
    return " ".join(str(text).split())


def say(text: object) -> None:
    """Print a message for the user on standard error."""
    print(printable(text), file=sys.stderr)


def show(text: object) -> None:
    """Print a result on standard output."""
    print(printable(text))


def show_json(data: Any) -> None:
    """Print a result as JSON on standard output."""
    print(json.dumps(data, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers_from: int) -> None:
    """Print a table on standard output. The columns from the index `numbers_from` on are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index >= numbers_from else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Only a terminal has a width to keep to.
    Console(highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


def hide_progress_bars() -> None:
    """Turn off the progress bars of transformers and of the Hub client."""
    from transformers.utils import logging

    logging.disable_progress_bar()
