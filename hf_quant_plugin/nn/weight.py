"""What `PackedLinear.weight` returns."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quant_plugin.errors import UnsupportedError

_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex"}
_METADATA |= {"__len__", "__hash__", "get_device"}
_WRITES = {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "div", "pow", "matmul")} | {"__setitem__"}


def refuse_write() -> NoReturn:
    raise UnsupportedError(
        "The weight of a packed layer cannot be changed. Call model.dequantize() first. "
        "An adapter can also stay beside the packed model, unmerged."
    )


class WeightView(Tensor):
    """A read-only dense weight without storage.

    Model code and PEFT ask a Linear's weight for its shape, dtype and device, which cost nothing. The few models that
    compute with it get a copy that lasts for that operation. Writing raises, since it would be lost.
    """

    # Keeps the initialisers of transformers away.
    _is_hf_initialized = True
    _expand: Callable[[], Tensor]

    @staticmethod
    def of(expand: Callable[[], Tensor], shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        view = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(WeightView)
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
        if (in_place and isinstance(first, cls)) or isinstance(kwargs.get("out"), cls):
            refuse_write()
        if name not in _METADATA and attribute in (None, "T", "mT", "H", "mH", "real"):
            args, kwargs = tree_map_only(cls, lambda view: view._expand(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
