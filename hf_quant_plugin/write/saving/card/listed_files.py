"""The files of a repository that its card lists, and the one that the card advises."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from hf_quant_plugin.checkpoint.quality import CLOSENESS, DEFAULT_MAX_KL, Quality
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.task_scores import TaskScore
from hf_quant_plugin.write.runtimes.file_format import ExportedFile


class ListedFile(BaseModel):
    """An entry of the report's `gguf_files`. A file that this package did not push has only its name."""

    name: str
    sha256: str | None = None
    file_bytes: int | None = None
    shares: str = ""
    kl: float | None = None
    top1: float | None = None
    #: How close the file is to the base model, in a word or two.
    closeness: str | None = None
    #: The text that `kl` was measured on.
    text: str | None = None
    task_scores: list[TaskScore] = []
    #: Whether scales are folded into the file's weights, so that adapters of the base model must be rescaled.
    is_folded: bool = False
    #: Whether the file was pushed along with the one that the card described, and has its recipe beside it instead.
    has_recipe: bool = False
    #: The last commit whose card, recipe and report are about this file. It is None while they still are.
    described_in: str | None = Field(default=None, pattern="^[0-9a-f]{40}$")

    @classmethod
    def of(cls, file: ExportedFile, sha256: str, report: Report) -> Self:
        """The entry of a file that is being pushed, and whose checkpoint has this report."""
        entry = cls(name=file.path.name, sha256=sha256, file_bytes=file.file_bytes, shares=file.shares)
        entry.is_folded = report.folds > 0
        if quality := Quality.of(report):
            entry.kl, entry.top1, entry.text = quality.kl, quality.top1, quality.text
            entry.closeness, entry.task_scores = quality.closeness, quality.task_scores
        return entry

    @property
    def is_very_close(self) -> bool:
        """Whether the file is so close to the base model that a larger one gains little."""
        return self.kl is not None and self.kl < CLOSENESS["very close"][0]


def comparable(files: Sequence[ListedFile], quality: Quality | None) -> list[ListedFile]:
    """The files that have a size, and a KL that was measured on the same text as `quality`."""
    alike = [file for file in files if quality and file.text == quality.text]
    return [file for file in alike if file.file_bytes and file.kl is not None and 0 <= file.kl < math.inf]


def advised(files: Sequence[ListedFile]) -> ListedFile | None:
    """The smallest of these comparable files that is very close to the base, or else the closest that is not broken."""
    if very_close := [file for file in files if file.is_very_close]:
        return min(very_close, key=lambda file: file.file_bytes or 0)
    usable = [file for file in files if (file.kl or 0) <= DEFAULT_MAX_KL]
    return min(usable, key=lambda file: file.kl or 0, default=None)
