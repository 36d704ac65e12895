"""llama.cpp's named mixes of types, such as Q4_K_M: the type that its quantizer gives each tensor.

This package chooses types by measuring, and uses a mix only for its size and its name. The rules are those for a file
with an importance matrix, which is the smaller one. They leave out the wider value projections of 70B models.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.table import EMBEDDING, HEAD
from hf_quant_plugin.write.runtimes.llamacpp.ggml_types import BLOCK_SIZES, FLOAT_TYPES
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import GgufTensor


@dataclass(frozen=True)
class _Place:
    """Where a tensor stands among those of its kind."""

    index: int
    count: int
    #: Whether four or more query heads share each key head.
    is_grouped: bool

    @property
    def is_favoured(self) -> bool:
        """Whether the tensor is in the first or the last eighth, or is every third one between them."""
        eighth = self.count // 8
        return self.index < eighth or self.index >= 7 * self.count // 8 or (self.index - eighth) % 3 == 2


#: A function that gives a tensor's type, or None for the mix's base type.
_Rule = Callable[[_Place], str | None]


def _base(place: _Place) -> None:
    return None


@dataclass(frozen=True)
class _Mix:
    """A base type, and the types of the value, output and down projections."""

    base: str
    value: _Rule = _base
    output: str | None = None
    down: _Rule = _base


def _favoured(place: _Place) -> str | None:
    return "Q6_K" if place.is_favoured else None


MIXES = {
    "Q2_K": _Mix("Q2_K", lambda at: "Q4_K" if at.is_grouped else "Q3_K", "Q3_K", lambda at: "Q3_K"),
    "Q3_K_S": _Mix("Q3_K"),
    "Q3_K_M": _Mix(
        "Q3_K",
        lambda at: "Q5_K" if at.index < 2 else "Q4_K",
        "Q4_K",
        lambda at: "Q5_K" if at.index < at.count // 16 else "Q4_K",
    ),
    "Q3_K_L": _Mix("Q3_K", lambda at: "Q5_K", "Q5_K", lambda at: "Q5_K"),
    "IQ4_XS": _Mix("IQ4_XS", lambda at: "Q5_K" if at.is_grouped else None),
    "Q4_K_S": _Mix(
        "Q4_K",
        lambda at: "Q5_K" if at.index < 4 else None,
        down=lambda at: "Q5_K" if at.index < at.count // 8 else None,
    ),
    "Q4_K_M": _Mix("Q4_K", _favoured, down=_favoured),
    "Q5_K_S": _Mix("Q5_K"),
    "Q5_K_M": _Mix("Q5_K", _favoured, down=_favoured),
    "Q6_K": _Mix("Q6_K"),
    "Q8_0": _Mix("Q8_0"),
}
#: The type that stands in for each where a row is no multiple of its block.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
#: With exactly 8 experts, the output projections of these mixes are Q5_K, and those of the others have the base type.
_WIDE_OUTPUTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M")
_VALUES = re.compile(r"blk\.(\d+)\.attn_(?:v|qkv)\.weight")
_DOWN = re.compile(r"blk\.(\d+)\.ffn_down.*")
_NEVER_QUANTIZED = re.compile(r"position_embd|per_layer_model_proj|_norm\.")


def in_mix(name: str, header: Header, entries: Sequence[GgufTensor]) -> list[GgufTensor]:
    """The tensors of a file, each with the type that llama.cpp's quantizer gives it in the mix of this name."""
    mix = MIXES[name]

    def setting(key: str) -> int:
        value = header.values.get(f"{header.architecture}.{key}", 0)
        return value[0] if isinstance(value, list) else value

    heads, has_eight_experts = setting("attention.head_count"), setting("expert_count") == 8
    is_grouped = 0 < 4 * (setting("attention.head_count_kv") or heads) <= heads
    values = sorted(int(match[1]) for entry in entries if (match := _VALUES.fullmatch(entry.name)))
    is_tied = all(entry.name != HEAD for entry in entries)

    def wanted(tensor: str) -> str | None:
        if tensor == HEAD or (is_tied and tensor.endswith(EMBEDDING)):
            return "Q8_0" if mix.base == "Q8_0" else "Q6_K"
        if has_eight_experts and (_VALUES.fullmatch(tensor) or tensor.endswith("attn_k.weight")):
            return "Q8_0"
        if match := _VALUES.fullmatch(tensor):
            return mix.value(_Place(values.index(int(match[1])), len(values), is_grouped))
        if match := _DOWN.fullmatch(tensor):
            return mix.down(_Place(int(match[1]), setting("block_count"), is_grouped))
        if tensor.endswith("attn_output.weight"):
            return ("Q5_K" if name in _WIDE_OUTPUTS else None) if has_eight_experts else mix.output
        return None

    def kind_of(entry: GgufTensor) -> str:
        if entry.link is None or not entry.link.is_matrix or entry.scaled:
            return entry.kind
        if _NEVER_QUANTIZED.search(entry.name):
            return entry.kind if entry.kind in FLOAT_TYPES.values() else "F16"
        kind = wanted(entry.name) or mix.base
        fitting = (each for each in (kind, _FALLBACKS.get(kind, kind)) if not entry.shape[-1] % BLOCK_SIZES[each][0])
        return next(fitting, "F16")

    return [replace(entry, kind=kind_of(entry)) for entry in entries]


def smallest_mix_around(header: Header, entries: Sequence[GgufTensor]) -> str:
    """The name of the smallest mix whose tensors take at least as many bytes as these, or else of the largest."""
    own = sum(entry.nbytes for entry in entries)
    sizes = {name: sum(entry.nbytes for entry in in_mix(name, header, entries)) for name in MIXES}
    return min((name for name in sizes if sizes[name] >= own), key=sizes.__getitem__, default="Q8_0")
