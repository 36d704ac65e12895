"""The verdict on whether vLLM loads a compressed-tensors checkpoint.

vLLM is never imported here; `tests/vllm` compares the verdict with vLLM's own loader. The rules for schemes and for
layers, which presets follow too, are in `schemes.py` and `layers.py`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.formats.compressed_tensors import STATIC_CACHES, CompressedConfig
from hf_quant_plugin.formats.grids import MXFP6
from hf_quant_plugin.formats.scheme import PACKED_INT, Scheme
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.modeling.blocks import find_towers
from hf_quant_plugin.modeling.cache_size import block_configs
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.experts import SplitExperts, is_fused_experts
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d, is_packable
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.base import Verdict
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer, fused_modules
from hf_quant_plugin.write.runtimes.vllm.layers import (
    W4AFP8_EXPERT_MULTIPLE,
    W4AFP8_LINEAR_MULTIPLE,
    has_dense_tables,
    layer_refusals,
    misses_w4afp8_kernel,
)
from hf_quant_plugin.write.runtimes.vllm.schemes import MARLIN_GROUP_SIZES, is_w4a8, is_w4afp8, scheme_refusal

VLLM_VERSION = "0.35"
#: This is vLLM's first release with a method for MXFP6 experts.
_MXFP6_EXPERTS_VERSION = "0.36"
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
#: Tensor parallelism splits the inputs of the layers in the first list, and the outputs of those in the second.
_SPLIT_INPUTS = ("o_proj", "out_proj", "down_proj", "w2", "wo", "c_proj", "fc2", "linear_fc2", "dense_4h_to_h")
_SPLIT_OUTPUTS = ("q_proj", "qkv_proj", "q_b_proj", "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "c_fc")


@dataclass
class VllmVerdict(Verdict):
    """Whether vLLM loads a checkpoint, and how it can be served."""

    #: The tensor-parallel sizes at which the checkpoint loads.
    tensor_parallel: list[int] = field(default_factory=list)
    #: The release of vLLM that the verdict is about.
    version: str = VLLM_VERSION

    def lines(self) -> list[str]:
        """The verdict as a headline, followed by the problems or the cautions."""
        if self.problems:
            return [f"vLLM {self.version} cannot load this checkpoint:", *self.problems]
        sizes = ", ".join(map(str, self.tensor_parallel))
        return [f"The config meets the rules of vLLM {self.version}. Tensor-parallel sizes: {sizes}.", *self.cautions]


def check_serving(model: PreTrainedModel, config: CompressedConfig | None) -> VllmVerdict:
    """The verdict on the checkpoint that has this model and this saved quantization config.

    The model may be on the meta device, and may have its Linears dense or its experts fused.
    """
    config = config or CompressedConfig(groups=())
    model_type = model_type_of(model)
    layers = list(_served_layers(model, config))
    sets = fused_modules(layers, model_type)
    overlaps, misread = _target_findings(layers, config)
    problems = [
        *_config_problems(config),
        *_scheme_problems(layers),
        *_layer_problems(sets, model_type),
        *_fusion_problems(sets),
        *misread,
        *_table_problems(model, config),
    ]
    if model_type == "gpt_oss":
        problems += _gpt_oss_problems(layers, config)
    heads = _head_counts(model.config)
    shapes = {(layer.leaf, layer.routed, layer.rows, layer.columns, layer.scheme): layer for layer in layers}.values()
    sizes = [
        n for n in TENSOR_PARALLEL_SIZES if _splits_heads(n, heads) and all(_splits_layer(layer, n) for layer in shapes)
    ]
    verdict = VllmVerdict(problems, [*overlaps, *_slow_paths(sets)], [] if problems else sizes)
    if any(layer.routed and layer.scheme and layer.scheme.weights.grid is MXFP6 for layer in layers):
        verdict.version = _MXFP6_EXPERTS_VERSION
        verdict.cautions.append(f"MXFP6 experts need vLLM {verdict.version} or later, and its Humming kernels on CUDA.")
    return verdict


def _table_problems(model: PreTrainedModel, config: CompressedConfig) -> Iterator[str]:
    """Yield vLLM's problems with the packed embedding tables."""
    tables = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    for name, module in tables:
        if (scheme := config.scheme_for([DiskNames(model).of(name), name], class_names(module))) is None:
            continue
        weights = scheme.weights
        is_plain = scheme.format == PACKED_INT and weights.symmetric and weights.strategy in ("group", "channel")
        if has_dense_tables(model_type_of(model)) or module is not model.get_input_embeddings():
            yield f"It loads the table {name} only dense."
        elif _ties_embeddings(model.config):
            yield "It cannot tie a head to a packed table; the two must be stored apart."
        elif not is_plain or weights.num_bits not in (2, 4, 8) or weights.actorder == "group":
            yield f"The table is {scheme}; it must be symmetric integers of 2, 4 or 8 bits, packed."


def _ties_embeddings(config: PreTrainedConfig) -> bool:
    """Whether the config ties the head to the embedding. A multimodal one says so in its text part or at the top."""
    return getattr(config.get_text_config(), "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))


def _split_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The model's named modules, as if all its experts were split. The model is not changed."""
    for name, module in model.named_modules():
        if is_fused_experts(module):
            yield from SplitExperts(module).named_modules(prefix=name)
        else:
            yield name, module


def _served_layers(model: PreTrainedModel, config: CompressedConfig) -> Iterator[ServedLayer]:
    """Yield each Linear of the model with its stored scheme, under the name by which vLLM matches it."""
    names = DiskNames(model)
    head = model.get_output_embeddings()
    for name, module in _split_modules(model):
        if is_conv1d(module):
            columns, rows = module.weight.shape
        elif is_packable(module) or isinstance(module, PackedLinear):
            rows, columns = module.out_features, module.in_features
        else:
            continue
        stored = names.of(name)
        scheme = config.scheme_for([stored, name], (*class_names(module), "Linear"))
        if module is head and "." not in stored:
            # vLLM renames only targets that have a dot, so this one has to match the name of vLLM's own module.
            stored = "language_model.lm_head" if find_towers(model) else "lm_head"
        yield ServedLayer(stored, rows, columns, scheme, module is head)


def _config_problems(config: CompressedConfig) -> Iterator[str]:
    """Yield vLLM's problems with the checkpoint's layout and with its key-value cache."""
    if config.module_layout:
        yield "Its layers are stored as transformers holds them in memory, which only this plugin reads."
    cache = config.kv_cache_scheme
    if cache is not None and ((cache.type, cache.num_bits) != ("float", 8) or cache.strategy not in STATIC_CACHES):
        yield f"The cache is {cache}; it must be FP8, with a scale per tensor or per head."


def _gpt_oss_problems(layers: list[ServedLayer], config: CompressedConfig) -> Iterator[str]:
    """Yield the problem that vLLM would misread the experts of gpt-oss, if the config has it.

    vLLM skips experts that are stored one by one, and looks for their scheme under names that `ignore` lacks.
    """
    if any(layer.routed and layer.scheme for layer in layers) or config.scheme_for((), ["Linear"]):
        yield "It would misread the experts of gpt-oss; quantize only the attention, with a pattern as the target."


def _scheme_problems(layers: list[ServedLayer]) -> Iterator[str]:
    """Yield a problem for each scheme that vLLM does not take."""
    by_kind: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
    for layer in layers:
        if layer.scheme is not None:
            by_kind[layer.scheme, layer.routed].append(layer.name)
    for (scheme, routed), names in by_kind.items():
        if reason := scheme_refusal(scheme, routed):
            yield f"The scheme {scheme} ({some(names, 1)}): {reason}."


def _layer_problems(sets: list[list[ServedLayer]], model_type: str) -> Iterator[str]:
    """Yield a problem for each reason why vLLM refuses some layers although it takes their scheme."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for members in sets:
        for reason, layer in layer_refusals(members, model_type):
            by_reason[reason].append(layer.name)
    for reason, names in by_reason.items():
        yield f"Some layers cannot have their scheme ({some(names, 1)}), since {reason}; add them to --ignore."


def _fusion_problems(sets: list[list[ServedLayer]]) -> Iterator[str]:
    """Yield a problem if layers that vLLM runs in one kernel call differ in scheme.

    Fused projections share a call, and so do all the experts of a block.
    """
    mixed = [
        experts_of(first.name) or f"{first.name} with {', '.join(layer.leaf for layer in others)}"
        for first, *others in sets
        if any(layer.scheme != first.scheme for layer in others)
    ]
    if mixed:
        yield f"Layers that it fuses differ in scheme ({some(mixed, 1)}); quantize or ignore them together."


def _target_findings(layers: list[ServedLayer], config: CompressedConfig) -> tuple[list[str], list[str]]:
    """The cautions and the problems that come from the way in which vLLM matches the config's targets.

    vLLM sees stored names only, takes the first target that matches, and gives the head a class of its own.
    """
    schemes = {target: group.scheme for group in config.groups for target in group.targets}
    order = {target: index for index, target in enumerate(schemes)}
    targets, ignore = Matcher(schemes), Matcher(config.ignore)
    overlapping, misread = [], []
    for layer in layers:
        found = sorted(targets.matches([layer.name]), key=order.__getitem__)
        if "Linear" in schemes and not layer.is_head:
            found.append("Linear")
        seen = [] if ignore.best([layer.name]) else [schemes[target] for target in found]
        if next(iter(seen), None) != layer.scheme:
            misread.append(layer.name)
        elif len(set(seen)) > 1:
            overlapping.append(layer.name)
    cautions, problems = [], []
    if overlapping:
        cautions.append(f"Targets overlap on {some(overlapping, 1)}, so the order of config_groups matters.")
    if misread:
        problems.append(f"It would read targets and ignore as another scheme than is stored for {some(misread, 1)}.")
    return cautions, problems


def _slow_paths(sets: list[list[ServedLayer]]) -> list[str]:
    """Cautions about schemes that vLLM loads, but does not run on its usual kernel or on every device."""
    cautions = []
    for scheme, routed in dict.fromkeys((members[0].scheme, members[0].routed) for members in sets):
        if scheme is None or scheme.weights.type != "int":
            continue
        weights = scheme.weights
        marlin_bits = weights.num_bits == 4 or (weights.num_bits == 8 and weights.symmetric)
        if scheme.input_activations is None and not (marlin_bits and weights.group_size in (None, *MARLIN_GROUP_SIZES)):
            cautions.append(f"The Marlin kernel does not take {scheme}; whether another does depends on the GPU.")
        elif routed and is_w4a8(scheme):
            cautions.append("W4A8 experts run only on CPUs.")
        elif is_w4afp8(scheme):
            cautions.append("W4AFP8 needs a Hopper GPU and bfloat16.")
    if odd := [members[0].name for members in sets if misses_w4afp8_kernel(members)]:
        cautions.append(
            f"The W4AFP8 kernel needs outputs in multiples of {W4AFP8_LINEAR_MULTIPLE}; add {some(odd, 1)} to --ignore."
        )
    return list(dict.fromkeys(cautions))


def _head_counts(config: PreTrainedConfig) -> set[tuple[int, int]]:
    """The pairs of a number of query heads and a number of key-value heads that the model's blocks have."""
    found = set()
    for block in block_configs(config):
        heads, kv_heads = (getattr(block, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
        if isinstance(heads, int):
            found.add((heads, kv_heads if isinstance(kv_heads, int) and kv_heads > 0 else heads))
    return found


def _splits_heads(size: int, counts: set[tuple[int, int]]) -> bool:
    """Whether `size` ranks can share the attention heads. Key-value heads may be repeated instead of shared out."""
    return all(heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0) for heads, kv_heads in counts)


def _splits_layer(layer: ServedLayer, size: int) -> bool:
    """Whether each of `size` tensor-parallel ranks gets whole groups or blocks of the layer."""
    height = width = 1
    if layer.scheme and is_w4afp8(layer.scheme):
        height = width = W4AFP8_EXPERT_MULTIPLE if layer.routed else W4AFP8_LINEAR_MULTIPLE
    elif layer.scheme:
        height, width = layer.scheme.weights.block_structure or (1, layer.scheme.weights.group_size or 1)
    if size > 1 and layer.leaf in _SPLIT_INPUTS:
        return layer.columns % (size * width) == 0
    return size == 1 or layer.leaf not in _SPLIT_OUTPUTS or layer.rows % (size * height) == 0
