"""Turning a packed model, or some of its layers, back into dense ones."""

from collections.abc import Collection

import torch
from accelerate.utils import align_module_device
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.devices import pass_on_hook
from hf_quant_plugin.loading.history import provenance_of, remember
from hf_quant_plugin.loading.packed_adapters import orient_adapters, weight_identity, without_wrappers
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.experts import fuse_experts, linear_from
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import remove_kv_quantization


def refuse_offloaded(model: nn.Module) -> None:
    """Raise for a model that cannot be expanded because its packed form has already filled its GPUs."""
    if any(isinstance(module, PackedModule) and module.offloaded for module in model.modules()):
        raise UnsupportedError(
            "The model is partly offloaded, so its dense form would not fit where it computes. "
            'Load it with device_map="cpu" to dequantize it or to merge an adapter.'
        )


def expand_model(model: PreTrainedModel, dtype: torch.dtype | None = None) -> None:
    """Replace every packed layer of the model by a dense one, and stop rounding activations, keys and values."""
    refuse_offloaded(model)
    before = provenance_of(LazyState.of(model))
    detach_configs(model)
    accelerate_dense(model, "reference")
    if dtype is not None:
        model.to(dtype)
    _follow_dtype_of_parameters(model)
    expand_layers(model)
    for module in model.modules():
        remove_kv_quantization(module)
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
    fuse_experts(model)
    _update_ties_and_adapters(model)
    # The model can still be measured against its base, but the recipe and the report no longer describe it.
    remember(model, Provenance(base=before.base, folds=before.folds))


def expand_layers(root: nn.Module, only: Collection[PackedModule] | None = None) -> None:
    """Replace the packed layers under `root` by dense ones: all, or those in `only` and those that are tied to them."""
    wanted = None if only is None else set(map(weight_identity, only))
    weights: dict[tuple[int, ...], nn.Parameter] = {}
    # The list holds the replaced layers, which keeps the ids of their tensors from being reused.
    for name, module in list(root.named_modules(remove_duplicate=False)):
        if isinstance(module, PackedModule) and (wanted is None or weight_identity(module) in wanted):
            root.set_submodule(name, dense := _dense_layer(module, weights))
            pass_on_hook(module, dense)


def expand_for_adapter(model: PreTrainedModel, layers: Collection[PackedModule]) -> None:
    """Make these layers of a packed model dense, so that an adapter can replace their weights."""
    expand_layers(model, layers)
    _update_ties_and_adapters(model)


def _dense_layer(layer: PackedModule, weights: dict[tuple[int, ...], nn.Parameter]) -> nn.Module:
    """The dense Embedding, Linear or Conv1D that a packed layer stands for.

    `weights` collects the expanded weights by their `weight_identity`, so that tied layers share one Parameter.
    """
    key = weight_identity(layer)
    if key not in weights or layer.scheme.has_channel_scale:
        weights[key] = nn.Parameter(layer.dense_weight().contiguous())
    if isinstance(layer, PackedEmbedding):
        return layer.with_dense_weight(weights[key])
    assert isinstance(layer, PackedLinear)
    bias: nn.Parameter | None = layer.bias
    if layer.offloaded and bias is not None:
        # The dense layer stays on the device that computes, and lacks the hook that would fetch the bias.
        with align_module_device(layer, layer.visited_device):
            bias = nn.Parameter(layer.bias.detach().clone(), bias.requires_grad)
    if not layer.transposed:
        return linear_from(weights[key], bias).train(layer.training)
    with torch.device("meta"):
        dense = Conv1D(layer.out_features, layer.in_features)
    dense.weight = weights[key]
    dense.bias = bias
    return dense.train(layer.training)


def _update_ties_and_adapters(model: PreTrainedModel) -> None:
    """Bring the model's ties and its adapters in line with the layers that are dense now."""
    orient_adapters(model)
    with without_wrappers(model):
        settle_ties(model)


def _follow_dtype_of_parameters(model: nn.Module) -> None:
    """Have the packed layers expand to the dtype of the model's Parameters, if those all have the same one.

    PEFT and trainers widen a model Parameter by Parameter, which packed layers do not notice.
    """
    dtypes = {p.dtype for name, p in model.named_parameters() if p.is_floating_point() and "lora_" not in name}
    if len(dtypes) != 1:
        return
    dtype = dtypes.pop()
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.dense_dtype = dtype
