"""Reading and checking the calibration data, before any weight is read."""

import sys
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource
from hf_quant_plugin.checkpoint.report import DataReport
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, check_ids, count_tokens, digest, longest_row
from hf_quant_plugin.make.data.columns import Columns
from hf_quant_plugin.make.data.general_text import general_rows
from hf_quant_plugin.make.data.records import describe, records
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.modeling.embeddings import language_model
from hf_quant_plugin.modeling.model_inputs import reads_text

_Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None
_SELF_WRITTEN = "No tokenizer reads the general text, so an 8-bit copy of the model writes the calibration text."
_SHOWN_TOKENS, _SHOWN_CHARACTERS = 48, 120


@dataclass
class Data:
    """The calibration data of a run, after it has been read and checked."""

    tokenizer: _Tokenizer
    #: The rows, or None if the model is to generate them.
    rows: list[Batch] | None
    notes: list[str] = field(default_factory=list)
    #: A line on what was read, for the user to check. It quotes the data, so it never goes into the report.
    summary: str = ""
    #: How many of the rows are general text that was added to a data set.
    general_rows: int = 0

    def announce(self, duration: object) -> None:
        """Print the summary of the data, and the time that the run is expected to take, to standard error."""
        print(f"{self.summary}\n{duration}".lstrip(), file=sys.stderr)

    def report(self, batches: list[Batch], options: Options, length: int) -> DataReport:
        """The report's record of where the data came from and how much there was. `batches` are what the run used."""
        source, name = describe(options.dataset)
        return DataReport(
            source="self-written" if self.rows is None else source,
            name=name,
            text_column=options.text_column,
            rows=options.rows if self.rows is None else len(self.rows),
            general_rows=self.general_rows,
            tokens=sum(map(count_tokens, batches)),
            max_length=length,
            shuffle=options.shuffle,
            digest=digest(batches),
        )


def prepare_data(
    model: nn.Module,
    plan: Plan,
    options: Options,
    tokenizer: _Tokenizer,
    source: CheckpointSource | None,
    is_preset: bool,
) -> Data:
    """Read and check the calibration rows that the plan needs.

    No weights are used, so mistakes in the data show before any work. `is_preset` says that the user gave a preset or a
    size, and no recipe file.
    """
    if not plan.needs_data:
        notes = [] if options.dataset is None else ["The recipe needs no calibration data, so none was read."]
        return Data(tokenizer, [], notes)
    if tokenizer is None and isinstance(source, ConfigOnlySource) and reads_text(model):
        return _assumed_data(model, options)
    if options.dataset is None:
        data = _general_data(model, options, tokenizer)
    else:
        data = _given_data(model, options, tokenizer, source)
        if options.general_text or (options.general_text is None and is_preset):
            _add_general_text(data, model, options)
    if data.rows is not None and options.num_samples and len(data.rows) < options.num_samples:
        data.notes.append(f"The data has only {len(data.rows)} of the {options.num_samples} rows asked for.")
    return data


def _assumed_data(model: nn.Module, options: Options) -> Data:
    """Rows of the full length that stand for the data, in a dry run on a folder that has a config and no tokenizer."""
    if options.dataset is not None:
        next(records(options.dataset, []), None)  # This raises if the data cannot be opened.
    row = {"input_ids": torch.zeros(1, longest_row(model, options.length), dtype=torch.long)}
    summary = f"Data: {options.rows:,} rows of {count_tokens(row):,} tokens are assumed, since there is no tokenizer."
    return Data(None, [row] * options.rows, summary=summary)


def _general_data(model: nn.Module, options: Options, tokenizer: _Tokenizer) -> Data:
    """The data of a run without a data set: general text, or else text that the model is to write itself."""
    remedy = 'or round without data, by --method rtn (method="rtn") on a preset.'
    if not reads_text(model):
        raise DataError(
            f"{type(model).__name__} does not run on text alone. Pass a dataset of images or audio with --dataset "
            f"(dataset=...), {remedy}"
        )
    if rows := _general_rows(model, options, tokenizer, options.rows, longest_row(model, options.length)):
        summary = f"Data: {len(rows):,} rows and {sum(map(count_tokens, rows)):,} tokens of general text."
        return Data(tokenizer, rows, summary=summary)
    if not getattr(language_model(model), "can_generate", bool)():
        raise DataError(
            f"{type(model).__name__} has no tokenizer that reads the general text, and cannot write its own "
            f"calibration text. Pass --tokenizer (tokenizer=...) or --dataset (dataset=...), {remedy}"
        )
    return Data(tokenizer, None, [_SELF_WRITTEN], _SELF_WRITTEN)


def _given_data(model: nn.Module, options: Options, tokenizer: _Tokenizer, source: CheckpointSource | None) -> Data:
    """The rows of the user's data set."""
    notes: list[str] = []
    columns = Columns(notes, options.text_column)
    rows = read_rows(model, options, tokenizer, notes, columns, source)
    for row in rows:
        check_ids(row, model)
    return Data(tokenizer, rows, notes, _summary(rows, list(columns.used), tokenizer))


def _add_general_text(data: Data, model: nn.Module, options: Options) -> None:
    """Add as many rows of general text as the user's data has, of its mean length, if that data is text alone.

    The user's last rows make room, so that there are at most `options.rows` in all.
    """
    assert data.rows is not None
    own = data.rows
    if reads_text(model) and all(row.keys() <= TEXT_KEYS for row in own) and options.rows > 1:
        length = sum(map(count_tokens, own)) // len(own)
        general = _general_rows(model, options, data.tokenizer, min(len(own), options.rows // 2), length)
    else:
        general = []
    if not general:
        if options.general_text:
            raise DataError(
                "--general-text (general_text) needs two or more rows of text alone, and a tokenizer that reads plain "
                "text. Leave it out."
            )
        return
    own = own[: options.rows - len(general)]
    data.rows, data.general_rows = own + general, len(general)
    note = (
        f"Calibration takes {len(own):,} rows of the data and {len(general):,} of general text, which keeps the model "
        "good on other kinds of text. --no-general-text (general_text=False) turns that off."
    )
    data.summary += f"\n{note}"
    data.notes.append(note)


def _general_rows(model: nn.Module, options: Options, tokenizer: _Tokenizer, count: int, length: int) -> list[Batch]:
    """Up to `count` rows of general text, or none if there is no tokenizer for text."""
    if (reader := text_tokenizer(tokenizer)) is None:
        return []
    return general_rows(model, reader, count, length, options.seed if options.shuffle else None)


def _summary(rows: list[Batch], columns: list[str], tokenizer: _Tokenizer) -> str:
    """A line that says how much data was read, from which columns, and how its first row starts."""
    text = f"Data: {len(rows):,} rows"
    if with_media := sum(not row.keys() <= TEXT_KEYS for row in rows):
        text += f" ({with_media:,} with images or audio)"
    if tokens := sum(map(count_tokens, rows)):
        text += f" and {tokens:,} tokens"
    if columns:
        text += " from the column " + " and ".join(f"{name!r:.40}" for name in columns[:4])
    start: object = sorted(rows[0])
    if "input_ids" in rows[0]:
        ids = rows[0]["input_ids"][0, :_SHOWN_TOKENS].tolist()
        start = ids[:12]
        if tokenizer is not None and hasattr(tokenizer, "decode"):
            start = tokenizer.decode(ids)[:_SHOWN_CHARACTERS]
    return f"{text}. The first row {'starts' if tokens else 'holds'}: {start!r}"
