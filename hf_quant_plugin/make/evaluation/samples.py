"""Choosing the rows that a checkpoint is measured on, which calibration should not have seen."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.report import DataReport, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.errors import DataError, FallbackWarning, UnsupportedError
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, count_tokens, digest, longest_row
from hf_quant_plugin.make.data.records import describe
from hf_quant_plugin.make.data.rows import read_rows, reads_pairs
from hf_quant_plugin.make.options import ROW_LENGTH, Options
from hf_quant_plugin.modeling.embeddings import text_config
from hf_quant_plugin.modeling.model_inputs import reads_text

#: The default number of rows.
ROWS = 16
#: The default number of rows for a model that gives one result per row.
SHORT_ROWS = 128
#: With fewer tokens than this left over from calibration, the built-in passages say more.
_FEW_TOKENS = 512
_Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None
#: What a calibration run has read, and the seed with which it chose the rows.
_Run: TypeAlias = tuple[DataReport, int]


@dataclass
class EvaluationData:
    """The data to measure a model on, and the means to choose rows from it that calibration did not see.

    In order of preference, the rows come from `dataset`, from the calibration data after the rows that were used, from
    built-in passages, or from random token ids.
    """

    dataset: Any = None
    #: The options of the run that quantized the model, if it has just been made.
    calibration: Options | None = None
    #: The number of rows to use.
    rows: int | None = None
    #: The most tokens in a row.
    length: int | None = None
    #: The column of `dataset` that has the text.
    column: str | None = None
    #: The checkpoint that has the model's processor and pooling.
    source: CheckpointSource | None = None
    _task: Task = field(default_factory=Task, repr=False)
    _given: list[Batch] | None = field(default=None, repr=False)

    def check(self, model: nn.Module, tokenizer: _Tokenizer) -> None:
        """Read `dataset` now, so that a mistake in it shows before a long run."""
        self._task = Task.of(model, self.source)
        if self.dataset is not None and self._given is None:
            self._given = self._read_given(model, tokenizer)

    def _read_given(self, model: nn.Module, tokenizer: _Tokenizer) -> list[Batch]:
        """The rows of `dataset`, read from calibration's text column if it has that one and no other was named."""
        options = self._options(self.dataset).replace(text_column=self.column)
        if self.column is None and self.calibration is not None and self.calibration.text_column is not None:
            # The evaluation data may or may not have the column that was named for calibration.
            with suppress(DataError):
                return self._read(model, options.replace(text_column=self.calibration.text_column), tokenizer)
        return self._read(model, options, tokenizer)

    def _read(self, model: nn.Module, options: Options, tokenizer: _Tokenizer) -> list[Batch]:
        return read_rows(model, options, tokenizer, [], source=self.source)

    def choose(self, model: nn.Module, tokenizer: _Tokenizer, *reports: Report | None) -> tuple[list[Batch], str]:
        """The rows to measure on, and a phrase that describes them for the model card.

        `reports` are those of the models that are measured. The phrase holds neither a local file's name nor any of
        the text.
        """
        runs = [(report.data, report.seed) for report in reports if report and report.data]
        self.check(model, tokenizer)
        if self.dataset is not None:
            return self._from_dataset(model, tokenizer, runs)
        if runs and self.calibration and self.calibration.dataset is not None:
            rows = self._unseen_rows(self.calibration.dataset, model, tokenizer, runs)
            only_choice = tokenizer is None or not reads_text(model)
            enough = len(rows) >= ROWS if self._task.scores_rows else sum(map(count_tokens, rows)) >= _FEW_TOKENS
            if rows and (only_choice or enough or any(row.keys() - TEXT_KEYS for row in rows)):
                return rows, f"{_public_name(self.calibration.dataset)} that calibration did not see"
            if not reads_text(model) and not isinstance(self.calibration.dataset, Iterator):
                again = replace(self, dataset=self.calibration.dataset, column=self.calibration.text_column)
                return again._from_dataset(model, tokenizer, runs)
        if not reads_text(model):
            raise UnsupportedError("the model does not read text, and no other inputs were given to measure on")
        if tokenizer is not None:
            passages = files(__package__).joinpath("passages.txt").read_text("utf-8").split("\n---\n")
            records = _short_rows(passages, self._task, model) if self._task.scores_rows else passages
            return self._read(model, self._options(records), tokenizer), "hf-quant-plugin's built-in passages"
        count, length = (64, 16) if self._task.scores_rows else (4, 128)
        shape = (self.rows or count, 1, longest_row(model, self.length or length))
        config = text_config(model)
        assert config is not None  # a model that reads text has one
        ids = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row} for row in ids], "random token ids, for want of a tokenizer"

    def _options(self, dataset: Any) -> Options:
        """The options with which the wanted number of rows is read from `dataset`."""
        usual = SHORT_ROWS if self._task.scores_rows else ROWS
        return Options(dataset, num_samples=usual if self.rows is None else self.rows, max_length=self.length)

    def _from_dataset(self, model: nn.Module, tokenizer: _Tokenizer, runs: list[_Run]) -> tuple[list[Batch], str]:
        """The rows to measure on from `dataset`, and a phrase that describes them.

        The rows that any of the `runs` took from the same data are left out.
        """
        self.check(model, tokenizer)
        assert self._given is not None
        source, name = describe(self.dataset)
        same_object = self.calibration is not None and self.calibration.dataset is self.dataset
        runs = [run for run in runs if same_object or (name and source == run[0].source and run[0].is_named(name))]
        if not runs:
            return self._given, _public_name(self.dataset)
        if rows := self._unseen_rows(self.dataset, model, tokenizer, runs):
            return rows, f"{_public_name(self.dataset)} that calibration did not see"
        warnings.warn("Calibration saw every row, so the figures flatter the model.", FallbackWarning, stacklevel=2)
        return self._given, f"{_public_name(self.dataset)} that calibration has seen"

    def _unseen_rows(self, dataset: Any, model: nn.Module, tokenizer: _Tokenizer, runs: list[_Run]) -> list[Batch]:
        """The rows of `dataset` that come after those of the longest of the `runs`, and repeat no row of any run."""
        if isinstance(dataset, Iterator):  # calibration has taken its rows out, and they cannot be compared
            return []
        options = self._options(dataset)
        wanted = options.rows
        length = self.length or min(ROW_LENGTH, *(used.max_length for used, _ in runs))
        seen: set[str] = set()
        for used, seed in sorted(runs, key=lambda run: run[0].own_rows):
            options = options.replace(
                num_samples=used.own_rows + 4 * wanted, max_length=length, shuffle=used.shuffle, seed=seed
            )
            rows = self._read(model, options.replace(text_column=self.column or used.text_column), tokenizer)
            seen |= {digest([row]) for row in rows[: used.own_rows]}
        return [row for row in rows[used.own_rows :] if digest([row]) not in seen][:wanted]


def _short_rows(passages: list[str], task: Task, model: nn.Module) -> list[Any]:
    """The passages cut into sentences, for a model that gives one result per row.

    A model that reads pairs gets each passage's first sentence paired with each later one, and with a few of the next
    passage.
    """
    split = [[text for text in re.split(r"(?<=[.?!])\s+|\n\n", passage) if text.count(" ") > 2] for passage in passages]
    if not (reads_pairs(model) and (task.kind == "scores" or type(model).__name__.endswith("Answering"))):
        return [sentence for sentences in split for sentence in sentences]
    following = zip(split, split[1:] + split[:1], strict=True)
    return [(own[0], text) for own, other in following for text in (*own[1:], *other[1:4])]


def _public_name(dataset: Any) -> str:
    """A name for a data set that may be published: its Hub id, or else only its kind."""
    source, name = describe(dataset)
    return {"hub": str(name), "file": "a local file"}.get(source, "the data given")
