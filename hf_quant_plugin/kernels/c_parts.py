"""Describing the parts of a decoder to the C code.

Each class here stands for a struct of csrc/block_structs.h, which explains the fields, and has their names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from hf_quant_plugin.kernels import c_structs, native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES, CLayer
from hf_quant_plugin.kernels.c_structs import CONSTANTS, LAYOUTS, Buffer

Routing = Literal["ROUTE_ALL", "ROUTE_CHOSEN", "ROUTE_SPARSE"]
QkvForm = Literal["QKV_SEPARATE", "QKV_JOINED", "QKV_KEYS_AS_VALUES", "QKV_QUERIES_ONLY"]


@dataclass(frozen=True)
class Norm:
    """A norm that computes `x / sqrt(mean(x * x) + epsilon) * (weight + offset) + bias`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    bias: Tensor | None = None
    centers: bool = False
    sums: bool = False
    #: False for a norm without a weight, for which `weight` holds ones.
    is_learned: bool = True


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scale * up @ down @ x` to the output of a Linear."""

    rank: int
    scale: float
    down: Tensor
    up: Tensor


class Projection(NamedTuple):
    """A Linear, packed or dense, with its bias and its active adapters."""

    layer: CLayer
    bias: Tensor | None = None
    adapters: Sequence[Adapter] = ()


class Activation(NamedTuple):
    """The way in which a gated MLP combines its gate and up projections."""

    kind: Literal["SILU", "GELU_TANH", "CLAMPED_SWIGLU"]
    alpha: float = 0.0
    limit: float = 0.0


class Mlp(NamedTuple):
    """A gated MLP. If `up` is None, it is the second half of the gate's rows."""

    gate: Projection
    up: Projection | None
    down: Projection


@dataclass(frozen=True)
class SelfAttention:
    """A block's attention, up to its output projection."""

    heads: int
    kv_heads: int
    head_dim: int
    form: QkvForm
    is_gated: bool
    scale: float
    qkv: Sequence[Projection]
    head_norms: Sequence[Norm | None]
    sinks: Tensor | None


@dataclass(frozen=True)
class Delta:
    """A block's gated delta rule, up to its output projection."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    inputs: Sequence[Projection]
    taps: Tensor
    log_rates: Tensor
    step_biases: Tensor
    norm: Norm


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, with its router."""

    experts: Sequence[Mlp]
    router: Projection
    top_k: int
    routing: Routing
    jitter: float = 0.0
    shared_gate: Projection | None = None
    expert_scales: Tensor | None = None
    norms: Sequence[Norm] = ()

    @property
    def expert_count(self) -> int:
        """The number of experts."""
        return len(self.experts)


class LayerInput(NamedTuple):
    """The branch by which a Gemma 4 block reads an input of its own."""

    gate: Projection
    output: Projection
    norm: Norm


@dataclass(frozen=True)
class BlockLayout:
    """The sizes and the parts of a decoder block, which has either an attention or a delta rule.

    Each half of the block adds `after(branch(before(x))) * residual_factor` to `x`.
    """

    hidden: int
    residual_factor: float
    activation: Activation
    before: Sequence[Norm]
    after: Sequence[Norm]
    attention: SelfAttention | None
    delta: Delta | None
    output: Projection
    #: The block's MLP. In a mixture of experts, this is the MLP that all tokens share.
    mlp: Mlp | None
    mixture: Mixture | None
    layer_input: LayerInput | None
    output_scale: Tensor | None

    def norms(self) -> list[Norm]:
        """All the norms of the block."""
        found: list[Norm | None] = [*self.before, *self.after]
        found += self.attention.head_norms if self.attention else []
        found += self.mixture.norms if self.mixture else []
        found += [part.norm for part in (self.delta, self.layer_input) if part]
        return [norm for norm in found if norm]


def _buffer(tensor: Tensor) -> Buffer:
    """A small tensor of a block as the C code takes it. Raises ValueError for one that C cannot read."""
    if type(tensor) not in native.PLAIN_TYPES or tensor.dtype not in FLOAT_TYPES or not tensor.is_cpu:
        raise ValueError("its norms, biases and adapters must be float32, bfloat16 or float16 on the CPU")
    if not tensor.is_contiguous():
        raise ValueError("its norms, biases and adapters must be contiguous")
    return tensor.data_ptr(), tensor.nbytes, FLOAT_TYPES[tensor.dtype]


def to_struct(kind: str, value: Any) -> Any:
    """A part as a value of the C type `kind`, with its tensors' present addresses.

    Raises ValueError for a part that the C code cannot read.
    """
    if value is None:
        return None
    if kind == "hfq_layer":
        return value.to_struct()
    if kind == "hfq_buffer":
        return _buffer(value)
    if kind not in LAYOUTS:
        if isinstance(value, str):
            return CONSTANTS[value]
        # A tensor could change after it was read.
        if not isinstance(value, int if kind == "i64" else int | float):
            raise ValueError("its sizes and factors must be plain numbers")
        return value
    fields = {}
    for name, (element, _, count) in LAYOUTS[kind][1].items():
        given = getattr(value, name)
        if count == 1:
            fields[name] = to_struct(element, given)
        elif given:
            fields[name] = (*(to_struct(element, item) for item in given), *[None] * (count - len(given)))
    return c_structs.constructor(kind)(**fields)
