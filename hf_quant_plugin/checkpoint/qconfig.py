"""The syntax of Neural Compressor's `qconfig.json`, which is read both as a checkpoint's config and as a recipe.

The file maps `"('layer name', 'Linear')"` to one algorithm and its options: `{"teq": {"bits": 4, ...}}`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from hf_quant_plugin.errors import HfQuantError

IntegerDtype = Literal["int", "int2", "int3", "int4", "int5", "int6", "int7", "int8"]

#: A key is a Python tuple written as text. `.orig_layer` is left over from Neural Compressor's training wrapper.
_KEY = re.compile(r"""\(\s*(['"])([^'"]+?)(?:\.orig_layer)?\1\s*,[^()]*\)""")
_DENSE_DTYPES = ("fp32", "fp16", "bf16")


class QconfigEntry(NamedTuple):
    """One quantized layer of a qconfig: its name, its algorithm, and the algorithm's unchecked options."""

    layer: str
    algorithm: str
    options: dict[str, Any]


class GridOptions(BaseModel):
    """The options that define a layer's integer grid, with Neural Compressor's defaults."""

    dtype: IntegerDtype = "int"
    bits: int = Field(4, ge=2, le=8)
    use_sym: bool = True
    group_size: int = Field(32, ge=-1)
    group_dim: Literal[1] = 1

    def quant_args(self) -> dict[str, Any]:
        """The grid as fields of `QuantArgs`. As in Neural Compressor, a width in `dtype` wins over `bits`."""
        num_bits = int(self.dtype.removeprefix("int") or self.bits)
        return {"num_bits": num_bits, "symmetric": self.use_sym, "group_size": self.group_size}


def quantized_entries(qconfig: Mapping[str, Any], error: type[HfQuantError]) -> Iterator[QconfigEntry]:
    """The entries of a qconfig, without those of layers that stay dense. A malformed entry raises `error`."""
    for key, entry in qconfig.items():
        match = _KEY.fullmatch(key.strip())
        if match is None:
            raise error(f"The qconfig key {key!r:.80} is not of the form \"('layer name', 'Linear')\"; correct it.")
        layer = match[2]
        if not isinstance(entry, Mapping) or len(entry) != 1:
            raise error(f"The qconfig entry of {layer} must name one algorithm, such as teq or rtn; correct it.")
        ((algorithm, given),) = entry.items()
        if given is not None and not isinstance(given, Mapping):
            raise error(f"{layer}.{algorithm} in the qconfig must be a mapping of options, not {given!r:.60}.")
        options = {str(name): value for name, value in (given or {}).items()}
        options["dtype"] = str(options.get("dtype", "int")).strip().lower()
        if options["dtype"] not in _DENSE_DTYPES:
            yield QconfigEntry(layer, str(algorithm), options)
