"""Merging an adapter into its base one layer at a time, as the weights are read. PEFT does the arithmetic."""

import copy
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.adapter import AdapterSource
from hf_quant_plugin.checkpoint.folds import FOLDS_FILE
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.weight_reader import Matched
from hf_quant_plugin.modeling.blocks import ancestors

#: The other ways to initialise LoRA change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNMERGEABLE = (
    "is_prompt_learning",
    "is_adaption_prompt",
    "alora_invocation_tokens",
    "layer_replication",
    "megatron_config",
)


def merge_adapter(model: Any, matched: Matched, source: AdapterSource) -> None:
    """Replace the tensors of `matched` that the adapter changes. `model` is the base, on the meta device."""
    # PEFT needs a real device. These take no memory there.
    stand_ins = {id(p): nn.Parameter(torch.zeros(()).expand(p.shape), False) for p in model.parameters()}
    stored: dict[Tensor, Stored] = {}
    named = [(name, stand_ins[id(p)]) for name, p in model.named_parameters(remove_duplicate=False)]
    for name, stand_in in named:
        if name in matched.held:
            stored.setdefault(stand_in, matched.held[name])
    adapted = copy.deepcopy(model, dict(stand_ins))
    plain = dict(adapted.named_modules(remove_duplicate=False))
    _attach(adapted, source)

    @lru_cache(2)
    def merged(path: str) -> Any:
        wrapper = adapted.get_submodule(path)
        values = {id(p): nn.Parameter(stored[p].read().float().clone()) for p in wrapper.parameters() if p in stored}
        return _merge(copy.deepcopy(wrapper, values))

    def read(path: str, leaf: str) -> Tensor:
        return merged(path).get_parameter(leaf).detach().clone()

    def is_wrapped(path: str) -> bool:
        return adapted.get_submodule(path) is not plain[path]

    for name, stand_in in named:
        if path := next(filter(is_wrapped, reversed(list(ancestors(name))[1:])), None):
            compute = partial(read, path, name.removeprefix(f"{path}."))
        elif (replaced := adapted.get_parameter(name)) is not stand_in:
            compute = replaced.detach().clone
        else:
            if stand_in in stored:  # A tied weight is stored under one name, and the adapter may have changed that.
                matched.held.setdefault(name, stored[stand_in])
            continue
        if stand_in in stored:
            matched.held[name] = Stored.computed(tuple(stand_in.shape), torch.float32, compute)
            matched.pieces.pop(name, None)


@torch.no_grad()
def _merge(wrapper: Any) -> Any:
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()


def _attach(model: Any, source: AdapterSource) -> None:
    if find_spec("peft") is None:
        raise HfQuantError(f"{source.name} is an adapter, which needs PEFT: pip install peft")
    from peft import PeftConfig, PeftModel

    folder = str(source.adapter_files[0].parent)
    try:
        config = PeftConfig.from_pretrained(folder)
        faults = [name for name in _UNMERGEABLE if getattr(config, name, None)]
        faults += ["init_lora_weights"] * (getattr(config, "init_lora_weights", True) not in _PLAIN_STARTS)
        # Rescaling DoRA needs the values of the weights.
        is_rescaled = source.file(FOLDS_FILE) and source.folds().to_bytes() != source.trained_folds().to_bytes()
        faults += ["use_dora"] * bool(is_rescaled and getattr(config, "use_dora", False))
        if faults:
            raise ValueError(f"its config has {faults[0]}")
        model._hf_quant_origin = source.base.location
        loading = PeftModel(model, config, low_cpu_mem_usage=True).load_adapter
        result = loading(folder, "default", torch_device="cpu", low_cpu_mem_usage=True)
        if odd := [*result.missing_keys, *result.unexpected_keys]:
            raise ValueError(f"{odd[0]} is only in one of the adapter and a {type(model).__name__}")
    except Exception as error:  # PEFT, torch and safetensors each have their own.
        raise UnsupportedError(
            f"{source.name} cannot be merged into {source.base.name} block by block ({error!s:.300}). Check the base "
            "model. If it is right, load both with PEFT, call merge_and_unload(), and quantize what that saves."
        ) from error
