"""The steps of a pipeline that each of its variants takes alone: from the plan to a folder, and on to a file."""

import filecmp
import hashlib
import warnings
from dataclasses import replace
from pathlib import Path

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.data.batches import digest
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.recipes.choices import options_for
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.workflows.finishing import finish
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.push import cached_output
from hf_quant_plugin.make.workflows.request import Request
from hf_quant_plugin.make.workflows.result import FinishedRun, PipelineResult
from hf_quant_plugin.make.workflows.variants import Variant
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE
from hf_quant_plugin.utils.files import publish
from hf_quant_plugin.utils.ranks import is_first_rank
from hf_quant_plugin.utils.wording import command_text
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, check_file
from hf_quant_plugin.write.runtimes.table import file_format_of
from hf_quant_plugin.write.saving.ownership import PENDING_FILE
from hf_quant_plugin.write.saving.staging import Staging, check_output, discard, remove_left_over_draft


class VariantRun:
    """One variant's way from a dense checkpoint to a folder or a runtime's file.

    Making it plans the run and refuses bad input. It shares the data and the sensitivities of the job `first`.
    """

    def __init__(
        self, source: CheckpointSource, request: Request, variant: Variant, origins: Origins, first: streamed.Job | None
    ) -> None:
        self._request = request
        self._origins = origins
        self.output = variant.output
        #: The format of the output, if the output is a single file. The checkpoint is then written beside that file.
        self._file_format = file_format_of(self.output)
        self.job = self._prepare(source, variant, first)

    @property
    def folder(self) -> Path:
        """The folder to which the checkpoint is written."""
        assert self.job.output is not None, "a dry run has no folder"
        return self.job.output

    @property
    def _file(self) -> Path | None:
        """The output, if that is a single file."""
        return None if self._file_format is None or self.output is None else Path(self.output).expanduser().absolute()

    @property
    def _keeps_folder(self) -> bool:
        """Whether the checkpoint's folder is the user's output."""
        return self.output is not None and self._file is None

    @property
    def published_name(self) -> str | None:
        """The name of the output file in a repository. A mix's name is added to it, since readers look for that."""
        file, mix = self._file, self.job.recipe.mix
        if file is None:
            return None
        return file.name if mix is None or mix in file.stem.upper() else f"{file.stem}-{mix}{file.suffix}"

    def _prepare(self, source: CheckpointSource, variant: Variant, first: streamed.Job | None) -> streamed.Job:
        """Plan the run. With a destination and no output, the checkpoint goes to the cache."""
        request, destination = self._request, self._request.destination
        folder, recipe = self.output, load_recipe(variant.recipe)
        options = options_for(recipe, variant.options)
        if (file_format := self._file_format) is not None:
            if options.runtime not in (None, file_format.runtime):
                raise HfQuantError(
                    f"{self.output} would be a {file_format.title} file, which is for {file_format.runtime}; "
                    "leave out --runtime."
                )
            file_format.require()
            options = options.replace(runtime=file_format.runtime)
            folder = self._folder_beside_file()
        if destination is not None:
            destination.use_format_of(options.runtime)
            if len(request.variants) > 1 and destination.file_format is None:
                raise HfQuantError(
                    "A repository holds one model for transformers, or many GGUF files. Add --runtime llama.cpp to "
                    "push those, or write the folders with --output and push each to its own repository."
                )
            if is_first_rank():
                destination.check(self._origins)
        is_single_file = self._file is not None or (folder is None and destination and destination.file_format)
        if is_single_file and request.files.max_shard_size != MAX_SHARD_SIZE:
            raise HfQuantError("--max-shard-size (max_shard_size) is for a folder, and the result is a single file.")
        shard_size, inputs, measures = request.files.max_shard_size, request.local_inputs(), request.measures
        job = streamed.prepare(source, folder, recipe, options, request.overwrite, shard_size, inputs, measures, first)
        if folder is None and destination is not None:
            job.overwrite = True
            job.output = check_output(cached_output(destination, _cache_key(job)), job.inputs, overwrite=True)
        return job

    def _folder_beside_file(self) -> Path:
        """The folder for the checkpoint from which the output file is made. A file that is in the way is refused."""
        assert self.output is not None
        folder = Path(f"{check_file(self.output, overwrite=True)}.checkpoint")
        if is_first_rank():
            remove_left_over_draft(folder)
        # A stopped run may have written the file. Whether it was this run shows only once the weights are read.
        may_be_ours = streamed.is_pending(folder) or FinishedRun.read(folder) is not None
        check_file(self.output, self._request.overwrite or may_be_ours)
        return folder

    def was_killed_at_the_end(self, key: str) -> bool:
        """Whether this very run was killed while it removed its folder, which is its last step."""
        finished = FinishedRun.read(self.folder)
        if finished is None or streamed.is_pending(self.folder):
            return False
        if finished.is_run(streamed.receipt_of(self.job), key, self._file):
            return True
        if self._file is not None:
            check_file(self._file, self._request.overwrite)
        return False

    def check(self) -> None:
        """Refuse a check or a repository that would fail only after the long work."""
        job, request = self.job, self._request
        if request.measures and is_first_rank():
            request.checks.prepare(job.meta_model, job.data.tokenizer, job.source, job.source)
        if request.destination is not None and is_first_rank():
            job.check_room()
            request.destination.open(self._origins, self._name_of_new_file())

    def write(self, reload_check: bool) -> Report | None:
        """Quantize into a complete folder, and measure it if that is wanted. Ranks that do not write return None."""
        job, request, destination = self.job, self._request, self._request.destination
        name = self.folder.name if destination is None else destination.repo_id

        def finish_folder(folder: Path, provenance: Provenance) -> None:
            finish(job.source.other(folder), name, provenance, request.checks if request.measures else None)

        has_further_steps = destination is not None or self._file_format is not None or len(request.variants) > 1
        return streamed.run(job, finish_folder, reload_check, pending=has_further_steps)

    def _name_of_new_file(self) -> str | None:
        """The output file's name, if the repository must not have a file of that name yet.

        A run that was killed after its commit finds its own file there, which only the contents can show.
        """
        return None if streamed.is_pending(self.folder) else self.published_name

    def export(self) -> ExportedFile | None:
        """Write the output file from the folder, if the output is one. An identical file of a stopped run is kept."""
        if (file_format := self._file_format) is None or self._file is None:
            return None
        path = check_file(self._file, overwrite=True)
        try:
            with Staging(self.folder, overwrite=True) as staging:
                draft = staging.scratch() / path.name
                file = file_format.write(CheckpointSource.of(self.folder), draft, progress=self.job.options.progress)
                if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                    publish(draft, check_file(path, self.job.overwrite))
        except BaseException:
            command = command_text(["hf-quant", "convert", str(self.folder), "--output", str(self.output)])
            message = f"The quantized model is kept, and the same command goes on from it. Or: {command}"
            warnings.warn(message, stacklevel=2)
            raise
        return replace(file, path=path)

    def record(self, key: str, result: PipelineResult) -> None:
        """Keep the result of a run whose every step has succeeded, if its folder is about to be removed."""
        if not self._keeps_folder:
            FinishedRun.of((self.folder / PENDING_FILE).read_text(), key, self._file, result).write(self.folder)

    def remove_folder(self) -> None:
        """End the run. Its folder stays only if that folder is the user's output."""
        if self._keeps_folder:
            (self.folder / PENDING_FILE).unlink(missing_ok=True)
        elif streamed.is_pending(self.folder):
            discard(self.folder)
        else:
            remove_left_over_draft(self.folder)


def _cache_key(job: streamed.Job) -> str:
    """A short hash that is the same for the same command, so that an interrupted run finds its folder in the cache."""
    options = job.options
    data = [options.rows, options.length] if job.data.rows is None else digest(job.data.rows)
    choices = [options.seed, options.size, options.bits, options.runtime, options.dtype, job.recipe.mix]
    run = [job.source.location, job.plan.recipe.to_yaml(), data, choices]
    return hashlib.sha256(repr(run).encode()).hexdigest()[:12]
