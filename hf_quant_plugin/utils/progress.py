"""Progress with the time left, on standard error: a bar in a terminal, and occasional lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

Advance = Callable[[float], None]
_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, shown: bool) -> None:
        self.shown = shown

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        """Gives a function to call with each amount of work done."""
        console = Console(stderr=True)
        if not self.shown or total <= 0:
            yield lambda _: None
        elif console.is_terminal or console.is_jupyter:
            columns = (bars.TextColumn(title), bars.BarColumn(), bars.TaskProgressColumn())
            clock = bars.TimeRemainingColumn(elapsed_when_finished=True)
            with bars.Progress(
                *columns, clock, console=console, speed_estimate_period=3600, refresh_per_second=2
            ) as bar:
                task = bar.add_task(title, total=total)
                yield lambda amount: bar.advance(task, amount)
                bar.update(task, completed=total)
        else:
            yield _Lines(title, total)


class _Lines:
    def __init__(self, title: str, total: float) -> None:
        self.title, self.total, self.done = title, total, 0.0
        self.started = time.monotonic()
        self.due = self.started

    def __call__(self, amount: float) -> None:
        self.done += amount
        now = time.monotonic()
        if now >= self.due and 0.02 * self.total <= self.done < self.total:
            left = timedelta(seconds=round((now - self.started) * (self.total / self.done - 1)))
            print(f"{self.title}: {self.done / self.total:.0%}, {left} left", file=sys.stderr, flush=True)
            self.due = now + _SECONDS_BETWEEN_LINES
