"""Reading the modules that blocks and decoders are made of: norms, Linears and their adapters."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import dense_layout
from hf_quant_plugin.kernels.c_parts import Adapter, Norm, Projection
from hf_quant_plugin.kernels.c_structs import CONSTANTS
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.norms import epsilon_of, offset_of
from hf_quant_plugin.nn.subclasses import original_class


class NotFusable(ValueError):
    """Raised for a block or a decoder that cannot be fused. The message is the reason that `print(model)` shows."""


def setting(module: nn.Module, name: str) -> Any:
    """Return an attribute that the C code needs, or raise NotFusable."""
    if (value := getattr(module, name, None)) is None:
        raise NotFusable(f"its {type(module).__name__} has no {name}")
    return value


def refuse_foreign_forward(module: nn.Module) -> None:
    """Raise NotFusable if a module runs unknown code."""
    if "forward" in vars(module) or not is_known_code(original_class(module).forward):
        raise NotFusable(f"its {type(module).__name__} has a forward of its own")


class Parts:
    """A context that hands out a module's children and tensors, and makes sure that the caller uses all of them.

    It raises NotFusable on exit if any is left, since the module then does more than the C code would. It also refuses
    a module that is in training mode or runs unknown code.
    """

    def __init__(self, module: nn.Module) -> None:
        self._name = type(module).__name__
        refuse_foreign_forward(module)
        if module.training:
            raise NotFusable("it is in training mode")
        members = {**module._modules, **module._parameters, **module._buffers}
        self._left = {name: member for name, member in members.items() if member is not None}

    def optional(self, *names: str) -> Any:
        """Take the child or tensor that has the first of these names, or return None if the module has none of them."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        """Take the child or tensor that has the first of these names, or raise NotFusable."""
        if (member := self.optional(*names)) is None:
            raise NotFusable(f"its {self._name} has no {names[0]}")
        return member

    def __enter__(self) -> "Parts":
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None and self._left:
            raise NotFusable(f"its {self._name} also has {', '.join(self._left)}")


def shallow_copy(module: nn.Module, children: dict[str, nn.Module]) -> Any:
    """A copy of a module for a check, which shares its attributes and tensors, has these children, and has no hooks."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(twin).pop("_compiled_call_impl", None)
    return twin


def read_norm(module: nn.Module, width: int | None = None) -> Norm:
    """Read a LayerNorm, or an RMSNorm that runs on the C kernel. Given its `width`, an RMSNorm may lack a weight."""
    with Parts(module) as parts:
        if type(module) is nn.LayerNorm:
            return Norm(parts.take("weight"), module.eps, bias=parts.optional("bias"), centers=True)
        if width and type(module).__name__.endswith("RMSNorm") and not module._parameters and epsilon_of(module):
            return Norm(torch.ones(width, dtype=torch.float32, device="cpu"), epsilon_of(module), is_learned=False)
        if (offset := offset_of(module)) is None:
            raise NotFusable(f"its {type(module).__name__} is an unknown norm")
        return Norm(parts.take("weight"), epsilon_of(module), offset)


def read_dense(parts: Parts) -> Projection:
    """Read the weight and bias of a dense Linear or of a router."""
    weight = parts.take("weight")
    if type(weight) not in native.PLAIN_TYPES or weight.dim() != 2:
        raise NotFusable("a weight is not a plain matrix")
    return Projection(dense_layout(weight), parts.optional("bias"))


def is_lora(module: nn.Module) -> bool:
    """Whether a module is the wrapper in which PEFT keeps a Linear and its LoRA adapters."""
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def adapter_modules(wrapper: nn.Module) -> list[nn.Module]:
    """A LoRA wrapper and all modules inside it, except for the Linear that it adapts."""
    return [wrapper, *(m for name, child in wrapper.named_children() if name != "base_layer" for m in child.modules())]


def _read_adapter(wrapper: Any, name: str) -> Adapter:
    """Read the adapter of this name from a LoRA wrapper."""
    down, up, dropout = wrapper.lora_A[name], wrapper.lora_B[name], wrapper.lora_dropout[name]
    for module in (down, up, dropout):
        refuse_foreign_forward(module)
    is_plain = all(original_class(half) is nn.Linear and half.bias is None for half in (down, up))
    if name in wrapper.lora_variant or not is_plain or not isinstance(dropout, nn.Identity | nn.Dropout):
        raise NotFusable("its adapter is not a plain LoRA")
    if isinstance(dropout, nn.Dropout) and dropout.training and dropout.p:
        raise NotFusable("its adapter is in training mode")
    if down.weight.dim() != 2 or up.weight.shape[1:] != down.weight.shape[:1]:
        raise NotFusable("the halves of its adapter do not fit together")
    return Adapter(len(down.weight), wrapper.scaling[name], down.weight, up.weight)


def _read_adapted(wrapper: Any) -> Projection:
    """Read a LoRA wrapper: the Linear inside, and the adapters that are active on it."""
    refuse_foreign_forward(wrapper)
    base = read_projection(wrapper.base_layer)
    if wrapper.disable_adapters and wrapper.merged:
        raise NotFusable("its adapter is about to be unmerged")
    if wrapper.disable_adapters or wrapper.merged:
        return base
    active = [_read_adapter(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    adapters = (*base.adapters, *active)
    if len(adapters) > CONSTANTS["MAX_ADAPTERS"]:
        raise NotFusable(f"a layer has more than {CONSTANTS['MAX_ADAPTERS']} active adapters")
    return base._replace(adapters=adapters)


def read_projection(module: nn.Module) -> Projection:
    """Read a dense or packed Linear, with any LoRA adapters on it."""
    if is_lora(module):
        return _read_adapted(module)
    if "base_layer" in module._modules:
        raise NotFusable("its adapter is not a plain LoRA")
    with Parts(module) as parts:
        if original_class(module) is nn.Linear:
            return read_dense(parts)
        if type(module) is not PackedLinear:
            raise NotFusable(f"its {type(module).__name__} is an unknown kind of Linear")
        if not isinstance(module._kernel, native.NativeProduct):
            raise NotFusable("a layer does not run wholly in C")
        for name in module._buffers:
            parts.optional(name)
        return Projection(module._kernel.layout, parts.optional("bias"))


def warm_up(modules: list[nn.Module]) -> None:
    """Have the packed Linears among these modules choose their kernels, which `read_projection` reads."""
    for module in modules:
        if isinstance(module, PackedLinear):
            module.warm_up()
