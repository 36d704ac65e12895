"""The options of `quantize`, which `HfQuantConfig`, `quantize_and_push` and `hf-quant quantize` take too.

To add an option, add a key to one of the three groups. The code then reads it as an attribute of `Options`.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, Unpack

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.options import validators
from hf_quant_plugin.make.options.declaration import Option, checked_values
from hf_quant_plugin.write.runtimes.table import RUNTIMES, get_runtime, runtime_help

if TYPE_CHECKING:
    from os import PathLike

    import torch
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

#: The default number of calibration rows from a data set, and without one.
DATASET_ROWS = 128
GENERAL_ROWS = 32
#: The default number of tokens to which a row is cut.
ROW_LENGTH = 512
#: The modifiers that each value of `method` stands for.
METHODS = {
    "rtn": ("QuantizationModifier",),
    "gptq": ("GPTQModifier",),
    "awq": ("AWQModifier", "QuantizationModifier"),
    "autoround": ("AutoRoundModifier",),
    "realign": ("RealignModifier",),
}


class DataOptions(TypedDict, total=False):
    """The options that choose the calibration data."""

    dataset: Annotated[
        Any,
        Option(
            "A file (jsonl, csv, parquet, txt, ...), a folder of images or audio, or a Hub id. "
            "Default: the general text that comes with the package.",
            "It may also be a `datasets.Dataset`, or a list of strings, chats, images, clips, token ids or dicts of "
            "tensors.",
            flags=("--dataset", "-d"),
            metavar="DATA",
        ),
    ]
    text_column: Annotated[
        str | None,
        Option(
            "The column that holds the text, the chats or the token ids. Default: found by name or content.",
            metavar="NAME",
        ),
    ]
    general_text: Annotated[
        bool | None,
        Option(
            "Make half of the rows general text. Default: for presets and sizes, but not for recipe files.",
            "A model that is calibrated on one kind of text alone is far worse on the other kinds.",
            check=validators.true_or_false,
            flags=("--general-text/--no-general-text",),
        ),
    ]
    tokenizer: Annotated[
        "str | PathLike[str] | PreTrainedTokenizerBase | ProcessorMixin | None",
        Option(
            "The folder or Hub id of the tokenizer to use and to save. Default: the model's own.",
            "It may also be a tokenizer or a processor in memory.",
            metavar="NAME",
        ),
    ]
    num_samples: Annotated[
        int | None,
        Option(
            f"The number of calibration rows. Default: {DATASET_ROWS} with a data set, and {GENERAL_ROWS} without.",
            "Rows of general text count too.",
            check=validators.whole_number(least=1),
            metavar="N",
        ),
    ]
    max_length: Annotated[
        int | None,
        Option(
            f"Rows are cut to this many tokens. Default: {ROW_LENGTH}.",
            check=validators.whole_number(least=1),
            metavar="N",
        ),
    ]
    shuffle: Annotated[bool, Option("Take rows at random, not from the start.", default=False)]
    seed: Annotated[
        int,
        Option(
            "The seed of every random choice. Default: 0.",
            default=0,
            check=validators.whole_number(least=0),
            metavar="N",
        ),
    ]


class RecipeOptions(TypedDict, total=False):
    """The options that change a recipe, or choose one without a recipe file."""

    size: Annotated[
        int | str | None,
        Option(
            "Fit the weight files in this size, such as 4GB, as accurately as can be. 3GB,4GB makes two models.",
            "It takes the place of a recipe. Each layer's width is chosen by its sensitivity, and the embedding and "
            "the head are packed too.",
            check=validators.byte_count(least=1),
            metavar="SIZE",
        ),
    ]
    bits: Annotated[
        float | None,
        Option(
            "A limit on the size, as mean bits per parameter, such as 4.5.", check=validators.mean_bits, metavar="N"
        ),
    ]
    group_size: Annotated[
        int | None,
        Option(
            "The number of weights per scale, or -1 for one scale per output channel. Default: the recipe's.",
            check=validators.group_size,
            metavar="N",
        ),
    ]
    embedding_bits: Annotated[
        int | None,
        Option(
            "Pack the embedding and the head too, with this many bits.",
            check=validators.one_of(range(2, 9)),
            metavar="N",
        ),
    ]
    runtime: Annotated[
        str | None,
        Option(runtime_help(), check=validators.one_of(RUNTIMES), metavar="NAME"),
    ]
    method: Annotated[
        str | None,
        Option(
            f"The algorithm for a preset or a size: {', '.join(METHODS)}. Default: realign.",
            check=validators.one_of(METHODS),
            metavar="NAME",
        ),
    ]
    ignore: Annotated[
        str | Sequence[str] | None,
        Option(
            "Layers to leave dense, such as down_proj or 'layers.0.*'. Several may be given.",
            "Each is a name, a part of a name, a wildcard or a `re:` pattern.",
            check=validators.layer_patterns,
            metavar="PATTERN",
            flag_type=list[str] | None,
        ),
    ]
    fold: Annotated[
        bool | None,
        Option(
            "Fold scales into the weights; vLLM then misreads the base's adapters. Default: where it gains much.",
            "This plugin still loads those adapters correctly.",
            check=validators.true_or_false,
            flags=("--fold/--no-fold",),
        ),
    ]
    dtype: Annotated[
        "str | torch.dtype | None",
        Option(
            "Cast the model to float32, bfloat16 or float16 first. Default: auto, which keeps its dtype.",
            "Scales are stored in that dtype.",
            check=validators.float_dtype,
            metavar="DTYPE",
            flag_type=Literal[validators.DTYPE_NAMES] | None,
        ),
    ]


class RunOptions(TypedDict, total=False):
    """The options that say where a run computes and what it shows."""

    device: Annotated[
        "str | torch.device | None",
        Option(
            "Where to compute, such as cpu or cuda:0. Default: auto, the fastest with room.",
            "One block at a time is moved there, and the model stays where it is. A model in memory computes where "
            "it is, unless this is given.",
            check=validators.usable_device,
            metavar="DEVICE",
        ),
    ]
    memory_budget: Annotated[
        int | str | None,
        Option(
            "Activations past this size, such as 500MB, go to temporary files.",
            check=validators.byte_count(least=0),
            metavar="SIZE",
        ),
    ]
    progress: Annotated[
        bool,
        Option(
            "Whether to show progress and the report on standard error.",
            default=True,
            flags=("--quiet", "-q"),
            off_help="Show no progress.",
        ),
    ]


class QuantizeOptions(DataOptions, RecipeOptions, RunOptions, total=False):
    """All options of `quantize`."""


class Options(SimpleNamespace):
    """The checked values of a run's options, with one attribute for each key of `QuantizeOptions`.

    Sizes are numbers of bytes here, `dtype` is a torch dtype or None, and `ignore` is a tuple or None.
    """

    def __init__(self, dataset: Any = None, /, **given: Unpack[QuantizeOptions]) -> None:
        super().__init__(**checked_values(QuantizeOptions, {"dataset": dataset, **given}))
        if self.size is not None and self.bits is not None:
            raise HfQuantError("--size (size) and --bits (bits) state the same limit; give one of them.")
        if self.text_column is not None and (self.dataset is None or not isinstance(self.text_column, str)):
            raise HfQuantError("--text-column (text_column) is the name of a column of the dataset; give both.")
        if self.general_text is False and self.dataset is None:
            raise HfQuantError("--no-general-text (general_text=False) leaves no text to calibrate on; give a dataset.")

    def replace(self, **changes: Unpack[QuantizeOptions]) -> Self:
        """A copy of the options with these values changed."""
        values: dict[str, Any] = {**vars(self), **changes}
        return type(self)(**values)

    @property
    def has_target(self) -> bool:
        """Whether the model has to fit a size, given in bytes or in bits per parameter."""
        return self.size is not None or self.bits is not None

    @property
    def adjusts_recipe(self) -> bool:
        """Whether the options choose the method, or how some layers are treated."""
        return bool(self.embedding_bits or self.method or self.ignore or self.fold is not None)

    @property
    def changes_recipe(self) -> bool:
        """Whether the options change a preset so that its name no longer says what is run."""
        return self.has_target or self.adjusts_recipe or get_runtime(self.runtime).changes_presets

    @property
    def rows(self) -> int:
        """The number of calibration rows."""
        if self.num_samples is not None:
            return self.num_samples
        return GENERAL_ROWS if self.dataset is None else DATASET_ROWS

    @property
    def length(self) -> int:
        """The number of tokens to which a calibration row is cut."""
        return self.max_length or ROW_LENGTH
