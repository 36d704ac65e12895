"""From a dense checkpoint to a finished folder, block by block, and on to a GGUF file."""

import shlex
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.export.writer import Exported, check_file, is_gguf, require_gguf, write_gguf
from hf_quant_plugin.hub.finishing import Checks, finish
from hf_quant_plugin.hub.push import cached_output
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.oneshot import streamed
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.utils.ranks import is_first_rank


def prepare(
    source: CheckpointSource,
    output: PathArgument | None,
    recipe: RecipeLike | None,
    options: Options,
    destination: Destination | None,
    overwrite: bool,
    max_shard_size: int | str,
) -> streamed.Job:
    """Plan a run without reading weights. With a destination and no output, the files go to the cache.

    If `output` is a GGUF file, the job writes a folder beside it, for `export`.
    """
    recipe = load_recipe(recipe)
    if output is not None and is_gguf(output):
        if options.runtime not in (None, "llama.cpp"):
            raise HfQuantError(f"{output} would be a GGUF file, which is for llama.cpp; leave out --runtime.")
        require_gguf()
        options, output = replace(options, runtime="llama.cpp"), f"{check_file(output, overwrite)}.checkpoint"
    if destination is not None:
        choose_format(destination, options)
    if destination is not None and is_first_rank():
        destination.check(source.hub_id)
    if output is None and destination is not None:
        output, overwrite = cached_output(destination), True
    return streamed.prepare(source, output, recipe, options, overwrite, max_shard_size)


def choose_format(destination: Destination, options: Options) -> None:
    """A model for llama.cpp is published as a GGUF file."""
    destination.gguf = options.runtime == "llama.cpp"
    if destination.gguf:
        require_gguf()


def write(
    job: streamed.Job, checks: Checks | None, destination: Destination | None, reload_check: bool = True
) -> Report | None:
    """Run a job into a complete folder, measured if there are `checks`. None on ranks that do not write."""
    if checks is not None and is_first_rank():
        checks.text.source = job.source
        checks.text.check(job.meta_model, job.data.tokenizer)
    if destination is not None and is_first_rank():
        job.check_room()
        destination.open(job.source.hub_id)
    name = destination.repo_id if destination else folder_of(job).name

    def complete(folder: Path, provenance: Provenance) -> None:
        finish(job.source.other(folder), name, provenance, checks)

    return streamed.run(job, complete, reload_check)


def export(job: streamed.Job, output: PathArgument | None, keep: bool) -> Exported | None:
    """If `output` is a GGUF file, write the finished job there. Unless its folder is to be kept, that is removed."""
    if output is None or not is_gguf(output):
        return None
    folder = folder_of(job)
    try:
        file = write_gguf(CheckpointSource.of(folder), output, job.overwrite, job.options.progress)
    except BaseException:
        command = shlex.join(["hf-quant", "convert", str(folder), "--output", str(output)])
        warnings.warn(f"The quantized model is kept. To write the file from it: {command}", stacklevel=2)
        raise
    if not keep:
        shutil.rmtree(folder)
    return file


def folder_of(job: streamed.Job) -> Path:
    assert job.output is not None, "a dry run has no folder"
    return job.output
