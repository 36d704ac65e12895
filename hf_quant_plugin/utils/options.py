"""What a user can set for a run, besides the recipe."""

import re
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any

import torch

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.ranks import own_device
from hf_quant_plugin.utils.wording import CURLY_QUOTES

DATASET_ROWS = 128
WRITTEN_ROWS = 32
ROW_LENGTH = 512
RUNTIMES = ("vllm", "llama.cpp")
#: The modifiers that each stands for.
METHODS = {
    "rtn": ("QuantizationModifier",),
    "gptq": ("GPTQModifier",),
    "awq": ("AWQModifier", "QuantizationModifier"),
    "autoround": ("AutoRoundModifier",),
    "realign": ("RealignModifier",),
}
DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Options:
    """The defaults and checks behind every entry point, which passes its arguments here by keyword."""

    dataset: Any = None
    _: KW_ONLY
    #: None: it is found by its name or its contents.
    text_column: str | None = None
    tokenizer: Any = None
    num_samples: int | None = None
    max_length: int | None = None
    seed: int = 0
    shuffle: bool = False
    #: Replaces the recipe's group size; -1 is one scale per output channel.
    group_size: int | None = None
    #: Where blocks are calibrated. None: where the model is.
    device: str | torch.device | None = None
    progress: bool = True
    #: Bytes of activations that may stay in memory before they spill to disk. Text such as "500MB" is converted.
    memory_budget: Any = None
    #: The most bytes that the weight files may have. Text such as "4GB" is converted.
    size: Any = None
    #: The same limit, as the files' bits per parameter.
    bits: float | None = None
    embedding_bits: int | None = None
    runtime: str | None = None
    method: str | None = None
    #: Patterns of layers to leave dense. A single one is converted to a tuple.
    ignore: Any = None
    #: Of the dense tensors and the scales. A name is converted; None keeps the model's.
    dtype: Any = None
    #: Whether scales may be folded into the weights. None: where that gains much.
    fold: bool | None = None

    def __post_init__(self) -> None:
        self._check_choices()
        if self.memory_budget is not None:
            object.__setattr__(
                self, "memory_budget", size_in_bytes(self.memory_budget, "--memory-budget (memory_budget)")
            )
        for name, least in (("num_samples", 1), ("max_length", 1), ("seed", 0)):
            value = getattr(self, name)
            if (value is not None or name == "seed") and (not isinstance(value, int) or not least <= value < 2**63):
                raise HfQuantError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if self.text_column is not None and (self.dataset is None or not isinstance(self.text_column, str)):
            raise HfQuantError("--text-column (text_column) is the name of a column of the dataset; give both.")
        size = self.group_size
        if size is not None and (not isinstance(size, int) or (size < 1 and size != -1)):
            raise HfQuantError(f"group_size must be a positive whole number, or -1 for per channel, not {size!r}.")
        if self.device is not None:
            try:
                torch.zeros(1, device=own_device(self.device)).item()
            except (RuntimeError, AssertionError, TypeError, ImportError) as error:
                cause = str(error).partition("\n")[0][:120]
                raise HfQuantError(f"The device {self.device!r} cannot be used ({cause}); try 'cpu'.") from None

    def _check_choices(self) -> None:
        if self.size is not None and self.bits is not None:
            raise HfQuantError("--size (size) and --bits (bits) state the same limit; give one of them.")
        if self.size is not None:
            object.__setattr__(self, "size", size_in_bytes(self.size, "--size (size)", least=1))
        if self.bits is not None and not (type(self.bits) in (int, float) and 0 < self.bits <= 64):
            raise HfQuantError(f"--bits (bits) is the mean bits per parameter, such as 4.5, not {self.bits!r}.")
        if not isinstance(self.fold, bool | None):
            raise HfQuantError(f"fold is {self.fold!r:.60}; pass True or False.")
        allowed = {"embedding_bits": range(2, 9), "runtime": RUNTIMES, "method": METHODS, "dtype": DTYPES}
        for name, values in allowed.items():
            value = getattr(self, name)
            value = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
            value = value.lower() if isinstance(value, str) else value
            if value is not None and not (type(value) in (int, str) and value in values):
                flag, known = name.replace("_", "-"), ", ".join(map(str, values))
                raise HfQuantError(f"--{flag} ({name}) is {value!r:.60}; use one of {known}.")
            object.__setattr__(self, name, DTYPES.get(value) if name == "dtype" else value)
        ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore or ()
        if not isinstance(ignore, list | tuple) or not all(isinstance(entry, str) and entry for entry in ignore):
            raise HfQuantError(f"--ignore (ignore) takes names or patterns of layers, not {self.ignore!r:.60}.")
        if quoted := [entry for entry in ignore if entry.startswith(CURLY_QUOTES)]:
            raise HfQuantError(f"--ignore (ignore) has {quoted[0]:.80} in curly quotes. Replace them by straight ones.")
        object.__setattr__(self, "ignore", tuple(ignore) or None)

    @property
    def has_target(self) -> bool:
        return self.size is not None or self.bits is not None

    @property
    def changes_recipe(self) -> bool:
        """Whether a preset's name no longer says what is run."""
        chosen = self.has_target or self.embedding_bits or self.method or self.ignore or self.fold is not None
        return bool(chosen or self.runtime == "llama.cpp")

    @property
    def rows(self) -> int:
        return self.num_samples or (WRITTEN_ROWS if self.dataset is None else DATASET_ROWS)

    @property
    def length(self) -> int:
        return self.max_length or ROW_LENGTH


def size_in_bytes(size: int | str, what: str, least: int = 0) -> int:
    # accelerate's parser reads "92Mb" and "92mb" as bits.
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?)b?|b)?", str(size).strip().lower())
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    count = int(Decimal(found[1]) * unit) if found else -1
    if count < least or not found or (unit == 1 and "." in found[1]):
        raise HfQuantError(f"{what} {size!r} is not a size. Give a number of bytes, or text such as 500MB or 5GB.")
    return count
