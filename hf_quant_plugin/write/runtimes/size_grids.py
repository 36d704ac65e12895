"""The grids among which a size target chooses, for each runtime that is to read the result."""

from itertools import product
from typing import Literal

from hf_quant_plugin.formats.scheme import QuantArgs

Role = Literal["linear", "expert", "table"]
#: Bits, group size (None is one scale per row), and whether it is symmetric.
_Grid = tuple[int, int | None, bool]
_MARLIN = (32, 64, 128)
_GGUF: list[_Grid] = [(4, 32, True), (5, 32, True), (8, 32, True)]
_GRIDS: dict[str, dict[Role, list[_Grid]]] = {
    "vllm": {
        "linear": [*product((4, 8), (*_MARLIN, None), [True]), *product([4], _MARLIN, [False])],
        "expert": [*product((4, 8), _MARLIN, [True])],
        "table": [*product((2, 4, 8), (*_MARLIN, None), [True])],
    },
    "llama.cpp": {"linear": _GGUF, "expert": _GGUF, "table": _GGUF},
}


def grids(runtime: str | None, role: Role, columns: int) -> list[QuantArgs]:
    """Those that fit a layer with so many inputs. With no runtime, they are for the plugin's own kernels."""
    found = _GRIDS[runtime][role] if runtime else _own_grids(role, columns)
    return [
        QuantArgs(num_bits=bits, symmetric=symmetric, group_size=size, strategy="group" if size else "channel")
        for bits, size, symmetric in found
        if columns % (size or 1) == 0
    ]


def _own_grids(role: Role, columns: int) -> list[_Grid]:
    """Groups hold whole vectors of 32. Stock transformers would drop the zero points of experts."""
    divisors = [size for size in range(32, min(columns, 257), 32) if columns % size == 0]
    sizes = {max((size for size in divisors if size <= most), default=None) for most in (32, 64, 128, 256)}
    ordered = [*sorted(filter(None, sizes)), None]
    return [*product(range(2, 9), ordered, [True] if role == "expert" else [True, False])]
