"""Finding a model's language model, and its layers with a row for each token: the embeddings and the head."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.modeling.blocks import ancestors, find_towers
from hf_quant_plugin.nn.embedding import is_table
from hf_quant_plugin.nn.linear import is_packable


def language_model(model: nn.Module) -> PreTrainedModel:
    """The part of a model that is called on text, which is usually the model itself.

    For a model without a `forward`, such as Qwen3-Omni, it is the first part that can generate: the thinker.
    """
    if type(model).forward is not nn.Module.forward:
        return model
    for part in model.modules():
        has_forward = type(part).forward is not nn.Module.forward
        can_generate = getattr(part, "can_generate", None)
        if has_forward and can_generate is not None and can_generate():
            return part
    return model


def text_config(model: nn.Module) -> PreTrainedConfig | None:
    """The config of a model's language model, or None for a module that is not from transformers."""
    config: PreTrainedConfig = getattr(language_model(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def head_of(model: nn.Module) -> nn.Module | None:
    """The module that computes a model's logits, or None if it has none."""
    language = language_model(model)
    return language.get_output_embeddings() if hasattr(language, "get_output_embeddings") else None


def find_head(model: nn.Module) -> str | None:
    """The name of the module that computes a model's logits, or None if there is none that can be packed."""
    head = head_of(model)
    return next((name for name, module in model.named_modules() if module is head and is_packable(head)), None)


def token_tables(model: nn.Module) -> list[str]:
    """The names of the language model's embeddings of tokens, Gemma's per-layer one among them.

    Embeddings of positions, and those in image and audio towers, are left out.
    """
    config = text_config(model)
    towers = find_towers(model)
    sizes = [getattr(config, key, None) for key in ("vocab_size", "vocab_size_per_layer_input")]
    least = min(filter(None, sizes), default=None)
    if least is None:
        return []
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if is_table(module) and module.num_embeddings >= least and towers.isdisjoint(ancestors(name))
        if not any(word in name.rpartition(".")[2] for word in ("pos", "wpe"))
    ]
