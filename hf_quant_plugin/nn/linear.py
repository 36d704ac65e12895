"""A Linear whose weight stays in its stored form."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels import BACKENDS, Kernel, select_kernel
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.weight import WeightView, refuse_write

#: One-byte formats store their codes as `weight`. In memory that name must keep meaning the dense weight.
_CODES = "weight_codes"
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Subclasses of Linear whose own forward is only another spelling of the product.
_PLAIN_SUBCLASSES = ("FalconLinear",)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's Linear, which holds its weight as `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_packable(module: nn.Module) -> bool:
    """Whether a PackedLinear computes what `module` does. Some routers and heads subclass Linear to do more."""
    if isinstance(module, nn.Linear):
        plain = inspect.unwrap(type(module).forward) is nn.Linear.forward
        return plain or type(module).__name__ in _PLAIN_SUBCLASSES
    return is_conv1d(module)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise HfQuantError(f"There is no backend {backend!r}; choose one of {', '.join(BACKENDS)}.")


class PackedLinear(nn.Linear):
    """`[..., K]` to `[..., N]` on a packed weight.

    `tensors` go by their stored names (see `storage.tensor_specs`), become buffers without a copy, and keep their
    dtypes for good. The kernel is chosen at first use, and again after the tensors move or are replaced.
    """

    _is_hf_initialized = True
    #: Whether this replaces a Conv1D.
    transposed = False
    #: Whether this belongs to an expert, which sees only some of the tokens.
    routed = False
    #: Whether the tensors stay on the CPU and visit the input's device for each call.
    offloaded = False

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
        self.scheme, self.backend, self.quantize_activations = scheme, backend, quantize_activations
        self.in_features = in_features
        self.out_features = tensors["weight" if "weight" in tensors else "weight_packed"].shape[0]
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        hint = tensors["weight_scale"] if bias is None else bias
        #: The dtype of the dense weight that this stands for. Outputs have the input's dtype.
        self.dense_dtype = hint.dtype if hint.element_size() > 1 else torch.get_default_dtype()
        self.set_tensors(tensors)

    @classmethod
    def replacing(
        cls,
        dense: Any,
        scheme: Scheme,
        tensors: Mapping[str, Tensor],
        backend: str = "auto",
        quantize_activations: bool = True,
    ) -> Self:
        """The stand-in for a Linear or Conv1D. It takes over the bias and remembers the dtype and orientation."""
        transposed = is_conv1d(dense)
        layer = cls(
            scheme, tensors, dense.weight.shape[0 if transposed else 1], dense.bias, backend, quantize_activations
        )
        layer.transposed, layer.dense_dtype = transposed, dense.weight.dtype
        return layer.train(dense.training)

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self._buffers.clear()
        self._buffers.update({_CODES if name == "weight" else name: tensors[name] for name in sorted(tensors)})
        self._forget_kernel()

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, bias aside."""
        return {"weight" if name == _CODES else name: t for name, t in self._buffers.items() if t is not None}

    def dequantize(self) -> Tensor:
        """The float32 `[N, K]` matrix that the layer multiplies by, run-time input scales included."""
        return ops.dense_weight(self.scheme, self.stored_tensors(), self.in_features)

    def dense_weight(self) -> Tensor:
        """The weight in the dtype and orientation of the module that this replaces."""
        tensors = list(self._buffers.values())
        weight = torch.ops.hf_quant.expand(tensors, self._description, self.out_features, self.in_features)
        return (weight.T if self.transposed else weight).to(self.dense_dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if is_compiling():
            # The compiler drops the expansion when only the dtype or shape is read.
            return self.dense_weight()
        shape = (self.in_features, self.out_features) if self.transposed else (self.out_features, self.in_features)
        if not self._buffers:
            # The layer is being loaded, and whatever the model's initialisers do to this is lost.
            return torch.empty(shape, dtype=self.dense_dtype, device="meta")
        return WeightView.of(self.dense_weight, shape, self.dense_dtype, self._device)

    @property
    def _device(self) -> torch.device:
        return next((tensor.device for tensor in self.buffers()), torch.device("meta"))

    @property
    def kernel_name(self) -> str:
        return "none" if self._device.type == "meta" else (self._kernel or self.prepare()).name

    def prepare(self) -> Kernel:
        """Choose the kernel now."""
        tensors = self.stored_tensors()
        kernel = select_kernel(self.scheme, tensors, self.in_features, self.backend, self.quantize_activations)
        # accelerate swaps the buffers that it offloads behind our back, and a kept kernel would pin them.
        hook = self.__dict__.get("_hf_hook")
        if not (self.offloaded or getattr(hook, "offload_buffers", False)):
            self.__dict__["_kernel"] = kernel
            ops.remember(kernel, self._description, tensors.values())
        return kernel

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Have a kernel ready if the tensors are there. Compiled graphs and autograd would choose one per call.

        With the inputs' `dtype`, a GPU kernel also compiles and checks itself for every number of rows, which it
        cannot do while a CUDA graph is captured.
        """
        if self._kernel is None and not self.offloaded and self._device.type != "meta":
            self.prepare()
        if dtype is not None and (check := getattr(self._kernel, "check", None)):
            check(dtype, self.bias)

    def _forget_kernel(self) -> None:
        self._kernel: Kernel | None = None
        self._description = ops.describe(self.scheme, self.stored_tensors(), self.backend, self.quantize_activations)

    def forward(self, input: Tensor) -> Tensor:
        bias = self._parameters["bias"]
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

    def reset_parameters(self) -> None:
        refuse_write()

    def extra_repr(self) -> str:
        skipped = self.scheme.input_activations is not None and not self.quantize_activations
        return f"{super().extra_repr()}, scheme={self.scheme}{' (not rounded)' * skipped}, kernel={self.kernel_name}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        if name == "backend":
            check_backend(value)
        super().__setattr__(name, value)
        affects_kernel = name in ("backend", "quantize_activations", "scheme", "offloaded", "_hf_hook")
        if "_kernel" in self.__dict__ and (affects_kernel or name in self._buffers):
            self._forget_kernel()

    def __getstate__(self) -> dict[str, Any]:
        # A kernel holds addresses, which mean nothing in a copy.
        return {**super().__getstate__(), "_kernel": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.warm_up()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stored, had_kernel = self.stored_tensors(), self._kernel is not None
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device=self._device)).dtype
        moved = {name: move_keeping_dtype(tensor, fn) for name, tensor in stored.items()}
        self._buffers.clear()
        try:
            super()._apply(fn, recurse)
        finally:
            self.set_tensors(moved)
        if had_kernel:
            self.warm_up()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix + _CODES in destination:
            destination[prefix + "weight"] = destination.pop(prefix + _CODES)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        codes = self._buffers.get(_CODES)
        if codes is not None and prefix + "weight" in state_dict:
            if state_dict[prefix + "weight"].dtype != codes.dtype:
                refuse_write()
            state_dict[prefix + _CODES] = state_dict.pop(prefix + "weight")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._forget_kernel()


def move_keeping_dtype(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a module-wide conversion without its change of dtype. A tensor that two layers hold stays one."""
    earlier = _moved.get(id(tensor))
    if earlier is not None and earlier[0]() is tensor and earlier[1]() is fn and (done := earlier[2]()) is not None:
        return done
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    result = fn(bits)
    if result is bits or result.dtype != bits.dtype:
        return tensor.to(result.device)
    result, key = result.view(tensor.dtype), id(tensor)
    _moved[key] = (weakref.ref(tensor, lambda _: _moved.pop(key, None)), weakref.ref(fn), weakref.ref(result))
    return result


#: For each tensor that has been moved and is still alive: itself, the conversion and the result.
_moved: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], weakref.ref[Tensor]]] = {}
