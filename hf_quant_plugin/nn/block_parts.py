"""Reading a decoder block's children into a `BlockLayout`.

The children are recognized by their names. block_check.py then confirms by numbers that the layout is right.
"""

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

#: The packages whose code a fused block may replace. Any other code may do more than its result shows. The `kernels`
#: package is among them because transformers has it wrap the attention.
_KNOWN_CODE = ("transformers.", "kernels.", "torch.", "hf_quant_plugin.")


class NotFusable(ValueError):
    """Raised for a block that cannot be fused. The message is the reason that `print(model)` shows."""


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
    """Raise NotFusable if the rotary embedding in the model's file has been patched.

    A patched one may agree on the few tokens of the check, and differ on longer inputs.
    """
    helpers = inspect.unwrap(original_class(attention).forward).__globals__
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        helper = helpers.get(name)
        # The `kernels` package turns these functions into modules.
        if helper is not None and not is_known_code(helper.forward if isinstance(helper, nn.Module) else helper):
            raise NotFusable(f"{name} has been patched")


class _Parts:
    """A context that hands out a module's children and tensors, and makes sure that the caller uses all of them.

    It raises NotFusable on exit if any is left, since the module then does more than the fused block would. It also
    refuses a module that is in training mode or runs unknown code.
    """

    def __init__(self, module: nn.Module) -> None:
        self._name = type(module).__name__
        if "forward" in vars(module) or not is_known_code(original_class(module).forward):
            raise NotFusable(f"its {self._name} has an adapter or a forward of its own")
        if module.training:
            raise NotFusable("it is in training mode")
        members = {**module._modules, **module._parameters, **module._buffers}
        self._left = {name: member for name, member in members.items() if member is not None}

    def optional(self, *names: str) -> Any:
        """Take the child or tensor that has the first of these names, or return None if the module has none of them."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        """Take the child or tensor that has the first of these names, or raise NotFusable."""
        if (member := self.optional(*names)) is None:
            raise NotFusable(f"its {self._name} has no {names[0]}")
        return member

    def __enter__(self) -> "_Parts":
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None and self._left:
            raise NotFusable(f"its {self._name} also has {', '.join(self._left)}")


def _norm(module: nn.Module) -> Norm:
    """Read a LayerNorm, or an RMSNorm that runs on the C kernel."""
    with _Parts(module) as parts:
        if type(module) is nn.LayerNorm:
            return Norm(parts.take("weight"), module.eps, bias=parts.optional("bias"), centers=True)
        if (offset := offset_of(module)) is None:
            raise NotFusable(f"its {type(module).__name__} is an unknown norm")
        return Norm(parts.take("weight"), epsilon_of(module), offset)


def _optional_norm(module: nn.Module | None) -> Norm | None:
    return None if module is None else _norm(module)


def _dense(parts: _Parts) -> Projection:
    """Read the weight and bias of a dense Linear or of a router."""
    weight = parts.take("weight")
    if type(weight) not in native.PLAIN_TYPES or weight.dim() != 2:
        raise NotFusable("a weight is not a plain matrix")
    return Projection(dense_layout(weight), parts.optional("bias"))


def _projection(module: nn.Module) -> Projection:
    """Read a dense or packed Linear."""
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
    """A reader for a block's MLPs and experts, which collects their activation functions on the way."""

    def __init__(self) -> None:
        self._functions: set[nn.Module] = set()

    def _projections(self, parts: _Parts) -> Mlp:
        joined = parts.optional("gate_up_proj", "input_linear")
        if joined is None:
            gate, up = parts.take("gate_proj"), parts.take("up_proj")
        else:
            gate, up = joined, None
        return _projection(gate), _optional_projection(up), _projection(parts.take("down_proj", "output_linear"))

    def read(self, module: nn.Module | None) -> Mlp:
        """The projections of a gated MLP. All three are None if there is no MLP."""
        if module is None:
            return None, None, None
        with _Parts(module) as parts:
            self._functions.add(parts.take("act_fn", "activation_fn", "activation"))
            return self._projections(parts)

    def read_experts(self, module: nn.Module) -> list[Mlp]:
        """The projections of each expert of a mixture."""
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
        """The activation function that all the MLPs read so far compute, which is recognized by its values."""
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


def _mixture(module: nn.Module, mlps: _Mlps) -> tuple[Mixture, nn.Module | None]:
    """Read a mixture of experts. Also returns the MLP that all tokens share, if the module has one."""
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


def read_block(block: nn.Module) -> BlockLayout:
    """The layout of a decoder block. Raises NotFusable if it lacks a part, or has one that the C code lacks."""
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
        before = first, second
        after: tuple[Norm | None, Norm | None] = None, None
        if (third := parts.optional("pre_feedforward_layernorm")) is not None:
            # As in Gemma, `post_attention_layernorm` then normalizes the attention's result, and not the MLP's input.
            before = first, _norm(third)
            after = second, _norm(parts.take("post_feedforward_layernorm"))
        for dropout in filter(None, map(parts.optional, ("resid_attn_dropout", "resid_mlp_dropout"))):
            with _Parts(dropout):
                pass

        mlp = parts.take("mlp", "block_sparse_moe")
        mixture = None
        if "experts" in mlp._modules:
            mixture, mlp = _mixture(mlp, mlps)
            if mlp is None:
                mlp = parts.optional("shared_mlp")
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
