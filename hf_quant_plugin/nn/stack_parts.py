"""Reading a stack: the module that holds a model's embedding, blocks, last norm and rotary embedding.

What its `forward` does around the blocks is found by running it with stand-ins for them, which record their arguments.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from hf_quant_plugin.kernels.c_decoder import DecoderEnds, DecoderKernel
from hf_quant_plugin.kernels.c_layer import CLayer, dense_layout, packed_layout
from hf_quant_plugin.kernels.c_parts import Projection
from hf_quant_plugin.nn.block_parts import refuse_foreign_helpers
from hf_quant_plugin.nn.block_run import BLOCK_ARGUMENTS, are_known
from hf_quant_plugin.nn.cache_argument import cache_keyword, given_cache
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.parts import NotFusable, Parts, read_norm, shallow_copy
from hf_quant_plugin.nn.subclasses import original_class

#: A decoder takes texts as long as its model's context, within these limits. The probe's masks are as long, and take
#: 40 bytes for each token.
_LENGTH_LIMITS = (2**15, 2**18)
#: How far beyond that length the probe looks at the masks. With two, a chunk of attention cannot pass for a window.
_PROBED_EXCESS = (37, 1000)
_DIFFERS = "its model does something else between the blocks"


@dataclass(frozen=True)
class StackLayout:
    """What a stack gives its blocks for a new token, and what it does before and after them."""

    ends: DecoderEnds
    dtype: torch.dtype
    #: The longest text that a decoder takes. The probe cannot see a sliding window that is longer.
    max_length: int
    #: For each block, the most keys that a token sees, or 0 if it sees all.
    windows: Sequence[int]
    #: For each block, the further arguments with which the rotary embedding gives its angles.
    rotary_arguments: Sequence[tuple[str, ...]]
    #: Whether positions may have a row for each axis of a video, as in Qwen's models.
    has_axes: bool
    #: Whether `inputs_embeds` go to the first block as they are.
    takes_embeddings: bool
    output_class: Any
    cache_name: str

    def with_head(self, head: Projection) -> DecoderEnds:
        """The stack's ends with a head after them."""
        return DecoderEnds(self.ends.embedding, self.ends.struct.embedding_scale, self.ends.norm, head)

    def output(self, hidden: Tensor, cache: Any) -> Any:
        """The object that the stack's `forward` returns."""
        return self.output_class(last_hidden_state=hidden, **{self.cache_name: cache})


def rotary_positions(positions: Tensor) -> Tensor:
    """The part of a stack's `position_ids` that its rotary embedding reads. The first of four rows is for masks."""
    return positions[1:] if positions.dim() == 3 and len(positions) == 4 else positions


class Recorder(nn.Module):
    """A stand-in for a module, which keeps the arguments of its calls and returns a given result."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((args, kwargs))
        return self.result


def _read_table(stack: nn.Module, table: nn.Module) -> tuple[CLayer, float, torch.dtype]:
    """Read an embedding: its table, the factor by which it or its stack multiplies the rows, and their dtype."""
    if not isinstance(table, nn.Embedding) or table.max_norm is not None:
        raise NotFusable("its embedding is not a plain table")
    with Parts(table) as parts:
        if isinstance(table, PackedEmbedding):
            for name in table._stored_names():
                parts.optional(name)
            layer, dtype = (
                packed_layout(table.scheme, table.stored_tensors(), table.embedding_dim, None),
                table.dense_dtype,
            )
        else:
            weight = parts.take("weight")
            layer, dtype = dense_layout(weight), weight.dtype
        scale = parts.optional("embed_scale")
    return layer, getattr(stack, "embedding_multiplier", 1.0) if scale is None else float(scale.to(dtype)), dtype


def _window_of(mask: Any, padding: Tensor) -> int:
    """The window that a block's mask for one new token applies to the model's `padding` mask, or 0 if it has none."""
    if not isinstance(mask, Tensor) or mask.shape != (len(padding), 1, 1, padding.shape[1]):
        raise NotFusable(_DIFFERS)
    seen = mask[:, 0, 0] if mask.dtype == torch.bool else mask[:, 0, 0] == 0
    window = int(seen[0].count_nonzero())
    if not window or not torch.equal(seen[:, -window:], padding[:, -window:]) or seen[:, :-window].count_nonzero():
        raise NotFusable(_DIFFERS)
    return 0 if window == padding.shape[1] else window


class _Probe:
    """One run of a stack's own `forward` on a new token, with recorders for blocks and a cache without contents."""

    def __init__(self, stack: Any, ends: DecoderEnds, dtype: torch.dtype, length: int, **given: Any) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        shape = len(stack.layers), 2, 1, ends.embedding.columns
        self.results = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").sub(0.4).to(dtype)
        recorders = [Recorder(result.clone()) for result in self.results]
        # A rotary embedding may adapt itself to the positions that it has seen.
        self.rotary = copy.deepcopy(stack.rotary_emb, {id(stack.config): stack.config})
        twin = shallow_copy(stack, {**stack._modules, "layers": nn.ModuleList(recorders), "rotary_emb": self.rotary})
        layer = DynamicLayer()
        layer.update(*self.results.new_zeros(2, 2, 1, 1, 1))
        layer.keys = layer.values = self.results.new_zeros(()).expand(2, 1, length - 1, 1)
        self.cache = DynamicCache()
        self.cache.layers = [layer] * len(recorders)
        self.ids = torch.tensor([[ends.embedding.rows - 1], [ends.embedding.rows // 3]], device="cpu")
        forward = original_class(stack).forward
        try:
            self.output = forward(
                twin, **{"input_ids": self.ids, cache_keyword(forward): self.cache, **given}, use_cache=True
            )
        except Exception:  # The model's own code wants more from its blocks or its cache.
            raise NotFusable(_DIFFERS) from None
        if any(len(recorder.calls) != 1 for recorder in recorders):
            raise NotFusable(_DIFFERS)
        #: The arguments that each block got, by name.
        self.calls = []
        for block, recorder in zip(stack.layers, recorders, strict=True):
            args, kwargs = recorder.calls[0]
            names = (
                [*inspect.signature(original_class(block).forward).parameters][1:]
                if len(args) > 1
                else ["hidden_states"]
            )
            self.calls.append(dict(zip(names, args, strict=False), **kwargs))

    def has_angles(self, positions: Tensor, rotary_arguments: Sequence[tuple[str, ...]]) -> bool:
        """Whether each block got the angles that the rotary embedding gives for these positions."""
        wanted = {
            each: self.rotary(self.results[0], rotary_positions(positions), *each) for each in {*rotary_arguments}
        }
        for call, arguments in zip(self.calls, rotary_arguments, strict=True):
            given = call.get("position_embeddings")
            if type(given) is not tuple or len(given) != 2:
                return False
            pairs = zip(given, wanted[arguments], strict=True)
            if not all(a.shape[1:] == b.shape[1:] and bool((a == b).all()) for a, b in pairs):
                return False
        return True

    def is_a_chain(self, stack: Any, ends: DecoderEnds) -> bool:
        """Whether the embedding, the blocks and the norm each got the result of the one before, and nothing unknown."""
        dtype = self.results.dtype
        table = DecoderEnds(ends.embedding, ends.struct.embedding_scale)
        embedded: Any = DecoderKernel(table, (), (), None, 2, 1, dtype)(0, self.ids)
        first, *later = (call["hidden_states"] for call in self.calls)
        if (first.shape, first.dtype) != (embedded.shape, dtype):
            return False
        return (
            torch.allclose(first, embedded, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
            and all(map(torch.equal, later, self.results))
            and all(are_known(call, BLOCK_ARGUMENTS) and given_cache(call) is self.cache for call in self.calls)
            and [value is self.cache for value in self.output.values()] == [False, True]
            and torch.equal(self.output.last_hidden_state, stack.norm(self.results[-1]))
        )


def _check_positions(stack: Any, layout: StackLayout) -> bool:
    """Whether a stack's blocks get the expected angles without `position_ids`, and with each form that it takes."""
    forms: list[Tensor | None] = [None]
    if layout.has_axes:
        forms += [torch.arange(7, 7 + 2 * rows, device="cpu").view(rows, 2, 1) ** 2 for rows in (3, 4)]
    for positions in forms:
        probe = _Probe(stack, layout.ends, layout.dtype, 6, position_ids=positions)
        implied = torch.tensor([[5]], device="cpu")
        if not probe.has_angles(implied if positions is None else positions, layout.rotary_arguments):
            return False
    return True


def read_stack(stack: Any, attends: Sequence[bool]) -> StackLayout:
    """The layout of a stack, or raise NotFusable. `attends` says of each block whether it has an attention."""
    with Parts(stack) as parts:
        table, norm, rotary, _ = map(parts.take, ("embed_tokens", "norm", "rotary_emb", "layers"))
    refuse_foreign_helpers([stack, table, norm])
    try:
        embedding, scale, dtype = _read_table(stack, table)
        ends = DecoderEnds(embedding, scale, read_norm(norm))
        DecoderKernel(ends, (), (), None, 1, 1, dtype)
    except ValueError as reason:  # The C code checks every size and dtype.
        raise NotFusable(str(reason)) from None
    if ends.norm is None or ends.norm.weight.dtype != dtype:
        raise NotFusable("its parameters have several dtypes")
    rotary_arguments: list[tuple[str, ...]] = [()] * len(attends)
    if "layer_type" in inspect.signature(rotary.forward).parameters and isinstance(
        getattr(rotary, "rope_type", None), dict
    ):
        rotary_arguments = [(kind,) for kind in stack.config.layer_types]
    if len(rotary_arguments) != len(attends):
        raise NotFusable(_DIFFERS)

    positions = torch.tensor([[3], [1000]], device="cpu")
    windows = set()
    context = getattr(stack.config, "max_position_embeddings", None) or _LENGTH_LIMITS[1]
    max_length = min(max(context, _LENGTH_LIMITS[0]), _LENGTH_LIMITS[1])
    for length in (max_length + excess for excess in _PROBED_EXCESS):
        padding = torch.ones(2, length, dtype=torch.bool, device="cpu")
        padding[1, [0, 5, -4, -2]] = False
        probe = _Probe(stack, ends, dtype, length, attention_mask=padding, position_ids=positions)
        if not (probe.is_a_chain(stack, ends) and probe.has_angles(positions, rotary_arguments)):
            raise NotFusable(_DIFFERS)
        masks = [call.get("attention_mask") for call in probe.calls]
        if any(mask is not None for mask, has_attention in zip(masks, attends, strict=True) if not has_attention):
            raise NotFusable(_DIFFERS)
        used = {id(mask): mask for mask, has_attention in zip(masks, attends, strict=True) if has_attention}
        found = {key: _window_of(mask, padding) for key, mask in used.items()}
        windows.add(tuple(found.get(id(mask), 0) for mask in masks))
    has_axes = hasattr(rotary, "mrope_section")
    x = probe.results[0]
    takes_embeddings = torch.equal(
        _Probe(stack, ends, dtype, 6, input_ids=None, inputs_embeds=x.clone()).calls[0]["hidden_states"], x
    )
    output = type(probe.output), [*probe.output][1]
    layout = StackLayout(ends, dtype, max_length, windows.pop(), rotary_arguments, has_axes, takes_embeddings, *output)
    if windows or not _check_positions(stack, layout):
        raise NotFusable(_DIFFERS)
    return layout
