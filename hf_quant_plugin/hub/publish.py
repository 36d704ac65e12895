"""The ways to publish: from a dense checkpoint, from a model in memory, and from a folder."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import nn

from hf_quant_plugin.checkpoint.auxiliary import all_files, copy_auxiliary_files
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE, Report
from hf_quant_plugin.checkpoint.staging import Staging, check_output
from hf_quant_plugin.checkpoint.unused import add_dropped
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.evaluation.measure import tokenizer_of
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.hub import bases, contents, jobs
from hf_quant_plugin.hub.finishing import Checks, check_reload, finish, is_measured
from hf_quant_plugin.hub.sending import Published, cached_output, send, send_draft
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.hub.upload import Destination
from hf_quant_plugin.oneshot.in_memory import check_recipe, quantize
from hf_quant_plugin.recipes.reader import RecipeLike, load_recipe
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.utils.text import some

MAX_SHARD_SIZE = "5GB"
PathArgument = str | PathLike[str]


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
    backend = options.pop("backend", "auto")
    settings = Options(**options)
    checks = Checks(Text(eval_dataset, calibration=settings), max_kl, settings)
    if not isinstance(model, nn.Module):
        source = Source(fspath(model), model_revision, token, trust_remote_code)
        job = jobs.prepare(source, output, recipe, settings, destination, overwrite, max_shard_size)
        report = jobs.write(job, source, checks, destination)
        if report is None:
            return None
        return send(jobs.folder_of(job), report, checks, destination, keep=output is not None)
    recipe, base = load_recipe(recipe), bases.base_of_model(model, token, trust_remote_code)
    if output is not None:
        check_output(output, base.name if base else None, overwrite)
    check_recipe(model, recipe, settings.group_size)
    checks.text.check(model, tokenizer_of(model, settings))
    destination.open(base.hub_id if base else None)
    options.pop("memory_budget", None)  # a model in memory spills nothing
    quantize(model, recipe, backend=backend, **options)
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
    given = Source(fspath(base_model), None, token, trusted) if base_model else None
    base = given or bases.base_of_model(model, token, trusted)
    checks = Checks(Text(eval_dataset), max_kl, Options(device=None if model.device.type == "meta" else model.device))
    destination.open(base.hub_id if base else None)
    return _push_model(model, destination, base, checks, None, False, max_shard_size or MAX_SHARD_SIZE, tags).commit


def push_folder(checkpoint: Source, destination: Destination, base: Source | None, checks: Checks) -> Published:
    """Push a saved checkpoint. What it lacks is added to a draft beside the weights, so the folder is only read."""
    folder = checkpoint.folder
    names, report = contents.model_files(folder), bases.read_report(checkpoint)
    if bases.stored_config(checkpoint) is None and report is None:
        raise HfQuantError(f"{folder} is not quantized. Quantize it first, or upload it with `hf upload`.")
    report = report or Report()
    again = base is not None or checks.text.dataset is not None or not is_measured(folder, report)
    base = base or bases.find_base(checkpoint)
    destination.open(base.hub_id if base else report.base_model)
    with tempfile.TemporaryDirectory(prefix="hf-quant-") as temporary:
        draft = Path(temporary, "draft")  # transformers caches a model's code under the name of its folder
        contents.mirror(folder, names, draft)
        if again and base is not None and report.modifiers:
            add_dropped(draft, base.name, **base.pinned_arguments)
        finish(replace(checkpoint, name=str(draft)), destination.repo_id, report, base, checks if again else None)
        if left := sorted(set(all_files(folder)) - set(names)):
            warnings.warn(f"Not part of the model, so not pushed: {some(left)}.", stacklevel=2)
        options = ["--base-model", base.name] * again if base else []
        options += ["--eval-dataset", checks.text.dataset] if isinstance(checks.text.dataset, str) else []
        options += ["--trust-remote-code"] * checkpoint.trust_remote_code
        return send_draft(draft, folder, report, checks, destination, options)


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
    with Staging(
        output or cached_output(destination), base.name if base else None, overwrite or output is None
    ) as staging:
        draft = Source(str(staging.draft()), None, destination.token, trusted)
        model.save_pretrained(draft.folder, max_shard_size=max_shard_size)
        if not (draft.folder / REPORT_FILE).exists() and (extras := getattr(model, "quantization_extras", None)):
            extras(draft.folder)  # a model that was only smoothed is saved like any dense one
        if home := bases.home_of(model, destination.token, trusted):
            copy_auxiliary_files(home.folder, draft.folder)
            records = [name for name in (RECIPE_FILE, REPORT_FILE) if (home.folder / name).is_file()]
            contents.mirror(home.folder, records if bases.is_quantized(home) else [], draft.folder)
        if origin := home or base:
            add_dropped(draft.folder, origin.name, **origin.pinned_arguments)
        check_reload(model, draft)
        report = bases.read_report(draft) or Report()
        finish(draft, destination.repo_id, report, base, checks, tags, home)
        staging.publish()
    return send(staging.output, report, checks, destination, keep=output is not None)
