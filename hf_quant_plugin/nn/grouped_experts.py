"""Calling the same projection of all packed experts at once, where nothing needs to see their own calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from operator import contains, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from hf_quant_plugin.kernels import ExpertsKernel, select_experts_kernel
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.linear import PackedLinear

#: Takes `x` and `chosen`, as an `ExpertsKernel` does.
Projection = Callable[..., Tensor]


def has_kernels(x: Tensor) -> bool:
    """Whether there are grouped kernels for the device and dtype of `x`."""
    return x.is_cuda and x.dtype != torch.float64


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` runs the `forward` of `kind` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return type(module) is kind and not hooked


def has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def _are_alike(layers: Sequence[Any]) -> bool:
    first = layers[0]
    for layer in layers:
        if not _is_plain(layer, PackedLinear) or layer.offloaded or layer._description != first._description:
            return False
        if (layer.in_features, layer.out_features) != (first.in_features, first.out_features):
            return False
        if (layer.bias is None) != (first.bias is None):
            return False
    return True


def _operands(layers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return biases, [tensor for layer in layers for tensor in layer._buffers.values()]


def _operator(layers: Sequence[Any], x: Tensor, chosen: Tensor) -> Tensor:
    return torch.ops.hf_quant.experts(x, chosen, *_operands(layers), layers[0]._description, layers[0].out_features)


def packed_layers(experts: Sequence[Any], kind: type) -> dict[str, list[Any]]:
    """Each projection's layers, or nothing unless all are packed alike, without hooks or adapters."""
    for expert in experts:
        if not _is_plain(expert, kind):
            return {}
    layers = {name: [expert._modules[name] for expert in experts] for name in experts[0]._modules}
    return layers if all(_are_alike(alike) for alike in layers.values()) else {}


def projections(experts: Sequence[Any], kind: type) -> dict[str, Projection]:
    """Each projection as one operator of a compiled graph, or nothing. The experts must be of the class `kind`."""
    if has_global_hooks():
        return {}
    return {name: partial(_operator, layers) for name, layers in packed_layers(experts, kind).items()}


def _call(kernel: ExpertsKernel, layers: Sequence[Any], x: Tensor, chosen: Tensor) -> Tensor:
    output = kernel(x, chosen)
    return _operator(layers, x, chosen) if output is None else output


class ExpertKernels:
    """The grouped kernels of what `packed_layers` has found, if there are any, for as long as it stays as it is."""

    def __init__(self, children: Mapping[str, Any], experts: Sequence[Any], found: Mapping[str, list[Any]]) -> None:
        self.kernels: dict[str, ExpertsKernel] = {}
        for name, layers in found.items():
            for layer in layers:
                layer.warm_up()
            kernels = [layer._kernel for layer in layers]
            kernel = None if None in kernels else select_experts_kernel(kernels, [layer.bias for layer in layers])
            if kernel is None:
                self.kernels.clear()
                break
            self.kernels[name] = kernel
            ops.remember(kernel, ops.EXPERTS + layers[0]._description, chain(*_operands(layers)))
        self._projections = {name: partial(_call, kernel, found[name]) for name, kernel in self.kernels.items()}
        # What `is_current` looks at. It has no loop in Python, since it runs for every token.
        packed = [*chain.from_iterable(found.values())]
        modules = [*experts, *packed]
        self._attributes, self._packed = [vars(module) for module in modules], [vars(layer) for layer in packed]
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._members = [children, *(expert._modules for expert in experts), *(layer._parameters for layer in packed)]
        self._biases = [layer.bias for layer in packed if layer.bias is not None]
        self._objects, self._facts = self._observe()

    def _observe(self) -> tuple[list[Any], tuple[Any, ...]]:
        members = chain.from_iterable(map(dict.values, self._members))  # type: ignore[arg-type]
        objects = [*members, *map(itemgetter("_kernel"), self._packed)]
        hooked = any(self._hooks) or any(map(contains, self._attributes, repeat("forward")))
        return objects, (len(objects), hooked, *map(Tensor.data_ptr, self._biases))

    def is_current(self) -> bool:
        objects, facts = self._observe()
        return facts == self._facts and all(map(is_, objects, self._objects))

    def projections(self) -> Mapping[str, Projection] | None:
        return self._projections if self._projections and not has_global_hooks() else None
