"""A GGUF file as a checkpoint of transformers: its config, its tokenizer and its tensors."""

import math
import tempfile
import warnings
from collections import Counter
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors
from torch import Tensor
from transformers import PreTrainedModel, initialization

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture
from hf_quant_plugin.checkpoint.gguf.container import Container, FileTensor, file_stamp, read_container
from hf_quant_plugin.checkpoint.gguf.conversion import FLOAT_TYPES, to_floats
from hf_quant_plugin.checkpoint.gguf.generation import listed, sampling_settings, special_ids
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata, damaged
from hf_quant_plugin.checkpoint.gguf.names import part_names
from hf_quant_plugin.checkpoint.gguf.table import ARCHITECTURES, architecture_for, config_fields
from hf_quant_plugin.checkpoint.gguf.vocabulary import read_tokenizer
from hf_quant_plugin.checkpoint.gguf.weights import FileWeights
from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.checkpoint.readers.gguf import Blocks
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.utils.files import write_json

#: The large arrays of the tokenizer, which are read again when it is needed and not kept in memory.
_VOCABULARY_KEYS = tuple(f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "scores", "token_type"))
#: A model is in float32 unless widening its 16-bit floats would add more than this share of the file's size.
_MOST_WIDENING = 0.05


class GgufModel:
    """The model in a GGUF file. Get one from `open_gguf`, which has read the header of the file's first part.

    The config and the tokenizer are written to a temporary folder, so that all that reads a checkpoint's files can
    read them. The folder lasts as long as this object.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        first = read_container(path)
        self._special_ids = special_ids(first.values)
        self._token_count = len(listed(first.values, "tokens", str))
        values = {key: value for key, value in first.values.items() if key not in _VOCABULARY_KEYS}
        self._first = Container(path, values, first.tensors, first.size)
        self.architecture = str(values.get("general.architecture"))
        self._directory: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_supported(self) -> bool:
        """Whether the table has the file's architecture. This needs no further part of a split file."""
        return any(row.name == self.architecture for row in ARCHITECTURES)

    @cached_property
    def _parts(self) -> list[Container]:
        """The headers of all parts of the file, checked against each other."""
        paths = [self.path.with_name(name) for name in part_names(self.path.name)]
        count = self._first.values.get("split.count") or 1
        if count != len(paths):
            raise CheckpointError(
                f"{self.path} is one of {count!s:.20} parts by its metadata, and of {len(paths)} by its name. "
                "Give the parts their names back, such as model-00001-of-00002.gguf."
            )
        if missing := [path for path in paths if not path.is_file()]:
            raise CheckpointError(f"{missing[0]}, a part of a split GGUF file, is missing. Download all parts.")
        parts = [self._first, *map(read_container, paths[1:])]
        for number, part in enumerate(parts):
            if part.values.get("split.no", 0) != number:
                raise damaged(str(part.path), f"it is not part {number + 1}, as its name says")
            part.check_tensors()
        return parts

    @property
    def files(self) -> list[Path]:
        """The paths of all parts of the file."""
        return [part.path for part in self._parts]

    @cached_property
    def _tensors(self) -> dict[str, FileTensor]:
        tensors = {name: tensor for part in self._parts for name, tensor in part.tensors.items()}
        if len(tensors) < sum(len(part.tensors) for part in self._parts):
            raise damaged(str(self.path), "two of its parts have a tensor of the same name")
        return tensors

    @cached_property
    def metadata(self) -> Metadata:
        """The file's metadata, without the vocabulary."""
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        return Metadata(str(self.path), self._first.values, shapes, self._read_settings)

    def _read_settings(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor.kind not in FLOAT_TYPES:
            raise damaged(str(self.path), f"{name} has the type {tensor.kind}")
        return to_floats(tensor.kind, tensor.read(0, 1, math.prod(tensor.shape))).float().view(tensor.shape)

    @cached_property
    def _row(self) -> Architecture:
        if not self.is_supported or (row := architecture_for(self.metadata)) is None:
            known = ", ".join(dict.fromkeys(row.name for row in ARCHITECTURES))
            raise UnsupportedError(
                f"{self.path} holds a {self.architecture:.50} that the plugin cannot load. It loads these "
                f"architectures: {known}. Start from the model that the file was made from."
            )
        return row

    def _dtype(self) -> str:
        """The name of the dtype to compute in: float32 as in llama.cpp, unless much of the file is 16-bit floats."""
        sizes: Counter[str] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.kind] += tensor.nbytes
        if sizes["F16"] + sizes["BF16"] <= _MOST_WIDENING * sizes.total():
            return "float32"
        return "bfloat16" if sizes["BF16"] > sizes["F16"] or self._row.overflows_float16 else "float16"

    @cached_property
    def _opened(self) -> tuple[str, FileWeights]:
        """The text of the config, and the tensors, once these have been checked against each other."""
        fields = config_fields(self._row, self.metadata)
        if self._token_count not in (0, fields["vocab_size"]):
            raise damaged(str(self.path), f"it has {self._token_count:,} tokens for {fields['vocab_size']:,} rows")
        cls = getattr(transformers, self._row.classes[0])
        try:
            check_config(fields)
            config = cls.config_class(**fields, **self._special_ids, architectures=[cls.__name__], dtype=self._dtype())
            text = config.to_json_string()
            with torch.device("meta"), initialization.meta_device_safe_creation_ops():
                model: PreTrainedModel = cls._from_config(config)
        except (HfQuantError, errors.StrictDataclassError, ValueError, ArithmeticError, RuntimeError) as error:
            raise damaged(str(self.path), f"its metadata describes no {cls.__name__}: {error}") from None
        split_experts(model)
        return text, FileWeights(model, self._row, self.metadata, self._tensors)

    @property
    def is_quantized(self) -> bool:
        """Whether the model has any packed layer."""
        return any(isinstance(stored, Blocks) for stored in self._opened[1].stored.values())

    def tensors(self) -> dict[str, Stored]:
        """The tensors under the names of transformers, unread. This warns of each of their `notes`."""
        for note in self._opened[1].notes:
            warnings.warn(note, FallbackWarning, stacklevel=1)
        return dict(self._opened[1].stored)

    @cached_property
    def folder(self) -> Path:
        """The temporary folder, with config.json and generation_config.json."""
        text = self._opened[0]
        self._directory = tempfile.TemporaryDirectory(prefix="hf-quant-gguf-")
        folder = Path(self._directory.name)
        folder.joinpath("config.json").write_text(text, "utf-8")
        settings = self._special_ids | sampling_settings(self._first.values, self._token_count)
        write_json(
            folder / "generation_config.json", {key: value for key, value in settings.items() if value is not None}
        )
        return folder

    @cached_property
    def has_tokenizer(self) -> bool:
        """Whether the file has a tokenizer, which is written to `folder` now. One of an unknown kind is refused."""
        folder = self.folder
        tokenizer = read_tokenizer(str(self.path), read_container(self.path).values)
        if tokenizer is not None:
            tokenizer.model_max_length = self.metadata.count("context_length")
            tokenizer.save_pretrained(folder)
        return tokenizer is not None

    def tokenizer(self, *args: Any, **kwargs: Any) -> transformers.TokenizersBackend | None:
        """A new tokenizer, or None if the file has none. The arguments are those of its `from_pretrained`."""
        if not self.has_tokenizer:
            return None
        # transformers would correct the splits of some models, by what their config.json says.
        return transformers.TokenizersBackend.from_pretrained(
            self.folder, *args, **{"fix_mistral_regex": False} | kwargs
        )


def open_gguf(path: Path) -> GgufModel:
    """The model in a GGUF file, given any of its parts. A load asks several times, so the latest few are kept."""
    paths = [path.absolute().with_name(name) for name in part_names(path.name)]
    if not paths[0].is_file():
        raise CheckpointError(f"{paths[0]} is missing. Download it, with any other parts of the file.")
    return _open(paths[0], tuple(file_stamp(each.stat()) for each in paths if each.is_file()))


@lru_cache(maxsize=4)
def _open(path: Path, stamps: tuple[tuple[int, int], ...]) -> GgufModel:
    return GgufModel(path)
