"""Pushing a quantized model that is in memory. It is saved first, so that a failed push never costs the model."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance, source_folders
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.evaluation.harness import Harness
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.options.declaration import options_in, part_of, refuse_unknown
from hf_quant_plugin.make.options.pushing import DestinationOptions, PushOptions, TaskOptions
from hf_quant_plugin.make.workflows.finishing import Checks, finish
from hf_quant_plugin.make.workflows.hub.failures import naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.make.workflows.push import Published, Written, cached_output, measuring_flags, push, retry_command
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE
from hf_quant_plugin.utils.sizes import shard_size_in_bytes
from hf_quant_plugin.write.saving import save as saving
from hf_quant_plugin.write.saving.card.model_card import write_card
from hf_quant_plugin.write.saving.save_pretrained import provenance_to_save, save_model
from hf_quant_plugin.write.saving.staging import Staging, discard

#: The arguments of `push_to_hub` besides PushOptions. `base_model` is the dense model, if it is not the recorded one.
_METHOD_ARGUMENTS = ("max_shard_size", "tags", "base_model")
#: The arguments of transformers' and llm-compressor's `save_pretrained` that say nothing about a push.
_ONLY_FOR_SAVING = (
    *("save_peft_format", "save_original_format", "safe_serialization"),
    *("save_compressed", "quantization_format", "skip_sparsity_compression_stats"),
)


def push_model(model: PreTrainedModel, repo_id: str, **arguments: Any) -> CommitInfo:
    """The `push_to_hub` of a quantized model. It takes PushOptions, `max_shard_size`, `tags` and `base_model`."""
    state = LazyState.of(model)
    provenance = provenance_to_save(state, needs_report=True, token=arguments.get("token"))
    return _push_state(state, provenance, repo_id, arguments).commit


def save_and_push(model: PreTrainedModel, **arguments: Any) -> None:
    """The `save_pretrained(push_to_hub=True)` of a quantized model. The push gets the arguments that saving does not
    use.
    """
    saved = save_model(model, **{**arguments, "max_shard_size": _usable_shard_bytes(arguments)})
    if saved is None:
        return
    only_for_saving = {*inspect.signature(save_model).parameters, *_ONLY_FOR_SAVING} - {"token", "max_shard_size"}
    for_pushing = {name: value for name, value in arguments.items() if name not in only_for_saving}
    repo_id = for_pushing.pop("repo_id", saved.folder.resolve().name)
    # A repository gets the plain file names, which the folder of a variant does not have.
    folder = saved.folder if saved.variant is None else None
    _push_state(saved.state, saved.provenance, repo_id, for_pushing, folder)


def _push_state(
    state: LazyState, provenance: Provenance, repo_id: str, arguments: dict[str, Any], saved: Path | None = None
) -> Published:
    """Push the folder `saved`, or else a copy of the model that is first written to the cache.

    The model is on disk before any argument is checked or any request is sent, since it may have taken hours to make.
    """
    model, base_model = state.model, arguments.get("base_model")
    destination = Destination(repo_id, **part_of(DestinationOptions, arguments))
    folder = saved or save_to_cache(state, provenance, destination, _usable_shard_bytes(arguments))
    if saved is not None:
        saving.verify(state, provenance, _open_saved(saved, model, provenance))
    device = None if model.device.type == "meta" else model.device
    checks = Checks(EvaluationData(arguments.get("eval_dataset")), options=Options(device=device))

    def retry() -> str:
        return retry_command(folder, destination, checks, measuring_flags(has_own_code(model), checks, base_model))

    with naming_retry(retry):
        # A bad value raises here, so it does not get into the command for the retry.
        checks = replace(checks, max_kl=arguments.get("max_kl"), harness=Harness(**part_of(TaskOptions, arguments)))
        refuse_unknown(arguments, [*options_in(PushOptions), *_METHOD_ARGUMENTS])
        _shard_bytes(arguments)
        if base_model is not None:
            base = CheckpointSource.of(base_model, token=arguments.get("token"), trust_remote_code=has_own_code(model))
            provenance.base = with_adapter(base)
        destination.open(Origins.of(provenance))
        tags = _card_tags(model, arguments.get("tags"))
        published = finish_and_push(folder, model, provenance, destination, checks, tags)
    if saved is None:
        discard(folder)
    return published


def _shard_bytes(arguments: dict[str, Any]) -> int:
    """The bytes that the argument `max_shard_size` stands for. A bad size raises HfQuantError."""
    return shard_size_in_bytes(arguments.get("max_shard_size") or MAX_SHARD_SIZE)


def _usable_shard_bytes(arguments: dict[str, Any]) -> int:
    """The shard size to save with. The default stands in for a bad size, which is refused once the model is saved."""
    try:
        return _shard_bytes(arguments)
    except HfQuantError:
        return shard_size_in_bytes(MAX_SHARD_SIZE)


def _card_tags(model: PreTrainedModel, given: Sequence[str] | str | None) -> list[str]:
    """The model's own tags, followed by those that the user gave."""
    if isinstance(given, str):
        given = [given]
    return [*(model.model_tags or ()), *(given or ())]


def _open_saved(folder: Path, model: PreTrainedModel, provenance: Provenance) -> CheckpointSource:
    """The checkpoint in a folder to which the model was saved, with the token and the trust of the model's source."""
    source = provenance.source
    if source is None:
        return CheckpointSource.of(folder, trust_remote_code=has_own_code(model))
    return CheckpointSource.of(
        folder, token=source.token, trust_remote_code=has_own_code(model) or source.trust_remote_code
    )


def save_and_verify(state: LazyState, provenance: Provenance, staging: Staging, max_shard_bytes: int) -> Path:
    """Write the model, read it back, and return its folder. The folder appears only if both steps succeed."""
    with staging:
        saving.save(state, provenance, staging.draft(), max_shard_bytes)
        saving.verify(state, provenance, _open_saved(staging.draft(), state.model, provenance))
        write_card(staging.draft(), staging.output.name, state.model, provenance)
        staging.publish()
    return staging.output


def save_to_cache(state: LazyState, provenance: Provenance, destination: Destination, max_shard_bytes: int) -> Path:
    """Write the model to a folder in the cache that is named for its weights, and return that folder."""
    inputs = source_folders(provenance.source)
    staging = Staging(cached_output(destination, "saved"), inputs, overwrite=True)
    saved = save_and_verify(state, provenance, staging, max_shard_bytes)
    folder = cached_output(destination, CheckpointSource.of(saved).digest()[:12])
    if folder.exists() and folder.resolve() not in map(Path, inputs):
        discard(folder)
    # The name is still taken if the model was loaded from that folder, or if the user has added files to it.
    return saved if folder.exists() else saved.rename(folder)


def finish_and_push(
    folder: Path,
    model: PreTrainedModel,
    provenance: Provenance,
    destination: Destination,
    checks: Checks,
    tags: Sequence[str] = (),
) -> Published:
    """Complete and measure the folder to which a model was saved, and push it."""
    finish(_open_saved(folder, model, provenance), destination.repo_id, provenance, checks, tags)
    return push([Written(folder)], checks, destination)
