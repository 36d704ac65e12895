"""Faster versions of what stays unquantized: the head and other Linears, RMSNorm, and attention.

With packed Linears, these are much of a token's time on a CPU. Modules keep their tensors, names and hooks. They get
a subclass whose `forward` tries the C kernel, and otherwise (another device, gradients, tracing) is the original.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels import dense, native
from hf_quant_plugin.nn.attention import accelerate_attention

_Fast = Callable[[Any, Tensor], Tensor | None]


def _linear(module: nn.Linear, x: Tensor) -> Tensor | None:
    return dense.linear(x, module.weight, module.bias)


def _epsilon(module: nn.Module) -> Any:
    return module.__dict__.get("variance_epsilon", module.__dict__.get("eps"))


def _norm(module: Any, x: Tensor) -> Tensor | None:
    return dense.rms_norm(x, module.weight, _epsilon(module), 0.0)


def _offset_norm(module: Any, x: Tensor) -> Tensor | None:
    return dense.rms_norm(x, module.weight, _epsilon(module), 1.0)


def _blank(original: Any, fast: _Fast) -> nn.Module:
    return object.__new__(_subclass(original, fast))


@cache
def _subclass(original: type[nn.Module], fast: _Fast) -> type[nn.Module]:
    """It has the original's name, which recipes, device maps and weight initialisers go by."""

    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = fast(self, args[0]) if len(args) == 1 and not kwargs else None
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, fast), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_unaccelerated": original,
    }
    return type(original.__name__, (original,), members)


def _matching_norm(module: nn.Module) -> _Fast | None:
    """The kernel that computes what a norm does. Their classes differ in small ways, so each is tried on numbers."""
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 1 or len(module.state_dict()) > 1 or not isinstance(_epsilon(module), float):
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2 or weight.dtype not in dense.FLOAT_TYPES:
        return None
    values = torch.rand(
        5, len(weight), generator=torch.Generator("cpu").manual_seed(0), device="cpu", dtype=torch.float32
    )
    # One token is so small that epsilon counts.
    x = (values[1:] - 0.3) * values.new_tensor([[1.0], [30.0], [0.1], [_epsilon(module) ** 0.5]])
    probe = copy.copy(module)

    def agrees(fast: _Fast, dtype: torch.dtype, tolerance: float) -> bool:
        probe._parameters = {**module._parameters, "weight": nn.Parameter((values[0] + 0.5).to(dtype), False)}
        tokens = x.to(dtype).view(2, 2, -1)
        expected, actual = type(module).forward(probe, tokens), fast(probe, tokens)
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        return torch.allclose(actual, expected, rtol=tolerance, atol=1e-7)

    try:
        candidates = (_norm, _offset_norm)
        return next((f for f in candidates if agrees(f, torch.float32, 1e-5) and agrees(f, torch.bfloat16, 2e-2)), None)
    except (RuntimeError, ValueError, IndexError):  # it wants another shape of input
        return None


def accelerate_dense(model: nn.Module, backend: str) -> None:
    """Use the C kernels for the model's unquantized parts, or with the reference backend stop using them."""
    enabled = backend != "reference" and not native.MISSING
    for module in model.modules():
        original = type(module).__dict__.get("_unaccelerated", type(module))
        if original is not type(module):
            module.__class__ = original
        fast: _Fast | None = None
        if enabled and original is nn.Linear:
            fast = _linear
        elif enabled and original.__name__.endswith(("RMSNorm", "T5LayerNorm")):
            fast = _matching_norm(module)
        if fast is not None:
            module.__class__ = _subclass(original, fast)
    accelerate_attention(model, enabled)
