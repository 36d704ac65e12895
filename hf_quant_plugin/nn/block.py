"""Fused decoder blocks on a CPU: a block runs in one C call for a new token, and in two for a prompt.

A block gets a subclass that tries this first. It is read and checked at first use, and again after any change to it.
Whatever the C code cannot serve exactly runs the original `forward`, on the same children and the same cache.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.block_check import check_block
from hf_quant_plugin.nn.block_parts import NotFusable
from hf_quant_plugin.nn.block_run import FusedBlock
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.nn.grouped_experts import has_global_hooks
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.subclasses import fast_function, original_class, set_fast_function
from hf_quant_plugin.nn.watch import SLOT, Watch

#: The status of a block that runs in C. Any other status is the reason why it does not.
FUSED = "fused"
_TOPK = torch._C._VariableFunctions.topk


def _attention_functions() -> tuple[Any, Any]:
    """The present sdpa functions of transformers and of torch, either of which a program may patch."""
    return ALL_ATTENTION_FUNCTIONS["sdpa"], F.scaled_dot_product_attention


@cache
def _warn_once(fault: str) -> None:
    message = f"Decoder blocks are not fused, which is slower, because {fault}. Please report this to hf-quant-plugin."
    warnings.warn(message, FallbackWarning, stacklevel=2)


class _State:
    """The fused version of a block, or the reason why it has none, valid until the block changes."""

    def __init__(self, block: nn.Module) -> None:
        modules = [*block.modules()][1:]
        for module in modules:
            if isinstance(module, PackedLinear):
                module.warm_up()
        # An expert is looked at only when it is chosen.
        experts = [module for module in modules if isinstance(module, Expert)]
        self._experts = [Watch(expert.modules()) for expert in experts]
        routed = {module for expert in experts for module in expert.modules()}
        shells = {module for expert in experts for module in expert._shell.modules()}
        self.watch = Watch([*(module for module in modules if module not in routed), *shells], block)
        self.parameters = [*inspect.signature(original_class(block).forward).parameters][1:]
        self.fused: FusedBlock | None = None
        self.refusal: str | None = None
        self.is_stale = False
        self._sdpa = _attention_functions()

    def is_current(self, block: nn.Module) -> bool:
        """Whether the block is as it was when this state was made. Its experts are left to `confirm`."""
        return not self.is_stale and self.watch.is_current(block) and _attention_functions() == self._sdpa

    def is_observed(self) -> bool:
        """Whether a hook sees one of the block's children, or its routing goes through a patched `topk`.

        Some tools patch `topk` to record or replay the choice of experts.
        """
        is_patched = bool(self._experts) and (torch.topk is not _TOPK or "topk" in vars(Tensor))
        return is_patched or self.watch.has_hooks()

    def confirm(self, expert: int | None) -> bool:
        """Whether the expert of this index is unchanged and has no hooks. None asks about every expert."""
        for watch in self._experts if expert is None else (self._experts[expert],):
            if not watch.is_current():
                self.is_stale = True
            if self.is_stale or watch.has_hooks():
                return False
        return True

    def prepare(self, block: nn.Module) -> FusedBlock | None:
        """The fused version of the block, or None if it cannot be fused. The first call builds and checks it."""
        if self.fused is None and self.refusal is None:
            try:
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    fused = FusedBlock(block)
                    check_block(block)
                self.fused = fused
            except NotFusable as reason:
                self.refusal = str(reason)
            except Exception as error:  # The fault is in this package, and the model's own code still works.
                self.refusal = f"the fused path raised {error!r:.200}"
                _warn_once(self.refusal)
        return self.fused


class _Slot:
    """The holder in which a block keeps its `_State`. A copy or a pickle of the block gets an empty holder."""

    state: _State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()


def _state_of(block: nn.Module) -> _State:
    """The block's `_State`, which is made anew if the block has changed."""
    slot = block.__dict__[SLOT]
    state = slot.state
    if state is None or not state.is_current(block):
        state = slot.state = _State(block)
    return state


def _is_managed(block: nn.Module) -> bool:
    """Whether accelerate or FSDP moves the block's tensors for each call. FSDP shows as a further subclass."""
    return "_hf_hook" in block.__dict__ or fast_function(block) is None


def _forward(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The fast `forward` of a decoder block. It returns None for a call that the block's own code has to run."""
    if is_compiling() or torch.is_grad_enabled() or native.is_traced() or has_global_hooks():
        return None
    x = args[0] if args else kwargs.get("hidden_states")
    if not (isinstance(x, Tensor) and x.is_cpu) or _is_managed(block):
        return None
    state = _state_of(block)
    if state.is_observed():
        return None
    fused = state.fused or state.prepare(block)
    if fused is None:
        return None
    if len(args) > 1:
        named = dict(zip(state.parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            return None
        kwargs = {**named, **kwargs}
    return fused(x, kwargs, state.confirm)


def _status(block: nn.Module) -> str:
    """The block's status: FUSED, or the reason why it is not. An unchecked block is checked now."""
    if not all(tensor.is_cpu for tensor in (*block.parameters(), *block.buffers())) or _is_managed(block):
        return "it is not held on the CPU"
    state = _state_of(block)
    hooked = state.is_observed() or has_global_hooks() or not state.confirm(None)
    if state.is_stale:
        return _status(block)
    if hooked:
        return "a hook sees its children"
    return FUSED if state.prepare(block) else str(state.refusal)


def _block_class(block: nn.Module) -> type[nn.Module]:
    """The block's class in transformers, even if something such as FSDP has subclassed the fused class again."""
    return cast(type[nn.Module], block._unaccelerated)


def _extra_repr(block: nn.Module) -> str:
    status = _status(block)
    lines = _block_class(block).extra_repr(block), FUSED if status == FUSED else f"not fused: {status}"
    return "\n".join(filter(None, lines))


def _apply(block: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    vars(block)[SLOT].state = None  # The state would keep the old tensors alive.
    return _block_class(block)._apply(block, fn, *args, **kwargs)


def is_decoder_block(module: nn.Module) -> bool:
    """Whether a module has the children and arguments of a decoder block that might be fused."""
    has_children = "self_attn" in module._modules and "input_layernorm" in module._modules
    return has_children and "position_embeddings" in inspect.signature(original_class(module).forward).parameters


def set_fused(block: nn.Module, enabled: bool) -> None:
    """Turn fusing on or off for a decoder block. Whether it can be fused is found out at its first use."""
    vars(block).pop(SLOT, None)
    if enabled:
        vars(block)[SLOT] = _Slot()
    set_fast_function(block, _forward if enabled else None, extra_repr=_extra_repr, _apply=_apply)


def block_statuses(model: nn.Module) -> list[str]:
    """The status of each block for which fusing is turned on: FUSED, or the reason why it is not fused."""
    return [_status(module) for module in model.modules() if fast_function(module) is _forward]
