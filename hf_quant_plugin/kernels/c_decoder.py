"""Running a whole decoder in C, for one new token in each row at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.kernels import c_structs, native
from hf_quant_plugin.kernels.c_block import BlockKernel, Confirm, buffer_of
from hf_quant_plugin.kernels.c_layer import CLayer
from hf_quant_plugin.kernels.c_parts import Norm, Projection, to_struct


class DecoderEnds:
    """What comes before and after a decoder's blocks: its embedding table, its last norm and its head.

    A part that the C code cannot read raises ValueError. The parts' tensors must stay where they are in memory.
    """

    def __init__(
        self, embedding: CLayer, scale: float, norm: Norm | None = None, head: Projection | None = None
    ) -> None:
        self.embedding, self.norm, self.head = embedding, norm, head
        self.width = embedding.columns if head is None else head.layer.rows
        self.struct = c_structs.Decoder(
            hidden=embedding.columns,
            embedding_scale=to_struct("double", scale),
            embedding=to_struct("hfq_layer", embedding),
            norm=to_struct("hfq_gain", norm),
            head=to_struct("hfq_projection", head),
        )


class DecoderKernel:
    """The C kernel of a decoder, planned for `steps` new tokens in each of `batch` rows.

    `memories` has the `c_structs.BlockMemory` of each block, whose tensors the caller keeps alive. `mask` is a
    contiguous boolean `[batch, tokens]`, and ends with the last step's token. What does not fit raises ValueError.
    """

    def __init__(
        self,
        ends: DecoderEnds,
        blocks: Sequence[BlockKernel],
        memories: Sequence[Any],
        mask: Tensor | None,
        batch: int,
        steps: int,
        dtype: torch.dtype,
    ) -> None:
        self._kept = ends, blocks, mask
        self._like = torch.empty(0, dtype=dtype, device="cpu")
        self._shape = batch, 1, ends.width
        fields = ends.struct._replace(batch=batch, steps=steps, mask=buffer_of(mask))
        plans = tuple(block.plan for block in blocks)
        self._plan = native.extension.plan_decoder(native.choose_isa(), fields, plans, tuple(memories))

    def __call__(self, step: int, given: Tensor, confirm: Confirm | None = None) -> Tensor | None:
        """The output of a step as `[batch, 1, width]`, or None if `confirm` refuses an expert.

        `given` is on the CPU, and holds either int64 ids or their embeddings. An id outside the table raises
        ValueError.
        """
        given = given.contiguous()
        out = self._like.new_empty(self._shape)
        source = {"ids" if given.dtype == torch.int64 else "x": buffer_of(given)}
        call = c_structs.DecoderCall(step=step, threads=torch.get_num_threads(), out=buffer_of(out), **source)
        return out if native.extension.run_decoder(self._plan, confirm, call) else None
