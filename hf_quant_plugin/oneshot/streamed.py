"""From a model id or folder to a quantized folder, with one block in memory at a time. A killed run resumes."""

import errno
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from hf_quant_plugin import __version__
from hf_quant_plugin.calibration import runner
from hf_quant_plugin.calibration.engine.resume import DiskResumeState
from hf_quant_plugin.calibration.passes.outcome import Outcome
from hf_quant_plugin.checkpoint import unused
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, Report
from hf_quant_plugin.checkpoint.source import Origin
from hf_quant_plugin.checkpoint.staging import OutputError, Staging, check_output, work_folder
from hf_quant_plugin.data.batches import digest
from hf_quant_plugin.data.rows import find_tokenizer
from hf_quant_plugin.errors import DataError, FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.meta_model import Opened
from hf_quant_plugin.loading.streaming import open_dense
from hf_quant_plugin.oneshot.estimate import Estimate, estimate
from hf_quant_plugin.oneshot.folder_writer import FolderWriter, layout, packed_skeleton
from hf_quant_plugin.recipes.modifiers import Recipe
from hf_quant_plugin.recipes.plan import Plan
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.recipes.resolve import resolve
from hf_quant_plugin.utils.options import Options, size_in_bytes
from hf_quant_plugin.utils.ranks import Ranks

_PICKLED = "The weights are a pickle, which cannot be read block by block, so they were loaded whole."


@dataclass
class Job:
    """A run that has passed every check that needs no weights."""

    origin: Origin
    #: None for a dry run.
    output: Path | None
    recipe: Recipe
    options: Options
    #: The dense model on the meta device, with its experts split.
    skeleton: Any
    plan: Plan
    data: runner.Data
    #: What will be written. None if the recipe only smooths.
    config: CompressedConfig | None
    estimate: Estimate
    overwrite: bool
    max_shard_bytes: int

    def check_room(self) -> None:
        """Refuse a run that cannot fit on disk, or that needs the whole model in memory where that does not fit."""
        self.estimate.check(self.output, self.origin.folder)


def prepare(
    model: str | PathLike[str],
    output: str | PathLike[str] | None,
    recipe: RecipeLike | None = None,
    options: Options | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    max_shard_size: int | str = "5GB",
) -> Job:
    """Read the config, the tensors' shapes and the calibration data. No weight is downloaded, and nothing written."""
    options, parsed = options or Options(), load_recipe(recipe)
    max_shard_bytes = size_in_bytes(max_shard_size, "The shard size", least=1)
    folder = None if output is None else check_output(output, model, overwrite)
    origin = Origin(model, revision, token, trust_remote_code)
    if folder is not None:
        check_output(folder, origin.folder, overwrite)
    opened = open_dense(origin, values=False)
    plan = resolve(parsed, opened.model, options.group_size)
    tokenizer = find_tokenizer(opened.model, options, **origin.hub_arguments, trust_remote_code=trust_remote_code)
    data = runner.prepare_data(opened.model, plan, options, tokenizer)
    packed, copied = packed_skeleton(opened.model, plan), unused.worth_keeping(opened.unused)
    config = getattr(getattr(packed.config, "quantization_config", None), "checkpoint", None)
    if config is not None:
        config = replace(config, ignore=tuple(dict.fromkeys([*config.ignore, *unused.ignore_entries(copied)])))
    size = sum(t.nbytes for t in layout(packed).values()) + sum(stored.nbytes for stored in copied.values())
    costs = estimate(origin, opened.model, plan, data, options, size)
    return Job(origin, folder, parsed, options, opened.model, plan, data, config, costs, overwrite, max_shard_bytes)


def run(job: Job, *, finish: Callable[[Path, Report], None] | None = None, verify: bool = False) -> Report | None:
    """Quantize and write. Ranks other than the first help to calibrate, and then return None.

    `finish` gets the complete checkpoint before it moves to `job.output`. `verify` then reads it back.
    """
    if job.output is None:
        raise OutputError("The job has no output folder. Name one.")
    started, work = time.perf_counter(), work_folder(job.output)
    staging = Staging(job.output, job.origin.folder, job.overwrite)
    with _explaining_full_disk(work), ExitStack() as locked:
        with Ranks.from_environment(job.options.device) as ranks:

            def begin() -> None:
                locked.enter_context(staging)
                job.check_room()

            ranks.on_first(begin)
            opened, outcome = _calibrate(job, work, ranks)
            # The first rank is about to remove the journal.
            ranks.gather(None)
        if ranks.rank:
            return None
        writer, report, draft = FolderWriter(opened, outcome), outcome.report, staging.draft()
        writer.write(draft, job.max_shard_bytes)
        (draft / RECIPE_FILE).write_text(outcome.plan.recipe.to_yaml(), encoding="utf-8")
        report.seconds = round(time.perf_counter() - started, 1)
        report.save(draft)
        if finish is not None:
            finish(draft, report)
        if verify:
            writer.check(draft, job.origin.trust_remote_code)
        staging.publish()
    return report


def _calibrate(job: Job, work: Path, ranks: Ranks) -> tuple[Opened, Outcome]:
    origin, options = job.origin, job.options
    weights = ranks.on_first(origin.digest)
    opened = open_dense(origin)
    # Stored values can undo a tie, so the plan from the headers is not final.
    plan = resolve(job.recipe, opened.model, options.group_size)
    rows = f"{options.rows} self-written rows of {options.length}" if job.data.rows is None else digest(job.data.rows)
    identity = {"model": weights, "recipe": plan.recipe.to_yaml(), "calibration data": rows, "seed": options.seed}
    if any(other != identity for other in ranks.gather(identity)):
        raise DataError("The ranks have different data, recipes or seeds. Give all the same; they share the rows out.")
    resume_state = DiskResumeState(work / "journal", {**identity, "version of hf-quant": __version__}, ranks)
    resumed = resume_state.commits
    if origin.is_pickled and not ranks.rank:
        warnings.warn(_PICKLED, FallbackWarning, stacklevel=3)
    outcome = runner.run(
        opened.model, plan, job.data, options, opened.source, resume_state, ranks, work / "activations"
    )
    report = outcome.report
    report.base_revision = origin.commit
    report.fallbacks += [_PICKLED] * origin.is_pickled
    if resumed:
        report.notes.append(f"Resumed an interrupted run after {resumed} saved steps; the time is for the rest.")
    if ranks.size > 1:
        report.notes.append(f"Calibrated on {ranks.size} ranks.")
    if copied := unused.worth_keeping(opened.unused):
        report.notes.append(unused.describe(copied))
    return opened, outcome


@contextmanager
def _explaining_full_disk(work: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        kept = f" Finished blocks are kept in {work}." if work.exists() else ""
        raise OutputError(f"The disk is full ({error.strerror}).{kept} Make room, and run the same command.") from error
