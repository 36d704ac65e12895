"""`quantize_and_push`, and the `save_pretrained` and `push_to_hub` of a quantized model."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance, record_repositories, repositories_behind, source_folders
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.checkpoint.staging import Staging, check_output, discard
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.export.writer import is_gguf
from hf_quant_plugin.hub import jobs
from hf_quant_plugin.hub.card import write_card
from hf_quant_plugin.hub.failures import naming_retry
from hf_quant_plugin.hub.finishing import Checks, finish
from hf_quant_plugin.hub.origins import Origins
from hf_quant_plugin.hub.push import Published, cached_output, push, retry_command
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.loading import saving
from hf_quant_plugin.loading.history import has_own_code, provenance_of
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
    destination.open(Origins.of(origin, _merged_adapters(model)))
    quantize_model(model, recipe, settings, origin, backend=backend)
    state = LazyState.of(model)
    provenance = _provenance_to_save(state, needs_report=True, **access)
    if output is None:
        folder = _save_to_cache(state, provenance, destination, max_shard_bytes)
    else:
        folder = _save_whole(state, provenance, Staging(output, inputs, overwrite), max_shard_bytes)
    with naming_retry(lambda: retry_command(folder, destination, checks, _retry_options(model, eval_dataset))):
        published = _finish_and_push(folder, model, provenance, destination, checks)
    if output is None:
        discard(folder)
    return published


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
    provenance = _provenance_to_save(state, needs_report=push_to_hub, token=token)
    copies = saving.save(state, provenance, folder, max_shard_bytes, variant)
    if variant is None:
        write_card(folder, folder.resolve().name, model, provenance)
    if provenance.report is None and (repositories := [*provenance.repositories, *_merged_adapters(model)]):
        # A later `hf-quant push` of the folder has to know whether the weights are private.
        write_json(folder / CONVERSION_FILE, {"version": 1, "made_from": repositories, "copied_files": copies})
    if push_to_hub:
        given = {key: value for key, value in others.items() if key not in _NOT_FOR_THE_HUB}
        given = {"repo_id": folder.resolve().name, **given, "token": token}
        # A repository gets the plain file names, which the folder of a variant does not have.
        _push_state(state, provenance, given, max_shard_bytes, folder if variant is None else None)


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
    provenance = _provenance_to_save(state, needs_report=True, token=others.get("token"))
    return _push_state(state, provenance, {**others, "repo_id": repo_id}, max_shard_bytes).commit


def _push_state(
    state: LazyState, provenance: Provenance, given: dict[str, Any], max_shard_bytes: int, saved: Path | None = None
) -> Published:
    """Push the folder `saved`, or else a copy in the cache.

    The model is on disk before any argument is checked or any request is sent, since it may have taken hours to make.
    """
    model, (arguments, unknown) = state.model, PushArguments.split(given)
    destination = arguments.destination()
    if saved is not None:
        saving.verify(state, provenance, _open_saved(saved, model, provenance))
    folder = saved or _save_to_cache(state, provenance, destination, max_shard_bytes)
    checks = Checks(
        Text(arguments.eval_dataset), None, Options(device=None if model.device.type == "meta" else model.device)
    )
    options = _retry_options(model, arguments.eval_dataset, arguments.base_model)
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
        published = _finish_and_push(folder, model, provenance, destination, checks, [*(model.model_tags or ()), *tags])
    if saved is None:
        discard(folder)
    return published


def _provenance_to_save(state: LazyState, needs_report: bool, **access: Any) -> Provenance:
    """The model's provenance, with a report that names every repository behind the weights, changed or not."""
    provenance = provenance_of(state, **access)
    if provenance.report is None and needs_report:
        provenance.report = Report()
    if provenance.report is not None:
        record_repositories(provenance.report, [*provenance.repositories, *_merged_adapters(state.model)])
    return provenance


def _merged_adapters(model: nn.Module) -> list[str]:
    """The Hub repositories behind the adapters that were loaded into this model, and may have been merged."""
    found = []
    for name in vars(model).get("_hf_quant_adapter_names", ()):
        with suppress(HfQuantError):  # The folder is gone.
            found += repositories_behind(CheckpointSource.of(name))
    return found


def _retry_options(model: nn.Module, eval_dataset: object, base_model: PathArgument | None = None) -> list[str]:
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


def _save_whole(state: LazyState, provenance: Provenance, staging: Staging, max_shard_bytes: int) -> Path:
    """Write the model and read it back. Its folder appears only if both succeed."""
    with staging:
        saving.save(state, provenance, staging.draft(), max_shard_bytes)
        saving.verify(state, provenance, _open_saved(staging.draft(), state.model, provenance))
        write_card(staging.draft(), staging.output.name, state.model, provenance)
        staging.publish()
    return staging.output


def _save_to_cache(state: LazyState, provenance: Provenance, destination: Destination, max_shard_bytes: int) -> Path:
    """Write the model to a folder in the cache that is named for its weights."""
    staging = Staging(cached_output(destination, "saved"), source_folders(provenance.source), overwrite=True)
    saved = _save_whole(state, provenance, staging, max_shard_bytes)
    folder = cached_output(destination, CheckpointSource.of(saved).digest()[:12])
    if folder.exists() and folder.resolve() not in map(Path, source_folders(provenance.source)):
        discard(folder)
    return saved if folder.exists() else saved.rename(folder)


def _finish_and_push(
    folder: Path,
    model: nn.Module,
    provenance: Provenance,
    destination: Destination,
    checks: Checks,
    tags: Sequence[str] = (),
) -> Published:
    finish(_open_saved(folder, model, provenance), destination.repo_id, provenance, checks, tags)
    return push(folder, checks, destination)
