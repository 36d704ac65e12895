"""Quantizing a model of sentence-transformers, which wraps a transformers model in further modules."""

from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import UnsupportedError


def is_sentence_model(model: object) -> bool:
    """Whether it is a SentenceTransformer, a CrossEncoder, a SparseEncoder or one of their modules."""
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)


def transformer_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model within a model of sentence-transformers.

    Only that part is quantized. sentence-transformers loads its other modules itself, and cannot read them packed.
    """
    found: dict[str, PreTrainedModel] = {}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    if not found:
        raise UnsupportedError(f"This {type(model).__name__} holds no transformers model, so nothing can be quantized.")
    if len(found) > 1:
        raise UnsupportedError(
            f"This {type(model).__name__} holds {len(found)} transformers models. Quantize each on its own data, as in "
            f"quantize(model.get_submodule({next(iter(found))!r}), ...), and then save the whole."
        )
    return next(iter(found.values()))
