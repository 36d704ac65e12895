"""Short texts for names, sizes and commands in messages, and recognising Hub ids."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

#: The quotes that word processors and chat programs put in place of straight ones.
CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb")


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names joined by commas, followed by the count of the others."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def command_text(arguments: list[str]) -> str:
    """A command as it is typed into this machine's shell. On Windows that is cmd.exe, which keeps single quotes."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)


def hub_id(name: object) -> str | None:
    """`name` if it is the id of a Hub repository, or None if it is a local path or anything else."""
    is_id = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)
    return str(name) if is_id and not Path(str(name)).exists() else None


def size_text(count: float) -> str:
    """A number of bytes as text in decimal units, as the Hub shows it, such as "113MB"."""
    return str(tqdm.format_sizeof(count, "B"))
