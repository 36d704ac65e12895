"""The base of the modules whose `[N, K]` weight stays in its stored form."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.devices.base import grids_of
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.weight import WeightView, refuse_write

#: One-byte formats store their codes as `weight`. In memory that name must keep meaning the dense weight.
_CODES = "weight_codes"
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PackedModule(nn.Module):
    """The base class of PackedLinear and PackedEmbedding, whose `[N, K]` weight stays in its stored form.

    The stored tensors are buffers under their names in a checkpoint (see `storage.tensor_specs`). They keep their
    dtypes when the model is cast.
    """

    _is_hf_initialized = True
    _view = WeightView
    #: Whether the module that this replaces holds its weight as `[K, N]`, as a Conv1D does.
    transposed = False
    #: Whether this belongs to an expert, which sees only some of the tokens.
    routed = False
    #: Whether the tensors stay on the CPU and visit the input's device for each call.
    offloaded = False
    #: The device that an offloaded module computes on, if that is known. Its `weight` counts as being there.
    visited_device: torch.device | None = None
    backend = "auto"
    quantize_activations = True
    scheme: Scheme
    #: The dtype of the dense weight that this stands for.
    dense_dtype: torch.dtype

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The shape `(N, K)` of the dense weight that the module stands for."""
        raise NotImplementedError

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace all of the module's stored tensors by these, which have their names in a checkpoint."""
        for name in self._stored_names():
            del self._buffers[name]
        self._buffers.update({_CODES if name == "weight" else name: tensors[name] for name in sorted(tensors)})
        self._forget_kernel()

    def _stored_names(self) -> list[str]:
        """The names of the buffers that hold stored tensors. A subclass of Embedding may have other buffers too."""
        return [name for name in self._buffers if name.startswith(("weight_", "input_"))]

    def stored_tensors(self) -> dict[str, Tensor]:
        """The module's tensors under their names in a checkpoint, without the bias."""
        found = ((name, self._buffers[name]) for name in self._stored_names())
        return {"weight" if name == _CODES else name: tensor for name, tensor in found if tensor is not None}

    def dequantize(self) -> Tensor:
        """The dense float32 `[N, K]` weight, with any scales of the input channels multiplied in."""
        return ops.dense_weight(self.scheme, self.stored_tensors(), self.matrix_shape[1])

    def dense_weight(self) -> Tensor:
        """The dense weight, in the dtype and orientation of the module that this one replaces."""
        weight = torch.ops.hf_quant.expand(list(self.stored_tensors().values()), self._description, *self.matrix_shape)
        return (weight.T if self.transposed else weight).to(self._weight_device, self.dense_dtype)

    @property
    def weight(self) -> Tensor:
        """A read-only view of the dense weight, which is expanded only if something computes with it."""
        if is_compiling():
            # The compiler drops the expansion when only the dtype or shape is read.
            return self.dense_weight()
        shape = self.matrix_shape[:: -1 if self.transposed else 1]
        if not self._stored_names():
            # The module is being loaded, and whatever the model's initialisers do to this is lost.
            return torch.empty(shape, dtype=self.dense_dtype, device="meta")
        return self._view.of(self.dense_weight, shape, self.dense_dtype, self._weight_device)

    @property
    def _weight_device(self) -> torch.device:
        return self.visited_device if self.offloaded and self.visited_device else self._device

    @property
    def _device(self) -> torch.device:
        return next((tensor.device for tensor in self.stored_tensors().values()), torch.device("meta"))

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Choose the module's kernel ahead of its first call. A module that has no kernel does nothing."""

    def _forget_kernel(self) -> None:
        """Drop what was derived from the module's tensors and settings, after one of them has changed."""
        self._description = ops.describe(self.scheme, self.stored_tensors(), self.backend, self.quantize_activations)

    def reset_parameters(self) -> None:
        """Raise an error, since a packed weight cannot be initialized again."""
        refuse_write()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)
        affects_kernel = name in ("backend", "quantize_activations", "scheme", "offloaded", "_hf_hook")
        if "_description" in self.__dict__ and (affects_kernel or name in self._buffers):
            self._forget_kernel()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=self.dense_dtype, device=self._device))
        device_for(probe.device).require(grids_of([self.scheme]))
        had_kernel = self.__dict__.get("_kernel") is not None
        self.dense_dtype = probe.dtype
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
    """Apply the function of a `Module.to` call to a tensor, but keep the tensor's dtype.

    A tensor that two layers share is moved once, so they still share it afterwards.
    """
    if (earlier := _moved.get(id(tensor))) is not None:
        earlier_tensor, earlier_fn, earlier_result = (reference() for reference in earlier)
        if earlier_tensor is tensor and earlier_fn is fn and earlier_result is not None:
            return earlier_result
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    result = fn(bits)
    if result is bits or result.dtype != bits.dtype:
        return tensor.to(result.device)
    result = result.view(tensor.dtype)
    key = id(tensor)
    _moved[key] = (weakref.ref(tensor, lambda _: _moved.pop(key, None)), weakref.ref(fn), weakref.ref(result))
    return result


#: Weak references to each moved tensor that is still alive, to the function that moved it, and to the result.
_moved: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], weakref.ref[Tensor]]] = {}
