"""The layers with a row for each token: embedding tables and the head."""

from typing import Any

from torch import nn

from hf_quant_plugin.modeling.blocks import ancestors, find_towers
from hf_quant_plugin.nn.embedding import is_table
from hf_quant_plugin.nn.linear import is_packable


def language_model(model: nn.Module) -> Any:
    """The model itself, or if it has no `forward`, its first part that generates text, such as Qwen3-Omni's thinker."""
    if type(model).forward is not nn.Module.forward:
        return model
    callable_parts = (part for part in model.modules() if type(part).forward is not nn.Module.forward)
    return next((part for part in callable_parts if getattr(part, "can_generate", bool)()), model)


def text_config(model: nn.Module) -> Any:
    config: Any = getattr(language_model(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def head_of(model: nn.Module) -> Any:
    """The module that gives the logits, or None."""
    return getattr(language_model(model), "get_output_embeddings", lambda: None)()


def find_head(model: nn.Module) -> str | None:
    """The head's name, if it can be packed."""
    head = head_of(model)
    return next((name for name, module in model.named_modules() if module is head and is_packable(head)), None)


def token_tables(model: nn.Module) -> list[str]:
    """The names of the language model's tables of tokens, such as Gemma's per-layer one, but not of positions."""
    config, towers = text_config(model), find_towers(model)
    sizes = [getattr(config, key, None) for key in ("vocab_size", "vocab_size_per_layer_input")]
    least = min(filter(None, sizes), default=None)
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if is_table(module) and least and module.num_embeddings >= least and towers.isdisjoint(ancestors(name))
        if not any(word in name.rpartition(".")[2] for word in ("pos", "wpe"))
    ]
