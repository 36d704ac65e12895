"""Describing a decoder block to the C code, as the struct `hfq_block` of csrc/structs.h, and running it there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from hf_quant_plugin.kernels import c_structs, native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES, CLayer
from hf_quant_plugin.kernels.c_structs import CONSTANTS, BlockCall, Buffer

#: The C code's names for the activation functions of a gated MLP.
Activation = Literal["SILU", "GELU_TANH"]
#: The C code's names for the weights of the chosen experts: a softmax over all experts or over the chosen ones, or
#: PhiMoE's sparse mixer.
Routing = Literal["ROUTE_ALL", "ROUTE_CHOSEN", "ROUTE_SPARSE"]


def _buffer(tensor: Tensor | None) -> Buffer | None:
    """A norm's weight or a bias as the C code takes it. Raises ValueError for a tensor that C cannot read."""
    if tensor is None:
        return None
    if type(tensor) not in native.PLAIN_TYPES or tensor.dtype not in FLOAT_TYPES or not tensor.is_cpu:
        raise ValueError("its norms and biases must be float32, bfloat16 or float16 on the CPU")
    if not tensor.is_contiguous():
        raise ValueError("its norms and biases must be contiguous")
    return tensor.data_ptr(), tensor.nbytes, FLOAT_TYPES[tensor.dtype]


def _plain_number(number: object) -> float:
    """Return a Python number as it is. A tensor raises ValueError, since it could change after it was read."""
    if not isinstance(number, int | float):
        raise ValueError("its factors must be plain numbers")
    return number


@dataclass(frozen=True)
class Norm:
    """A norm that computes `x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    bias: Tensor | None = None
    #: Whether the mean is subtracted from `x` first, as in a LayerNorm.
    centers: bool = False


@dataclass(frozen=True)
class Projection:
    """A Linear of a decoder block, packed or dense, with its bias."""

    layout: CLayer
    bias: Tensor | None = None


#: The gate, up and down projections of an MLP. If up is None, it is the second half of the gate's rows.
Mlp = tuple[Projection | None, Projection | None, Projection | None]


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, with its router."""

    experts: Sequence[Mlp]
    router: Projection
    top_k: int
    routing: Routing
    #: The threshold of PhiMoE's sparse mixer.
    jitter: float = 0.0
    #: The projection whose sigmoid scales the MLP that all tokens share.
    shared_gate: Projection | None = None


@dataclass(frozen=True)
class BlockLayout:
    """The sizes and the parts of a decoder block.

    Each half of the block, attention and then MLP, adds `after(branch(before(x))) * residual_factor` to `x`.
    """

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    residual_factor: float
    activation: Activation
    before: tuple[Norm, Norm]
    after: tuple[Norm | None, Norm | None]
    #: The norms of each head's query and key.
    head_norms: tuple[Norm | None, Norm | None]
    #: The query, key and value projections. A joined projection is the first, and the others are None.
    qkv: tuple[Projection | None, Projection | None, Projection | None]
    output: Projection
    #: The block's MLP. In a mixture of experts, this is the MLP that all tokens share.
    mlp: Mlp
    mixture: Mixture | None


def _norm_struct(norm: Norm | None) -> Any:
    if norm is None:
        return None
    return c_structs.Gain(
        weight=_buffer(norm.weight),
        bias=_buffer(norm.bias),
        epsilon=_plain_number(norm.epsilon),
        offset=_plain_number(norm.offset),
        centers=norm.centers,
    )


def _projection_struct(projection: Projection | None) -> Any:
    if projection is None:
        return None
    return c_structs.Projection(layer=projection.layout.to_struct(), bias=_buffer(projection.bias))


def _mlp_struct(mlp: Mlp) -> Any:
    gate, up, down = map(_projection_struct, mlp)
    return c_structs.Mlp(gate=gate, up=up, down=down)


def _block_structs(layout: BlockLayout) -> tuple[Any, tuple[Any, ...]]:
    """The `hfq_block` of a layout and the `hfq_mlp` of each expert, with the tensors' present addresses."""
    block = c_structs.Block(
        hidden=layout.hidden,
        heads=layout.heads,
        kv_heads=layout.kv_heads,
        head_dim=layout.head_dim,
        activation=CONSTANTS[layout.activation],
        scale=_plain_number(layout.scale),
        residual_factor=_plain_number(layout.residual_factor),
        before=tuple(map(_norm_struct, layout.before)),
        after=tuple(map(_norm_struct, layout.after)),
        head_norms=tuple(map(_norm_struct, layout.head_norms)),
        qkv=tuple(map(_projection_struct, layout.qkv)),
        output=_projection_struct(layout.output),
        mlp=_mlp_struct(layout.mlp),
    )
    mixture = layout.mixture
    if mixture is None:
        return block, ()
    block = block._replace(
        expert_count=len(mixture.experts),
        top_k=mixture.top_k,
        routing=CONSTANTS[mixture.routing],
        jitter=_plain_number(mixture.jitter),
        router=_projection_struct(mixture.router),
        shared_gate=_projection_struct(mixture.shared_gate),
    )
    return block, tuple(map(_mlp_struct, mixture.experts))


class BlockKernel:
    """The C kernel of one decoder block, which takes `[batch, tokens, hidden]`.

    A layout that the C code cannot read raises ValueError. The layout's tensors must stay where they are in memory.
    The tensors of a call must be contiguous floats of one dtype on the CPU.
    """

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout
        self._plan = native.extension.plan_block(native.choose_isa(), *_block_structs(layout))

    def _run(
        self,
        steps: str,
        x: Tensor,
        out: Tensor,
        angles: Sequence[Tensor] = (),
        queries: Tensor | None = None,
        length: int = 0,
        keys: Any = None,
        values: Any = None,
        mask: Tensor | None = None,
        confirm: Callable[[int], bool] | None = None,
    ) -> bool:
        """Fill in an `hfq_block_call` and run it. Returns False if `confirm` has refused an expert."""
        batch, tokens, _ = x.shape
        kind = FLOAT_TYPES[x.dtype]
        size = x.nbytes
        rotated = cosines = sines = None
        if angles:
            cos, sin = angles
            rotated = cos.shape[-1]
            cosines = cos.data_ptr(), cos.nbytes, kind
            sines = sin.data_ptr(), sin.nbytes, kind
        call = BlockCall(
            steps=CONSTANTS[steps],
            batch=batch,
            tokens=tokens,
            length=length,
            rotated=rotated,
            threads=torch.get_num_threads(),
            x=(x.data_ptr(), size, kind),
            out=(out.data_ptr(), size, kind),
            cosines=cosines,
            sines=sines,
            queries=None if queries is None else (queries.data_ptr(), queries.nbytes, kind),
            mask=None if mask is None else (mask.data_ptr(), mask.nbytes, kind),
            keys=keys,
            values=values,
        )
        return native.extension.run_block(self._plan, confirm, call)

    def decode(
        self,
        x: Tensor,
        angles: Sequence[Tensor],
        length: int,
        keys: Any,
        values: Any,
        mask: Tensor | None,
        confirm: Callable[[int], bool] | None,
    ) -> Tensor | None:
        """The block's output for one new token in each row, or None if `confirm` refuses a chosen expert.

        `angles` are the cosines and sines of the rotary embedding. `keys` and `values` are the `c_structs.States` of a
        cache of `length` tokens, the last of which this call writes. `mask` is boolean.
        """
        out = torch.empty_like(x)
        return out if self._run("STEP_ALL", x, out, angles, None, length, keys, values, mask, confirm) else None

    def project(self, x: Tensor, angles: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated queries, the rotated keys and the values of `x`, each `[batch, heads, tokens, head_dim]`."""
        batch, tokens, _ = x.shape
        layout = self.layout
        queries = x.new_empty(batch, tokens, layout.heads, layout.head_dim)
        keys = x.new_empty(batch, layout.kv_heads, tokens, layout.head_dim)
        values = torch.empty_like(keys)
        states = [c_structs.States(buffer=_buffer(tensor), strides=tensor.stride()[:2]) for tensor in (keys, values)]
        self._run("STEP_PROJECT", x, x, angles, queries, tokens, *states)
        return queries.transpose(1, 2), keys, values

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The block's output, given its input and the attention's result as `[batch, tokens, heads, head_dim]`."""
        out = torch.empty_like(x)
        self._run("STEP_FINISH", x, out, queries=attended.to(x.dtype).contiguous())
        return out
