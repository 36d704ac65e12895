"""Reading a decoder block's children into a `BlockLayout`.

The children are recognized by their names. block_check.py then confirms by numbers that the layout is right.
"""

from torch import nn

from hf_quant_plugin.kernels.c_parts import BlockLayout, Delta, LayerInput, Norm, Projection, QkvForm, SelfAttention
from hf_quant_plugin.nn.block_mlps import MlpReader
from hf_quant_plugin.nn.known_code import foreign_helper
from hf_quant_plugin.nn.norms import epsilon_of
from hf_quant_plugin.nn.parts import NotFusable, Parts, read_norm, read_projection, setting
from hf_quant_plugin.nn.subclasses import original_class

#: The names under which a block keeps its attention or its delta rule.
MIXER_NAMES = ("self_attn", "linear_attn")
#: The form of an attention, by the names of its projections.
_FORMS: dict[tuple[str, ...], QkvForm] = {
    ("q_proj", "k_proj", "v_proj"): "QKV_SEPARATE",
    ("qkv_proj",): "QKV_JOINED",
    ("q_proj", "k_proj"): "QKV_KEYS_AS_VALUES",
    ("q_proj",): "QKV_QUERIES_ONLY",
}


def mixer_of(block: nn.Module) -> nn.Module | None:
    """The module of a block that mixes its tokens, which is an attention or a delta rule, or None if it has neither."""
    return next((mixer for name in MIXER_NAMES if (mixer := block._modules.get(name)) is not None), None)


def _read_attention(module: nn.Module) -> tuple[SelfAttention, Projection]:
    """Read an attention and its output projection."""
    with Parts(module) as parts:
        names = tuple(
            name for name in ("qkv_proj", "q_proj", "k_proj", "v_proj") if module._modules.get(name) is not None
        )
        if names not in _FORMS:
            raise NotFusable(f"its {type(module).__name__} has no q_proj")
        qkv = [read_projection(parts.take(name)) for name in names]
        output = read_projection(parts.take("o_proj"))
        head_dim = setting(module, "head_dim")
        heads = output.layer.columns // head_dim
        norms = [parts.optional(f"{name}_norm") for name in "qkv"]
        return SelfAttention(
            heads=heads,
            kv_heads=heads // setting(module, "num_key_value_groups"),
            head_dim=head_dim,
            form=_FORMS[names],
            is_gated=names[0] == "q_proj" and qkv[0].layer.rows == 2 * output.layer.columns,
            scale=setting(module, "scaling"),
            qkv=qkv,
            head_norms=[None if norm is None else read_norm(norm, head_dim) for norm in norms],
            sinks=parts.optional("sinks"),
        ), output


def _read_delta(module: nn.Module) -> tuple[Delta, Projection]:
    """Read a gated delta rule and its output projection."""
    with Parts(module) as parts:
        norm = parts.take("norm")
        with Parts(parts.take("conv1d")) as convolution, Parts(norm) as gain:
            return Delta(
                key_heads=setting(module, "num_k_heads"),
                value_heads=setting(module, "num_v_heads"),
                key_dim=setting(module, "head_k_dim"),
                value_dim=setting(module, "head_v_dim"),
                inputs=[read_projection(parts.take(f"in_proj_{name}")) for name in ("qkv", "z", "b", "a")],
                taps=convolution.take("weight"),
                log_rates=parts.take("A_log"),
                step_biases=parts.take("dt_bias"),
                norm=Norm(gain.take("weight"), epsilon_of(norm)),
            ), read_projection(parts.take("out_proj"))


def _read_norms(parts: Parts) -> tuple[tuple[Norm, ...], tuple[Norm, ...]]:
    """Read the norms before each half of a block, and those after each half if it has them."""
    first, second = read_norm(parts.take("input_layernorm")), read_norm(parts.take("post_attention_layernorm"))
    if (third := parts.optional("pre_feedforward_layernorm")) is None:
        return (first, second), ()
    # As in Gemma, `post_attention_layernorm` then normalizes the attention's result, and not the MLP's input.
    return (first, read_norm(third)), (second, read_norm(parts.take("post_feedforward_layernorm")))


def _read_layer_input(parts: Parts, mlps: MlpReader) -> LayerInput | None:
    if (gate := parts.optional("per_layer_input_gate")) is None:
        return None
    mlps.note(parts.take("act_fn"))
    output = read_projection(parts.take("per_layer_projection"))
    return LayerInput(read_projection(gate), output, read_norm(parts.take("post_per_layer_input_norm")))


def refuse_foreign_helpers(modules: list[nn.Module]) -> None:
    """Raise NotFusable if the code of these modules calls a function or a method that has been patched."""
    if name := foreign_helper({*map(original_class, modules)}):
        raise NotFusable(f"{name} has been patched")


def read_block(block: nn.Module) -> BlockLayout:
    """The layout of a decoder block. Raises NotFusable if it lacks a part, or has one that the C code lacks."""
    mlps = MlpReader()
    attention = delta = mixture = None
    with Parts(block) as parts:
        if (mixer := parts.optional("self_attn")) is not None:
            attention, output = _read_attention(mixer)
        else:
            delta, output = _read_delta(parts.take("linear_attn"))
        before, after = _read_norms(parts)
        for dropout in filter(None, map(parts.optional, ("resid_attn_dropout", "resid_mlp_dropout"))):
            with Parts(dropout):
                pass

        mlp = parts.take("mlp", "block_sparse_moe")
        if "experts" in mlp._modules:
            mixture, mlp = mlps.read_mixture(mlp)
            if mlp is None:
                mlp = parts.optional("shared_mlp")
        elif (experts := parts.optional("experts")) is not None:
            mixture = mlps.read_side_mixture(parts, experts, output.layer.rows)
        shared = None if mlp is None else mlps.read(mlp)
        layer_input = _read_layer_input(parts, mlps)
        output_scale = parts.optional("layer_scalar")
    refuse_foreign_helpers([*block.modules()])
    return BlockLayout(
        hidden=output.layer.rows,
        residual_factor=getattr(block, "residual_multiplier", 1.0),
        activation=mlps.activation(),
        before=before,
        after=after,
        attention=attention,
        delta=delta,
        output=output,
        mlp=shared,
        mixture=mixture,
        layer_input=layer_input,
        output_scale=output_scale,
    )
