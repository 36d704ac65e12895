"""The options of a push, and the further ones of `quantize_and_push` and `hf-quant quantize`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, TypedDict

from hf_quant_plugin.make.options import validators
from hf_quant_plugin.make.options.declaration import Option
from hf_quant_plugin.make.options.quantizing import QuantizeOptions
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE


class TaskOptions(TypedDict, total=False):
    """The options that score a model and its base on the tasks of lm-evaluation-harness."""

    tasks: Annotated[
        str | Sequence[str] | None,
        Option(
            "Score the model and its base on these tasks of lm-evaluation-harness, such as arc_easy,piqa. "
            "A task's YAML file may be named too.",
            "Each model is then loaded whole, one after the other.",
            check=validators.names,
            metavar="NAMES",
        ),
    ]
    task_limit: Annotated[
        int | None,
        Option(
            "Use only the first so many questions of each task. Default: all.",
            check=validators.whole_number(least=1),
            metavar="N",
        ),
    ]
    task_shots: Annotated[
        int | None,
        Option(
            "The number of solved examples before each question. Default: the task's.",
            check=validators.whole_number(least=0),
            metavar="N",
        ),
    ]


class CheckOptions(TaskOptions, total=False):
    """The options of the checks that a model must pass before it is pushed."""

    eval_dataset: Annotated[Any, Option("A file or Hub id of text to measure quality on.", metavar="DATA")]
    max_kl: Annotated[
        float | None,
        Option(
            "Fail above this KL from the base model. Default: 1. No limit: inf.",
            "A model that fails stays on disk, and is not pushed.",
            metavar="KL",
        ),
    ]


class RepositoryOptions(TypedDict, total=False):
    """The options that describe the repository and the commit.

    Their values are checked in `Destination.check` and not here, because `push_to_hub` needs a Destination to name
    the command for a retry, even when a value is bad.
    """

    private: Annotated[
        bool | None,
        Option(
            "Whether a new repository is private. Default: private if the model comes from a private one.",
            flags=("--private/--public",),
        ),
    ]
    revision: Annotated[str | None, Option("The branch to commit to. It is created if need be.", metavar="BRANCH")]
    create_pr: Annotated[bool, Option("Open a pull request.", default=False)]
    commit_message: Annotated[str | None, Option("The commit's subject.", metavar="TEXT")]
    commit_description: Annotated[str | None, Option("The commit's body.", metavar="TEXT")]
    token: Annotated[
        str | bool | None, Option("The token for the Hub. Default: HF_TOKEN, or that of `hf auth login`.", flags=())
    ]
    visibility: Annotated[str | None, Option('"public" or "private", in place of `private`.', flags=())]
    resource_group_id: Annotated[str | None, Option("The resource group of a new repository.", flags=())]
    region: Annotated[str | None, Option("The storage region of a new repository.", flags=())]


class DestinationOptions(RepositoryOptions, total=False):
    """The options that say where a model is pushed, and what it may replace there."""

    overwrite: Annotated[
        bool,
        Option(
            "Replace what is in the way: an earlier result in an output folder, and in the repository others' "
            "weights, a GGUF file of the same name and an edited card.",
            default=False,
        ),
    ]


class PushOptions(CheckOptions, DestinationOptions, total=False):
    """All options of a push: those of a quantized model's `push_to_hub`, and of `hf-quant push`."""


class FileOptions(TypedDict, total=False):
    """The options that say how a dense checkpoint is read, and where the quantized one is written."""

    output: Annotated[
        str | PathLike[str] | None,
        Option(
            "The folder, or the .gguf file, to write.",
            "Without it, the files pass through the Hugging Face cache.",
            flags=("--output", "-o"),
            metavar="PATH",
            flag_type=Path | None,
        ),
    ]
    max_shard_size: Annotated[
        int | str,
        Option(f"The largest weight file. Default: {MAX_SHARD_SIZE}.", default=MAX_SHARD_SIZE, metavar="SIZE"),
    ]
    base_model: Annotated[
        str | PathLike[str] | None,
        Option("For an adapter, the model to merge it into. Default: the one that it names.", metavar="MODEL"),
    ]
    model_revision: Annotated[str | None, Option("The branch, tag or commit to read.", metavar="REVISION")]
    trust_remote_code: Annotated[bool, Option("Run the Python code that comes with the model.", default=False)]


class PipelineOptions(FileOptions, QuantizeOptions, PushOptions, total=False):
    """All options of `quantize_and_push` and `hf-quant quantize`."""
