"""Finding what a model in memory was made from, and whether its weights have changed since."""

import copy
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.provenance import Provenance, find_base
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import FLOATS, as_bytes
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.loading.model_state import History, ModelState
from hf_quant_plugin.loading.origin import had_no_fold_record
from hf_quant_plugin.loading.state import LazyState, first_difference, harmless_casts
from hf_quant_plugin.loading.streaming import StreamedModel, open_checkpoint, open_dense
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.utils.wording import hub_id

CHANGED = (
    "The weights were changed after loading, or cannot be compared with their source, so the model is neither credited "
    "to that source nor measured against it."
)


def has_own_code(model: nn.Module) -> bool:
    """Whether the model's class came from a Hub repository or a folder, through `trust_remote_code`."""
    return type(model).__module__.startswith("transformers_modules.")


def remember(model: PreTrainedModel, provenance: Provenance, tokenizer_was_given: bool = False) -> None:
    """Store `provenance` as the model's history, with checksums of the weights that the model has now."""
    state = LazyState.of(model)
    base = provenance.base
    checksums = {}
    if base is not None:
        for key in state.tensors:
            tensor = state.read(key)
            checksums[key] = tensor.dtype, {_checksum(tensor, dtype, tensor.dtype) for dtype in harmless_casts(tensor)}
    ModelState(model).history = History(
        report=provenance.report,
        recipe=provenance.recipe,
        base=None if base is None else base.location,
        base_stamp=None if base is None else base.stamp(),
        checksums=checksums,
        tokenizer=provenance.tokenizer,
        tokenizer_was_given=tokenizer_was_given,
        folds=provenance.folds,
    )


def loaded_from(model: PreTrainedModel) -> CheckpointSource | None:
    """The checkpoint that `from_pretrained` read this model from, or None if it is gone."""
    origin = ModelState(model).origin
    if origin is not None:
        return _checkpoint_at(origin, _with_own_token(model, {}))
    return next(possible_sources(model, {}), None)


def stored_name(model: PreTrainedModel) -> str | None:
    """The Hub id or absolute folder that the model's weights were read from, or None if this package changed them."""
    state = ModelState(model)
    if state.history is not None:
        return None
    if state.origin is not None:
        return state.origin["name"]
    name = str(model.name_or_path)
    return hub_id(name) or str(Path(name).resolve())


def folds_of(model: PreTrainedModel, source: CheckpointSource | None = None) -> Folds:
    """The scales that are folded into this model, from its history or its checkpoint. Training does not undo them."""
    state = ModelState(model)
    if state.history is not None:
        return state.history.folds
    if state.fold_record is not None:
        return Folds.from_bytes(state.fold_record, f"{FOLDS_FILE} of {model.name_or_path}")
    if had_no_fold_record(model):
        return Folds()
    # The model was loaded before the plugin was imported, or from a commit whose record was out of reach then.
    source = source or loaded_from(model)
    with suppress(OSError):
        return source.folds() if source else Folds()
    return Folds()


def provenance_of(state: LazyState, dense: bool = False, **access: Any) -> Provenance:
    """The source, base model, report, recipe and folded scales of the model whose weights `state` reads.

    If the weights have changed since they were loaded or quantized, the result has no base, and its report says so.
    The report is a copy, which the caller may change.

    Pass `dense=True` for a model that is about to be quantized: the base is then that of the quantization to come.
    `access` may hold a `token` and `trust_remote_code`.
    """
    model = state.model
    history = ModelState(model).history
    access = _with_own_token(model, access)
    access["trust_remote_code"] = access.get("trust_remote_code") or has_own_code(model)
    source = _likeliest_source(state, access)
    # A model from another maker's checkpoint has been dequantized, and that checkpoint is its base.
    was_expanded = bool(dense and source and source.declared and source.declared.is_foreign)
    stored = None
    if source is not None:
        stored = _try_to_open(source, model, open_dense if was_expanded else open_checkpoint)

    if history is not None and not (was_expanded and history.recipe is None):
        provenance = _provenance_from_history(history, source, access)
        is_unchanged = _matches_checksums(state, history)
    elif source is not None:
        provenance = Provenance(source, source) if dense else _provenance_from_source(source)
        claims_nothing = not (provenance.base or provenance.report)
        is_unchanged = claims_nothing or _matches_checkpoint(state, stored)
    else:
        return Provenance(folds=folds_of(model))
    if not is_unchanged:
        provenance.base = None
        provenance.report = mark_changed(provenance.report or Report())
    if source and stored and source.is_saved_from(model) and _has_same_blocks(model, stored):
        provenance.unused = stored.unused
    provenance.folds = folds_of(model, source)
    return provenance


def mark_changed(report: Report) -> Report:
    """A copy of the report that says that the weights were changed, and has no base model and no quality figures."""
    notes = list(dict.fromkeys([*report.notes, CHANGED]))
    cleared = dict.fromkeys(["base_model", "base_revision", "base_subfolder", "base_variant", "quality"])
    return report.model_copy(update={**cleared, "weights_changed": True, "notes": notes})


def possible_sources(model: nn.Module, access: dict[str, Any]) -> Iterator[CheckpointSource]:
    """The checkpoints that the model may have been loaded from, and that can still be read.

    There are several only for a Hub model that was loaded before the plugin was imported: it may be from any commit in
    the cache. `access` may hold a `token` and `trust_remote_code`.
    """
    for location in _possible_locations(model):
        source = _checkpoint_at(location, _with_own_token(model, access))
        try:
            if source is not None and (source.raw_config or source.is_quantized):
                yield source
        except (HfQuantError, OSError) as error:
            warnings.warn(f"The files that came with the model cannot be had: {error}", FallbackWarning, stacklevel=2)


def _possible_locations(model: nn.Module) -> list[dict[str, Any]]:
    """The arguments of `CheckpointSource.of` for each checkpoint that the model may have been loaded from."""
    origin = ModelState(model).origin
    if origin is not None:
        return [origin]
    name = str(getattr(model, "name_or_path", None) or "")
    if not hub_id(name):
        return [{"name": name}] if name else []
    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    commits = [path.read_text("utf-8").strip() for path in cache.glob("refs/main")]
    commits += [path.name for path in cache.glob("snapshots/*")]
    return [{"name": name, "revision": commit} for commit in dict.fromkeys(commits)]


def _likeliest_source(state: LazyState, access: dict[str, Any]) -> CheckpointSource | None:
    """The checkpoint that the model came from. Among several, one with the same weights becomes the model's origin."""
    model = state.model
    sources = list(possible_sources(model, access))
    if len(sources) > 1 and ModelState(model).history is None:
        sources.sort(key=lambda source: not _matches_checkpoint(state, _try_to_open(source, model)))
        ModelState(model).origin = sources[0].location
    return sources[0] if sources else None


def _provenance_from_history(history: History, source: CheckpointSource | None, access: dict[str, Any]) -> Provenance:
    """The provenance that a history records. It has no base if that checkpoint has since changed or gone."""
    base = _checkpoint_at(history.base, access) if history.base else None
    try:
        if base is not None and base.stamp() != history.base_stamp:
            base = None
    except HfQuantError:
        base = None
    tokenizer = history.tokenizer if history.tokenizer_was_given or source is None else None
    return Provenance(source, base, copy.deepcopy(history.report), history.recipe, tokenizer)


def _provenance_from_source(source: CheckpointSource) -> Provenance:
    """The provenance that a checkpoint's own files record. A plain dense checkpoint is its own base."""
    try:
        report = source.report()
    except HfQuantError as error:
        warnings.warn(f"The checkpoint's report is left out: {error}", FallbackWarning, stacklevel=2)
        return Provenance(source)
    if report is None and not source.is_quantized:
        return Provenance(source, source)
    return Provenance(source, find_base(source), report, source.recipe())


def _with_own_token(model: nn.Module, access: dict[str, Any]) -> dict[str, Any]:
    """A copy of `access`, with the Hub token that the model was loaded with unless the caller gave one."""
    token = access.get("token")
    return {**access, "token": ModelState(model).token if token is None else token}


def _checkpoint_at(location: dict[str, Any], access: dict[str, Any]) -> CheckpointSource | None:
    """The checkpoint that a `CheckpointSource.location` describes, or None if its folder is gone."""
    try:
        source = CheckpointSource.of(**location, **access)
        if "merged_into" in location:
            return with_adapter(source, _checkpoint_at(location["merged_into"], access))
    except HfQuantError:
        return None
    return source


def _try_to_open(
    source: CheckpointSource, model: nn.Module, opener: Callable[..., StreamedModel | None] = open_checkpoint
) -> StreamedModel | None:
    """The checkpoint, opened in the class of `model`, or None if its weights are not downloaded or do not fit."""
    try:
        if isinstance(model, PreTrainedModel) and source.is_downloaded:
            return opener(source, like=model)
    except Exception:  # A constructor may need more than its config, or a real device.
        return None
    return None


def _has_same_blocks(model: nn.Module, stored: StreamedModel) -> bool:
    return find_blocks(model).keys() == find_blocks(stored.model).keys()


def _matches_checkpoint(state: LazyState, stored: StreamedModel | None) -> bool:
    """Whether the model's tensors are those of the checkpoint, apart from casts."""
    if stored is None or not _has_same_blocks(state.model, stored):
        return False
    return first_difference(state, stored.stored_state()) is None


def _matches_checksums(state: LazyState, history: History) -> bool:
    """Whether the model's tensors are those that its history recorded. A history without a base records none."""
    if history.base is None:
        return True
    if state.tensors.keys() != history.checksums.keys():
        return False
    for key, (dtype, checksums) in history.checksums.items():
        tensor = state.read(key)
        is_castable = tensor.dtype == dtype or {tensor.dtype, dtype} <= set(FLOATS)
        if not is_castable or _checksum(tensor, dtype) not in checksums:
            return False
    return True


def _checksum(tensor: Tensor, *casts: torch.dtype) -> int:
    """The CRC-32 of a tensor's shape, and of its values after they are cast to each of `casts` in turn."""
    total = zlib.crc32(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().flatten().split(1 << 22):
        for dtype in casts:
            part = part.to(dtype)
        total = zlib.crc32(as_bytes(part).cpu().numpy().data, total)
    return total
