"""Making a model with packed layers a quantized model in the eyes of transformers, and a dense one again."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.experts import fuse_experts, linear_from, split_experts
from hf_quant_plugin.nn.kv_cache import remove_kv_quantization
from hf_quant_plugin.nn.linear import PackedLinear

__all__ = ["adopt", "build_config", "label", "release", "round_activations"]


def adopt(
    model: Any,
    groups: Sequence[tuple[Sequence[str], Scheme]],
    kv_cache_scheme: QuantArgs | None = None,
    extras: Callable[[Path], None] | None = None,
    backend: str = "auto",
    ignore: Sequence[str] = (),
) -> None:
    """Take in a dense model whose layers have just been packed. `build_config` explains `groups` and `ignore`.

    `save_pretrained` then writes compressed-tensors, and calls `extras` with the folder.
    """
    fuse_experts(model)
    # The stock loader expects these one by one in any compressed-tensors checkpoint, packed or not.
    split_experts(model, {name for name, m in model.named_modules() if type(m).__name__ == "Llama4TextExperts"})
    options = HfQuantConfig(backend)
    options.checkpoint = build_config(model, groups, kv_cache_scheme, ignore)
    label(model, options)
    model.hf_quantizer.extras = extras


def label(model: Any, options: HfQuantConfig) -> None:
    """Give a model with packed layers its config, its quantizer and its kernels."""
    settle_ties(model)
    model.config.quantization_config = options
    model.hf_quantizer = PackedQuantizer(options)
    model.is_quantized, model.quantization_method = True, METHOD
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True
        elif isinstance(module, PackedLinear):
            module.backend = options.backend
            module.warm_up()
    accelerate_dense(model, options.backend)


def round_activations(model: Any, enabled: bool) -> None:
    """Turn the rounding of inputs, keys and values on or off."""
    for module in model.modules():
        if isinstance(module, PackedLinear):
            module.quantize_activations = enabled
            module.warm_up()
        elif "round_kv_cache" in module.__dict__:
            module.round_kv_cache = enabled
    if isinstance(options := getattr(model.config, "quantization_config", None), HfQuantConfig):
        options.quantize_activations = enabled


def _expand(layer: PackedLinear, shared: dict[Any, nn.Parameter]) -> nn.Module:
    key = tuple(id(tensor) for name, tensor in layer.stored_tensors().items() if name.startswith("weight"))
    if key not in shared or layer.scheme.has_channel_scale:
        shared[key] = nn.Parameter(layer.dense_weight().contiguous())
    if not layer.transposed:
        return linear_from(shared[key], layer.bias).train(layer.training)
    with torch.device("meta"):
        dense = Conv1D(layer.out_features, layer.in_features)
    dense.weight, dense.bias = shared[key], layer.bias
    return dense.train(layer.training)


def release(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Expand every packed layer in place. Activations are no longer rounded."""
    accelerate_dense(model, "reference")
    if dtype is not None:
        model.to(dtype)
    shared: dict[Any, nn.Parameter] = {}
    # Holding the layers keeps the ids of their tensors from being reused.
    modules = list(model.named_modules(remove_duplicate=False))
    for name, module in modules:
        remove_kv_quantization(module)
        if isinstance(module, PackedLinear):
            model.set_submodule(name, _expand(module, shared))
        elif isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
    del modules, shared
    fuse_experts(model)
    settle_ties(model)
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    model.is_quantized = False
    return model
