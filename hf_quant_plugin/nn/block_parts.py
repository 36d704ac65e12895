"""Reading a decoder block's children as a `BlockLayout`. This goes by names, and block_check.py then by numbers."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_block import Activation, BlockLayout, Mixture, Mlp, Norm, Projection, Routing
from hf_quant_plugin.kernels.c_layer import dense_layout
from hf_quant_plugin.nn.experts import Expert, SplitExperts
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.norms import epsilon_of, offset_of
from hf_quant_plugin.nn.subclasses import original_class

#: Any other code may do more than its result shows. transformers has the `kernels` package wrap its attention.
_KNOWN_CODE = ("transformers.", "kernels.", "torch.", "hf_quant_plugin.")


class NotFusable(ValueError):
    """Its text says why, as `repr` shows it."""


def is_known_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, come from transformers, torch or this package."""
    is_known = getattr(function, "__globals__", {}).get("__name__", "").startswith(_KNOWN_CODE)
    return is_known and (not hasattr(function, "__wrapped__") or is_known_code(function.__wrapped__))


def setting(module: nn.Module, name: str) -> Any:
    """Return an attribute that a fused block needs, or raise NotFusable."""
    if (value := getattr(module, name, None)) is None:
        raise NotFusable(f"its {type(module).__name__} has no {name}")
    return value


def _refuse_foreign_rotation(attention: nn.Module) -> None:
    """A patched rotary embedding may agree on the few tokens of the check, and differ on longer inputs."""
    helpers = inspect.unwrap(original_class(attention).forward).__globals__
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        helper = helpers.get(name)
        # The `kernels` package turns these functions into modules.
        if helper is not None and not is_known_code(helper.forward if isinstance(helper, nn.Module) else helper):
            raise NotFusable(f"{name} has been patched")


class _Parts:
    """A module's children and tensors. Each must be taken before the `with` ends, or the module does more."""

    def __init__(self, module: nn.Module) -> None:
        self._name = type(module).__name__
        if "forward" in vars(module) or not is_known_code(original_class(module).forward):
            raise NotFusable(f"its {self._name} has an adapter or a forward of its own")
        if module.training:
            raise NotFusable("it is in training mode")
        members = {**module._modules, **module._parameters, **module._buffers}
        self._left = {name: member for name, member in members.items() if member is not None}

    def optional(self, *names: str) -> Any:
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        if (member := self.optional(*names)) is None:
            raise NotFusable(f"its {self._name} has no {names[0]}")
        return member

    def __enter__(self) -> "_Parts":
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None and self._left:
            raise NotFusable(f"its {self._name} also has {', '.join(self._left)}")


def _norm(module: Any) -> Norm:
    with _Parts(module) as parts:
        if type(module) is nn.LayerNorm:
            return Norm(parts.take("weight"), module.eps, bias=parts.optional("bias"), centers=True)
        if (offset := offset_of(module)) is None:
            raise NotFusable(f"its {type(module).__name__} is an unknown norm")
        return Norm(parts.take("weight"), epsilon_of(module), offset)


def _optional_norm(module: nn.Module | None) -> Norm | None:
    return None if module is None else _norm(module)


def _dense(parts: _Parts) -> Projection:
    weight = parts.take("weight")
    if type(weight) not in native.PLAIN_TYPES or weight.dim() != 2:
        raise NotFusable("a weight is not a plain matrix")
    return Projection(dense_layout(weight), parts.optional("bias"))


def _projection(module: Any) -> Projection:
    with _Parts(module) as parts:
        if original_class(module) is nn.Linear:
            return _dense(parts)
        if type(module) is not PackedLinear:
            raise NotFusable(f"its {type(module).__name__} is an unknown kind of Linear")
        if not isinstance(module._kernel, native.NativeProduct):
            raise NotFusable("a layer does not run wholly in C")
        for name in module._buffers:
            parts.optional(name)
        return Projection(module._kernel.layout, parts.optional("bias"))


def _optional_projection(module: nn.Module | None) -> Projection | None:
    return None if module is None else _projection(module)


class _Mlps:
    """Reads a block's MLPs, and notes their activation functions."""

    def __init__(self) -> None:
        self._functions: set[nn.Module] = set()

    def _projections(self, parts: _Parts) -> Mlp:
        joined = parts.optional("gate_up_proj", "input_linear")
        gate, up = (parts.take("gate_proj"), parts.take("up_proj")) if joined is None else (joined, None)
        return _projection(gate), _optional_projection(up), _projection(parts.take("down_proj", "output_linear"))

    def read(self, module: nn.Module | None) -> Mlp:
        if module is None:
            return None, None, None
        with _Parts(module) as parts:
            self._functions.add(parts.take("act_fn", "activation_fn", "activation"))
            return self._projections(parts)

    def read_experts(self, module: nn.Module) -> list[Mlp]:
        if type(module) is not SplitExperts:
            raise NotFusable("its experts are not packed")
        experts = []
        with _Parts(module) as parts:
            parts.optional("act_fn")
            for expert in map(parts.take, map(str, range(module.num_experts))):
                with _Parts(expert) as layers:
                    if type(expert) is not Expert or expert._own_gate or expert._normed:
                        raise NotFusable("its experts are not plain gated MLPs")
                    self._functions.add(setting(expert._shell, "act_fn"))
                    experts.append(self._projections(layers))
        return experts

    def activation(self) -> Activation:
        x = torch.linspace(-8, 8, 33, dtype=torch.float32, device="cpu") ** 3 / 4
        for function in self._functions:
            if not isinstance(function, nn.Module):
                raise NotFusable("its activation function is not a module")
            with _Parts(function):
                pass
        known: dict[Activation, Tensor] = {"SILU": F.silu(x), "GELU_TANH": F.gelu(x, approximate="tanh")}
        for name, y in known.items():
            if all(torch.allclose(function.forward(x.clone()), y, atol=1e-6) for function in self._functions):
                return name
        raise NotFusable("its activation function is neither SiLU nor GELU by tanh")


def _mixture(module: Any, mlps: _Mlps) -> tuple[Mixture, nn.Module | None]:
    """The experts and their router, and the MLP that all tokens share."""
    with _Parts(module) as parts:
        router = parts.take("gate", "router")
        with _Parts(router) as weights:
            scores = _dense(weights)
        jitter = getattr(router, "router_jitter_noise", None)
        routing: Routing = "ROUTE_CHOSEN" if getattr(router, "norm_topk_prob", True) else "ROUTE_ALL"
        if jitter is not None:
            routing = "ROUTE_SPARSE"
        return Mixture(
            mlps.read_experts(parts.take("experts")),
            scores,
            setting(router, "top_k"),
            routing,
            jitter or 0.0,
            _optional_projection(parts.optional("shared_expert_gate")),
        ), parts.optional("shared_expert")


def read_block(block: Any) -> BlockLayout:
    """Return the block's layout. Raises NotFusable for a part that the C code lacks, or that the block lacks."""
    mlps = _Mlps()
    with _Parts(block) as parts:
        attention = parts.take("self_attn")
        with _Parts(attention) as layers:
            _refuse_foreign_rotation(attention)
            joined = layers.optional("qkv_proj")
            linears = [layers.take(f"{name}_proj") for name in "qkv"] if joined is None else [joined, None, None]
            query, key, value = map(_optional_projection, linears)
            output = _projection(layers.take("o_proj"))
            head_norms = _optional_norm(layers.optional("q_norm")), _optional_norm(layers.optional("k_norm"))

        first, second = _norm(parts.take("input_layernorm")), _norm(parts.take("post_attention_layernorm"))
        before, after = (first, second), (None, None)
        if (third := parts.optional("pre_feedforward_layernorm")) is not None:
            before, after = (first, _norm(third)), (second, _norm(parts.take("post_feedforward_layernorm")))  # type: ignore[assignment]
        for dropout in filter(None, map(parts.optional, ("resid_attn_dropout", "resid_mlp_dropout"))):
            with _Parts(dropout):
                pass

        mlp, mixture = parts.take("mlp", "block_sparse_moe"), None
        if "experts" in mlp._modules:
            mixture, mlp = _mixture(mlp, mlps)
            mlp = parts.optional("shared_mlp") if mlp is None else mlp
        shared = mlps.read(mlp)

    head_dim = setting(attention, "head_dim")
    heads = output.layout.columns // head_dim
    return BlockLayout(
        hidden=output.layout.rows,
        heads=heads,
        kv_heads=heads // setting(attention, "num_key_value_groups"),
        head_dim=head_dim,
        scale=setting(attention, "scaling"),
        residual_factor=getattr(block, "residual_multiplier", 1.0),
        activation=mlps.activation(),
        before=before,
        after=after,
        head_norms=head_norms,
        qkv=(query, key, value),
        output=output,
        mlp=shared,
        mixture=mixture,
    )
