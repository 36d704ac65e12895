"""The ways to publish: from a dense checkpoint, from a model in memory, and from a folder."""

import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import nn

from hf_quant_plugin.calibration.options import Options
from hf_quant_plugin.calibration.report import REPORT_FILE, Report
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.hub import bases, contents
from hf_quant_plugin.hub.evaluation import tokenizer_of
from hf_quant_plugin.hub.finishing import Checks, check_reload, finish, is_measured
from hf_quant_plugin.hub.quality import Quality
from hf_quant_plugin.hub.samples import Text
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.hub.upload import Destination, PushError
from hf_quant_plugin.loading import folder_run
from hf_quant_plugin.loading.dropped import add_dropped
from hf_quant_plugin.loading.provenance import cache_folder
from hf_quant_plugin.loading.quantizing import check_recipe, quantize
from hf_quant_plugin.loading.staging import Staging, check_output
from hf_quant_plugin.recipes.messages import some
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe

MAX_SHARD_SIZE = "5GB"
PathArgument = str | PathLike[str]


@dataclass(frozen=True)
class Published:
    #: With its owner, also where that was left out.
    repo_id: str
    commit: CommitInfo
    report: Report

    @property
    def url(self) -> str:
        """The pull request, or else the commit."""
        return self.commit.pr_url or self.commit.commit_url


def quantize_and_push(
    model: PathArgument | nn.Module,
    repo_id: str,
    recipe: RecipeLike | None = None,
    *,
    output: PathArgument | None = None,
    overwrite: bool = False,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    token: str | bool | None = None,
    commit_message: str | None = None,
    max_kl: float | None = None,
    eval_dataset: Any = None,
    model_revision: str | None = None,
    trust_remote_code: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    **options: Any,
) -> Published | None:
    """Quantize a Hub id, a folder or a model in memory; check the result; and push it with a card, in one commit.

    `options` are those of `quantize`. The files are kept in `output`; without it they pass through the Hugging Face
    cache. A model whose KL from its base exceeds `max_kl` (default 1) stays on disk and is not pushed. `revision` is
    the branch to push to, and `model_revision` the one to read. Under torchrun, ranks other than 0 return None.
    """
    destination = Destination(repo_id, private, revision, create_pr, token, commit_message)
    settings = Options(**options)
    checks = Checks(Text(eval_dataset, calibration=settings), max_kl, settings)
    if not isinstance(model, nn.Module):
        source = Source(fspath(model), model_revision, token, trust_remote_code)
        destination.check(source.hub_id)
        job = prepare(source, output, recipe, settings, destination, overwrite, max_shard_size)
        report = write(job, source, checks, destination)
        return report and send(folder_of(job), report, checks, destination, keep=output is not None)
    recipe, base = load_recipe(recipe), bases.base_of_model(model, token, trust_remote_code)
    if output is not None:
        check_output(output, base and base.name, overwrite)
    check_recipe(model, recipe, settings.group_size)
    checks.text.check(model, tokenizer_of(model, settings))
    destination.open(base and base.hub_id)
    quantize(model, recipe, **options)
    return _push_model(model, destination, base, checks, output, overwrite, max_shard_size)


def push_model(
    model: Any,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = MAX_SHARD_SIZE,
    tags: Sequence[str] | str | None = None,
    base_model: PathArgument | None = None,
    max_kl: float | None = None,
    eval_dataset: Any = None,
) -> CommitInfo:
    """A quantized model's `push_to_hub`. The last three arguments are ours; see `quantize_and_push`."""
    destination = Destination(repo_id, private, revision, create_pr, token, commit_message, commit_description)
    tags = [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
    trusted = bases.has_own_code(model)  # it has been run already
    base = (
        Source(fspath(base_model), None, token, trusted) if base_model else bases.base_of_model(model, token, trusted)
    )
    checks = Checks(Text(eval_dataset), max_kl, Options(device=None if model.device.type == "meta" else model.device))
    destination.open(base and base.hub_id)
    return _push_model(model, destination, base, checks, None, False, max_shard_size or MAX_SHARD_SIZE, tags).commit


def push_folder(checkpoint: Source, destination: Destination, base: Source | None, checks: Checks) -> Published:
    """Push a saved checkpoint. What it lacks is added to a draft beside the weights, so the folder is only read."""
    folder = checkpoint.folder
    names, report = contents.model_files(folder), bases.read_report(checkpoint)
    if report is None and not bases.is_quantized(checkpoint):
        raise HfQuantError(f"{folder} is not quantized. Quantize it first, or upload it with `hf upload`.")
    report = report or Report()
    again = base is not None or checks.text.dataset is not None or not is_measured(folder, report)
    base = base or bases.find_base(checkpoint)
    destination.open(base.hub_id if base else report.base_model)
    with tempfile.TemporaryDirectory(prefix="hf-quant-") as temporary:
        draft = Path(temporary)
        contents.mirror(folder, names, draft)
        if again and base is not None:
            add_dropped(draft, base.name, **base.pinned_arguments)
        finish(replace(checkpoint, name=temporary), destination.repo_id, report, base, checks if again else None, [])
        if left := sorted(set(contents.all_files(folder)) - set(names)):
            warnings.warn(f"Not part of the model, so not pushed: {some(left)}.", stacklevel=2)
        options = ["--base-model", base.name] * again if base else []
        options += ["--eval-dataset", checks.text.dataset] if isinstance(checks.text.dataset, str) else []
        options += ["--trust-remote-code"] * checkpoint.trust_remote_code
        return _send(draft, folder, report, checks, destination, options)


def prepare(
    source: Source,
    output: PathArgument | None,
    recipe: RecipeLike | None,
    options: Options,
    destination: Destination | None,
    overwrite: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
) -> folder_run.Job:
    """Plan a run without reading weights. With a destination and no output, the files go to the cache."""
    recipe = load_recipe(recipe)
    if output is None and destination is not None:
        output, overwrite = _cached_output(destination), True
    return folder_run.prepare(
        source.name,
        output,
        recipe,
        options,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
        **source.pinned_arguments,
    )


def write(job: folder_run.Job, source: Source, checks: Checks | None, destination: Destination | None) -> Report | None:
    """Run a job into a complete folder, measured if there are `checks`. None on ranks that do not write."""
    job.check_room()
    if checks is not None:
        checks.text.check(job.skeleton, tokenizer_of(source, checks.options))
    if destination is not None:
        destination.open(source.hub_id)
    name = destination.repo_id if destination else folder_of(job).name

    def complete(folder: Path, report: Report) -> None:
        finish(replace(source, name=str(folder), revision=None), name, report, source, checks, [])

    return folder_run.run(job, finish=complete, verify=checks is not None)


def folder_of(job: folder_run.Job) -> Path:
    assert job.output is not None, "a dry run has no folder"
    return job.output


def send(folder: Path, report: Report, checks: Checks, destination: Destination, keep: bool = True) -> Published:
    """Push a folder that has just been finished. Unless it is to be kept, it is removed after that has succeeded."""
    options = ["--trust-remote-code"] * ("auto_map" in contents.read_json(folder / "config.json"))
    published = _send(folder, folder, report, checks, destination, options)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)
    return published


def _send(
    folder: Path, home: Path, report: Report, checks: Checks, destination: Destination, options: list[str]
) -> Published:
    """`home` is the folder that the user knows, and `options` are those that `hf-quant push` would need for it."""
    quality = Quality.of(report)
    assert quality is not None
    if fault := checks.fault(quality, pushing=True):
        anyway = f" To push it anyway: {destination.command(home, *options, '--max-kl', 'inf')}" * quality.finite
        raise PushError(f"The model was not pushed: {fault}. It is in {home}.{anyway}")
    names = contents.model_files(folder)
    contents.refuse_tokens(folder, names, destination.secret)
    limit = [] if checks.max_kl is None else ["--max-kl", str(checks.max_kl)]
    commit = destination.upload(folder, names, destination.command(home, *options, *limit))
    return Published(destination.repo_id, commit, report)


def _cached_output(destination: Destination) -> Path:
    """The same for the same push, so that an interrupted one resumes."""
    return cache_folder("pushes") / destination.repo_id.replace("/", "--")


def _push_model(
    model: Any,
    destination: Destination,
    base: Source | None,
    checks: Checks,
    output: PathArgument | None,
    overwrite: bool,
    max_shard_size: int | str,
    tags: Sequence[str] = (),
) -> Published:
    trusted = bases.has_own_code(model) or (base is not None and base.trust_remote_code)
    with Staging(output or _cached_output(destination), base and base.name, overwrite or output is None) as staging:
        draft = Source(str(staging.draft()), None, destination.token, trusted)
        model.save_pretrained(draft.folder, max_shard_size=max_shard_size)
        if not (draft.folder / REPORT_FILE).exists() and (extras := getattr(model, "quantization_extras", None)):
            extras(draft.folder)  # a model that was only smoothed is saved like any dense one
        if home := bases.home_of(model, destination.token, trusted):
            home.copy_companions(draft.folder)
            if bases.is_quantized(home):
                home.copy_records(draft.folder)
        if origin := home or base:
            add_dropped(draft.folder, origin.name, **origin.pinned_arguments)
        check_reload(model, draft)
        report = bases.read_report(draft) or Report()
        finish(draft, destination.repo_id, report, base, checks, list(tags))
        staging.publish()
    return send(staging.output, report, checks, destination, keep=output is not None)
