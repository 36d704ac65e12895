"""The packed product as a torch operator, for autograd and `torch.compile`. Plain inference skips it."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, decode, decode_rows, decode_strips
from hf_quant_plugin.kernels import ExpertsKernel, Kernel, select_kernel

_library = torch.library.Library("hf_quant", "FRAGMENT")
_library.define("linear(Tensor x, Tensor? bias, Tensor[] tensors, str description, int rows, bool routed) -> Tensor")
_library.define(
    "experts(Tensor x, Tensor chosen, Tensor[] biases, Tensor[] tensors, str description, int rows) -> Tensor"
)
_library.define("input_grad(Tensor grad, Tensor[] tensors, str description, int columns, ScalarType? dtype) -> Tensor")
_library.define("expand(Tensor[] tensors, str description, int rows, int columns) -> Tensor")
_library.define("embedding(Tensor ids, Tensor[] tensors, str description, int columns) -> Tensor")

#: The kernels that live layers own, so that the operator need not choose one on every call.
_kernels: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
#: The prefix of the description under which a kernel for all experts is remembered.
EXPERTS = "experts"


def describe(scheme: Scheme, names: Iterable[str], backend: str, quantize_activations: bool) -> str:
    """A string that holds everything about a layer but its tensors' values, so that a compiled graph can keep it."""
    return _describe(scheme, tuple(names), backend, quantize_activations)


@lru_cache(maxsize=256)
def _describe(scheme: Scheme, names: tuple[str, ...], backend: str, quantize_activations: bool) -> str:
    return json.dumps([scheme.model_dump(mode="json", exclude_defaults=True), names, backend, quantize_activations])


@lru_cache(maxsize=256)
def _parse(description: str) -> tuple[Scheme, list[str], str, bool]:
    """The scheme, tensor names, backend and `quantize_activations` in a string from `describe`."""
    scheme, names, backend, quantize_activations = json.loads(description)
    return Scheme.model_validate(scheme), names, backend, quantize_activations


def _key(description: str, tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    return (description, *[tensor.data_ptr() for tensor in tensors])


def remember(kernel: Kernel | ExpertsKernel, description: str, tensors: Iterable[Tensor]) -> None:
    """Let the operators use `kernel` for a layer of this description and these tensors, while the kernel is alive."""
    _kernels[_key(description, tensors)] = kernel


def dense_weight(scheme: Scheme, tensors: dict[str, Tensor], columns: int) -> Tensor:
    """The dense float32 `[N, K]` weight of a packed layer, with any scales of the input channels multiplied in."""
    weight = decode(scheme, tensors, columns).dequantize()
    return weight * tensors[CHANNEL_SCALE] if scheme.has_channel_scale else weight


def _linear(
    x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], description: str, rows: int, routed: bool
) -> Tensor:
    """The operator `hf_quant::linear`: the product of a packed Linear. `routed` says that it belongs to an expert."""
    kernel = _kernels.get(_key(description, tensors))
    if kernel is None:
        scheme, names, backend, quantize_activations = _parse(description)
        stored = {name: tensor.to(x.device) for name, tensor in zip(names, tensors, strict=True)}
        kernel = select_kernel(scheme, stored, x.shape[-1], backend, quantize_activations)
    if not (routed and x.is_cpu):
        return kernel(x, bias).contiguous()
    # A compiled graph hands an expert every token, with zeros for those that went elsewhere.
    active = x.ne(0).any(-1)
    output = x.new_zeros(*x.shape[:-1], rows)
    if bias is not None:
        output += bias
    if active.any():
        output[active] = kernel(x[active], bias)
    return output


def _experts(
    x: Tensor, chosen: Tensor, biases: Sequence[Tensor], tensors: Sequence[Tensor], description: str, rows: int
) -> Tensor:
    """The operator `hf_quant::experts`: one projection of all experts, with the shapes of an `ExpertsKernel`.

    `tensors` holds the stored tensors of each expert in turn. `biases` is empty if the experts have none.
    """
    kernel = _kernels.get(_key(EXPERTS + description, [*biases, *tensors]))
    if kernel is not None and (output := kernel(x, chosen)) is not None:
        return output
    tensors_per_expert = len(_parse(description)[1])
    top_k = chosen.shape[-1]
    chosen = chosen.reshape(-1)
    output = x.new_zeros(len(chosen), rows)
    wanted = set(chosen.tolist()) if x.is_cpu else None
    for index in range(len(tensors) // tensors_per_expert):
        own = tensors[index * tensors_per_expert : (index + 1) * tensors_per_expert]
        layer = biases[index] if biases else None, own, description, rows, False
        if wanted is None:
            # Asking a GPU which experts are chosen would break a CUDA graph, so each gets every token.
            mine = (chosen == index)[:, None]
            output = torch.where(mine, _linear(torch.where(mine, x.repeat_interleave(top_k, 0), 0), *layer), output)
        elif index in wanted:
            places = (chosen == index).nonzero().flatten()
            output[places] = _linear(x[places // top_k], *layer)
    return output


def _input_grad(
    grad: Tensor, tensors: Sequence[Tensor], description: str, columns: int, dtype: torch.dtype | None
) -> Tensor:
    """The operator `hf_quant::input_grad`: `grad @ weight` for a packed Linear, multiplied in autocast's `dtype`.

    Without autocast, an accelerator multiplies in the gradient's dtype, and a CPU in float32.
    """
    scheme, names, _, _ = _parse(description)
    stored = {name: tensor.to(grad.device) for name, tensor in zip(names, tensors, strict=True)}
    rows = grad.to(dtype or (torch.float32 if grad.is_cpu else grad.dtype))
    expand = getattr(_kernels.get(_key(description, tensors)), "expanded_weight", None)
    if expand is not None and (weight := expand(rows.dtype)) is not None:
        total = rows @ weight
    else:
        total = grad.new_zeros(*grad.shape[:-1], columns, dtype=torch.float32)
        for strip, weight in decode_strips(scheme, stored, columns):
            total += rows[..., strip] @ weight.to(rows.dtype)
    return (total * stored[CHANNEL_SCALE] if scheme.has_channel_scale else total).to(grad.dtype).contiguous()


def _expand(tensors: Sequence[Tensor], description: str, rows: int, columns: int) -> Tensor:
    """The operator `hf_quant::expand`: the dense float32 weight of a packed layer."""
    scheme, names, _, _ = _parse(description)
    return dense_weight(scheme, dict(zip(names, tensors, strict=True)), columns).contiguous()


def _embedding(ids: Tensor, tensors: Sequence[Tensor], description: str, columns: int) -> Tensor:
    """The operator `hf_quant::embedding`: the decoded float32 rows of a packed table."""
    scheme, names, _, _ = _parse(description)
    found = decode_rows(scheme, dict(zip(names, tensors, strict=True)), columns, ids.flatten().to(tensors[0].device))
    return found.reshape(*ids.shape, columns).to(ids.device).contiguous()


_library.impl("embedding", _embedding, "CompositeExplicitAutograd")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("experts", _experts, "CompositeExplicitAutograd")
_library.impl("input_grad", _input_grad, "CompositeExplicitAutograd")
_library.impl("expand", _expand, "CompositeExplicitAutograd")


@torch.library.register_fake("hf_quant::linear", lib=_library)
def _linear_shape(x: Tensor, bias: Any, tensors: Any, description: str, rows: int, routed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows)


@torch.library.register_fake("hf_quant::experts", lib=_library)
def _experts_shape(x: Tensor, chosen: Tensor, biases: Any, tensors: Any, description: str, rows: int) -> Tensor:
    return x.new_empty(chosen.numel(), rows)


@torch.library.register_fake("hf_quant::input_grad", lib=_library)
def _input_grad_shape(grad: Tensor, tensors: Any, description: str, columns: int, dtype: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], columns)


@torch.library.register_fake("hf_quant::expand", lib=_library)
def _expand_shape(tensors: Sequence[Tensor], description: str, rows: int, columns: int) -> Tensor:
    return tensors[0].new_empty(rows, columns, dtype=torch.float32)


@torch.library.register_fake("hf_quant::embedding", lib=_library)
def _embedding_shape(ids: Tensor, tensors: Any, description: str, columns: int) -> Tensor:
    return ids.new_empty(*ids.shape, columns, dtype=torch.float32)


class PackedProduct(torch.autograd.Function):
    """The product of a packed Linear for autograd, with gradients for the input and the bias.

    The quantization of activations has a straight-through gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, description: str, rows: int, routed: bool, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        kind = x.device.type
        is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        ctx.layer = (description, x.shape[-1], torch.get_autocast_dtype(kind) if is_autocast else None)
        return torch.ops.hf_quant.linear(x, bias, list(tensors), description, rows, routed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the input and of the bias. The packed tensors get none."""
        tensors = list(ctx.saved_tensors)
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            # The weight is expanded again and not saved, so that training keeps no dense weight either.
            description, columns, dtype = ctx.layer
            if torch.is_grad_enabled():  # A gradient of this gradient is wanted, which the operator does not give.
                weight = torch.ops.hf_quant.expand(tensors, description, grad.shape[-1], columns).to(grad.device)
                grad_x = (grad.float() @ weight).to(grad.dtype)
            else:
                grad_x = torch.ops.hf_quant.input_grad(grad, tensors, description, columns, dtype)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return (grad_x, grad_bias, *[None] * (3 + len(tensors)))
