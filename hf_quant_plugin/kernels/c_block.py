"""A decoder block for the C code: the fields of `hfq_block` in csrc/hfq.h, in order, and the calls that run it."""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES, CLayer

SILU, GELU_TANH = range(2)
ROUTE_ALL, ROUTE_CHOSEN, ROUTE_SPARSE = range(3)
_PROJECT, _FINISH, _ALL = range(3)

#: Keys or values `[batch, heads, length, width]`: their address, bytes and type, and their first two strides.
States = tuple[int, ...]
_ABSENT = (0, 0, 0)
_NORM_FIELDS, _PROJECTION_FIELDS = 9, 43


def _buffer(tensor: Tensor | None) -> tuple[int, int, int]:
    if tensor is None:
        return _ABSENT
    if type(tensor) not in native.PLAIN_TYPES or tensor.dtype not in FLOAT_TYPES or not tensor.is_cpu:
        raise ValueError("its norms and biases must be float32, bfloat16 or float16 on the CPU")
    if not tensor.is_contiguous():
        raise ValueError("its norms and biases must be contiguous")
    return tensor.data_ptr(), tensor.nbytes, FLOAT_TYPES[tensor.dtype]


def _doubles(*numbers: float) -> tuple[int, ...]:
    if not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("its factors must be plain numbers")
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias`. A LayerNorm centers `x` first."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    bias: Tensor | None = None
    centers: bool = False


@dataclass(frozen=True)
class Projection:
    layout: CLayer
    bias: Tensor | None = None


#: Gate, up and down. Without up, that is the second half of the gate's rows.
Mlp = tuple[Projection | None, Projection | None, Projection | None]


@dataclass(frozen=True)
class Mixture:
    experts: Sequence[Mlp]
    router: Projection
    top_k: int
    routing: int
    #: The threshold of the sparse mixer.
    jitter: float = 0.0
    #: Its sigmoid scales the MLP that all tokens share.
    shared_gate: Projection | None = None


@dataclass(frozen=True)
class BlockLayout:
    """Each half of a block, attention and then MLP, adds `after(branch(before(x))) * residual_factor` to `x`."""

    hidden: int
    heads: int
    cache_heads: int
    width: int
    scale: float
    residual_factor: float
    activation: int
    before: tuple[Norm, Norm]
    after: tuple[Norm | None, Norm | None]
    head_norms: tuple[Norm | None, Norm | None]
    #: Or the first alone, with the rows of all three.
    qkv: tuple[Projection | None, Projection | None, Projection | None]
    output: Projection
    #: Beside a mixture, the MLP that all tokens share.
    mlp: Mlp
    mixture: Mixture | None

    def fields(self) -> list[int]:
        """The whole struct, with the tensors' present addresses. Raises ValueError for a tensor it cannot describe."""
        mixture = self.mixture
        fields = [self.hidden, self.heads, self.cache_heads, self.width, self.activation]
        fields += (len(mixture.experts), mixture.top_k, mixture.routing) if mixture else _ABSENT
        fields += _doubles(self.scale, self.residual_factor, mixture.jitter if mixture else 0)
        for norm in (*self.before, *self.after, *self.head_norms):
            if norm is None:
                fields += [0] * _NORM_FIELDS
            else:
                fields += *_buffer(norm.weight), *_buffer(norm.bias), *_doubles(norm.epsilon, norm.offset), norm.centers
        gates = (mixture.router, mixture.shared_gate) if mixture else (None, None)
        for projection in chain(self.qkv, [self.output], gates, self.mlp, *(mixture.experts if mixture else ())):
            if projection is None:
                fields += [0] * _PROJECTION_FIELDS
            else:
                # The zeros are the fields of `hfq_layer` that the C code derives.
                fields += *projection.layout.fields(), 0, 0, 0, 0, *_buffer(projection.bias)
        return fields


class BlockKernel:
    """Runs a block on `[batch, tokens, hidden]`. A layout that the C code cannot read raises ValueError.

    The layout's tensors must stay where they are. Those of a call are contiguous CPU floats of one dtype.
    """

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout
        self._plan = native.extension.plan_block(native.choose_isa(), array("q", layout.fields()).tobytes())

    def _run(
        self,
        steps: int,
        x: Tensor,
        angles: Sequence[Tensor] = (),
        queries: Tensor | None = None,
        cache: tuple[int, States, States] = (0, (0,) * 5, (0,) * 5),
        mask: Tensor | None = None,
        confirm: Callable[[int], bool] | None = None,
    ) -> Tensor | None:
        (batch, tokens, _), size, kind = x.shape, x.nbytes, FLOAT_TYPES[x.dtype]
        out = x if steps == _PROJECT else torch.empty_like(x)
        length, keys, values = cache
        numbers = steps, batch, tokens, length, angles[0].shape[-1] if angles else 0, torch.get_num_threads()
        buffers = [x.data_ptr(), size, kind, out.data_ptr(), size, kind]
        for tensor in (*(angles or (None, None)), queries, mask):
            buffers += _ABSENT if tensor is None else (tensor.data_ptr(), tensor.nbytes, kind)
        return out if native.extension.run_block(self._plan, confirm, *numbers, *buffers, *keys, *values) else None

    def decode(
        self,
        x: Tensor,
        angles: Sequence[Tensor],
        cache: tuple[int, States, States],
        mask: Tensor | None,
        confirm: Callable[[int], bool] | None,
    ) -> Tensor | None:
        """The whole block for one token in each row, or None if `confirm` refuses an expert that is chosen.

        `cache` is a length, and keys and values of that length whose last token this writes. `mask` is boolean.
        """
        return self._run(_ALL, x, angles, None, cache, mask, confirm)

    def project(self, x: Tensor, angles: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated queries and keys and the values, as `[batch, heads, tokens, width]`."""
        (batch, tokens, _), layout = x.shape, self.layout
        queries = x.new_empty(batch, tokens, layout.heads, layout.width)
        keys, values = (x.new_empty(batch, layout.cache_heads, tokens, layout.width) for _ in range(2))
        key_fields, value_fields = ((*_buffer(states), *states.stride()[:2]) for states in (keys, values))
        self._run(_PROJECT, x, angles, queries, (tokens, key_fields, value_fields))
        return queries.transpose(1, 2), keys, values

    def finish(self, x: Tensor, attended: Tensor) -> Tensor | None:
        """The block's output, given the attention's as `[batch, tokens, heads, width]`."""
        return self._run(_FINISH, x, queries=attended.to(x.dtype).contiguous())
