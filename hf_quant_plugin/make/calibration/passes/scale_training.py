"""The pass for model scope: smooth scales are trained through the whole model, against the dense model's output."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, linear, mse_loss

from hf_quant_plugin.make.algorithms.modifier import FakeQuantize, Quantizer, Tie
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
class _TrainedScale:
    """One smooth scale to train: that of a fold, or that of a single layer which applies it at run time."""

    #: The name of the fold's smooth layer, or of the single layer.
    name: str
    #: The quantized layers whose columns the scale multiplies.
    layers: list[str]
    #: The module at whose input the scale's statistics are taken.
    pause_point: nn.Module
    fold: Fold | None
    tie: Tie


def train_scales(session: Session, folder: ScaleFolder, selection: Selection, prefix: str) -> None:
    """Train one modifier's smooth scales through the whole model, and fold them in or keep them as input scales.

    `prefix` is the key of the trained scales in the resume state.
    """
    modifier = cast(Quantizer, selection.modifier)
    resume_state = session.resume_state
    trainables = _scales_to_train(session, folder, selection)
    if prefix not in resume_state:
        logs = _initial_log_scales(session, selection, trainables)
        losses = _train(session, modifier, trainables, logs) if trainables else []
        scales = {trainable.name: trainable.tie(logs[trainable].detach().exp()) for trainable in trainables}
        resume_state.put(prefix, ResumeEntry(scales, {"losses": losses}))
        resume_state.commit()
    entry = resume_state.get(prefix)
    if losses := entry.info["losses"]:
        trained = f"{modifier.title} trained {len(trainables)} scales for {len(losses)} steps"
        session.notes.append(f"{trained}; last loss {losses[-1]:.3g}.")
    else:
        session.fallbacks.add(modifier.name, "No scale can be folded exactly, so layers were rounded to nearest")
    for trainable in trainables:
        smooth_scale = entry.tensors[trainable.name].to(session.lazy_weights.device)
        if trainable.fold is None:
            session.input_scales[session.plan.layers[trainable.name]] = 1 / smooth_scale
            continue
        smooth_scale, reasons = folder.limit(trainable.fold, smooth_scale)
        if not folder.apply(trainable.fold, smooth_scale):
            reasons.append(INEXACT)
        session.fallbacks.add(trainable.name, *reasons)
        session.lazy_weights.evict()


def _scales_to_train(session: Session, folder: ScaleFolder, selection: Selection) -> list[_TrainedScale]:
    """One scale for each exact fold that the modifier may use and, if it allows that, for each layer without one."""
    smoothing = selection.smoothing
    trainables = []
    covered: set[Layer] = set()
    if smoothing.folded or smoothing.mappings:
        for fold, names in choose_folds(session, folder, selection):
            layers = {session.plan.layers[name] for name in names}
            # Blocks that share their weights share their scales.
            if covered.isdisjoint(layers) and folder.is_exact(fold):
                pause_point = session.module(fold.balance_layers[0])
                trainables.append(_TrainedScale(fold.smooth_layer, names, pause_point, fold, partial(folder.tie, fold)))
                covered |= layers
            session.lazy_weights.evict()
    if not smoothing.folded:
        for layer in session.plan.weights:
            if layer.modifier is selection.modifier and layer not in covered:
                reached = (module for module in map(session.module, layer.names) if module in session.trace.site)
                if (first := next(reached, None)) is not None:
                    trainables.append(_TrainedScale(layer.name, [layer.name], first, None, lambda x: x))
    return trainables


def _initial_log_scales(
    session: Session, selection: Selection, trainables: Sequence[_TrainedScale]
) -> dict[_TrainedScale, Tensor]:
    """The logarithms of the smooth scales from which the modifier starts, as leaves for autograd."""
    at = {trainable.pause_point: trainable for trainable in trainables}
    logs = {trainable: torch.zeros(session.plan.layers[trainable.layers[0]].shape[1]) for trainable in trainables}
    batches = limit_batches(session.batches, selection.smoothing)
    with (
        session.sequential(at, batches) as sequential,
        session.progress.stage("Balancing", len(at), share=0.05) as advance,
    ):
        for pause_point in sequential:
            if trainable := at.get(pause_point):
                layers = observe_layers(
                    session, sequential, selection.smoothing, trainable.layers, trainable.tie, trainable.tie
                )
                if layers.statistics.count:
                    logs[trainable] = selection.modifier.smooth_scale(layers).log().nan_to_num(0.0, 0.0, 0.0)
                advance(1)
    return {trainable: log.to(session.lazy_weights.device).requires_grad_() for trainable, log in logs.items()}


def _train(
    session: Session, modifier: Quantizer, trainables: Sequence[_TrainedScale], logs: dict[_TrainedScale, Tensor]
) -> list[float]:
    """Have the modifier train the logarithms `logs` in place on the distillation loss, and return each step's loss."""
    lazy_weights, ranks = session.lazy_weights, session.ranks
    trainable_of = {session.plan.layers[name]: trainable for trainable in trainables for name in trainable.layers}
    rules = {layer: session.rule(layer) for layer in session.plan.weights if layer.modifier is modifier}
    batches = _small_batches(session.batches)

    def forward(module: nn.Module, layer: Layer, fake_quantize: FakeQuantize, x: Tensor) -> Tensor:
        weight = session.matrix(layer.name)
        trainable = trainable_of.get(layer)
        log_scale = (
            weight.new_zeros(layer.shape[1]) if trainable is None else trainable.tie(logs[trainable].exp()).log()
        )
        return linear(x, fake_quantize(log_scale, weight, rules[layer]), cast(Tensor | None, module.bias))

    def loss(step: int, fake_quantize: FakeQuantize) -> Tensor:
        batch = batches[(step * ranks.size + ranks.rank) % len(batches)]
        teacher = call(lazy_weights.model, batch, lazy_weights.device)
        with ExitStack() as stack, torch.enable_grad():
            for layer in rules:
                for module in dict.fromkeys(map(session.module, layer.names)):
                    override_forward(module, partial(forward, module, layer, fake_quantize), stack)
            return _distillation_loss(call(lazy_weights.model, batch, lazy_weights.device), teacher)

    losses = modifier.train(list(logs.values()), loss, ranks, session.progress)
    lazy_weights.evict()
    return losses


def _small_batches(batches: Sequence[Batch]) -> list[Batch]:
    """The batches cut into those of one training step. A batch with images or audio stays whole."""
    small = []
    for batch in batches:
        if not batch.keys() <= TEXT_KEYS:
            small.append(batch)
            continue
        rows, length = batch["input_ids"].shape
        size = max(_TOKENS_PER_STEP // max(length, 1), 1)
        for start in range(0, rows, size):
            small.append({key: tensor[start : start + size] for key, tensor in batch.items()})
    return small


def _distillation_loss(student: Any, teacher: Any) -> Tensor:
    """The KL divergence from the teacher's logits to the student's, or the mean squared error of other outputs.

    The teacher's distribution says far more per token than the next token as a label does.
    """
    if getattr(student, "logits", None) is None:
        return mse_loss(next(float_tensors(student)), next(float_tensors(teacher)))
    predicted, wanted = (output.logits.flatten(0, -2).log_softmax(-1) for output in (student, teacher))
    return kl_div(predicted, wanted, reduction="batchmean", log_target=True)
