"""Turning a packed model back into a dense one."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.loading.history import provenance_of, remember
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.experts import fuse_experts, linear_from
from hf_quant_plugin.nn.kv_cache import remove_kv_quantization
from hf_quant_plugin.nn.packed import PackedModule


def _expand(layer: Any, shared: dict[Any, nn.Parameter]) -> nn.Module:
    key = tuple(id(tensor) for name, tensor in layer.stored_tensors().items() if name.startswith("weight"))
    if key not in shared or layer.scheme.has_channel_scale:
        shared[key] = nn.Parameter(layer.dense_weight().contiguous())
    if isinstance(layer, PackedEmbedding):
        return layer.with_dense_weight(shared[key])
    if not layer.transposed:
        return linear_from(shared[key], layer.bias).train(layer.training)
    with torch.device("meta"):
        dense = Conv1D(layer.out_features, layer.in_features)
    dense.weight, dense.bias = shared[key], layer.bias
    return dense.train(layer.training)


def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Expand every packed layer in place. Activations are no longer quantized."""
    base = provenance_of(LazyState.of(model)).base
    detach_configs(model)
    accelerate_dense(model, "reference")
    if dtype is not None:
        model.to(dtype)
    shared: dict[Any, nn.Parameter] = {}
    # Holding the layers keeps the ids of their tensors from being reused.
    modules = list(model.named_modules(remove_duplicate=False))
    for name, module in modules:
        remove_kv_quantization(module)
        if isinstance(module, PackedModule):
            model.set_submodule(name, _expand(module, shared))
        elif isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
    del modules, shared
    fuse_experts(model)
    settle_ties(model)
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    model.is_quantized = False
    # It can still be measured against its base, but the recipe and the report are no longer of this model.
    remember(model, Provenance(base=base))
    return model
