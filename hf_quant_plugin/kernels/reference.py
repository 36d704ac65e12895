"""The definition of a packed Linear, in plain torch. Every fast kernel is tested against it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, decode_strips


@cache
def warn_of_reference(reason: str) -> None:
    """Warn that packed layers fall back to the reference kernel, once for each reason."""
    warnings.warn(f"Packed layers run on the slow torch reference: {reason}.", FallbackWarning, stacklevel=3)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A context in which float32 products are computed in float32, even if autocast or TF32 is turned on."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            if setting.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def multiply_in_strips(x: Tensor, scheme: Scheme, tensors: Mapping[str, Tensor]) -> Tensor:
    """`x @ weight.T` in the dtype of `x`, for a stored weight that is expanded a strip of rows at a time."""
    parts = [linear(x, strip.to(x.dtype)) for _, strip in decode_strips(scheme, tensors, x.shape[-1])]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class ReferenceKernel:
    """The kernel that runs on any device: it expands the weight on every call and multiplies in float32."""

    name = "reference"
    joins_experts = False

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], quantize_activations: bool = True) -> None:
        self.scheme = scheme
        self.tensors = tensors
        self.inputs = scheme.input_activations if quantize_activations else None
        #: Whether the input is scaled or quantized before the product.
        self.changes_inputs = scheme.has_channel_scale or self.inputs is not None

    def changed_inputs(self, x: Tensor) -> Tensor:
        """The float32 input as it is multiplied: scaled and quantized, if the scheme says so."""
        rows = x.float()
        if self.scheme.has_channel_scale:
            rows = rows * self.tensors[CHANNEL_SCALE]
        return rows if self.inputs is None else fake_quantize_activations(rows, self.inputs, self.tensors)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        output = multiply_in_strips(self.changed_inputs(x), self.scheme, self.tensors)
        return (output if bias is None else output + bias.float()).to(x.dtype)
