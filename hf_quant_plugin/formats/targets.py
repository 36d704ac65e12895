"""Matching module names against the `targets` and `ignore` lists of configs and recipes."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence

import regex

from hf_quant_plugin.errors import HfQuantError

#: Patterns come from untrusted files. One that backtracks for longer than this on a name is refused.
PATTERN_SECONDS = 1.0
MAX_PATTERN_LENGTH = 10_000
MAX_PATTERNS = 100_000
#: The average time that all patterns together may take on a name, beyond a start-up allowance.
_SECONDS_PER_NAME = 0.002
#: The limit on the total length, with repeats written out, of the patterns that are not filed under a number. The cost
#: of compiling grows with that length.
MAX_UNROLLED_LENGTH = 250_000
#: A simple pattern has only words, dots, `\d+` and wildcards, and nothing that could make a part of it optional.
_SIMPLE = regex.compile(r"re:(?:[\w^$]|\\\.|\\d\+|\.\*?)*+")
#: A pattern is filed under at most this many of its numbers, such as those of its block and its expert.
_KEY_SIZE = 2


class Matcher:
    """A matcher of modules against a list of full names, `re:` patterns anchored at the start, and class names.

    A module is given by its names (it may go by several: in memory, on disk) and its class names.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(dict.fromkeys(entries))
        self._plain = {entry for entry in self.entries if not entry.startswith("re:")}
        patterns = sorted(set(self.entries) - self._plain)
        if len(patterns) > MAX_PATTERNS:
            raise HfQuantError(f"There are more than {MAX_PATTERNS:,} patterns; list plain names, or merge patterns.")
        if len(longest := max(patterns, key=len, default="")) > MAX_PATTERN_LENGTH:
            raise HfQuantError(f"The pattern {longest!r:.80} has over {MAX_PATTERN_LENGTH:,} characters; split it.")
        # Recipes hold a pattern for each layer or expert. Each is filed under the numbers that it spells out,
        # so that a name is tried against a few and not against all.
        self._by_numbers: dict[frozenset[str], list[str]] = {}
        for entry in patterns:
            self._by_numbers.setdefault(_spelt_numbers(entry), []).append(entry)
        if max(map(len, self._by_numbers.values()), default=0) > MAX_PATTERNS // 20:
            raise HfQuantError(f"{len(patterns):,} patterns are too many; list plain names, or merge the patterns.")
        # The patterns under a number are simple, and so valid. They are compiled when a name needs them.
        general = self._by_numbers.get(frozenset(), [])
        lengths = itertools.accumulate(map(_unrolled_length, general))
        for entry, length in zip(general, lengths, strict=True):
            if length > MAX_UNROLLED_LENGTH:
                raise HfQuantError(
                    f"Patterns such as {entry!r:.80} are too large: with their repeats written out, they have over "
                    f"{MAX_UNROLLED_LENGTH:,} characters. List the names, or use shorter patterns."
                )
        self._compiled = {entry: _compile(entry) for entry in general}
        self._seconds_left = 2 * PATTERN_SECONDS

    def best(self, names: Sequence[str], classes: Sequence[str] = ()) -> str | None:
        """The entry that wins for a module, or None.

        An exact name wins, then the alphabetically first pattern, and then a class name.
        """
        return next(iter(self.matches(names, classes)), None)

    def matches(self, names: Sequence[str], classes: Sequence[str] = ()) -> Iterable[str]:
        """All entries that match a module with these names and classes, in order of precedence."""
        yield from (name for name in names if name in self._plain)
        if self._by_numbers:
            yield from self._matching_patterns(names)
        yield from (name for name in classes if name in self._plain)

    def _matching_patterns(self, names: Sequence[str]) -> list[str]:
        """The patterns that match any of a module's names, in alphabetical order and within the time limits."""
        numbers = {part for name in names for part in name.split(".") if part.isdecimal()}
        keys = (frozenset(key) for size in range(_KEY_SIZE + 1) for key in itertools.combinations(numbers, size))
        found = []
        deadline = time.thread_time() + self._seconds_left + _SECONDS_PER_NAME
        for entry in sorted(entry for key in keys for entry in self._by_numbers.get(key, ())):
            if entry not in self._compiled:
                self._compiled[entry] = _compile(entry)
            try:
                if any(self._compiled[entry].match(name, timeout=PATTERN_SECONDS) for name in names):
                    found.append(entry)
            except TimeoutError:
                raise HfQuantError(f"The pattern {entry!r} takes too long on {names[0]!r}; simplify it.") from None
            if time.thread_time() > deadline:
                raise HfQuantError(f"Matching patterns such as {entry!r:.80} takes too long; simplify them.")
        self._seconds_left = deadline - time.thread_time()
        return found


def _spelt_numbers(entry: str) -> frozenset[str]:
    """The numbers that a simple pattern demands as whole parts of a name, such as 3 in `layers.3.mlp`."""
    if not _SIMPLE.fullmatch(entry):
        return frozenset()
    return frozenset(regex.findall(r"(?<=\\\.)\d+(?=\\\.)", entry)[:_KEY_SIZE])


def class_names(module: object) -> tuple[str, ...]:
    """The names of a module's class and of its bases, any of which a target may use."""
    return tuple(cls.__name__ for cls in type(module).__mro__[:-1])


def _unrolled_length(entry: str) -> float:
    """A bound on the pattern's length once `regex` has written out its repeats, as it does while compiling."""
    # In verbose mode, spaces and comments may stand inside a count.
    forms = {entry, regex.sub(r"#[^\n]*+|\s", "", entry)}
    lengths = []
    for form in forms:
        counts = (max(float(count), 1) for count in regex.findall(r"\{([0-9]+)", form))
        lengths.append(math.prod([len(entry), *counts, *(2.0 for _ in regex.findall(r"\)[+{]", form))]))
    return max(lengths)


def _compile(entry: str) -> regex.Pattern[str]:
    try:
        return regex.compile(entry.removeprefix("re:"))
    except (regex.error, RecursionError, OverflowError) as error:
        raise HfQuantError(f"{entry!r:.200} is not a valid pattern ({error}); correct it, or drop 're:'.") from None
