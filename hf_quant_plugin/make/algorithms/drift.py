"""Realign's drift: how far a layer's inputs are from the dense model's, and the change of weights that undoes it.

W is the stacked `[N, K]` weight of the layers that share an input. X and Z are their `[tokens, K]` inputs in the dense
and in the quantized model, and R is the `[tokens, N]` difference between the two residual streams. The drift is
`D = ((X - Z) Wᵀ + R)ᵀ Z`, and the weight that fits the dense model's output best is `W + D H⁻¹`, with `H = ZᵀZ`.

D is an estimate from few tokens. Its noise shows in its contrast: the sum over one half of the tokens less that over
the other. The contrast is kept only for a sample of the rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_quant_plugin.make.algorithms.products import FastMatrix, Precision, operand_dtype, product
from hf_quant_plugin.utils.ranks import Ranks

#: The number of rows on which the noise is measured.
_SAMPLED_ROWS = 64
#: A triangular solve takes this many unknowns at a time, and does the rest of its work as matrix products.
_SOLVE_BLOCK = 256


class DriftSum:
    """The running sum of the drift of a stacked weight of this `shape`, whose rows `read(rows)` gives.

    `has_residual` says whether the gaps may include a difference R.
    """

    def __init__(
        self, shape: tuple[int, int], read: Callable[[slice], Tensor], has_residual: bool, precision: Precision
    ) -> None:
        rows, width = shape
        self._precision = precision
        self._sampled = slice(None, None, -(-rows // _SAMPLED_ROWS))
        self._sampled_weights = read(self._sampled).clone()
        self._contrast = torch.zeros_like(self._sampled_weights)
        # Summing `(X - Z)ᵀ Z` costs K² for a token, and going through the weights costs 2 N K.
        self._through_weights = has_residual or 2 * rows < width
        self._weights = FastMatrix(read(slice(None)), precision) if self._through_weights else None
        #: The sum D if it goes through the weights, and else `(X - Z)ᵀ Z`.
        self._total = self._contrast.new_zeros(rows if self._through_weights else width, width)

    def gaps(self, difference: Tensor) -> Tensor:
        """What `add` takes for the `[tokens, K]` difference `X - Z`. R may be added to it if there is one."""
        return difference if self._weights is None else self._weights.multiply(difference)

    def add(self, gaps: Tensor, inputs: FastMatrix) -> None:
        """Add one batch, given its `gaps` and its transposed inputs `Zᵀ`."""
        inputs.add_product(self._total, gaps.T)
        sampled = gaps[:, self._sampled].clone() if self._through_weights else gaps @ self._sampled_weights.T
        sampled[-(-len(sampled) // 2) :] *= -1
        inputs.add_product(self._contrast, sampled.T)

    def reduce(self, ranks: Ranks) -> None:
        """Combine the sums of all ranks. This must be called once, after the last `add`."""
        ranks.sum_(self._total)
        ranks.sum_(self._contrast)
        self._weights = None

    def of_rows(self, weight: Tensor, first_row: int) -> Tensor:
        """The drift of some consecutive rows of W, given their values and the index of the first."""
        if self._through_weights:
            return self._total[first_row : first_row + len(weight)]
        return product(weight, self._total.to(operand_dtype(weight.shape, self._precision)))

    def sample(self) -> tuple[Tensor, Tensor]:
        """The drift of the sampled rows, and its contrast."""
        drift = self._total[self._sampled] if self._through_weights else self._sampled_weights @ self._total
        return drift, self._contrast


class DriftCorrection:
    """A function that gives the change `D H⁻¹` for rows of W, with the estimated noise of D taken out.

    `lower` is the Cholesky factor of H with its columns in `order`. Whitened by it, the first coordinates span the
    inputs' strongest directions. In each band of coordinates, the contrast's energy estimates the noise's, which gives
    the factor of a Wiener filter. Its root is taken, since the ridge has shrunk the band already.
    """

    def __init__(self, drift: DriftSum, lower: Tensor, order: Tensor, precision: Precision) -> None:
        self._drift, self._lower, self._order, self._precision = drift, lower, order, precision
        energy, noise = (self._whiten(part).square_().sum(1) for part in drift.sample())
        self._filter = torch.empty_like(energy)
        start = 0
        while start < len(lower):
            band = slice(start, max(2 * start, 8))
            self._filter[band] = (1 - noise[band].sum() / energy[band].sum()).nan_to_num(0.0).clamp(0, 1).sqrt()
            start = band.stop

    def __call__(self, weight: Tensor, first_row: int) -> Tensor:
        whitened = self._whiten(self._drift.of_rows(weight, first_row)).mul_(self._filter[:, None])
        return self._solve(whitened, transposed=True)[self._order.argsort()].T

    def _whiten(self, drift: Tensor) -> Tensor:
        """The `[K, N]` solution Y of `L Y = Dᵀ` for a `[N, K]` drift."""
        return self._solve(drift.T.contiguous()[self._order], transposed=False)

    def _solve(self, values: Tensor, transposed: bool) -> Tensor:
        """The solution Y of `L Y = values`, or of `Lᵀ Y = values` if `transposed`, written over the `[K, N]` values."""
        matrix = self._lower.T if transposed else self._lower
        dtype = operand_dtype(values.shape, self._precision)
        solved = values if dtype == values.dtype else torch.empty_like(values, dtype=dtype)
        starts = range(0, len(values), _SOLVE_BLOCK)
        for start in reversed(starts) if transposed else starts:
            block = slice(start, start + _SOLVE_BLOCK)
            known = slice(block.stop, None) if transposed else slice(start)
            rest = values[block] - product(matrix[block, known], solved[known])
            # Multiplying by a small block's inverse is several times as fast as solving with it.
            identity = torch.eye(len(rest), device=rest.device, dtype=rest.dtype)
            inverse = torch.linalg.solve_triangular(matrix[block, block], identity, upper=transposed)
            solved[block] = values[block] = inverse @ rest
        return values
