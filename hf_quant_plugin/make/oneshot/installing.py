"""Putting the results of a run into a model, or into a meta model from which they are saved."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.loading.adopt import adopt
from hf_quant_plugin.loading.devices import pass_on_hook
from hf_quant_plugin.loading.state import LazyState, state_reader
from hf_quant_plugin.loading.streaming import StreamedModel
from hf_quant_plugin.make.calibration.passes.outcome import Outcome
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.embedding import packed_like
from hf_quant_plugin.nn.experts import fuse_experts
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache, remove_kv_quantization


def install(model: PreTrainedModel, outcome: Outcome, **options: Any) -> None:
    """Put the smoothed and the packed weights of a run into the model. An error leaves the model unchanged.

    `options` are the arguments of HfQuantConfig that choose how the packed model runs.
    """
    plan = outcome.plan
    with ExitStack() as undo, torch.no_grad():
        _untie(model, plan, undo)
        parameters = model.named_parameters(remove_duplicate=False)
        kept = {parameter: name for name, parameter in parameters if name.removesuffix(".weight") not in plan.layers}
        for parameter, name in kept.items():
            if outcome.is_edited(name):
                undo.callback(parameter.data.copy_, parameter.to("cpu", copy=True))
                parameter.copy_(outcome.edited(name, parameter))
        _pack(model, plan, lambda layer: outcome.tensors(layer.name), outcome.cache_tensors(), undo, options)
        undo.pop_all()


def packed_meta_model(
    dense: PreTrainedModel, plan: Plan, cache_tensors: Mapping[str, Mapping[str, Tensor]]
) -> PreTrainedModel:
    """A copy of a dense model on the meta device, with the modules and the config that it will have once quantized."""

    def placeholders(layer: Layer) -> dict[str, Tensor]:
        specs = tensor_specs(layer.scheme, *layer.shape, layer.dtype)
        return {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}

    empty = {id(p): nn.Parameter(p.to("meta"), requires_grad=False) for p in dense.parameters() if not p.is_meta}
    model = copy.deepcopy(dense, empty)
    _untie(model, plan, ExitStack())
    _pack(model, plan, placeholders, cache_tensors, ExitStack(), {})
    fuse_experts(model)
    return model


def quantized_state(opened: StreamedModel, outcome: Outcome) -> LazyState:
    """The state of the model that `install` would make, read on demand from the dense files and the run's results."""
    weights = opened.weights
    model = packed_meta_model(opened.model, outcome.plan, outcome.cache_tensors())
    assert weights is not None
    tensors = model.state_dict()
    read = state_reader(
        opened.model, lambda name: outcome.edited(name, weights.read(name)), outcome.plan.layers, outcome.tensors
    )
    # In the meta model, only the buffers have values.
    return LazyState(model, tensors, lambda key: read(key) if tensors[key].is_meta else tensors[key])


def _untie(model: PreTrainedModel, plan: Plan, undo: ExitStack) -> None:
    """Give a weight of its own to each dense layer whose tie the plan breaks."""
    for layer in map(model.get_submodule, plan.untied - plan.layers.keys()):
        undo.callback(setattr, layer, "weight", layer.weight)
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)


def _pack(
    model: PreTrainedModel,
    plan: Plan,
    tensors_of: Callable[[Layer], Mapping[str, Tensor]],
    cache_tensors: Mapping[str, Mapping[str, Tensor]],
    undo: ExitStack,
    options: dict[str, Any],
) -> None:
    """Replace the plan's layers by packed ones, quantize the key-value cache, and mark the model as quantized.

    `tensors_of` gives a layer's stored tensors. The steps that reverse all this are added to `undo`.
    """
    kernels = {key: value for key, value in options.items() if key != "fuse_blocks"}
    for layer in plan.weights:
        dense_layers = [model.get_submodule(name) for name in layer.names]
        tensors = {leaf: tensor.to(dense_layers[0].weight.device) for leaf, tensor in tensors_of(layer).items()}
        packed = {dense: packed_like(dense, layer.scheme, tensors, **kernels) for dense in dense_layers}
        for dense, replacement in packed.items():
            pass_on_hook(dense, replacement)
        for name, dense in zip(layer.names, dense_layers, strict=True):
            # A backend that cannot run the layer raises here, before the model is marked as quantized.
            packed[dense].warm_up()
            undo.callback(model.set_submodule, name, dense)
            model.set_submodule(name, packed[dense])
    for name, scales in cache_tensors.items():
        attention = model.get_submodule(name)
        devices = (t.device for t in (*attention.buffers(), *attention.parameters()) if not t.is_meta)
        device = next(devices, torch.device("cpu"))
        assert plan.kv_cache_scheme is not None
        undo.callback(remove_kv_quantization, attention)
        quantize_kv_cache(attention, plan.kv_cache_scheme, {key: tensor.to(device) for key, tensor in scales.items()})
    if plan.layers or plan.kv_cache_scheme:
        adopt(model, plan.groups, plan.kv_cache_scheme, plan.ignore, **options)
    elif plan.untied:
        settle_ties(model)
