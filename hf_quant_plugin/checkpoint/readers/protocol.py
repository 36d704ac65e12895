"""The quantized layers of a checkpoint, in a form that does not depend on its format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import Scheme


class Declaration(NamedTuple):
    """The `quantization_config` of a model's config, of any method."""

    raw: Any
    #: Whether it stands under the key of 2024.
    legacy: bool
    #: Whether it stands in the config of a part, such as `text_config`.
    nested: bool
    model_type: str

    @property
    def method(self) -> str | None:
        """Its `quant_method`, in lower case and with hyphens."""
        method = self.raw.get("quant_method")
        return None if method is None else str(getattr(method, "value", method)).lower().replace("_", "-")


@dataclass(frozen=True)
class StoredLayer:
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

    def layer(
        self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int
    ) -> StoredLayer: ...

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The tensors to name when a layer has none."""


#: A parsed config. It takes the tensors, and a test for those that are the model's own.
Opener: TypeAlias = Callable[[Mapping[str, Stored], Callable[[str], bool]], FormatReader]
