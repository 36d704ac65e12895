"""The one push: refuse a model that exceeds the KL limit or holds an access token, and otherwise upload it."""

import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitInfo

from hf_quant_plugin.checkpoint.auxiliary import all_files
from hf_quant_plugin.checkpoint.provenance import Provenance, cache_folder, find_base
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.writer import write_checkpoint
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.evaluation.quality import Quality
from hf_quant_plugin.export.writer import Exported, open_for_gguf, write_gguf
from hf_quant_plugin.hub import contents
from hf_quant_plugin.hub.card import stored_config, write_card
from hf_quant_plugin.hub.finishing import Checks, finish
from hf_quant_plugin.hub.upload import Destination, PushError
from hf_quant_plugin.loading.streaming import open_dense, open_streamed
from hf_quant_plugin.utils.text import some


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


def cached_output(destination: Destination) -> Path:
    """The same for the same push, so that an interrupted one resumes."""
    return cache_folder("pushes") / destination.repo_id.replace("/", "--")


def push(
    folder: Path,
    checks: Checks,
    destination: Destination,
    keep: bool = True,
    retry: tuple[Path, list[str]] | None = None,
    file: Exported | None = None,
) -> Published:
    """Push a folder that `finish` has measured. Unless it is to be kept, it is removed once that has succeeded.

    `retry` is the folder and the options that `hf-quant push` would need, if this folder is only a draft. `file` is the
    folder's GGUF file, if the destination takes one and it is written already.
    """
    checkpoint = CheckpointSource.of(folder)
    home, options = retry or (folder, ["--trust-remote-code"] * ("auto_map" in checkpoint.raw_config))
    report = Report.load(folder)
    quality = Quality.of(report)
    assert quality is not None
    if fault := checks.fault(quality, pushing=True):
        anyway = f" To push it anyway: {destination.command(home, *options, '--max-kl', 'inf')}" * quality.finite
        raise PushError(f"The model was not pushed: {fault}. It is in {home}.{anyway}")
    names = contents.model_files(checkpoint)
    contents.refuse_tokens(folder, names, destination.secret)
    limit = [] if checks.max_kl is None else ["--max-kl", str(checks.max_kl)]
    command = destination.command(home, *options, *limit)
    if destination.gguf:
        commit = _upload_gguf(checkpoint, names, file, destination, command, checks.options.progress)
    else:
        commit = destination.upload(folder, names, command)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)
    return Published(destination.repo_id, commit, report)


def _upload_gguf(
    checkpoint: CheckpointSource,
    names: list[str],
    file: Exported | None,
    destination: Destination,
    retry_command: str,
    progress: bool,
) -> CommitInfo:
    """The file with a card of its own, and with the checkpoint's licence, recipe and report."""
    (cache := cache_folder("drafts")).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as temporary:
        draft, title = Path(temporary, "draft"), destination.repo_id.rpartition("/")[2]
        contents.mirror(checkpoint.folder, names, draft)
        if file is None:
            stem = re.sub("(?i)-gguf$", "", title)
            file = write_gguf(checkpoint, Path(temporary, f"{stem}.gguf"), progress=progress)
            # The Hub and Ollama take the type from the name.
            file = replace(file, path=file.path.rename(draft / f"{stem}-{file.main_type}.gguf"))
        else:
            contents.link(file.path, draft / file.path.name)
        model, provenance = open_streamed(checkpoint).model, Provenance(checkpoint, None, checkpoint.report())
        write_card(draft, destination.repo_id, model, provenance, gguf=file)
        return destination.upload(draft, list(filter(contents.is_beside_gguf, all_files(draft))), retry_command)


def push_folder(
    checkpoint: CheckpointSource, destination: Destination, base: CheckpointSource | None, checks: Checks
) -> Published:
    """Push any saved checkpoint. What it lacks is added to a draft, so the folder is only read."""
    folder, names, report = checkpoint.folder, contents.model_files(checkpoint), checkpoint.report()
    if stored_config(checkpoint) is None and report is None:
        raise HfQuantError(f"{folder} is not quantized. Quantize it first, or upload it with `hf upload`.")
    if destination.gguf:
        open_for_gguf(checkpoint)
    report = report or Report()
    quality = Quality.of(report)
    again = base or checks.text.dataset is not None or quality is None or quality.digest != checkpoint.digest()
    base = base or find_base(checkpoint)
    destination.open(base.hub_id if base else report.base_model)
    if left := sorted(set(all_files(folder)) - set(names)):
        warnings.warn(f"Not part of the model, so not pushed: {some(left)}.", stacklevel=2)
    options = ["--base-model", base.name] if base and again else []
    options += ["--eval-dataset", checks.text.dataset] if isinstance(checks.text.dataset, str) else []
    options += ["--trust-remote-code"] * bool(checkpoint.trust_remote_code)

    with tempfile.TemporaryDirectory(prefix="hf-quant-") as temporary:
        draft = Path(temporary, "draft")  # transformers caches a model's code under the name of its folder
        contents.mirror(folder, names, draft)
        provenance = Provenance(checkpoint, base, report)
        if again and base is not None and report.modifiers and report.copied_files is None:
            _add_unused_tensors(checkpoint, base, report, draft)
        finish(checkpoint.other(draft), destination.repo_id, provenance, checks if again else None)
        return push(draft, checks, destination, retry=(folder, options))


def _add_unused_tensors(checkpoint: CheckpointSource, base: CheckpointSource, report: Report, draft: Path) -> None:
    """The `save_pretrained` of 0.1.0 left them out."""
    config, tensors = CheckpointSource.of(draft).raw_config, checkpoint.tensors()
    if config.get("architectures") != base.raw_config.get("architectures") or base.is_quantized:
        return
    if open_dense(base, values=False).unused.keys() - tensors.keys():
        provenance = Provenance(
            None, base, report, checkpoint.recipe(), None, open_dense(base).unused, checkpoint.folds()
        )
        layout = {name: stored.placeholder() for name, stored in tensors.items()}
        write_checkpoint(draft, layout, ((name, stored.read()) for name, stored in tensors.items()), config, provenance)
