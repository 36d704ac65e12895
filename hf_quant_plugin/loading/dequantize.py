"""Turning a packed model back into a dense one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.loading.history import provenance_of, remember
from hf_quant_plugin.loading.packed_adapters import orient_adapters, weight_identity, without_wrappers
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.experts import fuse_experts, linear_from
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import remove_kv_quantization


def _expand(layer: Any, shared: dict[Any, nn.Parameter]) -> nn.Module:
    key = weight_identity(layer)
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


def expand_layers(root: nn.Module, only: Collection[PackedModule] | None = None) -> None:
    """Replace the packed layers under `root` by dense ones: all, or those in `only` and those that are tied to them."""
    wanted = None if only is None else set(map(weight_identity, only))
    shared: dict[Any, nn.Parameter] = {}
    # Holding the layers keeps the ids of their tensors from being reused.
    for name, module in list(root.named_modules(remove_duplicate=False)):
        if isinstance(module, PackedModule) and (wanted is None or weight_identity(module) in wanted):
            root.set_submodule(name, _expand(module, shared))


def expand_for_adapter(model: PreTrainedModel, layers: Collection[PackedModule]) -> None:
    """Make these layers of a packed model dense, so that an adapter can replace their weights."""
    expand_layers(model, layers)
    _settle(model)


def _settle(model: PreTrainedModel) -> None:
    """Bring the model's ties and its adapters in line with the layers that are dense now."""
    orient_adapters(model)
    with without_wrappers(model):
        settle_ties(model)


def _follow_parameters(model: Any) -> None:
    """PEFT and trainers widen a model Parameter by Parameter, which packed layers do not notice."""
    dtypes = {p.dtype for name, p in model.named_parameters() if p.is_floating_point() and "lora_" not in name}
    for module in model.modules() if len(dtypes) == 1 else ():
        if isinstance(module, PackedModule):
            (module.dense_dtype,) = dtypes


def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Expand every packed layer in place. Activations are no longer quantized."""
    before = provenance_of(LazyState.of(model))
    detach_configs(model)
    accelerate_dense(model, "reference")
    if dtype is not None:
        model.to(dtype)
    _follow_parameters(model)
    expand_layers(model)
    for module in model.modules():
        remove_kv_quantization(module)
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
    fuse_experts(model)
    _settle(model)
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    model.is_quantized = False
    # It can still be measured against its base, but the recipe and the report are no longer of this model.
    remember(model, Provenance(base=before.base, folds=before.folds))
    return model
