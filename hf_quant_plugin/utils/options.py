"""What a user can set for a run, besides the recipe."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.ranks import own_device

DATASET_ROWS = 128
WRITTEN_ROWS = 32
ROW_LENGTH = 512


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

    def __post_init__(self) -> None:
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

    @property
    def rows(self) -> int:
        return self.num_samples or (WRITTEN_ROWS if self.dataset is None else DATASET_ROWS)

    @property
    def length(self) -> int:
        return self.max_length or ROW_LENGTH


def size_in_bytes(size: int | str, what: str, least: int = 0) -> int:
    try:
        count = convert_file_size_to_int(int(size) if isinstance(size, str) and size.isdecimal() else size)
    except (ValueError, AttributeError, OverflowError):
        count = -1
    if count < least:
        raise HfQuantError(f"{what} {size!r} is not a size. Give a number of bytes, or text such as 500MB or 5GB.")
    return count
