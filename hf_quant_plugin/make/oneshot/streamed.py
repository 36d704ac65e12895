"""Quantizing a checkpoint into a folder, with one block in memory at a time. A killed run resumes."""

import errno
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_quant_plugin._version import __version__
from hf_quant_plugin.checkpoint import unused
from hf_quant_plugin.checkpoint.provenance import Provenance, source_folders
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import DataError, FallbackWarning, OutputError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.loading.streaming import StreamedModel, open_dense
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState, ResumeEntry
from hf_quant_plugin.make.calibration.inputs import Data, prepare_data
from hf_quant_plugin.make.calibration.passes.outcome import Outcome
from hf_quant_plugin.make.data.batches import digest
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.cost_model import CostModel
from hf_quant_plugin.make.oneshot.estimate import Estimate, estimate
from hf_quant_plugin.make.oneshot.installing import quantized_state
from hf_quant_plugin.make.oneshot.planning import Planner
from hf_quant_plugin.make.oneshot.reload_check import check_reload
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.choices import options_for
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE
from hf_quant_plugin.utils.files import replace_file, work_folder
from hf_quant_plugin.utils.progress import Progress, step, whole_run
from hf_quant_plugin.utils.ranks import Ranks, is_first_rank
from hf_quant_plugin.utils.sizes import shard_size_in_bytes
from hf_quant_plugin.write.saving import save as saving
from hf_quant_plugin.write.saving.ownership import PENDING_FILE
from hf_quant_plugin.write.saving.staging import Staging, check_output

_PICKLED = "The weights are a pickle, which cannot be read block by block, so they were loaded whole."

#: A function that gets the folder of a complete checkpoint, and its provenance, before the folder becomes the output.
Finish = Callable[[Path, Provenance], None]


@dataclass
class Job:
    """A planned run that has passed every check that needs no weights."""

    source: CheckpointSource
    #: The folder to write, or None for a dry run.
    output: Path | None
    recipe: Recipe
    options: Options
    #: The dense model on the meta device, with its experts split.
    meta_model: PreTrainedModel
    #: The quantized model on the meta device.
    packed_model: PreTrainedModel
    plan: Plan
    data: Data
    #: The `quantization_config` that will be written, or None if the recipe only smooths.
    config: CompressedConfig | None
    estimate: Estimate
    overwrite: bool
    max_shard_bytes: int
    #: The files and folders that the run reads, which the output must not replace.
    inputs: list[str]
    #: The results that jobs for other sizes of this model can take over. Such jobs hold the same dictionary.
    shared: dict[str, ResumeEntry]

    def progress_bar(self) -> AbstractContextManager[None]:
        """A context in which the steps of this job move one progress bar."""
        return whole_run(self.estimate.duration.steps, self.options.progress and is_first_rank())

    def check_room(self) -> None:
        """Refuse a run that cannot fit on disk, or that needs the whole model in memory where that does not fit."""
        if not is_pending(self.output):
            self.estimate.check(self.output, self.source.folder)


def is_pending(output: PathArgument | None) -> bool:
    """Whether `output` is the finished folder of a run that stopped before its GGUF file or its push was done."""
    return output is not None and Path(output, PENDING_FILE).expanduser().is_file()


def local_inputs(*arguments: object) -> list[str]:
    """The arguments of a run that may name a file or a folder, as text."""
    return [os.fspath(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def prepare(
    source: CheckpointSource,
    output: PathArgument | None,
    recipe: RecipeLike | None,
    options: Options,
    overwrite: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    other_inputs: Iterable[str] = (),
    measures: bool = False,
    first: Job | None = None,
) -> Job:
    """Plan a run from the config, the tensors' shapes and the calibration data. No weight is downloaded, and nothing is
    written.

    `measures` says that the caller will measure the result against its base, which the estimate then includes.
    `first` is a job that differs only in its preset or size. The two share their data and their sensitivities.
    """
    parsed = load_recipe(recipe)
    options = options_for(parsed, options)
    max_shard_bytes = shard_size_in_bytes(max_shard_size)
    inputs = [*source_folders(source), *local_inputs(recipe, options.dataset, options.tokenizer), *other_inputs]
    folder = None if output is None else check_output(output, inputs, overwrite or is_pending(output))
    # These files are read now, because a damaged one would otherwise show only after calibration.
    source.auxiliary()
    source.folds()

    dense = open_dense(source, values=False, dtype=options.dtype)
    planner = Planner(dense.model, options, source, dense.unused, max_shard_bytes)
    plan = planner.plan(parsed)
    if first is not None and first.plan.needs_data == plan.needs_data:
        data = first.data
    else:
        tokenizer = find_tokenizer(options.tokenizer, source)
        data = prepare_data(dense.model, plan, options, tokenizer, source, parsed.preset is not None)
    output_bytes = sum(tensor.nbytes for tensor in planner.tensors(plan).values())
    has_sensitivities = first is not None and first.plan.allocation is not None
    costs = estimate(
        source, CostModel(dense.model, plan, data, options, has_sensitivities), options, output_bytes, measures
    )
    packed, config = planner.packed(plan)
    return Job(
        source,
        folder,
        parsed,
        options.replace(device=costs.device),
        dense.model,
        packed,
        plan,
        data,
        config,
        costs,
        overwrite,
        max_shard_bytes,
        inputs,
        {} if first is None else first.shared,
    )


def run(job: Job, finish: Finish | None = None, check: bool = True, pending: bool = False) -> Report | None:
    """Quantize and write a job, and return its report. Ranks other than the first help to calibrate, and return None.

    `finish` gets the complete checkpoint first. The checkpoint is then read back, and with `check` it is also run.

    With `pending`, the folder holds PENDING_FILE, which the caller removes once its own steps are done. Until then the
    same run takes that folder as it is, and only calls `finish` again.
    """
    if (output := job.output) is None:
        raise OutputError("The job has no output folder. Name one.")
    started = time.perf_counter()
    work = work_folder(output)
    staging = Staging(output, job.inputs, job.overwrite or is_pending(output))
    with _explaining_full_disk(work), job.progress_bar(), ExitStack() as locked:
        with _join_ranks(job) as ranks:

            def begin() -> None:
                locked.enter_context(staging)
                job.check_room()

            ranks.on_first(begin)
            if job.options.progress and ranks.rank == 0:
                job.data.announce(job.estimate.duration)
            dense, plan, identity = _open(job, ranks)
            receipt = _receipt(job, identity)
            is_written = ranks.on_first(lambda: _is_written(job, output, receipt))
            outcome = None if is_written else _calibrate(job, dense, plan, identity, work, ranks)
            # All ranks must be done with the resume state, because the first rank is about to remove it.
            ranks.gather(None)
        if ranks.rank != 0:
            return None
        if outcome is None:
            staging.keep_output()
            return _finish_again(job, output, finish, pending)
        outcome.report.seconds = round(time.perf_counter() - started, 1)
        with step("writing"), Progress(job.options.progress).stage("Writing", 1):
            reloaded = _write(job, dense, outcome, staging.draft(), finish)
            if check:
                check_reload(dense, outcome, job.data.rows, reloaded)
        if pending:
            replace_file(staging.draft() / PENDING_FILE, receipt)
        staging.publish()
    return outcome.report


def _join_ranks(job: Job) -> Ranks:
    """Join the processes that share a job, if a launcher has started several."""
    device = torch.device(job.estimate.device)
    return Ranks.from_environment(device, device_for(device).collective_backend)


def _finish_again(job: Job, output: Path, finish: Finish | None, pending: bool) -> Report:
    """Take the folder that a stopped run of this job has written, and return its report."""
    report = Report.load(output)
    if finish is not None:
        finish(output, Provenance(job.source, job.source, report))
    if not pending:
        (output / PENDING_FILE).unlink()
    return report


def _write(job: Job, dense: StreamedModel, outcome: Outcome, draft: Path, finish: Finish | None) -> StreamedModel:
    """Save the results of a run to the draft, compare what is read back with them, and return the reloaded model."""
    state = quantized_state(dense, outcome)
    # The source's own tokenizer is copied with its files, so only one that the user gave is saved.
    tokenizer = None if job.options.tokenizer is None else job.data.tokenizer
    recipe_text = outcome.plan.recipe.to_yaml()
    folds = job.source.folds() + outcome.folds
    provenance = Provenance(job.source, job.source, outcome.report, recipe_text, tokenizer, dense.unused, folds)
    saving.save(state, provenance, draft, job.max_shard_bytes)
    if finish is not None:
        finish(draft, provenance)
    return saving.verify(state, provenance, job.source.other(draft))


def receipt_of(job: Job) -> str:
    """The text of the PENDING_FILE that this job writes. Under torchrun, every rank must make this call."""
    with _join_ranks(job) as ranks:
        _, _, identity = _open(job, ranks)
    return _receipt(job, identity)


def _open(job: Job, ranks: Ranks) -> tuple[StreamedModel, Plan, dict[str, Any]]:
    """The dense model with its weights, the final plan, and the identity of the run.

    The identity holds everything that a resumed run must repeat. It is an error if it differs between the ranks.
    """
    source, options = job.source, job.options
    weights = ranks.on_first(source.digest)
    dense = open_dense(source, dtype=options.dtype)
    # Stored values can undo a tie, so the plan from the headers is not final.
    plan = Planner(dense.model, options, source, dense.unused, job.max_shard_bytes).plan(job.recipe)
    rows = f"{options.rows} self-written rows of {options.length}" if job.data.rows is None else digest(job.data.rows)
    identity = {"model": weights, "recipe": plan.recipe.to_yaml(), "calibration data": rows, "seed": options.seed}
    identity |= {"size": [options.size, options.bits, options.runtime], "dtype": str(options.dtype)}
    identity["mix"] = job.recipe.mix
    if any(other != identity for other in ranks.gather(identity)):
        raise DataError("The ranks have different data, recipes or seeds. Give all the same; they share the rows out.")
    return dense, plan, {**identity, "version of hf-quant": __version__}


def _receipt(job: Job, identity: dict[str, Any]) -> str:
    """The text of PENDING_FILE: a hash of the run's identity, the shard size, the copied files and the tokenizer."""
    copied = {name: hashlib.sha256(content).hexdigest() for name, content in job.source.auxiliary().items()}
    tokenizer = str(getattr(job.options.tokenizer, "name_or_path", job.options.tokenizer))
    everything = json.dumps([identity, job.max_shard_bytes, copied, tokenizer], sort_keys=True)
    return json.dumps({"run": hashlib.sha256(everything.encode()).hexdigest()})


def _is_written(job: Job, output: Path, receipt: str) -> bool:
    """Whether this very run has written the output already. Another run's output is refused without `overwrite`."""
    if not is_pending(output):
        return False
    if (output / PENDING_FILE).read_bytes() == receipt.encode():
        return True
    check_output(output, job.inputs, job.overwrite)
    job.estimate.check(output, job.source.folder)
    return False


def _calibrate(
    job: Job, dense: StreamedModel, plan: Plan, identity: dict[str, Any], work: Path, ranks: Ranks
) -> Outcome:
    """Run the plan on the dense model, or go on from the resume state in the work folder, and return the results."""
    source, options = job.source, job.options
    resume_state = DiskResumeState(work / "journal", identity, ranks)
    resumed = resume_state.commits
    for key, entry in job.shared.items():
        resume_state.put(key, entry)
    resume_state.commit()

    if source.is_pickled and ranks.rank == 0:
        warnings.warn(_PICKLED, FallbackWarning, stacklevel=3)
    outcome = runner.run(dense.model, plan, job.data, options, dense.weights, resume_state, ranks, work / "activations")

    job.shared.update({key: resume_state.get(key) for key in resume_state if runner.serves_any_size(key)})
    report = outcome.report
    if source.is_pickled:
        report.fallbacks.append(_PICKLED)
    if resumed:
        report.notes.append(f"Resumed an interrupted run after {resumed} saved steps; the time is for the rest.")
    if ranks.size > 1:
        report.notes.append(f"Calibrated on {ranks.size} ranks.")
    if dense.unused:
        report.notes.append(unused.describe(dense.unused))
    return outcome


@contextmanager
def _explaining_full_disk(work: Path) -> Iterator[None]:
    """A context that turns the error of a full disk into one that says where the finished blocks are kept."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = f" Finished blocks are kept in {work}." if work.exists() else ""
        raise OutputError(f"The disk is full ({error.strerror}).{kept} Make room, and run the same command.") from error
