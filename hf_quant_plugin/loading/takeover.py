"""Deciding whether this package loads a checkpoint packed, or leaves it to transformers' stock loader."""

import copy
import warnings
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, integrations, logging
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.checkpoint.readers.registry import Declared, find_declared, remove_declared
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer

DeviceMap = dict[str, Any] | str | None


def choose_quantizer(
    config: PreTrainedConfig, passed: HfQuantConfig | None, device_map: DeviceMap = None
) -> PackedQuantizer | None:
    """The quantizer that loads this checkpoint packed, or None to leave the load to transformers.

    `passed` is the user's `quantization_config`. `config` must be the load's own copy: if a quantizer is returned,
    the checkpoint's `quantization_config` has been removed from it.
    """
    declared = find_declared(config)
    if passed is None and (declared is None or not is_loaded_packed_by_default(declared, device_map)):
        return None
    if declared is not None and declared.format is None:
        method = declared.raw.get("quant_method")
        raise UnsupportedError(f"This checkpoint's quant_method is {method!r}; leave out HfQuantConfig to load it.")
    try:
        settings = None if declared is None else declared.settings()
        check_loadable(config)
    except StockFeatureError as error:
        if passed is not None or declared is None:
            raise
        fall_back(error, declared)
        return None
    remove_declared(config)
    return PackedQuantizer(copy.copy(passed or HfQuantConfig()), settings)


def check_loadable(config: PreTrainedConfig) -> None:
    """Raise if the config asks for tensor parallelism, or has a number beyond the limits on untrusted configs."""
    if getattr(config, "distributed_config", None) is not None:
        raise StockFeatureError("Packed layers cannot be sharded over ranks (tp_plan, distributed_config).")
    check_config(config.to_dict())


def is_loaded_packed_by_default(declared: Declared, device_map: DeviceMap = None) -> bool:
    """Whether this package loads such a checkpoint although the user passed no HfQuantConfig.

    Another maker's format is left to transformers if an installed loader keeps it packed.
    """
    if declared.format is None:
        return False
    if not declared.is_foreign or not _stock_loader_knows(declared):
        return True
    if declared.format.packages:
        return bool(_missing_packages(declared))
    return not _stock_loader_keeps_packed(declared, device_map)


def stock_loader_keeps_gguf_packed(architecture: str) -> bool:
    """Whether transformers would keep a quantized GGUF file packed, which needs a kernel from the Hub."""
    try:
        from transformers.integrations.gguf.kernels import get_gguf_kernel
        from transformers.integrations.gguf.utils import is_gguf_arch_supported
    except ImportError:  # Earlier versions expand every such file.
        return False
    return is_gguf_arch_supported(architecture) and bool(get_gguf_kernel())


def fall_back(error: StockFeatureError, declared: Declared) -> None:
    """Warn that transformers' stock loader takes over because of `error`, or raise if it cannot load the checkpoint."""
    if not _stock_loader_knows(declared):
        raise UnsupportedError(str(error)) from None
    if missing := _missing_packages(declared):
        raise UnsupportedError(f"{error} Install {' and '.join(missing)}, and the stock loader will try.") from None
    warnings.warn(f"{error} The stock loader takes over, and does not keep weights packed.", FallbackWarning, 2)


def _stock_loader_knows(declared: Declared) -> bool:
    """Whether transformers has a quantizer for this config. It would load any other checkpoint as random weights."""
    method = declared.raw.get("quant_method")
    return not declared.legacy and isinstance(method, str) and method in AUTO_QUANTIZER_MAPPING


def _missing_packages(declared: Declared) -> list[str]:
    """The packages that transformers needs to load this format, and that are not installed."""
    needed = declared.format.packages if declared.format else ()
    return [package.replace("_", "-") for package in needed if find_spec(package) is None]


def _stock_loader_keeps_packed(declared: Declared, device_map: DeviceMap) -> bool:
    """Whether transformers' own quantizer would keep the weights packed, on these devices and with these packages."""
    verbosity = logging.get_verbosity()
    # The quantizer would announce that it expands a model which it is not going to load.
    logging.set_verbosity_error()
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(dict(declared.raw)), pre_quantized=True)
        quantizer.validate_environment(device_map=device_map, weights_only=True)
        if declared.method == "mxfp4":
            # This is the next step of the stock load, which fetches its kernels from the Hub.
            integrations.replace_with_mxfp4_linear(nn.Module(), quantization_config=quantizer.quantization_config)
    except Exception:  # Whatever stops the quantizer here would stop its load.
        return False
    finally:
        logging.set_verbosity(verbosity)
    return not getattr(quantizer.quantization_config, "dequantize", False)
