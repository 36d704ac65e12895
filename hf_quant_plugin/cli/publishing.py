"""The commands `hf-quant quantize` and `hf-quant push`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from hf_quant_plugin.cli import arguments
from hf_quant_plugin.cli.arguments import argument, flag, takes_options
from hf_quant_plugin.cli.evaluating import show_quality
from hf_quant_plugin.cli.output import hide_progress_bars, say, show, show_json
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.options.declaration import options_in, part_of
from hf_quant_plugin.make.options.pushing import (
    CheckOptions,
    DestinationOptions,
    FileOptions,
    RepositoryOptions,
    TaskOptions,
)
from hf_quant_plugin.make.options.quantizing import DataOptions, Options, RecipeOptions, RunOptions
from hf_quant_plugin.utils.defaults import DEFAULT_PRESET

if TYPE_CHECKING:
    from hf_quant_plugin.make.oneshot.streamed import Job
    from hf_quant_plugin.make.workflows.result import PipelineResult

_RECIPE_HELP = (
    "A preset (W4A16, W8A8, NVFP4, FP8_DYNAMIC, ...), a GGUF type (Q4_K_M, IQ4_XS, ...), several with commas, or a "
    f"recipe file. Default: {DEFAULT_PRESET}."
)
#: The groups of PushOptions, each with the title of its panel in `--help`.
_PUSH_PANELS: dict[type, str | None] = {CheckOptions: "Checks", RepositoryOptions: "Push", DestinationOptions: None}


@takes_options(
    {FileOptions: None, RunOptions: None, RecipeOptions: "Changing the recipe", DataOptions: "Calibration"}
    | _PUSH_PANELS
)
def quantize(
    model: Annotated[str, argument("A folder or a Hub id: dense, an adapter, or in GPTQ, FP8 and so on.")],
    recipe: Annotated[str | None, flag(_RECIPE_HELP, "--recipe", "-r", metavar="RECIPE")] = None,
    dry_run: Annotated[bool, flag("Show the plan and its costs; read no weights.", "--dry-run")] = False,
    as_json: arguments.Json = False,
    measure: Annotated[bool, flag("Measure the result, as a push always does.", "--eval", panel="Checks")] = False,
    no_reload_check: Annotated[
        bool, flag("Do not run the result on a few tokens.", "--no-reload-check", panel="Checks")
    ] = False,
    repo_id: Annotated[str | None, flag("Push to this Hub repository.", "--push", metavar="REPO", panel="Push")] = None,
    **options: Any,
) -> None:
    """Quantize a model, block by block. After an interruption, the same command goes on where it stopped."""
    output = options["output"]
    if output is None and repo_id is None and not dry_run:
        raise HfQuantError("Say where the result goes: --output DIR, --push REPO, or both.")
    if repo_id is None:
        _refuse_push_flags(options)

    from hf_quant_plugin.checkpoint.quality import Quality
    from hf_quant_plugin.make.workflows.pipeline import Pipeline
    from hf_quant_plugin.make.workflows.request import Request
    from hf_quant_plugin.utils.ranks import is_first_rank

    if not (options["progress"] and is_first_rank()):
        hide_progress_bars()
    request = Request(recipe, repo_id, options, measure)
    pipeline = Pipeline(model, request, dry_run)
    if request.options.method and not any(map(_may_read_data, pipeline.jobs)):
        _refuse_data_flags(options)
    if dry_run:
        if is_first_rank():
            _show_plans(model, pipeline.jobs, as_json)
        for job in pipeline.jobs:
            job.check_room()
        return

    try:
        results = pipeline.run(partial(_show_written, as_json=as_json), not no_reload_check)
    except KeyboardInterrupt:
        say("Finished blocks are kept; run the same command to go on.")
        raise
    if not results:
        return
    _show_results(results, as_json)
    for result in results:
        quality = Quality.of(result.report)
        # A push has applied the checks already.
        if result.published is None and quality and (fault := request.checks.fault(quality, pushing=False)):
            raise HfQuantError(f"The model failed its checks: {fault}. It is in {result.output}.")


def _refuse_push_flags(options: dict[str, Any]) -> None:
    """Raise if a flag is given that means something only together with --push."""
    if options["revision"]:
        raise HfQuantError("--revision is the branch to push to, and needs --push; to read one, use --model-revision.")
    for name, option in options_in(RepositoryOptions).items():
        if words := option.words(options.get(name)):
            raise HfQuantError(f"{words[0]} needs --push REPO.")


def _may_read_data(job: "Job") -> bool:
    """Whether a job reads calibration data, or would for another size."""
    return job.plan.needs_data or job.options.has_target or job.recipe.mix is not None


def _refuse_data_flags(options: dict[str, Any]) -> None:
    """Raise if a flag is given that chooses calibration data, for a method that reads none."""
    for name, option in options_in(DataOptions).items():
        # The tokenizer is saved, and the seed is recorded, with or without data.
        if name not in ("tokenizer", "seed") and (words := option.words(options[name])):
            other = " To measure on the data, give it as --eval-dataset." if name == "dataset" else ""
            raise HfQuantError(
                f"--method {options['method']} reads no data for this scheme, so {words[0]} has no effect. Leave out "
                f"one of the two.{other}"
            )


@takes_options(_PUSH_PANELS)
def push(
    folder: Annotated[
        Path, argument("A quantized checkpoint. Your files are only read.", exists=True, file_okay=False)
    ],
    repo_id: Annotated[str, argument("The Hub repository, as owner/name.", metavar="REPO")],
    base_model: Annotated[
        str | None, flag("The dense model to compare with. Default: the one that the report names.", metavar="MODEL")
    ] = None,
    gguf: Annotated[bool, flag("Publish it as a GGUF file, for llama.cpp and Ollama.", "--gguf")] = False,
    trust_remote_code: arguments.TrustCode = False,
    device: arguments.Device = None,
    as_json: arguments.Json = False,
    quiet: arguments.Quiet = False,
    **options: Any,
) -> None:
    """Check a quantized folder, and push it to the Hub with a model card, in one commit."""
    from hf_quant_plugin.checkpoint.adapter_source import with_adapter
    from hf_quant_plugin.checkpoint.quality import Quality
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.make.evaluation.harness import Harness
    from hf_quant_plugin.make.evaluation.samples import EvaluationData
    from hf_quant_plugin.make.workflows.finishing import Checks
    from hf_quant_plugin.make.workflows.hub.upload import Destination
    from hf_quant_plugin.make.workflows.push import push_folder
    from hf_quant_plugin.make.workflows.result import PipelineResult
    from hf_quant_plugin.write.runtimes.table import file_format_named

    if quiet:
        hide_progress_bars()
    checkpoint = CheckpointSource.of(folder, trust_remote_code=trust_remote_code)
    file_format = file_format_named("gguf") if gguf else None
    destination = Destination(repo_id, file_format, **part_of(DestinationOptions, options))
    base = with_adapter(checkpoint.other(base_model)) if base_model else None
    data = EvaluationData(options["eval_dataset"])
    harness = Harness(**part_of(TaskOptions, options))
    checks = Checks(data, options["max_kl"], Options(device=device, progress=not quiet), harness)
    published = push_folder(checkpoint, destination, base, checks)
    if not as_json and (quality := Quality.of(published.report)):
        show_quality(quality)
    # A folder in the cache is gone once it has been pushed.
    output = folder if folder.exists() else None
    _show_results([PipelineResult(published.report, published=published, output=output)], as_json)


def _show_plans(model: str, jobs: list["Job"], as_json: bool) -> None:
    """Print what a dry run has found for each job. With --json, several jobs make a list."""
    from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource

    if isinstance(jobs[0].source, ConfigOnlySource):
        say(f"{model} has no weights, so this plan follows from its config alone.")
    if as_json:
        plans = list(map(_plan_as_json, jobs))
        show_json(plans if plans[1:] else plans[0])
    else:
        show("\n\n".join(map(_plan_as_text, jobs)))


def _plan_as_json(job: "Job") -> dict[str, Any]:
    """A job's schemes and costs, and whether each server would load the result."""
    from hf_quant_plugin.write.runtimes.table import verdicts

    plan = job.plan
    return {
        "layers": {name: str(layer.scheme) for name, layer in plan.layers.items()},
        "dense": plan.dense,
        "needs_data": plan.needs_data,
        "notes": plan.notes,
        "fallbacks": plan.fallbacks,
        "quantization_config": None if job.config is None else job.config.to_dict(),
        "estimate": job.estimate.to_dict(),
        **{server: asdict(verdict) for server, verdict in verdicts(job.packed_model, job.config).items()},
    }


def _plan_as_text(job: "Job") -> str:
    """The same as `_plan_as_json`, for a reader. The servers are left out if the result is another runtime's file."""
    from hf_quant_plugin.write.runtimes.table import get_runtime, verdicts

    paragraphs = [job.plan.describe(), job.data.summary, str(job.estimate)]
    if get_runtime(job.options.runtime).file_format is None:
        paragraphs += ["\n  ".join(verdict.lines()) for verdict in verdicts(job.packed_model, job.config).values()]
    return "\n".join(filter(None, paragraphs))


def _show_written(result: "PipelineResult", as_json: bool) -> None:
    """Print the report of a run whose checkpoint has been written. With --json, only the advice on folds is printed."""
    from hf_quant_plugin.checkpoint.quality import Quality
    from hf_quant_plugin.checkpoint.report import FOLD_ADVICE

    report, file, output = result.report, result.file, result.output
    if not as_json:
        show(report)
        if quality := Quality.of(report):
            show_quality(quality)
        if file is not None:
            show(file.text)
        elif output is not None:
            show(f"Saved to {output}")
    elif report.folds:
        say(FOLD_ADVICE)
    if report.folds and file is not None:
        say(
            f"A {file.title} file has no record of the folds. To rescale adapters, quantize to a folder, and convert "
            "that."
        )


def _show_results(results: list["PipelineResult"], as_json: bool) -> None:
    """Print the end of a command: the address of its push, or with --json each whole result, several as a list."""
    published = results[-1].published
    url = None if published is None else published.url
    if as_json:
        shown = []
        for result in results:
            output = None if result.output is None else str(result.output)
            file = {} if result.file is None else {result.file.format: result.file.details}
            shown.append({**result.report.model_dump(mode="json"), "output": output, "url": url, **file})
        show_json(shown if shown[1:] else shown[0])
    elif url is not None:
        show(f"Pushed to {url}")
