"""The pass that finds a scale for each fold: SmoothQuant, AWQ, and the balancing that Realign and TEQ start from."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hf_quant_plugin.algorithms.awq import Tie, awq_scale
from hf_quant_plugin.algorithms.equalize import equalizing_scale
from hf_quant_plugin.algorithms.observers import GridRule
from hf_quant_plugin.algorithms.smoothquant import smoothquant_scale
from hf_quant_plugin.calibration.engine.resume import Entry
from hf_quant_plugin.calibration.engine.sequential import SequentialPass
from hf_quant_plugin.calibration.engine.session import Session
from hf_quant_plugin.calibration.passes.folding import INEXACT, ScaleFolder
from hf_quant_plugin.calibration.passes.moments import Moments, usable_tokens
from hf_quant_plugin.data.batches import Batch, count_tokens
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.modeling.folds import Fold
from hf_quant_plugin.nn.linear import is_packable
from hf_quant_plugin.recipes.modifiers import Awq, Modifier, Realign, Smoothing, SmoothQuant
from hf_quant_plugin.recipes.plan import Selection
from hf_quant_plugin.utils.text import some

_IDLE = "Not smoothed, since no calibration token reached them"
#: Balancing needs only the size of each channel, which this many tokens show.
_BALANCING_TOKENS = 2048

#: A fold, and the layers that have a say in its scale.
Choice = tuple[Fold, list[str]]


def choose_folds(session: Session, folder: ScaleFolder, selection: Selection) -> list[Choice]:
    modifier, mapped, trace = selection.modifier, selection.mapped, session.trace
    outside = mapped or [trace.names[n] for m, n in trace.fed_by.items() if trace.names[m] in session.plan.layers]
    found = folder.find(dict.fromkeys(outside))
    choices, paired = [], set()
    for fold in found:
        names = [name for name, module in folder.layers(fold).items() if is_packable(module)]
        listed = names if mapped is None else [name for name in names if name in mapped.get(fold.producer, ())]
        if listed:
            paired.add(fold.producer)
        if voters := _voters(session, selection, fold, listed if isinstance(modifier, SmoothQuant) else names, listed):
            choices.append((fold, voters))
    if mapped is not None:
        if not paired:
            raise RecipeError(
                f"{modifier.name}: no mapping can be folded without changing the model ({some(mapped)}). "
                "Leave mappings out, and those that are exact are found."
            )
        for producer in mapped.keys() - paired:
            session.fallbacks.add(producer, "Not smoothed, since no exact fold leads to the mapped layers")
    elif isinstance(modifier, SmoothQuant):  # the paper smooths after norms; a post-norm model has no such fold
        choices = [choice for choice in choices if choice[0].offset is not None] or choices
    if not choices and isinstance(modifier, Smoothing):
        session.fallbacks.add(modifier.name, "No layer can be smoothed exactly, so this had no effect")
    return choices


def _voters(session: Session, selection: Selection, fold: Fold, names: list[str], listed: list[str]) -> list[str]:
    modifier, layers = selection.modifier, session.plan.layers
    if not listed or (
        selection.ignored.issuperset(listed) and (selection.mapped is None or fold.producer in selection.ignored)
    ):
        return []
    if not isinstance(modifier, Smoothing):
        return [name for name in names if name in layers and layers[name].modifier is modifier]
    quantized = [name for name in names if name in layers or not layers]
    return names if isinstance(modifier, SmoothQuant) and (quantized or selection.mapped) else quantized


def few_batches(batches: Sequence[Batch]) -> list[Batch]:
    """Spread over the data, and with every kind of input."""
    total = sum(count_tokens(batch) or 256 for batch in batches)
    kinds = itertools.groupby(sorted(batches, key=sorted), key=sorted)
    return [batch for _, kind in kinds for batch in list(kind)[:: max(total // _BALANCING_TOKENS, 1)]]


def balancing_sample(session: Session, sequential: SequentialPass) -> Tensor:
    """The usable `[tokens, K]` inputs that all ranks have at this stop."""
    parts = session.ranks.gather([x.clone() for x in sequential.inputs()])
    rows = [x if (usable := usable_tokens(x)) is None else x[usable] for part in parts for x in part]
    return torch.cat(rows) if rows else torch.empty(0)


def balancing_scale(session: Session, sample: Tensor, names: Sequence[str], tie: Tie) -> Tensor:
    """The scale that Realign folds, and that TEQ trains from."""
    layers = [session.plan.layers[name] for name in names]
    inputs = next(filter(None, (layer.scheme.input_activations for layer in layers)), None)
    weights, compensated = [session.matrix(name) for name in names], isinstance(layers[0].modifier, Realign)
    share, args = slice(session.ranks.rank, None, session.ranks.size), layers[0].scheme.weights
    return equalizing_scale(weights, args, inputs, sample, tie, compensated, share, session.ranks.sum_)


def smooth(session: Session, folder: ScaleFolder, selection: Selection, prefix: str) -> None:
    """Find and fold the scales of one modifier. `prefix` keeps its journal entries apart."""
    modifier, resume_state = selection.modifier, session.resume_state
    at: dict[nn.Module, list[Choice]] = {}
    for choice in choose_folds(session, folder, selection):
        at.setdefault(session.module(choice[0].readers[0]), []).append(choice)
    batches = few_batches(session.batches) if isinstance(modifier, Realign) else session.batches
    if isinstance(modifier, SmoothQuant) and modifier.num_calibration_steps:
        ends = itertools.accumulate((len(next(iter(batch.values()))) for batch in batches), initial=0)
        batches = [batch for batch, start in zip(batches, ends, strict=False) if start < modifier.num_calibration_steps]
    if all(prefix + fold.producer in resume_state for choices in at.values() for fold, _ in choices):
        batches = []
    pending: list[tuple[Fold, Entry | None]] = []
    title = "Balancing" if isinstance(modifier, Realign) else modifier.name.removesuffix("Modifier")
    with session.sequential(at, batches) as sequential, session.progress.stage(title, len(at)) as advance:
        for pause_point in sequential:
            # Batches are between blocks here, so a weight can change without any of them seeing half of a fold.
            if pause_point in session.trace.blocks:
                _settle(session, folder, prefix, pending)
            for fold, names in at.get(pause_point, ()):
                known = prefix + fold.producer in resume_state
                pending.append((fold, None if known else _solve(session, folder, sequential, modifier, fold, names)))
            advance(pause_point in at)
    _settle(session, folder, prefix, pending)


def _solve(
    session: Session, folder: ScaleFolder, sequential: SequentialPass, modifier: Modifier, fold: Fold, names: list[str]
) -> Entry:
    if isinstance(modifier, Smoothing):
        moments = Moments(len(fold.channels), session.lazy_weights.device, isinstance(modifier, Awq), channels=True)
        for x in sequential.inputs():
            moments.add(x)
        moments.reduce(session.ranks)
        if not moments.count:
            return Entry(info={"fallbacks": [_IDLE]})
        scale, peaks = (
            _published_scale(session, modifier, names, moments, partial(folder.storable, fold)),
            moments.peaks,
        )
    elif len(sample := balancing_sample(session, sequential)):
        scale, peaks = balancing_scale(session, sample, names, partial(folder.tie, fold)), sample.abs().amax(0)
    else:
        return Entry(info={"fallbacks": []})
    scale, reasons = folder.limit(fold, scale, peaks)
    return Entry({"scale": scale}, {"fallbacks": reasons})


def _published_scale(session: Session, modifier: Smoothing, names: list[str], moments: Moments, tie: Tie) -> Tensor:
    weights = [session.matrix(name) for name in names]
    if isinstance(modifier, SmoothQuant):
        logarithmic = modifier.algorithm == "log_equalization"
        return smoothquant_scale(moments.high - moments.low, weights, modifier.smoothing_strength, logarithmic)
    assert isinstance(modifier, Awq)
    rules, mean = _rules(session, names), moments.magnitude / moments.count
    return awq_scale(weights, rules, mean, moments.hessian, tie, modifier.n_grid, modifier.duo_scaling)


def _rules(session: Session, names: Iterable[str]) -> list[GridRule]:
    layers, default = session.plan.layers, GridRule(PRESETS["W4A16"].weights, torch.float32)
    return [session.rule(layers[name]) if name in layers else default for name in names]


def _settle(session: Session, folder: ScaleFolder, prefix: str, pending: list[tuple[Fold, Entry | None]]) -> None:
    """Apply a block's folds, and record them. None stands for one that an interrupted run has recorded."""
    for fold, solved in pending:
        entry = solved or session.resume_state.get(prefix + fold.producer)
        if entry.tensors and not folder.apply(fold, entry.tensors["scale"], checked=solved is None):
            entry = Entry(info={"fallbacks": [INEXACT]})
        if solved:
            session.resume_state.put(prefix + fold.producer, entry)
        session.fallbacks.add(fold.producer, *entry.info["fallbacks"])
    pending.clear()
    session.resume_state.commit()
    session.lazy_weights.evict()
