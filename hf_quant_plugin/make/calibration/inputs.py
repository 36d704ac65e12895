"""Reading and checking the calibration data, before any weight is read."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, check_ids, count_tokens
from hf_quant_plugin.make.data.columns import Columns
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.modeling.generation import check_can_generate

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 48, 120


@dataclass
class Data:
    tokenizer: Any
    #: None if the model is to generate them.
    rows: list[Batch] | None
    notes: list[str] = field(default_factory=list)
    #: What was read, for the user to check. It quotes the data, so it never goes into the report.
    summary: str = ""
    text_column: str | None = None

    def announce(self) -> None:
        if self.summary:
            print(self.summary, file=sys.stderr)

    def record(self, report: Report) -> None:
        if report.data is not None:
            report.data.text_column = self.text_column


def prepare_data(
    model: nn.Module, plan: Plan, options: Options, tokenizer: Any, source: CheckpointSource | None
) -> Data:
    """Everything about the data that needs no weights, so that its mistakes show before any work."""
    if not plan.needs_data:
        unread = ["The recipe needs no calibration data, so none was read."] * (options.dataset is not None)
        return Data(tokenizer, [], unread)
    if options.dataset is None:
        check_can_generate(model)
        return Data(tokenizer, None)
    notes: list[str] = []
    columns = Columns(notes, options.text_column)
    rows = read_rows(model, options, tokenizer, notes, columns, source)
    for row in rows:
        check_ids(row, model)
    if options.num_samples and len(rows) < options.num_samples:
        notes.append(f"The data has only {len(rows)} of the {options.num_samples} rows asked for.")
    return Data(tokenizer, rows, notes, _summary(rows, list(columns.used), tokenizer), options.text_column)


def _summary(rows: list[Batch], columns: list[str], tokenizer: Any) -> str:
    where = f" from the column {' and '.join(f'{name!r:.40}' for name in columns[:4])}" if columns else ""
    start: Any = sorted(rows[0])
    if "input_ids" in rows[0]:
        ids = rows[0]["input_ids"][0, :_SHOWN_TOKENS].tolist()
        start = tokenizer.decode(ids)[:_SHOWN_CHARACTERS] if hasattr(tokenizer, "decode") else ids[:12]
    with_media = sum(not row.keys() <= TEXT_KEYS for row in rows)
    counts = f"{len(rows):,} rows{f' ({with_media:,} with images or audio)' * bool(with_media)}"
    tokens = f" and {total:,} tokens" if (total := sum(map(count_tokens, rows))) else ""
    return f"Data: {counts}{tokens}{where}. The first row {'starts' if tokens else 'holds'}: {start!r}"
