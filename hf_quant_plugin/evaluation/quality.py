"""How closely a checkpoint follows its base model."""

import math
from typing import Self

from pydantic import BaseModel, ValidationError

from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.errors import HfQuantError

#: In nats per token. Rounding a small model to nearest at 4 bits gives a third of this.
DEFAULT_MAX_KL = 1.0


class Quality(BaseModel):
    """The result of `evaluate`. A figure is None where it does not apply, or is not finite."""

    #: Mean KL divergence from the base model's distribution, in nats per token.
    kl: float | None = None
    perplexity: float | None = None
    base_perplexity: float | None = None
    #: The share of positions at which both models find the same token most likely.
    top1: float | None = None
    finite: bool = True
    #: The Hub id of the model that it was compared with, if that has one.
    base_model: str | None = None
    tokens: int = 0
    rows: int = 0
    #: What it was measured on. With no tokens, why nothing could be measured.
    text: str
    #: SHA-256 of the config and weights that were measured, where that was done for a push.
    digest: str | None = None

    @classmethod
    def of(cls, report: Report) -> Self | None:
        try:
            return cls.model_validate(report.quality)
        except ValidationError:
            return None

    def fault(self, max_kl: float | None) -> str | None:
        """Why this model should not be used, if there is a reason."""
        if not self.finite:
            return "it has weights or outputs that are not finite"
        if max_kl is None or math.isinf(max_kl):
            return None
        if self.kl is None:
            return f"its KL from the base model could not be measured, so the limit of {max_kl:g} cannot be checked"
        return (
            f"its KL from the base model is {self.kl:.3g}, above the limit of {max_kl:g}" if self.kl > max_kl else None
        )

    def __str__(self) -> str:
        if not self.finite:
            return "Quality: the model has weights or outputs that are not finite."
        if not self.tokens:
            return f"Quality could not be measured: {self.text}."
        figures = [] if self.kl is None else [f"KL {self.kl:.3g}", f"top-1 agreement {self.top1:.1%}"]
        if self.perplexity is not None:
            base = "" if self.base_perplexity is None else f" (base {self.base_perplexity:.2f})"
            figures.append(f"perplexity {self.perplexity:.2f}{base}")
        return f"Quality: {', '.join(figures) or 'finite outputs'}, on {self.tokens:,} tokens of {self.text}."


def check_limit(max_kl: float | None) -> None:
    if max_kl is not None and not (isinstance(max_kl, int | float) and max_kl >= 0):
        raise HfQuantError(f"max_kl must be a number of at least 0, not {max_kl!r}.")
