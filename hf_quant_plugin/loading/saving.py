"""`save_pretrained` for a model with packed layers."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter

from hf_quant_plugin._registration import push_model
from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.modeling.ties import settle_ties, shared_packed_layers
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.nn.linear import PackedLinear


def omitted_keys(model: Any) -> set[str]:
    """The keys of `state_dict()` that a checkpoint leaves out, since loading ties or rebuilds them."""
    omitted = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    for name in shared_packed_layers(model):
        stored = model.get_submodule(name).stored_tensors()
        # The stock loader would tie one-byte codes, which are named `weight`, and leave their scales uninitialised.
        if "weight_packed" in stored:
            omitted.update(f"{name}.{leaf}" for leaf in stored)
    return omitted


def disk_state(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All or part of `state_dict()`, under the names and in the forms of a checkpoint. Tensors may be meta."""
    names, omitted = DiskNames(model), omitted_keys(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = {name for name, module in modules.items() if isinstance(module, PackedLinear)}
    routed = {name for name in modules if isinstance(modules.get(name.rpartition(".")[0]), Expert)}
    # Projections that dense checkpoints fuse cannot be joined again once some of them are packed.
    apart = any(names.is_converted(name) for name in packed - routed)
    stored, ordinary = {}, {}
    for key in (key for key in state if key not in omitted):
        path, _, leaf = key.rpartition(".")
        sibling = apart and isinstance(modules.get(path), nn.Linear) and names.is_converted(path)
        if path in routed or (path in packed and leaf != "bias") or (sibling and not names.would_convert(key)):
            stored[f"{names.of(path)}.{leaf}"] = state[key]
        else:
            ordinary[key] = state[key]
    stored.update(revert_weight_conversion(model, ordinary))
    seen = set()
    for key, tensor in stored.items():
        # safetensors holds no aliases.
        address = (tensor.device, tensor.untyped_storage().data_ptr())
        if address in seen or tensor.untyped_storage().nbytes() != tensor.nbytes:
            stored[key] = tensor.contiguous() if not tensor.is_contiguous() else tensor.clone()
        seen.add(address)
    return stored


def save(model: Any, folder: Any, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    bound = inspect.signature(original).bind(model, folder, *args, **kwargs).arguments
    _, _, *given = bound.items()
    arguments = dict(given)
    hub_options = arguments.pop("kwargs", {})
    if Path(folder).is_file():
        raise HfQuantError(f"{folder} is a file; save_pretrained needs a folder.")
    quantizer, options = model.hf_quantizer, model.config.quantization_config
    # Layers may have been replaced or untied since the config was made.
    known = options.checkpoint
    groups = [(group.targets, group.scheme) for group in known.groups]
    options.checkpoint = build_config(model, groups, known.kv_cache_scheme, known.ignore)
    settle_ties(model)
    state, push = arguments.pop("state_dict", None), arguments.pop("push_to_hub", False)
    state = model.state_dict() if state is None else state
    state = {key: load_offloaded_parameter(model, key) if tensor.is_meta else tensor for key, tensor in state.items()}
    quantizer.state_to_save = disk_state(model, state)
    try:
        original(model, folder, **{**arguments, "save_original_format": False})
    finally:
        quantizer.state_to_save = None
    if not model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        return
    if quantizer.extras is not None:
        quantizer.extras(Path(folder))
    if push:
        shared = {key: arguments[key] for key in ("token", "max_shard_size") if key in arguments}
        push_model(model, hub_options.pop("repo_id", Path(folder).name), **hub_options, **shared)
