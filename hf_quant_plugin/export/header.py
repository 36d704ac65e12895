"""What a GGUF file says about a model besides its weights."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Header:
    """The architecture and the tokenizer each add their part."""

    #: llama.cpp's name, such as "qwen3moe".
    architecture: str
    #: Metadata by its full key. An int is written as uint32, and a float as float32.
    values: dict[str, Any] = field(default_factory=dict)
    #: Settings that llama.cpp takes as float32 tensors.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Each way in which llama.cpp will differ from transformers, and each fallback.
    notes: list[str] = field(default_factory=list)

    def add(self, prefix: str, values: dict[str, Any]) -> None:
        """Those of `values` that are not None."""
        self.values.update({f"{prefix}.{key}": value for key, value in values.items() if value is not None})
