"""Folding smooth scales into weights, and checking on real activations that nothing changed."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.fold_record import FoldedScale
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.calibration.engine.find_folds import (
    TOLERANCE,
    Fold,
    find_folds,
    own_modules,
    probing_factors,
    weighted_layers,
)
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.engine.trace import main_output
from hf_quant_plugin.make.sequential.lazy_weights import Edit, Slot, evicting
from hf_quant_plugin.make.sequential.replay import distance, float_tensors, on_exit
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.nn.linear import is_conv1d

INEXACT = "Not smoothed, since the model's output would change"
_CLAMPED = "The smoothing scale was limited, since float16 would overflow"
#: Half of float16's largest value.
_FLOAT16_ROOM = 32_000.0


def scale_columns(module: nn.Module, smooth_scale: Tensor) -> Edit:
    return partial(_times, smooth_scale[:, None] if is_conv1d(module) else smooth_scale)


def _times(factor: Tensor, tensor: Tensor) -> Tensor:
    return tensor * factor.to(tensor.device)


class ScaleFolder:
    """Finds and applies the folds of a session's model."""

    def __init__(self, session: Session) -> None:
        self.session, self.lazy_weights, self.trace = session, session.lazy_weights, session.trace
        self.applied: list[FoldedScale] = []
        self._by_form: dict[Any, list[Fold]] = {}

    def find(self, outside: Iterable[str]) -> list[Fold]:
        """The folds in all blocks and experts, and those of the named smooth layers outside them."""
        folds = []
        for scope, replay in self.trace.replays.items():
            if name := self.trace.names[scope]:
                # Blocks that are built alike are searched once. Each fold is checked when it is applied.
                form = tuple((n, type(m), *(p.shape for p in m.parameters(False))) for n, m in own_modules(scope))
                if not self._by_form.get(form):
                    self._by_form[form] = find_folds(replay)
                    self.lazy_weights.evict()
                folds += [fold.under(f"{name}.") for fold in self._by_form[form]]
        if outside := [name for name in outside if len(self._scopes(name)) == 1]:
            with evicting(self.lazy_weights, self.trace.blocks):
                folds += find_folds(self.trace.replays[self.lazy_weights.model], outside)
        self.lazy_weights.evict()
        return folds

    def layers(self, fold: Fold) -> dict[str, nn.Module]:
        """Every module whose weight takes the scale."""
        found = (weighted_layers(name, self.session.module(name)) for name in fold.balance_layers)
        return {name: module for layers in found for name, module in layers.items()}

    def tie(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        """Give the columns that one channel of the smooth layer feeds the geometric mean of their scales."""
        return self._per_channel(fold, smooth_scale)[fold.channels.to(smooth_scale.device)]

    def _per_channel(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        smooth_layer, channels = self.session.module(fold.smooth_layer), fold.channels.to(smooth_scale.device)
        logs = smooth_scale.new_zeros(smooth_layer.weight.shape[-1 if is_conv1d(smooth_layer) else 0])
        return logs.scatter_reduce_(0, channels, smooth_scale.log(), "mean", include_self=False).exp()

    def _scopes(self, name: str) -> list[nn.Module]:
        """What can be replayed around a module, from the outside in: the model, a block, an expert."""
        modules = (self.session.module(ancestor) for ancestor in ancestors(name.rpartition(".")[0]))
        return [self.lazy_weights.model, *reversed([module for module in modules if module in self.trace.replays])]

    def limit(self, fold: Fold, smooth_scale: Tensor, peak_input: Tensor | None = None) -> tuple[Tensor, list[str]]:
        """A `[K]` smooth scale that is safe to fold, and the reasons for any change that matters."""
        # Dead channels give 0, infinity or NaN.
        smooth_scale = torch.where(smooth_scale.isfinite() & (smooth_scale > 0), smooth_scale, 1.0).clamp(1e-5, 1e5)
        smooth_layer = self.session.module(fold.smooth_layer)
        if self.lazy_weights.slot(smooth_layer).original.dtype != torch.float16:
            return smooth_scale, []
        made = self.session.matrix(fold.smooth_layer).abs()
        least = (made if made.dim() == 1 else made.amax(1))[fold.channels]
        least = least if peak_input is None else torch.maximum(least, peak_input)
        read = torch.stack([self.session.matrix(name).abs().amax(0) for name in self.layers(fold)]).amax(0)
        # The fixed bounds keep small weights out of float16's subnormal range.
        low, high = (least / _FLOAT16_ROOM).clamp(2**-10, 1), (_FLOAT16_ROOM / read).clamp(1, 2**10)
        limited = smooth_scale.clamp(low, high)
        return limited, [] if torch.equal(limited, smooth_scale) else [_CLAMPED]

    def storable(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        """The `[K]` smooth scale that folding this one really applies, so that a search scores what will be stored."""
        divisor = self._per_channel(fold, smooth_scale)
        return (divisor if fold.offset is None else self._divide_norm(fold, divisor, True)[1])[fold.channels]

    def _divide_norm(self, fold: Fold, divisor: Tensor, cast: bool) -> tuple[Tensor, Tensor]:
        """The norm's new weight, and the divisor that it implies once stored, which for `1 + w` can be far off."""
        smooth_layer, offset = self.session.module(fold.smooth_layer), fold.offset or 0.0
        old = self.lazy_weights.get(smooth_layer)
        new = (old + offset) / divisor - offset
        new = new.to(self.lazy_weights.slot(smooth_layer).original.dtype).float() if cast else new
        implied = (old + offset) / (new + offset)
        usable = implied.isfinite() & (implied > 0)
        return torch.where(usable, new, old), torch.where(usable, implied, 1.0)

    def _edits(self, fold: Fold, smooth_scale: Tensor, cast: bool) -> tuple[dict[Slot, Edit], Tensor]:
        """The edits, and what they divide each channel of the smooth layer by."""
        lazy_weights, smooth_layer = self.lazy_weights, self.session.module(fold.smooth_layer)
        divisor = self._per_channel(fold, smooth_scale.to(lazy_weights.device))
        if fold.offset is None:
            edit: Edit = partial(_times, 1 / (divisor if is_conv1d(smooth_layer) else divisor[:, None]))
        else:
            new, divisor = self._divide_norm(fold, divisor, cast)
            edit = new.to  # the new weight, on the old one's device
        edits = {lazy_weights.slot(smooth_layer): edit}
        if smooth_layer._parameters.get("bias") is not None:
            edits[lazy_weights.slot(smooth_layer, "bias")] = partial(_times, 1 / divisor)
        columns = divisor[fold.channels]
        return edits | {lazy_weights.slot(m): scale_columns(m, columns) for m in self.layers(fold).values()}, divisor

    def apply(self, fold: Fold, smooth_scale: Tensor, checked: bool = False) -> bool:
        """Fold a `[K]` smooth scale in, unless that changes a block's output. `checked`: it is known to be exact."""
        edits, divisor = self._edits(fold, smooth_scale, cast=True)
        for slot, edit in edits.items() if checked else ():
            self.lazy_weights.edit(slot, edit)
        exact = checked or self._try(fold, edits, keep=True)
        if exact:
            smooth_layers, rows = self._holders([self.session.module(fold.smooth_layer)]), divisor.cpu()
            balance_layers = self._holders(self.layers(fold).values())
            self.applied.append(FoldedScale(smooth_layers, fold.offset, balance_layers, rows, rows[fold.channels]))
        return exact

    def _holders(self, modules: Iterable[nn.Module]) -> list[str]:
        slots = dict.fromkeys(map(self.lazy_weights.slot, modules))
        return [self.trace.names[module] for slot in slots for module, _ in slot.owners]

    def is_exact(self, fold: Fold) -> bool:
        smooth_scale = 1 / probing_factors(len(fold.channels), self.lazy_weights.device)
        return self._try(fold, self._edits(fold, smooth_scale, cast=False)[0], keep=False)

    def _try(self, fold: Fold, edits: dict[Slot, Edit], keep: bool) -> bool:
        # A weight that another block shares changes that block too.
        holders = [module for slot in edits for module, _ in slot.owners]
        depth = len(self._scopes(fold.smooth_layer))
        scopes = list(dict.fromkeys(self._scopes(self.trace.names[module])[:depth][-1] for module in holders))
        slots = map(self.lazy_weights.slot, self.layers(fold).values())
        balance_layers = [module for slot in slots for module, _ in slot.owners]
        before = self._observe(scopes, balance_layers)
        for slot, edit in edits.items():
            self.lazy_weights.edit(slot, edit)
        exact = distance(self._observe(scopes, balance_layers), before) < TOLERANCE
        if not (exact and keep):
            for slot in edits:
                self.lazy_weights.undo_edit(slot)
        return exact

    def _observe(self, scopes: Sequence[nn.Module], balance_layers: Sequence[nn.Module]) -> list[Tensor]:
        """The balance layers' own outputs are included, since a residual stream can drown their error."""
        seen: list[Tensor] = []
        blocks = self.trace.blocks if self.lazy_weights.model in scopes else ()
        recording = on_exit(balance_layers, lambda _, __, output: seen.append(next(float_tensors(output)).clone()))
        with recording, evicting(self.lazy_weights, blocks):
            for scope in scopes:
                seen += self.trace.replays[scope]()
        return seen

    def check_model(self) -> float:
        """How far all folds together have moved the model's output. The trace must be of the unsmoothed model."""
        with evicting(self.lazy_weights, self.trace.blocks):
            outputs = [main_output(self.lazy_weights, probe) for probe in self.trace.probes]
        self.lazy_weights.evict()
        # Each fold was exact in its block, so this only fails if something outside the blocks reads their insides.
        if (error := distance(outputs, self.trace.outputs)) > 10 * TOLERANCE:
            raise HfQuantError(
                f"Smoothing would change the model's output by {error:.1e}, so nothing was changed. Give mappings "
                "that name fewer layers, or quantize without smoothing (--no-fold)."
            )
        return error
