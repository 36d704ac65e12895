"""Which inputs a model takes."""

import inspect
from functools import cache
from typing import Any

from torch import nn

from hf_quant_plugin.modeling.embeddings import language_model


def accepts(model: nn.Module, argument: str) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    return argument in _parameters(type(language_model(model)).forward)


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def reads_text(model: nn.Module) -> bool:
    """Whether token ids are the model's main input, so that it can run on text alone."""
    return accepts(model, "input_ids") and getattr(language_model(model), "main_input_name", "input_ids") == "input_ids"
