"""The pipeline behind `quantize_and_push` and `hf-quant quantize`: prepare, write, export, push and complete.

The dense checkpoint is read block by block. After a failure or a kill in any step, the same request goes on from there.
"""

import filecmp
import hashlib
import shlex
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.data.batches import digest
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.workflows.finishing import finish
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.push import cached_output, push
from hf_quant_plugin.make.workflows.request import Request
from hf_quant_plugin.make.workflows.result import FinishedRun, PipelineResult
from hf_quant_plugin.utils.files import publish
from hf_quant_plugin.utils.progress import step
from hf_quant_plugin.utils.ranks import is_first_rank
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat, check_file
from hf_quant_plugin.write.runtimes.table import file_format_of
from hf_quant_plugin.write.saving.ownership import PENDING_FILE
from hf_quant_plugin.write.saving.staging import Staging, check_output, discard, remove_left_over_draft


class Pipeline:
    """One run from a dense checkpoint to a folder, a runtime's file or a Hub repository.

    Making a Pipeline plans the run and refuses bad input, but reads no weights. A dry run stops there, and shows `job`.
    """

    def __init__(self, model: PathArgument, request: Request, dry_run: bool = False) -> None:
        self._request = request
        self._output = request.files.output
        #: The format of the output, if the output is a single file. The checkpoint is then written beside that file.
        self._file_format = file_format_of(self._output)
        source = _open_source(model, request)
        if dry_run:
            source = ConfigOnlySource.if_weightless(source)
        self._origins = Origins.of(Provenance(source, source))
        self.job = self._prepare(source)

    def run(self, on_written: Callable[[PipelineResult], None], reload_check: bool = True) -> PipelineResult | None:
        """Run every step, and return the result. Under torchrun, ranks other than the first return None.

        `on_written` gets the result before the push, so that the report can be shown even if the push fails.
        """
        request, destination = self._request, self._request.destination
        # The key is taken now, since opening the destination may add the owner to its name.
        key = request.key()
        if (result := self._result_of_finished_run(key)) is not None:
            if not is_first_rank():
                return None
            remove_left_over_draft(self._folder)
            FinishedRun.remove(self._folder)
            on_written(result)
            return result

        with self.job.progress_bar():
            report = self._write(reload_check)
            if report is None:
                return None
            with step("exporting"):
                file = None if self._file_format is None else self._export(self._file_format)
        result = PipelineResult.of(report, file)
        on_written(result)
        if destination is not None:
            published = push(self._folder, request.checks, destination, file)
            result = replace(result, report=published.report, published=published)
        self._complete(key, result)
        return result

    @property
    def _folder(self) -> Path:
        """The folder to which the checkpoint is written."""
        assert self.job.output is not None, "a dry run has no folder"
        return self.job.output

    @property
    def _file(self) -> Path | None:
        """The output, if that is a single file."""
        return None if self._file_format is None else Path(self._output).expanduser().absolute()

    def _prepare(self, source: CheckpointSource) -> streamed.Job:
        """Plan the run. With a destination and no output, the checkpoint goes to the cache."""
        request, destination = self._request, self._request.destination
        options, folder, recipe = request.options, self._output, load_recipe(request.recipe)
        if (file_format := self._file_format) is not None:
            if options.runtime not in (None, file_format.runtime):
                raise HfQuantError(
                    f"{self._output} would be a {file_format.title} file, which is for {file_format.runtime}; "
                    "leave out --runtime."
                )
            file_format.require()
            options = options.replace(runtime=file_format.runtime)
            folder = self._folder_beside_file()
        if destination is not None:
            destination.use_format_of(options.runtime)
            if is_first_rank():
                destination.check(self._origins)
        job = streamed.prepare(
            source,
            folder,
            recipe,
            options,
            request.overwrite,
            request.files.max_shard_size,
            request.local_inputs(),
            request.measures,
        )
        if folder is None and destination is not None:
            job.overwrite = True
            job.output = check_output(cached_output(destination, _cache_key(job)), job.inputs, overwrite=True)
        return job

    def _folder_beside_file(self) -> Path:
        """The folder for the checkpoint from which the output file is made. A file that is in the way is refused."""
        folder = Path(f"{check_file(self._output, overwrite=True)}.checkpoint")
        if is_first_rank():
            remove_left_over_draft(folder)
        # A stopped run may have written the file. Whether it was this run shows only once the weights are read.
        may_be_ours = streamed.is_pending(folder) or FinishedRun.read(folder) is not None
        check_file(self._output, self._request.overwrite or may_be_ours)
        return folder

    def _result_of_finished_run(self, key: str) -> PipelineResult | None:
        """The result of this very run, if it was killed while it removed its folder, which is its last step."""
        finished = FinishedRun.read(self._folder)
        if finished is None or streamed.is_pending(self._folder):
            return None
        if finished.is_run(streamed.receipt_of(self.job), key, self._file):
            return finished.result()
        if self._file is not None:
            check_file(self._output, self._request.overwrite)
        return None

    def _write(self, reload_check: bool) -> Report | None:
        """Quantize into a complete folder, and measure it if that is wanted. Ranks that do not write return None."""
        job, destination = self.job, self._request.destination
        checks = self._request.checks if self._request.measures else None
        if checks is not None and is_first_rank():
            checks.data.source = job.source
            checks.data.check(job.meta_model, job.data.tokenizer)
        if destination is not None and is_first_rank():
            job.check_room()
            destination.open(self._origins, self._name_of_new_file())
        name = self._folder.name if destination is None else destination.repo_id

        def finish_folder(folder: Path, provenance: Provenance) -> None:
            finish(job.source.other(folder), name, provenance, checks)

        has_further_steps = destination is not None or self._file_format is not None
        return streamed.run(job, finish_folder, reload_check, pending=has_further_steps)

    def _name_of_new_file(self) -> str | None:
        """The output file's name, if the repository must not have a file of that name yet.

        A run that was killed after its commit finds its own file there, which only the contents can show.
        """
        if self._file is None or streamed.is_pending(self._folder):
            return None
        return self._file.name

    def _export(self, file_format: FileFormat) -> ExportedFile:
        """Write the output file from the folder. An identical file, which a stopped run has left, is kept."""
        path = check_file(self._output, overwrite=True)
        try:
            with Staging(self._folder, overwrite=True) as staging:
                draft = staging.scratch() / path.name
                file = file_format.write(CheckpointSource.of(self._folder), draft, progress=self.job.options.progress)
                if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
                    publish(draft, check_file(self._output, self.job.overwrite))
        except BaseException:
            command = shlex.join(["hf-quant", "convert", str(self._folder), "--output", str(self._output)])
            message = f"The quantized model is kept, and the same command goes on from it. Or: {command}"
            warnings.warn(message, stacklevel=2)
            raise
        return replace(file, path=path)

    def _complete(self, key: str, result: PipelineResult) -> None:
        """End a run whose every step has succeeded. Its folder stays only if that folder is the user's output."""
        pending_file = self._folder / PENDING_FILE
        if self._output is not None and self._file is None:
            pending_file.unlink(missing_ok=True)
            return
        # A folder cannot be removed in one step, but a single file can. So that file outlives the folder.
        FinishedRun.of(pending_file.read_text(), key, self._file, result).write(self._folder)
        discard(self._folder)
        FinishedRun.remove(self._folder)


def _open_source(model: PathArgument, request: Request) -> CheckpointSource:
    """The checkpoint to quantize. An adapter is read as merged into its base."""
    source = CheckpointSource.of(model, revision=request.files.model_revision, **request.access)
    base_model = request.files.base_model
    return with_adapter(source, source.other(base_model) if base_model else None)


def _cache_key(job: streamed.Job) -> str:
    """A short hash that is the same for the same command, so that an interrupted run finds its folder in the cache."""
    options = job.options
    data = [options.rows, options.length] if job.data.rows is None else digest(job.data.rows)
    choices = [options.seed, options.size, options.bits, options.runtime, options.dtype]
    run = [job.source.location, job.plan.recipe.to_yaml(), data, choices]
    return hashlib.sha256(repr(run).encode()).hexdigest()[:12]
