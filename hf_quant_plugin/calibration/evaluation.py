"""KL divergence, perplexity and top-1 agreement of a model against its base, block by block."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Streamed:
    """A skeleton and the source of its Parameters, or a whole model and None."""

    model: Any
    source: Any
