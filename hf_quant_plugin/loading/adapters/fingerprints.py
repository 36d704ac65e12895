"""Recognising an adapter's tensors by their values, to find the fold record of the model that they came from.

Every state dict that `get_peft_model_state_dict` returns, as it does for each save, is noted for the rest of the
process. One of a model with folded scales is also noted in the user's cache, so that training can resume in a new
process from tensors that were read with a bare `load_file`. The cache holds a folder for each fingerprint, with an
empty file named for the digest of each record that it was seen with, and each record once.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.fold_record import Folds
from hf_quant_plugin.checkpoint.provenance import cache_folder
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.files import replace_file

#: What stands for the digest of the record of a model that has no folded scales.
_NO_FOLDS = "dense"
#: For each fingerprint that this process has noted, the digests of the records that it was seen with.
_digests: dict[bytes, set[str]] = {}
#: The records behind those digests, each held once.
_records: dict[str, bytes | None] = {_NO_FOLDS: None}


def fingerprint_of(tensors: Mapping[str, Tensor]) -> bytes:
    """A digest of the first values of each tensor, whatever their names and order. Sharded tensors are left out."""
    plain = (t for t in tensors.values() if type(t) in (Tensor, nn.Parameter) and not t.is_meta and not t.is_sparse)
    starts = (tensor.detach().flatten()[:64].to("cpu", torch.float32).numpy().tobytes() for tensor in plain)
    return hashlib.sha256(b"".join(sorted(starts))).digest()


def note_fingerprint(fingerprint: bytes, folds: Folds) -> bytes | None:
    """Note that an adapter's tensors are for a model with these folds, and return its fold record, if it has one."""
    digest = _NO_FOLDS
    if folds:
        record = folds.to_bytes()
        digest = hashlib.sha256(record).hexdigest()
        _records.setdefault(digest, record)
    _digests.setdefault(fingerprint, set()).add(digest)
    # A save must not fail because the cache cannot be written. Loading the tensors then warns that they are unknown.
    with suppress(OSError, HfQuantError):
        # A dense model's tensors are noted only where they contradict a note, which then no longer counts.
        if folds or _notes_folder(fingerprint).is_dir():
            _write_notes(fingerprint)
    return _records[digest]


def noted_records(fingerprint: bytes) -> list[bytes | None]:
    """The fold records of the models that returned tensors with this fingerprint. None stands for a dense model."""
    if fingerprint in _digests:
        return [_records[digest] for digest in _digests[fingerprint]]
    try:
        return [_read_record(note.name) for note in _notes_folder(fingerprint).iterdir()]
    except (OSError, ValueError):  # There is no note, or the cache is damaged.
        return []


def _notes_folder(fingerprint: bytes) -> Path:
    return cache_folder("adapters") / fingerprint.hex()


def _write_notes(fingerprint: bytes) -> None:
    """Write to the user's cache all that this process knows of a fingerprint."""
    folder = _notes_folder(fingerprint)
    folder.mkdir(parents=True, exist_ok=True)
    for digest in _digests[fingerprint]:
        record = _records[digest]
        if record is not None:
            replace_file(cache_folder("folds") / digest, record)
        (folder / digest).touch()


def _read_record(digest: str) -> bytes | None:
    """The fold record with this digest, from the user's cache. A damaged one raises ValueError."""
    if digest == _NO_FOLDS:
        return None
    record = (cache_folder("folds") / digest).read_bytes()
    if hashlib.sha256(record).hexdigest() != digest:
        raise ValueError(f"The cached fold record {digest} is damaged.")
    return record
