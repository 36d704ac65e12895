"""What fused blocks and decoders share: keeping a plan until its module changes, and binding it for a `generate`."""

import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.grouped_experts import has_global_hooks
from hf_quant_plugin.nn.parts import NotFusable
from hf_quant_plugin.nn.subclasses import Fast, fast_function, set_fast_function

#: The attribute in which a block or a decoder keeps its `Slot`.
_SLOT = "_fused_block"
#: The plans that `generate` has already confirmed, by their modules. It is set only while `generate` calls the model.
BOUND: ContextVar[Mapping[nn.Module, Any]] = ContextVar("bound", default=MappingProxyType({}))
#: The snapshots that blocks share and that the present forward call has found to hold, if a stack has begun it.
CONFIRMED: ContextVar[set[Any] | None] = ContextVar("confirmed", default=None)
_Plan = TypeVar("_Plan")


class Slot:
    """The holder in which a module keeps its plan. A copy or a pickle of the module gets an empty holder."""

    state: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, ()


def slot_of(module: nn.Module) -> Slot:
    """The holder of a module that `set_planned` has given a fast `forward`."""
    return vars(module).get(_SLOT) or vars(module).setdefault(_SLOT, Slot())


def own_objects(module: nn.Module) -> list[Any]:
    """A module's attributes and children, which its plan can keep without keeping the module alive."""
    attributes = vars(module).copy()
    attributes.pop(_SLOT, None)
    return [*attributes.values(), *module._modules.values()]


def _apply(module: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    slot_of(module).state = None  # The plan would keep the old tensors alive.
    return module._unaccelerated._apply(module, fn, *args, **kwargs)


def set_planned(module: nn.Module, fast: Fast | None, **members: Any) -> None:
    """Give a module a fast `forward` that keeps a plan, or with None take it away. Any earlier plan is dropped."""
    vars(module).pop(_SLOT, None)
    set_fast_function(module, fast, _apply=_apply, **members)


def is_managed(module: nn.Module) -> bool:
    """Whether accelerate or FSDP moves a module's tensors for each call. FSDP shows as a further subclass."""
    return "_hf_hook" in module.__dict__ or fast_function(module) is None


def is_watched_by_torch() -> bool:
    """Whether torch has to see the operators or the modules of this call."""
    if is_compiling() or torch.is_grad_enabled():
        return True
    return native.is_traced() or has_global_hooks() or torch.is_autocast_enabled("cpu")


@cache
def _warn_once(what: str, fault: str) -> None:
    message = f"{what}, which is slower, because {fault}. Please report this to hf-quant-plugin."
    warnings.warn(message, FallbackWarning, stacklevel=2)


def attempt(make: Callable[[], _Plan], what: str) -> tuple[_Plan | None, str | None]:
    """Return a plan and None, or else None and the reason why there is none.

    A fault of this package also warns, with a message that begins with `what`.
    """
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return make(), None
    except NotFusable as reason:
        return None, str(reason)
    except Exception as error:  # The model's own code still works.
        fault = f"the fused path raised {error!r:.200}"
        _warn_once(what, fault)
        return None, fault
