"""Deciding whose load this is: ours to keep packed, or transformers' own."""

import copy
import warnings
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import integrations, logging
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.checkpoint.readers.registry import Declared, find_declared, remove_declared
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer


def choose_quantizer(config: Any, passed: HfQuantConfig | None, device_map: Any = None) -> PackedQuantizer | None:
    """Our quantizer, or None to leave the load to transformers. `config` is the load's own copy."""
    declared = find_declared(config)
    if passed is None and (declared is None or not is_ours(declared, device_map)):
        return None
    if declared is not None and declared.format is None:
        method = declared.raw.get("quant_method")
        raise UnsupportedError(f"This checkpoint's quant_method is {method!r}; leave out HfQuantConfig to load it.")
    try:
        settings = declared and declared.settings()
        check_loadable(config)
    except StockFeatureError as error:
        if passed is not None or declared is None:
            raise
        fall_back(error, declared)
        return None
    remove_declared(config)
    return PackedQuantizer(copy.copy(passed or HfQuantConfig()), settings)


def check_loadable(config: Any) -> None:
    if getattr(config, "distributed_config", None) is not None:
        raise StockFeatureError("Packed layers cannot be sharded over ranks (tp_plan, distributed_config).")
    check_config(config.to_dict())


def is_ours(declared: Declared, device_map: Any = None) -> bool:
    """Whether a load is taken unasked. Another maker's format is not, if it has a loader that keeps it packed."""
    if declared.format is None:
        return False
    if not declared.is_foreign or not _stock_knows(declared):
        return True
    if declared.format.packages:
        return bool(_missing_packages(declared))
    return not _stock_keeps_packed(declared, device_map)


def fall_back(error: StockFeatureError, declared: Declared) -> None:
    """Announce that the stock loader takes over, or raise if it cannot."""
    if not _stock_knows(declared):
        raise UnsupportedError(str(error)) from None
    if missing := _missing_packages(declared):
        raise UnsupportedError(f"{error} Install {' and '.join(missing)}, and the stock loader will try.") from None
    warnings.warn(f"{error} The stock loader takes over, and does not keep weights packed.", FallbackWarning, 2)


def _stock_knows(declared: Declared) -> bool:
    """transformers would load any config but a plainly labelled one as random weights."""
    method = declared.raw.get("quant_method")
    return not declared.legacy and isinstance(method, str) and method in AUTO_QUANTIZER_MAPPING


def _missing_packages(declared: Declared) -> list[str]:
    needed = declared.format.packages if declared.format else ()
    return [package.replace("_", "-") for package in needed if find_spec(package) is None]


def _stock_keeps_packed(declared: Declared, device_map: Any) -> bool:
    """Ask transformers' own quantizer, which decides by the device and by what is installed."""
    verbosity = logging.get_verbosity()
    # It would announce that it expands a model which it is not going to load.
    logging.set_verbosity_error()
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(dict(declared.raw)), pre_quantized=True)
        quantizer.validate_environment(device_map=device_map, weights_only=True)
        if declared.method == "mxfp4":
            # The next step of its load, which fetches its kernels from the Hub.
            integrations.replace_with_mxfp4_linear(nn.Module(), quantization_config=quantizer.quantization_config)
    except Exception:  # Whatever stops it here would stop its load.
        return False
    finally:
        logging.set_verbosity(verbosity)
    return not getattr(quantizer.quantization_config, "dequantize", False)
