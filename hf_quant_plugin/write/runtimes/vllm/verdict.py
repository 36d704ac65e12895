"""The verdict on whether vLLM loads a compressed-tensors checkpoint. vLLM is never imported; `tests/vllm` asks it.

The rules for schemes and layers, which presets follow too, are in `write/runtimes/vllm/schemes.py` and
`vllm_layers.py`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.stock_loader import has_packed_table, stock_refusal
from hf_quant_plugin.formats.compressed_tensors import STATIC_CACHES, CompressedConfig
from hf_quant_plugin.formats.scheme import PACKED_INT, Scheme
from hf_quant_plugin.formats.targets import Matcher, class_names
from hf_quant_plugin.modeling.blocks import find_towers
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.nn.experts import SplitExperts, is_fused_experts
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d, is_packable
from hf_quant_plugin.write.runtimes.vllm.layers import (
    W4AFP8_EXPERT_MULTIPLE,
    W4AFP8_LINEAR_MULTIPLE,
    ServedLayer,
    has_dense_tables,
    layer_refusals,
    misses_w4afp8_kernel,
    served_sets,
)
from hf_quant_plugin.write.runtimes.vllm.schemes import is_w4a8, is_w4afp8, scheme_refusal

VLLM_VERSION = "0.35"
#: The first release with a method for MXFP6 experts.
_MXFP6_EXPERTS_VERSION = "0.36"
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_MARLIN_GROUPS = (None, 32, 64, 128)
#: Tensor parallelism splits the inputs of the first and the outputs of the second.
_SPLIT_INPUTS = ("o_proj", "out_proj", "down_proj", "w2", "wo", "c_proj", "fc2", "linear_fc2", "dense_4h_to_h")
_SPLIT_OUTPUTS = ("q_proj", "qkv_proj", "q_b_proj", "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "c_fc")


@dataclass
class Serving:
    #: Reasons why vLLM would refuse or misread the checkpoint.
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    tensor_parallel: list[int] = field(default_factory=list)
    #: The release that the verdict is about.
    version: str = VLLM_VERSION

    def lines(self) -> list[str]:
        if self.problems:
            return [f"vLLM {self.version} cannot load this checkpoint:", *self.problems]
        sizes = ", ".join(map(str, self.tensor_parallel))
        return [f"The config meets the rules of vLLM {self.version}. Tensor-parallel sizes: {sizes}.", *self.cautions]


def check_serving(model: nn.Module, config: CompressedConfig | None) -> Serving:
    """`model` may be on the meta device, and have its Linears dense or its experts fused. `config` is what is saved."""
    config, model_type = config or CompressedConfig(groups=()), model_type_of(model)
    layers = list(_layers(model, config))
    sets = served_sets(layers, model_type)
    overlaps, misread = _targets(layers, config)
    problems = [*_layout(config), *_schemes(layers), *_refused_layers(sets, model_type), *_fusions(sets), *misread]
    problems += _table_problems(model, config)
    if model_type == "gpt_oss":
        problems += _gpt_oss(layers, config)
    heads = _heads(model.config)
    shapes = {(layer.leaf, layer.routed, layer.rows, layer.columns, layer.scheme): layer for layer in layers}.values()
    sizes = [n for n in TENSOR_PARALLEL_SIZES if _divides(n, heads) and all(_splits(layer, n) for layer in shapes)]
    serving = Serving(problems, [*overlaps, *_slow_paths(sets)], [] if problems else sizes)
    if any(layer.routed and layer.scheme and layer.scheme.weights.is_mxfp6 for layer in layers):
        serving.version = _MXFP6_EXPERTS_VERSION
        serving.cautions.append(f"MXFP6 experts need vLLM {serving.version} or later, and its Humming kernels on CUDA.")
    return serving


def loads_without_plugin(model: nn.Module, config: CompressedConfig | None) -> bool:
    """Whether stock transformers with compressed-tensors gets past the features on which it is known to raise."""
    return config is None or not (has_packed_table(model) or stock_refusal(model, config, DiskNames(model)))


def readers(model: nn.Module, config: CompressedConfig | None) -> str:
    """Who can open a checkpoint, in a sentence or two."""
    stock = "can" if loads_without_plugin(model, config) else "cannot"
    vllm = "cannot; --runtime vllm makes one that it can" if check_serving(model, config).problems else "can"
    return f"transformers with hf-quant-plugin reads this checkpoint. Without the plugin it {stock}, and vLLM {vllm}."


def _table_problems(model: Any, config: CompressedConfig) -> Iterator[str]:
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
    """A multimodal config has the flag in its text part, or else at the top."""
    return getattr(config.get_text_config(), "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))


def _modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The named modules, as if all experts were split. The model is not changed."""
    for name, module in model.named_modules():
        yield from SplitExperts(module).named_modules(prefix=name) if is_fused_experts(module) else [(name, module)]


def _layers(model: Any, config: CompressedConfig) -> Iterator[ServedLayer]:
    """Each Linear with its stored scheme, under the name by which vLLM matches it."""
    names, head = DiskNames(model), model.get_output_embeddings()
    for name, module in _modules(model):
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


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first


def _layout(config: CompressedConfig) -> Iterator[str]:
    if config.module_layout:
        yield "Its layers are stored as transformers holds them in memory, which only this plugin reads."
    cache = config.kv_cache_scheme
    if cache is not None and ((cache.type, cache.num_bits) != ("float", 8) or cache.strategy not in STATIC_CACHES):
        yield f"The cache is {cache}; it must be FP8, with a scale per tensor or per head."


def _gpt_oss(layers: list[ServedLayer], config: CompressedConfig) -> Iterator[str]:
    """vLLM skips experts that are stored one by one, and looks for their scheme under names that ignore lacks."""
    if any(layer.routed and layer.scheme for layer in layers) or config.scheme_for((), ["Linear"]):
        yield "It would misread the experts of gpt-oss; quantize only the attention, with a pattern as the target."


def _schemes(layers: list[ServedLayer]) -> Iterator[str]:
    by_kind: dict[tuple[Scheme, bool], list[str]] = defaultdict(list)
    for layer in layers:
        if layer.scheme is not None:
            by_kind[layer.scheme, layer.routed].append(layer.name)
    for (scheme, routed), names in by_kind.items():
        if reason := scheme_refusal(scheme, routed):
            yield f"The scheme {scheme} ({_some(names)}): {reason}."


def _refused_layers(sets: list[list[ServedLayer]], model_type: str) -> Iterator[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for members in sets:
        for reason, layer in layer_refusals(members, model_type):
            by_reason[reason].append(layer.name)
    for reason, names in by_reason.items():
        yield f"Some layers cannot have their scheme ({_some(names)}), since {reason}; add them to ignore."


def _fusions(sets: list[list[ServedLayer]]) -> Iterator[str]:
    """Fused projections share one kernel call, and so do all the experts of a layer."""
    mixed = [
        experts_of(first.name) or f"{first.name} with {', '.join(layer.leaf for layer in others)}"
        for first, *others in sets
        if any(layer.scheme != first.scheme for layer in others)
    ]
    if mixed:
        yield f"Layers that it fuses differ in scheme ({_some(mixed)}); quantize or ignore them together."


def _targets(layers: list[ServedLayer], config: CompressedConfig) -> tuple[list[str], list[str]]:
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


def _slow_paths(sets: list[list[ServedLayer]]) -> list[str]:
    """What loads, but not on the usual kernel or not on every device."""
    cautions = []
    for scheme, routed in dict.fromkeys((members[0].scheme, members[0].routed) for members in sets):
        if scheme is None or scheme.weights.type != "int":
            continue
        weights = scheme.weights
        marlin_bits = weights.num_bits == 4 or (weights.num_bits == 8 and weights.symmetric)
        if scheme.input_activations is None and not (marlin_bits and weights.group_size in _MARLIN_GROUPS):
            cautions.append(f"The Marlin kernel does not take {scheme}; whether another does depends on the GPU.")
        elif routed and is_w4a8(scheme):
            cautions.append("W4A8 experts run only on CPUs.")
        elif is_w4afp8(scheme):
            cautions.append("W4AFP8 needs a Hopper GPU and bfloat16.")
    if odd := [members[0].name for members in sets if misses_w4afp8_kernel(members)]:
        cautions.append(
            f"The W4AFP8 kernel needs outputs in multiples of {W4AFP8_LINEAR_MULTIPLE}; add {_some(odd)} to ignore."
        )
    return list(dict.fromkeys(cautions))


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


def _splits(layer: ServedLayer, size: int) -> bool:
    """Whether each rank gets whole groups or blocks."""
    weights = layer.scheme.weights if layer.scheme else None
    height, width = (weights.block_structure or (1, weights.group_size or 1)) if weights else (1, 1)
    if layer.scheme and is_w4afp8(layer.scheme):
        height = width = W4AFP8_EXPERT_MULTIPLE if layer.routed else W4AFP8_LINEAR_MULTIPLE
    if size > 1 and layer.leaf in _SPLIT_INPUTS:
        return layer.columns % (size * width) == 0
    return size == 1 or layer.leaf not in _SPLIT_OUTPUTS or layer.rows % (size * height) == 0
