"""The read-only view that a packed module returns as its `weight`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quant_plugin.errors import UnsupportedError

#: The methods that read nothing but a tensor's shape, dtype or device.
_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"}
_METADATA |= {"__len__", "__hash__", "get_device"}
#: The attributes for which a view answers as a dense tensor would, though it is built on a sparse one.
_AS_IF_DENSE = {"layout": torch.strided, "is_sparse": False}
_WRITES = {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "div", "pow", "matmul")} | {"__setitem__"}


def refuse_write() -> NoReturn:
    """Raise the error for an attempt to change a packed weight."""
    raise UnsupportedError(
        "The weight of a packed layer cannot be changed. Call model.dequantize() first. "
        "An adapter can also stay beside the packed model, unmerged."
    )


class WeightView(Tensor):
    """A read-only dense weight without storage.

    Model code and PEFT ask a Linear's weight for its shape, dtype and device, which cost nothing. The few models that
    compute with it get a copy that lasts for that operation. Writing raises, since it would be lost.
    """

    # This flag makes the initialisers of transformers skip the tensor.
    _is_hf_initialized = True
    _expand: Callable[[], Tensor]

    @classmethod
    def of(cls, expand: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A view with this shape, dtype and device, which calls `expand` whenever an operation needs its values."""
        # Assigning it to `other.data` cannot be intercepted, but torch refuses a tensor of another layout there.
        view = Tensor._make_subclass(cls, torch.empty(shape, dtype=dtype, device=device, layout=torch.sparse_coo))
        view._expand = expand
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        first = args[0] if args else kwargs.get("tensor")
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return first
        if name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad"):
            return first
        in_place = name in _WRITES or name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        if (in_place and isinstance(first, WeightView)) or isinstance(kwargs.get("out"), WeightView):
            refuse_write()
        if attribute in _AS_IF_DENSE:
            return _AS_IF_DENSE[attribute]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or attribute not in (None, "T", "mT", "H", "mH", "real"):
                return func(*args, **kwargs)
            copies: list[Tensor] = []

            def expand(view: WeightView) -> Tensor:
                copies.append(view._expand())
                return copies[-1]

            args, kwargs = tree_map_only(WeightView, expand, (args, kwargs))
            result = func(*args, **kwargs)
        # `weight[0]` or `weight.T` is a view of the copy, and a write to it would be lost as well.
        return tree_map_only(Tensor, partial(_guard_view, copies), result)


def _guard_view(copies: list[Tensor], result: Tensor) -> Tensor:
    """Make the result of an operation read-only if it is a view of one of the temporary dense `copies`."""
    bases = {id(copy if copy._base is None else copy._base) for copy in copies}
    if result._base is None or id(result._base) not in bases:
        return result
    return WeightView.of(lambda: result, result.shape, result.dtype, result.device)
