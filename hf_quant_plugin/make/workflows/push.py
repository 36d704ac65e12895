"""Pushing a folder. A model that fails its checks or holds an access token is refused, and any other is uploaded."""

import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitInfo

from hf_quant_plugin.checkpoint.auxiliary import all_files
from hf_quant_plugin.checkpoint.copying import read_scrubbed
from hf_quant_plugin.checkpoint.provenance import Provenance, cache_folder, find_base, record_repositories
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError, OutputError
from hf_quant_plugin.loading.streaming import open_streamed
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.workflows.finishing import Checks, finish
from hf_quant_plugin.make.workflows.hub import contents, runtime_files
from hf_quant_plugin.make.workflows.hub.failures import QualityError, explained, naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination
from hf_quant_plugin.utils.files import file_digest, replace_file, write_json
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.file_format import ExportedFile
from hf_quant_plugin.write.saving.card.listed_files import ListedFile
from hf_quant_plugin.write.saving.card.model_card import recipe_beside, stored_config, write_card
from hf_quant_plugin.write.saving.staging import Staging, discard


@dataclass(frozen=True)
class Published:
    """The result of a push: the repository, the commit, and the report that was pushed."""

    #: The repository's id with its owner, even if the user left the owner out.
    repo_id: str
    commit: CommitInfo
    #: The report of the run, with the measured quality.
    report: Report

    @property
    def url(self) -> str:
        """The address of the pull request, or else of the commit."""
        return self.commit.pr_url or self.commit.commit_url


@dataclass(frozen=True)
class Written:
    """A folder that `finish` has measured, with the runtime's file if that has been written from it already."""

    folder: Path
    file: ExportedFile | None = None
    #: The name that the file gets in the repository.
    name: str | None = None


def cached_output(destination: Destination, key: str) -> Path:
    """The folder in the cache that holds a model until it has been pushed to the destination.

    `key` tells models apart, so that one never replaces another whose push has failed.
    """
    name = re.sub(r"[^\w.-]|^\.", "_", str(destination.repo_id).replace("/", "--"))
    return cache_folder("pushes") / f"{name[:200]}.{key}{_format_mark(destination)}"


def _format_mark(destination: Destination) -> str:
    """The ending, such as "-gguf", of a cached folder's name if the model is to be pushed as a runtime's file."""
    return "" if destination.file_format is None else f"-{destination.file_format.name}"


def push(written: Sequence[Written], checks: Checks, destination: Destination) -> Published:
    """Push checkpoints in one commit. Several go only as a runtime's files, and the card then describes the last."""
    folder = written[-1].folder
    checkpoint = CheckpointSource.of(folder)
    flags = measuring_flags("auto_map" in checkpoint.raw_config)

    def retry() -> str:
        return " && ".join(retry_command(each.folder, destination, checks, flags) for each in written)

    with naming_retry(retry), _draft_of(folder) as draft:
        contents.mirror(folder, contents.model_files(checkpoint), draft)
        return _push_draft(draft, checks, destination, written, flags)


def push_folder(
    checkpoint: CheckpointSource, destination: Destination, base: CheckpointSource | None, checks: Checks
) -> Published:
    """Push any saved checkpoint, as `hf-quant push` does. `base` is the dense model, if the user names it.

    What the folder lacks is added to a draft, so a user's folder is only read. A folder that a failed push left in the
    cache is removed once it has been pushed.
    """
    folder, names, report = checkpoint.folder, contents.model_files(checkpoint), checkpoint.report()
    if stored_config(checkpoint) is None and report is None:
        raise HfQuantError(f"{folder} is not quantized. Quantize it first, or upload it with `hf upload`.")
    if destination.file_format is not None:
        destination.file_format.check_source(checkpoint)
    report = report or Report()
    is_asked_to = base is not None or checks.data.dataset is not None or bool(checks.harness)
    must_measure = is_asked_to or not _is_measured(checkpoint, report)
    base = base or find_base(checkpoint)
    provenance = Provenance(checkpoint, base, report)
    if left_out := sorted(set(all_files(folder)) - set(names)):
        warnings.warn(f"Not part of the model, so not pushed: {some(left_out)}.", stacklevel=2)
    base_name = base.name if base is not None and must_measure else None
    flags = measuring_flags(bool(checkpoint.trust_remote_code), checks, base_name)
    if must_measure:
        checks.prepare(open_streamed(checkpoint).model, find_tokenizer(None, checkpoint, base), checkpoint, base)

    with naming_retry(lambda: retry_command(folder, destination, checks, flags)), _draft_of(folder) as draft:
        destination.open(Origins.of(provenance))
        record_repositories(report, provenance.repositories)
        contents.mirror(folder, names, draft)
        finish(checkpoint.other(draft), destination.repo_id, provenance, checks if must_measure else None)
        published = _push_draft(draft, checks, destination, [Written(folder)], flags)
    _remove_from_cache(folder.resolve(), destination)
    return published


def _is_measured(checkpoint: CheckpointSource, report: Report) -> bool:
    """Whether the report has figures that were measured on the checkpoint's present weights and config."""
    quality = Quality.of(report)
    return quality is not None and quality.digest == checkpoint.digest()


def _remove_from_cache(folder: Path, destination: Destination) -> None:
    """Remove a folder that has just been pushed, if it is one that a failed push left in the cache.

    A runtime's file is not the whole checkpoint, so its push removes only a folder that was written for that format.
    """
    if folder.parent == cache_folder("pushes").resolve() and folder.name.endswith(_format_mark(destination)):
        # The push has succeeded, even if the folder cannot go because it is the current one or is in use.
        with suppress(OutputError):
            discard(folder)
        if not folder.exists():
            print(f"Removed {folder}, which a failed push had left in the cache.", file=sys.stderr)


def measuring_flags(trust_remote_code: bool, checks: Checks | None = None, base_model: object = None) -> list[str]:
    """The flags with which `hf-quant push` measures a folder in this way. Only a name or a path can be a flag."""
    checks = checks or Checks()
    flags = ["--trust-remote-code"] if trust_remote_code else []
    for flag, value in (("--base-model", base_model), ("--eval-dataset", checks.data.dataset)):
        if isinstance(value, str | os.PathLike):
            flags += [flag, os.fspath(value)]
    return flags + checks.harness.flags


def retry_command(folder: Path, destination: Destination, checks: Checks, flags: list[str]) -> str:
    """The `hf-quant push` command that repeats a push of the folder. `flags` say how the folder is measured."""
    limit = [] if checks.max_kl is None else ["--max-kl", str(checks.max_kl)]
    return destination.command(folder, *flags, *limit)


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Yield an empty folder in the cache for the files of a push of `folder`. After a kill, the next push removes that
    draft.
    """
    key = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    with Staging(cache_folder("drafts") / key) as staging:
        yield staging.scratch()


def _push_draft(
    draft: Path, checks: Checks, destination: Destination, written: Sequence[Written], flags: list[str]
) -> Published:
    """Check the draft of a push and upload it.

    The draft mirrors the last of `written`, for which `hf-quant push` would need `flags`.
    """
    checkpoint = CheckpointSource.of(draft)
    reports = [*(Report.load(each.folder) for each in written[:-1]), Report.load(draft)]
    for each, report in zip(written, reports, strict=True):
        quality = Quality.of(report)
        assert quality is not None
        if fault := checks.fault(quality, pushing=True):
            subject = "The model was not" if len(written) == 1 else "One model failed, so none was"
            message = f"{subject} pushed: {fault}. It is in {each.folder}."
            if quality.finite:
                message += f" To push it anyway: {destination.command(each.folder, *flags, '--max-kl', 'inf')}"
            raise QualityError(message)
    names = contents.model_files(checkpoint)
    contents.refuse_tokens(draft, names, destination.secret)
    if destination.file_format is not None:
        _add_runtime_files(checkpoint, written, reports, destination, checks.options.progress)
        names = list(filter(contents.is_beside_runtime_file, all_files(draft)))
    return Published(destination.repo_id, destination.upload(draft, names), reports[-1])


def _add_runtime_files(
    draft: CheckpointSource,
    written: Sequence[Written],
    reports: Sequence[Report],
    destination: Destination,
    progress: bool,
) -> None:
    """Put the runtime's files into the draft, with a card and a report that also list the repository's other files.

    A file that has been written keeps its name. Any other is written here, and gets a free name.
    """
    folder, file_format, report = draft.folder, destination.file_format, reports[-1]
    assert file_format is not None
    stem = runtime_files.stem_for(destination.repo_id, file_format)
    files = []
    for index, each in enumerate(written):
        if each.file is None:
            source = draft if each is written[-1] else CheckpointSource.of(each.folder)
            path = folder / f"{stem}.{index}{file_format.suffix}"
            files.append(file_format.write(source, path, overwrite=True, progress=progress))
        else:
            files.append(replace(each.file, path=folder / (each.name or each.file.path.name)))
            contents.link(each.file.path, files[-1].path)
    digests = [file_digest(file.path) for file in files]
    with explained(f"The push to {destination.repo_id} failed"), destination.remote() as remote:
        listed: list[ListedFile] = []
        for index, (each, sha256) in enumerate(zip(written, digests, strict=True)):
            if each.file is None:
                taken = [entry.name for entry in listed]
                name = runtime_files.free_name(stem, files[index], sha256, remote, destination.options.overwrite, taken)
                files[index] = replace(files[index], path=files[index].path.rename(folder / name))
            listed.append(ListedFile.of(files[index], sha256, reports[index]))
            if each is not written[-1]:
                listed[-1].has_recipe = True
                recipe = folder / recipe_beside(listed[-1].name)
                recipe.parent.mkdir(exist_ok=True)
                replace_file(recipe, read_scrubbed(each.folder, RECIPE_FILE))
        report.gguf_files = [entry.model_dump() for entry in runtime_files.listed_files(listed, file_format, remote)]
        for name, content in files[-1].side_files.items():
            # A side file that someone else wrote, such as Ollama's sampling settings, stays.
            if destination.options.overwrite or not remote.has_others(name):
                write_json(folder / name, content)
                report.copied_files = {**(report.copied_files or {}), name: file_digest(folder / name)}
    report.save(folder)
    write_card(folder, destination.repo_id, open_streamed(draft).model, Provenance(draft, None, report), file=files[-1])
