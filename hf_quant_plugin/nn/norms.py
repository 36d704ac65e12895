"""Recognising the RMSNorms that the C kernel computes."""

import copy
import inspect
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.nn.subclasses import Fast, fast_function, is_patched, original_class, set_fast_function


def epsilon_of(module: nn.Module) -> Any:
    """A norm's epsilon, under either of the names that transformers uses, or None."""
    return module.__dict__.get("variance_epsilon", module.__dict__.get("eps"))


def _norm(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], offset: float = 0.0) -> Tensor | None:
    """The fast `forward` of an RMSNorm that multiplies by its weight plus `offset`."""
    if len(args) != 1 or kwargs or is_patched(module):
        return None
    return c_dense.rms_norm(args[0], cast(Tensor, module.weight), epsilon_of(module), offset)


def _offset_norm(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The fast `forward` of an RMSNorm that multiplies by `1 + weight`, as Gemma's does."""
    return _norm(module, args, kwargs, 1.0)


def offset_of(module: nn.Module) -> float | None:
    """The number that a norm adds to its weight, or None if the module is not a norm that runs on the C kernel."""
    fast = fast_function(module)
    if fast is _norm:
        return 0.0
    return 1.0 if fast is _offset_norm else None


def matching_norm(module: nn.Module) -> Fast | None:
    """The fast `forward` that computes the same as a norm module, or None if there is none.

    The models' norm classes differ in small ways, so each candidate is compared with the module on random numbers.
    """
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 1 or len(module.state_dict()) > 1 or not isinstance(epsilon_of(module), float):
        return None
    if len(inspect.signature(original_class(module).forward).parameters) != 2 or weight.dtype not in FLOAT_DTYPES:
        return None
    values = torch.rand(
        5, len(weight), generator=torch.Generator("cpu").manual_seed(0), device="cpu", dtype=torch.float32
    )
    # One token is so small that epsilon counts.
    x = (values[1:] - 0.3) * values.new_tensor([[1.0], [30.0], [0.1], [epsilon_of(module) ** 0.5]])
    probe = copy.copy(module)

    def agrees(fast: Fast, dtype: torch.dtype, tolerance: float) -> bool:
        probe._parameters = {**module._parameters, "weight": nn.Parameter((values[0] + 0.5).to(dtype), False)}
        tokens = x.to(dtype).view(2, 2, -1)
        set_fast_function(probe, fast)
        expected = original_class(module).forward(probe, tokens)
        actual = fast(probe, (tokens,), {})
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        return torch.allclose(actual, expected, rtol=tolerance, atol=1e-7)

    try:
        candidates = (_norm, _offset_norm)
        return next((f for f in candidates if agrees(f, torch.float32, 1e-5) and agrees(f, torch.bfloat16, 2e-2)), None)
    except (RuntimeError, ValueError, IndexError):  # The norm takes another shape of input.
        return None
