"""Deciding whose load this is: ours to keep packed, or transformers' own."""

import copy
import warnings
from importlib.util import find_spec
from typing import Any

from hf_quant_plugin.checkpoint.limits import check_config
from hf_quant_plugin.checkpoint.readers.table import Declared, find_declared, remove_declared
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import METHOD, StockFeatureError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer


def choose_quantizer(config: Any, passed: HfQuantConfig | None) -> PackedQuantizer | None:
    """Our quantizer, or None to leave the load to transformers. `config` is the load's own copy."""
    declared = find_declared(config)
    try:
        settings = declared and declared.settings()
        if settings is not None or passed is not None:
            check_loadable(config)
    except StockFeatureError as error:
        _fall_back(error, declared if passed is None else None)
        return None
    if settings is None and passed is None:
        return None
    if settings is None and declared is not None:
        method = declared.raw.get("quant_method")
        raise UnsupportedError(f"This checkpoint's quant_method is {method!r}; leave out HfQuantConfig to load it.")
    remove_declared(config)
    return PackedQuantizer(copy.copy(passed or HfQuantConfig()), settings)


def check_loadable(config: Any) -> None:
    if getattr(config, "distributed_config", None) is not None:
        raise StockFeatureError("Packed layers cannot be sharded over ranks (tp_plan, distributed_config).")
    check_config(config.to_dict())


def _fall_back(error: StockFeatureError, declared: Declared | None) -> None:
    """transformers would load any config but a plainly labelled one as random weights."""
    if declared is None or declared.legacy or declared.raw.get("quant_method") != METHOD:
        raise UnsupportedError(str(error)) from None
    if find_spec("compressed_tensors") is None:
        raise UnsupportedError(f"{error} Install compressed-tensors, and the stock loader will try.") from None
    warnings.warn(f"{error} The stock loader takes over, and does not keep weights packed.", FallbackWarning, 2)
