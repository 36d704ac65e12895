"""The record of the scales that were folded into a model's weights, by which adapters are rescaled."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import replace_file

#: It is a safetensors file, but servers take every file with that suffix for weights.
FOLDS_FILE = "hf_quant_folds.tensors"
_INDEX = TypeAdapter(tuple[bool, list[tuple[list[str], float | None, list[str]]]])


@dataclass(frozen=True, eq=False)
class FoldedScale:
    """The smooth layers' outputs were divided by `rows`, and the balance layers' columns multiplied by `columns`."""

    #: Several, if they share their weight.
    smooth_layers: list[str]
    #: For a norm, what it adds to its weight before multiplying. None for a Linear.
    offset: float | None
    balance_layers: list[str]
    rows: Tensor
    columns: Tensor

    def undone(self) -> Self:
        return replace(self, rows=1 / self.rows, columns=1 / self.columns)


@dataclass(frozen=True, eq=False)
class Folds:
    scales: tuple[FoldedScale, ...] = ()
    #: Whether rotations were folded in too. They are not recorded.
    rotated: bool = False

    def __bool__(self) -> bool:
        return bool(self.scales or self.rotated)

    def __add__(self, later: "Folds") -> "Folds":
        return Folds(self.scales + later.scales, self.rotated or later.rotated)

    def to_bytes(self) -> bytes:
        tensors = {}
        for index, scale in enumerate(self.scales):
            tensors[f"{index}.rows"] = scale.rows.clone()
            if not torch.equal(scale.rows, scale.columns):
                tensors[f"{index}.columns"] = scale.columns.clone()
        layers = [[scale.smooth_layers, scale.offset, scale.balance_layers] for scale in self.scales]
        return save(tensors, {"folds": json.dumps([self.rotated, layers])})

    def save(self, folder: Path) -> None:
        """Without folds, an earlier record is removed."""
        if self:
            replace_file(folder / FOLDS_FILE, self.to_bytes())
        else:
            (folder / FOLDS_FILE).unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                rotated, layers = _INDEX.validate_json((file.metadata() or {})["folds"])
                tensors = {name: file.get_tensor(name).float().clone() for name in file.keys()}  # noqa: SIM118
            if not all(t.dim() == 1 and t.isfinite().all() and (t > 0).all() for t in tensors.values()):
                raise ValueError("a scale is not positive")
            vectors = ((tensors[f"{i}.rows"], tensors.get(f"{i}.columns")) for i in range(len(layers)))
            pairs = ((rows, rows if columns is None else columns) for rows, columns in vectors)
            return cls(tuple(FoldedScale(*names, *pair) for names, pair in zip(layers, pairs, strict=True)), rotated)
        except (SafetensorError, KeyError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged ({error!s:.200}). Download it again.") from None
