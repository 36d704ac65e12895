"""The record of the scales that were folded into a model's weights, by which adapters are rescaled."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import replace_file

#: The record is a safetensors file with another suffix, since servers take every `.safetensors` file for weights.
FOLDS_FILE = "hf_quant_folds.tensors"
_INDEX = TypeAdapter(tuple[bool, list[tuple[list[str], float | None, list[str]]]])


@dataclass(frozen=True, eq=False)
class FoldedScale:
    """One scale that smoothing folded into the weights, which leaves the model's output unchanged.

    The smooth layers' outputs were divided by `rows`, and the balance layers' columns multiplied by `columns`.
    """

    #: The names of the layer whose output is divided. There are several if layers share their weight.
    smooth_layers: list[str]
    #: What a norm adds to its weight before multiplying, or None if the smooth layer is a Linear.
    offset: float | None
    #: The names of the layers that read that output.
    balance_layers: list[str]
    rows: Tensor
    columns: Tensor

    def undone(self) -> Self:
        """The fold that reverses this one."""
        return replace(self, rows=1 / self.rows, columns=1 / self.columns)


@dataclass(frozen=True, eq=False)
class Folds:
    """All the scales that were folded into a model's weights, in order. It is false if nothing was folded."""

    scales: tuple[FoldedScale, ...] = ()
    #: Whether there are folds that are not recorded: rotations, or any in a GGUF file.
    rotated: bool = False

    def __bool__(self) -> bool:
        return bool(self.scales or self.rotated)

    def __add__(self, later: "Folds") -> "Folds":
        return Folds(self.scales + later.scales, self.rotated or later.rotated)

    def is_same_as(self, other: "Folds") -> bool:
        """Whether two records hold the same folds."""
        return self.to_bytes() == other.to_bytes()

    def to_bytes(self) -> bytes:
        """The contents of the record's file: the scales as safetensors, with the layers' names in its metadata."""
        tensors = {}
        for index, scale in enumerate(self.scales):
            tensors[f"{index}.rows"] = scale.rows.clone()
            if not torch.equal(scale.rows, scale.columns):
                tensors[f"{index}.columns"] = scale.columns.clone()
        layers = [[scale.smooth_layers, scale.offset, scale.balance_layers] for scale in self.scales]
        return save(tensors, {"folds": json.dumps([self.rotated, layers])})

    def save(self, folder: Path) -> None:
        """Write the record into a folder. Without folds, an earlier record is removed."""
        if self:
            replace_file(folder / FOLDS_FILE, self.to_bytes())
        else:
            (folder / FOLDS_FILE).unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        """The folds that a record's file holds."""
        return cls.from_bytes(path.read_bytes(), str(path))

    @classmethod
    def from_bytes(cls, record: bytes, name: str = FOLDS_FILE) -> Self:
        """The folds in the contents of a record. An error calls the record `name`."""
        try:
            tensors = {key: tensor.float() for key, tensor in load(record).items()}
            header = json.loads(record[8 : 8 + int.from_bytes(record[:8], "little")])
            rotated, layers = _INDEX.validate_json((header.get("__metadata__") or {})["folds"])
            if not all(t.dim() == 1 and t.isfinite().all() and (t > 0).all() for t in tensors.values()):
                raise ValueError("a scale is not positive")
            scales = []
            for index, names in enumerate(layers):
                rows = tensors.pop(f"{index}.rows")
                scales.append(FoldedScale(*names, rows, tensors.pop(f"{index}.columns", rows)))
            if tensors:
                raise ValueError(f"it names no layer for the scale {min(tensors)}")
        except (SafetensorError, KeyError, ValueError) as error:
            raise CheckpointError(f"{name} is damaged ({error!s:.200}). Download it again.") from None
        return cls(tuple(scales), rotated)
