"""`hf-quant quantize` and `hf-quant push`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from hf_quant_plugin.cli import arguments
from hf_quant_plugin.cli.arguments import calibration, checking, choosing, general, pushing
from hf_quant_plugin.cli.output import hide_progress_bars, say, show, show_json
from hf_quant_plugin.errors import HfQuantError

if TYPE_CHECKING:
    from hf_quant_plugin.checkpoint.report import Report
    from hf_quant_plugin.make.oneshot.streamed import Job
    from hf_quant_plugin.make.workflows.push import Published
    from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import Exported

_RECIPE = "A preset (W4A16, W8A8, NVFP4, FP8_DYNAMIC, ...) or a recipe file. Default: W4A16."
_METHOD = "rtn, gptq, awq, autoround or realign. Default: realign."
_IGNORE = "Layers to leave dense, such as down_proj or 'layers.0.*'. It may be repeated."
_FOLD = "Fold scales into the weights; vLLM then misreads the base's adapters. Default: where it gains much."
_REPLACES = "In the repository, replace others' weights, a GGUF file of the same name and an edited card."
_OVERWRITE = f"Replace an earlier result in the output. {_REPLACES}"
_DATASET = "A file (jsonl, csv, parquet, txt, ...), a folder of images or audio, or a Hub id. Default: self-written."


def quantize(
    model: Annotated[str, arguments.argument("A folder or a Hub id: dense, an adapter, or in GPTQ, FP8 and so on.")],
    output: Annotated[Path | None, general("A folder or a .gguf file.", "--output", "-o", metavar="PATH")] = None,
    recipe: Annotated[str | None, general(_RECIPE, "--recipe", "-r", metavar="RECIPE")] = None,
    group_size: Annotated[int | None, general("Weights per scale; -1 for one per channel.", metavar="N")] = None,
    size: Annotated[
        str | None, choosing("Fit the weights in this, such as 4GB, as accurately as can be.", metavar="SIZE")
    ] = None,
    bits: Annotated[float | None, choosing("The same, as mean bits per parameter, such as 4.5.", metavar="N")] = None,
    embedding_bits: Annotated[int | None, choosing("Pack the embedding and the head too.", metavar="N")] = None,
    runtime: Annotated[str | None, choosing("Keep to what vllm or llama.cpp reads.", metavar="NAME")] = None,
    method: Annotated[str | None, choosing(_METHOD, metavar="NAME")] = None,
    ignore: Annotated[list[str] | None, choosing(_IGNORE, metavar="PATTERN")] = None,
    fold: Annotated[bool | None, choosing(_FOLD, "--fold/--no-fold")] = None,
    dtype: arguments.Dtype = "auto",
    base_model: Annotated[str | None, general("For an adapter: the model to merge it into.", metavar="MODEL")] = None,
    dry_run: Annotated[bool, general("Show the plan and its costs; read no weights.", "--dry-run")] = False,
    overwrite: Annotated[bool, general(_OVERWRITE, "--overwrite")] = False,
    max_shard_size: Annotated[str, general("The largest weight file. Default: 5GB.", metavar="SIZE")] = "5GB",
    model_revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    device: arguments.Device = None,
    as_json: arguments.Json = False,
    quiet: arguments.Quiet = False,
    dataset: Annotated[str | None, calibration(_DATASET, "--dataset", "-d", metavar="DATA")] = None,
    text_column: arguments.TextColumn = None,
    num_samples: Annotated[int | None, calibration("Rows. Default: 128, or 32 written ones.", metavar="N")] = None,
    max_length: Annotated[int | None, calibration("Tokens per row. Default: 512.", metavar="N")] = None,
    shuffle: Annotated[bool, calibration("Take rows at random, not from the start.", "--shuffle")] = False,
    seed: Annotated[int, calibration("Default: 0.", metavar="N")] = 0,
    memory_budget: Annotated[str | None, calibration("Activations past this go to disk.", metavar="SIZE")] = None,
    measure: Annotated[bool, checking("Measure the result, as a push always does.", "--eval")] = False,
    skip_run: Annotated[bool, checking("Do not run the result on a few tokens.", "--no-reload-check")] = False,
    eval_dataset: arguments.EvalDataset = None,
    max_kl: arguments.MaxKl = None,
    repo_id: Annotated[str | None, pushing("Push to this Hub repository.", "--push", metavar="REPO")] = None,
    private: arguments.Private = None,
    revision: arguments.Branch = None,
    create_pr: arguments.CreatePr = False,
    commit_message: arguments.CommitMessage = None,
) -> None:
    """Quantize a model, block by block. After an interruption, the same command goes on where it stopped."""
    if output is None and repo_id is None and not dry_run:
        raise HfQuantError("Say where the result goes: --output DIR, --push REPO, or both.")
    if repo_id is None and revision:
        raise HfQuantError("--revision is the branch to push to, and needs --push; to read one, use --model-revision.")
    if repo_id is None and (private is not None or create_pr or commit_message):
        raise HfQuantError("--private, --public, --create-pr and --commit-message need --push REPO.")

    from hf_quant_plugin.checkpoint.adapter_source import with_adapter
    from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource
    from hf_quant_plugin.checkpoint.quality import Quality
    from hf_quant_plugin.checkpoint.report import FOLD_ADVICE
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.make.evaluation.samples import EvaluationData
    from hf_quant_plugin.make.options import Options
    from hf_quant_plugin.make.workflows import jobs
    from hf_quant_plugin.make.workflows import push as pushes
    from hf_quant_plugin.make.workflows.finishing import Checks
    from hf_quant_plugin.make.workflows.hub.upload import Destination
    from hf_quant_plugin.utils.ranks import is_first_rank

    leads = is_first_rank()
    if quiet or not leads:
        hide_progress_bars()
    settings = Options(
        dataset,
        text_column=text_column,
        num_samples=num_samples,
        max_length=max_length,
        seed=seed,
        shuffle=shuffle,
        group_size=group_size,
        device=device,
        progress=not quiet,
        memory_budget=memory_budget,
        size=size,
        bits=bits,
        embedding_bits=embedding_bits,
        runtime=runtime,
        method=method,
        ignore=ignore,
        dtype=dtype,
        fold=fold,
    )
    checks = Checks(EvaluationData(eval_dataset, calibration=settings), max_kl, settings)
    source, destination = CheckpointSource.of(model, revision=model_revision, trust_remote_code=trust_remote_code), None
    source = with_adapter(source, source.other(base_model) if base_model else None)
    if dry_run:
        source = ConfigOnlySource.if_weightless(source)
    if leads and isinstance(source, ConfigOnlySource):
        say(f"{model} has no weights, so this plan follows from its config alone.")
    if repo_id is not None:
        destination = Destination(repo_id, private, revision, create_pr, None, commit_message, overwrite=overwrite)
    job = jobs.prepare(source, output, recipe, settings, destination, overwrite, max_shard_size, eval_dataset)
    if dry_run:
        if leads:
            _show_plan(job, as_json)
        return job.check_room()

    measure = measure or destination is not None or eval_dataset is not None or max_kl is not None
    try:
        report = jobs.write(job, output, checks if measure else None, destination, reload_check=not skip_run)
    except KeyboardInterrupt:
        say("Finished blocks are kept; run the same command to go on.")
        raise
    if report is None:
        return None
    quality, file = Quality.of(report), jobs.export(job, output)
    if not as_json:
        show("\n".join(map(str, filter(None, [report, quality, file or (output and f"Saved to {output}")]))))
    elif report.folds:
        say(FOLD_ADVICE)
    if report.folds and file is not None:
        say("A GGUF file has no record of the folds. To rescale adapters, quantize to a folder, and convert that.")
    published = None if destination is None else pushes.push(jobs.folder_of(job), checks, destination, file)
    jobs.complete(job, output)
    if published is not None:
        return _show_pushed(published, output, as_json, file)
    if as_json:
        _show_json(report, output, None, file)
    if quality and (fault := checks.fault(quality, pushing=False)):
        raise HfQuantError(f"The model failed its checks: {fault}. It is in {output}.")
    return None


def push(
    folder: Annotated[
        Path, arguments.argument("A quantized checkpoint. It is only read.", exists=True, file_okay=False)
    ],
    repo_id: Annotated[str, arguments.argument("The Hub repository, as owner/name.", metavar="REPO")],
    base_model: arguments.BaseModel = None,
    gguf: Annotated[bool, general("Publish it as a GGUF file, for llama.cpp and Ollama.", "--gguf")] = False,
    overwrite: Annotated[bool, pushing(_REPLACES, "--overwrite")] = False,
    trust_remote_code: arguments.TrustCode = False,
    device: arguments.Device = None,
    as_json: arguments.Json = False,
    quiet: arguments.Quiet = False,
    eval_dataset: arguments.EvalDataset = None,
    max_kl: arguments.MaxKl = None,
    private: arguments.Private = None,
    revision: arguments.Branch = None,
    create_pr: arguments.CreatePr = False,
    commit_message: arguments.CommitMessage = None,
) -> None:
    """Check a quantized folder, and push it to the Hub with a model card, in one commit."""
    from hf_quant_plugin.checkpoint.adapter_source import with_adapter
    from hf_quant_plugin.checkpoint.quality import Quality
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.make.evaluation.samples import EvaluationData
    from hf_quant_plugin.make.options import Options
    from hf_quant_plugin.make.workflows.finishing import Checks
    from hf_quant_plugin.make.workflows.hub.upload import Destination
    from hf_quant_plugin.make.workflows.push import push_folder

    if quiet:
        hide_progress_bars()
    checkpoint = CheckpointSource.of(folder, trust_remote_code=trust_remote_code)
    published = push_folder(
        checkpoint,
        Destination(repo_id, private, revision, create_pr, None, commit_message, gguf=gguf, overwrite=overwrite),
        with_adapter(checkpoint.other(base_model)) if base_model else None,
        Checks(EvaluationData(eval_dataset), max_kl, Options(device=device, progress=not quiet)),
    )
    if not as_json:
        show(Quality.of(published.report))
    _show_pushed(published, folder, as_json)


def _show_plan(job: "Job", as_json: bool) -> None:
    from hf_quant_plugin.write.runtimes.vllm.verdict import check_serving

    plan, serving = job.plan, check_serving(job.packed_model, job.config)
    if not as_json:
        verdict = None if job.options.runtime == "llama.cpp" else "\n  ".join(serving.lines())
        return show("\n".join(filter(None, [plan.describe(), job.data.summary, str(job.estimate), verdict])))
    return show_json(
        {
            "layers": {name: str(layer.scheme) for name, layer in plan.layers.items()},
            "dense": plan.dense,
            "needs_data": plan.needs_data,
            "notes": plan.notes,
            "fallbacks": plan.fallbacks,
            "quantization_config": job.config and job.config.to_dict(),
            "estimate": job.estimate.to_dict(),
            "vllm": asdict(serving),
        }
    )


def _show_pushed(published: "Published", output: Path | None, as_json: bool, file: "Exported | None" = None) -> None:
    if as_json:
        _show_json(published.report, output, published.url, file)
    else:
        show(f"Pushed to {published.url}")


def _show_json(report: "Report", output: Path | None, url: str | None, file: "Exported | None") -> None:
    more = {"gguf": file.details()} if file else {}
    show_json({**report.model_dump(mode="json"), "output": output and str(output), "url": url, **more})
