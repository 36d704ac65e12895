"""`quantize_and_push`, and the `save_pretrained` and `push_to_hub` of a quantized model."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.adapter import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.checkpoint.staging import Staging, check_output
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.export.writer import is_gguf
from hf_quant_plugin.hub import jobs
from hf_quant_plugin.hub.card import write_card
from hf_quant_plugin.hub.finishing import Checks, finish
from hf_quant_plugin.hub.push import Published, cached_output, push
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.loading import saving
from hf_quant_plugin.loading.history import has_own_code, provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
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
    """
    destination = Destination(repo_id, private, revision, create_pr, token, commit_message)
    access: dict[str, Any] = {"token": token, "trust_remote_code": trust_remote_code}
    backend = options.pop("backend", "auto")
    settings = Options(**options)
    checks = Checks(Text(eval_dataset, calibration=settings), max_kl, settings)
    if not isinstance(model, nn.Module):
        source = CheckpointSource.of(model, revision=model_revision, **access)
        source = with_adapter(source, None if base_model is None else source.other(base_model))
        job = jobs.prepare(source, output, recipe, settings, destination, overwrite, max_shard_size)
        if jobs.write(job, checks, destination) is None:
            return None
        file = jobs.export(job, output, keep=True)
        return push(jobs.folder_of(job), checks, destination, keep=output is not None and not file, file=file)

    if is_gguf(output):
        raise UnsupportedError("For a model in memory, `output` is a folder. runtime='llama.cpp' pushes it as GGUF.")
    jobs.choose_format(destination, settings)
    recipe, max_shard_bytes = load_recipe(recipe), size_in_bytes(max_shard_size, "The shard size", least=1)
    with planned(model, recipe, settings):
        origin = provenance_of(LazyState.of(model), dense=True, **access)
    if output is not None:
        check_output(output, origin.source.folder if origin.source else None, overwrite)
    checks.text.source = origin.source
    checks.text.check(model, find_tokenizer(settings.tokenizer, origin.source))
    destination.open(origin.dense_repository)
    quantize_model(model, recipe, settings, origin, backend=backend)
    provenance = provenance_of(LazyState.of(model), **access)
    return _push_model(model, provenance, destination, checks, output, overwrite, max_shard_bytes)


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
    """A quantized model's `save_pretrained`. With `push_to_hub`, `others` are the arguments of `push_model`."""
    folder, max_shard_bytes = Path(save_directory), size_in_bytes(max_shard_size, "The shard size", least=1)
    if folder.is_file():
        raise HfQuantError(f"{folder} is a file; save_pretrained needs a folder.")
    if distributed_checkpoint:
        raise UnsupportedError("A quantized model is not sharded over ranks; leave out distributed_checkpoint.")
    if not model.should_save_on_this_rank(is_main_process):
        return
    _report_unhonoured(model, others, push_to_hub)
    state = LazyState.of(model, state_dict)
    provenance = provenance_of(state, token=token)
    saving.save(state, provenance, folder, max_shard_bytes, variant)
    if variant is None:
        write_card(folder, folder.resolve().name, model, provenance)
    if push_to_hub:
        hub_options = {key: value for key, value in others.items() if key in inspect.signature(push_model).parameters}
        hub_options.setdefault("repo_id", folder.resolve().name)
        push_model(model, token=token, max_shard_size=max_shard_size, **hub_options)


def _report_unhonoured(model: Any, arguments: dict[str, Any], pushing: bool) -> None:
    """The first two are llm-compressor's. transformers ignores unknown arguments, unless it pushes."""
    config = saving.current_config(model) if arguments.keys() & {"save_compressed", "quantization_format"} else None
    stored = config.to_dict()["format"] if config else "dense"
    asked = getattr(arguments.get("quantization_format"), "value", arguments.get("quantization_format"))
    faults = []
    if config and arguments.get("save_compressed") is False:
        faults.append("save_compressed=False is not honoured; call model.dequantize() first to save floats.")
    if config and asked not in (None, stored):
        faults.append(f"quantization_format={asked!r} is not honoured; set `format` in the recipe's group instead.")
    known = {*inspect.signature(push_model).parameters, *_NOT_FOR_THE_HUB}
    if pushing and (unknown := arguments.keys() - known):
        raise HfQuantError(f"save_pretrained(push_to_hub=True) has no argument {min(unknown)!r}; leave it out.")
    for fault in faults:
        warnings.warn(f"{fault} The model is saved as {stored}.", FallbackWarning, stacklevel=2)


def push_model(
    model: Any,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = MAX_SHARD_SIZE,
    tags: Sequence[str] | str | None = None,
    visibility: str | None = None,
    resource_group_id: str | None = None,
    region: str | None = None,
    base_model: PathArgument | None = None,
    max_kl: float | None = None,
    eval_dataset: Any = None,
) -> CommitInfo:
    """A quantized model's `push_to_hub`. The last three arguments are ours; see `quantize_and_push`."""
    if visibility not in (None, "public", "private") or (visibility and private is not None):
        raise HfQuantError("visibility is 'public' or 'private', and does not go together with private=.")
    private = private if visibility is None else visibility == "private"
    more = {key: value for key, value in {"resource_group_id": resource_group_id, "region": region}.items() if value}
    destination = Destination(repo_id, private, revision, create_pr, token, commit_message, commit_description, more)
    tags = [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
    max_shard_bytes = size_in_bytes(max_shard_size or MAX_SHARD_SIZE, "The shard size", least=1)
    checks = Checks(Text(eval_dataset), max_kl, Options(device=None if model.device.type == "meta" else model.device))
    provenance = provenance_of(LazyState.of(model), token=token)
    if base_model is not None:
        provenance.base = with_adapter(
            CheckpointSource.of(base_model, token=token, trust_remote_code=has_own_code(model))
        )
    destination.open(provenance.dense_repository)
    return _push_model(model, provenance, destination, checks, None, False, max_shard_bytes, tags).commit


def _push_model(
    model: Any,
    provenance: Provenance,
    destination: Destination,
    checks: Checks,
    output: PathArgument | None,
    overwrite: bool,
    max_shard_bytes: int,
    tags: Sequence[str] = (),
) -> Published:
    state, source, keep = LazyState.of(model), provenance.source, output is not None
    provenance.report = provenance.report or Report()
    trusted = has_own_code(model) or (source is not None and source.trust_remote_code)
    output, home = output or cached_output(destination), source.folder if source else None
    with Staging(output, home, overwrite or not keep) as staging:
        saving.save(state, provenance, staging.draft(), max_shard_bytes)
        draft = CheckpointSource.of(staging.draft(), token=destination.token, trust_remote_code=trusted)
        saving.verify(state, provenance, draft)
        finish(draft, destination.repo_id, provenance, checks, tags)
        staging.publish()
    return push(staging.output, checks, destination, keep)
