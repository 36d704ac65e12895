"""Attaching an adapter to an outline of its base model, so that it can be merged without loading that model.

The outline holds only the modules that the adapter changes, under the adapter's names for them, and has no weights.
PEFT then reads the adapter's config and tensors as it did in training, whichever class and layout the base has.
"""

import copy
import re
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.adapters.adapted_modules import find_adapted_modules
from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_conv1d

if TYPE_CHECKING:
    from peft import PeftConfig

#: The prefix of the names of the model's modules in an adapter's file.
_MODEL = "base_model.model."
#: The types of adapter whose merge is tested. Others cannot be merged, or derive their tensors from the base's weights.
MERGEABLE_TYPES = (
    *("ADALORA", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "GLORA", "GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING"),
    *("LOHA", "LOKR", "LORA", "MISS", "OFT", "PACA", "PEANUT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING"),
    *("TRAINABLE_TOKENS", "VBLORA", "VERA", "WAVEFT"),
)
#: The values of `init_lora_weights` that can be merged. The other ways to initialise LoRA change
#: the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
#: The config keys of an adapter that changes the base model, or that no change of its weights can stand for.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config")


class _Tree(nn.Module):
    """The root module of an outline, which PEFT takes for the base model.

    Its config is a dict, for which PEFT converts no names and no experts.
    """

    def __init__(self, model_type: str) -> None:
        super().__init__()
        self.config = {"model_type": model_type, "tie_word_embeddings": False}
        self._tied_weights_keys: dict[str, str] | None = None
        self.table_name: str | None = None

    def get_input_embeddings(self) -> nn.Module:
        """The stand-in for the input embedding, or an empty module if the adapter leaves the embedding alone."""
        return nn.Identity() if self.table_name is None else self.get_submodule(self.table_name)

    def add(self, path: str, module: nn.Module) -> None:
        """Put a module at a dotted path. Empty modules are made for the ancestors that are not there."""
        if not path:
            self._parameters, self._buffers = module._parameters, module._buffers
            return
        *outer, last = path.split(".")
        parent: nn.Module = self
        for name in outer:
            if name not in parent._modules:
                parent.add_module(name, nn.Module())
            parent = parent.get_submodule(name)
        if last in parent._modules:
            module._modules = parent.get_submodule(last)._modules
        parent._modules[last] = module


class Outline:
    """An adapter that PEFT has attached to weightless stand-ins for the modules of its base that it changes.

    `model` is the base, on the meta device and with its experts split.
    """

    def __init__(self, model: PreTrainedModel, source: AdapterSource) -> None:
        if find_spec("peft") is None:
            raise HfQuantError(f"{source.name} is an adapter, which needs PEFT: pip install peft")
        #: For each module of the outline, its name in the base. Experts are fused in the outline, or are single layers.
        self.names: dict[str, str] = {}
        #: Each module of the outline as it was before PEFT wrapped or loaded it.
        self._plain: dict[str, nn.Module] = {}
        #: The stand-ins of each module's Parameters. Tied Parameters have the same stand-in.
        self.stand_ins: dict[str, dict[str, nn.Parameter]] = {}
        #: The adapter's tensors, by the names in its file.
        self._tensors: dict[str, Tensor] = {}
        self.tree = _Tree(model.config.model_type)
        try:
            config = _read_config(source)
            self._tensors = _read_tensors(source)
            self._build(model, config)
            self._attach(config)
        except Exception as error:  # PEFT, torch and safetensors each have their own.
            raise UnsupportedError(
                f"{source.name} cannot be merged into {source.base.name} block by block ({error!s:.300}). Check the "
                "base model. If it is right, load both with PEFT, call merge_and_unload(), and quantize the result."
            ) from error

    def wrapper_of(self, path: str) -> str | None:
        """Return the path of the outermost of PEFT's wrappers around a module, or None if it has none."""
        outermost_first = reversed([*ancestors(path)])
        return next((name for name in outermost_first if self.tree.get_submodule(name) is not self._plain[name]), None)

    def saved_tensor(self, path: str, leaf: str) -> Tensor | None:
        """Return the adapter's own value of a module's tensor, if it has one."""
        return self._tensors.get(_MODEL + f"{path}.{leaf}".lstrip("."))

    def _build(self, model: PreTrainedModel, config: "PeftConfig") -> None:
        """Add a stand-in to the tree for each module of the base that the adapter changes."""
        from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

        prefix = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
        paths = dict.fromkeys(_module_of(key, prefix) for key in self._tensors if key.startswith(_MODEL))
        class_name = (config.auto_mapping or {}).get("base_model_class")
        self.names = find_adapted_modules(model, paths, class_name, config.task_type == "CAUSAL_LM")
        self._declare_ties(model)
        shared: dict[Tensor, nn.Parameter] = {}
        for path, name in self.names.items():
            module = _stand_in_for(model.get_submodule(name), shared)
            self.stand_ins[path] = dict(module.named_parameters(remove_duplicate=False))
            self.tree.add(path, module)
        self._plain = dict(self.tree.named_modules())

    def _declare_ties(self, model: PreTrainedModel) -> None:
        """Tell PEFT which modules share the input embedding, if the adapter changes that table."""
        try:
            table = model.get_input_embeddings()
        except NotImplementedError:  # The model reads no tokens.
            return
        paths = {name: path for path, name in self.names.items()}
        own = next((path for name, path in paths.items() if model.get_submodule(name) is table), None)
        self.tree.table_name = own
        if own is None or not isinstance(table, nn.Embedding):
            return
        # Trained tokens reach the tied modules although the adapter has no tensors for them.
        has_tokens = any("trainable_tokens_" in key for key in self._tensors)
        ties = {}
        for name, module in model.named_modules():
            if module is not table and module._parameters.get("weight") is table.weight:
                if has_tokens and name not in paths:
                    paths[name] = self.names[name] = name
                if name in paths:
                    ties[f"{paths[name]}.weight"] = f"{own}.weight"
        self.tree._tied_weights_keys = ties
        # In training, PEFT passed trained tokens on only if it found the flag in this dict.
        self.tree.config["tie_word_embeddings"] = bool(ties and model.config.to_dict().get("tie_word_embeddings"))

    def _attach(self, config: "PeftConfig") -> None:
        """Have PEFT attach the adapter to the tree and load its tensors, and raise ValueError if they do not fit."""
        from peft import PeftModel, set_peft_model_state_dict

        # PEFT's advice on ties and on Conv1D is for those who train.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            adapted = PeftModel(self.tree, config, low_cpu_mem_usage=True)
            result = set_peft_model_state_dict(adapted, self._tensors, low_cpu_mem_usage=True)
        missing = [name for name, parameter in adapted.named_parameters() if parameter.is_meta]
        if odd := [*missing, *result.unexpected_keys]:
            raise ValueError(f"{odd[0].removeprefix(_MODEL)} is only in one of the adapter and the base")
        stand_ins = {stand_in for module in self.stand_ins.values() for stand_in in module.values()}
        for name, tensor in adapted.state_dict(keep_vars=True).items():
            is_untouched = tensor in stand_ins and not any(tensor.stride())
            if not (is_untouched or tensor.is_meta or "trainable_tokens_original" in name) and tensor.isnan().any():
                raise ValueError(f"{name.removeprefix(_MODEL)} holds NaN, or is computed from the base's weights")


def _read_config(source: AdapterSource) -> "PeftConfig":
    """The adapter's PeftConfig. A type or a setting that cannot be merged raises ValueError."""
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(str(source.adapter_files[0].parent))
    if config.peft_type not in MERGEABLE_TYPES:
        raise ValueError(f"its type is {type(config).__name__.removesuffix('Config')}")
    for name in _UNMERGEABLE:
        if getattr(config, name, None):
            raise ValueError(f"its config has {name}")
    if (start := getattr(config, "init_lora_weights", None)) is not None:
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            raise ValueError(f"init_lora_weights={start!r} changes the base's weights")
        # The adapter's tensors replace the initial values, and some initialisers would read the stand-ins.
        config.init_lora_weights = True
    return config


def _read_tensors(source: AdapterSource) -> dict[str, Tensor]:
    """Return the adapter's tensors, with those that hold floats in float32.

    PEFT also saves the frozen weights of a table or a head that has an adapter. Packed ones are left out.
    """
    stored = open_files([source.adapter_files[1]])
    packed = {key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")}
    tensors = {}
    for key, entry in stored.items():
        module, _, leaf = key.rpartition(".")
        if module not in packed or leaf == "bias":
            tensor = entry.read_once()
            tensors[key] = tensor.float() if tensor.is_floating_point() else tensor
    return tensors


def _module_of(key: str, prefix: str) -> str:
    """Return the name of the module that an adapter's tensor belongs to. `prefix` begins the tuner's own names."""
    name = re.sub(r"\.base_layer(?=\.)", "", f".{key.removeprefix(_MODEL)}")
    own = re.search(rf"\.({re.escape(prefix)}|token_adapter\.)", name)
    return name[1 : own.start() if own else name.rindex(".")]


def _stand_in_for(original: nn.Module, shared: dict[Tensor, nn.Parameter]) -> nn.Module:
    """Return a copy of a module without its children, whose Parameters are on the CPU but take no memory.

    The Parameters hold NaN, which shows in anything that PEFT computes from them. `shared` collects them, so that tied
    Parameters get the same stand-in.
    """
    if isinstance(original, SplitExperts):
        original = original.fuse({})
    module = copy.copy(original)
    # The base's module gets hooks while it is calibrated, which this copy must not share.
    vars(module).update({name: value.copy() for name, value in vars(original).items() if isinstance(value, dict)})
    module._modules = {}
    for leaf, parameter in original.named_parameters(recurse=False, remove_duplicate=False):
        stand_in = nn.Parameter(torch.tensor(torch.nan).expand(parameter.shape), requires_grad=False)
        module._parameters[leaf] = shared.setdefault(parameter, stand_in)
    weight = module._parameters.get("weight")
    if (
        weight is not None
        and weight.dim() == 2
        and not (isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module))
    ):
        # Routers were Linears before transformers 5, and their adapters still target them as such.
        module.__class__ = nn.Linear
        module._parameters.setdefault("bias", None)
        vars(module).update(out_features=weight.shape[0], in_features=weight.shape[1])
    return module
