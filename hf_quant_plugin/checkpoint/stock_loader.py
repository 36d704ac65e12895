"""The checkpoints that stock transformers, with compressed-tensors and without this plugin, must be made to refuse.

The rules follow `integrations/compressed_tensors.py` in transformers. `tests/checkpoint/test_stock_loader.py` runs it.
"""

from collections.abc import Sequence

from torch import nn

from hf_quant_plugin.formats.compressed_tensors import LINEARS_GUARD, CompressedConfig, Group
from hf_quant_plugin.formats.grids import MXFP8, NVFP4
from hf_quant_plugin.formats.scheme import PACKED_INT, Scheme
from hf_quant_plugin.formats.targets import Matcher
from hf_quant_plugin.modeling.expert_names import mentions_experts
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.cache_argument import OLDEST_CACHE_ARGUMENT, cache_parameter
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.experts import SplitExperts, is_fused_experts
from hf_quant_plugin.nn.quantized_cache import attention_modules

#: The stock loader gives these experts a Linear for each projection, and so reads them like any other layer.
_EXPERTS_READ_AS_LINEARS = ("Llama4TextExperts",)
#: compressed-tensors rounds the cache only of attention modules that have one of these layers.
_CACHE_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def stock_refusal(model: nn.Module, config: CompressedConfig, names: DiskNames) -> str | None:
    """A few words on what stock transformers would misread in a model's checkpoint, or None if it may try.

    It may try where it reads the checkpoint rightly, if only with `dequantize=True`, and where it raises by itself.
    """
    if not all(group.scheme.weights.grid.is_portable for group in config.groups):
        return "grids of llama.cpp"
    if config.module_layout:
        return "layers stored as they multiply"
    if any(group.scheme.has_channel_scale for group in config.groups):
        return "input scales of TEQ"
    if LINEARS_GUARD in config.guards and has_packed_table(model):
        return "a packed embedding and mixed widths"
    if config.kv_cache_scheme is not None and not _rounds_the_same_caches(model, config):
        return "a quantized cache in this architecture"
    for name, module in model.named_modules():
        is_experts = isinstance(module, SplitExperts) or is_fused_experts(module)
        if is_experts and (reason := _experts_refusal(name, module, config.groups, names)):
            return reason
    return None


def has_packed_table(model: nn.Module) -> bool:
    """Whether a model has a packed embedding."""
    return any(isinstance(module, PackedEmbedding) for module in model.modules())


def _rounds_the_same_caches(model: nn.Module, config: CompressedConfig) -> bool:
    """Whether the stock loader rounds each cache that has scales, and no other. It does not consult `ignore`."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False  # Cross-attention bypasses the object that compressed-tensors puts in the cache's place.
    ignore = Matcher(config.ignore)
    for name, attention in attention_modules(model).items():
        if getattr(attention, "is_kv_shared_layer", False):
            continue  # Such a layer reads the cache of an earlier layer, and writes none.
        is_rounded_by_stock = (
            "attention" in type(attention).__name__.lower()
            and any(hasattr(attention, projection) for projection in _CACHE_PROJECTIONS)
            and cache_parameter(attention.forward) not in (None, OLDEST_CACHE_ARGUMENT)
        )
        if is_rounded_by_stock != (ignore.best([name]) is None):
            return False
    return True


def _experts_refusal(name: str, experts: nn.Module, groups: Sequence[Group], names: DiskNames) -> str | None:
    """A few words on why stock transformers would misread a layer's experts, or None if it would not.

    The stock loader expands all experts of a model with one scheme, and then stacks them.
    """
    is_split = isinstance(experts, SplitExperts)
    if getattr(experts, "fused_class", type(experts)).__name__ in _EXPERTS_READ_AS_LINEARS:
        # The stock loader does not take fused tensors apart, and would leave those Linears at their random values.
        return None if is_split else "dense experts"
    if not is_split and not names.saves_experts_apart:
        return None
    if not names.stacks_experts(name):
        # The stock loader would leave the experts at their random initial values.
        return "quantized experts of this architecture" if is_split else None
    if not groups:
        return "dense experts"
    assumed = _assumed_scheme(groups)
    for schemes in _schemes_by_projection(experts):
        # The stock loader passes dense weights on only beside FP8, and cannot tell which experts they belong to.
        if None in schemes and (len(schemes) > 1 or not _is_fp8(assumed)):
            return "dense experts"
        for scheme in sorted(filter(None, schemes), key=str):
            if reason := _scheme_refusal(scheme):
                return reason
            if _decoding(scheme) != _decoding(assumed):
                return "experts among layers of other schemes"
    return None


def _schemes_by_projection(experts: nn.Module) -> list[set[Scheme | None]]:
    """The set of schemes that each projection has across a layer's experts. None stands for a dense projection."""
    if not isinstance(experts, SplitExperts):
        return [{None}]
    projections = [projection for parts in experts.layout.values() for projection in parts]
    return [
        {getattr(experts.get_submodule(f"{index}.{projection}"), "scheme", None) for index in range(len(experts))}
        for projection in projections
    ]


def _assumed_scheme(groups: Sequence[Group]) -> Scheme:
    """The scheme that the stock loader takes for that of all experts. It does not match targets to find it."""
    groups = _in_written_order(groups)
    by_pattern = [g for g in groups if any(t.startswith("re:") and mentions_experts(t) for t in g.targets)]
    by_name = [g for g in groups if any(not t.startswith("re:") for t in g.targets)]
    return (by_pattern or by_name or groups)[0].scheme


def _in_written_order(groups: Sequence[Group]) -> list[Group]:
    """The groups as config.json lists them. Its keys are sorted, so `group_10` comes before `group_2`."""
    return [groups[index] for index in sorted(range(len(groups)), key=str)]


def _scheme_refusal(scheme: Scheme) -> str | None:
    """A few words on why stock transformers would misread experts of this scheme, or None if it would not.

    Of an expert's tensors, the stock loader reads only the codes and `weight_scale`.
    """
    weights = scheme.weights
    if weights.grid is NVFP4:
        return "NVFP4 experts"
    if weights.grid is MXFP8:
        return "MXFP8 experts"
    if scheme.input_activations is not None:
        return "experts with quantized inputs"
    if not weights.symmetric:
        return "experts with zero points"
    if _is_fp8(scheme) and weights.strategy not in ("tensor", "channel"):
        return "FP8 experts in blocks or groups"
    if weights.type == "int" and scheme.format != PACKED_INT:
        return "integer experts that are not packed"
    return None


def _is_fp8(scheme: Scheme) -> bool:
    return (scheme.weights.type, scheme.weights.num_bits) == ("float", 8)


def _decoding(scheme: Scheme) -> tuple[str, int, bool]:
    """The traits that two schemes must share for one to expand the other's codes rightly.

    The group size is not among them, since another size makes the stock loader raise by itself.
    """
    return "fp8" if _is_fp8(scheme) else scheme.format, scheme.weights.num_bits, scheme.weights.symmetric
