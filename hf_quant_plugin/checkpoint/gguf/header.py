"""The header of a GGUF file: what the file says about a model besides its weights."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

#: What llama.cpp gives for a prompt: more text, one vector, or the relevance of a document to a query.
FileTask = Literal["text", "embedding", "reranking"]
#: The key that marks a file whose weights have folded scales or rotations, and so differ from the dense model's.
IS_FOLDED = "hf_quant.folded"


class Int32(int):
    """A metadata value that is written as a signed 32-bit integer."""


@dataclass
class Header:
    """The metadata of a GGUF file, to which the architecture, task, tokenizer and sampling settings each add a part."""

    #: llama.cpp's name for the architecture, such as "qwen3moe".
    architecture: str
    #: The metadata values by their full keys. A plain int is written as uint32, and a float as float32.
    values: dict[str, Any] = field(default_factory=dict)
    #: The settings that llama.cpp takes as float32 tensors.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: The notes for the user: each way in which llama.cpp will differ from transformers, and each fallback.
    notes: list[str] = field(default_factory=list)
    task: FileTask = "text"
    #: The tokens whose rows of the model's head make up a reranker's rank head. None stands for a row of zeros.
    rank_tokens: tuple[int | None, ...] = ()

    @property
    def generates(self) -> bool:
        """Whether the model continues a text, one token after another."""
        return self.task == "text" and self.values.get(f"{self.architecture}.attention.causal", True)

    def add(self, prefix: str, values: dict[str, Any]) -> None:
        """Add those of `values` that are not None to the metadata, under keys that start with `prefix`."""
        self.values.update({f"{prefix}.{key}": value for key, value in values.items() if value is not None})
