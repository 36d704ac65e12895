"""Reading the second half of a decoder block: its MLP, or its mixture of experts."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_quant_plugin.kernels.c_parts import Activation, Mixture, Mlp, Routing
from hf_quant_plugin.nn.experts import Expert, SplitExperts
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.parts import NotFusable, Parts, read_dense, read_norm, read_projection, setting


def _samples() -> Tensor:
    """The numbers on which an activation function is recognized."""
    return torch.linspace(-8, 8, 33, dtype=torch.float32, device="cpu") ** 3 / 4


def _recognize_function(function: Any) -> Activation:
    """The activation that a module computes."""
    if not isinstance(function, nn.Module):
        raise NotFusable("its activation function is not a module")
    with Parts(function):
        y = function.forward(_samples())
    if torch.allclose(y, F.silu(_samples()), atol=1e-6):
        return Activation("SILU")
    if torch.allclose(y, F.gelu(_samples(), approximate="tanh"), atol=1e-6):
        return Activation("GELU_TANH")
    raise NotFusable("its activation function is neither SiLU nor GELU by tanh")


def _recognize_gate(expert: Expert) -> Activation:
    """The activation of an expert that has a gating of its own, which must be gpt-oss's."""
    shell = expert._shell
    alpha, limit = getattr(shell, "alpha", None), getattr(shell, "limit", None)
    if is_known_code(shell._apply_gate) and isinstance(alpha, float) and isinstance(limit, int | float):
        gate, up = _samples(), _samples().roll(11)
        clamped = gate.clamp(max=limit)
        expected = clamped * torch.sigmoid(alpha * clamped) * (up.clamp(-limit, limit) + 1)
        layers = {"gate_proj": lambda _: gate, "up_proj": lambda _: up, "down_proj": lambda hidden: hidden}
        if torch.allclose(expert.through(layers, gate, 0), expected, atol=1e-6):
            return Activation("CLAMPED_SWIGLU", alpha, limit)
    raise NotFusable("its experts are not plain gated MLPs")


def _projections(parts: Parts) -> Mlp:
    if (joined := parts.optional("gate_up_proj", "input_linear")) is not None:
        gate, up = read_projection(joined), None
    else:
        gate, up = read_projection(parts.take("gate_proj")), read_projection(parts.take("up_proj"))
    return Mlp(gate, up, read_projection(parts.take("down_proj", "output_linear")))


class MlpReader:
    """A reader for a block's MLPs and experts, which collects their activation functions on the way."""

    def __init__(self) -> None:
        self._found: dict[int, Activation] = {}

    def note(self, function: Any) -> None:
        """Take note of one of the block's activation functions."""
        if id(function) not in self._found:
            self._found[id(function)] = _recognize_function(function)

    def activation(self) -> Activation:
        """The activation that all the MLPs read so far share."""
        first, *others = set(self._found.values())
        if others:
            raise NotFusable("it has several activation functions")
        return first

    def read(self, module: nn.Module) -> Mlp:
        """Read a gated MLP."""
        with Parts(module) as parts:
            self.note(parts.take("act_fn", "activation_fn", "activation"))
            return _projections(parts)

    def _read_experts(self, module: nn.Module) -> list[Mlp]:
        if type(module) is not SplitExperts:
            raise NotFusable("its experts are not packed")
        experts = []
        with Parts(module) as parts:
            parts.optional("act_fn")
            for expert in map(parts.take, map(str, range(module.num_experts))):
                with Parts(expert) as layers:
                    if type(expert) is not Expert or expert._normed:
                        raise NotFusable("its experts are not plain gated MLPs")
                    if not expert._own_gate:
                        self.note(setting(expert._shell, "act_fn"))
                    elif id(expert._shell) not in self._found:
                        self._found[id(expert._shell)] = _recognize_gate(expert)
                    experts.append(_projections(layers))
        return experts

    def read_mixture(self, module: nn.Module) -> tuple[Mixture, nn.Module | None]:
        """Read a mixture of experts. Also returns the MLP that all tokens share, if the module has one."""
        with Parts(module) as parts:
            router = parts.take("gate", "router")
            with Parts(router) as weights:
                scores = read_dense(weights)
            jitter = getattr(router, "router_jitter_noise", None)
            routing: Routing = "ROUTE_CHOSEN" if getattr(router, "norm_topk_prob", True) else "ROUTE_ALL"
            shared_gate = parts.optional("shared_expert_gate")
            return Mixture(
                self._read_experts(parts.take("experts")),
                scores,
                setting(router, "top_k"),
                routing if jitter is None else "ROUTE_SPARSE",
                jitter or 0.0,
                None if shared_gate is None else read_projection(shared_gate),
            ), parts.optional("shared_expert")

    def read_side_mixture(self, block: Parts, experts: nn.Module, hidden: int) -> Mixture:
        """Read the mixture that a Gemma 4 block has beside its MLP, whose router and norms are the block's children."""
        router = block.take("router")
        with Parts(router) as parts:
            norm = read_norm(parts.take("norm"), hidden)
            if norm.is_learned:
                raise NotFusable("its router has a norm with a weight")
            # The router also divides by sqrt(hidden), which turns the mean of the squares into their sum.
            scaled = replace(
                norm, weight=parts.take("scale"), epsilon=norm.epsilon * hidden, sums=True, is_learned=True
            )
            names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"
            return Mixture(
                self._read_experts(experts),
                read_projection(parts.take("proj")),
                setting(setting(router, "config"), "top_k_experts"),
                "ROUTE_CHOSEN",
                expert_scales=parts.take("per_expert_scale"),
                norms=(scaled, *(read_norm(block.take(name)) for name in names)),
            )
