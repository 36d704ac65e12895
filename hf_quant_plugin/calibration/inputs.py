"""Reading and checking the calibration data, before any weight is read."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_quant_plugin.calibration.passes.self_generated import check_can_generate
from hf_quant_plugin.data.batches import Batch, check_ids
from hf_quant_plugin.data.rows import read_rows
from hf_quant_plugin.recipes.plan import Plan
from hf_quant_plugin.utils.options import Options


@dataclass
class Data:
    tokenizer: Any
    #: None if the model is to generate them.
    rows: list[Batch] | None
    notes: list[str] = field(default_factory=list)


def prepare_data(model: nn.Module, plan: Plan, options: Options, tokenizer: Any) -> Data:
    """Everything about the data that needs no weights, so that its mistakes show before any work."""
    if not plan.needs_data:
        return Data(
            tokenizer, [], ["The recipe needs no calibration data, so none was read."] * (options.dataset is not None)
        )
    if options.dataset is None:
        check_can_generate(model)
        return Data(tokenizer, None)
    notes: list[str] = []
    rows = read_rows(model, options, tokenizer, notes)
    for row in rows:
        check_ids(row, model)
    if options.num_samples and len(rows) < options.num_samples:
        notes.append(f"The data has only {len(rows)} of the {options.num_samples} rows asked for.")
    return Data(tokenizer, rows, notes)
