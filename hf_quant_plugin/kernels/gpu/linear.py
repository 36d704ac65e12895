"""The kernel of a packed Linear on a GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.kernels.gpu import first_use
from hf_quant_plugin.kernels.gpu.product import GEMM_TOKENS, GEMV, Method, TritonProduct
from hf_quant_plugin.kernels.native import PLAIN_TYPES, is_traced
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference


def is_readable(x: Tensor) -> bool:
    """Whether a Triton program can be launched on the input `x`."""
    return type(x) in PLAIN_TYPES and not is_traced() and x.dtype in FLOAT_DTYPES and x.numel() > 0


class TritonKernel:
    """The `Kernel` of a packed Linear on a GPU.

    Each call takes the best method that has passed its first-use check, or else the reference.
    """

    joins_experts = True

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool) -> None:
        self.reference = ReferenceKernel(scheme, tensors, quantize_activations)
        self.product = TritonProduct(scheme, tensors, columns, self.reference.inputs)
        self._fell_back = False

    @property
    def name(self) -> str:
        """The name that `print(model)` shows: "triton", or "reference" if no method could take the last call."""
        return ReferenceKernel.name if self._fell_back else "triton"

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = self.product.device
        rows, columns = self.product.format.N, self.product.format.K
        if not is_readable(x):
            return self.reference(x, bias)
        if x.device != device or x.shape[-1] != columns:
            raise RuntimeError(f"Expected [..., {columns}] on {device}, got {list(x.shape)} on {x.device}.")
        if bias is not None and (bias.device, bias.shape) != (device, (rows,)):
            raise RuntimeError(f"Expected a bias of [{rows}] on {device}, got {list(bias.shape)}.")
        if x.is_cuda and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(x, bias)
        method = self._method(x.numel() // columns, x.dtype, bias)
        if method is None:
            return self.reference(x, bias)
        return self.product.run(method, x.reshape(-1, columns), bias).view(*x.shape[:-1], rows)

    def check(self, dtype: torch.dtype, bias: Tensor | None) -> None:
        """Run the first-use checks now, for inputs of `dtype` and every number of tokens."""
        if dtype not in FLOAT_DTYPES:
            return
        with torch.cuda.device_of(self.product.layout.tensors["weight"]):
            for tokens in (1, 8, 16, 64, GEMM_TOKENS, GEMM_TOKENS + 1):
                self._method(tokens, dtype, bias)

    def _method(self, tokens: int, dtype: torch.dtype, bias: Tensor | None) -> Method | None:
        """The best method for this many tokens that has passed its check, or None if the reference has to run."""
        product = self.product

        def trial(method: Method) -> tuple[Tensor, Tensor]:
            if method == GEMV:
                count = 3
            elif method.block_m:
                count = method.block_m + 3  # This is one whole block of tokens, and part of another.
            else:
                count = 32
            x = first_use.trial_input(count, product, dtype)
            return product.run(method, x, bias), self.reference(x.float(), bias)

        dtypes = dtype, None if bias is None else bias.dtype
        method = first_use.first_trusted(product, product.methods(tokens, dtype), dtypes, trial)
        if method is None:
            warn_of_reference(f"no GPU kernel for {product.scheme} has passed its check")
        self._fell_back = method is None
        return method
