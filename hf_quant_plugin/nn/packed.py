"""The base of the modules whose `[N, K]` weight stays in its stored form."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.weight import WeightView, refuse_write

#: One-byte formats store their codes as `weight`. In memory that name must keep meaning the dense weight.
_CODES = "weight_codes"
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PackedModule(nn.Module):
    """Its tensors go by their stored names (see `storage.tensor_specs`), are buffers, and keep their dtypes."""

    _is_hf_initialized = True
    _view = WeightView
    #: Whether the module that this replaces holds its weight as `[K, N]`, as a Conv1D does.
    transposed = False
    #: Whether this belongs to an expert, which sees only some of the tokens.
    routed = False
    #: Whether the tensors stay on the CPU and visit the input's device for each call.
    offloaded = False
    backend = "auto"
    quantize_activations = True
    scheme: Scheme
    #: The dtype of the dense weight that this stands for.
    dense_dtype: torch.dtype

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """N and K."""
        raise NotImplementedError

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name in self._stored_names():
            del self._buffers[name]
        self._buffers.update({_CODES if name == "weight" else name: tensors[name] for name in sorted(tensors)})
        self._forget_kernel()

    def _stored_names(self) -> list[str]:
        """A subclass of Embedding may have buffers of its own."""
        return [name for name in self._buffers if name.startswith(("weight_", "input_"))]

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, bias aside."""
        found = ((name, self._buffers[name]) for name in self._stored_names())
        return {"weight" if name == _CODES else name: tensor for name, tensor in found if tensor is not None}

    def dequantize(self) -> Tensor:
        """The float32 `[N, K]` matrix, run-time input scales included."""
        return ops.dense_weight(self.scheme, self.stored_tensors(), self.matrix_shape[1])

    def dense_weight(self) -> Tensor:
        """The weight in the dtype and orientation of the module that this replaces."""
        weight = torch.ops.hf_quant.expand(list(self.stored_tensors().values()), self._description, *self.matrix_shape)
        return (weight.T if self.transposed else weight).to(self.dense_dtype)

    @property
    def weight(self) -> Tensor:
        if is_compiling():
            # The compiler drops the expansion when only the dtype or shape is read.
            return self.dense_weight()
        shape = self.matrix_shape[:: -1 if self.transposed else 1]
        if not self._stored_names():
            # The module is being loaded, and whatever the model's initialisers do to this is lost.
            return torch.empty(shape, dtype=self.dense_dtype, device="meta")
        return self._view.of(self.dense_weight, shape, self.dense_dtype, self._device)

    @property
    def _device(self) -> torch.device:
        return next((tensor.device for tensor in self.stored_tensors().values()), torch.device("meta"))

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Have a kernel ready, if the module uses one."""

    def _forget_kernel(self) -> None:
        self._description = ops.describe(self.scheme, self.stored_tensors(), self.backend, self.quantize_activations)

    def reset_parameters(self) -> None:
        refuse_write()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)
        affects_kernel = name in ("backend", "quantize_activations", "scheme", "offloaded", "_hf_hook")
        if "_description" in self.__dict__ and (affects_kernel or name in self._buffers):
            self._forget_kernel()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        had_kernel = self.__dict__.get("_kernel") is not None
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device=self._device)).dtype
        moved = {name: move_keeping_dtype(tensor, fn) for name, tensor in self.stored_tensors().items()}
        self.set_tensors({})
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
