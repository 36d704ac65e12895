"""The structs and enumerations of the C code, as the extension reports them. csrc/*structs.h declare them.

Each struct is a named tuple here. A field that is left out, or is None, reaches the C code as zeros, which is how an
absent tensor or part is written. An array is a tuple.
"""

from collections import namedtuple
from collections.abc import Callable
from functools import cache, partial
from typing import Any

#: The value of each enumeration constant, by its name in C. This is empty without the extension.
CONSTANTS: dict[str, int] = {}
#: Each struct's size, and the type, offset and number of elements of each of its fields.
LAYOUTS: dict[str, tuple[int, dict[str, tuple[str, int, int]]]] = {}
#: The reason why the extension cannot be imported, or None if it can.
MISSING: str | None = None

try:
    from hf_quant_plugin.kernels._native import constants, layouts
except ImportError as error:
    MISSING = str(error)
else:
    CONSTANTS = constants()
    LAYOUTS = layouts()

#: A tensor as the C code takes it: its address, its size in bytes, and the constant for its type.
Buffer = tuple[int, int, int]


@cache
def constructor(struct: str) -> Callable[..., Any]:
    """A function that takes the fields of a C struct by name, and returns them as a named tuple in C's order.

    Without the extension the struct has no fields, and nothing calls the function.
    """
    names = [] if MISSING else list(LAYOUTS[struct][1])
    named_tuple: Any = namedtuple(struct, names, defaults=[None] * len(names))  # type: ignore[misc]
    # Calling the class itself would first gather the keywords in a dict, which costs each block a microsecond or two.
    return partial(named_tuple.__new__, named_tuple)


Layer = constructor("hfq_layer")
States = constructor("hfq_states")
BlockCall = constructor("hfq_block_call")
BlockMemory = constructor("hfq_block_memory")
Decoder = constructor("hfq_decoder")
DecoderCall = constructor("hfq_decoder_call")
