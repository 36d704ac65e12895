"""The last gate before the upload."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitInfo

from hf_quant_plugin.checkpoint.provenance import cache_folder
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.evaluation.quality import Quality
from hf_quant_plugin.hub import contents
from hf_quant_plugin.hub.finishing import Checks
from hf_quant_plugin.hub.upload import Destination, PushError
from hf_quant_plugin.utils.files import read_json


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


def send(folder: Path, report: Report, checks: Checks, destination: Destination, keep: bool = True) -> Published:
    """Push a folder that has just been finished. Unless it is to be kept, it is removed after that has succeeded."""
    options = ["--trust-remote-code"] * ("auto_map" in read_json(folder / "config.json"))
    published = send_draft(folder, folder, report, checks, destination, options)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)
    return published


def send_draft(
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


def cached_output(destination: Destination) -> Path:
    """The same for the same push, so that an interrupted one resumes."""
    return cache_folder("pushes") / destination.repo_id.replace("/", "--")
