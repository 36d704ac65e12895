"""The memory and the work that each step of a run takes, counted from the layers' shapes."""

import math
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.formats.grids import GgmlGrid
from hf_quant_plugin.make.algorithms.modifier import Cost
from hf_quant_plugin.make.algorithms.observers import observer_search
from hf_quant_plugin.make.calibration.inputs import Data
from hf_quant_plugin.make.calibration.passes.self_written import ROWS_AT_ONCE
from hf_quant_plugin.make.calibration.passes.sensitivity import sensitivity_tokens
from hf_quant_plugin.make.data.batches import count_tokens, longest_row
from hf_quant_plugin.make.evaluation.samples import ROWS as EVALUATION_ROWS
from hf_quant_plugin.make.options import ROW_LENGTH, Options
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.cache_size import cache_values_per_token
from hf_quant_plugin.modeling.embeddings import text_config
from hf_quant_plugin.nn.experts import SplitExperts

#: A row of images or audio counts as this many tokens.
_MEDIA_TOKENS = 512
#: A block's norms, activation functions and offloading take about this many passes over the hidden states.
_PASSES_PER_BLOCK = 60
#: Trying the scales of one of llama.cpp's grids takes as long as this many passes over the weight.
_TRIAL_ELEMENTS = 2500


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class CostModel:
    """The memory and the work that a plan takes on its calibration data.

    The constant factors count the float32 copies and the passes that the algorithms make.
    """

    def __init__(
        self, model: PreTrainedModel, plan: Plan, data: Data, options: Options, has_sensitivities: bool = False
    ) -> None:
        self.plan = plan
        #: Whether an earlier run for another size measures the sensitivities.
        self.has_sensitivities = has_sensitivities
        #: Whether the model writes its own calibration text.
        self.generates = data.rows is None
        if data.rows is None:
            self.rows = options.rows
            self.tokens = options.rows * longest_row(model, options.length)
        else:
            self.rows = len(data.rows)
            self.tokens = sum(count_tokens(row) or _MEDIA_TOKENS for row in data.rows)
        self.length = self.tokens / max(self.rows, 1)
        self.config = config = text_config(model)
        self.blocks = find_blocks(model)
        self.dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.hidden_size = getattr(config, "hidden_size", None) or min((w.shape[1] for w in plan.weights), default=0)

        #: The numbers of weights in the model, in its largest block and in its largest tensor.
        self.all_weights = _count_parameters(model)
        block_sizes = list(map(_count_parameters, self.blocks.values()))
        self.largest_block = max(block_sizes, default=self.all_weights)
        self.largest_tensor = max(parameter.numel() for parameter in model.parameters())

        #: The size of the largest tensor as it is stored, twice, since a written tensor is compared with its source.
        self.stored_tensor_bytes = 2 * max(parameter.nbytes for parameter in model.parameters())

        experts_per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2
        #: The share of the tokens that each expert sees, by the name of the module that holds the experts.
        self.expert_shares = {}
        idle_weights = 0.0
        for name, module in model.named_modules():
            if isinstance(module, SplitExperts):
                self.expert_shares[name] = min(experts_per_token / len(module), 1)
                idle_weights += _count_parameters(module) * (1 - self.expert_shares[name])
        #: The number of weights in the blocks that one token passes through.
        self.active_weights = (sum(block_sizes) or self.all_weights) - idle_weights

        #: The number of models whose activations are kept: the quantized one, and for some algorithms the dense one.
        self.streams = 2 if plan.needs_dense_model else 1
        self.tuning_costs = list(self._tuning_costs(self.rows, self.length))

    def _token_share(self, layer: Layer) -> float:
        """The share of the tokens that a layer sees, which is below 1 for an expert."""
        shares = self.expert_shares
        return next((shares[outer] for outer in ancestors(layer.name) if outer in shares), 1.0)

    def _tuning_costs(self, rows: int, length: float) -> Iterator[Cost]:
        """The cost of tuning each block, for each modifier that tunes blocks.

        To the modifier's own cost, the tuning pass adds three forward passes, the dense weights and one row's graph.
        """
        for modifier, layers in self.plan.tuners:
            by_block: dict[str, list[Layer]] = {}
            for layer in layers:
                if block := next((outer for outer in ancestors(layer.name) if outer in self.blocks), None):
                    by_block.setdefault(block, []).append(layer)
            for members in by_block.values():
                weights = sum(math.prod(layer.shape) for layer in members)
                active = sum(math.prod(layer.shape) * self._token_share(layer) for layer in members)
                graph = round(8 * length * sum(sum(layer.shape) * self._token_share(layer) for layer in members))
                own = modifier.tuning_cost(weights, active, rows, length)
                yield own._replace(memory=own.memory + 8 * weights + graph, flops=own.flops + 6 * active * self.tokens)

    def activation_bytes(self) -> int:
        """The size of the activations of all batches, at the moment when they wait before the widest layer."""
        widths = (layer.shape[1] * self._token_share(layer) for layer in self.plan.weights)
        widest = max(widths, default=self.hidden_size)
        return round(4 * self.streams * self.tokens * (widest + 4 * self.hidden_size))

    def _solving_cost(self, layer: Layer) -> Cost:
        """The cost of quantizing one weight."""
        rows, columns = layer.shape
        weights = rows * columns
        strip = min(rows, layer.rows_at_once)
        if not layer.linears:
            return Cost(4 * 6 * strip * columns + 2 * layer.nbytes, elements=200 * weights)
        tokens = self.tokens * self._token_share(layer)
        cost = layer.modifier.cost(rows, columns, [member.shape[0] for member in layer.fused], tokens)
        if rows == strip or len(layer.fused) > 1:
            return cost
        # The algorithm holds one strip of rows at a time, and the packed strips are copied once when they are joined.
        return cost._replace(memory=layer.modifier.cost(strip, columns, [strip], tokens).memory + 2 * layer.nbytes)

    def _sensitivity_cost(self) -> Cost:
        """The cost of measuring the layers' sensitivity for a size target.

        That takes two forward passes, a backward pass with another forward one, the Hessians, and rounding a few rows
        to each grid. One row's logits are held twice.
        """
        if self.plan.allocation is None or self.has_sensitivities:
            return Cost()
        tallest = max(layer.shape[0] for layer in self.plan.weights)
        return Cost(
            memory=4 * (self.largest_block + self.largest_tensor) + 4 * 512 * (2 * tallest + 40 * self.hidden_size),
            flops=10.0 * (self.active_weights + self.largest_tensor) * sensitivity_tokens(self.tokens),
            calls=300.0 * sum(len(fused.grids) for fused in self.plan.allocation.sets),
        )

    def block_bytes(self) -> int:
        """The peak memory, activations aside, of the steps that work on one block at a time."""
        # A model's first call takes whole blocks and the head, of which a rotation makes further copies.
        if self.plan.rotations:
            bytes_per_head_weight = 14
        elif self.plan.needs_data:
            bytes_per_head_weight = 6
        else:
            bytes_per_head_weight = 0
        running = max(4 * self.largest_block, bytes_per_head_weight * self.largest_tensor)
        costs = [*map(self._solving_cost, self.plan.weights), *self.tuning_costs, self._sensitivity_cost()]
        return max([running, self.stored_tensor_bytes, *(cost.memory for cost in costs)])

    def generating_bytes(self) -> int:
        """The memory for writing calibration text: an 8-bit copy of the model, and its float32 key-value cache."""
        tokens = min(self.rows, ROWS_AT_ONCE) * self.length
        cache_bytes = round(4 * cache_values_per_token(self.config) * tokens)
        return self.all_weights + max(cache_bytes, 4 * 3 * self.largest_tensor)

    def training_bytes(self) -> int:
        """The memory for training through the whole model.

        It holds the weights, their rounded copies, and what a step of 512 tokens keeps for the backward pass.
        """
        rounded = sum(math.prod(layer.shape) for layer in self.plan.weights)
        kept_per_token = sum(sum(layer.shape) * self._token_share(layer) for layer in self.plan.weights)
        return round(4 * (self.all_weights + rounded + 512 * kept_per_token))

    def _forward_cost(self, tokens: float, is_fast: bool = False) -> Cost:
        """The cost of reading the blocks' weights and running this many tokens through them."""
        flops = 2.0 * self.active_weights * tokens
        attention = 2.0 * len(self.blocks) * self.hidden_size * self.length * tokens
        elements = 4.0 * self.all_weights + _PASSES_PER_BLOCK * len(self.blocks) * self.hidden_size * tokens
        if is_fast:
            return Cost(flops=attention, fast_flops=flops, elements=elements)
        return Cost(flops=flops + attention, elements=elements)

    def work(self) -> dict[str, list[Cost]]:
        """The costs of each step of the run, by the step's name in `progress.step`."""
        plan = self.plan
        steps: dict[str, list[Cost]] = {"text": [], "sensitivity": [self._sensitivity_cost()], "quantizing": []}
        if self.generates:
            steps["text"] += 2 * [self._forward_cost(self.tokens)]
        for index, selection in enumerate(plan.selections):
            tokens = min(self.tokens, selection.smoothing.max_tokens or self.tokens)
            own = selection.modifier.smoothing_cost(self.active_weights, self.all_weights, self.hidden_size, tokens)
            # Each fold is checked on a replay of its block, for which the weights are read and edited again.
            steps[f"smoothing {index}"] = [self._forward_cost(tokens), own, self._forward_cost(400)]
        if any(layer.needs_inputs for layer in plan.weights) or plan.tuners or plan.kv_cache_scheme:
            is_fast = any(layer.modifier.needs.fast_products for layer in plan.weights)
            steps["quantizing"] += self.streams * [self._forward_cost(self.tokens, is_fast)]
        steps["quantizing"] += [*map(self._solving_cost, plan.weights), *self.tuning_costs, self.rounding_cost()]
        # A size target's grids are a guess so far. Where it may choose llama.cpp's, it nearly always does.
        choices = [args for fused in plan.allocation.sets for args in fused.grids] if plan.allocation else []
        may_choose_ggml = any(isinstance(args.grid, GgmlGrid) for args in choices)
        for layer in plan.weights:
            if isinstance(layer.scheme.weights.grid, GgmlGrid) or (may_choose_ggml and layer.needs_inputs):
                steps["quantizing"].append(Cost(elements=_TRIAL_ELEMENTS * math.prod(layer.shape)))
            elif observer_search(layer.scheme.weights) is not None:
                steps["quantizing"].append(Cost(elements=300 * math.prod(layer.shape)))
        return steps

    def rounding_cost(self) -> Cost:
        """The cost of reading the plan's weights, rounding them to nearest and packing them."""
        weights = sum(math.prod(layer.shape) for layer in self.plan.weights)
        return Cost(elements=100.0 * weights, calls=500.0 * len(self.plan.weights))

    def writing_cost(self) -> Cost:
        """The cost of hashing the source, writing the checkpoint, reading it back and running it on a few tokens."""
        return Cost(calls=5e5, file_bytes=6.0 * self.dense_bytes)

    def evaluation_costs(self) -> list[Cost]:
        """The costs of running the quantized and the dense model on the usual amount of evaluation text."""
        tokens = EVALUATION_ROWS * ROW_LENGTH
        head = Cost(
            flops=2.0 * self.largest_tensor * tokens, elements=6.0 * self.largest_tensor / self.hidden_size * tokens
        )
        return 2 * [self._forward_cost(tokens), head]
