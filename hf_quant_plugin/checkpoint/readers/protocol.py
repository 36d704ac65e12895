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

    #: The config as it was written. It is a mapping unless the file is damaged.
    raw: Any
    #: Whether the config stands under `compression_config`, the key that was used in 2024.
    legacy: bool
    #: Whether the config stands in the config of a part, such as `text_config`.
    nested: bool
    model_type: str

    @property
    def method(self) -> str | None:
        """The config's `quant_method` in lower case and with hyphens, or None if it names none."""
        method = self.raw.get("quant_method")
        return None if method is None else str(getattr(method, "value", method)).lower().replace("_", "-")


@dataclass(frozen=True)
class StoredLayer:
    """A quantized layer of a checkpoint whose shapes and dtypes have been checked, and whose values are unread."""

    scheme: Scheme
    #: Meta tensors with the names, shapes and dtypes that `read` will give.
    placeholders: dict[str, Tensor]
    #: Reads and checks the values. It returns the scheme, which the values may correct, and the tensors under the names
    #: of `formats/storage.py`.
    read: Callable[[], tuple[Scheme, dict[str, Tensor]]]


class FormatReader(Protocol):
    """The interface of a format's reader: a checkpoint's tensors, sorted by what they are, under their stored names."""

    config: CompressedConfig
    #: The tensors that belong to no quantized layer.
    dense: dict[str, Stored]
    #: The quantization tensors of each Linear that has any.
    quantized: dict[str, dict[str, Stored]]
    #: The scales of the key-value cache, for each attention module that has any.
    kv: dict[str, dict[str, Stored]]

    def shape(self, module: str) -> tuple[int, int]:
        """A quantized layer's numbers of outputs and inputs, `[N, K]`, worked out from its tensors alone."""

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> StoredLayer:
        """A `[rows, columns]` layer that is ready to be read, once the headers of its tensors, `found`, are checked."""

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The names of the tensors that an error should list when a layer of this scheme has none."""


#: A function that makes a reader, which is what a parsed config of another maker becomes. Its arguments are the stored
#: tensors, and a test for the names of the model's own tensors.
Opener: TypeAlias = Callable[[Mapping[str, Stored], Callable[[str], bool]], FormatReader]
