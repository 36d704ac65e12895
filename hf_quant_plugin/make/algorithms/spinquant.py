"""SpinQuant's offline rotations (Liu et al., arXiv 2405.16406), with the fixed matrices of QuaRot (arXiv 2404.00456).

For an orthogonal R, `(X R) (W R)ᵀ = X Wᵀ`, and the rotation spreads an outlier of X or W over all channels. The paper's
R1 is `[hidden_size, hidden_size]` and rotates the residual stream. Its R2 is `[head_dim, head_dim]` and rotates each
attention head's values. R3 and R4 would have to be applied at run time, and are not supported.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveInt, model_validator
from torch import Tensor

from hf_quant_plugin.make.algorithms.modifier import Modifier, Needs, Rotation

_RotationName = Annotated[Literal["R1", "R2", "R3", "R4"], BeforeValidator(lambda name: str(name).upper())]


class SpinQuant(Modifier):
    """The SpinQuant modifier, which folds fixed rotations into the weights. A later modifier quantizes."""

    name = "SpinQuantModifier"
    rotations: list[_RotationName] = Field(["R1", "R2"], min_length=1)
    transform_type: Literal["hadamard", "random-hadamard", "random-matrix"] = "hadamard"
    transform_block_size: PositiveInt | None = None
    # llm-compressor also refuses `randomize` and `learnable`, and it too ignores the mappings that a recipe gives.
    randomize: Literal[False] = Field(False, exclude=True)
    learnable: Literal[False] = Field(False, exclude=True)
    precision: str | None = Field(None, exclude=True)
    mappings: Any = Field(None, exclude=True)
    norm_mappings: Any = Field(None, exclude=True)
    #: The config that llm-compressor derives from the other keys, and adds to a recipe that it saves.
    transform_config: dict[str, Any] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _refuse_run_time_rotations(self) -> Self:
        if online := sorted({"R3", "R4"}.intersection(self.rotations)):
            raise ValueError(f"{online[0]} is a run-time rotation, which is not supported; keep R1 and R2")
        groups = (self.transform_config or {}).get("config_groups")
        if self.transform_config and not (isinstance(groups, dict) and groups.keys() == set(self.rotations)):
            raise ValueError("a transform_config with other groups than `rotations` is not supported; remove it")
        return self

    @property
    def needs(self) -> Needs:
        """What SpinQuant needs from calibration: the rotations R1 and R2 folded into the weights, and no data."""
        return Needs(rotation=Rotation("R1" in self.rotations, "R2" in self.rotations, self.transform_block_size))

    def notes(self) -> list[str]:
        """The report's notes on llm-compressor's mapping settings, which have no effect here."""
        return [f"{key} has no effect." for key in ("mappings", "norm_mappings") if getattr(self, key) is not None]

    def rotation(self, size: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """A function that multiplies each run of `size` values in the last dimension by one orthogonal matrix.

        The matrix is applied as a Kronecker product of two small ones, so that rotating a wide embedding costs little.
        """
        # `size & -size` is the largest power of two that divides the size.
        power = 1 if self.transform_type == "random-matrix" else size & -size
        left = 2 ** (int(math.log2(power)) // 2)
        # A size that is no power of two gets a random orthogonal matrix for its odd part.
        rest = size // power
        odd = torch.linalg.qr(torch.randn(rest, rest, generator=generator))[0] if rest > 1 else torch.ones(1, 1)
        outer = _hadamard(left)
        inner = torch.kron(_hadamard(power // left), odd.contiguous())
        signs = torch.ones(size)
        if self.transform_type == "random-hadamard":
            signs = torch.randint(2, (size,), generator=generator) * 2.0 - 1

        def rotate(x: Tensor) -> Tensor:
            blocks = (x.unflatten(-1, (-1, size)) * signs.to(x)).unflatten(-1, (left, -1))
            return (outer.to(x) @ blocks @ inner.to(x)).flatten(-3)

        return rotate


def _hadamard(size: int) -> Tensor:
    """Sylvester's Hadamard matrix for a `size` that is a power of two, scaled to be orthogonal."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
