"""One projection of all the experts of a mixture, in one launch that reads only the chosen ones.

The experts keep their own tensors. The programs find them in a table of addresses on the device, which has a row for
each expert: its `tiling.ARGUMENTS`, and then its bias.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.kernels import first_use
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.product import Method, TritonProduct


class TritonExperts:
    """The `ExpertsKernel` on a GPU, made from each expert's `TritonKernel`.

    Experts that cannot be joined raise ValueError.
    """

    def __init__(self, kernels: Sequence[Any], biases: Sequence[Tensor | None]) -> None:
        first: TritonProduct = kernels[0].product
        inputs = first.inputs
        # Torch can quantize the inputs of all experts together only if that takes nothing but each token.
        by_token = inputs is None or first.quantizer is not None or inputs.strategy != "tensor"
        if first.scheme.has_channel_scale or not by_token:
            raise ValueError(f"there is no grouped kernel for {first.scheme}")
        kinds = {None if bias is None else (bias.dtype, bias.device, bias.shape, bias.stride()) for bias in biases}
        # Biases may be views of one that interleaves two projections.
        bias_type = None if biases[0] is None else biases[0].dtype
        stride = 1 if biases[0] is None else biases[0].stride(0)
        fitting = None if bias_type is None else (bias_type, first.device, (first.format.N,), (stride,))
        if kinds != {fitting} or any(kernel.product.key != first.key for kernel in kernels):
            raise ValueError("their tensors differ in dtype, shape, alignment or device")
        # These views keep the memory alive for as long as its addresses are in use.
        self._rows = [
            [None if tensor is None else tensor.detach() for tensor in (*kernel.product.layout.tensors.values(), bias)]
            for kernel, bias in zip(kernels, biases, strict=True)
        ]
        addresses = [[0 if tensor is None else tensor.data_ptr() for tensor in row] for row in self._rows]
        if any(address % 16 for row in addresses for address in row[:-1]):
            raise ValueError("their tensors are not aligned to 16 bytes")
        if launch.is_capturing(first.device):
            raise RuntimeError("Packed experts cannot be set up during a CUDA graph capture. Run them once before it.")
        table = torch.tensor(addresses, dtype=torch.int64, device=first.device)
        self.product = TritonProduct(first.scheme, first.tensors, first.format.K, inputs, table, stride)
        self._references = [kernel.reference for kernel in kernels]
        self._bias_type = bias_type

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor | None:
        device = self.product.device
        columns = self.product.format.K
        if not (first_use.is_readable(x) and chosen.numel()):
            return None
        if (x.device, chosen.device) != (device, device) or chosen.dim() != 2 or x.shape != (len(chosen), columns):
            found = f"{list(x.shape)} on {x.device} and {list(chosen.shape)} on {chosen.device}"
            raise RuntimeError(f"Expected [tokens, {columns}] and [tokens, top_k] on {device}, got {found}.")
        with launch.on_device(device):
            method = self._method(chosen.numel(), x.dtype)
            return None if method is None else self.run(method, x, chosen)

    def run(self, method: Method, x: Tensor, chosen: Tensor) -> Tensor:
        """Multiply each token by its chosen experts with the given method, whether or not that has passed its check."""
        return self.product.run(method, x, self._rows[0][-1], chosen.long().contiguous().view(-1))

    def check(self, dtype: torch.dtype) -> None:
        """Run the first-use checks now, for inputs of `dtype` and every number of tokens."""
        if dtype not in FLOAT_DTYPES:
            return
        with launch.on_device(self.product.device):
            for tokens_per_expert in (1, 16, 64, 128):
                self._method(tokens_per_expert * len(self._rows), dtype)

    def _method(self, outputs: int, dtype: torch.dtype) -> Method | None:
        """The best method for this many pairs of token and expert that has passed its check, or None."""
        count = len(self._rows)

        def trial(method: Method) -> tuple[Tensor, Tensor]:
            # The last expert gets more than a block of tokens, and the other choice is the first one or none.
            x = first_use.trial_input(method.block_m + 2, self.product, dtype)
            chosen = torch.tensor([[count - 1, token % 2 * count] for token in range(len(x))], device=x.device)
            last, first = (self._references[index](x.float(), self._rows[index][-1]) for index in (-1, 0))
            expected = torch.stack([last, first * (chosen[:, 1:] == 0)], 1).flatten(0, 1)
            return self.run(method, x, chosen), expected

        methods = self.product.methods_for_experts(outputs, count, dtype)
        return first_use.first_trusted(self.product, methods, (dtype, self._bias_type), trial)
