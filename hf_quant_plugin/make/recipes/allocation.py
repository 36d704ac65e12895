"""A size target: choose each layer's grid so that the weights fit, with the least predicted loss.

Layers that servers fuse choose together. The choice is a multiple-choice knapsack, and becomes an ordinary recipe.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

import torch
from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import stored_bytes
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes import choices, preset_adaptation
from hf_quant_plugin.make.recipes.plan import FusedSet, Losses, Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.modeling.blocks import matrix, packable_linears
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.utils.wording import size_text, some
from hf_quant_plugin.write.runtimes import size_grids
from hf_quant_plugin.write.runtimes.vllm.layers import ServedLayer, layer_refusals, served_sets

#: The knapsack counts the spare bytes in this many steps.
_STEPS = 1 << 16


@dataclass(frozen=True)
class _Option:
    """A grid for each of some fused sets. Those that it does not list stay dense."""

    grids: tuple[tuple[FusedSet, QuantArgs], ...]
    bytes: int


def knapsack(sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], budget: int) -> list[int]:
    """For each item, the option to take, such that the sizes add up to at most `budget` and the losses to least.

    The smallest options must fit. Sizes are rounded up to `1 / _STEPS` of what those leave.
    """
    spare = budget - sum(map(min, sizes))
    step = max(-(-spare // _STEPS), 1)
    least, taken = torch.zeros(spare // step + 1, dtype=torch.float64), []
    widths = [[-(-(size - min(own)) // step) for size in own] for own in sizes]
    for own, costs in zip(widths, losses, strict=True):
        table = least.new_full((len(own), len(least)), torch.inf)
        for row, width, loss in zip(table, own, costs, strict=True):
            row[width:] = least[: max(len(least) - width, 0)] + loss
        least, best = table.min(0)
        taken.append(best.short())
    room, chosen = len(least) - 1, []
    for own, best in zip(reversed(widths), reversed(taken), strict=True):
        chosen.append(int(best[room]))
        room -= own[chosen[-1]]
    return chosen[::-1]


class Allocation:
    """`file_bytes` gives the size of a plan's weight files, and `finish` gets the plan that is chosen."""

    def __init__(
        self, model: nn.Module, options: Options, file_bytes: Callable[[Plan], int], finish: Callable[[Plan], Plan]
    ) -> None:
        self.model, self.options, self.file_bytes, self.finish = model, options, file_bytes, finish
        self.count = sum(parameter.numel() for parameter in model.parameters())
        self.size: int = options.size or math.floor((options.bits or 0) * self.count / 8)
        self.fallbacks: list[str] = []
        ignored = choices.ignored_layers(model, options.ignore or ())
        self.vocabulary = choices.Vocabulary.of(model, options.runtime, ignored)
        if options.embedding_bits and not self.vocabulary.shared:
            raise choices.nothing_to_pack(model, options.runtime)
        self.items = [self._options_of([fused]) for fused in self._block_sets(set(ignored))]
        self.items += map(self._vocabulary_options, self.vocabulary.shared)
        if not self.items:
            raise RecipeError(f"{type(model).__name__} has no layer left to quantize. Shorten --ignore.")
        self.sets = list(dict.fromkeys(fused for item in self.items for o in item for fused, _ in o.grids))
        smallest = [min(item, key=lambda option: option.bytes) for item in self.items]
        self._smallest, least = smallest, file_bytes(self._plan(smallest))
        #: What the files hold besides the layers to choose for.
        self._fixed = least - sum(option.bytes for option in smallest)
        if least > self.size:
            raise self._too_small(least)

    def _too_small(self, least: int) -> RecipeError:
        unit = 10 ** max(len(str(least)) - 3, 0)
        limits = [flag for flag in ("runtime", "ignore", "embedding_bits", "group_size") if getattr(self.options, flag)]
        flags = " or ".join(f"--{flag.replace('_', '-')}" for flag in limits)
        return RecipeError(
            f"The weights cannot fit in {size_text(self.size)}. The smallest that can be reached is "
            f"--size {size_text(math.ceil(least / unit) * unit)} (--bits {math.ceil(800 * least / self.count) / 100}), "
            f"at which a model loses much. Ask for more{f', or leave out {flags}' if flags else ''}."
        )

    def _weight(self, name: str) -> torch.Tensor:
        return matrix(self.model.get_submodule(name))

    def _block_sets(self, ignored: set[str]) -> list[FusedSet]:
        linears, model_type, runtime = packable_linears(self.model), model_type_of(self.model), self.options.runtime
        spared = {
            *preset_adaptation.spared(self.model, linears),
            *(name for names in self.vocabulary.shared for name in names),
        }
        layers = [ServedLayer(n, *matrix(m).shape, None) for n, m in linears.items() if n not in spared]  # type: ignore[call-arg]
        found: dict[int, FusedSet] = {}
        dense = []
        for served in served_sets(layers, model_type):
            parts = [served]
            if served[0].routed and runtime != "vllm":
                parts = [[m for m in served if m.is_down == is_down] for is_down in (False, True)]
            for members in filter(None, parts):
                names = [member.name for member in members]
                if ignored.isdisjoint(names) and (grids := self._grids(members, model_type)):
                    # Blocks that share their weights choose together.
                    key = id(linears[names[0]].weight)
                    found[key] = FusedSet((*(found[key].names if key in found else ()), *names), tuple(grids))
                else:
                    dense += [name for name in names if name not in ignored]
        if dense:
            self.fallbacks.append(
                f"Left dense, since they are fused with an ignored layer or fit no grid: {some(dense)}."
            )
        return list(found.values())

    def _grids(self, members: Sequence[ServedLayer], model_type: str) -> list[QuantArgs]:
        runtime, size = self.options.runtime, self.options.group_size
        columns = math.gcd(*(member.columns for member in members))
        grids = size_grids.grids(runtime, "expert" if members[0].routed else "linear", columns)
        if size is not None:
            sizes = dict.fromkeys(args.group_size or -1 for args in grids)
            if size not in sizes:
                raise RecipeError(
                    f"With a size target, {members[0].name} cannot have the group size {size}; "
                    f"use one of {', '.join(map(str, sizes))}, or leave it out."
                )
            grids = [args for args in grids if (args.group_size or -1) == size]

        def is_served(args: QuantArgs) -> bool:
            scheme = Scheme(weights=args)
            return not any(
                layer_refusals([ServedLayer(m.name, m.rows, m.columns, scheme) for m in members], model_type)
            )

        return list(filter(is_served, grids)) if runtime == "vllm" else grids

    def _options_of(self, sets: Sequence[FusedSet]) -> list[_Option]:
        """Every grid of sets that have the same ones. A weight that several layers hold is stored once."""
        weights = {id(self.model.get_submodule(name).weight): self._weight(name) for s in sets for name in s.names}
        forms = Counter((len(weight), weight.shape[1], weight.dtype) for weight in weights.values())

        def size(args: QuantArgs) -> int:
            return sum(count * stored_bytes(Scheme(weights=args), *form) for form, count in forms.items())

        return [_Option(tuple((fused, args) for fused in sets), size(args)) for args in sets[0].grids]

    def _vocabulary_options(self, names: list[str]) -> list[_Option]:
        """For a table, a head, or both if they are tied. Each way of using the matrix has its own loss."""
        vocabulary, bits, runtime = self.vocabulary, self.options.embedding_bits, self.options.runtime
        uses = ([name for name in names if vocabulary.role(name) == role] for role in ("table", "linear"))
        sets = [
            FusedSet(tuple(use), tuple(choices.vocabulary_grids(self.model, vocabulary, use[0], bits, runtime)))
            for use in uses
            if use
        ]
        found = self._options_of(sets)
        if vocabulary.apart:
            pairs = product(*(self._options_of([fused]) for fused in sets))
            found = [_Option(sum((o.grids for o in pair), ()), sum(o.bytes for o in pair)) for pair in pairs]
        return found if bits else [*found, _Option((), self._weight(names[0]).nbytes)]

    def _plan(self, chosen: Sequence[_Option]) -> Plan:
        grids = {name: args for option in chosen for fused, args in option.grids for name in fused.names}
        outside = {name for names in self.vocabulary.shared for name in names}
        groups = choices.groups_of({name: args for name, args in grids.items() if name not in outside})
        fold = None if self.options.runtime else True  # This plugin is then the reader, and it rescales adapters.
        modifiers = choices.method_modifiers(self.options.method, groups, fold) if groups else []
        choices.apply_fold(modifiers, self.options.fold)
        plan = resolve(Recipe([*modifiers, *self.vocabulary.modifiers(self.options.method, grids)]), self.model)
        plan.fallbacks += self.fallbacks
        return plan

    def choose(self, measured: Losses | None = None) -> Plan:
        """The best plan that fits. Without measurements, it is a guess of the right size, which awaits them."""
        losses = self._completed(measured or {})
        costs = [[sum(losses[fused][args] for fused, args in option.grids) for option in item] for item in self.items]
        sizes, budget = [[option.bytes for option in item] for item in self.items], self.size - self._fixed
        while True:
            fits = budget >= sum(map(min, sizes))
            picks = zip(self.items, knapsack(sizes, costs, budget), strict=True) if fits else ()
            chosen = [item[pick] for item, pick in picks] or self._smallest
            plan = self._plan(chosen)
            # A file's header grows with the choice.
            if (excess := self.file_bytes(plan) - self.size) <= 0:
                break
            budget = sum(option.bytes for option in chosen) - excess
        plan.notes.append(f"Each layer's grid is chosen so that the weights fit in {size_text(self.size)}.")
        if measured is None:
            plan.allocation = self
        elif unknown := [name for fused in self.sets if fused not in measured for name in fused.names]:
            plan.fallbacks.append(f"Taken to be of typical sensitivity, since it was not measured: {some(unknown)}.")
        return self.finish(plan)

    def _completed(self, measured: Losses) -> Losses:
        """Sets without a measurement get the loss of Gaussian weights, at the others' median sensitivity."""
        guessed: dict[FusedSet, Mapping[QuantArgs, float]] = {}
        for fused in self.sets:
            weights = [self._weight(name) for name in fused.names]
            count, columns = sum(weight.numel() for weight in weights), weights[0].shape[1]
            # The square of the largest of n values is about 2 ln n.
            noise = {args: math.log((args.group_size or columns) + 1) / 4**args.num_bits for args in fused.grids}
            guessed[fused] = {args: count * value for args, value in noise.items()}
        ratios = [loss / guessed[fused][args] for fused in measured for args, loss in measured[fused].items()]
        unit = median(ratios) if ratios else 1.0
        return {s: measured.get(s) or {args: unit * loss for args, loss in guessed[s].items()} for s in self.sets}
