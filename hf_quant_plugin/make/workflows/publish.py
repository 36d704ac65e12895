"""`quantize_and_push`, and the `push_to_hub` of a quantized model."""

import inspect
import sys
from typing import Any

from huggingface_hub import CommitInfo
from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.provenance import source_folders
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.history import provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.make.oneshot.streamed import local_inputs
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.workflows import jobs
from hf_quant_plugin.make.workflows.finishing import Checks
from hf_quant_plugin.make.workflows.hub.failures import naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.make.workflows.model_push import (
    finish_and_push,
    push_state,
    retry_options,
    save_to_cache,
    save_whole,
)
from hf_quant_plugin.make.workflows.push import Published, push, retry_command
from hf_quant_plugin.utils.sizes import size_in_bytes
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import is_gguf
from hf_quant_plugin.write.saving.save_pretrained import MAX_SHARD_SIZE, merged_adapters, provenance_to_save, save_model
from hf_quant_plugin.write.saving.staging import Staging, check_output, discard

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
    checks = Checks(EvaluationData(eval_dataset, calibration=settings), max_kl, settings)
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


def save_and_push(model: PreTrainedModel, **arguments: Any) -> None:
    """A quantized model's `save_pretrained(push_to_hub=True)`. The arguments that it does not use are PushArguments."""
    if (saved := save_model(model, **arguments)) is None:
        return
    for_saving = {*inspect.signature(save_model).parameters, *_NOT_FOR_THE_HUB} - {"token"}
    given = {key: value for key, value in arguments.items() if key not in for_saving}
    # A repository gets the plain file names, which the folder of a variant does not have.
    folder = saved.folder if saved.variant is None else None
    given = {"repo_id": saved.folder.resolve().name, **given}
    push_state(saved.state, saved.provenance, given, saved.max_shard_bytes, folder)


def push_model(
    model: PreTrainedModel, repo_id: str, *, max_shard_size: int | str | None = MAX_SHARD_SIZE, **others: Any
) -> CommitInfo:
    """A quantized model's `push_to_hub`. `others` are PushArguments."""
    max_shard_bytes = size_in_bytes(max_shard_size or MAX_SHARD_SIZE, "The shard size", least=1)
    state = LazyState.of(model)
    provenance = provenance_to_save(state, needs_report=True, token=others.get("token"))
    return push_state(state, provenance, {**others, "repo_id": repo_id}, max_shard_bytes).commit
