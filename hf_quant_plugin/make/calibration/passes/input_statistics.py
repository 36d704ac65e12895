"""Collecting input statistics at a pause point: the Hessian, the min-max range and the drift from the dense model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.make.algorithms.statistics import InputStatistics, usable_tokens
from hf_quant_plugin.make.calibration.engine.residuals import Residual
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.ranges import RangeObserver, static_scales
from hf_quant_plugin.make.recipes.plan import Layer
from hf_quant_plugin.make.sequential.sequential_pass import BatchRun, SequentialPass
from hf_quant_plugin.modeling.expert_names import is_inside_experts


def collect_statistics(
    session: Session, sequential: SequentialPass, layers: Sequence[Layer], residual: Residual | None, rows: list[slice]
) -> InputStatistics:
    """The statistics of the present pause point's inputs, for layers that share that input, a modifier and a scheme.

    `residual` is the layer's link to the residual stream, if it has one. Drifts are kept only for each weight's `rows`,
    which are those that this rank quantizes.
    """
    ranks, device = session.ranks, session.lazy_weights.device
    first = layers[0]
    needs, inputs = first.modifier.needs, first.scheme.input_activations
    stored = {}
    statistics = InputStatistics(first.shape[1], device, needs.statistics)
    if inputs is not None and first.scheme.has_static_inputs:
        observer = RangeObserver(inputs)
        headroom = needs.input_headroom if inputs.grid.has_global_scale else 1.0
        for x in sequential.inputs():
            observer.add(x)
        if observed := observer.reduce(ranks):
            statistics.input_range = bounds = headroom * observed[0], headroom * observed[1]
            stored = {name: t.to(device) for name, t in static_scales(inputs, bounds, first.dtype, "input").items()}
    drift = None
    # Correcting a head that is also the embedding would change the inputs that the blocks were calibrated on.
    if needs.drift and not first.tables:
        drift = _Drift([session.matrix(layer.name) for layer in layers], residual)
    token_weights = _TokenWeights(session.matrix(first.name), residual) if needs.token_weights else None
    peak = torch.zeros(1, device=device)
    for run in sequential.waiting_runs():
        z = run.input.to(device).flatten(0, -2)
        if first.dtype == torch.float16 and z.numel():
            peak = torch.maximum(peak, z.abs().max().nan_to_num())
        if first in session.input_scales:
            z = z * session.input_scales[first]
        factors = None if token_weights is None else token_weights(run, z)
        if inputs is not None and needs.quantized_inputs:
            z = fake_quantize_activations(z, inputs, stored)
        if drift is not None:
            drift.add(run, z, factors, first.name)
        statistics.add(z if factors is None else z * factors)
    statistics.reduce(ranks)
    if drift is not None and statistics.count:
        ranks.sum_(drift.total)
        statistics.drifts = drift.totals(rows)
    statistics.overflows_float16 = ranks.max_(peak).item() > 65504
    return statistics


def _has_all_stream_tokens(run: BatchRun, z: Tensor, residual: Residual) -> bool:
    """Whether the layer's inputs `z` are those of all tokens in the residual stream.

    An expert that happened to get every token of the trace looks like a residual layer, but gets only some in a batch.
    """
    stream = run.seen.get(residual.anchor)
    return stream is not None and stream.shape[:-1].numel() == len(z)


class _TokenWeights:
    """A function that gives `[tokens, 1]` factors for a layer's inputs, by how much an error on each token matters."""

    def __init__(self, weight: Tensor, residual: Residual | None) -> None:
        self.weight = weight
        self.residual = residual
        self.column_power = weight.square().mean(0)

    def __call__(self, run: BatchRun, z: Tensor) -> Tensor:
        factors = z.new_ones(len(z), 1) if self.residual is None else self._relative_to_stream(run, z, self.residual)
        if run.input.dim() == 3:
            # All later tokens attend to the first, so an error in its key or value reaches the whole row.
            rows, length = run.input.shape[:2]
            factors.view(rows, length)[:, 0] *= max(length / 16, 1) ** 0.5
        return factors

    def _relative_to_stream(self, run: BatchRun, z: Tensor, residual: Residual) -> Tensor:
        """The `[tokens, 1]` inverse of the residual stream's root mean square, after this layer has added to it.

        Later layers see the stream through a norm, so an error counts relative to the stream's size.
        """
        if not _has_all_stream_tokens(run, z, residual):
            return z.new_ones(len(z), 1)
        before = run.seen[residual.anchor].to(z.device).reshape(len(z), -1)
        added = z.square() @ self.column_power * residual.gain**2
        size = before.square().mean(1) + added
        # Huge outputs build the huge activations of attention sinks, or cancel them. Those few are computed exactly.
        huge = added > 4 * added.nanmedian()
        size[huge] = (before[huge] + residual.gain * z[huge] @ self.weight.T).square().mean(1)
        return size.clamp(min=1e-12 + 0.01 * size.nanmedian()).rsqrt()[:, None]


class _Drift:
    """The running sum of Realign's drift `((X - Z) Wᵀ + R / gain)ᵀ Z`, kept apart for the two halves of every batch.

    `algorithms.realign` defines the symbols.
    """

    def __init__(self, weights: list[Tensor], residual: Residual | None) -> None:
        self.weights = weights
        self.residual = residual
        rows, width = sum(map(len, weights)), weights[0].shape[1]
        # Summing `(X - Z)ᵀ Z` costs K² for a token, and going through the weights costs 2 N K.
        self.through_weights = residual is not None or 2 * rows < width
        self.total = weights[0].new_zeros(2, rows if self.through_weights else width, width)
        self.stacked: Tensor | None = None
        if self.through_weights:
            self.stacked = torch.cat(weights) if len(weights) > 1 else weights[0]

    def add(self, run: BatchRun, z: Tensor, factors: Tensor | None, name: str) -> None:
        """Add one batch, given the quantized run's `[tokens, K]` inputs `z` to the layer `name` and their weights."""
        dense = run.partner
        # Experts whose routing cannot be shared get other tokens in the two models.
        if dense is None or dense.input.shape != run.input.shape or (is_inside_experts(name) and not run.routing):
            return
        gap = dense.input.to(z.device).flatten(0, -2) - z
        if self.stacked is not None:
            gap = gap @ self.stacked.T
        if (link := self.residual) is not None and _has_all_stream_tokens(run, z, link):
            lost = dense.seen[link.anchor].to(z.device) - run.seen[link.anchor].to(z.device)
            gap.add_(lost.reshape(gap.shape), alpha=1 / link.gain)
        if factors is not None:
            gap *= factors.square()
        if usable_tokens(gap) is None and usable_tokens(z) is None:
            for total, gaps, inputs in zip(self.total, gap.chunk(2), z.chunk(2), strict=False):
                total.addmm_(gaps.T, inputs)

    def totals(self, rows: list[slice]) -> list[Tensor]:
        """The `[2, N, K]` drift of each weight, for the given `rows` of it."""
        if self.through_weights:
            parts = self.total.split([len(weight) for weight in self.weights], 1)
            return [part[:, own] for part, own in zip(parts, rows, strict=True)]
        return [weight[own] @ self.total for weight, own in zip(self.weights, rows, strict=True)]
