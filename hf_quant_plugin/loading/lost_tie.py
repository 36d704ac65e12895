"""Refusing trainable tokens that would miss an output head which quantization has untied from the input embedding.

PEFT passes the trained rows of an embedding on to a tied head. A recipe that quantizes only one of the two, or each in
its own way, unties them. The head would then keep its old rows, and the model could not predict the trained tokens.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.adapters.trained_on import TrainedOn
from hf_quant_plugin.loading.history import stored_name
from hf_quant_plugin.loading.model_state import ModelState
from hf_quant_plugin.loading.packed_adapters import weight_identity, without_wrappers
from hf_quant_plugin.nn.packed import PackedModule

#: Two roundings of one matrix have a cosine similarity above this even at 2 bits. Unrelated matrices have about 0.
_SAME_MATRIX_SIMILARITY = 0.8
#: About this many rows are compared.
_SAMPLED_ROWS = 1024


def refuse_tokens_that_miss_the_head(model: PreTrainedModel, config: Mapping[str, Any]) -> None:
    """Raise if an adapter trains tokens of the input embedding alone, and the head was tied to that before quantizing.

    `config` is the adapter's, as a dict. A finished adapter that was trained on this very checkpoint is let through,
    because it has never reached the head.
    """
    if config.get("inference_mode"):
        trained_on = TrainedOn(named_base=config.get("base_model_name_or_path"))
        if trained_on.names(stored_name(model)):
            return
    with without_wrappers(model):
        head = model.get_output_embeddings()
        if head is None:
            return
        table = model.get_input_embeddings()
        names = {module: name for name, module in model.named_modules()}
        if table not in names or head not in names:
            return
        targets = _token_targets(config, names[table])
        trains_head = names[head].endswith((*targets, *(config.get("modules_to_save") or ())))
        if names[table].endswith(targets) and not trains_head and _was_tied(model, table, head):
            raise UnsupportedError(
                f"{names[head]} was tied to {names[table]}, but the two were quantized differently, so the adapter's "
                "trained tokens would not reach the head. Quantize both with --embedding-bits (embedding_bits=...), "
                "or neither. Or train the tokens in both layers, by naming both in the adapter's config. A finished "
                "adapter can be merged instead: hf-quant quantize ADAPTER."
            )


def _token_targets(config: Mapping[str, Any], table_name: str) -> tuple[str, ...]:
    """The endings of the names of the layers in which an adapter trains tokens. PEFT's default is the embedding."""
    if config.get("peft_type") == "TRAINABLE_TOKENS":
        targets = config.get("target_modules") or table_name
        return (targets,) if isinstance(targets, str) else tuple(targets)
    indices = config["trainable_token_indices"]
    return tuple(indices) if isinstance(indices, dict) else (table_name,)


def _was_tied(model: PreTrainedModel, table: nn.Module, head: nn.Module) -> bool:
    """Whether an embedding and a head hold the same matrix, apart from rounding, but no longer share it.

    The values have to tell, because a checkpoint whose tie was undone says only `tie_word_embeddings: false`.
    """
    is_quantized = isinstance(table, PackedModule) or isinstance(head, PackedModule)
    if not is_quantized and ModelState(model).history is None:
        return False
    if _share_their_weight(table, head):
        return False
    first, second = _sampled_rows(table), _sampled_rows(head)
    if first is None or second is None or first.shape != second.shape:
        return False
    # The similarity of each column is unchanged by scales that were folded into the head.
    return bool(torch.cosine_similarity(first, second, dim=0).median() > _SAME_MATRIX_SIMILARITY)


def _share_their_weight(table: nn.Module, head: nn.Module) -> bool:
    if isinstance(table, PackedModule) and isinstance(head, PackedModule):
        return weight_identity(table) == weight_identity(head)
    weight = table._parameters.get("weight")
    return weight is not None and weight is head._parameters.get("weight")


@torch.no_grad()
def _sampled_rows(layer: nn.Module) -> torch.Tensor | None:
    """Evenly spaced rows of a layer's weight, as float32 on the CPU, or None if it has no matrix in memory."""
    weight = layer.dense_weight() if isinstance(layer, PackedModule) else getattr(layer, "weight", None)
    if weight is None or weight.is_meta or weight.dim() != 2:
        return None
    return weight[:: max(1, len(weight) // _SAMPLED_ROWS)].to("cpu", torch.float32)
