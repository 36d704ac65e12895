"""What a row of the table of architectures consists of. Each part serves both writing a GGUF file and loading one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.errors import UnsupportedError

#: The fields of a config.json that is being put together.
Fields = dict[str, Any]


class Setting:
    """Some fields of a model's config, with their form in GGUF's metadata.

    llama.cpp has each architecture's graph built in, and ignores a setting that the graph lacks. So `write` refuses a
    config that departs from the graph, and `read` gives the model that llama.cpp runs.
    """

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        """Add the setting to the header of a new file."""

    def read(self, metadata: Metadata, fields: Fields) -> None:
        """Add a file's setting to `fields`, which hold those of the row's earlier settings."""


def unsupported_setting(setting: str, value: Any, assumed: str) -> UnsupportedError:
    """The error for a config value that llama.cpp ignores. `assumed` says what llama.cpp does instead."""
    return UnsupportedError(
        f"The config has {setting} = {value!r:.200}, but llama.cpp {assumed}, and so would run another model. "
        "Write a folder instead of a GGUF file."
    )


@dataclass(frozen=True)
class Rule:
    """How a GGUF file holds one of a model's tensors. The functions take the language model's config first."""

    #: The tensor's name in the file, without its block. Several names each take an equal share of the rows.
    names: str | tuple[str, ...]
    #: Given the number of rows, this returns the model's row for each row of the file.
    rows: Callable[[PreTrainedConfig, int], Tensor] | None = None
    #: The same for the columns.
    columns: Callable[[PreTrainedConfig, int], Tensor] | None = None
    #: Given the shape in the model, this returns the shape in the file, which has the same values in the same order.
    shape: Callable[[PreTrainedConfig, tuple[int, ...]], tuple[int, ...]] | None = None
    #: The function from the model's float32 values to the file's, and its inverse.
    to_file: Callable[[PreTrainedConfig, Tensor], Tensor] | None = None
    to_model: Callable[[PreTrainedConfig, Tensor], Tensor] | None = None
    #: Whether llama.cpp takes this matrix only as float32, as it does every vector.
    is_float32: bool = False


@dataclass(frozen=True)
class Architecture:
    """One row of the table: how the models of some classes of transformers map onto a graph of llama.cpp."""

    #: llama.cpp's name for the architecture.
    name: str
    #: The model classes that are written by this row. A file is loaded as the first.
    classes: tuple[str, ...]
    settings: tuple[Setting, ...]
    #: The rule, or just the name in the file, for each module or tensor. The key is its path within its block, or else
    #: within the language model, with `*` for an expert's index. A module's rule serves its weight and its bias.
    tensors: Mapping[str, Rule | str]
    #: Whether the row suits a language model's config, where a class has several rows.
    writes: Callable[[PreTrainedConfig], bool] = lambda _: True
    #: Whether the row suits a file, where an architecture has several rows.
    reads: Callable[[Metadata], bool] = lambda _: True
    #: A pattern for the tensors that a file may have although the model lacks them, since llama.cpp ignores them.
    unused: str | None = None
    #: A pattern for the biases that a file may lack although the model has them. They are zero then.
    optional: str | None = None
    #: Whether the experts' gate and up projections are written as one tensor, as older builds of llama.cpp demand.
    joins_experts: bool = False
    #: Whether the activations of such models exceed the range of float16.
    overflows_float16: bool = False
