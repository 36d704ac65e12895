"""`quantize_and_push`, and the `save_pretrained` and `push_to_hub` of a quantized model."""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter import with_adapter
from hf_quant_plugin.checkpoint.provenance import source_folders
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.checkpoint.staging import Staging, check_output, discard
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.export.writer import is_gguf
from hf_quant_plugin.hub import jobs
from hf_quant_plugin.hub.card import write_card
from hf_quant_plugin.hub.failures import naming_retry
from hf_quant_plugin.hub.finishing import Checks
from hf_quant_plugin.hub.model_push import (
    finish_and_push,
    merged_adapters,
    provenance_to_save,
    push_state,
    retry_options,
    save_to_cache,
    save_whole,
)
from hf_quant_plugin.hub.origins import Origins
from hf_quant_plugin.hub.push import Published, push, retry_command
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.loading import saving
from hf_quant_plugin.loading.history import provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.oneshot.streamed import local_inputs
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.utils.files import write_json
from hf_quant_plugin.utils.options import Options, size_in_bytes

MAX_SHARD_SIZE = "5GB"
_NOT_FOR_THE_HUB = (
    *("save_peft_format", "save_original_format", "safe_serialization"),
    *("save_compressed", "quantization_format", "skip_sparsity_compression_stats"),
)


def quantize_and_push(
    model: PathArgument | nn.Module,
    repo_id: str,
    recipe: RecipeLike | None = None,
    *,
    output: PathArgument | None = None,
    overwrite: bool = False,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    token: str | bool | None = None,
    commit_message: str | None = None,
    max_kl: float | None = None,
    eval_dataset: Any = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    base_model: PathArgument | None = None,
    **options: Any,
) -> Published | None:
    """Quantize a Hub id, a folder or a model in memory; check the result; and push it with a card, in one commit.

    `options` are those of `quantize`. The files are kept in `output`; without it they pass through the Hugging Face
    cache. A model whose KL from its base exceeds `max_kl` (default 1) stays on disk and is not pushed. `revision` is
    the branch to push to, and `model_revision` the one to read. Under torchrun, ranks other than 0 return None.
    With `runtime="llama.cpp"`, or an `output` that ends in .gguf, a GGUF file is pushed. An adapter is merged into its
    base, or into `base_model`.

    A model from a private repository goes to a private one, unless `private` is False. `overwrite` replaces an earlier
    result in `output`, and in the repository others' weights, a GGUF file of the same name and an edited card.
    """
    destination = Destination(repo_id, private, revision, create_pr, token, commit_message, overwrite=overwrite)
    access: dict[str, Any] = {"token": token, "trust_remote_code": trust_remote_code}
    backend = options.pop("backend", "auto")
    settings = Options(**options)
    checks = Checks(Text(eval_dataset, calibration=settings), max_kl, settings)
    if not isinstance(model, nn.Module):
        source = CheckpointSource.of(model, revision=model_revision, **access)
        source = with_adapter(source, None if base_model is None else source.other(base_model))
        job = jobs.prepare(source, output, recipe, settings, destination, overwrite, max_shard_size, eval_dataset)
        if (report := jobs.write(job, output, checks, destination)) is None:
            return None
        if settings.progress:
            print(report, file=sys.stderr)
        published = push(jobs.folder_of(job), checks, destination, jobs.export(job, output))
        jobs.complete(job, output)
        return published

    if is_gguf(output):
        raise UnsupportedError("For a model in memory, `output` is a folder. runtime='llama.cpp' pushes it as GGUF.")
    jobs.choose_format(destination, settings)
    inputs = local_inputs(recipe, settings.dataset, settings.tokenizer, eval_dataset)
    recipe, max_shard_bytes = load_recipe(recipe), size_in_bytes(max_shard_size, "The shard size", least=1)
    with planned(model, recipe, settings):
        origin = provenance_of(LazyState.of(model), dense=True, **access)
    inputs += source_folders(origin.source)
    if output is not None:
        check_output(output, inputs, overwrite)
    checks.text.source = origin.source
    checks.text.check(model, find_tokenizer(settings.tokenizer, origin.source))
    destination.open(Origins.of(origin, merged_adapters(model)))
    quantize_model(model, recipe, settings, origin, backend=backend)
    state = LazyState.of(model)
    provenance = provenance_to_save(state, needs_report=True, **access)
    if output is None:
        folder = save_to_cache(state, provenance, destination, max_shard_bytes)
    else:
        folder = save_whole(state, provenance, Staging(output, inputs, overwrite), max_shard_bytes)
    with naming_retry(lambda: retry_command(folder, destination, checks, retry_options(model, eval_dataset))):
        published = finish_and_push(folder, model, provenance, destination, checks)
    if output is None:
        discard(folder)
    return published


def save_model(
    model: Any,
    save_directory: PathArgument,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    variant: str | None = None,
    token: str | bool | None = None,
    distributed_checkpoint: bool = False,
    **others: Any,
) -> None:
    """A quantized model's `save_pretrained`. With `push_to_hub`, `others` are PushArguments."""
    folder, max_shard_bytes = Path(save_directory), size_in_bytes(max_shard_size, "The shard size", least=1)
    if folder.is_file():
        raise HfQuantError(f"{folder} is a file; save_pretrained needs a folder.")
    if distributed_checkpoint:
        raise UnsupportedError("A quantized model is not sharded over ranks; leave out distributed_checkpoint.")
    if not model.should_save_on_this_rank(is_main_process):
        return
    _report_unhonoured(model, others)
    state = LazyState.of(model, state_dict)
    provenance = provenance_to_save(state, needs_report=push_to_hub, token=token)
    copies = saving.save(state, provenance, folder, max_shard_bytes, variant)
    if variant is None:
        write_card(folder, folder.resolve().name, model, provenance)
    if provenance.report is None and (repositories := [*provenance.repositories, *merged_adapters(model)]):
        # A later `hf-quant push` of the folder has to know whether the weights are private.
        write_json(folder / CONVERSION_FILE, {"version": 1, "made_from": repositories, "copied_files": copies})
    if push_to_hub:
        given = {key: value for key, value in others.items() if key not in _NOT_FOR_THE_HUB}
        given = {"repo_id": folder.resolve().name, **given, "token": token}
        # A repository gets the plain file names, which the folder of a variant does not have.
        push_state(state, provenance, given, max_shard_bytes, folder if variant is None else None)


def _report_unhonoured(model: Any, arguments: dict[str, Any]) -> None:
    """Warn of those arguments of llm-compressor's `save_pretrained` that have no effect here."""
    config = saving.current_config(model) if arguments.keys() & {"save_compressed", "quantization_format"} else None
    stored = config.to_dict()["format"] if config else "dense"
    asked = getattr(arguments.get("quantization_format"), "value", arguments.get("quantization_format"))
    faults = []
    if config and arguments.get("save_compressed") is False:
        faults.append("save_compressed=False is not honoured; call model.dequantize() first to save floats.")
    if config and asked not in (None, stored):
        faults.append(f"quantization_format={asked!r} is not honoured; set `format` in the recipe's group instead.")
    for fault in faults:
        warnings.warn(f"{fault} The model is saved as {stored}.", FallbackWarning, stacklevel=2)


def push_model(
    model: PreTrainedModel, repo_id: str, *, max_shard_size: int | str | None = MAX_SHARD_SIZE, **others: Any
) -> CommitInfo:
    """A quantized model's `push_to_hub`. `others` are PushArguments."""
    max_shard_bytes = size_in_bytes(max_shard_size or MAX_SHARD_SIZE, "The shard size", least=1)
    state = LazyState.of(model)
    provenance = provenance_to_save(state, needs_report=True, token=others.get("token"))
    return push_state(state, provenance, {**others, "repo_id": repo_id}, max_shard_bytes).commit
