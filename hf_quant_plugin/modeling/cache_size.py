"""The size of a model's key-value cache, from its config."""

from transformers import PreTrainedConfig

#: These words in a block's entry of `layer_types` say that it keeps a state of fixed size, or none, and no keys.
_WITHOUT_KEYS = ("linear", "mamba", "conv", "recurrent", "mlp", "moe")


def block_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The config that applies to each block of a language model. In most models all blocks share one."""
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * (_count(text, "num_hidden_layers") or 1)


def cache_values_per_token(config: PreTrainedConfig | None) -> int:
    """About how many values the key-value cache holds for one token, or 0 for a module without a config.

    The count is too high for a model with a sliding window, with shared keys or with compressed ones.
    """
    if config is None:
        return 0
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    total = 0
    for index, block in enumerate(block_configs(config)):
        heads = _count(block, "num_attention_heads")
        if heads and not (index < len(kinds) and any(word in str(kinds[index]) for word in _WITHOUT_KEYS)):
            width = _count(block, "head_dim") or _count(block, "hidden_size") // heads
            total += 2 * (_count(block, "num_key_value_heads") or heads) * width
    return total


def _count(config: PreTrainedConfig, name: str) -> int:
    """The value of a config's field, or 0 if the field is missing or is not one whole number."""
    value = getattr(config, name, None)
    return value if isinstance(value, int) else 0
