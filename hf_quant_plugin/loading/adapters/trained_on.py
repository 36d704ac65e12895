"""Which model an adapter's tensors were trained on, as far as that model's folded scales go.

An adapter's folder says so by its fold record. A state dict has no place for that, so its tensors carry a mark, which
survives `torch.save`. Copies of the tensors lose the mark, and are recognised by their values within one process.
"""

import hashlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.utils.files import read_json

_MARK = "_hf_quant_trained_on"
_HANDED_OUT = "_hf_quant_handed_out"
#: For each state dict that `get_peft_model_state_dict` has returned: the digests of the folds that it was seen with.
_seen: dict[bytes, set[bytes]] = {}
#: The records behind those digests, each held once.
_records: dict[bytes, bytes | None] = {}
_HOW_TO_TELL = (
    "Read them with peft.load_peft_weights(FOLDER), which finds the adapter's record. If they were trained on this "
    "model, you can also copy them into the tensors that get_peft_model_state_dict(model) returns."
)


class TrainedOn(NamedTuple):
    """What is known of the model that an adapter was trained on. The default stands for the dense model."""

    #: The contents of its fold record.
    record: bytes | None = None
    #: The `base_model_name_or_path` in the adapter's config.
    named_base: str | None = None
    #: The adapter's own folder or Hub id.
    adapter: str | None = None

    @classmethod
    def read(cls, adapter: CheckpointSource) -> "TrainedOn":
        record, config = adapter.file(FOLDS_FILE), adapter.file(ADAPTER_CONFIG_NAME)
        named = read_json(config).get("base_model_name_or_path") if config else None
        name = adapter.location["name"]
        return cls(record.read_bytes() if record else None, named if isinstance(named, str) else None, name)

    def names(self, base_name: str | None) -> bool:
        """Whether the adapter's config names this Hub id or absolute folder as its base."""
        return bool(self.named_base) and base_name in (self.named_base, str(Path(str(self.named_base)).resolve()))

    def folds(self, base_name: str | None, base_folds: Folds) -> Folds:
        """The folds that the adapter's tensors are in, given the checkpoint that it is to run on."""
        if self.record is not None:
            return Folds.from_bytes(self.record, f"{FOLDS_FILE} of {self.adapter or 'the adapter'}")
        if base_folds and self.names(base_name):
            message = (
                f"The adapter names {self.named_base} as its base, so it is not rescaled. If it was trained on the "
                "dense model, name that as base_model_name_or_path in its adapter_config.json."
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return base_folds
        return Folds()


def folds_of_adapter(adapter: CheckpointSource, base: CheckpointSource) -> Folds:
    """The folds that the tensors of a stored adapter are in, when it is to be used with `base`."""
    return TrainedOn.read(adapter).folds(base.location["name"], base.folds())


def warn_if_unrecorded(base: CheckpointSource) -> None:
    """Warn if a checkpoint without a fold record has folds by its report, as those of release 0.1.0 do."""
    with suppress(OSError, HfQuantError):
        if base.declared and (report := base.report()) is not None and report.folds:
            message = (
                f"{base.name} has scales folded into its weights, but no {FOLDS_FILE}. An adapter that was trained "
                "on the dense model gives wrong results on it; quantize that model again."
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)


def mark(tensors: Mapping[str, Tensor], trained_on: TrainedOn) -> None:
    """Note on each tensor where it is from. The mark is plain data, so that it unpickles without this package."""
    plain = tuple(trained_on)
    for tensor in tensors.values():
        if isinstance(tensor, Tensor):
            setattr(tensor, _MARK, plain)


def hand_out(model: nn.Module, tensors: Mapping[str, Tensor], folds: Folds) -> None:
    """Remember that this state dict is of an adapter on `model`, which has these folds."""
    record, fingerprint = folds.to_bytes() if folds else None, _fingerprint(tensors)
    digest = hashlib.sha256(record or b"").digest()
    _records.setdefault(digest, record)
    _seen.setdefault(fingerprint, set()).add(digest)
    if folds:
        vars(model).setdefault(_HANDED_OUT, {})[fingerprint] = _records[digest]
        mark(tensors, TrainedOn(record))


def recognise(model: nn.Module, tensors: Mapping[str, Tensor], folds: Folds) -> TrainedOn:
    """What a state dict was trained on, when it is about to be loaded into `model`, which has these folds."""
    marks = {TrainedOn(*getattr(tensor, _MARK)) for tensor in tensors.values() if hasattr(tensor, _MARK)}
    if len({found.record for found in marks}) > 1:
        raise UnsupportedError(
            "The adapter's tensors come from models with different folded scales. Load each adapter on its own."
        )
    if marks:
        return marks.pop()
    fingerprint, handed_out = _fingerprint(tensors), vars(model).get(_HANDED_OUT, {})
    if fingerprint in handed_out:
        return TrainedOn(handed_out[fingerprint])
    if len(digests := _seen.get(fingerprint, ())) == 1:
        return TrainedOn(_records[next(iter(digests))])
    if handed_out:
        # They may be this model's own after averaging or a cast, and must then not be rescaled.
        raise UnsupportedError(
            "The model has folded scales, and the adapter's tensors do not say whether they were trained on it or on "
            f"the dense model. {_HOW_TO_TELL}"
        )
    if folds:
        message = (
            "The adapter's tensors come without a record of folded scales, so they are taken to be of the dense "
            f"model, and are rescaled. {_HOW_TO_TELL}"
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return TrainedOn()


def _fingerprint(tensors: Mapping[str, Tensor]) -> bytes:
    """A digest of the first values of each tensor, whatever their names and order. Sharded tensors are left out."""
    plain = (t for t in tensors.values() if type(t) in (Tensor, nn.Parameter) and not t.is_meta and not t.is_sparse)
    starts = (tensor.detach().flatten()[:64].to("cpu", torch.float32).numpy().tobytes() for tensor in plain)
    return hashlib.sha256(b"".join(sorted(starts))).digest()
