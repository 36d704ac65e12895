"""Saving a model that is in memory and pushing that folder, so that a failed push never costs the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance, source_folders
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.workflows.finishing import Checks, finish
from hf_quant_plugin.make.workflows.hub.failures import naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.make.workflows.push import Published, cached_output, push, retry_command
from hf_quant_plugin.write.saving import save as saving
from hf_quant_plugin.write.saving.card.model_card import write_card
from hf_quant_plugin.write.saving.staging import Staging, discard


@dataclass
class PushArguments:
    """The arguments of a quantized model's `push_to_hub`. The last four are ours; see `quantize_and_push`."""

    repo_id: str
    commit_message: str | None = None
    commit_description: str | None = None
    private: bool | None = None
    token: str | bool | None = None
    revision: str | None = None
    create_pr: bool = False
    tags: Sequence[str] | str | None = None
    visibility: str | None = None
    resource_group_id: str | None = None
    region: str | None = None
    base_model: PathArgument | None = None
    max_kl: float | None = None
    eval_dataset: Any = None
    overwrite: bool = False

    @classmethod
    def split(cls, given: dict[str, Any]) -> tuple["PushArguments", list[str]]:
        """The arguments, and the names of those that are unknown."""
        known = {field.name for field in fields(cls)}
        return cls(**{key: given[key] for key in given.keys() & known}), sorted(given.keys() - known)

    def destination(self) -> Destination:
        private = self.private if self.visibility is None else self.private or self.visibility != "public"
        options = {"resource_group_id": self.resource_group_id, "region": self.region}
        return Destination(
            self.repo_id,
            private,
            self.revision,
            self.create_pr,
            self.token,
            self.commit_message,
            self.commit_description,
            {key: value for key, value in options.items() if value},
            overwrite=self.overwrite,
        )


def push_state(
    state: LazyState, provenance: Provenance, given: dict[str, Any], max_shard_bytes: int, saved: Path | None = None
) -> Published:
    """Push the folder `saved`, or else a copy in the cache.

    The model is on disk before any argument is checked or any request is sent, since it may have taken hours to make.
    """
    model, (arguments, unknown) = state.model, PushArguments.split(given)
    destination = arguments.destination()
    if saved is not None:
        saving.verify(state, provenance, _open_saved(saved, model, provenance))
    folder = saved or save_to_cache(state, provenance, destination, max_shard_bytes)
    checks = Checks(
        EvaluationData(arguments.eval_dataset), None, Options(device=None if model.device.type == "meta" else model.device)
    )
    options = retry_options(model, arguments.eval_dataset, arguments.base_model)
    with naming_retry(lambda: retry_command(folder, destination, checks, options)):
        if unknown:
            raise HfQuantError(f"A push has no argument {unknown[0]!r}; leave it out.")
        if arguments.visibility not in (None, "public", "private"):
            raise HfQuantError("visibility is 'public' or 'private'.")
        if arguments.visibility is not None and arguments.private is not None:
            raise HfQuantError("visibility does not go together with private=; give one of them.")
        checks = replace(checks, max_kl=arguments.max_kl)
        if arguments.base_model is not None:
            access = {"token": arguments.token, "trust_remote_code": has_own_code(model)}
            provenance.base = with_adapter(CheckpointSource.of(arguments.base_model, None, **access))
        destination.open(Origins.of(provenance))
        tags = [arguments.tags] if isinstance(arguments.tags, str) else arguments.tags or []
        published = finish_and_push(folder, model, provenance, destination, checks, [*(model.model_tags or ()), *tags])
    if saved is None:
        discard(folder)
    return published


def retry_options(model: nn.Module, eval_dataset: object, base_model: PathArgument | None = None) -> list[str]:
    """What `hf-quant push` needs to measure a folder as this push would have."""
    options = ["--trust-remote-code"] if has_own_code(model) else []
    for option, value in (("--base-model", base_model), ("--eval-dataset", eval_dataset)):
        if isinstance(value, str | os.PathLike):
            options += [option, os.fspath(value)]
    return options


def _open_saved(folder: Path, model: nn.Module, provenance: Provenance) -> CheckpointSource:
    source = provenance.source
    trusted = has_own_code(model) or (source is not None and source.trust_remote_code)
    return CheckpointSource.of(folder, token=source.token if source else None, trust_remote_code=trusted)


def save_whole(state: LazyState, provenance: Provenance, staging: Staging, max_shard_bytes: int) -> Path:
    """Write the model and read it back. Its folder appears only if both succeed."""
    with staging:
        saving.save(state, provenance, staging.draft(), max_shard_bytes)
        saving.verify(state, provenance, _open_saved(staging.draft(), state.model, provenance))
        write_card(staging.draft(), staging.output.name, state.model, provenance)
        staging.publish()
    return staging.output


def save_to_cache(state: LazyState, provenance: Provenance, destination: Destination, max_shard_bytes: int) -> Path:
    """Write the model to a folder in the cache that is named for its weights."""
    staging = Staging(cached_output(destination, "saved"), source_folders(provenance.source), overwrite=True)
    saved = save_whole(state, provenance, staging, max_shard_bytes)
    folder = cached_output(destination, CheckpointSource.of(saved).digest()[:12])
    if folder.exists() and folder.resolve() not in map(Path, source_folders(provenance.source)):
        discard(folder)
    return saved if folder.exists() else saved.rename(folder)


def finish_and_push(
    folder: Path,
    model: nn.Module,
    provenance: Provenance,
    destination: Destination,
    checks: Checks,
    tags: Sequence[str] = (),
) -> Published:
    finish(_open_saved(folder, model, provenance), destination.repo_id, provenance, checks, tags)
    return push(folder, checks, destination)
