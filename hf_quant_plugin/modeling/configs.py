"""Giving a model configs that no other model holds."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def detach_configs(model: nn.Module) -> None:
    """Give the model copies of its configs, so that writing to them changes no other model."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        held = {key: value for key, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({key: copy.deepcopy(config, copies) for key, config in held.items()})
