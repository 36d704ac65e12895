"""The result of a pipeline, and the record that keeps it while the run removes its own folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitInfo
from pydantic import BaseModel, ValidationError

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import PathArgument
from hf_quant_plugin.make.workflows.push import Published
from hf_quant_plugin.write.runtimes.file_format import ExportedFile

#: The arguments from which a CommitInfo is made.
_COMMIT_FIELDS = ("commit_url", "commit_message", "commit_description", "oid", "pr_url")


class FileSummary(BaseModel):
    """What the command shows of a file that was written for a runtime."""

    #: The format's name in JSON, such as "gguf", and its name in messages.
    format: str
    title: str
    #: The sentence that says where the file is and what it holds.
    text: str
    #: The facts that `--json` shows.
    details: dict[str, Any]


@dataclass(frozen=True)
class PipelineResult:
    """The report of a run, with the file that it wrote and the push that it made, if any."""

    report: Report
    file: FileSummary | None = None
    published: Published | None = None
    #: The folder or file that the run wrote, unless it only passed through the cache.
    output: PathArgument | None = None

    @classmethod
    def of(cls, report: Report, file: ExportedFile | None, output: PathArgument | None) -> Self:
        """The result of a run that has written its checkpoint and its file, and has not pushed yet."""
        if file is None:
            return cls(report, output=output)
        summary = FileSummary(format=file.format.name, title=file.format.title, text=str(file), details=file.details())
        return cls(report, summary, output=output)


class FinishedRun(BaseModel):
    """The record of a run that has only the removal of its temporary folder left to do.

    The record lies beside that folder as `FOLDER.finished`, and is removed last. If the run is killed meanwhile, the
    same command finds its result here, and neither quantizes again nor refuses its own output file.
    """

    #: The hash of the weights, the recipe and the data, as in the folder's PENDING_FILE.
    receipt: str
    #: The value of `Request.key`.
    key: str
    #: The size and the time of the output file, which show whether someone has replaced it.
    file_stamp: list[int] | None
    report: Report
    file: FileSummary | None
    repo_id: str | None = None
    commit: dict[str, Any] | None = None

    @classmethod
    def of(cls, receipt: str, key: str, file: Path | None, result: PipelineResult) -> Self:
        """The record of a run that has this result. `file` is its output, if that is a single file."""
        record = cls(receipt=receipt, key=key, file_stamp=_stamp(file), report=result.report, file=result.file)
        if result.published is not None:
            record.repo_id = result.published.repo_id
            record.commit = {name: getattr(result.published.commit, name) for name in _COMMIT_FIELDS}
        return record

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The record beside a folder, or None if there is no complete one."""
        try:
            return cls.model_validate_json(_record_path(folder).read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, folder: Path) -> None:
        """Store the record beside a folder."""
        self.remove(folder)
        _record_path(folder).write_text(self.model_dump_json(), "utf-8")

    @staticmethod
    def remove(folder: Path) -> None:
        """Remove the record beside a folder, if there is one."""
        _record_path(folder).unlink(missing_ok=True)

    def is_run(self, receipt: str, key: str, file: Path | None) -> bool:
        """Whether this is the record of the given run, and the output file is still the one that the run wrote."""
        return (self.receipt, self.key, self.file_stamp) == (receipt, key, _stamp(file))

    def result(self) -> PipelineResult:
        """The result that the run would have returned."""
        if self.repo_id is None or self.commit is None:
            return PipelineResult(self.report, self.file)
        return PipelineResult(self.report, self.file, Published(self.repo_id, CommitInfo(**self.commit), self.report))


def _record_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.finished")


def _stamp(file: Path | None) -> list[int] | None:
    """The size of a file and the time of its last change, or None if there is no such file."""
    if file is None or not file.is_file():
        return None
    return [file.stat().st_size, file.stat().st_mtime_ns]
