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
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.linear import PackedLinear

#: One projection of all experts. It takes `x` and `chosen`, as an `ExpertsKernel` does.
Projection = Callable[..., Tensor]


def has_kernels(x: Tensor) -> bool:
    """Whether there are grouped kernels for the device and dtype of `x`."""
    return device_for(x.device).joins_experts and x.dtype != torch.float64


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` runs the `forward` of `kind` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return type(module) is kind and not hooked


def has_global_hooks() -> bool:
    """Whether torch has a forward hook or pre-hook that is registered for all modules."""
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def _are_alike(layers: Sequence[Any]) -> bool:
    """Whether these are all plain PackedLinears of one scheme, shape and backend, as a grouped kernel needs."""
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
    """The biases and the stored tensors of these layers, as the operator `hf_quant::experts` takes them."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return biases, [tensor for layer in layers for tensor in layer._buffers.values()]


def _operator(layers: Sequence[Any], x: Tensor, chosen: Tensor) -> Tensor:
    """Run one projection of all experts through the operator `hf_quant::experts`."""
    return torch.ops.hf_quant.experts(x, chosen, *_operands(layers), layers[0]._description, layers[0].out_features)


def packed_layers(experts: Sequence[Any], kind: type) -> dict[str, list[Any]]:
    """The experts' layers, by the name of their projection, if they can run together. Otherwise the result is empty.

    They can if every expert has the class `kind`, all are packed alike, and none has a hook or an adapter.
    """
    for expert in experts:
        if not _is_plain(expert, kind):
            return {}
    layers = {name: [expert._modules[name] for expert in experts] for name in experts[0]._modules}
    return layers if all(_are_alike(alike) for alike in layers.values()) else {}


def projections(experts: Sequence[Any], kind: type) -> dict[str, Projection]:
    """A function for each projection that runs all experts as one operator of a compiled graph.

    The result is empty if the experts cannot run together; see `packed_layers`.
    """
    if has_global_hooks():
        return {}
    return {name: partial(_operator, layers) for name, layers in packed_layers(experts, kind).items()}


def _call(kernel: ExpertsKernel, layers: Sequence[Any], x: Tensor, chosen: Tensor) -> Tensor:
    """Run one projection of all experts on its grouped kernel, or through the operator if the kernel declines."""
    output = kernel(x, chosen)
    return _operator(layers, x, chosen) if output is None else output


class ExpertKernels:
    """One kernel for each projection of a mixture's experts, valid until an expert changes.

    `found` is the result of `packed_layers`, and `children` is the mixture's table of child modules. If any projection
    has no grouped kernel, `kernels` is empty.
    """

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
        # `is_current` runs for every token, so what it reads is gathered here, in lists that need no loop in Python.
        packed = [*chain.from_iterable(found.values())]
        modules = [*experts, *packed]
        self._attributes = [vars(module) for module in modules]
        self._packed = [vars(layer) for layer in packed]
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._members = [children, *(expert._modules for expert in experts), *(layer._parameters for layer in packed)]
        self._biases = [layer.bias for layer in packed if layer.bias is not None]
        self._objects, self._facts = self._observe()

    def _observe(self) -> tuple[list[Any], tuple[Any, ...]]:
        """The experts' present state: the objects to compare by identity, and the values to compare by equality."""
        members = chain.from_iterable(map(dict.values, self._members))  # type: ignore[arg-type]
        objects = [*members, *map(itemgetter("_kernel"), self._packed)]
        hooked = any(self._hooks) or any(map(contains, self._attributes, repeat("forward")))
        return objects, (len(objects), hooked, *map(Tensor.data_ptr, self._biases))

    def is_current(self) -> bool:
        """Whether every expert still has the layers and biases that these kernels were made for, and has no hook."""
        objects, facts = self._observe()
        return facts == self._facts and all(map(is_, objects, self._objects))

    def projections(self) -> Mapping[str, Projection] | None:
        """A function for each projection that runs all experts, or None if the experts have to be called one by one."""
        return self._projections if self._projections and not has_global_hooks() else None
