"""A model's stored score on a task of lm-evaluation-harness, beside that of its base model."""

from pydantic import BaseModel


class TaskScore(BaseModel):
    """One metric of one task. Each `stderr` is the standard error of the figure before it, where that is known."""

    task: str
    #: The harness's name for the metric, followed by that of its filter if it has one, as in "exact_match,strict".
    metric: str
    value: float
    stderr: float | None = None
    base_value: float | None = None
    base_stderr: float | None = None
    #: The share of the base model's score that the model keeps. Where lower is better, the ratio is inverted.
    recovery: float | None = None
    recovery_stderr: float | None = None
    questions: int
    #: The number of solved examples before each question. It is None for a group whose tasks differ in it.
    shots: int | None = None
    #: The Hub id of the task's data if that is on the Hub, and the name of the part that was used.
    dataset: str | None = None
    dataset_config: str | None = None

    @property
    def text(self) -> str:
        """The model's score as text, such as "0.512 ± 0.010"."""
        return _with_error(self.value, self.stderr, ".3f")

    @property
    def base_text(self) -> str:
        """The base model's score as text, which is empty if there was no base model."""
        return _with_error(self.base_value, self.base_stderr, ".3f")

    @property
    def recovery_text(self) -> str:
        """The recovery as text, such as "98.2% ± 1.1%", which is empty if there is none."""
        return _with_error(self.recovery, self.recovery_stderr, ".1%")


def _with_error(value: float | None, error: float | None, spec: str) -> str:
    return " ± ".join(format(figure, spec) for figure in (value, error) if figure is not None)
