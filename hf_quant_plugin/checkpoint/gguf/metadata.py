"""Reading the settings of a model from the metadata of a GGUF file, which is untrusted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_quant_plugin.checkpoint.limits import MAX_SIZE
from hf_quant_plugin.errors import CheckpointError, UnsupportedError


def damaged(name: str, cause: str) -> CheckpointError:
    """The error for a GGUF file that is not as the format demands."""
    return CheckpointError(f"{name} is cut off or damaged ({cause:.400}). Download or write it again.")


@dataclass(frozen=True)
class Metadata:
    """The metadata of a GGUF file, whose values are checked as they are read.

    The methods take keys without the architecture's name in front. A key without a default must be in the file.
    """

    #: The file's name, for messages.
    name: str
    #: The metadata values by their full keys.
    values: Mapping[str, Any]
    #: The shape of each tensor by its name, with the columns last.
    shapes: Mapping[str, tuple[int, ...]]
    #: Returns the float32 values of a tensor.
    read: Callable[[str], Tensor]

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the architecture."""
        return str(self.values.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        """A value as the file has it, unchecked."""
        return self.values.get(f"{self.architecture}.{key}", default)

    def invalid(self, key: str) -> CheckpointError:
        """The error for a key that is missing, or whose value no model can have."""
        value = self.get(key)
        problem = "is missing" if value is None else f"is {value!r:.100}"
        return damaged(self.name, f"{self.architecture}.{key} {problem}")

    def unsupported(self, feature: str) -> UnsupportedError:
        """The error for a sound file that the model class of transformers cannot reproduce."""
        return UnsupportedError(f"{self.name} has {feature}, which transformers cannot run. Run it in llama.cpp.")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """A whole number. The file may repeat it for each block."""
        value = self.get(key, default)
        if isinstance(value, list) and value:
            if len(set(self.counts(key, len(value)))) > 1:
                raise self.unsupported(f"a {key} that differs between blocks")
            value = value[0]
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise self.invalid(key)
        return value

    def counts(self, key: str, blocks: int, default: int | None = None) -> list[int]:
        """A whole number or a flag for each of the first `blocks` blocks. The file may have one for all."""
        value = self.get(key, default)
        values = value[:blocks] if isinstance(value, list) else [value] * blocks
        if len(values) != blocks or not all(isinstance(each, int) and 0 <= each <= MAX_SIZE for each in values):
            raise self.invalid(key)
        return [int(each) for each in values]

    def number(self, key: str, default: float | None = None) -> float:
        """A finite number that is not negative."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.invalid(key)
        return float(value)

    def factors(self, name: str, length: int) -> Tensor | None:
        """The values of a tensor that holds `length` positive settings, or None if the file lacks that tensor."""
        if name not in self.shapes:
            return None
        if self.shapes[name] != (length,):
            raise damaged(self.name, f"{name} has the shape {list(self.shapes[name])}, and not [{length}]")
        values = self.read(name)
        if not (values.isfinite() & (values > 0)).all():
            raise damaged(self.name, f"{name} holds a factor that is not positive and finite")
        return values

    def has_tensor(self, *endings: str) -> bool:
        """Whether the name of any tensor ends in one of these ways."""
        return any(name.endswith(endings) for name in self.shapes)
