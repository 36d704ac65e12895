"""From a dense checkpoint to a finished folder, block by block, and on to a GGUF file."""

import filecmp
import hashlib
import shlex
import warnings
from dataclasses import replace
from pathlib import Path

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.data.batches import digest
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.workflows.finishing import Checks, finish
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.make.workflows.push import cached_output
from hf_quant_plugin.utils.files import publish
from hf_quant_plugin.utils.ranks import is_first_rank
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import Exported, check_file, is_gguf, require_gguf, write_gguf
from hf_quant_plugin.write.saving.ownership import PENDING_FILE
from hf_quant_plugin.write.saving.staging import Staging, check_output, discard, remove_left_over_draft


def prepare(
    source: CheckpointSource,
    output: PathArgument | None,
    recipe: RecipeLike | None,
    options: Options,
    destination: Destination | None,
    overwrite: bool,
    max_shard_size: int | str,
    eval_dataset: object = None,
) -> streamed.Job:
    """Plan a run without reading weights. With a destination and no output, the files go to the cache.

    If `output` is a GGUF file, the job writes a folder beside it, for `export`.
    """
    inputs = streamed.local_inputs(recipe, eval_dataset)
    recipe = load_recipe(recipe)
    if output is not None and is_gguf(output):
        if options.runtime not in (None, "llama.cpp"):
            raise HfQuantError(f"{output} would be a GGUF file, which is for llama.cpp; leave out --runtime.")
        require_gguf()
        folder = Path(f"{check_file(output, overwrite=True)}.checkpoint")
        if is_first_rank():
            remove_left_over_draft(folder)
        # The run that left the folder may have written the file. `export` compares it.
        check_file(output, overwrite or streamed.is_pending(folder))
        options, output = replace(options, runtime="llama.cpp"), folder
    if destination is not None:
        choose_format(destination, options)
    if destination is not None and is_first_rank():
        destination.check(_origins(source))
    job = streamed.prepare(source, output, recipe, options, overwrite, max_shard_size, inputs)
    if output is None and destination is not None:
        job.overwrite = True
        job.output = check_output(cached_output(destination, _run_key(job)), job.inputs, overwrite=True)
    return job


def _run_key(job: streamed.Job) -> str:
    """A short hash that is the same for the same command, so that an interrupted run finds its folder."""
    options = job.options
    data = [options.rows, options.length] if job.data.rows is None else digest(job.data.rows)
    choices = [options.seed, options.size, options.bits, options.runtime, options.dtype]
    run = [job.source.location, job.plan.recipe.to_yaml(), data, choices]
    return hashlib.sha256(repr(run).encode()).hexdigest()[:12]


def _origins(source: CheckpointSource) -> Origins:
    return Origins.of(Provenance(source, source))


def choose_format(destination: Destination, options: Options) -> None:
    """A model for llama.cpp is published as a GGUF file."""
    destination.gguf = options.runtime == "llama.cpp"
    if destination.gguf:
        require_gguf()


def write(
    job: streamed.Job,
    output: PathArgument | None,
    checks: Checks | None,
    destination: Destination | None,
    reload_check: bool = True,
) -> Report | None:
    """Run a job into a complete folder, measured if there are `checks`. None on ranks that do not write.

    `output` is as the user gave it. Until `complete` is called, the same run goes on from that folder.
    """
    if checks is not None and is_first_rank():
        checks.text.source = job.source
        checks.text.check(job.meta_model, job.data.tokenizer)
    if destination is not None and is_first_rank():
        job.check_room()
        # A run that was killed after its commit finds its own file there, which only the contents can show.
        is_new_file = output is not None and is_gguf(output) and not streamed.is_pending(job.output)
        destination.open(_origins(job.source), Path(str(output)).name if is_new_file else None)
    name = destination.repo_id if destination else folder_of(job).name

    def finish_folder(folder: Path, provenance: Provenance) -> None:
        finish(job.source.other(folder), name, provenance, checks)

    return streamed.run(job, finish_folder, reload_check, pending=destination is not None or is_gguf(output))


def export(job: streamed.Job, output: PathArgument | None) -> Exported | None:
    """If `output` is a GGUF file, write the finished job there."""
    if output is None or not is_gguf(output):
        return None
    folder, path = folder_of(job), check_file(output, overwrite=True)
    try:
        with Staging(folder, overwrite=True) as staging:
            draft = staging.scratch() / path.name
            file = write_gguf(CheckpointSource.of(folder), draft, False, job.options.progress)
            if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                publish(draft, check_file(output, job.overwrite))
    except BaseException:
        command = shlex.join(["hf-quant", "convert", str(folder), "--output", str(output)])
        warnings.warn(f"The quantized model is kept, and the same command goes on from it. Or: {command}", stacklevel=2)
        raise
    return replace(file, path=path)


def complete(job: streamed.Job, output: PathArgument | None) -> None:
    """End a run whose every step has succeeded. Its folder stays only if that is the user's `output`."""
    if output is None or is_gguf(output):
        discard(folder_of(job))
    else:
        (folder_of(job) / PENDING_FILE).unlink(missing_ok=True)


def folder_of(job: streamed.Job) -> Path:
    assert job.output is not None, "a dry run has no folder"
    return job.output
