"""Fused decoder blocks on a CPU: a block runs in one C call for a new token, and in one or two for a prompt.

A block gets a subclass that tries this first. It is read and checked at first use, and again after any change to it.
Whatever the C code cannot serve exactly runs the original `forward`, on the same children and the same cache.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_plugin.nn import binding, snapshot
from hf_quant_plugin.nn.block_check import check_block
from hf_quant_plugin.nn.block_parts import mixer_of
from hf_quant_plugin.nn.block_run import ConfirmExpert, FusedBlock
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.nn.grouped_experts import has_global_hooks
from hf_quant_plugin.nn.hooks import has_hooks, hook_tables
from hf_quant_plugin.nn.parts import adapter_modules, is_lora, warm_up
from hf_quant_plugin.nn.snapshot import Snapshot
from hf_quant_plugin.nn.subclasses import fast_function, original_class

#: The status of a block that runs in C. Any other status is the reason why it does not.
FUSED = "fused"
_TOPK = torch._C._VariableFunctions.topk


class BlockState:
    """The fused version of a block, or the reason why it has none, with the snapshots that say whether it is current.

    `is_checked` says that the block has passed its check before, and that only its adapters have changed since.
    """

    def __init__(self, block: nn.Module, is_checked: bool = False) -> None:
        modules = [*block.modules()][1:]
        warm_up(modules)
        # A forward call looks at an expert only when it is chosen.
        experts: list[list[Any]] = [[*module.modules()] for module in modules if isinstance(module, Expert)]
        self._experts = [(snapshot.of_modules(expert), hook_tables(expert)) for expert in experts]
        routed = {module for expert in experts for module in expert}
        shells = {module for expert in experts for module in expert[0]._shell.modules()}
        others = [*(module for module in modules if module not in routed), *shells]
        adapters = {module for wrapper in others if is_lora(wrapper) for module in adapter_modules(wrapper)}
        self._own = [*binding.own_objects(block), ALL_ATTENTION_FUNCTIONS["sdpa"]]
        self._children = snapshot.of_modules((module for module in others if module not in adapters), block)
        self._adapters = snapshot.of_modules(adapters) if adapters else None
        self._code = snapshot.of_code([block, *modules, *shells])
        self._hooks = hook_tables(others)
        self._is_checked = is_checked
        self.parameters = [*inspect.signature(original_class(block).forward).parameters][1:]
        self.fused: FusedBlock | None = None
        self.refusal: str | None = None
        self.is_stale = False

    def renewed(self, block: nn.Module, confirmed: set[Snapshot]) -> "BlockState":
        """This state if the block is as it was, and else a new one. The experts are left to `confirm`.

        `confirmed` collects the snapshots that blocks share, so that one pass over a model reads each once.
        """
        own = [*binding.own_objects(block), ALL_ATTENTION_FUNCTIONS["sdpa"]]
        is_same = not self.is_stale and snapshot.are_same(own, self._own) and self._children.holds()
        if not (is_same and (self._code in confirmed or self._code.holds())):
            return BlockState(block)
        confirmed.add(self._code)
        if self._adapters is None or self._adapters.holds():
            return self
        return BlockState(block, self._is_checked)

    def is_observed(self) -> bool:
        """Whether a hook sees one of the block's children, or its routing goes through a patched `topk`.

        Some tools patch `topk` to record or replay the choice of experts.
        """
        is_patched = bool(self._experts) and (torch.topk is not _TOPK or "topk" in vars(Tensor))
        return is_patched or has_hooks(self._hooks)

    @property
    def confirmer(self) -> ConfirmExpert | None:
        """The block's `confirm`, or None if it has no experts."""
        return self.confirm if self._experts else None

    def confirm(self, expert: int | None) -> bool:
        """Whether the expert of this index is unchanged and has no hooks. None asks about every expert."""
        for earlier, hooks in self._experts if expert is None else (self._experts[expert],):
            if not earlier.holds():
                self.is_stale = True
            if self.is_stale or has_hooks(hooks):
                return False
        return True

    def _fuse(self, block: nn.Module) -> FusedBlock:
        fused = FusedBlock(block)
        if not self._is_checked:
            check_block(block)
            self._is_checked = True
        return fused

    def prepare(self, block: nn.Module) -> FusedBlock | None:
        """The fused version of the block, or None if it cannot be fused. The first call builds and checks it."""
        if self.fused is None and self.refusal is None:
            self.fused, self.refusal = binding.attempt(partial(self._fuse, block), "Decoder blocks are not fused")
        return self.fused


def _state_of(block: nn.Module, confirmed: set[Snapshot]) -> BlockState:
    """The block's `BlockState`, which is made anew if the block has changed."""
    slot = binding.slot_of(block)
    state = slot.state
    state = slot.state = BlockState(block) if state is None else state.renewed(block, confirmed)
    return state


def is_fusing(module: nn.Module) -> bool:
    """Whether a module is a decoder block for which fusing is turned on."""
    return fast_function(module) is _forward


def is_known_unfused(block: nn.Module) -> bool:
    """Whether a module was not a fused block at its last call. This is cheap, and the answer may be out of date."""
    return not is_fusing(block) or getattr(binding.slot_of(block).state, "refusal", None) is not None


def bind_block(block: nn.Module, confirmed: set[Snapshot], with_experts: bool = False) -> BlockState | None:
    """The current state of a block that may run in C now, or None. See `BlockState.renewed` for `confirmed`.

    Unless `with_experts` is set, the caller has to confirm the experts that it uses.
    """
    if binding.is_managed(block):
        return None
    state = _state_of(block, confirmed)
    if with_experts and not state.confirm(None):
        return bind_block(block, confirmed, True) if state.is_stale else None
    return None if state.is_observed() or state.prepare(block) is None else state


def _forward(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The fast `forward` of a decoder block. It returns None for a call that the block's own code has to run."""
    if binding.is_watched_by_torch():
        return None
    x = args[0] if args else kwargs.get("hidden_states")
    if not (isinstance(x, Tensor) and x.is_cpu):
        return None
    bound = binding.BOUND.get()
    confirmed = binding.CONFIRMED.get()
    state = bound[block] if block in bound else bind_block(block, set() if confirmed is None else confirmed)
    if state is None or state.fused is None:
        return None
    if len(args) > 1:
        named = dict(zip(state.parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            return None
        kwargs = {**named, **kwargs}
    return state.fused(x, kwargs, None if block in bound else state.confirmer)


def _status(block: nn.Module) -> str:
    """The block's status: FUSED, or the reason why it is not. An unchecked block is checked now."""
    if not all(tensor.is_cpu for tensor in (*block.parameters(), *block.buffers())) or binding.is_managed(block):
        return "it is not held on the CPU"
    if not has_global_hooks() and bind_block(block, set(), with_experts=True):
        return FUSED
    state = _state_of(block, set())
    is_hooked = has_global_hooks() or state.is_observed() or not state.confirm(None)
    return "a hook sees its children" if is_hooked else str(state.refusal)


def _extra_repr(block: Any) -> str:
    status = _status(block)
    # FSDP may have subclassed the fused class again, so the original is not simply the base class.
    lines = block._unaccelerated.extra_repr(block), FUSED if status == FUSED else f"not fused: {status}"
    return "\n".join(filter(None, lines))


def is_decoder_block(module: nn.Module) -> bool:
    """Whether a module has the children and arguments of a decoder block that might be fused."""
    has_children = mixer_of(module) is not None and "input_layernorm" in module._modules
    return has_children and "position_embeddings" in inspect.signature(original_class(module).forward).parameters


def set_fused(block: nn.Module, enabled: bool) -> None:
    """Turn fusing on or off for a decoder block. Whether it can be fused is found out at its first use."""
    binding.set_planned(block, _forward if enabled else None, extra_repr=_extra_repr)


def block_statuses(model: nn.Module) -> list[str]:
    """The status of each block for which fusing is turned on: FUSED, or the reason why it is not fused."""
    return [_status(module) for module in model.modules() if is_fusing(module)]
