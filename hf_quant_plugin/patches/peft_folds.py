"""The patches that keep an adapter right on a model with folded scales.

An adapter's tensors are marked with the model that they were trained on where they leave a folder or a model, and they
are rescaled where they enter a model. Neither PEFT nor transformers has a hook at those places.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.patches.peft_packed import base_model_of, without_expert_stacking
from hf_quant_plugin.patches.wrapping import Original, Patch

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from torch import Tensor, nn
    from transformers import PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig


def _load_peft_weights(original: Original, *args: Any, **kwargs: Any) -> "dict[str, Tensor]":
    """Read an adapter's tensors, and mark them with the fold record in their folder."""
    tensors = original(*args, **kwargs)
    adapter = inspect.signature(original).bind(*args, **kwargs).arguments["model_id"]
    _mark_with_folder(tensors, adapter, kwargs)
    return tensors


def _mark_with_folder(tensors: "Mapping[str, Tensor]", adapter: str, location: Mapping[str, Any]) -> None:
    """Mark an adapter's tensors with what its folder or Hub repository says of the model that it was trained on.

    `location` holds the arguments of `from_pretrained` for `adapter`, such as `revision` and `subfolder`.
    """
    from hf_quant_plugin.checkpoint.source import CheckpointSource
    from hf_quant_plugin.loading.adapters.trained_on import TrainedOn, mark

    # Tensors without a mark are reported when they are loaded into a folded model.
    with suppress(OSError, CheckpointError):
        mark(tensors, TrainedOn.read(CheckpointSource.of(adapter, **location)))


def _get_peft_model_state_dict(
    original: Original, model: "nn.Module", *args: Any, **kwargs: Any
) -> "dict[str, Tensor]":
    """Return an adapter's tensors, and remember the folded scales of the model that they come from."""
    tensors = original(model, *args, **kwargs)
    base = base_model_of(model)
    if base is not None:
        from hf_quant_plugin.loading.adapters.trained_on import remember_state_dict
        from hf_quant_plugin.loading.history import folds_of

        with suppress(CheckpointError):  # A damaged record must not keep a trained adapter from being saved.
            remember_state_dict(base, tensors, folds_of(base))
    return tensors


def _fit_to_model(
    model: "nn.Module", tensors: "dict[str, Tensor]", config: "PeftConfig", adapter_name: str | None
) -> "dict[str, Tensor]":
    """The adapter's tensors, rescaled to the model's folded scales if necessary. See `fit_adapter`."""
    base = base_model_of(model)
    if base is None:
        return tensors
    from hf_quant_plugin.loading.rescale_adapter import fit_adapter

    return fit_adapter(base, tensors, vars(config), adapter_name)


def _set_peft_model_state_dict(
    original: Original,
    model: "PeftModel",
    peft_model_state_dict: "dict[str, Tensor]",
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Load an adapter's tensors into a model, rescaled to the model's folded scales."""
    tensors = _fit_to_model(model, peft_model_state_dict, model.peft_config[adapter_name], adapter_name)
    return original(model, tensors, adapter_name, *args, **kwargs)


def _hotswap_adapter_from_state_dict(
    original: Original,
    model: "nn.Module",
    state_dict: "dict[str, Tensor]",
    adapter_name: str,
    config: "PeftConfig",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hot-swap an adapter's tensors, rescaled. A hot swap does not go through `set_peft_model_state_dict`."""
    return original(model, _fit_to_model(model, state_dict, config, None), adapter_name, config, *args, **kwargs)


def before_transformers_loads(
    model: "PreTrainedModel",
    state_dict: "dict[str, Tensor] | None",
    files: Sequence[str] | None,
    load_config: "LoadStateDictConfig",
    name: str,
) -> "tuple[dict[str, Tensor] | None, LoadStateDictConfig]":
    """The state dict and the load config that transformers' `load_adapter` is to use in place of the given ones.

    If the adapter `name` has to be rescaled, the state dict holds the rescaled tensors, which are read from `files` if
    needed.
    """
    load_config = replace(load_config, weight_mapping=without_expert_stacking(model, load_config.weight_mapping))
    if base_model_of(model) is None:
        return state_dict, load_config
    tensors = state_dict
    if tensors is None:
        from hf_quant_plugin.checkpoint.tensors import open_files

        tensors = {name: stored.read() for name, stored in open_files(files or ()).items()}
        _mark_with_folder(tensors, load_config.pretrained_model_name_or_path or "", load_config.download_kwargs or {})
    configs: Any = model.peft_config
    fitted = _fit_to_model(model, tensors, configs[name], name)
    if fitted is tensors:
        return state_dict, load_config
    return fitted, load_config


def write_fold_records(model: "nn.Module", folders: Iterable[str | Path]) -> None:
    """Write the model's fold record into each folder, or remove an earlier record if the model has no folded scales."""
    base = base_model_of(model)
    if base is not None:
        from hf_quant_plugin.loading.history import folds_of

        for folder in folders:
            folds_of(base).save(Path(folder))


def _save_pretrained(original: Original, model: "PeftModel", *args: Any, **kwargs: Any) -> Any:
    """Save a PeftModel's adapters, and put the base model's fold record beside each."""
    result = original(model, *args, **kwargs)
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if arguments.get("is_main_process", True):
        names = arguments.get("selected_adapters") or model.peft_config
        folder = Path(arguments["save_directory"])
        write_fold_records(model, (folder if name == "default" else folder / name for name in names))
    return result


PATCHES = (
    Patch("peft:load_peft_weights", _load_peft_weights, "model_id"),
    Patch("peft:get_peft_model_state_dict", _get_peft_model_state_dict, "model"),
    Patch("peft:set_peft_model_state_dict", _set_peft_model_state_dict, "model peft_model_state_dict adapter_name"),
    Patch(
        "peft.utils.hotswap:hotswap_adapter_from_state_dict",
        _hotswap_adapter_from_state_dict,
        "model state_dict adapter_name config",
    ),
    Patch("peft:PeftModel.save_pretrained", _save_pretrained, "save_directory"),
)
