"""A Linear whose weight stays in its stored form."""

import inspect
from collections.abc import Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels import BACKENDS, Kernel, select_kernel
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.packed import PackedModule

#: The subclasses of Linear whose own forward is only another spelling of the product.
_PLAIN_SUBCLASSES = ("FalconLinear",)


def is_conv1d(module: nn.Module) -> bool:
    """Whether a module is GPT-2's Conv1D, a Linear that holds its weight as `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_packable(module: nn.Module) -> bool:
    """Whether a PackedLinear computes what `module` does. Some routers and heads subclass Linear to do more."""
    if isinstance(module, nn.Linear):
        plain = inspect.unwrap(type(module).forward) is nn.Linear.forward
        return plain or type(module).__name__ in _PLAIN_SUBCLASSES
    return is_conv1d(module)


def check_backend(backend: str) -> None:
    """Raise an error unless `backend` is one of BACKENDS."""
    if backend not in BACKENDS:
        raise HfQuantError(f"There is no backend {backend!r}; choose one of {', '.join(BACKENDS)}.")


class PackedLinear(PackedModule, nn.Linear):  # type: ignore[override]
    """A Linear whose weight stays packed, from `[..., K]` to `[..., N]`.

    `tensors` become buffers without a copy, and outputs have the input's dtype. The kernel is chosen at first use, and
    again after the tensors move or are replaced.
    """

    def __init__(
        self,
        scheme: Scheme,
        tensors: Mapping[str, Tensor],
        in_features: int,
        bias: Tensor | None = None,
        backend: str = "auto",
        quantize_activations: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        check_backend(backend)
        self.scheme = scheme
        self.backend = backend
        self.quantize_activations = quantize_activations
        self.in_features = in_features
        self.out_features = tensors["weight" if "weight" in tensors else "weight_packed"].shape[0]
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        hint = tensors["weight_scale"] if bias is None else bias
        has_model_dtype = hint is bias or not scheme.weights.grid.group_size
        self.dense_dtype = hint.dtype if has_model_dtype and hint.element_size() > 1 else torch.get_default_dtype()
        self.set_tensors(tensors)

    @classmethod
    def replacing(
        cls,
        dense: nn.Module,
        scheme: Scheme,
        tensors: Mapping[str, Tensor],
        backend: str = "auto",
        quantize_activations: bool = True,
    ) -> Self:
        """A PackedLinear to replace a dense Linear or Conv1D, whose bias, dtype and orientation it takes over."""
        transposed = is_conv1d(dense)
        weight = cast(Tensor, dense.weight)
        in_features = weight.shape[0 if transposed else 1]
        layer = cls(scheme, tensors, in_features, cast(Tensor | None, dense.bias), backend, quantize_activations)
        layer.transposed = transposed
        layer.dense_dtype = weight.dtype
        return layer.train(dense.training)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The weight's shape as `(out_features, in_features)`."""
        return self.out_features, self.in_features

    @property
    def kernel_name(self) -> str:
        """The name of the kernel that runs this layer, or "none" on the meta device."""
        return "none" if self._device.type == "meta" else (self._kernel or self.prepare()).name

    def prepare(self) -> Kernel:
        """Choose the layer's kernel now and return it. The layer keeps the kernel unless its tensors are offloaded."""
        tensors = self.stored_tensors()
        kernel = select_kernel(self.scheme, tensors, self.in_features, self.backend, self.quantize_activations)
        # accelerate swaps the buffers that it offloads without telling the layer, and a kept kernel would pin them.
        hook = self.__dict__.get("_hf_hook")
        if not (self.offloaded or getattr(hook, "offload_buffers", False)):
            self.__dict__["_kernel"] = kernel
            ops.remember(kernel, self._description, tensors.values())
        return kernel

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Choose the layer's kernel ahead of its first call, if its tensors are in place.

        Compiled graphs and autograd would otherwise choose one for each call. Given the inputs' `dtype`, a GPU kernel
        also compiles and checks itself for every number of rows, which it cannot do while a CUDA graph is captured.
        """
        if self._kernel is None and not self.offloaded and self._device.type != "meta":
            self.prepare()
        if dtype is not None and (check := getattr(self._kernel, "check", None)):
            check(dtype, self.bias)

    def _forget_kernel(self) -> None:
        self._kernel: Kernel | None = None
        super()._forget_kernel()

    def forward(self, input: Tensor) -> Tensor:
        try:
            bias = self._parameters["bias"]
        except KeyError:  # A replica of DataParallel holds it as a plain attribute.
            bias = self.bias
        if input.shape[-1] != self.in_features:
            raise RuntimeError(f"An input of shape {tuple(input.shape)} does not fit in_features={self.in_features}.")
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            tensors = self._buffers.values()
            routed = self.routed and is_compiling()
            return ops.PackedProduct.apply(input, bias, self._description, self.out_features, routed, *tensors)
        if is_compiling() or self.offloaded:
            stored = list(self._buffers.values())
            return torch.ops.hf_quant.linear(input, bias, stored, self._description, self.out_features, self.routed)
        return (self._kernel or self.prepare())(input, bias)

    def extra_repr(self) -> str:
        scheme = str(self.scheme)
        if self.scheme.input_activations is not None and not self.quantize_activations:
            scheme += " (not rounded)"
        kernel = self.kernel_name
        if self.backend == "int8" and self._device.type == "cpu":
            kernel += " (int8 prompts)"
        return f"{super().extra_repr()}, scheme={scheme}, kernel={kernel}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backend":
            check_backend(value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A kernel holds addresses, which mean nothing in a copy.
        return {**super().__getstate__(), "_kernel": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.warm_up()
