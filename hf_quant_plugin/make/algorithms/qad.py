"""Quantization-aware distillation (QAD): train a block's weights through fake quantization, after any quantizer.

The loss is the mean squared error between the block with its `[N, K]` weights fake-quantized and its teacher, which is
the same block unquantized, on the same inputs. Gradients pass straight through the rounding, and AdamW updates the
weights. Some rows are held out to pick the best epoch. The settings are those of llm-compressor's `QADModifier`.
"""

import math
from typing import Any

import torch
from pydantic import Field
from torch.optim import Optimizer

from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.modifier import Block, Cost, Modifier, Needs
from hf_quant_plugin.make.algorithms.observers import observe
from hf_quant_plugin.make.algorithms.trainable import TrainableWeight


class Qad(Modifier):
    """The QAD modifier, which tunes the layers that earlier modifiers have quantized."""

    name = "QADModifier"
    reobserve_weights: bool = True
    num_epochs: int = Field(1, ge=1, le=100_000)
    lr: float = Field(2e-6, gt=0, le=1)
    weight_decay: float = Field(0.0, ge=0, le=1000)
    gradient_accumulation_steps: int = Field(1, ge=1, le=1_000_000)
    max_grad_norm: float | None = Field(1.0, gt=0)
    seed: int = Field(42, ge=-(2**62), le=2**62)
    validation_fraction: float = Field(0.1, gt=0, lt=1)

    @property
    def needs(self) -> Needs:
        """What QAD needs from calibration: block scope, the dense block as teacher, and a second row to hold out."""
        return Needs(scope="block", teacher="block", least_rows=2)

    def tune(self, block: Block) -> list[QuantizedWeight]:
        """The block's weights after the epoch with the least held-out loss, or `block.start` if no epoch beats it."""
        layers = [TrainableWeight(dense, start) for dense, start in zip(block.weights, block.start, strict=True)]
        for layer in layers:
            layer.weight = layer.weight.clone(memory_format=torch.contiguous_format)
        optimizer = torch.optim.AdamW([layer.weight for layer in layers], self.lr, weight_decay=self.weight_decay)
        generator = torch.Generator().manual_seed(self.seed + block.seed)
        rows = block.shuffled(block.rows, generator)
        held = min(math.ceil(len(rows) * self.validation_fraction), len(rows) - 1)
        validation, training = rows[:held], rows[held:]
        best, least = block.start, block.loss(block.start, validation)
        for _ in range(self.num_epochs):
            self._train_epoch(block, layers, optimizer, block.shuffled(training, generator))
            loss = block.loss([layer.quantized() for layer in layers], validation)
            if self.reobserve_weights:
                loss = _reobserve(block, layers, validation, loss)
            if loss < least:
                best, least = [layer.quantized() for layer in layers], loss
        return best

    def _train_epoch(self, block: Block, layers: list[TrainableWeight], optimizer: Optimizer, rows: list[int]) -> None:
        """Go through `rows` once, with one optimizer step for every `gradient_accumulation_steps` of them."""
        for first in range(0, len(rows), self.gradient_accumulation_steps):
            values = [layer.values() for layer in layers]
            gradients = block.gradients(values, rows[first : first + self.gradient_accumulation_steps])
            for layer in layers:
                layer.weight.grad = layer.backward(values.pop(0), gradients.pop(0))[0]
            if self.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_([layer.weight for layer in layers], self.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()

    def tuning_cost(self, weights: int, active: float, rows: int, length: float) -> Cost:
        """The estimated cost of `num_epochs` forward and backward passes of every row through one block."""
        steps = self.num_epochs * rows / self.gradient_accumulation_steps
        return Cost(4 * 8 * weights, 6.0 * active * self.num_epochs * rows * length, 25.0 * weights * steps)

    def to_dict(self) -> dict[str, Any]:
        """The settings for a saved recipe. `max_grad_norm` is written even if it is None, which turns clipping off."""
        return {**super().to_dict(), "max_grad_norm": self.max_grad_norm}


def _reobserve(block: Block, layers: list[TrainableWeight], rows: list[int], loss: float) -> float:
    """Give the layers newly observed scales if that lowers `loss`, and return the loss that they then have.

    New scales can be worse, since an observer knows less than GPTQ or Realign.
    """
    earlier = [layer.scales for layer in layers]
    for layer, rule in zip(layers, block.rules, strict=True):
        layer.scales = observe(layer.grouped(layer.weight), rule)
    if (new_loss := block.loss([layer.quantized() for layer in layers], rows)) < loss:
        return new_loss
    for layer, scales in zip(layers, earlier, strict=True):
        layer.scales = scales
    return loss
