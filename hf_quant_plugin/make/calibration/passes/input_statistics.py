"""Collecting input statistics at a pause point: the Hessian, the min-max range and the drift from the dense model."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.make.algorithms.drift import DriftSum
from hf_quant_plugin.make.algorithms.statistics import InputStatistics
from hf_quant_plugin.make.calibration.engine.residuals import Residual
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.ranges import RangeObserver, static_scales
from hf_quant_plugin.make.recipes.plan import Layer
from hf_quant_plugin.make.sequential.sequential_pass import BatchRun, SequentialPass
from hf_quant_plugin.modeling.expert_names import is_inside_experts


def collect_statistics(
    session: Session, sequential: SequentialPass, layers: Sequence[Layer], residual: Residual | None
) -> InputStatistics:
    """The statistics of the present pause point's inputs, for layers that share it, a modifier and its grid.

    `residual` is the layer's link to the residual stream, if it has one.
    """
    ranks, device = session.ranks, session.lazy_weights.device
    first = layers[0]
    needs, inputs = first.modifier.needs, first.scheme.input_activations
    stored = {}
    statistics = InputStatistics(first.shape[1], device, needs.statistics, session.precision(first))
    if inputs is not None and first.scheme.has_static_inputs:
        observer = RangeObserver(inputs)
        headroom = needs.input_headroom if inputs.grid.has_global_scale else 1.0
        for x in sequential.inputs():
            observer.add(x)
        if observed := observer.reduce(ranks):
            statistics.input_range = bounds = headroom * observed[0], headroom * observed[1]
            stored = {name: t.to(device) for name, t in static_scales(inputs, bounds, first.dtype, "input").items()}
    # Correcting a head that is also the embedding would change the inputs that the blocks were calibrated on.
    if needs.drift and not first.tables:
        shape = sum(layer.shape[0] for layer in layers), first.shape[1]
        statistics.drift = DriftSum(
            shape, partial(_stacked_rows, session, layers), residual is not None, statistics.precision
        )
    token_weights = _TokenWeights(session, first, residual) if needs.token_weights else None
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
        gaps = None if statistics.drift is None else _gaps(statistics.drift, run, z, residual, first.name)
        if factors is not None:
            z, gaps = z * factors, None if gaps is None else gaps.mul_(factors)
        statistics.add(z, gaps)
    statistics.reduce(ranks)
    statistics.overflows_float16 = ranks.max_(peak).item() > 65504
    return statistics


def _stacked_rows(session: Session, layers: Sequence[Layer], rows: slice) -> Tensor:
    """Some rows of the layers' stacked weights. Of a lone weight, which may be a head, no other rows are read."""
    if len(layers) == 1:
        return session.matrix(layers[0].name, rows)
    return torch.cat([session.matrix(layer.name) for layer in layers])[rows]


def _has_all_stream_tokens(run: BatchRun, z: Tensor, residual: Residual) -> bool:
    """Whether the layer's inputs `z` are those of all tokens in the residual stream.

    An expert that happened to get every token of the trace looks like a residual layer, but gets only some in a batch.
    """
    stream = run.seen.get(residual.anchor)
    return stream is not None and stream.shape[:-1].numel() == len(z)


class _TokenWeights:
    """A function that gives `[tokens, 1]` factors for a layer's inputs, by how much an error on each token matters."""

    def __init__(self, session: Session, layer: Layer, residual: Residual | None) -> None:
        self.residual = residual
        if residual is not None:
            self.weight = session.matrix(layer.name)
            self.column_power = self.weight.square().mean(0)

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


def _gaps(drift: DriftSum, run: BatchRun, z: Tensor, residual: Residual | None, name: str) -> Tensor | None:
    """What one batch adds to the drift of the layer `name`, given the quantized run's `[tokens, K]` inputs `z`.

    The result is None if the dense run's inputs cannot be compared with them.
    """
    dense = run.partner
    # Experts whose routing cannot be shared get other tokens in the two models.
    if dense is None or dense.input.shape != run.input.shape or (is_inside_experts(name) and not run.routing):
        return None
    gaps = drift.gaps(dense.input.to(z.device).flatten(0, -2) - z)
    if residual is not None and _has_all_stream_tokens(run, z, residual):
        lost = dense.seen[residual.anchor].to(z.device) - run.seen[residual.anchor].to(z.device)
        gaps.add_(lost.reshape(gaps.shape), alpha=1 / residual.gain)
    return gaps
