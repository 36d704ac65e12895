"""`CheckpointSource`, through which a checkpoint's config, records, tokenizer and weights are read."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_quant_plugin.checkpoint.auxiliary import (
    CARD,
    LEGAL,
    PROCESSOR,
    TOKENIZER,
    all_files,
    has_tokenizer,
    matches,
)
from hf_quant_plugin.checkpoint.copying import combine, read_auxiliary
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.limits import MAX_FILE_BYTES, check_config
from hf_quant_plugin.checkpoint.location import DOWNLOAD_OPTIONS, CheckpointLocation
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.registry import Declared, find_declared
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE, Report
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.checkpoint.tokenizer import (
    corrected_files,
    load_processor,
    usable_tokenizer,
)
from hf_quant_plugin.checkpoint.undeclared import QUANTIZED_TENSOR, SIDE_CONFIGS
from hf_quant_plugin.checkpoint.weight_files import (
    architecture_files,
    digest_of,
    find_weight_names,
    hub_headers,
    open_unmapped,
)
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.utils import safe_yaml
from hf_quant_plugin.utils.files import read_json
from hf_quant_plugin.utils.wording import hub_id, size_text

PathArgument = str | os.PathLike[str]


def _read_config(path: Path) -> dict[str, Any]:
    """The contents of an untrusted config file, once its size and its numbers have passed the limits."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CheckpointError(f"{path} is larger than {size_text(MAX_FILE_BYTES)}. Use the model's own config.")
    config = read_json(path)
    check_config(config)
    return config


@dataclass
class CheckpointSource(CheckpointLocation):
    """A checkpoint in a folder or on the Hub, whose parts are read when they are asked for. Make one with `of`."""

    _: KW_ONLY
    #: The checkpoint that supplies config.json and the tokenizer if this one lacks them, as Neural Compressor's do.
    fallback: "CheckpointSource | None" = None

    @classmethod
    def of(cls, name: PathArgument, base_model: PathArgument | None = None, **arguments: Any) -> Self:
        """The checkpoint in a folder or under a Hub id, given the keyword arguments of `from_pretrained`.

        Arguments that do not locate files are ignored. `base_model` becomes the `fallback`.
        """
        given = {key: value for key, value in arguments.items() if value is not None}
        # Path would drop the ./ that marks a folder.
        name = os.path.expanduser(name)  # noqa: PTH111
        if os.path.isfile(name):  # noqa: PTH113 (False for text that cannot be a path)
            raise CheckpointError(f"{name} is a file; pass the folder that holds the checkpoint.")
        if not (hub_id(name) or os.path.isdir(name)):  # noqa: PTH112
            raise CheckpointError(f"There is no folder {name}: it is neither a folder nor a Hub id (owner/name).")
        own = {key: given[key] for key in ("revision", "subfolder", "variant", "token") if key in given}
        options = {key: given[key] for key in DOWNLOAD_OPTIONS if key in given}
        source = cls(name, **own, trust_remote_code=given.get("trust_remote_code", False), download_options=options)
        source.fallback = None if base_model is None else source.other(base_model)
        return source

    def other(self, name: PathArgument, **location: Any) -> "CheckpointSource":
        """Another checkpoint, read with the same token, trust and cache."""
        access = {"token": self.token, "trust_remote_code": self.trust_remote_code, **self.download_options}
        return CheckpointSource.of(name, **access, **location)

    # The config and the records

    @property
    def config_source(self) -> "CheckpointSource":
        """The checkpoint that holds config.json: this one or its fallback.

        If neither does, the error names the cause.
        """
        if self.file("config.json") is not None:
            return self
        if self.fallback is None:
            if self.file(ADAPTER_CONFIG_NAME) is not None:
                raise CheckpointError(
                    f"{self.name} is an adapter, not a whole model. Name its base model instead, or merge the two: "
                    "`hf-quant quantize ADAPTER`."
                )
            self._refuse_nested_transformer()
            raise CheckpointError(
                f"{self.name} has no config.json. If Neural Compressor wrote it, name the model that it was made "
                "from: base_model=..., or --base-model on the command line."
            )
        if self.fallback.file("config.json") is None:
            raise CheckpointError(f"Neither {self.name} nor the base model {self.fallback.name} has a config.json.")
        return self.fallback

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The contents of config.json as it is written, or an empty dictionary if there is none."""
        path = self.file("config.json")
        if path is not None:
            return _read_config(path)
        return self.fallback.raw_config if self.fallback else {}

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The model's config, as `AutoConfig` builds it."""
        home = self.config_source
        check_config(home.raw_config)
        arguments = {key: value for key, value in home.arguments.items() if key != "variant"}
        try:
            return AutoConfig.from_pretrained(home.name, trust_remote_code=self.trust_remote_code, **arguments)
        except (errors.StrictDataclassError, ArithmeticError) as error:
            raise CheckpointError(f"config.json of {home.name} is invalid ({error!s:.300}). Correct it.") from None

    @cached_property
    def declared(self) -> Declared | None:
        """The checkpoint's quantization config, or None if it declares none.

        The config stands in config.json, or else in a file of its own. Such a file may be left over beside dense
        weights, and then does not count.
        """
        if (declared := find_declared(self.raw_config)) is not None:
            return declared
        # Looking for such a file costs requests to the Hub, which the cached headers of a dense model can save.
        has_cached_headers = self.hub_id and self.is_downloaded and not self.is_pickled
        if has_cached_headers and self._looks_dense():
            return None
        if self._side_declared is None or self._looks_dense():
            return None
        return self._side_declared

    @property
    def has_side_config(self) -> bool:
        """Whether the quantization config stands in a file of its own, where transformers does not look."""
        return self.declared is not None and find_declared(self.raw_config) is None

    def _looks_dense(self) -> bool:
        """Whether the tensors' names are known, and none of them belongs to a quantized layer."""
        headers = self.headers()
        return headers is not None and not any(map(QUANTIZED_TENSOR.search, headers))

    @cached_property
    def _side_declared(self) -> Declared | None:
        """The quantization config of another maker that stands in a file of its own, or None."""
        with suppress(OSError):  # Without the Hub, the tensors are refused as undeclared.
            for path in filter(None, map(self.file, SIDE_CONFIGS)):
                declared = Declared(_read_config(path), False, False, str(self.raw_config.get("model_type")))
                return declared if declared.is_foreign else None
        return None

    @property
    def is_quantized(self) -> bool:
        """Whether the checkpoint declares a quantization, or is a folder that Neural Compressor wrote."""
        if self.declared is not None:
            return True
        names = self._weight_names(self._cached)
        if names:
            return neural_compressor.WEIGHTS_FILE in names
        return self.file(neural_compressor.CONFIG_FILE) is not None

    def is_saved_from(self, model: object) -> bool:
        """Whether the model has the checkpoint's own class. Another class may lack a head or a tower, or add one."""
        return type(model).__name__ in (self.raw_config.get("architectures") or ())

    def recipe(self) -> str | None:
        """The text of the recipe that is stored with the weights, or None."""
        path = self.file(RECIPE_FILE)
        return None if path is None else path.read_text("utf-8", "replace")

    def folds(self) -> Folds:
        """The record of the scales that were folded into the weights. It is empty if none is stored."""
        path = self.file(FOLDS_FILE)
        return Folds() if path is None else Folds.load(path)

    def report(self) -> Report | None:
        """The report of the run that quantized the checkpoint, or None."""
        path = self.file(REPORT_FILE)
        return None if path is None else Report.load(path.parent)

    @cached_property
    def card_data(self) -> dict[str, Any]:
        """The metadata of the model card, or an empty dictionary if the card is missing or unreadable."""
        try:
            card = self.file(CARD) or self._top_folder / CARD
            match = REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig", "replace"))
            data = safe_yaml.parse(match[2]) if match else None
        except (OSError, HfQuantError):
            return {}
        return data if isinstance(data, dict) else {}

    # Auxiliary files

    def auxiliary(self) -> dict[str, bytes]:
        """The contents of the files of the tokenizer, processor, further modules, licence and code, by name."""
        shared = read_auxiliary(self._top_folder, (*TOKENIZER, *LEGAL)) if self.subfolder else {}
        own = corrected_files(combine(read_auxiliary(self.folder), shared), self.name)
        return combine(own, self.fallback.auxiliary() if self.fallback else {})

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The checkpoint's tokenizer, or None without tokenizer files, where transformers would make an empty one."""
        home = next((home for home in (self.folder, self._top_folder) if has_tokenizer(all_files(home))), None)
        if home is None:
            return self.fallback.tokenizer() if self.fallback else None
        return usable_tokenizer(home, self.name, bool(self.trust_remote_code))

    def processor(self) -> ProcessorMixin | None:
        """The checkpoint's processor for images and audio, or None if it has none."""
        if not any(matches(name, PROCESSOR) for name in all_files(self.folder)):
            return self.fallback.processor() if self.fallback else None
        return load_processor(self)

    # Weights

    def _weight_names(self, exists: Callable[[str], object]) -> list[str]:
        """The names of the weight files, where `exists` tells whether a file is there."""
        return find_weight_names(
            self, self.raw_config, exists, lambda: find_declared(self.raw_config) or self._side_declared
        )

    @property
    def has_weights(self) -> bool:
        """Whether the checkpoint has a weight file or an index. For a repository, asking downloads that file."""
        return bool(self._weight_names(self.file))

    @property
    def is_downloaded(self) -> bool:
        """Whether all weight files are on this machine."""
        names = self._weight_names(self._cached)
        return not self.hub_id or (bool(names) and all(map(self._cached, names)))

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of the weight files, which are downloaded now if they are not yet."""
        names = self._weight_names(self._cached if self.is_downloaded else self.file)
        if not names:
            self._refuse_nested_transformer()
            raise CheckpointError(f"{self.name} has no weights ({SINGLE} or {INDEX}). Name a complete checkpoint.")
        files = {name: self.file(name) for name in names}
        if missing := [name for name, path in files.items() if path is None]:
            raise CheckpointError(f"{self.name} lacks {missing[0]}, which its index.json lists. Download it again.")
        if neural_compressor.WEIGHTS_FILE in names:
            self.file(neural_compressor.CONFIG_FILE)
        extra = architecture_files(self.raw_config)
        return list(dict.fromkeys(filter(None, [*files.values(), *map(self.file, extra)])))

    @property
    def is_pickled(self) -> bool:
        """Whether any weight file is a torch pickle and not safetensors."""
        return any(path.suffix != ".safetensors" for path in self.weight_files)

    def tensors(self) -> dict[str, Stored]:
        """The stored tensors by name, unread. Each `read` returns memory of its own."""
        return open_unmapped(self.weight_files, self.is_pickled)

    def headers(self) -> Mapping[str, Stored] | None:
        """The tensors' shapes and dtypes without their values, or None if only a download would tell them."""
        return self.tensors() if self.is_downloaded else hub_headers(self)

    def digest(self) -> str:
        """A SHA-256 digest that changes with any byte of the config or the weights."""
        return digest_of(filter(None, [self.file("config.json"), *self.weight_files]))

    def stamp(self) -> str:
        """The sizes and times of a folder's weight files, as a cheap sign of whether they have been replaced.

        The stamp of a Hub repository is empty, since a commit never changes.
        """
        files = [] if self.hub_id else [path.stat() for path in self.weight_files]
        return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in files)
