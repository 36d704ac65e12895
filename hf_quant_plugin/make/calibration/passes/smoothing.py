"""The smoothing pass: find a modifier's smooth scale for each fold, and fold it into the weights."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Smoothing, Tie
from hf_quant_plugin.make.algorithms.observers import GridRule
from hf_quant_plugin.make.algorithms.statistics import InputStatistics
from hf_quant_plugin.make.calibration.engine.find_folds import Fold
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.folding import INEXACT, ScaleFolder
from hf_quant_plugin.make.data.batches import Batch, count_tokens
from hf_quant_plugin.make.recipes.plan import Selection
from hf_quant_plugin.make.sequential.sequential_pass import SequentialPass
from hf_quant_plugin.nn.linear import is_packable
from hf_quant_plugin.utils.wording import some

_IDLE = "Not smoothed, since no calibration token reached them"
#: A fold, and the balance layers from which its smooth scale is computed.
Choice = tuple[Fold, list[str]]


def choose_folds(session: Session, folder: ScaleFolder, selection: Selection) -> list[Choice]:
    """The folds that a modifier is to smooth, each with the balance layers from which its scale is computed.

    The recipe's mappings and ignore list narrow the exact folds that the data flow shows. A mapping without an exact
    fold is reported as a fallback, and a `RecipeError` is raised if no mapping has one.
    """
    modifier, smoothing, mapped = selection.modifier, selection.smoothing, selection.mapped
    trace = session.trace
    layers = {name for layer in session.plan.weights if not layer.tables for name in layer.names}
    if smoothing.layers == "own":
        layers = {name for name in layers if session.plan.layers[name].modifier is modifier}
    if mapped:
        outside = list(mapped)
    else:
        outside = [trace.names[norm] for reader, norm in trace.fed_by.items() if trace.names[reader] in layers]
    found = folder.find(dict.fromkeys(outside))
    ignored = selection.ignored
    choices = []
    paired = set()
    for fold in found:
        names = [name for name, module in folder.layers(fold).items() if is_packable(module)]
        listed = names if mapped is None else [name for name in names if name in mapped.get(fold.smooth_layer, ())]
        if listed:
            paired.add(fold.smooth_layer)
            skipped = ignored.issuperset(listed) and (mapped is None or fold.smooth_layer in ignored)
            if not skipped and (names := _balance_layers(session, selection, names, listed)):
                choices.append((fold, names))
    if mapped is not None:
        if not paired:
            raise RecipeError(
                f"{modifier.name}: no mapping can be folded without changing the model ({some(mapped)}). "
                "Leave mappings out, and those that are exact are found."
            )
        for smooth_layer in mapped.keys() - paired:
            session.fallbacks.add(smooth_layer, "Not smoothed, since no exact fold leads to the mapped layers")
    elif smoothing.prefer_norms:
        after_norms = [(fold, names) for fold, names in choices if fold.offset is not None]
        if after_norms:  # a post-norm model has none
            choices = after_norms
    if not choices and smoothing.layers != "own":
        session.fallbacks.add(modifier.name, "No layer can be smoothed exactly, so this had no effect")
    return choices


def _balance_layers(session: Session, selection: Selection, names: list[str], listed: list[str]) -> list[str]:
    """Those of a fold's layers `names` that the modifier sees, by `Smoothing.layers`. `listed` are the mapped ones.

    A recipe that quantizes no layer smooths them all.
    """
    layers = session.plan.layers
    if selection.smoothing.layers == "own":
        return [name for name in names if name in layers and layers[name].modifier is selection.modifier]
    if selection.smoothing.layers == "quantized":
        return [name for name in names if name in layers or not layers]
    if selection.mapped or not layers or any(name in layers for name in listed):
        return listed
    return []


def limit_batches(batches: list[Batch], smoothing: Smoothing) -> list[Batch]:
    """The batches that a modifier's `max_tokens` and `max_rows` leave for it to calibrate on."""
    if smoothing.max_tokens:
        # A batch without token ids, such as one of images, counts as 256 tokens.
        stride = max(sum(count_tokens(batch) or 256 for batch in batches) // smoothing.max_tokens, 1)
        # Batches with the same keys are thinned together, so that every kind of input stays.
        kinds = itertools.groupby(sorted(batches, key=sorted), key=sorted)
        batches = [batch for _, kind in kinds for batch in list(kind)[::stride]]
    if not smoothing.max_rows:
        return batches
    starts = itertools.accumulate((len(next(iter(batch.values()))) for batch in batches), initial=0)
    return [batch for batch, start in zip(batches, starts, strict=False) if start < smoothing.max_rows]


def observe_layers(
    session: Session, sequential: SequentialPass, smoothing: Smoothing, names: Sequence[str], tie: Tie, storable: Tie
) -> BalanceLayers:
    """What `Modifier.smooth_scale` gets: the named layers, with the statistics of the present pause point's input.

    A layer that the recipe does not quantize is taken to be W4A16.
    """
    weights = [session.matrix(name) for name in names]
    layers = [session.plan.layers.get(name) for name in names]
    statistics = InputStatistics(weights[0].shape[1], session.lazy_weights.device, {"channels", *smoothing.statistics})
    for x in sequential.inputs():
        statistics.add(x)
    statistics.reduce(session.ranks)
    rules = [session.rule(layer) if layer else GridRule(PRESETS["W4A16"].weights, torch.float32) for layer in layers]
    inputs = next(filter(None, (layer.scheme.input_activations for layer in layers if layer)), None)
    return BalanceLayers(weights, rules, statistics, inputs, tie, storable, session.ranks)


def smooth(session: Session, folder: ScaleFolder, selection: Selection, prefix: str) -> None:
    """Find the smooth scales of one modifier, and fold them into the weights.

    `prefix` keeps this modifier's entries in the resume state apart from those of others.
    """
    smoothing = selection.smoothing
    resume_state = session.resume_state
    at: dict[nn.Module, list[Choice]] = {}
    for choice in choose_folds(session, folder, selection):
        at.setdefault(session.module(choice[0].balance_layers[0]), []).append(choice)
    done = all(prefix + fold.smooth_layer in resume_state for choices in at.values() for fold, _ in choices)
    batches = [] if done else limit_batches(session.batches, smoothing)
    pending: list[tuple[Fold, ResumeEntry | None]] = []
    title = "Balancing" if smoothing.layers == "own" else selection.modifier.title
    with session.sequential(at, batches) as sequential, session.progress.stage(title, len(at)) as advance:
        for pause_point in sequential:
            # Batches are between blocks here, so a weight can change without any of them seeing half of a fold.
            if pause_point in session.trace.blocks:
                _apply_folds(session, folder, prefix, pending)
            for fold, names in at.get(pause_point, ()):
                known = prefix + fold.smooth_layer in resume_state
                pending.append((fold, None if known else _find_scale(folder, sequential, selection, fold, names)))
            if pause_point in at:
                advance(1)
    _apply_folds(session, folder, prefix, pending)


def _find_scale(
    folder: ScaleFolder, sequential: SequentialPass, selection: Selection, fold: Fold, names: list[str]
) -> ResumeEntry:
    """The resume entry with the modifier's smooth scale for one fold, or with none if no token reached the fold."""
    ties = partial(folder.tie, fold), partial(folder.storable, fold)
    layers = observe_layers(folder.session, sequential, selection.smoothing, names, *ties)
    if not layers.statistics.count:  # a modifier's own idle layers are reported by the quantization pass
        return ResumeEntry(info={"fallbacks": [] if selection.smoothing.layers == "own" else [_IDLE]})
    peaks = torch.maximum(-layers.statistics.low, layers.statistics.high)
    smooth_scale, reasons = folder.limit(fold, selection.modifier.smooth_scale(layers), peaks)
    return ResumeEntry({"scale": smooth_scale}, {"fallbacks": reasons})


def _apply_folds(
    session: Session, folder: ScaleFolder, prefix: str, pending: list[tuple[Fold, ResumeEntry | None]]
) -> None:
    """Fold a block's `pending` smooth scales into the weights, commit them to the resume state, and empty the list.

    A fold whose entry is None was recorded by an interrupted run, and is read from the resume state.
    """
    for fold, solved in pending:
        entry = session.resume_state.get(prefix + fold.smooth_layer) if solved is None else solved
        if entry.tensors and not folder.apply(fold, entry.tensors["scale"], checked=solved is None):
            entry = ResumeEntry(info={"fallbacks": [INEXACT]})
        if solved is not None:
            session.resume_state.put(prefix + fold.smooth_layer, entry)
        session.fallbacks.add(fold.smooth_layer, *entry.info["fallbacks"])
    pending.clear()
    session.resume_state.commit()
    session.lazy_weights.evict()
