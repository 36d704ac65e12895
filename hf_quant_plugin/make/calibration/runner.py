"""The runner, which takes a model through a plan's passes: sensitivity, rotation, smoothing and quantization.

It leaves the model unchanged, and returns the results for its caller to install or to write.
"""

import time
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.fold_record import Folds
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.devices.choice import held_device
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry, ResumeState
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.engine.trace import Trace, trace_model
from hf_quant_plugin.make.calibration.inputs import Data
from hf_quant_plugin.make.calibration.passes.folding import ScaleFolder, scale_columns
from hf_quant_plugin.make.calibration.passes.outcome import Outcome
from hf_quant_plugin.make.calibration.passes.quantization import QuantizationPass, check_reach
from hf_quant_plugin.make.calibration.passes.rotation import rotate
from hf_quant_plugin.make.calibration.passes.scale_training import train_scales
from hf_quant_plugin.make.calibration.passes.self_written import generate_rows
from hf_quant_plugin.make.calibration.passes.sensitivity import SensitivityPass, sensitivity_batches
from hf_quant_plugin.make.calibration.passes.smoothing import smooth
from hf_quant_plugin.make.calibration.passes.solving import OVERFLOW
from hf_quant_plugin.make.calibration.passes.towers import spare_idle_towers
from hf_quant_plugin.make.data.batches import Batch, count_tokens, longest_row, needs_output, to_batches
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.sequential.answers import generate_answers, with_answers
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, WeightReader, isolated
from hf_quant_plugin.make.sequential.retreat import Attempt, with_retreat
from hf_quant_plugin.make.sequential.spill import Spill
from hf_quant_plugin.utils.progress import Progress, step
from hf_quant_plugin.utils.ranks import Ranks

#: The report notes that the data is too little if it has fewer tokens than this.
_FEW_TOKENS = 2048


def run(
    model: nn.Module,
    plan: Plan,
    data: Data,
    options: Options,
    source: WeightReader | None = None,
    resume_state: ResumeState | None = None,
    ranks: Ranks | None = None,
    spill_folder: Path | None = None,
) -> Outcome:
    """Calibrate and quantize a model as the plan says, and return the results without changing the model.

    The model's experts must have been split into Linears. With a `source` for its weights, the model may be on the meta
    device. Activations past the memory budget go to `spill_folder`, or else to a temporary folder. If the device in
    `options` runs out of memory, the run goes on from its last finished step with smaller batches, or on the CPU.
    """
    started = time.perf_counter()
    state = ResumeState() if resume_state is None else resume_state
    group = Ranks.alone() if ranks is None else ranks

    def attempt(way: Attempt) -> Outcome:
        # An earlier attempt has left its finished steps in the resume state.
        state.roll_back()
        return _run_passes(model, plan, data, options, source, state, group, spill_folder, way)

    state.commit()
    if group.size > 1:  # One rank cannot change its way alone.
        outcome, retreats = attempt(Attempt(group.device)), list[str]()
    else:
        outcome, retreats = with_retreat(torch.device(options.device or held_device(model)), attempt)
    report = outcome.report
    report.seconds = round(time.perf_counter() - started, 1)
    if report.fallbacks and group.rank == 0:
        warnings.warn(" ".join(report.fallbacks), FallbackWarning, stacklevel=3)
    report.fallbacks += retreats
    return outcome


def _run_passes(
    model: nn.Module,
    plan: Plan,
    data: Data,
    options: Options,
    source: WeightReader | None,
    resume_state: ResumeState,
    ranks: Ranks,
    spill_folder: Path | None,
    attempt: Attempt,
) -> Outcome:
    """The work of `run`, on one device and from the state's last commit on."""
    device, kind = attempt.device, device_for(attempt.device)
    budget = kind.activation_budget() if options.memory_budget is None else options.memory_budget
    batch_tokens, sensitivity_tokens = kind.batch_tokens, kind.sensitivity_tokens
    if attempt.is_frugal:
        budget = batch_tokens = sensitivity_tokens = 0
    progress = Progress(options.progress and ranks.rank == 0)
    lazy_weights = LazyWeights(model, device, source)
    answer_fallbacks: list[str] = []
    if data.rows is None:
        with step("text"):
            rows = _generated_rows(lazy_weights, options, resume_state, ranks, progress)
    elif options.dataset is None:
        rows = data.rows  # An encoder-decoder's decoder reads the same text, so the model need not be held to answer.
    else:
        rows, answer_fallbacks = _answered_rows(lazy_weights, data.rows, options, resume_state, ranks, progress)
    if (allocation := plan.allocation) is not None:
        few = sensitivity_batches(rows, model, sensitivity_tokens)
        with step("sensitivity"), isolated(device, options.seed), lazy_weights, Spill(budget, spill_folder) as spill:
            trace = trace_model(lazy_weights, few)
            session = Session(lazy_weights, plan, trace, few, resume_state, ranks, spill, progress, options.seed)
            losses = SensitivityPass(session, allocation.sets).run()
        plan = allocation.choose(losses)
        plan.fallbacks += session.fallbacks.lines()
    plan.fallbacks += [line for line in answer_fallbacks if line not in plan.fallbacks]
    if rows:
        with isolated(device, options.seed), lazy_weights:
            spare_idle_towers(lazy_weights, plan, to_batches(rows, model))
    lazy_weights = LazyWeights(model, device, source, untied={model.get_submodule(name) for name in plan.untied})
    # Every rank gets some batches.
    tokens = min(batch_tokens, sum(map(count_tokens, rows)) // ranks.size)
    # Tuning draws its batches row by row.
    batches = to_batches(rows, model, 0 if plan.tuners else tokens)
    report = Report(
        preset=plan.recipe.preset,
        mix=plan.recipe.mix,
        modifiers=[modifier.name for modifier in plan.recipe.modifiers],
        dtype=None if options.dtype is None else str(options.dtype).removeprefix("torch."),
        group_size=options.group_size,
        seed=options.seed,
        data=data.report(batches, options, longest_row(model, options.length)) if batches else None,
    )
    with isolated(device, options.seed), lazy_weights, Spill(budget, spill_folder) as spill:
        rotation_errors = [rotate(lazy_weights, rotated, batches, options.seed) for rotated in plan.rotations]
        trace = trace_model(lazy_weights, batches) if batches else Trace({}, set())
        session = Session(lazy_weights, plan, trace, batches, resume_state, ranks, spill, progress, options.seed)
        session.notes += [f"Rotated the weights; the float32 output moved by {error:.0e}." for error in rotation_errors]
        check_reach(session)
        folds = _smooth(session, report)
        with step("quantizing"):
            QuantizationPass(session).run()
    outcome = Outcome(plan, resume_state, lazy_weights, report, folds)
    _complete_report(report, session, outcome, data)
    return outcome


def serves_any_size(key: str) -> bool:
    """Whether an entry of the resume state depends only on the model, the data, the method and the runtime."""
    return key.partition(".")[0] in ("text", "answers", "sensitivity")


def _generated_rows(
    lazy_weights: LazyWeights, options: Options, resume_state: ResumeState, ranks: Ranks, progress: Progress
) -> list[Batch]:
    """Calibration rows that the model writes itself, a share on each rank. They are kept in the resume state."""
    if "text" not in resume_state:
        count = len(range(ranks.rank, options.rows, ranks.size))
        seed = options.seed + 7919 * ranks.rank
        model, device = lazy_weights.model, lazy_weights.device
        own = generate_rows(model, count, options.length, seed, device, lazy_weights.source, progress)
        rows = [row for share in ranks.gather(own) for row in share]
        resume_state.put("text", ResumeEntry({str(index): row["input_ids"] for index, row in enumerate(rows)}))
        resume_state.commit()
    stored = resume_state.get("text").tensors
    return [{"input_ids": stored[str(index)]} for index in range(len(stored))]


def _answered_rows(
    lazy_weights: LazyWeights,
    rows: list[Batch],
    options: Options,
    resume_state: ResumeState,
    ranks: Ranks,
    progress: Progress,
) -> tuple[list[Batch], list[str]]:
    """The rows, completed by the model's own answers where its decoder needs some, and the fallbacks to report."""
    model = lazy_weights.model
    if not (wanted := [index for index, row in enumerate(rows) if needs_output(row, model)]):
        return rows, []
    if "answers" not in resume_state:
        own = {index: rows[index] for index in wanted[ranks.rank :: ranks.size]}
        share = generate_answers(model, own, options.length, lazy_weights.device, lazy_weights.source, progress)
        shares = ranks.gather(share)
        answers = {str(index): ids.clone() for share, _ in shares for index, ids in share.items()}
        fallbacks = sorted({line for _, lines in shares for line in lines})
        resume_state.put("answers", ResumeEntry(answers, {"fallbacks": fallbacks}))
        resume_state.commit()
    entry = resume_state.get("answers")
    return with_answers(model, rows, {int(key): ids for key, ids in entry.tensors.items()}), entry.info["fallbacks"]


def _smooth(session: Session, report: Report) -> Folds:
    """Run the plan's smoothing modifiers in order, and return the record of the scales that were folded."""
    folder = ScaleFolder(session)
    for index, selection in enumerate(session.plan.selections):
        find_scales = train_scales if selection.modifier.needs.scope == "model" else smooth
        with step(f"smoothing {index}"):
            find_scales(session, folder, selection, f"scales{index}.")
    if folder.applied:
        report.folds = len(folder.applied)
        report.smoothing_error = folder.check_model()
    # These weights are only right together with their input scales, which the quantization pass applies.
    for layer, scale in session.input_scales.items():
        module = session.module(layer.name)
        session.lazy_weights.edit(session.lazy_weights.slot(module), scale_columns(module, 1 / scale))
    return Folds(tuple(folder.applied), bool(session.plan.rotations))


def _complete_report(report: Report, session: Session, outcome: Outcome, data: Data) -> None:
    """Fill in the report's layers, sizes, notes and fallbacks, once all passes have run."""
    plan, fallbacks, trace = session.plan, session.fallbacks, session.trace
    for layer in plan.weights:
        fallbacks.add(layer.name, *outcome.info(layer)["fallbacks"])
    for module, peak in trace.peaks.items():
        weight: Tensor | None = module._parameters.get("weight")
        if weight is not None and weight.dtype == torch.float16 and peak > 65504:
            fallbacks.add(trace.names[module], OVERFLOW)
    report.layers = outcome.layer_reports()
    report.bytes_before, report.bytes_after = outcome.sizes()
    report.notes = [*plan.notes, *data.notes, *session.notes]
    if report.data and 0 < report.data.tokens < _FEW_TOKENS and all("input_ids" in batch for batch in session.batches):
        report.notes.append(f"{report.data.tokens} tokens are too few to calibrate well; give 10,000 or more.")
    report.fallbacks = [*plan.fallbacks, *fallbacks.lines()]
