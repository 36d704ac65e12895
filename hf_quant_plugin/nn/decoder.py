"""A whole decoder on a CPU: a new token goes through the embedding, all blocks and the last norm in one C call.

The stack, which is the module that holds those, gets a subclass that tries this first. A forward call binds a `Decoder`
for itself, and `generate` binds one for all its tokens. Any other call runs the stack's own code, in which each block
that is fused still runs in C.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from hf_quant_plugin.kernels.c_block import buffer_of
from hf_quant_plugin.kernels.c_decoder import DecoderEnds, DecoderKernel
from hf_quant_plugin.kernels.c_structs import BlockMemory
from hf_quant_plugin.nn import binding, cache_buffer, snapshot
from hf_quant_plugin.nn.block import BlockState, bind_block, is_decoder_block, is_known_unfused
from hf_quant_plugin.nn.block_run import Angles, FusedBlock, are_known
from hf_quant_plugin.nn.cache_argument import MODEL_CACHE_ARGUMENTS, given_cache
from hf_quant_plugin.nn.cache_buffer import CacheBuffer
from hf_quant_plugin.nn.cache_recurrent import RecurrentStates
from hf_quant_plugin.nn.hooks import has_hooks, hook_tables
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.snapshot import Snapshot
from hf_quant_plugin.nn.stack_parts import StackLayout, read_stack, rotary_positions
from hf_quant_plugin.nn.subclasses import fast_function, original_class

#: The arguments of a stack that a decoder reads, or that do not change its result for one token.
STACK_ARGUMENTS = frozenset(
    {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"}
    | {*MODEL_CACHE_ARGUMENTS}
)
#: The kinds of rotary embedding whose angles depend on nothing but the position.
_FIXED_ROTARY = {"default", "linear", "llama3", "yarn", "proportional"}
_FAULT = "A new token takes a call for each block"


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu


def takes_arguments(config: Any, arguments: dict[str, Any]) -> bool:
    """Whether the arguments of a call of a stack with this config ask for nothing that a decoder does not do."""
    cache, mask = given_cache(arguments), arguments.get("attention_mask")
    if not are_known(arguments, STACK_ARGUMENTS) or type(cache) is not DynamicCache:
        return False
    if not cache_buffer.is_stock_cache(cache) or not (mask is None or (_is_plain(mask) and mask.dim() == 2)):
        return False
    wanted = (
        getattr(config, name, False) if arguments.get(name) is None else arguments[name]
        for name in ("use_cache", "return_dict")
    )
    return all(wanted)


class Run:
    """Consecutive new tokens of a decoder. Each goes into the cache's memory at once, and `close` tells the cache."""

    def __init__(self, decoder: "Decoder", ends: DecoderEnds, batch: int, steps: int) -> None:
        self.steps = steps
        self.done = 0
        self._decoder, self._ends, self._batch = decoder, ends, batch
        self._buffers: list[tuple[Any, CacheBuffer, CacheBuffer]] = []
        self._recurrent: list[RecurrentStates] = []
        self._angles: dict[Any, Angles] = {}

    def _angles_of(self, fused: FusedBlock, positions: Tensor, arguments: tuple[str, ...]) -> Angles:
        """A block's cosines and sines, as `[steps, batch or 1, rotated]`."""
        key = arguments, fused.has_sinks
        if key not in self._angles:
            like = torch.empty(self._batch, 1, 0, dtype=fused.dtype, device="cpu")
            cos, sin = self._decoder.rotary(like, positions, *arguments)
            self._angles[key] = fused.whole_angles(cos.transpose(0, 1), sin.transpose(0, 1))
        return self._angles[key]

    def _memory_of(self, index: int, fused: FusedBlock, cache: Any, seen: int, positions: Tensor) -> Any:
        """A block's `hfq_block_memory`, or None if its layer of the cache cannot be updated in place."""
        if (delta := fused.layout.delta) is not None:
            states = RecurrentStates.of(cache, fused.index, delta, self._batch, fused.dtype)
            if states is None or states.are_new:
                return None
            self._recurrent.append(states)
            return BlockMemory(conv_state=buffer_of(states.tensors[0]), delta_state=buffer_of(states.tensors[1]))
        layer: Any = cache_buffer.stock_layer(cache, fused.index)
        cached = 0 if layer is None else fused.cached_length(layer, self._batch)
        if not cached:
            return None
        window = self._decoder.layout.windows[index]
        if type(layer) is not DynamicLayer:
            window = min(window or layer.sliding_window, layer.sliding_window)
        if cached != (seen if type(layer) is DynamicLayer else min(seen, layer.sliding_window - 1)):
            return None
        cos, sin = self._angles_of(fused, positions, self._decoder.layout.rotary_arguments[index])
        keys, values = CacheBuffer.reserve(layer.keys, self.steps), CacheBuffer.reserve(layer.values, self.steps)
        self._buffers.append((layer, keys, values))
        return BlockMemory(
            cached=cached,
            window=window,
            rotated=cos.shape[-1],
            cosines=buffer_of(cos),
            sines=buffer_of(sin),
            keys=keys.to_struct(),
            values=values.to_struct(),
        )

    def plan(self, cache: Any, seen: int, mask: Tensor | None, positions: Tensor) -> bool:
        """Plan the steps after the `seen` tokens of a cache, and return whether the C code can take that cache."""
        blocks = self._decoder.blocks
        memories = []
        for index, fused in enumerate(blocks):
            if (memory := self._memory_of(index, fused, cache, seen, positions)) is None:
                return False
            memories.append(memory)
        kernels = [fused.kernel for fused in blocks]
        dtype = self._decoder.layout.dtype
        self._kernel = DecoderKernel(self._ends, kernels, memories, mask, self._batch, self.steps, dtype)
        return True

    def step(self, given: Tensor) -> Tensor | None:
        """The output for the next ids or embeddings, or None if an expert has changed. The cache is then untouched."""
        confirm = self._decoder.confirm
        copies = [] if confirm is None else [states.copies() for states in self._recurrent]
        output = self._kernel(self.done, given, confirm)
        if output is not None:
            self.done += 1
        elif copies:
            for states, earlier in zip(self._recurrent, copies, strict=True):
                states.restore(earlier)
        return output

    def close(self) -> None:
        """Extend the cache by the tokens that have been run. Call this once."""
        for layer, keys, values in self._buffers:
            cache_buffer.commit(layer, keys, values, self.done)
        for states in self._recurrent:
            states.commit(self.done)


class Decoder:
    """A stack whose parts have all been confirmed to run in C, for as long as the caller knows them to be unchanged.

    Unless `with_experts` says that the experts have been confirmed too, each is confirmed when a token chooses it.
    """

    def __init__(self, stack: Any, state: "_StackState", blocks: Sequence[BlockState], with_experts: bool) -> None:
        self.layout = cast(StackLayout, state.layout)
        self.rotary = stack.rotary_emb
        self.blocks = [cast(FusedBlock, block.fused) for block in blocks]
        self._kept = state, blocks  # Their snapshots keep the memory of the weights alive.
        is_lazy = not with_experts and any(block.confirmer for block in blocks)
        self.confirm = (lambda index, expert: blocks[index].confirm(expert)) if is_lazy else None

    @property
    def has_fixed_angles(self) -> bool:
        """Whether the angles of later positions can be computed ahead."""
        kinds = getattr(self.rotary, "rope_type", None)
        is_fixed = _FIXED_ROTARY.issuperset(kinds.values() if isinstance(kinds, dict) else [kinds])
        return is_fixed and is_known_code(self.rotary.forward)

    def _read_positions(self, given: Any, batch: int, seen: int, steps: int) -> Tensor | None:
        """The positions of the steps as the rotary embedding takes them, or None if the first is not one per row."""
        if given is None:
            return torch.arange(seen, seen + steps, device="cpu")[None]
        if not _is_plain(given) or given.shape[-2:] not in ((1, 1), (batch, 1)):
            return None
        if given.dim() != 2 and not (self.layout.has_axes and given.shape[:-2] in ((3,), (4,))):
            return None
        return rotary_positions(given if steps == 1 else given + torch.arange(steps, device="cpu"))

    def begin(self, cache: Any, mask: Any, positions: Any, batch: int, steps: int, ends: DecoderEnds) -> Run | None:
        """A run of `steps` new tokens, or None if the stack's own code has to run the first.

        `mask` and `positions` are the stack's arguments for the first token. The others follow it, and are not padding.
        """
        seen = int(cache.get_seq_length())
        positions = self._read_positions(positions, batch, seen, steps)
        is_faster = all(block.is_faster_for(batch) for block in self.blocks)
        if positions is None or not 0 < seen <= self.layout.max_length or not is_faster:
            return None
        if mask is not None:
            # A token that may not even see itself gets what the attention function makes of that.
            if mask.shape != (batch, seen + 1) or not mask[:, -1].all():
                return None
            mask = mask.bool()
            mask = None if mask.all() else torch.cat([mask, mask.new_ones(batch, steps - 1)], 1).contiguous()
        run = Run(self, ends, batch, steps)
        is_planned, _ = binding.attempt(partial(run.plan, cache, seen, mask, positions), _FAULT)
        return run if is_planned else None

    def forward(self, given: Tensor, arguments: dict[str, Any]) -> Any:
        """The stack's output for one id or embedding in each row, or None if its own code has to run the call."""
        table = self.layout.ends.embedding
        if given.dim() == 2:
            given = given.long()
            if not all(0 <= token < table.rows for token in given.view(-1).tolist()):
                return None
        elif given.dtype != self.layout.dtype or given.shape[2] != table.columns or not self.layout.takes_embeddings:
            return None
        cache, mask, positions = given_cache(arguments), arguments.get("attention_mask"), arguments.get("position_ids")
        run = self.begin(cache, mask, positions, len(given), 1, self.layout.ends)
        if run is None:
            return None
        hidden, _ = binding.attempt(partial(run.step, given), _FAULT)
        run.close()
        return None if hidden is None else self.layout.output(hidden, cache)


class _StackState:
    """The layout of a stack, or the reason why it has none. It keeps no block alive."""

    def __init__(self, stack: Any, attends: list[bool]) -> None:
        ends = [*stack.embed_tokens.modules(), *stack.norm.modules()]
        self._own, self._attends = binding.own_objects(stack), attends
        self._children, self._code = snapshot.of_modules(ends, stack), snapshot.of_code([stack, *ends])
        # The scale of an embedding is the one tensor whose value is read only once.
        self._scale = float(stack.embed_tokens._buffers.get("embed_scale", 1.0))
        self.layout, self.refusal = binding.attempt(partial(read_stack, stack, attends), _FAULT)

    def is_current(self, stack: Any, attends: list[bool]) -> bool:
        """Whether the stack is as it was, apart from its blocks and its rotary embedding."""
        is_same = attends == self._attends and snapshot.are_same(binding.own_objects(stack), self._own)
        is_same = is_same and self._children.holds() and self._code.holds()
        return is_same and self._scale == float(stack.embed_tokens._buffers.get("embed_scale", 1.0))


def _wants_outputs(config: Any) -> bool:
    """Whether a config asks for more outputs than the last hidden state."""
    return any(getattr(config, f"output_{name}", False) for name in ("hidden_states", "attentions", "router_logits"))


def bind_decoder(stack: Any, bound: Any = None) -> Decoder | None:
    """The decoder of a stack as it is now, or None if a part of it cannot run in C, or something would miss a call.

    `bound` may map each block to what `bind_block` has just returned for it, with its experts.
    """
    if fast_function(stack) is not _forward or binding.is_managed(stack) or not _has_parts(stack):
        return None
    blocks = [*stack.layers]
    # This is asked first so that a block that binds itself afterwards is not confirmed twice.
    if not blocks or any(map(is_known_unfused, blocks)) or _wants_outputs(stack.config):
        return None
    slot = binding.slot_of(stack)
    attends = ["self_attn" in block._modules for block in blocks]
    called = [*blocks, stack.embed_tokens, stack.norm, stack.rotary_emb]
    if has_hooks(hook_tables(called)) or any("forward" in vars(module) for module in called):
        return None
    state = slot.state
    if state is None or not state.is_current(stack, attends):
        state = slot.state = _StackState(stack, attends)
    if state.layout is None:
        return None
    confirmed: set[Snapshot] = set()
    states: list[Any] = [bind_block(block, confirmed) if bound is None else bound.get(block) for block in blocks]
    if not all(each and each.fused.stands_alone and each.fused.dtype == state.layout.dtype for each in states):
        return None
    # Blocks that share a layer of the cache would each have to see the token that the other has added.
    if len({each.fused.index for each in states}) < len(states):
        return None
    return Decoder(stack, state, states, bound is not None)


def _decode(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The output of a stack for a call that is one new token in each row, or None if its own code has to run it."""
    if len(args) > 1 or (args and "input_ids" in kwargs):
        return None
    ids, embeddings = args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    given: Any = embeddings if ids is None else ids
    if (ids is None) == (embeddings is None) or not _is_plain(given) or not takes_arguments(stack.config, kwargs):
        return None
    if given.dim() != (3 if ids is None else 2) or given.shape[1] != 1 or not given.numel():
        return None
    if ids is not None and ids.dtype not in (torch.int64, torch.int32):
        return None
    bound = binding.BOUND.get()
    decoder = bound[stack] if stack in bound else bind_decoder(stack)
    return None if decoder is None else decoder.forward(given, kwargs)


def _forward(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The fast `forward` of a stack. It returns None if torch has to see the call, which then runs as without it."""
    if binding.is_watched_by_torch():
        return None
    if (output := _decode(stack, args, kwargs)) is not None:
        return output
    token = binding.CONFIRMED.set(set())
    try:
        return stack._unaccelerated.forward(stack, *args, **kwargs)
    finally:
        binding.CONFIRMED.reset(token)


def _has_parts(module: nn.Module) -> bool:
    children = module._modules
    has_ends = all(children.get(name) is not None for name in ("embed_tokens", "norm", "rotary_emb"))
    return has_ends and type(children.get("layers")) is nn.ModuleList and "config" in vars(module)


def is_stack(module: nn.Module) -> bool:
    """Whether a module has the children of a stack that might run as a decoder."""
    is_candidate = _has_parts(module) and is_known_code(original_class(module).forward)
    return is_candidate and any(map(is_decoder_block, module.get_submodule("layers").children()))


def set_decoder(stack: nn.Module, enabled: bool) -> None:
    """Turn the decoder on or off for a stack. Whether it can run as one is found out at its first new token."""
    binding.set_planned(stack, _forward if enabled else None)
