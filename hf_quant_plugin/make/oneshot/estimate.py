"""Estimating the memory, disk and time of a run, from the layers' shapes and a moment's timing of the device."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from tqdm import tqdm
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError, OutputError
from hf_quant_plugin.make.algorithms.modifier import Cost
from hf_quant_plugin.make.algorithms.observers import observer_search
from hf_quant_plugin.make.calibration.inputs import Data
from hf_quant_plugin.make.calibration.passes.self_written import ROWS_AT_ONCE
from hf_quant_plugin.make.calibration.passes.sensitivity import sensitivity_tokens
from hf_quant_plugin.make.data.batches import count_tokens, longest_row
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.plan import Layer, Plan
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.embeddings import text_config
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.utils.files import nearest_folder, work_folder
from hf_quant_plugin.utils.memory import default_budget, free_memory
from hf_quant_plugin.utils.ranks import own_device
from hf_quant_plugin.utils.wording import size_text

#: The bytes on disk for the configs, the tokenizer, the card and the file system's own overhead.
_SMALL_FILES = 32 << 20
#: The bytes of memory for one batch's temporaries, freed pages that the allocator holds, and code not yet loaded.
_OVERHEAD = 80 << 20
#: The bytes for each weight of an embedding or a head that is solved in slices: the weight, its codes and temporaries.
_TALL_BYTES = 18
#: A row of images or audio counts as this many tokens.
_MEDIA_TOKENS = 512

#: The name, in messages, of the step in which the model writes its own calibration text.
_GENERATING = "self-written text"
_PASS_DATA = "Pass calibration data with --dataset (dataset=...), and one block at a time is enough."
_USE_BLOCKS = "The W4A16 preset and AWQModifier also choose scales, and hold one block at a time."


class _Work(NamedTuple):
    """An amount of computing, in the three kinds that `Cost` counts."""

    #: The operations in matrix products.
    flops: float
    #: The elements in other passes over tensors.
    elements: float
    #: The calls on small tensors.
    calls: float


@dataclass(frozen=True)
class Estimate:
    """What a run will cost in one process. The sizes of files are exact, but memory and time are rough."""

    memory_bytes: int
    output_bytes: int
    #: The size of the resume state and the spilled activations, which lie beside the output until the run ends.
    scratch_bytes: int
    #: The size of the weights that are not in the Hub cache yet.
    download_bytes: int
    seconds: int
    device: str
    #: The name of the step that holds the whole model in memory, if there is one, and the memory that it takes.
    whole_model_step: str | None
    whole_model_bytes: int

    def to_dict(self) -> dict[str, Any]:
        """The estimate as `--dry-run --json` shows it."""
        return asdict(self)

    def __str__(self) -> str:
        why = f", since {self.whole_model_step} holds the whole model" if self.whole_model_step else ""
        download = f", and {size_text(self.download_bytes)} to download" if self.download_bytes else ""
        return (
            f"Memory: about {size_text(self.memory_bytes)} on {self.device}{why}.\n"
            f"Disk: {size_text(self.output_bytes)} of weights, up to {size_text(self.scratch_bytes)} more during "
            f"the run{download}.\nTime: about {tqdm.format_interval(self.seconds)} in one process."
        )

    def check(self, output: Path | None, cache: Path) -> None:
        """Raise if the run cannot fit in memory or on disk. `cache` is the folder to which downloads go."""
        self._check_memory()
        self._check_disks(output, cache)

    def _check_memory(self) -> None:
        step = self.whole_model_step
        if step and self.whole_model_bytes > (free := free_memory(torch.device(self.device))):
            remedy = _PASS_DATA if step == _GENERATING else _USE_BLOCKS
            raise HfQuantError(
                f"{step[0].upper()}{step[1:]} needs the whole model in memory, about "
                f"{size_text(self.whole_model_bytes)}, and {size_text(free)} is free. {remedy}"
            )

    def _check_disks(self, output: Path | None, cache: Path) -> None:
        needs = [(cache, self.download_bytes)]
        if output is not None:
            resume_bytes = sum(path.stat().st_size for path in work_folder(output).glob("journal/*.entries"))
            needs.append((output, self.output_bytes + max(self.scratch_bytes - resume_bytes, 0) + _SMALL_FILES))
        needed_by_disk: Counter[int] = Counter()
        for place, size in needs:
            folder = nearest_folder(place)
            disk = folder.stat().st_dev
            needed_by_disk[disk] += size
            if needed_by_disk[disk] > (free := shutil.disk_usage(folder).free):
                raise OutputError(
                    f"The run needs {size_text(needed_by_disk[disk])} on the disk of {folder}, which has "
                    f"{size_text(free)} free. Make room, or use another disk."
                )


def estimate(
    source: CheckpointSource, model: PreTrainedModel, plan: Plan, data: Data, options: Options, output_bytes: int
) -> Estimate:
    """The estimate for running a plan on a checkpoint. `model` is the checkpoint's dense model on the meta device."""
    device = own_device(options.device)
    # The bytes that each step needs which holds the whole model in memory, by the step's name.
    whole_model_steps = {}
    if data.rows is None:
        length = longest_row(model, options.length)
        costs = _CostModel(model, plan, options.rows * length, options.rows)
        whole_model_steps[_GENERATING] = costs.generating_bytes(min(options.rows, ROWS_AT_ONCE) * length)
    else:
        costs = _CostModel(model, plan, sum(count_tokens(row) or _MEDIA_TOKENS for row in data.rows), len(data.rows))
    for modifier in plan.recipe.modifiers:
        if modifier.needs.scope == "model":
            whole_model_steps[modifier.title] = costs.training_bytes()
    largest_step = max(whole_model_steps, key=whole_model_steps.__getitem__, default=None)

    budget = default_budget(device) if options.memory_budget is None else options.memory_budget
    activations = costs.activation_bytes()
    memory = max([costs.block_bytes() + min(activations, budget) + _OVERHEAD, *whole_model_steps.values()])
    if device.type == "cpu":
        memory += psutil.Process().memory_info().rss
        if source.is_downloaded and source.is_pickled:
            memory += costs.dense_bytes
    work = costs.work(generates=data.rows is None)
    seconds = sum(amount / rate for amount, rate in zip(work, _work_per_second(device), strict=True))
    return Estimate(
        memory_bytes=memory,
        output_bytes=output_bytes,
        scratch_bytes=sum(layer.nbytes for layer in plan.weights) + max(activations - budget, 0),
        download_bytes=_bytes_to_download(source, costs.dense_bytes),
        seconds=max(round(seconds), 1),
        device=str(device),
        whole_model_step=largest_step,
        whole_model_bytes=whole_model_steps[largest_step] if largest_step else 0,
    )


def _bytes_to_download(source: CheckpointSource, dense_bytes: int) -> int:
    """The size of those weights of a checkpoint that are not in the Hub cache yet."""
    if source.is_downloaded:
        return 0
    total = dense_bytes
    if source.is_quantized and (headers := source.headers()):
        total = sum(stored.nbytes for stored in headers.values())
    fetched = sum(path.stat().st_size for path in source.folder.glob("*.safetensors"))
    return max(total - fetched, 0)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class _CostModel:
    """The memory and the work that a plan takes on `rows` calibration rows, which have `tokens` tokens in all.

    The constant factors count the float32 copies and the passes that the algorithms make.
    """

    def __init__(self, model: PreTrainedModel, plan: Plan, tokens: int, rows: int) -> None:
        self.plan = plan
        self.tokens = tokens
        self.config = config = text_config(model)
        self.blocks = find_blocks(model)
        self.dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.hidden_size = getattr(config, "hidden_size", None) or min((w.shape[1] for w in plan.weights), default=0)

        #: The numbers of weights in the model, in its largest block and in its largest tensor.
        self.all_weights = _count_parameters(model)
        block_sizes = list(map(_count_parameters, self.blocks.values()))
        self.largest_block = max(block_sizes, default=self.all_weights)
        self.largest_tensor = max(parameter.numel() for parameter in model.parameters())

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
        self.tuning_costs = list(self._tuning_costs(rows, tokens / max(rows, 1)))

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
        if not layer.linears:
            return Cost(_TALL_BYTES * weights, elements=100 * weights)
        tokens = self.tokens * self._token_share(layer)
        cost = layer.modifier.cost(rows, columns, [member.shape[0] for member in layer.fused], tokens)
        if rows <= layer.rows_at_once or len(layer.fused) > 1:
            return cost
        # The layer is solved in slices of rows, so the algorithm's own memory is that of one slice.
        slice_bytes = layer.modifier.cost(layer.rows_at_once, columns, [layer.rows_at_once], tokens).memory
        drift_bytes = 8 * weights if layer.modifier.needs.drift and not layer.tables else 0
        return cost._replace(memory=drift_bytes + max(6 * weights + slice_bytes, _TALL_BYTES * weights))

    def _sensitivity_cost(self) -> Cost:
        """The cost of measuring the layers' sensitivity for a size target.

        That takes two forward passes, a backward pass with another forward one, and the Hessians. One row's logits are
        held twice.
        """
        if self.plan.allocation is None:
            return Cost()
        tallest = max(layer.shape[0] for layer in self.plan.weights)
        return Cost(
            memory=4 * (self.largest_block + self.largest_tensor) + 4 * 512 * (2 * tallest + 40 * self.hidden_size),
            flops=10.0 * (self.active_weights + self.largest_tensor) * sensitivity_tokens(self.tokens),
            calls=1e4 * len(self.plan.allocation.sets),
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
        running = 4 * self.largest_block + bytes_per_head_weight * self.largest_tensor
        costs = [*map(self._solving_cost, self.plan.weights), *self.tuning_costs, self._sensitivity_cost()]
        return max([running, 4 * self.largest_tensor, *(cost.memory for cost in costs)])

    def generating_bytes(self, tokens: int) -> int:
        """The memory for writing calibration text: the dense model, and its key-value cache for this many tokens."""
        heads = getattr(self.config, "num_attention_heads", 1)
        cache_width = self.hidden_size * (getattr(self.config, "num_key_value_heads", None) or heads) // heads
        cache_elements = 2 * len(self.blocks) * cache_width * tokens
        return self.dense_bytes + cache_elements * self.dense_bytes // self.all_weights

    def training_bytes(self) -> int:
        """The memory for training through the whole model.

        It holds the weights, their rounded copies, and what a step of 512 tokens keeps for the backward pass.
        """
        rounded = sum(math.prod(layer.shape) for layer in self.plan.weights)
        kept_per_token = sum(sum(layer.shape) * self._token_share(layer) for layer in self.plan.weights)
        return round(4 * (self.all_weights + rounded + 512 * kept_per_token))

    def work(self, generates: bool) -> _Work:
        """The work of the whole run. `generates` says whether the model writes its own calibration text."""
        forward_passes = self.streams if self.plan.needs_data else 0
        if generates:
            forward_passes += 2
        costs = [Cost(flops=2.0 * self.active_weights * self.tokens * forward_passes, elements=4.0 * self.all_weights)]
        costs += [*map(self._solving_cost, self.plan.weights), *self.tuning_costs, self._sensitivity_cost()]
        for layer in self.plan.weights:
            passes = 20 if observer_search(layer.scheme.weights) is None else 150
            costs.append(Cost(elements=passes * math.prod(layer.shape)))
        for selection in self.plan.selections:
            tokens = min(self.tokens, selection.smoothing.max_tokens or self.tokens)
            costs.append(Cost(flops=2.0 * self.active_weights * tokens))
            costs.append(
                selection.modifier.smoothing_cost(self.active_weights, self.all_weights, self.hidden_size, tokens)
            )
        return _Work(
            flops=sum(cost.flops for cost in costs),
            elements=sum(cost.elements for cost in costs),
            calls=sum(cost.calls for cost in costs),
        )


@cache
def _work_per_second(device: torch.device) -> _Work:
    """How much of each kind of work the device does in a second, from a moment's timing."""
    side = 512 if device.type == "cpu" else 4096
    square = torch.ones(side, side, device=device)
    wide = torch.ones(16 * side, side, device=device)
    small = torch.ones(1024, device=device)
    return _Work(
        flops=2 * side**3 / _best_seconds(lambda: square @ square),
        elements=wide.numel() / _best_seconds(wide.abs),
        calls=1 / _best_seconds(small.abs, repeats=100),
    )


def _best_seconds(operation: Callable[[], torch.Tensor], repeats: int = 1) -> float:
    """The time that one call of an operation takes, in the best of four trials."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            result = operation()
        # Reading a value waits for the device to finish.
        result.flatten()[0].item()
        times.append((time.perf_counter() - started) / repeats)
    return min(times)
