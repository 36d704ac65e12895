"""What a model's config says of its cache, and giving a model configs that no other model holds."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def cache_width(config: PreTrainedConfig | None) -> int:
    """Roughly how many values a block's key-value cache holds for one token, keys and values together."""
    width, heads = (getattr(config, key, None) or 1 for key in ("hidden_size", "num_attention_heads"))
    return 2 * width * (getattr(config, "num_key_value_heads", None) or heads) // heads


def detach_configs(model: nn.Module) -> None:
    """Give the model copies of its configs, so that writing to them changes no other model."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        held = {key: value for key, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({key: copy.deepcopy(config, copies) for key, config in held.items()})
