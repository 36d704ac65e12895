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
    """The edit of a layer's weight that multiplies its input columns by a `[K]` smooth scale."""
    return partial(_times, smooth_scale[:, None] if is_conv1d(module) else smooth_scale)


def _times(factor: Tensor, tensor: Tensor) -> Tensor:
    return tensor * factor.to(tensor.device)


class ScaleFolder:
    """The finder of a session's folds, which also folds smooth scales into the weights and records them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.lazy_weights = session.lazy_weights
        self.trace = session.trace
        #: The scales folded so far, for the checkpoint's fold record.
        self.applied: list[FoldedScale] = []
        #: The folds of each kind of block or expert, by the names, classes and shapes of its modules.
        self._by_form: dict[Any, list[Fold]] = {}

    def find(self, outside: Iterable[str]) -> list[Fold]:
        """The folds in all blocks and experts, and those of the smooth layers in `outside` that are in no block."""
        folds = []
        for scope, replay in self.trace.replays.items():
            if name := self.trace.names[scope]:
                # Blocks that are built alike are searched once. Each fold is checked when it is applied.
                form = tuple((n, type(m), *(p.shape for p in m.parameters(False))) for n, m in own_modules(scope))
                if not self._by_form.get(form):
                    self._by_form[form] = find_folds(replay)
                    self.lazy_weights.evict()
                folds += [fold.under(f"{name}.") for fold in self._by_form[form]]
        if outside := [name for name in outside if len(self._enclosing_scopes(name)) == 1]:
            with evicting(self.lazy_weights, self.trace.blocks):
                folds += find_folds(self.trace.replays[self.lazy_weights.model], outside)
        self.lazy_weights.evict()
        return folds

    def layers(self, fold: Fold) -> dict[str, nn.Module]:
        """The modules whose columns a fold's scale multiplies, by name, with the layers of each expert listed."""
        found = (weighted_layers(name, self.session.module(name)) for name in fold.balance_layers)
        return {name: module for layers in found for name, module in layers.items()}

    def tie(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        """The nearest `[K]` smooth scale that can be folded.

        Columns that one channel of the smooth layer feeds all get the geometric mean of their scales.
        """
        return self._per_channel(fold, smooth_scale)[fold.channels.to(smooth_scale.device)]

    def _per_channel(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        """The divisor for each output channel of the smooth layer: the geometric mean of its columns' smooth scales."""
        smooth_layer = self.session.module(fold.smooth_layer)
        channels = fold.channels.to(smooth_scale.device)
        shape = self.lazy_weights.slot(smooth_layer).original.shape
        logs = smooth_scale.new_zeros(shape[-1 if is_conv1d(smooth_layer) else 0])
        return logs.scatter_reduce_(0, channels, smooth_scale.log(), "mean", include_self=False).exp()

    def _enclosing_scopes(self, name: str) -> list[nn.Module]:
        """The modules around the named one that can be replayed, from the outside in: the model, a block, an expert."""
        modules = (self.session.module(ancestor) for ancestor in ancestors(name.rpartition(".")[0]))
        return [self.lazy_weights.model, *reversed([module for module in modules if module in self.trace.replays])]

    def limit(self, fold: Fold, smooth_scale: Tensor, peak_input: Tensor | None = None) -> tuple[Tensor, list[str]]:
        """The `[K]` smooth scale limited to what is safe to fold, and the fallbacks to report for that.

        In a float16 model, neither the weights on both sides nor the inputs, whose `[K]` largest magnitudes are
        `peak_input`, may overflow.
        """
        # Dead channels give 0, infinity or NaN.
        smooth_scale = torch.where(smooth_scale.isfinite() & (smooth_scale > 0), smooth_scale, 1.0).clamp(1e-5, 1e5)
        smooth_layer = self.session.module(fold.smooth_layer)
        if self.lazy_weights.slot(smooth_layer).original.dtype != torch.float16:
            return smooth_scale, []
        # These are the largest magnitudes that each column's scale divides, and that it multiplies.
        magnitudes = self.session.matrix(fold.smooth_layer).abs()
        divided = (magnitudes if magnitudes.dim() == 1 else magnitudes.amax(1))[fold.channels]
        if peak_input is not None:
            divided = torch.maximum(divided, peak_input)
        multiplied = torch.stack([self.session.matrix(name).abs().amax(0) for name in self.layers(fold)]).amax(0)
        # The fixed bounds keep small weights out of float16's subnormal range.
        low = (divided / _FLOAT16_ROOM).clamp(2**-10, 1)
        high = (_FLOAT16_ROOM / multiplied).clamp(1, 2**10)
        limited = smooth_scale.clamp(low, high)
        return limited, [] if torch.equal(limited, smooth_scale) else [_CLAMPED]

    def storable(self, fold: Fold, smooth_scale: Tensor) -> Tensor:
        """The `[K]` scale that folding `smooth_scale` would really apply, once a norm's weight is rounded to its dtype.

        A search scores this one, since it is what will be stored.
        """
        divisor = self._per_channel(fold, smooth_scale)
        if fold.offset is not None:
            _, divisor = self._divide_norm(fold, divisor, cast=True)
        return divisor[fold.channels]

    def _divide_norm(self, fold: Fold, divisor: Tensor, cast: bool) -> tuple[Tensor, Tensor]:
        """A norm's weight after its output is divided by `divisor`, and the divisor that this weight really implies.

        With `cast`, the weight is rounded to its stored dtype. For a norm that multiplies by `1 + w`, the implied
        divisor can then be far from the one asked for.
        """
        smooth_layer = self.session.module(fold.smooth_layer)
        offset = 0.0 if fold.offset is None else fold.offset
        old = self.lazy_weights.get(smooth_layer)
        new = (old + offset) / divisor - offset
        if cast:
            new = new.to(self.lazy_weights.slot(smooth_layer).original.dtype).float()
        implied = (old + offset) / (new + offset)
        usable = implied.isfinite() & (implied > 0)
        return torch.where(usable, new, old), torch.where(usable, implied, 1.0)

    def _edits(self, fold: Fold, smooth_scale: Tensor, cast: bool) -> tuple[dict[Slot, Edit], Tensor]:
        """The edits of weights that fold a smooth scale in, and the divisor of each of the smooth layer's channels."""
        lazy_weights = self.lazy_weights
        smooth_layer = self.session.module(fold.smooth_layer)
        divisor = self._per_channel(fold, smooth_scale.to(lazy_weights.device))
        if fold.offset is None:
            edit: Edit = partial(_times, 1 / (divisor if is_conv1d(smooth_layer) else divisor[:, None]))
        else:
            new, divisor = self._divide_norm(fold, divisor, cast)
            edit = new.to  # this returns the new weight, on the old one's device
        edits = {lazy_weights.slot(smooth_layer): edit}
        if smooth_layer._parameters.get("bias") is not None:
            edits[lazy_weights.slot(smooth_layer, "bias")] = partial(_times, 1 / divisor)
        columns = divisor[fold.channels]
        return edits | {lazy_weights.slot(m): scale_columns(m, columns) for m in self.layers(fold).values()}, divisor

    def apply(self, fold: Fold, smooth_scale: Tensor, checked: bool = False) -> bool:
        """Fold a `[K]` smooth scale into the weights unless that changes a block's output, and return whether it was.

        `checked` says that the fold is known to be exact, so that no block has to be replayed.
        """
        edits, divisor = self._edits(fold, smooth_scale, cast=True)
        if checked:
            for slot, edit in edits.items():
                self.lazy_weights.edit(slot, edit)
        elif not self._try_edits(fold, edits, keep=True):
            return False
        smooth_layers = self._holder_names([self.session.module(fold.smooth_layer)])
        balance_layers = self._holder_names(self.layers(fold).values())
        rows = divisor.cpu()
        self.applied.append(FoldedScale(smooth_layers, fold.offset, balance_layers, rows, rows[fold.channels]))
        return True

    def _holder_names(self, modules: Iterable[nn.Module]) -> list[str]:
        """The names of all modules that hold the weight of one of these, including those that share it."""
        slots = dict.fromkeys(map(self.lazy_weights.slot, modules))
        return [self.trace.names[module] for slot in slots for module, _ in slot.owners]

    def is_exact(self, fold: Fold) -> bool:
        """Whether folding a scale here leaves the output as it is. This is tested with large factors, and undone."""
        smooth_scale = 1 / probing_factors(len(fold.channels), self.lazy_weights.device)
        return self._try_edits(fold, self._edits(fold, smooth_scale, cast=False)[0], keep=False)

    def _try_edits(self, fold: Fold, edits: dict[Slot, Edit], keep: bool) -> bool:
        """Make a fold's edits to the weights, and return whether the model's output stays the same.

        The edits are undone unless it does and `keep` is set.
        """
        # A weight that another block shares changes that block too.
        holders = [module for slot in edits for module, _ in slot.owners]
        depth = len(self._enclosing_scopes(fold.smooth_layer))
        scopes = list(dict.fromkeys(self._enclosing_scopes(self.trace.names[module])[:depth][-1] for module in holders))
        slots = map(self.lazy_weights.slot, self.layers(fold).values())
        balance_layers = [module for slot in slots for module, _ in slot.owners]
        before = self._replay_outputs(scopes, balance_layers)
        for slot, edit in edits.items():
            self.lazy_weights.edit(slot, edit)
        exact = distance(self._replay_outputs(scopes, balance_layers), before) < TOLERANCE
        if not (exact and keep):
            for slot in edits:
                self.lazy_weights.undo_edit(slot)
        return exact

    def _replay_outputs(self, scopes: Sequence[nn.Module], balance_layers: Sequence[nn.Module]) -> list[Tensor]:
        """The outputs of replaying each of `scopes`, and those of the balance layers on the way.

        The balance layers' own outputs are included, since a residual stream can drown their error.
        """
        seen: list[Tensor] = []
        blocks = self.trace.blocks if self.lazy_weights.model in scopes else ()
        recording = on_exit(balance_layers, lambda _, __, output: seen.append(next(float_tensors(output)).clone()))
        with recording, evicting(self.lazy_weights, blocks):
            for scope in scopes:
                seen += self.trace.replays[scope]()
        return seen

    def check_model(self) -> float:
        """The relative distance by which all folds together have moved the model's output. Too large a one raises.

        The session's trace must be that of the model before smoothing.
        """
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
