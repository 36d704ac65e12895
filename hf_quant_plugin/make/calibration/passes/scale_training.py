"""The pass for model scope: smooth scales are trained through the whole model, against the dense model's output."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, linear, mse_loss

from hf_quant_plugin.make.algorithms.modifier import Quantizer, Tie
from hf_quant_plugin.make.calibration.engine.find_folds import Fold
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.folding import INEXACT, ScaleFolder
from hf_quant_plugin.make.calibration.passes.smoothing import choose_folds, limit_batches, observe_layers
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, call
from hf_quant_plugin.make.recipes.plan import Layer, Selection
from hf_quant_plugin.make.sequential.replay import float_tensors
from hf_quant_plugin.utils.modules import override_forward

_TOKENS_PER_STEP = 512


@dataclass(eq=False)
class _Unit:
    """One trained smooth scale: that of a fold, or of a single layer that applies it at run time."""

    name: str
    layers: list[str]
    pause_point: nn.Module
    fold: Fold | None
    tie: Tie


def train_scales(session: Session, folder: ScaleFolder, selection: Selection, prefix: str) -> None:
    modifier, resume_state = cast(Quantizer, selection.modifier), session.resume_state
    units = _units(session, folder, selection)
    if prefix not in resume_state:
        logs = _start(session, selection, units)
        losses = _train(session, modifier, units, logs) if units else []
        scales = {unit.name: unit.tie(logs[unit].detach().exp()) for unit in units}
        resume_state.put(prefix, ResumeEntry(scales, {"losses": losses}))
        resume_state.commit()
    entry = resume_state.get(prefix)
    if losses := entry.info["losses"]:
        trained = f"{modifier.title} trained {len(units)} scales for {len(losses)} steps"
        session.notes.append(f"{trained}; last loss {losses[-1]:.3g}.")
    else:
        session.fallbacks.add(modifier.name, "No scale can be folded exactly, so layers were rounded to nearest")
    for unit in units:
        smooth_scale = entry.tensors[unit.name].to(session.lazy_weights.device)
        if unit.fold is None:
            session.input_scales[session.plan.layers[unit.name]] = 1 / smooth_scale
            continue
        smooth_scale, reasons = folder.limit(unit.fold, smooth_scale)
        session.fallbacks.add(unit.name, *reasons, *([] if folder.apply(unit.fold, smooth_scale) else [INEXACT]))
        session.lazy_weights.evict()


def _units(session: Session, folder: ScaleFolder, selection: Selection) -> list[_Unit]:
    units, covered, smoothing = [], set[Layer](), selection.smoothing
    for fold, names in choose_folds(session, folder, selection) if smoothing.folded or smoothing.mappings else ():
        layers = {session.plan.layers[name] for name in names}
        # Blocks that share their weights share their scales.
        if covered.isdisjoint(layers) and folder.is_exact(fold):
            first = session.module(fold.balance_layers[0])
            units.append(_Unit(fold.smooth_layer, names, first, fold, partial(folder.tie, fold)))
            covered |= layers
        session.lazy_weights.evict()
    for layer in session.plan.weights if not smoothing.folded else ():
        if layer.modifier is selection.modifier and layer not in covered:
            reached = (module for module in map(session.module, layer.names) if module in session.trace.site)
            if (first := next(reached, None)) is not None:
                units.append(_Unit(layer.name, [layer.name], first, None, lambda x: x))
    return units


def _start(session: Session, selection: Selection, units: Sequence[_Unit]) -> dict[_Unit, Tensor]:
    """The logarithms of the modifier's initial smooth scales."""
    at = {unit.pause_point: unit for unit in units}
    logs = {unit: torch.zeros(session.plan.layers[unit.layers[0]].shape[1]) for unit in units}
    batches = limit_batches(session.batches, selection.smoothing)
    with session.sequential(at, batches) as sequential, session.progress.stage("Balancing", len(at)) as advance:
        for pause_point in sequential:
            if unit := at.get(pause_point):
                layers = observe_layers(session, sequential, selection.smoothing, unit.layers, unit.tie, unit.tie)
                if layers.statistics.count:
                    logs[unit] = selection.modifier.smooth_scale(layers).log().nan_to_num(0.0, 0.0, 0.0)
            advance(pause_point in at)
    return {unit: log.to(session.lazy_weights.device).requires_grad_() for unit, log in logs.items()}


def _train(session: Session, modifier: Quantizer, units: Sequence[_Unit], logs: dict[_Unit, Tensor]) -> list[float]:
    lazy_weights, ranks = session.lazy_weights, session.ranks
    unit_of = {session.plan.layers[name]: unit for unit in units for name in unit.layers}
    rules = {layer: session.rule(layer) for layer in session.plan.weights if layer.modifier is modifier}
    batches = _small_batches(session.batches)

    def forward(module: Any, layer: Layer, fake_quantize: Any, x: Tensor) -> Tensor:
        weight, unit = session.matrix(layer.name), unit_of.get(layer)
        log_scale = weight.new_zeros(layer.shape[1]) if unit is None else unit.tie(logs[unit].exp()).log()
        return linear(x, fake_quantize(log_scale, weight, rules[layer]), module.bias)

    def loss(step: int, fake_quantize: Any) -> Tensor:
        batch = batches[(step * ranks.size + ranks.rank) % len(batches)]
        teacher = call(lazy_weights.model, batch, lazy_weights.device)
        with ExitStack() as stack, torch.enable_grad():
            for layer in rules:
                for module in dict.fromkeys(map(session.module, layer.names)):
                    override_forward(module, partial(forward, module, layer, fake_quantize), stack)
            return _loss(call(lazy_weights.model, batch, lazy_weights.device), teacher)

    losses = modifier.train(list(logs.values()), loss, ranks, session.progress)
    lazy_weights.evict()
    return losses


def _small_batches(batches: Sequence[Batch]) -> list[Batch]:
    small = []
    for batch in batches:
        rows, length = batch["input_ids"].shape if batch.keys() <= TEXT_KEYS else (1, 0)
        size = max(_TOKENS_PER_STEP // length, 1) if length else None
        for start in range(0, rows, size or 1):
            small.append({key: tensor[start : size and start + size] for key, tensor in batch.items()})
    return small


def _loss(student: Any, teacher: Any) -> Tensor:
    """The KL divergence from the dense model, which says far more per token than the next token as a label."""
    if getattr(student, "logits", None) is None:
        return mse_loss(next(float_tensors(student)), next(float_tensors(teacher)))
    predicted, wanted = (output.logits.flatten(0, -2).log_softmax(-1) for output in (student, teacher))
    return kl_div(predicted, wanted, reduction="batchmean", log_target=True)
