"""The reader of a GGUF file's quantized layers, which `checkpoint/gguf/weights.py` has named and checked.

Such a file has no `quantization_config`. `DECLARATION` stands in for one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener, StoredLayer
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import tensor_specs

DECLARATION = {"quant_method": "gguf-file"}
#: The last part of the name of a quantized layer's one entry.
BLOCKS = "blocks"


@dataclass(frozen=True)
class Blocks(Stored):
    """A quantized layer of a GGUF file. As a tensor, it has the layer's size in the file and cannot be read."""

    _: KW_ONLY
    scheme: Scheme
    #: The layer's numbers of outputs and inputs.
    matrix_shape: tuple[int, int]
    scale_dtype: torch.dtype
    #: Returns the layer's checked tensors, under the names of `formats/storage.py`.
    read_layer: Callable[[], dict[str, Tensor]]

    @classmethod
    def of_layer(
        cls,
        scheme: Scheme,
        shape: tuple[int, int],
        scale_dtype: torch.dtype,
        file_bytes: int,
        read_layer: Callable[[], dict[str, Tensor]],
    ) -> "Blocks":
        """The entry for a layer that takes `file_bytes` in the file."""

        def refuse() -> Tensor:
            raise checks.fault(BLOCKS, "is a quantized layer of a GGUF file, for which the model has no place")

        layer = {"scheme": scheme, "matrix_shape": shape, "scale_dtype": scale_dtype, "read_layer": read_layer}
        return cls((file_bytes,), torch.uint8, refuse, refuse, **layer)  # type: ignore[arg-type]


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is the one that stands for a GGUF file."""
    return declared.method == DECLARATION["quant_method"]


def parse(declared: Declaration) -> Opener:
    """The function that opens a GGUF file's tensors."""
    return GgufReader


class GgufReader:
    """The reader of a GGUF file's tensors, in which each quantized layer is one `Blocks`."""

    def __init__(self, tensors: Mapping[str, Stored], is_own: Callable[[str], bool]) -> None:
        self._layers = {key.rpartition(".")[0]: each for key, each in tensors.items() if isinstance(each, Blocks)}
        self.dense = {key: stored for key, stored in tensors.items() if not isinstance(stored, Blocks)}
        self.quantized: dict[str, dict[str, Stored]] = {name: {BLOCKS: each} for name, each in self._layers.items()}
        self.kv: dict[str, dict[str, Stored]] = {}
        names: dict[Scheme, list[str]] = {}
        for name, layer in self._layers.items():
            names.setdefault(layer.scheme, []).append(name)
        self.config = CompressedConfig(tuple(Group(tuple(targets), scheme) for scheme, targets in names.items()))

    def shape(self, module: str) -> tuple[int, int]:
        """A quantized layer's numbers of outputs and inputs, `[N, K]`."""
        return self._layers[module].matrix_shape

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> StoredLayer:
        """A layer that is ready to be read. Only a config of the user's can give another shape."""
        layer = self._layers[module]
        if layer.matrix_shape != (rows, columns):
            problem = f"has shape {list(layer.matrix_shape)}, but the model needs {[rows, columns]}"
            raise checks.fault(f"{module}.weight", problem)
        specs = tensor_specs(scheme, rows, columns, layer.scale_dtype)
        placeholders = {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}
        return StoredLayer(scheme, placeholders, lambda: (scheme, layer.read_layer()))

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The leaves that an error should list when a layer has no tensors."""
        return ("weight",)
