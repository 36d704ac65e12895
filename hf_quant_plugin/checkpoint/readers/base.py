"""The quantized layers of a checkpoint, in a form that does not depend on its format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import Scheme


@dataclass(frozen=True)
class Layer:
    """One Linear whose headers have been checked. `read` checks the values, and gives the stored names of `storage`."""

    scheme: Scheme
    placeholders: dict[str, Tensor]
    read: Callable[[], tuple[Scheme, dict[str, Tensor]]]


class FormatReader(Protocol):
    """A checkpoint's tensors, sorted by what they are. All names are those on disk."""

    config: CompressedConfig
    #: Ordinary tensors.
    dense: dict[str, Stored]
    #: The quantization tensors of each Linear that has any.
    quantized: dict[str, dict[str, Stored]]
    #: The scales of each attention module that has any.
    kv: dict[str, dict[str, Stored]]

    def shape(self, module: str) -> tuple[int, int]:
        """`[N, K]` from the tensors alone."""

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> Layer: ...

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The tensors to name when a layer has none."""
