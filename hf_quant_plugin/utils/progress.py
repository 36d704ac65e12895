"""Progress bars with the time left, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm

Advance = Callable[[float], object]
_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left"


@dataclass
class Progress:
    """The progress bars of one run, which are drawn only if `shown` is true."""

    shown: bool

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        """A context that draws one bar, and yields the function to call with each amount of work that is done."""
        # A log file keeps every update, so it gets few.
        seconds = 0.5 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
        hidden = not self.shown or total <= 0
        with tqdm(desc=title, total=total, disable=hidden, mininterval=seconds, smoothing=0, bar_format=_FORMAT) as bar:
            yield bar.update
            bar.update(total - bar.n)
