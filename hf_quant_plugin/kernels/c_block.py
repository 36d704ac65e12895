"""Running a decoder block in C."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES
from hf_quant_plugin.kernels.c_parts import BlockLayout, SelfAttention, to_struct
from hf_quant_plugin.kernels.c_structs import CONSTANTS, BlockCall, Buffer, States

#: A function that says whether an expert may still be read. It gets the index of a block in the call, and the expert's.
Confirm = Callable[[int, int], bool]


def buffer_of(tensor: Tensor | None) -> Buffer | None:
    """A contiguous tensor on the CPU as the C code takes it. The type of one that holds no floats is not told."""
    return None if tensor is None else (tensor.data_ptr(), tensor.nbytes, FLOAT_TYPES.get(tensor.dtype, -1))


class Heads(NamedTuple):
    """A block's rotated queries and keys, and its values, each `[batch, heads, tokens, head_dim]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    #: The gates of the attention's results, if it has any.
    gates: Tensor | None


class BlockKernel:
    """The C kernel of one decoder block, which takes `[batch, tokens, hidden]`.

    A layout that the C code cannot read raises ValueError. The layout's tensors must stay where they are in memory.
    The tensors of a call must be contiguous and on the CPU, and its floats of one dtype.
    """

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout
        experts = tuple(to_struct("hfq_mlp", mlp) for mlp in layout.mixture.experts) if layout.mixture else ()
        self.plan = native.extension.plan_block(native.choose_isa(), to_struct("hfq_block", layout), experts)

    def _run(
        self, steps: str, x: Tensor, angles: Sequence[Tensor] = (), confirm: Confirm | None = None, **fields: Any
    ) -> Tensor | None:
        """Run an `hfq_block_call` with these further fields. Returns its output, or None if `confirm` has refused."""
        batch, tokens, _ = x.shape
        out = x if steps == "STEP_PROJECT" else torch.empty_like(x)
        if angles:
            fields.update(rotated=angles[0].shape[-1], cosines=buffer_of(angles[0]), sines=buffer_of(angles[1]))
        call = BlockCall(
            steps=CONSTANTS[steps],
            batch=batch,
            tokens=tokens,
            threads=torch.get_num_threads(),
            x=buffer_of(x),
            out=buffer_of(out),
            **fields,
        )
        return out if native.extension.run_block(self.plan, confirm, call) else None

    def decode(
        self,
        x: Tensor,
        angles: Sequence[Tensor],
        length: int,
        states: Sequence[Any],
        mask: Tensor | None,
        layer_input: Tensor | None,
        confirm: Confirm | None,
    ) -> Tensor | None:
        """The output of a block with attention for one new token in each row, or None if `confirm` refuses an expert.

        `angles` are the cosines and sines of the rotary embedding. `states` are the `c_structs.States` of the keys and
        values of `length` tokens, the last of which this call writes. `mask` is boolean.
        """
        keys, values = states
        given = {"mask": buffer_of(mask), "layer_input": buffer_of(layer_input)}
        return self._run("STEP_ALL", x, angles, confirm, length=length, keys=keys, values=values, **given)

    def recur(self, x: Tensor, states: Sequence[Tensor], mask: Tensor | None, confirm: Confirm | None) -> Tensor | None:
        """The output of a block with a delta rule, or None if `confirm` refuses an expert.

        `states` are those of the convolution and of the rule, and are updated either way. `mask` is boolean.
        """
        conv, delta = map(buffer_of, states)
        return self._run("STEP_ALL", x, (), confirm, conv_state=conv, delta_state=delta, mask=buffer_of(mask))

    def project(self, x: Tensor, angles: Sequence[Tensor]) -> Heads:
        """The inputs of the block's attention. Keys and values are empty if the block reads another block's."""
        batch, tokens, _ = x.shape
        attention = cast(SelfAttention, self.layout.attention)
        queries = x.new_empty(batch, tokens, attention.heads, attention.head_dim)
        gates = torch.empty_like(queries) if attention.is_gated else None
        kv_heads = 0 if attention.form == "QKV_QUERIES_ONLY" else attention.kv_heads
        keys = x.new_empty(batch, kv_heads, tokens, attention.head_dim)
        values = torch.empty_like(keys)
        self._run(
            "STEP_PROJECT",
            x,
            angles,
            length=tokens,
            queries=buffer_of(queries),
            gates=buffer_of(gates),
            keys=States(buffer=buffer_of(keys), strides=keys.stride()[:2]),
            values=States(buffer=buffer_of(values), strides=values.stride()[:2]),
        )
        return Heads(queries.transpose(1, 2), keys, values, gates)

    def finish(self, x: Tensor, attended: Tensor, gates: Tensor | None, layer_input: Tensor | None) -> Tensor | None:
        """The block's output, given its input and the attention's result as `[batch, tokens, heads, head_dim]`."""
        attended = attended.to(x.dtype).contiguous()
        given = {"queries": attended, "gates": gates, "layer_input": layer_input}
        return self._run("STEP_FINISH", x, (), None, **{name: buffer_of(tensor) for name, tensor in given.items()})
