"""The one push: refuse a model that exceeds the KL limit or holds an access token, and otherwise upload it."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitInfo

from hf_quant_plugin.checkpoint.auxiliary import all_files
from hf_quant_plugin.checkpoint.provenance import Provenance, cache_folder, find_base, record_repositories
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.streaming import open_dense, open_streamed
from hf_quant_plugin.make.workflows.finishing import Checks, finish
from hf_quant_plugin.make.workflows.hub import contents, gguf_files
from hf_quant_plugin.make.workflows.hub.failures import QualityError, explained, naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.utils.files import file_digest, write_json
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import Exported, open_for_gguf, write_gguf
from hf_quant_plugin.write.saving.card.model_card import stored_config, write_card
from hf_quant_plugin.write.saving.checkpoint_writer import write_checkpoint
from hf_quant_plugin.write.saving.staging import Staging

_OLLAMA_PARAMS = "params"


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


def cached_output(destination: Destination, key: str) -> Path:
    """A folder in the cache. `key` tells models apart, so that one never replaces another whose push has failed."""
    name = re.sub(r"[^\w.-]|^\.", "_", str(destination.repo_id).replace("/", "--"))
    return cache_folder("pushes") / f"{name[:200]}.{key}"


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """An empty folder in the cache, for what a push of `folder` adds. After a kill, the next push removes it."""
    key = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    with Staging(cache_folder("drafts") / key) as staging:
        yield staging.scratch()


def push(folder: Path, checks: Checks, destination: Destination, file: Exported | None = None) -> Published:
    """Push a folder that `finish` has measured. `file` is its GGUF file, if that is written already."""
    checkpoint = CheckpointSource.of(folder)
    options = ["--trust-remote-code"] if "auto_map" in checkpoint.raw_config else []
    with naming_retry(lambda: retry_command(folder, destination, checks, options)), _draft_of(folder) as draft:
        contents.mirror(folder, contents.model_files(checkpoint), draft)
        return _push_draft(draft, checks, destination, folder, options, file)


def retry_command(folder: Path, destination: Destination, checks: Checks, options: list[str]) -> str:
    limit = [] if checks.max_kl is None else ["--max-kl", str(checks.max_kl)]
    return destination.command(folder, *options, *limit)


def _push_draft(
    draft: Path, checks: Checks, destination: Destination, home: Path, options: list[str], file: Exported | None = None
) -> Published:
    """`home` is the folder that the draft mirrors, and `options` are those that `hf-quant push` needs for it."""
    checkpoint, report = CheckpointSource.of(draft), Report.load(draft)
    quality = Quality.of(report)
    assert quality is not None
    if fault := checks.fault(quality, pushing=True):
        anyway = f" To push it anyway: {destination.command(home, *options, '--max-kl', 'inf')}"
        raise QualityError(f"The model was not pushed: {fault}. It is in {home}.{anyway if quality.finite else ''}")
    names = contents.model_files(checkpoint)
    contents.refuse_tokens(draft, names, destination.secret)
    if destination.gguf:
        _add_gguf(checkpoint, report, file, destination, checks.options.progress)
        names = list(filter(contents.is_beside_gguf, all_files(draft)))
    return Published(destination.repo_id, destination.upload(draft, names), report)


def _add_gguf(
    draft: CheckpointSource, report: Report, file: Exported | None, destination: Destination, progress: bool
) -> None:
    """Put the file into the draft, with a card and a report that also list the repository's other GGUF files."""
    folder, stem, is_named = draft.folder, gguf_files.stem_for(destination.repo_id), file is not None
    if file is None:
        file = write_gguf(draft, folder / f"{stem}.gguf", overwrite=True, progress=progress)
    else:
        contents.link(file.path, folder / file.path.name)
    sha256 = file_digest(file.path)
    with explained(f"The push to {destination.repo_id} failed"), destination.remote() as remote:
        if not is_named:
            name = gguf_files.free_name(stem, file, sha256, remote, destination.overwrite)
            file = replace(file, path=file.path.rename(folder / name))
        report.gguf_files = [entry.model_dump() for entry in gguf_files.listed_files(file, sha256, report, remote)]
        # Ollama reads its sampling settings from this file. One that someone else wrote stays.
        if file.ollama_params and (destination.overwrite or not remote.has_others(_OLLAMA_PARAMS)):
            write_json(folder / _OLLAMA_PARAMS, file.ollama_params)
            report.copied_files = {**(report.copied_files or {}), _OLLAMA_PARAMS: file_digest(folder / _OLLAMA_PARAMS)}
    report.save(folder)
    write_card(folder, destination.repo_id, open_streamed(draft).model, Provenance(draft, None, report), gguf=file)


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
    provenance = Provenance(checkpoint, base, report)
    if left := sorted(set(all_files(folder)) - set(names)):
        warnings.warn(f"Not part of the model, so not pushed: {some(left)}.", stacklevel=2)
    options = ["--base-model", base.name] if base and again else []
    options += ["--eval-dataset", checks.text.dataset] if isinstance(checks.text.dataset, str) else []
    options += ["--trust-remote-code"] * bool(checkpoint.trust_remote_code)

    with naming_retry(lambda: retry_command(folder, destination, checks, options)), _draft_of(folder) as draft:
        destination.open(Origins.of(provenance))
        record_repositories(report, provenance.repositories)
        contents.mirror(folder, names, draft)
        if again and base is not None and report.modifiers and report.copied_files is None:
            _add_unused_tensors(checkpoint, base, report, draft)
        finish(checkpoint.other(draft), destination.repo_id, provenance, checks if again else None)
        return _push_draft(draft, checks, destination, folder, options)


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
