"""Matching module names against the `targets` and `ignore` lists of configs and recipes."""

from collections.abc import Iterable, Sequence

import regex

from hf_quant_plugin.errors import HfQuantError

#: Patterns come from untrusted files. One that backtracks for longer than this on a name is refused.
PATTERN_SECONDS = 1.0
MAX_PATTERN_LENGTH = 10_000
#: `regex` unrolls counted repeats while compiling, so nested counts could exhaust memory.
MAX_REPEAT_PRODUCT = 100_000


class Matcher:
    """A list of entries: full module names, `re:` patterns anchored at the start, or class names.

    A module is given by its names (it may go by several: in memory, on disk) and its class names.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(dict.fromkeys(entries))
        self._plain = {entry for entry in self.entries if not entry.startswith("re:")}
        self._patterns = [(entry, _compile(entry)) for entry in sorted(self.entries) if entry.startswith("re:")]

    def best(self, names: Sequence[str], classes: Sequence[str] = ()) -> str | None:
        """The entry that wins: an exact name, else the alphabetically first pattern, else a class name."""
        return next(iter(self.matches(names, classes)), None)

    def matches(self, names: Sequence[str], classes: Sequence[str] = ()) -> Iterable[str]:
        """Every entry that matches, in order of precedence."""
        yield from (name for name in names if name in self._plain)
        for entry, pattern in self._patterns:
            try:
                if any(pattern.match(name, timeout=PATTERN_SECONDS) for name in names):
                    yield entry
            except TimeoutError:
                raise HfQuantError(f"The pattern {entry!r} takes too long on {names[0]!r}; simplify it.") from None
        yield from (name for name in classes if name in self._plain)


def class_names(module: object) -> tuple[str, ...]:
    """The class of a module and its bases, all of which count as matches."""
    return tuple(cls.__name__ for cls in type(module).__mro__[:-1])


def _compile(entry: str) -> regex.Pattern[str]:
    repeats = 1
    for count in regex.findall(r"\{\s*(\d{1,20})", entry[:MAX_PATTERN_LENGTH]):
        repeats *= max(int(count), 1)
    if len(entry) > MAX_PATTERN_LENGTH or repeats > MAX_REPEAT_PRODUCT:
        raise HfQuantError(f"The pattern {entry[:80]!r} is too large; list the names or use a shorter pattern.")
    try:
        return regex.compile(entry.removeprefix("re:"))
    except (regex.error, RecursionError, OverflowError) as error:
        raise HfQuantError(f"{entry!r} is not a valid pattern ({error}); correct it, or drop 're:'.") from None
