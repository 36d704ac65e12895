"""The one runner: data, survey, smoothing, rounding, report. It reads the model and leaves it unchanged."""

import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.calibration.batches import Batch, check_ids, count_tokens, digest, longest_row, to_batches
from hf_quant_plugin.calibration.data import read_rows
from hf_quant_plugin.calibration.folding import Folder, scale_columns
from hf_quant_plugin.calibration.journal import Entry, Journal
from hf_quant_plugin.calibration.options import Options
from hf_quant_plugin.calibration.outcome import Outcome
from hf_quant_plugin.calibration.progress import Progress
from hf_quant_plugin.calibration.ranks import Ranks
from hf_quant_plugin.calibration.report import DataReport, Report, hub_id
from hf_quant_plugin.calibration.rounding import RoundingPass, check_reach
from hf_quant_plugin.calibration.session import Session
from hf_quant_plugin.calibration.smoothing import smooth
from hf_quant_plugin.calibration.solving import OVERFLOW
from hf_quant_plugin.calibration.sources import describe
from hf_quant_plugin.calibration.spill import Spill
from hf_quant_plugin.calibration.survey import Survey, take_survey
from hf_quant_plugin.calibration.training import train_teq
from hf_quant_plugin.calibration.workspace import Source, Workspace, isolated
from hf_quant_plugin.calibration.writing import check_can_write, write_rows
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.recipes.modifiers import Teq
from hf_quant_plugin.recipes.plan import Plan

_FEW_TOKENS = 2048


@dataclass
class Data:
    tokenizer: Any
    #: None if the model is to write them.
    rows: list[Batch] | None
    notes: list[str] = field(default_factory=list)


def prepare_data(model: nn.Module, plan: Plan, options: Options, tokenizer: Any) -> Data:
    """Everything about the data that needs no weights, so that its mistakes show before any work."""
    if not plan.needs_data:
        return Data(
            tokenizer, [], ["The recipe needs no calibration data, so none was read."] * (options.dataset is not None)
        )
    if options.dataset is None:
        check_can_write(model)
        return Data(tokenizer, None)
    notes: list[str] = []
    rows = read_rows(model, options, tokenizer, notes)
    for row in rows:
        check_ids(row, model)
    if options.num_samples and len(rows) < options.num_samples:
        notes.append(f"The data has only {len(rows)} of the {options.num_samples} rows asked for.")
    return Data(tokenizer, rows, notes)


def run(
    model: nn.Module,
    plan: Plan,
    data: Data,
    options: Options,
    source: Source | None = None,
    journal: Journal | None = None,
    ranks: Ranks | None = None,
    spill: Spill | None = None,
) -> Outcome:
    """`model` has its experts split. With a `source`, it may be a skeleton on the meta device."""
    started = time.perf_counter()
    journal, ranks = Journal() if journal is None else journal, ranks or Ranks.alone()
    device = ranks.device if ranks.size > 1 else torch.device(options.device or _home(model))
    progress = Progress(options.progress and ranks.rank == 0)
    workspace = Workspace(model, device, source, untied={model.get_submodule(name) for name in plan.layers})
    rows = _written(workspace, data, options, journal, ranks, progress) if data.rows is None else data.rows
    # Small batches stay in a CPU's caches, and give every rank some.
    tokens = min(8192 if device.type == "cuda" else 1024, sum(map(count_tokens, rows)) // ranks.size)
    batches = to_batches(rows, model, tokens)
    report = Report(
        base_model=hub_id(getattr(model, "name_or_path", None)),
        preset=plan.recipe.preset,
        modifiers=[modifier.name for modifier in plan.recipe.modifiers],
        group_size=options.group_size,
        seed=options.seed,
        data=_describe(batches, len(rows), options, longest_row(model, options.length)) if batches else None,
    )
    with isolated(device, options.seed), workspace:
        survey = take_survey(workspace, batches) if batches else Survey({}, set())
        session = Session(workspace, plan, survey, batches, journal, ranks, spill or Spill(), progress)
        check_reach(session)
        _smooth(session, report)
        RoundingPass(session).run()
    outcome = Outcome(plan, journal, workspace, report)
    _complete(report, session, outcome, data)
    report.seconds = round(time.perf_counter() - started, 1)
    if report.fallbacks and ranks.rank == 0:
        warnings.warn(" ".join(report.fallbacks), FallbackWarning, stacklevel=3)
    return outcome


def _home(model: nn.Module) -> torch.device:
    devices = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _written(
    workspace: Workspace, data: Data, options: Options, journal: Journal, ranks: Ranks, progress: Progress
) -> list[Batch]:
    if "text" not in journal:
        count, seed = len(range(ranks.rank, options.rows, ranks.size)), options.seed + 7919 * ranks.rank
        model, device = workspace.model, workspace.device
        own = write_rows(model, data.tokenizer, count, options.length, seed, device, workspace.source, progress)
        rows = [row for share in ranks.gather(own) for row in share]
        journal.put("text", Entry({str(index): row["input_ids"] for index, row in enumerate(rows)}))
        journal.commit()
    stored = journal.get("text").tensors
    return [{"input_ids": stored[str(index)]} for index in range(len(stored))]


def _describe(batches: list[Batch], rows: int, options: Options, length: int) -> DataReport:
    source, name = describe(options.dataset)
    tokens = sum(map(count_tokens, batches))
    return DataReport(
        source=source,
        name=name,
        rows=rows,
        tokens=tokens,
        max_length=length,
        shuffle=options.shuffle,
        digest=digest(batches),
    )


def _smooth(session: Session, report: Report) -> None:
    folder = Folder(session)
    for index, selection in enumerate(session.plan.selections):
        step = train_teq if isinstance(selection.modifier, Teq) else smooth
        step(session, folder, selection, f"scales{index}.")
    if folder.applied:
        report.folds, report.smoothing_error = folder.applied, folder.check_model()
    # These weights are only right together with their input scales, which the rounding pass applies.
    for layer, scale in session.input_scales.items():
        module = session.module(layer.name)
        session.workspace.edit(session.workspace.slot(module), scale_columns(module, 1 / scale))


def _complete(report: Report, session: Session, outcome: Outcome, data: Data) -> None:
    plan, fallbacks, survey = session.plan, session.fallbacks, session.survey
    for layer in plan.weights:
        fallbacks.add(layer.name, *outcome.info(layer)["fallbacks"])
    for module, peak in survey.peaks.items():
        weight: Tensor | None = module._parameters.get("weight")
        if weight is not None and weight.dtype == torch.float16 and peak > 65504:
            fallbacks.add(survey.names[module], OVERFLOW)
    report.layers, (report.bytes_before, report.bytes_after) = outcome.layer_reports(), outcome.sizes()
    report.notes = [*plan.notes, *data.notes, *session.notes]
    if report.data and 0 < report.data.tokens < _FEW_TOKENS and all("input_ids" in batch for batch in session.batches):
        report.notes.append(f"{report.data.tokens} tokens are too few to calibrate well; give 10,000 or more.")
    report.fallbacks = [*plan.fallbacks, *fallbacks.lines()]
