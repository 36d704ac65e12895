"""Finding the folded scales of the model that an adapter's tensors were trained on.

An adapter's folder says so by its fold record. A state dict has no place for a record, so its tensors carry a mark,
which survives `torch.save`. Copies of the tensors lose the mark, as do tensors that are read with safetensors'
`load_file`. Those are recognised by their values; see `fingerprints.py`.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.loading.adapters.fingerprints import fingerprint_of, note_fingerprint, noted_records
from hf_quant_plugin.loading.model_state import ModelState
from hf_quant_plugin.utils.files import read_json

#: The attribute of a tensor that holds its TrainedOn, as a plain tuple.
_MARK = "_hf_quant_trained_on"
_HOW_TO_TELL = (
    "Read them with peft.load_peft_weights(FOLDER), which finds the adapter's record. If they were trained on this "
    "model, you can also copy them into the tensors that get_peft_model_state_dict(model) returns."
)


class TrainedOn(NamedTuple):
    """What is known of the model that an adapter was trained on. The default stands for the dense model."""

    #: The contents of that model's fold record.
    record: bytes | None = None
    #: The `base_model_name_or_path` in the adapter's config.
    named_base: str | None = None
    #: The adapter's own folder or Hub id.
    adapter: str | None = None

    @classmethod
    def read(cls, adapter: CheckpointSource) -> "TrainedOn":
        """What a stored adapter's config and fold record say of the model that it was trained on."""
        record_file = adapter.file(FOLDS_FILE)
        config_file = adapter.file(ADAPTER_CONFIG_NAME)
        named_base = read_json(config_file).get("base_model_name_or_path") if config_file else None
        return cls(
            record=record_file.read_bytes() if record_file else None,
            named_base=named_base if isinstance(named_base, str) else None,
            adapter=adapter.location["name"],
        )

    def names(self, base_name: str | None) -> bool:
        """Whether the adapter's config names this Hub id or absolute folder as its base."""
        return bool(self.named_base) and base_name in (self.named_base, str(Path(str(self.named_base)).resolve()))

    def folds(self, base_name: str | None, base_folds: Folds) -> Folds:
        """The folded scales that the adapter was trained with, given the name and folds of the base it will run on."""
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
    """The folded scales that a stored adapter was trained with, when it is to be used with `base`."""
    return TrainedOn.read(adapter).folds(base.location["name"], base.folds())


def warn_if_unrecorded(base: CheckpointSource) -> None:
    """Warn if a checkpoint without a fold record has folded scales by its report, as those of release 0.1.0 do."""
    with suppress(OSError, HfQuantError):
        if base.declared and (report := base.report()) is not None and report.folds:
            message = (
                f"{base.name} has scales folded into its weights, but no {FOLDS_FILE}. An adapter that was trained "
                "on the dense model gives wrong results on it; quantize that model again."
            )
            warnings.warn(message, FallbackWarning, stacklevel=2)


def mark(tensors: Mapping[str, Tensor], trained_on: TrainedOn) -> None:
    """Note on each tensor which model it was trained on. The mark is plain data, and unpickles without this package."""
    plain = tuple(trained_on)
    for tensor in tensors.values():
        if isinstance(tensor, Tensor):
            setattr(tensor, _MARK, plain)


def remember_state_dict(model: nn.Module, tensors: Mapping[str, Tensor], folds: Folds) -> None:
    """Remember that these tensors are those of an adapter on `model`, which has the folded scales `folds`."""
    fingerprint = fingerprint_of(tensors)
    record = note_fingerprint(fingerprint, folds)
    if record is not None:
        state = ModelState(model)
        state.returned_adapters = {**state.returned_adapters, fingerprint: record}
        mark(tensors, TrainedOn(record))


def recognise(model: nn.Module, tensors: Mapping[str, Tensor], folds: Folds) -> TrainedOn:
    """What an adapter's tensors were trained on, by their marks or else by their values.

    The tensors are about to be loaded into `model`, which has the folded scales `folds`. Unknown tensors are taken to
    be of the dense model, unless they may be derived from this model's own, in which case they are refused.
    """
    marks = {TrainedOn(*getattr(tensor, _MARK)) for tensor in tensors.values() if hasattr(tensor, _MARK)}
    if len({found.record for found in marks}) > 1:
        raise UnsupportedError(
            "The adapter's tensors come from models with different folded scales. Load each adapter on its own."
        )
    if marks:
        return marks.pop()
    fingerprint = fingerprint_of(tensors)
    returned = ModelState(model).returned_adapters
    if fingerprint in returned:
        return TrainedOn(returned[fingerprint])
    records = noted_records(fingerprint)
    if len(records) == 1:
        return TrainedOn(records[0])
    if returned:
        # The tensors may be this model's own after averaging or a cast, and must then not be rescaled.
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
