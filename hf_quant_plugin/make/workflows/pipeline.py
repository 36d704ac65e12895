"""The pipeline behind `quantize_and_push` and `hf-quant quantize`: prepare, write, export, push and complete.

The dense checkpoint is read block by block. After a failure or a kill in any step, the same request goes on from there.
"""

from collections.abc import Callable
from dataclasses import replace

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.make.oneshot.streamed import Job
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.push import Written, push
from hf_quant_plugin.make.workflows.request import Request
from hf_quant_plugin.make.workflows.result import FinishedRun, PipelineResult
from hf_quant_plugin.make.workflows.variant_run import VariantRun
from hf_quant_plugin.utils.progress import step
from hf_quant_plugin.utils.ranks import is_first_rank


class Pipeline:
    """The runs from a dense checkpoint to folders, a runtime's files or a Hub repository, one for each variant.

    Making a Pipeline plans the runs and refuses bad input, but reads no weights. A dry run shows `jobs`.
    """

    def __init__(self, model: PathArgument, request: Request, dry_run: bool = False) -> None:
        self._request = request
        source = _open_source(model, request)
        if dry_run:
            source = ConfigOnlySource.if_weightless(source)
        origins = Origins.of(Provenance(source, source))
        self._runs: list[VariantRun] = []
        for variant in request.variants:
            self._runs.append(VariantRun(source, request, variant, origins, self._runs[0].job if self._runs else None))

    @property
    def jobs(self) -> list[Job]:
        """The planned job of each variant."""
        return [run.job for run in self._runs]

    def run(self, on_written: Callable[[PipelineResult], None], reload_check: bool = True) -> list[PipelineResult]:
        """Run every step, and return each variant's result. Under torchrun, ranks other than the first return none.

        `on_written` gets each result before the push, so that the report can be shown even if the push fails.
        """
        request, destination, runs = self._request, self._request.destination, self._runs
        # The key is taken now, since opening the destination may add the owner to its name.
        key = request.key()
        if any(run.was_killed_at_the_end(key) for run in runs):
            return self._finish_removing(on_written) if is_first_rank() else []

        for run in runs:
            run.check()
        written: list[Written] = []
        results: list[PipelineResult] = []
        for run in runs:
            with run.job.progress_bar():
                if (report := run.write(reload_check)) is None:
                    continue
                with step("exporting"):
                    file = run.export()
            written.append(Written(run.folder, file, run.published_name))
            results.append(PipelineResult.of(report, file, run.output))
            on_written(results[-1])
        if not results:
            return []
        if destination is not None:
            published = push(written, request.checks, destination)
            results = [replace(result, published=published) for result in results]
            results[-1] = replace(results[-1], report=published.report)
        # A folder cannot be removed in one step, but a single file can. So the records outlive the folders.
        for run, result in zip(runs, results, strict=True):
            run.record(key, result)
        self._remove_folders()
        return results

    def _finish_removing(self, on_written: Callable[[PipelineResult], None]) -> list[PipelineResult]:
        """The results of these very runs, which were killed in their last step. That step is finished now."""
        records = [(FinishedRun.read(run.folder), run.output) for run in self._runs]
        results = [replace(record.result(), output=output) for record, output in records if record is not None]
        self._remove_folders()
        for result in results:
            on_written(result)
        return results

    def _remove_folders(self) -> None:
        for run in self._runs:
            run.remove_folder()
        for run in self._runs:
            FinishedRun.remove(run.folder)


def _open_source(model: PathArgument, request: Request) -> CheckpointSource:
    """The checkpoint to quantize. An adapter is read as merged into its base."""
    source = CheckpointSource.of(model, revision=request.files.model_revision, **request.access)
    source.refuse_local_revision("--model-revision (model_revision)")
    base_model = request.files.base_model
    return with_adapter(source, source.other(base_model) if base_model else None)
