"""The text that a checkpoint is measured on, which calibration must not have seen."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import torch
from torch import nn

from hf_quant_plugin.checkpoint.report import DataReport, Report
from hf_quant_plugin.data.batches import Batch, accepts, count_tokens, digest, longest_row
from hf_quant_plugin.data.records import describe
from hf_quant_plugin.data.rows import read_rows
from hf_quant_plugin.errors import DataError, FallbackWarning, UnsupportedError
from hf_quant_plugin.modeling.vocabulary import language_model, text_config
from hf_quant_plugin.utils.options import ROW_LENGTH, Options

ROWS = 16
#: With fewer tokens than this left over from calibration, the built-in passages say more.
_FEW_TOKENS = 512


@dataclass
class Text:
    """In order of preference: `dataset`, the rows after those of `calibration`, built-in passages, random ids."""

    dataset: Any = None
    calibration: Options | None = None
    rows: int | None = None
    length: int | None = None
    column: str | None = None
    _given: list[Batch] | None = field(default=None, repr=False)

    def check(self, model: nn.Module, tokenizer: Any) -> None:
        """Read `dataset` now, so that a mistake in it shows before a long run."""
        if self.dataset is not None and self._given is None:
            self._given = self._read_given(model, tokenizer)

    def _read_given(self, model: nn.Module, tokenizer: Any) -> list[Batch]:
        options = replace(self._options(self.dataset), text_column=self.column)
        if self.column is None and self.calibration is not None and self.calibration.text_column is not None:
            # The evaluation data may or may not have the column that was named for calibration.
            with suppress(DataError):
                return read_rows(model, replace(options, text_column=self.calibration.text_column), tokenizer, [])
        return read_rows(model, options, tokenizer, [])

    def choose(self, model: nn.Module, tokenizer: Any, report: Report | None) -> tuple[list[Batch], str]:
        """The rows, and a phrase for them that holds neither a path nor their text."""
        used = report.data if report else None
        if self.dataset is not None:
            return self._from_dataset(model, tokenizer, used, report.seed if report else 0)
        if used and self.calibration and self.calibration.dataset is not None:
            rows = self._unseen(self.calibration.dataset, model, tokenizer, used, self.calibration.seed)
            only_choice = tokenizer is None or not _reads_text(model)
            if rows and (only_choice or sum(map(count_tokens, rows)) >= _FEW_TOKENS):
                return rows, f"{_name(self.calibration.dataset)} that calibration did not see"
        if not _reads_text(model):
            raise UnsupportedError("the model does not read text, and no other inputs were given to measure on")
        if tokenizer is not None:
            passages = files(__package__).joinpath("passages.txt").read_text("utf-8").split("\n---\n")
            return read_rows(model, self._options(passages), tokenizer, []), "hf-quant-plugin's built-in passages"
        shape = (self.rows or 4, 1, longest_row(model, self.length or 128))
        ids = torch.randint(text_config(model).vocab_size, shape, generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row} for row in ids], "random token ids, for want of a tokenizer"

    def _options(self, dataset: Any) -> Options:
        return Options(dataset, num_samples=ROWS if self.rows is None else self.rows, max_length=self.length)

    def _from_dataset(
        self, model: nn.Module, tokenizer: Any, used: DataReport | None, seed: int
    ) -> tuple[list[Batch], str]:
        self.check(model, tokenizer)
        assert self._given is not None
        source, name = describe(self.dataset)
        same_object = self.calibration is not None and self.calibration.dataset is self.dataset
        if used is None or not (same_object or (name and (source, name) == (used.source, used.name))):
            return self._given, _name(self.dataset)
        if rows := self._unseen(self.dataset, model, tokenizer, used, seed):
            return rows, f"{_name(self.dataset)} that calibration did not see"
        warnings.warn("Calibration saw every row, so the figures flatter the model.", FallbackWarning, stacklevel=2)
        return self._given, f"{_name(self.dataset)} that calibration has seen"

    def _unseen(self, dataset: Any, model: nn.Module, tokenizer: Any, used: DataReport, seed: int) -> list[Batch]:
        """The rows after calibration's, in its order, without repeats of those."""
        if isinstance(dataset, Iterator):  # calibration has taken its rows out, and they cannot be compared
            return []
        options = self._options(dataset)
        wanted, length = options.rows, self.length or min(used.max_length, ROW_LENGTH)
        options = replace(
            options, num_samples=used.rows + 4 * wanted, max_length=length, shuffle=used.shuffle, seed=seed
        )
        rows = read_rows(model, replace(options, text_column=self.column or used.text_column), tokenizer, [])
        seen = {digest([row]) for row in rows[: used.rows]}
        return [row for row in rows[used.rows :] if digest([row]) not in seen][:wanted]


def _reads_text(model: nn.Module) -> bool:
    return accepts(model, "input_ids") and language_model(model).main_input_name == "input_ids"


def _name(dataset: Any) -> str:
    source, name = describe(dataset)
    return {"hub": str(name), "file": f"the file {name}"}.get(source, "the data given")
