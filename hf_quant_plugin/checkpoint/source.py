"""`CheckpointSource`, through which a checkpoint's config, records, tokenizer and weights are read."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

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
from hf_quant_plugin.checkpoint.gguf.header import IS_FOLDED
from hf_quant_plugin.checkpoint.gguf.model import GgufModel, open_gguf
from hf_quant_plugin.checkpoint.gguf.names import SUFFIX, file_with_tag, is_gguf, part_names, split_name
from hf_quant_plugin.checkpoint.limits import MAX_FILE_BYTES, check_config
from hf_quant_plugin.checkpoint.location import DOWNLOAD_OPTIONS, CheckpointLocation, HubAccessError
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.gguf import DECLARATION
from hf_quant_plugin.checkpoint.readers.registry import Declared, find_declared
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE, Report
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, inside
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
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, HfQuantError, UnsupportedError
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
    def of(cls, name: PathArgument, base_model: PathArgument | None = None, **arguments: Any) -> "CheckpointSource":
        """The checkpoint in a folder or under a Hub id, given the keyword arguments of `from_pretrained`.

        Arguments that do not locate files are ignored. `base_model` becomes the `fallback`. A GGUF file is named by
        `gguf_file`, or by its path, or as `OWNER/NAME:FILE.gguf` or `OWNER/NAME:Q4_K_M`.
        """
        given = {key: value for key, value in arguments.items() if value is not None}
        # Path would drop the ./ that marks a folder.
        name = os.path.expanduser(name)  # noqa: PTH111
        own: dict[str, Any] = {key: given[key] for key in ("revision", "subfolder", "variant", "token") if key in given}
        own["download_options"] = {key: given[key] for key in DOWNLOAD_OPTIONS if key in given}
        own["trust_remote_code"] = given.get("trust_remote_code", False)
        # A report has the GGUF file that a model was made from as the variant of its repository.
        file = given.get("gguf_file") or (own["variant"] if str(own.get("variant")).endswith(SUFFIX) else None)
        if given.get("gguf_file") and is_gguf(file or ""):
            name = str(file)
        name, file = split_name(name) or (name, file)
        if os.path.isfile(name):  # noqa: PTH113 (False for text that cannot be a path)
            raise CheckpointError(f"{name} is a file; pass the folder that holds the checkpoint.")
        if name.lower().endswith(SUFFIX) and not os.path.isdir(name) and not (file and hub_id(name)):  # noqa: PTH112
            raise HubAccessError(f"There is no file {name}. One on the Hub is named as OWNER/NAME:FILE.gguf.")
        if not (hub_id(name) or os.path.isdir(name)):  # noqa: PTH112
            raise CheckpointError(f"There is no folder {name}: it is neither a folder nor a Hub id (owner/name).")
        source = cls(name, **own) if file is None else GgufSource.within(name, os.fspath(file), own)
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
                "from: base_model=..., or --base-model on the command line. A GGUF file is named by its path, or as "
                "OWNER/NAME:FILE.gguf."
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
    def weight_bytes(self) -> int:
        """The size of the weight files. For an adapter, it is that of the model which it is merged into."""
        return sum(path.stat().st_size for path in self.weight_files)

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


@dataclass
class GgufSource(CheckpointSource):
    """A GGUF file as a checkpoint. Its config and its tokenizer are made from its metadata.

    The name is the file's path, or `OWNER/NAME:FILE`, where `variant` is that FILE. Of a repository's other files only
    the card and the licence count, and of a folder's none, since they may belong to other models.
    """

    @classmethod
    def within(cls, home: str, file: str, fields: dict[str, Any]) -> "GgufSource":
        """The source for a file, or a tag such as Q4_K_M, in a folder or a Hub repository that has these `fields`."""
        subfolder = fields.get("subfolder", "")
        fields = {**fields, "subfolder": "", "variant": None}
        if not hub_id(home):
            return cls(str(Path(home, subfolder, file).absolute()), **fields)
        if not file.lower().endswith(SUFFIX):
            file = file_with_tag(home, CheckpointLocation(home, **fields).repository_files(), file)
        file = part_names(inside(home, Path(subfolder, file).as_posix()))[0]
        fields["variant"] = file
        return cls(f"{home}:{file}", **fields)

    @cached_property
    def hub_id(self) -> str | None:
        """The id of the Hub repository, or None for a local file."""
        return self.name.partition(":")[0] if self.variant else None

    @property
    def location(self) -> dict[str, Any]:
        """The arguments of `CheckpointSource.of` that lead here, as plain data and without the token."""
        # A link into the Hub cache is not followed, since the parts of a split file are found by its name.
        return super().location | {"name": self.name, "revision": self.commit}

    def _first_files(self) -> tuple[str, ...]:
        return (str(self.variant),)

    def _part(self, name: str) -> Path:
        """The path of one part of the file, which is downloaded if need be."""
        path = super().file(name) if self.hub_id else Path(self.name).with_name(name)
        if path is None or not path.is_file():
            raise HubAccessError(f"{self.hub_id or Path(self.name).parent} has no file {name}. Check its name.")
        return path

    @cached_property
    def _first_part(self) -> Path:
        return self._part(part_names(self.variant or Path(self.name).name)[0])

    @cached_property
    def gguf(self) -> GgufModel:
        """The model in the file. All parts of a split file are downloaded now, unless its architecture is unknown."""
        if self.variant and open_gguf(self._first_part).is_supported:
            for name in part_names(self.variant):
                self._part(name)
        return open_gguf(self._first_part)

    def file(self, name: str) -> Path | None:
        """The path of the config, of the generation config or of a repository's card. Any other name gives None."""
        if name in ("config.json", "generation_config.json"):
            return self.gguf.folder / name
        return super().file(name) if self.hub_id and name == CARD else None

    @property
    def folder(self) -> Path:
        """The temporary folder with the config, and with the tokenizer once that has been asked for."""
        return self.gguf.folder

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config of the model that llama.cpp runs for the file."""
        return AutoConfig.from_pretrained(self.folder)

    @cached_property
    def declared(self) -> Declared | None:
        """The stand-in for a quantization config, or None if the file has only floats."""
        return Declared(DECLARATION, False, False, self.config.model_type) if self.is_quantized else None

    @property
    def is_quantized(self) -> bool:
        """Whether the file has any layer that loads packed."""
        return self.gguf.is_quantized

    def folds(self) -> Folds:
        """The record of folds. A file says only whether it has any, so they count as unrecorded, as rotations do."""
        return Folds(rotated=bool(self.gguf.metadata.values.get(IS_FOLDED)))

    def _has_tokenizer(self) -> bool:
        """Whether the file has a tokenizer that can be read. This warns of one that cannot."""
        try:
            return self.gguf.has_tokenizer
        except UnsupportedError as error:
            warnings.warn(str(error), FallbackWarning, stacklevel=3)
            return False

    def auxiliary(self) -> dict[str, bytes]:
        """The contents of the files of the tokenizer, the generation config and a repository's licence, by name."""
        self._has_tokenizer()
        legal = read_auxiliary(super().folder, LEGAL) if self.hub_id else {}
        return combine(read_auxiliary(self.folder), legal, self.fallback.auxiliary() if self.fallback else {})

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The file's tokenizer, or else that of the fallback, or None."""
        if self._has_tokenizer():
            return self.gguf.tokenizer()
        return self.fallback.tokenizer() if self.fallback else None

    def processor(self) -> None:
        """None, since the file holds a language model alone."""

    @property
    def has_weights(self) -> bool:
        """True, since the file holds the weights along with the config."""
        return True

    @property
    def is_downloaded(self) -> bool:
        """True, since the file is downloaded as soon as anything about it is asked."""
        return True

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of all parts of the file."""
        return self.gguf.files

    @property
    def is_pickled(self) -> bool:
        """False, since a GGUF file can be read in parts."""
        return False
