"""From a dense checkpoint to a finished folder, block by block."""

import os
from dataclasses import replace
from pathlib import Path

from hf_quant_plugin.checkpoint.auxiliary import companions
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.evaluation.measure import tokenizer_of
from hf_quant_plugin.hub.finishing import Checks, finish
from hf_quant_plugin.hub.sending import cached_output
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.oneshot import streamed
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.utils.ranks import is_first_rank


def prepare(
    source: Source,
    output: str | os.PathLike[str] | None,
    recipe: RecipeLike | None,
    options: Options,
    destination: Destination | None,
    overwrite: bool,
    max_shard_size: int | str,
) -> streamed.Job:
    """Plan a run without reading weights. With a destination and no output, the files go to the cache."""
    recipe = load_recipe(recipe)
    if destination is not None and is_first_rank():
        destination.check(source.hub_id)
    companions(source.folder)  # a damaged one would otherwise show only after calibration
    if output is None and destination is not None:
        output, overwrite = cached_output(destination), True
    return streamed.prepare(
        source.name,
        output,
        recipe,
        options,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
        **source.pinned_arguments,
    )


def write(job: streamed.Job, source: Source, checks: Checks | None, destination: Destination | None) -> Report | None:
    """Run a job into a complete folder, measured if there are `checks`. None on ranks that do not write."""
    if checks is not None and is_first_rank():
        checks.text.check(job.skeleton, tokenizer_of(source, checks.options))
    if destination is not None and is_first_rank():
        job.check_room()
        destination.open(source.hub_id)
    name = destination.repo_id if destination else folder_of(job).name

    def complete(folder: Path, report: Report) -> None:
        finish(replace(source, name=str(folder), revision=None), name, report, source, checks)

    return streamed.run(job, finish=complete, verify=checks is not None)


def folder_of(job: streamed.Job) -> Path:
    assert job.output is not None, "a dry run has no folder"
    return job.output
