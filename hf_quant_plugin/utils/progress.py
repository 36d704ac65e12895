"""Progress bars with the time left, on standard error.

Inside `whole_run`, all stages move one bar, each by the estimated time of its step. Outside it, each has its own bar.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

Advance = Callable[[float], object]
_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left"
#: The length of a run's bar. It moves by whole ticks, since a sum of floats can pass the end.
_TICKS = 10**6


def _new_bar(title: str, total: float, shown: bool = True) -> Any:
    # A log file keeps every update, so it gets few.
    seconds = 0.5 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    hidden = not shown or total <= 0
    return tqdm(desc=title, total=total, disable=hidden, mininterval=seconds, smoothing=0, bar_format=_FORMAT)


class _RunBar:
    """The bar of a whole run. It appears with the first stage, so that the run's announcements come before it."""

    def __init__(self, seconds: Mapping[str, float]) -> None:
        self.seconds = seconds
        self.bar: Any = None
        #: The estimated seconds of the present step that no stage has taken yet.
        self.untaken = 0.0
        self._total = sum(seconds.values())
        self._done = 0.0

    def show(self, title: str) -> None:
        """Put the title of a new stage before the bar."""
        if self.bar is None:
            self.bar = _new_bar(title, _TICKS, shown=self._total > 0)
        self.bar.set_description(title)

    def advance(self, seconds: float) -> None:
        """Move the bar by this many estimated seconds."""
        if self.bar is not None and seconds > 0:
            self._done = min(self._done + seconds, self._total)
            self.bar.update(round(_TICKS * self._done / self._total) - self.bar.n)


_run_bar: ContextVar[_RunBar | None] = ContextVar("run_bar", default=None)


@contextmanager
def whole_run(seconds: Mapping[str, float], shown: bool) -> Iterator[None]:
    """A context with one bar for a run whose steps are estimated to take these `seconds`. An outer one prevails."""
    if not shown or _run_bar.get() is not None:
        yield
        return
    run = _RunBar(seconds)
    token = _run_bar.set(run)
    try:
        yield
        run.advance(sum(seconds.values()))
    finally:
        _run_bar.reset(token)
        if run.bar is not None:
            run.bar.close()


@contextmanager
def step(name: str) -> Iterator[None]:
    """A context for the step of this name in a `whole_run`. The stages inside it share out the step's time."""
    if (run := _run_bar.get()) is None:
        yield
        return
    outer, run.untaken = run.untaken, run.seconds.get(name, 0.0)
    yield
    run.advance(run.untaken)
    run.untaken = outer


@dataclass
class Progress:
    """The means by which long work shows its progress, which is drawn only if `shown` is true."""

    shown: bool

    def say(self, line: str) -> None:
        """Print a line above the bars."""
        if self.shown:
            tqdm.write(line, file=sys.stderr)

    @contextmanager
    def stage(self, title: str, total: float, share: float = 1.0) -> Iterator[Advance]:
        """A context for `total` units of work, which yields the function to call with each amount that is done.

        In a `whole_run`, the stage takes this `share` of what is left of its step.
        """
        if not self.shown or (run := _run_bar.get()) is None:
            with _new_bar(title, total, self.shown) as bar:
                yield bar.update
                bar.update(total - bar.n)
            return
        seconds = share * run.untaken
        run.untaken -= seconds
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done
            amount = min(amount / total if total else 0.0, 1 - done)
            done += amount
            run.advance(amount * seconds)

        run.show(title)
        yield advance
        run.advance((1 - done) * seconds)
