"""The `quantization_config` that users pass, and that a packed model carries."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from transformers.utils.quantization_config import QuantizationConfigMixin

if TYPE_CHECKING:
    from hf_quant_plugin.formats.compressed_tensors import CompressedConfig

#: The method's name in memory. It is never saved: transformers loads an unknown method as random weights.
METHOD = "hf_quant"
DEFAULT_RECIPE = "W4A16"


class HfQuantConfig(QuantizationConfigMixin):
    """Options for `from_pretrained`. None means the default.

    `backend` picks the kernels, `fuse_blocks=False` runs decoder blocks module by module, and
    `quantize_activations=False` leaves inputs, keys and values unrounded. The other options quantize a dense checkpoint
    while it loads, and are those of `quantize`.
    """

    def __init__(
        self,
        backend: str | None = None,
        quantize_activations: bool | None = None,
        recipe: Any = None,
        dataset: Any = None,
        tokenizer: Any = None,
        num_samples: int | None = None,
        max_length: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        group_size: int | None = None,
        memory_budget: int | str | None = None,
        text_column: str | None = None,
        size: int | str | None = None,
        bits: float | None = None,
        embedding_bits: int | None = None,
        runtime: str | None = None,
        method: str | None = None,
        ignore: str | Sequence[str] | None = None,
        dtype: Any = None,
        fuse_blocks: bool | None = None,
        fold: bool | None = None,
    ) -> None:
        from hf_quant_plugin.errors import HfQuantError
        from hf_quant_plugin.nn.linear import check_backend
        from hf_quant_plugin.utils.options import Options

        self.quant_method = METHOD
        self.backend = "auto" if backend is None else backend
        check_backend(self.backend)
        for name, value in {"quantize_activations": quantize_activations, "fuse_blocks": fuse_blocks}.items():
            if not isinstance(value, bool | None):
                raise HfQuantError(f"{name} is {value!r}; pass True or False.")
        self.quantize_activations, self.fuse_blocks = quantize_activations is not False, fuse_blocks is not False
        self.dataset, self.tokenizer, self.group_size = dataset, tokenizer, group_size
        self.num_samples, self.max_length, self.seed, self.shuffle = num_samples, max_length, seed, shuffle
        self.memory_budget, self.text_column = memory_budget, text_column
        self.size, self.bits, self.embedding_bits, self.runtime = size, bits, embedding_bits, runtime
        self.method, self.ignore, self.dtype, self.fold = method, ignore, dtype, fold
        Options(**self.run_options())
        if dtype is not None:
            self.dtype = str(dtype).removeprefix("torch.")  # JSON can hold the name
        self.recipe = DEFAULT_RECIPE if recipe is None and self.run_options() else recipe
        #: How a packed model's layers are quantized. This alone is saved.
        self.checkpoint: CompressedConfig | None = None

    def run_options(self) -> dict[str, Any]:
        """The arguments for `quantize` that were given, recipe and backend aside."""
        from hf_quant_plugin.utils.options import Options

        return {f.name: value for f in fields(Options) if (value := getattr(self, f.name, None)) is not None}

    def to_dict(self) -> dict[str, Any]:
        if self.checkpoint is not None:
            return self.checkpoint.to_dict()
        loading = {"quant_method": METHOD, "backend": self.backend, "quantize_activations": self.quantize_activations}
        loading |= {} if self.fuse_blocks else {"fuse_blocks": False}
        return loading if self.recipe is None else {**loading, "recipe": self.recipe, **self.run_options()}

    def to_json_string(self, use_diff: bool = True) -> str:
        # A data set or a tokenizer in memory has no JSON form, and this is also what `repr` shows.
        return json.dumps(self.to_dict(), indent=2, sort_keys=True, default=_shown) + "\n"

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.to_json_string()}"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().from_dict({k: v for k, v in config_dict.items() if k != "quant_method"}, *args, **kwargs)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HfQuantConfig) and self.to_dict() == other.to_dict()


def _shown(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"
