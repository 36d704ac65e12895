"""The reader of FP8 checkpoints in which some layers, usually the routed experts, were quantized to another format.

NVIDIA's DeepSeek-V4 keeps the FP8 config and adds ModelOpt's keys to it. MiniMax-M3 has `moe_quant_format` beside
`mxfp8`, and its experts are NVFP4 as compressed-tensors stores it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch

from hf_quant_plugin.checkpoint.readers import fp8, modelopt
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, FormatReader, Opener, StoredLayer
from hf_quant_plugin.checkpoint.readers.translating import module_and_leaf
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group
from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import NVFP4, Scheme
from hf_quant_plugin.modeling.blocks import ancestors

#: The tensors that show a layer of an FP8 checkpoint to be NVFP4, besides codes in uint8.
_NVFP4_MARKS = ("weight_scale_2", "weight_packed", "weight_global_scale")


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is that of FP8, and names another algorithm for some layers."""
    has_fp8_part = fp8.recognises(declared) or (modelopt.recognises(declared) and "weight_block_size" in declared.raw)
    return has_fp8_part and _other_algorithm(declared) is not None


def _other_algorithm(declared: Declaration) -> str | None:
    """The `quant_algo` of the layers that are not FP8, or None if the config names none."""
    for key in ("quant_algo", "moe_quant_algo"):
        algorithm = str(declared.raw.get(key) or "FP8").upper()
        if algorithm == "MIXED_PRECISION" and not declared.raw.get("quantized_layers"):
            continue
        if not algorithm.startswith(("FP8", "MXFP8")):
            return algorithm
    return None


def parse(declared: Declaration) -> Opener:
    """The function that opens a checkpoint with FP8 layers and others, using one reader for each kind."""
    algorithm = _other_algorithm(declared)
    stored_as = declared.raw.get("moe_quant_format")
    open_others: Opener
    if stored_as is None:
        open_others = modelopt.parse(declared._replace(raw={**declared.raw, "quant_algo": algorithm}))
    elif stored_as == NVFP4:
        open_others = _open_compressed_nvfp4
    else:
        raise UnsupportedError(f"The moe_quant_format {stored_as!r:.80} is not supported; only {NVFP4!r} is.")
    listed = declared.raw["quantized_layers"] if algorithm == "MIXED_PRECISION" else ()
    return partial(_open, fp8.parse(declared), open_others, str(algorithm), listed)


def _open_compressed_nvfp4(tensors: Mapping[str, Stored], is_own: Callable[[str], bool]) -> FormatReader:
    """The reader of NVFP4 layers that are stored as compressed-tensors does, but without its config."""
    modules = tuple(key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed"))
    rounds_inputs = any(key.endswith(".input_global_scale") for key in tensors)
    config = CompressedConfig((Group(modules, PRESETS["NVFP4" if rounds_inputs else "NVFP4A16"]),))
    return CompressedTensors(config, tensors, is_own)


def _open(
    open_fp8: Opener,
    open_others: Opener,
    algorithm: str,
    listed: Collection[str],
    tensors: Mapping[str, Stored],
    is_own: Callable[[str], bool],
) -> FormatReader:
    """Divide the tensors between the FP8 reader and the other format's, and return the two as one reader.

    `listed` names the layers, or the modules that hold them, which the config gives to the other format.
    """
    homes = {key: module_and_leaf(key) for key in tensors}
    others = set()
    fp8_modules = set()
    for key, (module, leaf) in homes.items():
        is_nvfp4 = leaf in _NVFP4_MARKS or (leaf == "weight" and tensors[key].dtype == torch.uint8)
        if is_nvfp4 or any(name in listed for name in ancestors(module)):
            others.add(module)
        elif leaf == "weight" and tensors[key].dtype in (FP8, torch.int8):
            fp8_modules.add(module)
    if not others:
        raise UnsupportedError(
            f"The quantization_config says that some layers are {algorithm}, but no tensor is stored that way. "
            "Remove quant_algo and moe_quant_algo from config.json if all layers are FP8."
        )
    fp8_modules -= others
    if not fp8_modules:
        return open_others(tensors, is_own)
    # The other reader also gets the ordinary tensors and the scales of the cache.
    in_fp8 = {key for key, (module, _) in homes.items() if not fp8_modules.isdisjoint(ancestors(module))}
    return Combined(
        open_others({key: stored for key, stored in tensors.items() if key not in in_fp8}, is_own),
        open_fp8({key: stored for key, stored in tensors.items() if key in in_fp8}, is_own),
    )


class Combined:
    """A reader made of two readers, each of which has its own part of a checkpoint's tensors."""

    def __init__(self, first: FormatReader, second: FormatReader) -> None:
        self._first = first
        self._second = second
        self.dense = first.dense | second.dense
        self.quantized = first.quantized | second.quantized
        self.kv = first.kv | second.kv
        cache = first.config.kv_cache_scheme or second.config.kv_cache_scheme
        self.config = CompressedConfig((*first.config.groups, *second.config.groups), kv_cache_scheme=cache)

    def _reader_of(self, module: str) -> FormatReader:
        return self._first if module in self._first.quantized else self._second

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`, from the reader that has the layer."""
        return self._reader_of(module).shape(module)

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> StoredLayer:
        """A checked, unread layer, from the reader that has its tensors."""
        return self._reader_of(module).layer(module, scheme, found, rows, columns)

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The leaves that the first reader lists when a layer has no tensors."""
        return self._first.missing(scheme)
