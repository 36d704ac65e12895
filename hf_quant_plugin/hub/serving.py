"""What vLLM needs from a compressed-tensors checkpoint. The rules come from reading its source; it is never imported.

See `model_executor/layers/quantization/compressed_tensors` there, and `verify_with_parallel_config`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.scheme import PACKED_INT, Scheme
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.modeling.fused import fused_sets
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.linear import is_conv1d, is_packable

VLLM_VERSION = "0.35"
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_MARLIN_GROUPS = (None, 32, 64, 128)
#: Tensor parallelism splits the inputs of the first and the outputs of the second.
_SPLIT_INPUTS = ("o_proj", "out_proj", "down_proj", "w2", "wo", "c_proj", "fc2", "linear_fc2", "dense_4h_to_h")
_SPLIT_OUTPUTS = ("q_proj", "qkv_proj", "q_b_proj", "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "c_fc")
_EXPERT = re.compile(r"(.*experts)\.\d+\.\w+")


@dataclass
class Serving:
    #: Reasons why vLLM would refuse or misread the checkpoint.
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    tensor_parallel: list[int] = field(default_factory=list)

    def lines(self) -> list[str]:
        if self.problems:
            return [f"vLLM {VLLM_VERSION} cannot load this checkpoint:", *self.problems]
        sizes = ", ".join(map(str, self.tensor_parallel))
        return [f"The config meets the rules of vLLM {VLLM_VERSION}. Tensor-parallel sizes: {sizes}.", *self.cautions]


@dataclass(frozen=True)
class _Layer:
    name: str  # as stored
    rows: int
    columns: int
    scheme: Scheme | None
    is_head: bool

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


def check_serving(model: nn.Module, config: CompressedConfig | None) -> Serving:
    """`model` has its experts split, and may be dense or packed and on the meta device. `config` is what is saved."""
    config = config or CompressedConfig(groups=())
    layers = list(_layers(model, config))
    overlaps, misread = _targets(layers, config)
    problems = [*_layout(config), *_schemes(layers), *_fusions(layers), *misread]
    heads = _heads(model.config)
    shapes = {(layer.leaf, layer.rows, layer.columns, layer.scheme): layer for layer in layers}.values()
    sizes = [n for n in TENSOR_PARALLEL_SIZES if _divides(n, heads) and all(_splits(layer, n) for layer in shapes)]
    return Serving(problems, [*overlaps, *_slow_paths(layers)], [] if problems else sizes)


def _layers(model: Any, config: CompressedConfig) -> Iterator[_Layer]:
    names, head = DiskNames(model), model.get_output_embeddings()
    for name, module in model.named_modules():
        if is_conv1d(module):
            columns, rows = module.weight.shape
        elif is_packable(module) or hasattr(module, "scheme"):
            rows, columns = module.out_features, module.in_features
        else:
            continue
        stored = names.of(name)
        scheme = config.scheme_for([stored, name], (*class_names(module), "Linear"))
        yield _Layer(stored, rows, columns, scheme, module is head)


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first


def _layout(config: CompressedConfig) -> Iterator[str]:
    if config.module_layout:
        yield "Its layers are stored as transformers holds them in memory, which only this plugin reads."
    cache = config.kv_cache_scheme
    if cache is not None and (cache.type, cache.num_bits) != ("float", 8):
        yield f"The cache is {cache}; it must be FP8."


def _refusal(scheme: Scheme) -> str | None:
    weights, inputs = scheme.weights, scheme.input_activations
    if scheme.has_channel_scale:
        return "it scales its inputs at run time; use TEQ with folding"
    if weights.actorder == "group":
        return "g_idx is no longer read; use actorder 'weight'"
    if weights.is_mxfp4 or (weights.is_nvfp4 and (inputs is None or inputs.is_nvfp4)):
        return None
    by_row, per_token = weights.strategy in ("group", "channel"), inputs is not None and inputs.strategy == "token"
    if weights.type == "float":
        known = not weights.is_fp4 and weights.strategy != "group" and (inputs is None or inputs.type == "float")
    elif inputs is None:
        known = by_row and scheme.format == PACKED_INT
    elif inputs.type == "float":
        known = (weights.num_bits, inputs.num_bits, weights.strategy) == (4, 8, "group") and per_token
    elif scheme.format == PACKED_INT:
        known = by_row and inputs.num_bits in (4, 8) and inputs.symmetric and inputs.strategy != "tensor"
    elif weights.num_bits == 8:
        known = weights.strategy in ("tensor", "channel") and (per_token or not inputs.dynamic)
        known &= weights.symmetric and inputs.num_bits == 8
    else:
        known = (weights.num_bits, inputs.num_bits) == (4, 8) and by_row and per_token and weights.symmetric
    return None if known else f"there is no kernel for it in the format {scheme.format}"


def _schemes(layers: list[_Layer]) -> Iterator[str]:
    by_scheme: dict[Scheme, list[_Layer]] = defaultdict(list)
    for layer in layers:
        if layer.scheme is not None:
            by_scheme[layer.scheme].append(layer)
    for scheme, members in by_scheme.items():
        if reason := _refusal(scheme):
            yield f"The scheme {scheme} ({_some(layer.name for layer in members)}): {reason}."
        elif ragged := [layer.name for layer in members if layer.columns % (scheme.weights.group_size or 1)]:
            yield f"The group size {scheme.weights.group_size} does not divide the inputs of {_some(ragged)}."


def _fusions(layers: list[_Layer]) -> Iterator[str]:
    """Fused projections share one kernel call, and so do all the experts of a layer."""
    schemes = {layer.name: layer.scheme for layer in layers}
    experts: dict[str, list[str]] = defaultdict(list)
    for match in filter(None, map(_EXPERT.fullmatch, schemes)):
        experts[match[1]].append(match[0])
    others = fused_sets(name for name in schemes if not _EXPERT.fullmatch(name))
    sets = {**{f"{names[0]} with {_leaves(names[1:])}": names for names in others}, **experts}
    if mixed := [label for label, names in sets.items() if len({schemes[name] for name in names}) > 1]:
        yield f"Layers that it fuses differ in scheme ({_some(mixed)}); quantize or ignore them together."


def _leaves(names: Iterable[str]) -> str:
    return ", ".join(name.rpartition(".")[2] for name in names)


def _targets(layers: list[_Layer], config: CompressedConfig) -> tuple[list[str], list[str]]:
    """vLLM sees stored names only, takes the first target that matches, and gives the head a class of its own."""
    schemes = {target: group.scheme for group in config.groups for target in group.targets}
    order = {target: index for index, target in enumerate(schemes)}
    targets, ignore = Matcher(schemes), Matcher(config.ignore)
    overlapping, misread = [], []
    for layer in layers:
        found = sorted(targets.matches([layer.name]), key=order.__getitem__)
        found += ["Linear"] * ("Linear" in schemes and not layer.is_head)
        seen = [] if ignore.best([layer.name]) else [schemes[target] for target in found]
        if next(iter(seen), None) != layer.scheme:
            misread.append(layer.name)
        elif len(set(seen)) > 1:
            overlapping.append(layer.name)
    cautions, problems = [], []
    if overlapping:
        cautions.append(f"Targets overlap on {_some(overlapping)}, so the order of config_groups matters.")
    if misread:
        problems.append(f"It would read targets and ignore as another scheme than is stored for {_some(misread)}.")
    return cautions, problems


def _slow_paths(layers: list[_Layer]) -> Iterator[str]:
    for scheme in dict.fromkeys(layer.scheme for layer in layers if layer.scheme is not None):
        weights = scheme.weights
        marlin = weights.num_bits in (4, 8) and weights.group_size in _MARLIN_GROUPS
        if weights.type == "int" and scheme.input_activations is None and not marlin:
            yield f"The Marlin kernel does not take {scheme}; whether another does depends on the GPU."


def _heads(config: Any) -> set[tuple[int, int]]:
    """The counts of query heads and of key and value heads, which may differ from block to block."""
    text, found = config.get_text_config(), set()
    for block in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        heads, kv_heads = (getattr(block, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
        if isinstance(heads, int):
            found.add((heads, kv_heads if isinstance(kv_heads, int) and kv_heads > 0 else heads))
    return found


def _divides(size: int, counts: set[tuple[int, int]]) -> bool:
    """Key and value heads are shared out, or else repeated."""
    return all(heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0) for heads, kv_heads in counts)


def _splits(layer: _Layer, size: int) -> bool:
    """Whether each rank gets whole groups or blocks."""
    weights = layer.scheme.weights if layer.scheme else None
    height, width = (weights.block_structure or (1, weights.group_size or 1)) if weights else (1, 1)
    if size > 1 and layer.leaf in _SPLIT_INPUTS:
        return layer.columns % (size * width) == 0
    return size == 1 or layer.leaf not in _SPLIT_OUTPUTS or layer.rows % (size * height) == 0
