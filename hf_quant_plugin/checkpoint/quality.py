"""The stored measure of how closely a checkpoint follows its base model, and the limits that it must keep."""

import math
from typing import Self

from pydantic import BaseModel, ValidationError

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.task_scores import TaskScore
from hf_quant_plugin.checkpoint.tasks import Kind
from hf_quant_plugin.errors import HfQuantError

#: The default limit on KL, in nats per token. Rounding a small model to nearest at 4 bits gives a third of this.
DEFAULT_MAX_KL = 1.0
#: For the tasks that KL does not judge: each figure's name, and the least that passes.
_LIMITS = {
    "labels": {"top1": ("label agreement", 0.7), "correlation": ("correlation of logits", 0.8)},
    "scores": {"correlation": ("rank correlation", 0.9)},
    "embeddings": {"cosine": ("cosine similarity", 0.9), "neighbours": ("neighbour agreement", 0.5)},
}
#: The words for a model's closeness to its base, the best first. Each has the KL that the model must stay under, and
#: the cosine similarity or the correlation that a model of another task must reach.
CLOSENESS = {
    "nearly identical": (0.01, 0.999),
    "very close": (0.05, 0.99),
    "close": (0.15, 0.97),
    "noticeably different": (0.4, 0.9),
}


class Quality(BaseModel):
    """The figures that compare a model with its base, as `evaluate` returns them.

    A figure is None where it does not apply, or is not finite.
    """

    task: Kind = "tokens"
    #: Mean KL divergence from the base model's distribution, in nats per token.
    kl: float | None = None
    #: The model's perplexity, if it predicts the next token.
    perplexity: float | None = None
    #: The base model's perplexity on the same text.
    base_perplexity: float | None = None
    #: The share of positions at which both models find the same token or label most likely.
    top1: float | None = None
    #: The correlation with the base model's outputs: Spearman's for scores, and Pearson's for the logits of labels.
    correlation: float | None = None
    #: The mean cosine similarity of the two models' embeddings.
    cosine: float | None = None
    #: The share of each embedding's nearest neighbours that are the same in both models.
    neighbours: float | None = None
    finite: bool = True
    #: The Hub id of the model that the checkpoint was compared with, if that has one.
    base_model: str | None = None
    tokens: int = 0
    rows: int = 0
    #: A description of the data that was used. If `tokens` is 0, it says why nothing could be measured.
    text: str
    #: SHA-256 of the config and weights that were measured, where that was done for a push.
    digest: str | None = None
    #: The scores on the tasks of lm-evaluation-harness, if any were asked for.
    task_scores: list[TaskScore] = []

    @classmethod
    def of(cls, report: Report) -> Self | None:
        """The quality that a report stores, or None if it stores no valid one."""
        try:
            quality = cls.model_validate(report.quality)
        except ValidationError:
            return None
        # 0.1.0 took the KL over a single score, which is always 0.
        is_vacuous = "task" not in quality.model_fields_set and quality.kl == 0 and quality.perplexity is None
        return None if is_vacuous else quality

    @property
    def is_compared(self) -> bool:
        """Whether any figure compares the model with its base."""
        return any(figure is not None for figure in (self.kl, self.correlation, self.cosine))

    @property
    def closeness(self) -> str | None:
        """How close the model is to its base, in a word or two, or None if the two were not compared."""
        if self.fault(None):
            return "broken"
        similarity = self.correlation if self.cosine is None else self.cosine
        if self.task not in _LIMITS and self.kl is not None:
            return next((words for words, (limit, _) in CLOSENESS.items() if self.kl < limit), "far")
        if similarity is not None:
            return next((words for words, (_, least) in CLOSENESS.items() if similarity >= least), "far")
        return None

    def figures(self) -> list[tuple[str, str]]:
        """The title and the formatted value of each figure that compares the model with its base."""
        names = {"kl": "KL", **{name: title for name, (title, _) in _LIMITS.get(self.task, {}).items()}}
        names.setdefault("top1", "top-1 agreement")
        values = ((name, title, getattr(self, name)) for name, title in names.items())
        return [(title, _shown(name, value)) for name, title, value in values if value is not None]

    def fault(self, max_kl: float | None) -> str | None:
        """The reason why the model should not be used, or None if it passes. An infinite `max_kl` lifts every limit."""
        if not self.finite:
            return "it has weights or outputs that are not finite"
        if max_kl is not None and math.isinf(max_kl):
            return None
        if max_kl is None or self.kl is None:
            for name, (title, least) in _LIMITS.get(self.task, {}).items():
                if name == "top1" and self.rows < 16:
                    continue  # Among so few rows, one near tie would decide.
                value = getattr(self, name)
                if value is not None and value < least:
                    return f"its {title} with the base model is {_shown(name, value)}, below {_shown(name, least)}"
        if max_kl is not None and not self.is_compared:
            return f"its KL from the base model could not be measured, so the limit of {max_kl:g} cannot be checked"
        limit = DEFAULT_MAX_KL if max_kl is None and self.task not in _LIMITS else max_kl
        if limit is not None and self.kl is not None and self.kl > limit:
            return f"its KL from the base model is {self.kl:.3g}, above the limit of {limit:g}"
        return None

    @property
    def extent(self) -> str:
        """The amount and the kind of data that was used, in words: "4,096 tokens of ..."."""
        if self.task in _LIMITS:
            return f"{self.rows:,} rows of {self.text}"
        return f"{self.tokens:,} tokens of {self.text}"

    def __str__(self) -> str:
        if not self.finite:
            return "Quality: the model has weights or outputs that are not finite."
        if not self.tokens:
            return f"Quality could not be measured: {self.text}."
        figures = [" ".join(figure) for figure in self.figures()]
        if self.perplexity is not None:
            base = "" if self.base_perplexity is None else f" (base {self.base_perplexity:.2f})"
            figures.append(f"perplexity {self.perplexity:.2f}{base}")
        return f"Quality: {', '.join(figures) or 'finite outputs'}, on {self.extent}."


def _shown(name: str, value: float) -> str:
    """A figure's value as text, in the format that suits the figure of this name."""
    return format(value, {"kl": ".3g", "top1": ".1%", "neighbours": ".1%"}.get(name, ".4f"))


def check_limit(max_kl: float | None) -> None:
    """Refuse a `max_kl` that is neither None nor a number of at least 0."""
    if max_kl is not None and not (isinstance(max_kl, int | float) and max_kl >= 0):
        raise HfQuantError(f"--max-kl (max_kl) must be a number of at least 0, not {max_kl!r}.")


def check_limit_applies(max_kl: float | None, task: Kind, has_base: bool) -> None:
    """Refuse a finite `max_kl` for a model that is not going to have a KL."""
    if max_kl is None or math.isinf(max_kl):
        return
    if task in ("scores", "embeddings"):
        raise HfQuantError(f"A model that gives {task} has no KL, and has limits of its own. Leave out --max-kl.")
    if not has_base:
        raise HfQuantError(
            f"The base model is unknown, so the limit of {max_kl:g} cannot be checked. Name the model with "
            "--base-model (base_model=...), or leave out --max-kl."
        )
