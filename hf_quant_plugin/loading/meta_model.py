"""Building a model without its weights: its Parameters are on the meta device, and its buffers are real."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.core_model_loading import build_glob_alternation

from hf_quant_plugin.checkpoint.readers.registry import remove_declared
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored, largest_weight_dtype
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.loading.auto import generation_config, model_class
from hf_quant_plugin.loading.placing import must_be_stored
from hf_quant_plugin.loading.weight_reader import FileWeightReader, MatchedTensors, expert_tensors
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.modeling.self_rescaling import stop_rescaling
from hf_quant_plugin.modeling.ties import differ
from hf_quant_plugin.nn.experts import SplitExperts, split_experts


def build_meta_model(
    source: CheckpointSource,
    tensors: Mapping[str, Stored] | None,
    like: PreTrainedModel | None = None,
    dtype: torch.dtype | None = None,
) -> PreTrainedModel:
    """A checkpoint's model on the meta device, in the dtypes that `from_pretrained` would choose for `dtype`.

    `tensors` are the stored tensors or their headers, which give the dtype if the config has none. `like` is a model
    that was loaded from `source`. It gives the class, and also the config if the source was saved from another class.
    """
    if like is None:
        config = source.config
        cls = model_class(config)
    elif source.is_saved_from(like):
        config = type(like.config).from_dict(copy.deepcopy(source.raw_config))
        cls = type(like)
    else:
        config = like.config
        cls = type(like)
    config = copy.deepcopy(config)
    config.name_or_path = source.name
    remove_declared(config)
    dtype = dtype or config.dtype or largest_weight_dtype(tensors or {})
    try:
        model = _construct(cls, config, dtype, source)
    except (KeyError, ArithmeticError) as error:  # The config names an unknown activation, say, or has no heads.
        raise CheckpointError(
            f"config.json of {source.name} has a value that {cls.__name__} cannot use ({error!r:.200}). Correct it."
        ) from error
    # Some constructors make Parameters in ways that ignore the default device, and fill them with random numbers.
    moved: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if not parameter.is_meta:
            path, _, leaf = name.rpartition(".")
            on_meta = nn.Parameter(parameter.to("meta"), requires_grad=False)
            model.get_submodule(path)._parameters[leaf] = moved.setdefault(parameter, on_meta)
    stop_rescaling(model)
    if wider := model._get_dtype_plan(model.config.dtype):
        pattern = build_glob_alternation(list(wider))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name):
                tensor.data = tensor.data.float()
    if model.can_generate() and like is None:
        # Older checkpoints have the generation settings in config.json.
        model.generation_config = generation_config(source) or GenerationConfig.from_pretrained(
            source.config_source.folder, config_file_name="config.json", _from_model_config=True
        )
    return model.eval().requires_grad_(False)


def _construct(cls: Any, config: PreTrainedConfig, dtype: torch.dtype, source: CheckpointSource) -> PreTrainedModel:
    """An instance of `cls`, which is a model class or an Auto class, on the meta device."""
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        if issubclass(cls, PreTrainedModel):
            return cls._from_config(config, dtype=dtype)
        # Once a class is registered, `code_revision` would be passed on to its constructor.
        pinned = {} if type(config) in cls._model_mapping else {"code_revision": source.commit}
        return cls.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code, **pinned)


def connect_weights(
    model: PreTrainedModel, matched: MatchedTensors, source: CheckpointSource, values: bool = True
) -> FileWeightReader:
    """Check that a checkpoint has every tensor of a meta model, and return the reader of the model's Parameters.

    This also splits the model's experts, and fills its buffers if `values` is true.
    """
    model._weight_conversions = matched.conversions
    state = model.state_dict(keep_vars=True)
    for name, stored in matched.held.items():
        _check_shape_and_dtype(source, name, stored, state[name])
    _share_tied(model, matched, values)
    missing = [name for name in state if name not in matched.held]
    if lost := [n for n in missing if state[n].is_floating_point() and must_be_stored(model, n, new_heads=False)]:
        raise CheckpointError(
            f"{source.name} lacks {len(lost)} of the tensors of {type(model).__name__}, such as {lost[0]}. "
            "Download it again, or correct `architectures` in its config.json."
        )
    if values:
        _fill_buffers(model, matched, missing)
    split_experts(model)
    tensors = dict(matched.held)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, SplitExperts):
            tensors.update(expert_tensors(name, module, matched))
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters(remove_duplicate=False)}
    return FileWeightReader(tensors, dtypes)


def _check_shape_and_dtype(source: CheckpointSource, name: str, stored: Stored, wanted: Tensor) -> None:
    """Raise if a stored tensor has another shape than the model's, or holds codes where the model needs floats."""
    if stored.shape != tuple(wanted.shape):
        raise CheckpointError(
            f"{name} has the shape {list(stored.shape)} in {source.name}, but its config.json implies "
            f"{list(wanted.shape)}. Use the config that belongs to these weights."
        )
    if isinstance(wanted, nn.Parameter) and wanted.dtype in FLOATS and stored.dtype not in FLOATS:
        raise UnsupportedError(
            f"{name} is stored as {stored.dtype} in {source.name}, so it is already quantized. "
            "Start from the dense model that it was made from."
        )


def _share_tied(model: PreTrainedModel, matched: MatchedTensors, values: bool) -> None:
    """Give every name of a tied tensor the stored values. As in transformers, stored copies that differ are untied."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    tied = model.all_tied_weights_keys
    for names in groups.values():
        # The source of a tie comes before the names that are tied to it.
        stored_names = sorted((name for name in names if name in matched.held), key=tied.__contains__)
        if not stored_names:
            continue
        first, *others = stored_names
        for name in others:
            if values and name in tied and differ(matched.held[first].read(), matched.held[name].read()):
                replace_tensor(model, name, torch.empty_like(model.get_parameter_or_buffer(name)))
                del tied[name]
        for name in names:
            matched.held.setdefault(name, matched.held[first])
            if first in matched.pieces and name not in others:
                matched.pieces[name] = matched.pieces[first]


def _fill_buffers(model: PreTrainedModel, matched: MatchedTensors, missing: list[str]) -> None:
    """Read the stored buffers, and have the model initialise the buffers and Parameters that are not stored."""
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if name in matched.held and not isinstance(tensor, nn.Parameter):
            replace_tensor(model, name, matched.held[name].read().to(tensor.dtype))
    computed = [*missing, *(name for name, _ in model.named_buffers(remove_duplicate=False) if name not in state)]
    for name in computed:
        replace_tensor(model, name, torch.zeros_like(model.get_parameter_or_buffer(name), device="cpu"))
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = name not in missing
    # The initialisers of other modules have nothing to do, and may reach for Parameters that packing has replaced.
    owners = {"", *(outer for name in computed for outer in ancestors(name))}
    for name, module in model.named_modules():
        module._is_hf_initialized = name not in owners
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    for name in missing:
        if isinstance(state[name], nn.Parameter):
            made = model.get_parameter(name).data
            matched.held[name] = Stored.computed(tuple(made.shape), made.dtype, made.clone)
            replace_tensor(model, name, made.to("meta"))


def replace_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the model's Parameter or buffer `name`. Modules that were tied to the old tensor keep the old one."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._parameters:
        module._parameters[leaf] = nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[leaf] = tensor
