"""TEQ's pass: the scales are trained through the whole model, against the dense model's predictions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, linear, mse_loss

from hf_quant_plugin.algorithms.awq import Tie
from hf_quant_plugin.algorithms.teq import scaled_rounding
from hf_quant_plugin.calibration.engine.resume import Entry
from hf_quant_plugin.calibration.engine.session import Session
from hf_quant_plugin.calibration.passes.folding import INEXACT, ScaleFolder
from hf_quant_plugin.calibration.passes.smoothing import balancing_sample, balancing_scale, choose_folds, few_batches
from hf_quant_plugin.data.batches import TEXT_KEYS, Batch, call
from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.modeling.folds import Fold
from hf_quant_plugin.modeling.replay import float_tensors
from hf_quant_plugin.recipes.modifiers import Teq
from hf_quant_plugin.recipes.plan import Layer, Selection

_TOKENS_PER_STEP = 512


@dataclass(eq=False)
class _Unit:
    """One trained scale: that of a fold, or of a single layer that applies it at run time."""

    name: str
    layers: list[str]
    first_reader: nn.Module
    fold: Fold | None
    tie: Tie


def train_teq(session: Session, folder: ScaleFolder, selection: Selection, prefix: str) -> None:
    modifier, resume_state = selection.modifier, session.resume_state
    assert isinstance(modifier, Teq)
    units = _units(session, folder, selection, modifier)
    if prefix not in resume_state:
        logs = _start(session, units)
        losses = _train(session, modifier, units, logs) if units else []
        resume_state.put(
            prefix, Entry({unit.name: unit.tie(logs[unit].detach().exp()) for unit in units}, {"losses": losses})
        )
        resume_state.commit()
    entry = resume_state.get(prefix)
    if losses := entry.info["losses"]:
        session.notes.append(f"TEQ trained {len(units)} scales for {len(losses)} steps; last loss {losses[-1]:.3g}.")
    else:
        session.fallbacks.add(modifier.name, "No scale can be folded exactly, so layers were rounded to nearest")
    for unit in units:
        scale = entry.tensors[unit.name].to(session.lazy_weights.device)
        if unit.fold is None:
            session.input_scales[session.plan.layers[unit.name]] = 1 / scale
            continue
        scale, reasons = folder.limit(unit.fold, scale)
        session.fallbacks.add(unit.name, *reasons, *([] if folder.apply(unit.fold, scale) else [INEXACT]))
        session.lazy_weights.evict()


def _units(session: Session, folder: ScaleFolder, selection: Selection, modifier: Teq) -> list[_Unit]:
    units, covered = [], set[Layer]()
    for fold, names in choose_folds(session, folder, selection) if modifier.folding or modifier.mappings else ():
        layers = {session.plan.layers[name] for name in names}
        # Blocks that share their weights share their scales.
        if covered.isdisjoint(layers) and folder.is_exact(fold):
            units.append(_Unit(fold.producer, names, session.module(fold.readers[0]), fold, partial(folder.tie, fold)))
            covered |= layers
        session.lazy_weights.evict()
    for layer in session.plan.weights if not modifier.folding else ():
        if layer.modifier is modifier and layer not in covered:
            reached = (module for module in map(session.module, layer.names) if module in session.trace.site)
            if (reader := next(reached, None)) is not None:
                units.append(_Unit(layer.name, [layer.name], reader, None, lambda scale: scale))
    return units


def _start(session: Session, units: Sequence[_Unit]) -> dict[_Unit, Tensor]:
    """The paper starts from ones and takes 1,000 steps. From balanced scales, a few dozen do."""
    at = {unit.first_reader: unit for unit in units}
    logs = {unit: torch.zeros(session.plan.layers[unit.layers[0]].shape[1]) for unit in units}
    with (
        session.sequential(at, few_batches(session.batches)) as sequential,
        session.progress.stage("Balancing", len(at)) as advance,
    ):
        for pause_point in sequential:
            if (unit := at.get(pause_point)) and len(sample := balancing_sample(session, sequential)):
                logs[unit] = balancing_scale(session, sample, unit.layers, unit.tie).log().nan_to_num(0.0, 0.0, 0.0)
            advance(pause_point in at)
    return {unit: log.to(session.lazy_weights.device).requires_grad_() for unit, log in logs.items()}


def _train(session: Session, modifier: Teq, units: Sequence[_Unit], logs: dict[_Unit, Tensor]) -> list[float]:
    lazy_weights, ranks = session.lazy_weights, session.ranks
    unit_of = {session.plan.layers[name]: unit for unit in units for name in unit.layers}
    rules = {layer: session.rule(layer) for layer in session.plan.weights if layer.modifier is modifier}

    def forward(module: Any, layer: Layer, dense: Any, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the teacher
            return dense(x)
        weight, rule, unit = session.matrix(layer.name), rules[layer], unit_of.get(layer)
        log_scale = weight.new_zeros(layer.shape[1]) if unit is None else unit.tie(logs[unit].exp()).log()
        if rule.args.is_nvfp4:
            rule = replace(rule, global_scale=global_scale_for((weight * log_scale.detach().exp()).abs().max()))
        return linear(x, scaled_rounding(log_scale, weight, rule), module.bias)

    batches, losses = _small_batches(session.batches), []
    optimizer = torch.optim.Adam(logs.values(), modifier.learning_rate, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, modifier.steps)
    with ExitStack() as stack, session.progress.stage("Training TEQ", modifier.steps) as advance:
        for layer in rules:
            for module in dict.fromkeys(map(session.module, layer.names)):
                lazy_weights.override(module, partial(forward, module, layer, module.forward), stack)
        for step in range(modifier.steps):
            batch = batches[(step * ranks.size + ranks.rank) % len(batches)]
            teacher = call(lazy_weights.model, batch, lazy_weights.device)
            with torch.enable_grad():
                loss = _loss(call(lazy_weights.model, batch, lazy_weights.device), teacher)
                grads = torch.autograd.grad(loss, list(logs.values()), materialize_grads=True)
            flat = ranks.sum_(torch.cat(grads).nan_to_num(0.0, 0.0, 0.0))
            for log, grad in zip(logs.values(), flat.split([len(log) for log in logs.values()]), strict=True):
                log.grad = grad
            optimizer.step()
            schedule.step()
            losses.append(ranks.sum_(loss.detach().nan_to_num()).item() / ranks.size)
            advance(1)
    lazy_weights.evict()
    return losses


def _small_batches(batches: Sequence[Batch]) -> list[Batch]:
    small = []
    for batch in batches:
        rows, length = batch["input_ids"].shape if batch.keys() <= TEXT_KEYS else (1, 0)
        size = max(_TOKENS_PER_STEP // length, 1) if length else None
        small += [
            {k: t[start : size and start + size] for k, t in batch.items()} for start in range(0, rows, size or 1)
        ]
    return small


def _loss(student: Any, teacher: Any) -> Tensor:
    """The paper uses the next token as the label. The dense model's whole distribution says far more per token."""
    if getattr(student, "logits", None) is None:
        return mse_loss(next(float_tensors(student)), next(float_tensors(teacher)))
    predicted, wanted = (output.logits.flatten(0, -2).log_softmax(-1) for output in (student, teacher))
    return kl_div(predicted, wanted, reduction="batchmean", log_target=True)
