"""The kernel of a packed Linear on a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.kernels.first_use import CheckedKernel
from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.product import DEQUANTIZE, GEMM_TOKENS, Method, TritonProduct

#: A call with up to this many tokens counts as decoding, and its launches are kept for the next call of its shape.
_DECODING_TOKENS = 16

# These run for every layer and token, so each is looked up only once.
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack


class TritonKernel(CheckedKernel):
    """The `Kernel` of a packed Linear on Triton's programs."""

    joins_experts = True
    own_name = "triton"
    token_counts = (1, 8, 16, 64, GEMM_TOKENS, GEMM_TOKENS + 1)
    product: TritonProduct

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool) -> None:
        super().__init__(scheme, tensors, quantize_activations)
        self.product = TritonProduct(scheme, tensors, columns, self.reference.inputs)
        self._repeats: dict[tuple[Any, ...], launch.Repeat] = {}

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if type(x) is Tensor and not (_is_tracing() or _dispatch_modes()):
            repeat = self._repeats.get((x.shape, x.dtype, x.device, None if bias is None else bias.dtype))
            if repeat is not None and (output := repeat(x, bias)) is not None:
                return output
        with launch.on_device(self.product.device):
            return super().__call__(x, bias)

    def _run(self, method: Method, x: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = self.product.shape
        tokens = x.reshape(-1, columns)
        # During a capture, a better method may have been passed over only because it is unchecked.
        if len(tokens) > _DECODING_TOKENS or self.product.is_capturing():
            return super()._run(method, x, bias)
        launches: list[launch.Launch] = []
        output = self.product.run(method, tokens, bias, launches=launches)
        if self.product.only_launches(method, tokens, bias):
            repeat = launch.Repeat(launches, tokens, bias, output, (*x.shape[:-1], rows))
            self._repeats[x.shape, x.dtype, x.device, None if bias is None else bias.dtype] = repeat
        return output.view(*x.shape[:-1], rows)

    def check(self, dtype: torch.dtype, bias: Tensor | None) -> None:
        with launch.on_device(self.product.device):
            super().check(dtype, bias)

    def expanded_weight(self, dtype: torch.dtype) -> Tensor | None:
        """The dense `[N, K]` weight in `dtype`, or None if the program that expands it has not passed its check."""
        with launch.on_device(self.product.device):
            if dtype in FLOAT_DTYPES and self._first_trusted([DEQUANTIZE], dtype, None):
                return self.product.expand(dtype)
        return None
