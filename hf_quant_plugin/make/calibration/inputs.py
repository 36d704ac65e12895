"""Reading and checking the calibration data, before any weight is read."""

import sys
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, check_ids, count_tokens
from hf_quant_plugin.make.data.columns import Columns
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.modeling.can_generate import check_can_generate

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 48, 120


@dataclass
class Data:
    """The calibration data of a run, after it has been read and checked."""

    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None
    #: The rows, or None if the model is to generate them.
    rows: list[Batch] | None
    notes: list[str] = field(default_factory=list)
    #: A line on what was read, for the user to check. It quotes the data, so it never goes into the report.
    summary: str = ""
    text_column: str | None = None

    def announce(self) -> None:
        """Print the summary of the data to standard error."""
        if self.summary:
            print(self.summary, file=sys.stderr)

    def record(self, report: Report) -> None:
        """Note the data's text column in the report, so that evaluation can read the same one."""
        if report.data is not None:
            report.data.text_column = self.text_column


def prepare_data(
    model: nn.Module,
    plan: Plan,
    options: Options,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    source: CheckpointSource | None,
) -> Data:
    """Read and check the calibration rows that the plan needs.

    No weights are used, so mistakes in the data show before any work.
    """
    notes: list[str] = []
    if not plan.needs_data:
        if options.dataset is not None:
            notes.append("The recipe needs no calibration data, so none was read.")
        return Data(tokenizer, [], notes)
    if options.dataset is None:
        check_can_generate(model)
        return Data(tokenizer, None)
    columns = Columns(notes, options.text_column)
    rows = read_rows(model, options, tokenizer, notes, columns, source)
    for row in rows:
        check_ids(row, model)
    if options.num_samples and len(rows) < options.num_samples:
        notes.append(f"The data has only {len(rows)} of the {options.num_samples} rows asked for.")
    return Data(tokenizer, rows, notes, _summary(rows, list(columns.used), tokenizer), options.text_column)


def _summary(rows: list[Batch], columns: list[str], tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None) -> str:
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
