"""What a model in memory was made from, and whether it still is what was loaded or quantized."""

import copy
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.provenance import Provenance, find_base
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import FLOATS, as_bytes
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.loading.origin import fold_record_of, had_no_fold_record, origin_of, token_of
from hf_quant_plugin.loading.state import LazyState, casts_of, first_difference
from hf_quant_plugin.loading.streaming import Opened, open_checkpoint, open_dense
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.utils.wording import hub_id

CHANGED = (
    "The weights were changed after loading, or cannot be compared with their source, so the model is neither credited "
    "to that source nor measured against it."
)


@dataclass
class History:
    """Kept on a model whose weights this package has replaced, and which can no longer be compared with its source."""

    report: Report | None
    recipe: str | None
    #: The arguments of `CheckpointSource.of` for the base model, and its `stamp`.
    base: dict[str, Any] | None
    base_stamp: str | None
    #: For each tensor: its dtype, and the checksums of its values after each cast that is no change.
    checksums: dict[str, tuple[torch.dtype, set[int]]]
    tokenizer: Any = None
    #: Whether the user named the tokenizer. Otherwise it stands in for the source's files once those are gone.
    tokenizer_was_given: bool = False
    folds: Folds = field(default_factory=Folds)


def has_own_code(model: Any) -> bool:
    """Whether its class came from a repository, through `trust_remote_code`."""
    return type(model).__module__.startswith("transformers_modules.")


def remember(model: Any, provenance: Provenance, tokenizer_was_given: bool = False) -> None:
    """Record that the model, as it is now, has this provenance."""
    state, base = LazyState.of(model), provenance.base
    checksums = {}
    for key in state.tensors if base is not None else ():
        tensor = state.read(key)
        checksums[key] = tensor.dtype, {_checksum(tensor, dtype, tensor.dtype) for dtype in casts_of(tensor)}
    where, stamp = (base.location, base.stamp()) if base is not None else (None, None)
    model.__dict__["_hf_quant_history"] = History(
        provenance.report,
        provenance.recipe,
        where,
        stamp,
        checksums,
        provenance.tokenizer,
        tokenizer_was_given,
        provenance.folds,
    )


def loaded_from(model: Any) -> CheckpointSource | None:
    """The checkpoint that `from_pretrained` read, if it is still there."""
    if (origin := origin_of(model)) is not None:
        return _reach(origin, _with_own_token(model, {}))
    return next(possible_sources(model, {}), None)


def stored_name(model: PreTrainedModel) -> str | None:
    """The Hub id or absolute folder that the weights were read from. None once this package has replaced them."""
    if "_hf_quant_history" in vars(model):
        return None
    origin, name = origin_of(model), str(model.name_or_path)
    return origin["name"] if origin is not None else hub_id(name) or str(Path(name).resolve())


def folds_of(model: Any, source: CheckpointSource | None = None) -> Folds:
    """The scales that are folded into this model, from its history or its checkpoint. Training does not undo them."""
    if (history := vars(model).get("_hf_quant_history")) is not None:
        return history.folds
    if (record := fold_record_of(model)) is not None:
        return Folds.from_bytes(record, f"{FOLDS_FILE} of {model.name_or_path}")
    if had_no_fold_record(model):
        return Folds()
    # The model was loaded before the plugin was imported, or from a commit whose record was not to be had then.
    source = source or loaded_from(model)
    with suppress(OSError):
        return source.folds() if source else Folds()
    return Folds()


def provenance_of(state: LazyState, dense: bool = False, **access: Any) -> Provenance:
    """`access` may hold a `token` and `trust_remote_code`. The report is a copy.

    With `dense`, the base is that of a quantization that is yet to be made of this model.
    """
    model, history = state.model, getattr(state.model, "_hf_quant_history", None)
    access = _with_own_token(model, access)
    access["trust_remote_code"] = access.get("trust_remote_code") or has_own_code(model)
    sources = list(possible_sources(model, access))
    if history is None and sources[1:]:
        # A model that was loaded before the plugin was imported may be from any commit in the cache.
        sources.sort(key=lambda source: not _is_as_stored(state, _open(source, model)))
        model.__dict__["_hf_quant_origin"] = sources[0].location
    source = next(iter(sources), None)
    # A model from another maker's checkpoint has been dequantized, and that checkpoint is its base.
    expanded = bool(dense and source and source.declared and source.declared.is_foreign)
    opened = _open(source, model, open_dense if expanded else open_checkpoint) if source else None
    if history is not None and not (expanded and history.recipe is None):
        found, unchanged = _from_history(history, source, access), _is_as_recorded(state, history)
    elif source is not None:
        found = Provenance(source, source) if dense else _from_source(source)
        unchanged = not (found.base or found.report) or _is_as_stored(state, opened)
    else:
        return Provenance(folds=folds_of(model))
    if not unchanged:
        found.base, found.report = None, mark_changed(found.report or Report())
    if source and opened and source.is_saved_from(model) and _has_same_blocks(model, opened):
        found.unused = opened.unused
    found.folds = folds_of(model, source)
    return found


def mark_changed(report: Report) -> Report:
    notes = list(dict.fromkeys([*report.notes, CHANGED]))
    cleared = dict.fromkeys(["base_model", "base_revision", "base_subfolder", "base_variant", "quality"])
    return report.model_copy(update={**cleared, "weights_changed": True, "notes": notes})


def _from_history(history: History, source: CheckpointSource | None, access: dict[str, Any]) -> Provenance:
    base = _reach(history.base, access) if history.base else None
    try:
        base = base if base and base.stamp() == history.base_stamp else None
    except HfQuantError:
        base = None
    tokenizer = history.tokenizer if history.tokenizer_was_given or source is None else None
    return Provenance(source, base, copy.deepcopy(history.report), history.recipe, tokenizer)


def _from_source(source: CheckpointSource) -> Provenance:
    try:
        report = source.report()
    except HfQuantError as error:
        warnings.warn(f"The checkpoint's report is left out: {error}", FallbackWarning, stacklevel=2)
        return Provenance(source)
    if report is None and not source.is_quantized:
        return Provenance(source, source)
    return Provenance(source, find_base(source), report, source.recipe())


def possible_sources(model: Any, access: dict[str, Any]) -> Iterator[CheckpointSource]:
    origin, name = getattr(model, "_hf_quant_origin", None), str(getattr(model, "name_or_path", None) or "")
    origins = [origin or {"name": name}] if origin or name else []
    if origin is None and hub_id(name):
        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        commits = [path.read_text("utf-8").strip() for path in cache.glob("refs/main")]
        commits += [path.name for path in cache.glob("snapshots/*")]
        origins = [{"name": name, "revision": commit} for commit in dict.fromkeys(commits)]
    for location in origins:
        source = _reach(location, _with_own_token(model, access))
        try:
            if source is not None and (source.raw_config or source.is_quantized):
                yield source
        except (HfQuantError, OSError) as error:
            warnings.warn(f"The files that came with the model cannot be had: {error}", FallbackWarning, stacklevel=2)


def _with_own_token(model: PreTrainedModel, access: dict[str, Any]) -> dict[str, Any]:
    """A copy of `access`, with the token that the model was loaded with unless the caller gave one."""
    token = access.get("token")
    return {**access, "token": token_of(model) if token is None else token}


def _reach(location: dict[str, Any], access: dict[str, Any]) -> CheckpointSource | None:
    """The checkpoint at a location, or None for a folder that is gone."""
    try:
        source = CheckpointSource.of(**location, **access)
        return with_adapter(source, _reach(location["merged_into"], access)) if "merged_into" in location else source
    except HfQuantError:
        return None


def _open(source: CheckpointSource, model: Any, opener: Callable[..., Any] = open_checkpoint) -> Opened | None:
    """None if its weights are not at hand, or do not fit the model."""
    try:
        return opener(source, like=model) if isinstance(model, PreTrainedModel) and source.is_downloaded else None
    except Exception:  # A constructor may need more than its config, or a real device.
        return None


def _has_same_blocks(model: Any, opened: Opened) -> bool:
    return find_blocks(model).keys() == find_blocks(opened.model).keys()


def _is_as_stored(state: LazyState, opened: Opened | None) -> bool:
    if opened is None or not _has_same_blocks(state.model, opened):
        return False
    return first_difference(state, opened.stored_state()) is None


def _is_as_recorded(state: LazyState, history: History) -> bool:
    if history.base is None:
        return True
    known = history.checksums
    return state.tensors.keys() == known.keys() and all(_is_among(state.read(key), *known[key]) for key in known)


def _is_among(tensor: Tensor, dtype: torch.dtype, checksums: set[int]) -> bool:
    return (tensor.dtype == dtype or {tensor.dtype, dtype} <= set(FLOATS)) and _checksum(tensor, dtype) in checksums


def _checksum(tensor: Tensor, *casts: torch.dtype) -> int:
    total = zlib.crc32(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().flatten().split(1 << 22):
        for dtype in casts:
            part = part.to(dtype)
        total = zlib.crc32(as_bytes(part).cpu().numpy().data, total)
    return total
