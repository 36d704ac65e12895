"""Meeting a size target: choosing each layer's grid so that the weights fit, with the least predicted loss.

Layers that a runtime fuses get one grid. The choice is a multiple-choice knapsack, and becomes an ordinary recipe.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes import choices, preset_adaptation
from hf_quant_plugin.make.recipes.plan import FusedSet, Losses, Plan
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.modeling.blocks import matrix, packable_linears
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.utils.wording import size_text, some
from hf_quant_plugin.write.runtimes.base import Runtime
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer

#: The knapsack counts the spare bytes in this many steps.
_STEPS = 1 << 16


class Target(NamedTuple):
    """The bytes that a model's weight files may take, and the mix, such as Q4_K_M, that has this size, if any."""

    size: int
    mix: str | None = None


@dataclass(frozen=True)
class _Candidate:
    """One way to store an item of the knapsack: a grid for each of the item's fused sets, or none to stay dense."""

    grids: tuple[tuple[FusedSet, QuantArgs], ...]
    bytes: int


def knapsack(sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], budget: int) -> list[int]:
    """The index of the option to take for each item, so that the sizes fit in `budget` with the least total loss.

    The smallest options must fit. Sizes are rounded up to `1 / _STEPS` of the bytes that those leave, and what
    that rounding leaves unused is then spent where it helps most.
    """
    spare = budget - sum(map(min, sizes))
    step = max(-(-spare // _STEPS), 1)
    widths = [[-(-(size - min(own)) // step) for size in own] for own in sizes]
    # `least[n]` is the least loss of the items so far that n steps allow, and `taken` has the options that reach it.
    least = torch.zeros(spare // step + 1, dtype=torch.float64)
    taken = []
    for own, costs in zip(widths, losses, strict=True):
        table = least.new_full((len(own), len(least)), torch.inf)
        for row, width, loss in zip(table, own, costs, strict=True):
            row[width:] = least[: max(len(least) - width, 0)] + loss
        least, best = table.min(0)
        taken.append(best.short())
    room = len(least) - 1
    chosen = []
    for own, best in zip(reversed(widths), reversed(taken), strict=True):
        chosen.append(int(best[room]))
        room -= own[chosen[-1]]
    chosen.reverse()
    while True:
        unused = budget - sum(own[pick] for own, pick in zip(sizes, chosen, strict=True))
        gains = [
            (losses[item][pick] - loss, item, option)
            for item, pick in enumerate(chosen)
            for option, loss in enumerate(losses[item])
            if loss < losses[item][pick] and sizes[item][option] - sizes[item][pick] <= unused
        ]
        if not gains:
            return chosen
        _, item, option = max(gains)
        chosen[item] = option


class Allocation:
    """The search for the grids with which a model meets a size target.

    `file_bytes` gives the size of a plan's weight files. `finish` checks the plan that is chosen, and returns it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        target: Target,
        options: Options,
        runtime: Runtime,
        file_bytes: Callable[[Plan], int],
        finish: Callable[[Plan], Plan],
    ) -> None:
        self.model = model
        self.options = options
        self.runtime = runtime
        self.file_bytes = file_bytes
        self.finish = finish
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.size, self.mix = target
        self._column_runs = runtime.column_runs(model)
        self.fallbacks: list[str] = []
        ignored = choices.ignored_layers(model, options.ignore or ())
        self.vocabulary = choices.Vocabulary.of(model, runtime, ignored)
        if options.embedding_bits:
            self.vocabulary.refuse_if_empty()
        #: The items of the knapsack, each as its candidates.
        self.items = [self._candidates([fused]) for fused in self._block_sets(set(ignored))]
        self.items += map(self._vocabulary_candidates, self.vocabulary.matrices)
        if not self.items:
            raise RecipeError(f"{type(model).__name__} has no layer left to quantize. Shorten --ignore.")
        candidates = (candidate for item in self.items for candidate in item)
        self.sets = list(dict.fromkeys(fused for candidate in candidates for fused, _ in candidate.grids))
        self._smallest = [min(item, key=lambda candidate: candidate.bytes) for item in self.items]
        least = file_bytes(self._plan(self._smallest))
        #: The bytes that the files hold besides the items.
        self._fixed = least - sum(candidate.bytes for candidate in self._smallest)
        if least > self.size:
            raise self._too_small(least)

    @property
    def _limit(self) -> str:
        """The target in words."""
        whose = f", the size of {self.runtime.title}'s {self.mix}" if self.mix else ""
        return size_text(self.size) + whose

    def _too_small(self, least: int) -> RecipeError:
        """The error for a target below `least`, the smallest size that can be reached."""
        unit = 10 ** max(len(str(least)) - 3, 0)
        size = size_text(math.ceil(least / unit) * unit)
        bits = math.ceil(800 * least / self.parameter_count) / 100
        remedy = "Ask for more"
        flags = ["ignore", "embedding_bits", "group_size"]
        limits = [flag for flag in (flags if self.mix else ["runtime", *flags]) if getattr(self.options, flag)]
        if limits:
            remedy += ", or leave out " + " or ".join(f"--{flag.replace('_', '-')}" for flag in limits)
        return RecipeError(
            f"The weights cannot fit in {self._limit}. The smallest that can be reached is "
            f"--size {size} (--bits {bits}), at which a model loses much. {remedy}."
        )

    def _weight(self, name: str) -> torch.Tensor:
        return matrix(self.model.get_submodule(name))

    def _block_sets(self, ignored: set[str]) -> list[FusedSet]:
        """The sets of Linears in the model's blocks that each get one grid. Those that stay dense are reported."""
        linears = packable_linears(self.model)
        model_type = model_type_of(self.model)
        skipped = {*preset_adaptation.always_dense(self.model, linears, self.runtime.preset_rules)}
        skipped.update(self.vocabulary.names)
        shapes = {name: matrix(module).shape for name, module in linears.items() if name not in skipped}
        layers = [ServedLayer(name, rows, columns, None) for name, (rows, columns) in shapes.items()]
        found: dict[int, FusedSet] = {}
        dense = []
        for members in self.runtime.layers_sharing_a_scheme(layers, model_type):
            names = tuple(member.name for member in members)
            if ignored.isdisjoint(names) and (grids := self._grids(members, model_type)):
                # Blocks that share their weights choose together.
                key = id(linears[names[0]].weight)
                if key in found:
                    names = found[key].names + names
                found[key] = FusedSet(names, tuple(grids))
            else:
                dense += [name for name in names if name not in ignored]
        if dense:
            self.fallbacks.append(
                f"Left dense, since they are fused with an ignored layer or fit no grid: {some(dense)}."
            )
        return list(found.values())

    def _grids(self, members: Sequence[ServedLayer], model_type: str) -> list[QuantArgs]:
        """The grids that the runtime and the `group_size` option allow for layers that share a scheme."""
        columns = math.gcd(*(self._column_runs.get(member.name, member.columns) for member in members))
        grids = self.runtime.grids("expert" if members[0].routed else "linear", columns)
        if (size := self.options.group_size) is not None:
            sizes = dict.fromkeys(args.group_size or -1 for args in grids)
            if size not in sizes:
                raise RecipeError(
                    f"With a size target, {members[0].name} cannot have the group size {size}; "
                    f"use one of {', '.join(map(str, sizes))}, or leave it out."
                )
            grids = [args for args in grids if (args.group_size or -1) == size]

        def is_taken(args: QuantArgs) -> bool:
            scheme = Scheme(weights=args)
            return self.runtime.takes_layers([replace(member, scheme=scheme) for member in members], model_type)

        return list(filter(is_taken, grids))

    def _candidates(self, sets: Sequence[FusedSet]) -> list[_Candidate]:
        """A candidate for each grid, which all of `sets` then get. A weight that several layers hold counts once."""
        names = (name for fused in sets for name in fused.names)
        weights = {id(self.model.get_submodule(name).weight): self._weight(name) for name in names}
        forms = Counter((len(weight), weight.shape[1], weight.dtype) for weight in weights.values())

        def size(args: QuantArgs) -> int:
            return sum(count * self.runtime.weight_bytes(args, *form) for form, count in forms.items())

        return [_Candidate(tuple((fused, args) for fused in sets), size(args)) for args in sets[0].grids]

    def _vocabulary_candidates(self, names: list[str]) -> list[_Candidate]:
        """The candidates for a table, a head, or both if they are tied. Each use of the matrix has its own loss."""
        bits = self.options.embedding_bits
        sets = []
        for role in ("table", "linear"):
            if users := tuple(name for name in names if self.vocabulary.role(name) == role):
                sets.append(FusedSet(users, tuple(self.vocabulary.grids(users[0], bits))))
        if self.runtime.stores_head_apart:
            found = [
                _Candidate(sum((part.grids for part in parts), ()), sum(part.bytes for part in parts))
                for parts in product(*(self._candidates([fused]) for fused in sets))
            ]
        else:
            found = self._candidates(sets)
        if not bits:
            found.append(_Candidate((), self._weight(names[0]).nbytes))
        return found

    def _needs_no_data(self, chosen: Sequence[_Candidate]) -> bool:
        """Whether these grids are so fine that neither calibrating nor measuring sensitivities is worth its time."""
        grids = {args for candidate in chosen for _, args in candidate.grids}
        return choices.rounds_without_data(self.options, (Scheme(weights=args) for args in grids))

    def _plan(self, chosen: Sequence[_Candidate]) -> Plan:
        """The plan of the ordinary recipe that gives each layer its chosen grid."""
        grids = {name: args for candidate in chosen for fused, args in candidate.grids for name in fused.names}
        outside_blocks = set(self.vocabulary.names)
        groups = choices.groups_of({name: args for name, args in grids.items() if name not in outside_blocks})
        fold = True if self.runtime.rescales_adapters else None
        method = "rtn" if self._needs_no_data(chosen) else self.options.method
        modifiers = choices.method_modifiers(method, groups, fold) if groups else []
        choices.apply_fold(modifiers, self.options.fold)
        modifiers += self.vocabulary.modifiers(method, grids)
        plan = resolve(Recipe(modifiers, mix=self.mix), self.model, runtime=self.runtime)
        plan.fallbacks += self.fallbacks
        if not self.options.adjusts_recipe:
            plan.recipe.preset = self.mix  # The name alone says what is run.
        return plan

    def choose(self, measured: Losses | None = None) -> Plan:
        """The plan with the least predicted loss that fits the target.

        Without `measured` losses the plan is a guess of the right size, and its `allocation` asks for the measurement.
        """
        losses = self._all_losses(measured or {})
        costs = [[sum(losses[fused][args] for fused, args in each.grids) for each in item] for item in self.items]
        sizes = [[candidate.bytes for candidate in item] for item in self.items]
        budget = self.size - self._fixed
        while True:
            if budget >= sum(map(min, sizes)):
                chosen = [item[pick] for item, pick in zip(self.items, knapsack(sizes, costs, budget), strict=True)]
            else:
                chosen = self._smallest
            plan = self._plan(chosen)
            # A file's header grows with the choice, so the budget may have to shrink.
            if (excess := self.file_bytes(plan) - self.size) <= 0:
                break
            budget = sum(candidate.bytes for candidate in chosen) - excess
        plan.notes.append(f"Each layer's grid is chosen so that the weights fit in {self._limit}.")
        if measured is None:
            plan.allocation = None if self._needs_no_data(chosen) else self
        elif unknown := [name for fused in self.sets if fused not in measured for name in fused.names]:
            plan.fallbacks.append(f"Taken to be of typical sensitivity, since it was not measured: {some(unknown)}.")
        return self.finish(plan)

    def _all_losses(self, measured: Losses) -> Losses:
        """The losses of every set. One that was not measured gets that of Gaussian weights of median sensitivity."""
        guessed: dict[FusedSet, Mapping[QuantArgs, float]] = {}
        for fused in self.sets:
            weights = [self._weight(name) for name in fused.names]
            count = sum(weight.numel() for weight in weights)
            columns = weights[0].shape[1]
            # The square of the largest of n values is about 2 ln n.
            noise = {args: math.log((args.group_size or columns) + 1) / 4**args.num_bits for args in fused.grids}
            guessed[fused] = {args: count * value for args, value in noise.items()}
        ratios = [loss / guessed[fused][args] for fused in measured for args, loss in measured[fused].items()]
        unit = median(ratios) if ratios else 1.0
        scaled = {fused: {args: unit * loss for args, loss in own.items()} for fused, own in guessed.items()}
        return {fused: measured.get(fused) or scaled[fused] for fused in self.sets}
