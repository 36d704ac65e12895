"""From a checkpoint to a quantized folder, with one block in memory at a time. A killed run resumes."""

import errno
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_quant_plugin._version import __version__
from hf_quant_plugin.checkpoint import unused
from hf_quant_plugin.checkpoint.provenance import Provenance, source_folders
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import DataError, FallbackWarning, OutputError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.streaming import Opened, open_dense
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState
from hf_quant_plugin.make.calibration.inputs import Data, prepare_data
from hf_quant_plugin.make.calibration.passes.outcome import Outcome
from hf_quant_plugin.make.data.batches import digest
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.estimate import Estimate, estimate
from hf_quant_plugin.make.oneshot.installing import quantized_state
from hf_quant_plugin.make.oneshot.planning import Planner
from hf_quant_plugin.make.oneshot.reload_check import check_reload
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.utils.files import replace_file, work_folder
from hf_quant_plugin.utils.options import Options, size_in_bytes
from hf_quant_plugin.utils.ranks import Ranks
from hf_quant_plugin.write.saving import save as saving
from hf_quant_plugin.write.saving.checkpoint_writer import MAX_SHARD_BYTES
from hf_quant_plugin.write.saving.ownership import PENDING_FILE
from hf_quant_plugin.write.saving.staging import Staging, check_output

_PICKLED = "The weights are a pickle, which cannot be read block by block, so they were loaded whole."


@dataclass
class Job:
    """A run that has passed every check that needs no weights."""

    source: CheckpointSource
    #: None for a dry run.
    output: Path | None
    recipe: Recipe
    options: Options
    #: The dense model on the meta device, with its experts split.
    meta_model: Any
    #: The same, as the plan leaves it.
    packed_model: Any
    plan: Plan
    data: Data
    #: What will be written. None if the recipe only smooths.
    config: CompressedConfig | None
    estimate: Estimate
    overwrite: bool
    max_shard_bytes: int
    #: The files and folders that the run reads, which the output must not replace.
    inputs: list[str]

    def check_room(self) -> None:
        """Refuse a run that cannot fit on disk, or that needs the whole model in memory where that does not fit."""
        if not is_pending(self.output):
            self.estimate.check(self.output, self.source.folder)


def is_pending(output: PathArgument | None) -> bool:
    """Whether `output` is the finished folder of a run that stopped before its GGUF file or its push was done."""
    return output is not None and Path(output, PENDING_FILE).expanduser().is_file()


def local_inputs(*arguments: object) -> list[str]:
    """Those arguments of a run that may name a file or a folder."""
    return [os.fspath(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def prepare(
    source: CheckpointSource,
    output: PathArgument | None,
    recipe: RecipeLike | None,
    options: Options,
    overwrite: bool = False,
    max_shard_size: int | str = MAX_SHARD_BYTES,
    other_inputs: Iterable[str] = (),
) -> Job:
    """Read the config, the tensors' shapes and the calibration data. No weight is downloaded, and nothing written."""
    parsed, max_shard_bytes = load_recipe(recipe), size_in_bytes(max_shard_size, "The shard size", least=1)
    inputs = [*source_folders(source), *local_inputs(recipe, options.dataset, options.tokenizer), *other_inputs]
    folder = None if output is None else check_output(output, inputs, overwrite or is_pending(output))
    source.auxiliary(), source.folds()  # A damaged file would otherwise show only after calibration.

    opened = open_dense(source, values=False, dtype=options.dtype)
    planner = Planner(opened.model, options, source, opened.unused, max_shard_bytes)
    plan = planner.plan(parsed)
    data = prepare_data(opened.model, plan, options, find_tokenizer(options.tokenizer, source), source)
    costs = estimate(source, opened.model, plan, data, options, sum(t.nbytes for t in planner.tensors(plan).values()))
    packed, config = planner.packed(plan)
    return Job(
        source,
        folder,
        parsed,
        options,
        opened.model,
        packed,
        plan,
        data,
        config,
        costs,
        overwrite,
        max_shard_bytes,
        inputs,
    )


def run(
    job: Job, finish: Callable[[Path, Provenance], None] | None = None, check: bool = True, pending: bool = False
) -> Report | None:
    """Quantize and write. Ranks other than the first help to calibrate, and then return None.

    `finish` gets the complete checkpoint first. It is then read back, and with `check` also run.

    With `pending`, the folder holds PENDING_FILE, which the caller removes once its own steps are done. Until then the
    same run takes that folder, and only calls `finish` again.
    """
    if (output := job.output) is None:
        raise OutputError("The job has no output folder. Name one.")
    started, work = time.perf_counter(), work_folder(output)
    staging = Staging(output, job.inputs, job.overwrite or is_pending(output))
    with _explaining_full_disk(work), ExitStack() as locked:
        with Ranks.from_environment(job.options.device) as ranks:

            def begin() -> None:
                locked.enter_context(staging)
                job.check_room()

            ranks.on_first(begin)
            if job.options.progress and not ranks.rank:
                job.data.announce()
            opened, plan, identity = _open(job, ranks)
            receipt = _receipt(job, identity)
            is_written = ranks.on_first(lambda: _is_written(job, output, receipt))
            outcome = None if is_written else _calibrate(job, opened, plan, identity, work, ranks)
            # The first rank is about to remove the resume state.
            ranks.gather(None)
        if ranks.rank:
            return None
        if outcome is None:
            staging.keep_output()
            report = Report.load(output)
            if finish is not None:
                finish(output, Provenance(job.source, job.source, report))
            if not pending:
                (output / PENDING_FILE).unlink()
            return report
        state, report, draft = quantized_state(opened, outcome), outcome.report, staging.draft()
        job.data.record(report)
        report.seconds = round(time.perf_counter() - started, 1)
        tokenizer = None if job.options.tokenizer is None else job.data.tokenizer
        recipe, folds = outcome.plan.recipe.to_yaml(), job.source.folds() + outcome.folds
        provenance = Provenance(job.source, job.source, report, recipe, tokenizer, opened.unused, folds)
        saving.save(state, provenance, draft, job.max_shard_bytes)
        if finish is not None:
            finish(draft, provenance)
        reloaded = saving.verify(state, provenance, job.source.other(draft))
        if check:
            check_reload(opened, outcome, job.data.rows, reloaded)
        if pending:
            replace_file(draft / PENDING_FILE, receipt)
        staging.publish()
    return report


def _open(job: Job, ranks: Ranks) -> tuple[Opened, Plan, dict[str, Any]]:
    """The dense model, the final plan, and all that a resumed run must repeat."""
    source, options = job.source, job.options
    weights = ranks.on_first(source.digest)
    opened = open_dense(source, dtype=options.dtype)
    # Stored values can undo a tie, so the plan from the headers is not final.
    plan = Planner(opened.model, options, source, opened.unused, job.max_shard_bytes).plan(job.recipe)
    rows = f"{options.rows} self-written rows of {options.length}" if job.data.rows is None else digest(job.data.rows)
    identity = {"model": weights, "recipe": plan.recipe.to_yaml(), "calibration data": rows, "seed": options.seed}
    identity |= {"size": [options.size, options.bits, options.runtime], "dtype": str(options.dtype)}
    if any(other != identity for other in ranks.gather(identity)):
        raise DataError("The ranks have different data, recipes or seeds. Give all the same; they share the rows out.")
    return opened, plan, {**identity, "version of hf-quant": __version__}


def _receipt(job: Job, identity: dict[str, Any]) -> str:
    """The text of PENDING_FILE. Besides the weights, it identifies the shards and the copied files."""
    copied = {name: hashlib.sha256(content).hexdigest() for name, content in job.source.auxiliary().items()}
    tokenizer = str(getattr(job.options.tokenizer, "name_or_path", job.options.tokenizer))
    everything = json.dumps([identity, job.max_shard_bytes, copied, tokenizer], sort_keys=True)
    return json.dumps({"run": hashlib.sha256(everything.encode()).hexdigest()})


def _is_written(job: Job, output: Path, receipt: str) -> bool:
    """Whether this very run has written the output already. Another run's is replaced only with `overwrite`."""
    if not is_pending(output):
        return False
    if (output / PENDING_FILE).read_bytes() == receipt.encode():
        return True
    check_output(output, job.inputs, job.overwrite)
    job.estimate.check(output, job.source.folder)
    return False


def _calibrate(job: Job, opened: Opened, plan: Plan, identity: dict[str, Any], work: Path, ranks: Ranks) -> Outcome:
    source, options = job.source, job.options
    resume_state = DiskResumeState(work / "journal", identity, ranks)
    resumed = resume_state.commits

    if source.is_pickled and not ranks.rank:
        warnings.warn(_PICKLED, FallbackWarning, stacklevel=3)
    outcome = runner.run(
        opened.model, plan, job.data, options, opened.weights, resume_state, ranks, work / "activations"
    )

    report = outcome.report
    report.fallbacks += [_PICKLED] * source.is_pickled
    if resumed:
        report.notes.append(f"Resumed an interrupted run after {resumed} saved steps; the time is for the rest.")
    if ranks.size > 1:
        report.notes.append(f"Calibrated on {ranks.size} ranks.")
    if opened.unused:
        report.notes.append(unused.describe(opened.unused))
    return outcome


@contextmanager
def _explaining_full_disk(work: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = f" Finished blocks are kept in {work}." if work.exists() else ""
        raise OutputError(f"The disk is full ({error.strerror}).{kept} Make room, and run the same command.") from error
