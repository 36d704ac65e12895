"""Where a checkpoint is: a folder, or one commit of a Hub repository."""

import glob
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, errors, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import tqdm
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from hf_quant_plugin.checkpoint.auxiliary import (
    CARD,
    LEGAL,
    LOADED,
    PROCESSOR,
    TOKENIZER,
    all_files,
    has_tokenizer,
    matches,
)
from hf_quant_plugin.checkpoint.copying import combine, read_auxiliary
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.checkpoint.limits import MAX_FILE_BYTES, check_config
from hf_quant_plugin.checkpoint.readers import gptq, neural_compressor
from hf_quant_plugin.checkpoint.readers.registry import Declared, find_declared
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE, Report
from hf_quant_plugin.checkpoint.sentence_modules import MODULES_FILE, all_modules
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, inside, listed_shards, with_variant
from hf_quant_plugin.checkpoint.tensors import Stored, open_files, stored_from_header
from hf_quant_plugin.checkpoint.tokenizer import (
    corrected_files,
    is_corrected_by_name,
    load_tokenizer,
    processor_options,
)
from hf_quant_plugin.checkpoint.undeclared import QUANTIZED_TENSOR, SIDE_CONFIGS
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, HfQuantError
from hf_quant_plugin.utils import safe_yaml
from hf_quant_plugin.utils.files import file_digest, read_json
from hf_quant_plugin.utils.wording import hub_id, size_text

PathArgument = str | os.PathLike[str]
#: In the order in which transformers looks for them.
_WEIGHTS = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json", neural_compressor.WEIGHTS_FILE)
_SMALL_FILES = (*LOADED, *LEGAL, "*.py", "config.json", neural_compressor.CONFIG_FILE, CARD, RECIPE_FILE, REPORT_FILE)
_DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies")
_HUB_REFUSALS = {
    errors.GatedRepoError: "is gated; accept its terms on the Hub, then `hf auth login`",
    errors.RepositoryNotFoundError: "is no folder, and no model on the Hub that you may read; check the name, or run "
    "`hf auth login`",
    errors.RevisionNotFoundError: "has no such revision; check its name",
}


class HubAccessError(CheckpointError, OSError):
    """A repository cannot be read. It is an OSError too, as in transformers."""


class NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def _read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CheckpointError(f"{path} is larger than {size_text(MAX_FILE_BYTES)}. Use the model's own config.")
    config = read_json(path)
    check_config(config)
    return config


@dataclass
class CheckpointSource:
    """Every file comes from the commit that `revision` stood for at first use, and is downloaded when it is needed."""

    name: str
    _: KW_ONLY
    revision: str | None = None
    subfolder: str = ""
    variant: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    trust_remote_code: bool | None = False
    #: Those of `_DOWNLOAD_OPTIONS` that were given.
    download_options: dict[str, Any] = field(default_factory=dict)
    #: Supplies config.json and the tokenizer if they are missing, as in Neural Compressor's folders.
    fallback: "CheckpointSource | None" = None
    _downloaded: dict[str, Path | None] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, name: PathArgument, base_model: PathArgument | None = None, **arguments: Any) -> Self:
        """`arguments` are those of `from_pretrained`. The ones that do not locate files are ignored."""
        given = {key: value for key, value in arguments.items() if value is not None}
        # Path would drop the ./ that marks a folder.
        name = os.path.expanduser(name)  # noqa: PTH111
        if os.path.isfile(name):  # noqa: PTH113 (False for text that cannot be a path)
            raise CheckpointError(f"{name} is a file; pass the folder that holds the checkpoint.")
        if not (hub_id(name) or os.path.isdir(name)):  # noqa: PTH112
            raise CheckpointError(f"There is no folder {name}: it is neither a folder nor a Hub id (owner/name).")
        own = {key: given[key] for key in ("revision", "subfolder", "variant", "token") if key in given}
        options = {key: given[key] for key in _DOWNLOAD_OPTIONS if key in given}
        source = cls(name, **own, trust_remote_code=given.get("trust_remote_code", False), download_options=options)
        source.fallback = None if base_model is None else source.other(base_model)
        return source

    def other(self, name: PathArgument, **location: Any) -> "CheckpointSource":
        """Another checkpoint, read with the same token, trust and cache."""
        access = {"token": self.token, "trust_remote_code": self.trust_remote_code, **self.download_options}
        return CheckpointSource.of(name, **access, **location)

    # Locating files

    @cached_property
    def hub_id(self) -> str | None:
        return hub_id(self.name)

    @cached_property
    def _snapshot(self) -> Path | None:
        """The top folder of the commit in the Hub cache."""
        for name in ("config.json", neural_compressor.CONFIG_FILE, ADAPTER_CONFIG_NAME, "tokenizer_config.json"):
            if found := self._download(name, self.revision):
                return found.parents[len(Path(self.subfolder).parts)]
        return None

    @property
    def commit(self) -> str | None:
        if self.hub_id and re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return str(self.revision)
        return self._snapshot.name if self.hub_id and self._snapshot else None

    @property
    def arguments(self) -> dict[str, Any]:
        """For `from_pretrained`, so that it reads the same files."""
        own = {"revision": self.commit or self.revision, "subfolder": self.subfolder, "variant": self.variant}
        return {key: value for key, value in own.items() if value} | {"token": self.token, **self.download_options}

    @property
    def location(self) -> dict[str, Any]:
        """The arguments of `of`, as plain data and without the token."""
        where = {"name": self.hub_id or str(Path(self.name).resolve()), "revision": self.hub_id and self.revision}
        return {**where, "subfolder": self.subfolder, "variant": self.variant, **self.download_options}

    def file(self, name: str) -> Path | None:
        """None if the checkpoint has no such file."""
        if not self.hub_id:
            return path if (path := Path(self.name, self.subfolder, name)).is_file() else None
        if name not in self._downloaded:
            self._downloaded[name] = self._download(name, self.commit or self.revision)
        return self._downloaded[name]

    def _download(self, name: str, revision: str | None) -> Path | None:
        options = {"revision": revision, "subfolder": self.subfolder, "token": self.token, **self.download_options}
        try:
            found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **options)
        except OSError as error:
            if cause := next((say for kind, say in _HUB_REFUSALS.items() if isinstance(error.__cause__, kind)), None):
                raise HubAccessError(f"{self.name} {cause}.") from None
            raise
        return None if found is None else Path(found)

    def _cached(self, name: str) -> Path | None:
        if not self.hub_id:
            return self.file(name)
        place = Path(self.subfolder, name).as_posix()
        found = try_to_load_from_cache(self.name, place, self.download_options.get("cache_dir"), self.commit)
        return Path(found) if isinstance(found, str) else None

    @cached_property
    def folder(self) -> Path:
        """Where its small files are. They are downloaded now; the weights are not."""
        if not self.hub_id:
            return Path(self.name, self.subfolder)
        if self._snapshot is None:
            self._refuse_nested_transformer()
            raise CheckpointError(f"{self.name} has no config.json that can be reached. Name a complete checkpoint.")
        any_case = [re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", name.lower()) for name in _SMALL_FILES]
        patterns = [Path(place, pattern).as_posix() for place in {self.subfolder, ""} for pattern in any_case]
        folder = self._snapshot / self.subfolder
        try:
            self._download_matching(patterns)
            if paths := [module.path for module in all_modules(folder) if module.path]:
                self._download_matching([f"{glob.escape(Path(self.subfolder, path).as_posix())}/*" for path in paths])
        except (OSError, errors.HTTPError):
            cause = f"The Hub cannot be reached, so only the cached files of {self.name} are used"
            warnings.warn(f"{cause}; its licence or its modules may be missing.", FallbackWarning, stacklevel=2)
        return folder

    def _download_matching(self, patterns: list[str]) -> None:
        options = {key: value for key, value in self.download_options.items() if key != "proxies"}
        snapshot_download(
            self.name, revision=self.commit, allow_patterns=patterns, token=self.token, tqdm_class=NoProgress, **options
        )

    # The config and the records

    @property
    def config_source(self) -> "CheckpointSource":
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

    def _refuse_nested_transformer(self) -> None:
        """Raise if the config or the weights are missing because they lie in the folder of a module."""
        if self.file(MODULES_FILE) is not None and self.file("config.json") is None:
            raise CheckpointError(
                f"{self.name} is a sentence-transformers model with no transformer in its top folder. Load it in that "
                "library, pass it to hf_quant_plugin.quantize, and call its `save`."
            )

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """config.json as it is written. Empty if there is none."""
        path = self.file("config.json")
        return _read_config(path) if path else self.fallback.raw_config if self.fallback else {}

    @cached_property
    def config(self) -> Any:
        home = self.config_source
        check_config(home.raw_config)
        arguments = {key: value for key, value in home.arguments.items() if key != "variant"}
        try:
            return AutoConfig.from_pretrained(home.name, trust_remote_code=self.trust_remote_code, **arguments)
        except (errors.StrictDataclassError, ArithmeticError) as error:
            raise CheckpointError(f"config.json of {home.name} is invalid ({error!s:.300}). Correct it.") from None

    @cached_property
    def declared(self) -> Declared | None:
        """From config.json, or else from a file of its own. Such a file may be left over beside dense weights."""
        if (declared := find_declared(self.raw_config)) is not None:
            return declared
        # The cached headers of a dense model spare it the requests.
        cached = self.hub_id and self.is_downloaded and not self.is_pickled
        if (cached and self._looks_dense()) or self._side_declared is None or self._looks_dense():
            return None
        return self._side_declared

    @property
    def has_side_config(self) -> bool:
        """Whether its config stands in a file of its own, where transformers does not look."""
        return self.declared is not None and find_declared(self.raw_config) is None

    def _looks_dense(self) -> bool:
        headers = self.headers()
        return headers is not None and not any(map(QUANTIZED_TENSOR.search, headers))

    @cached_property
    def _side_declared(self) -> Declared | None:
        with suppress(OSError):  # Without the Hub, the tensors are refused as undeclared.
            for path in filter(None, map(self.file, SIDE_CONFIGS)):
                declared = Declared(_read_config(path), False, False, str(self.raw_config.get("model_type")))
                return declared if declared.is_foreign else None
        return None

    @property
    def is_quantized(self) -> bool:
        if self.declared is not None:
            return True
        names = self._weight_names(self._cached)
        return neural_compressor.WEIGHTS_FILE in names if names else bool(self.file(neural_compressor.CONFIG_FILE))

    def is_saved_from(self, model: object) -> bool:
        """Whether the model has the checkpoint's own class. Another class may lack a head or a tower, or add one."""
        return type(model).__name__ in (self.raw_config.get("architectures") or ())

    def recipe(self) -> str | None:
        path = self.file(RECIPE_FILE)
        return None if path is None else path.read_text("utf-8", "replace")

    def folds(self) -> Folds:
        path = self.file(FOLDS_FILE)
        return Folds() if path is None else Folds.load(path)

    def report(self) -> Report | None:
        path = self.file(REPORT_FILE)
        return None if path is None else Report.load(path.parent)

    @cached_property
    def card_data(self) -> dict[str, Any]:
        """The metadata of its model card; empty if that is missing or unreadable."""
        try:
            card = self.file(CARD) or self._top_folder / CARD
            match = REGEX_YAML_BLOCK.search(card.read_text("utf-8-sig", "replace"))
            data = safe_yaml.parse(match[2]) if match else None
        except (OSError, HfQuantError):
            return {}
        return data if isinstance(data, dict) else {}

    # Auxiliary files

    @property
    def _top_folder(self) -> Path:
        """A model in a subfolder may share the tokenizer and the licence of its repository."""
        return self.folder.joinpath(*[".."] * len(Path(self.subfolder).parts)).resolve()

    def auxiliary(self) -> dict[str, bytes]:
        """The contents of its tokenizer, processor, further modules, licence and code."""
        shared = read_auxiliary(self._top_folder, (*TOKENIZER, *LEGAL)) if self.subfolder else {}
        own = corrected_files(combine(read_auxiliary(self.folder), shared), self.name)
        return combine(own, self.fallback.auxiliary() if self.fallback else {})

    def tokenizer(self) -> Any:
        """None if it has no tokenizer files. transformers would then make up an empty one."""
        home = next((home for home in (self.folder, self._top_folder) if has_tokenizer(all_files(home))), None)
        if home is None:
            return self.fallback and self.fallback.tokenizer()
        try:
            tokenizer = load_tokenizer(home, self.name, bool(self.trust_remote_code))
        except Exception as error:  # Each class fails in its own way, and a finished run must not be lost to that.
            warnings.warn(f"The tokenizer cannot be loaded ({error!s:.300}).", FallbackWarning, stacklevel=2)
            return None
        # Without its vocabulary, a tokenizer may come out with special tokens only.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None

    def processor(self) -> Any:
        """For images and audio. None if it has none."""
        if not any(matches(name, PROCESSOR) for name in all_files(self.folder)):
            return self.fallback and self.fallback.processor()
        from transformers import AutoProcessor

        place: PathArgument = self.folder
        options = processor_options(self.folder)
        if is_corrected_by_name(self.name):  # The snapshot's path would get the wrong tokenizer class.
            place, options = self.name, {key: value for key, value in self.arguments.items() if key != "variant"}
        try:
            return AutoProcessor.from_pretrained(place, trust_remote_code=bool(self.trust_remote_code), **options)
        except Exception as error:  # Often it lacks a package, which it names.
            raise CheckpointError(f"The processor of {self.name} cannot be loaded: {error!s:.400}") from error

    # Weights

    def _weight_names(self, find: Callable[[str], object]) -> list[str]:
        """The first complete set of weight files is the checkpoint's. `find` tells whether a file is there."""
        named = self.raw_config.get("transformers_weights")
        entries = [inside(self.name, str(named))] if named else [with_variant(n, self.variant) for n in _WEIGHTS]
        entry = next(filter(find, entries), None) or next(filter(find, self._autogptq_names()), None)
        if entry is None or not entry.endswith(".json") or (index := self.file(entry)) is None:
            return [entry] if entry else []
        if not (names := listed_shards(index)):
            raise CheckpointError(f"{index} lists no shard. Download or write it again.")
        return names

    def _autogptq_names(self) -> list[str]:
        declared = find_declared(self.raw_config) or self._side_declared
        is_gptq = declared is not None and declared.is_foreign and gptq.recognises(declared)
        return [inside(self.name, name) for name in gptq.weight_names(declared.raw)] if declared and is_gptq else []

    @property
    def is_downloaded(self) -> bool:
        names = self._weight_names(self._cached)
        return not self.hub_id or (bool(names) and all(map(self._cached, names)))

    @cached_property
    def weight_files(self) -> list[Path]:
        names = self._weight_names(self._cached if self.is_downloaded else self.file)
        if not names:
            self._refuse_nested_transformer()
            raise CheckpointError(f"{self.name} has no weights ({SINGLE} or {INDEX}). Name a complete checkpoint.")
        files = {name: self.file(name) for name in names}
        if missing := [name for name, path in files.items() if path is None]:
            raise CheckpointError(f"{self.name} lacks {missing[0]}, which its index.json lists. Download it again.")
        if neural_compressor.WEIGHTS_FILE in names:
            self.file(neural_compressor.CONFIG_FILE)
        kind = self.raw_config.get("model_type")
        extra = (
            getattr(CONFIG_MAPPING[kind], "extra_files", ()) if isinstance(kind, str) and kind in CONFIG_MAPPING else ()
        )
        return list(dict.fromkeys(filter(None, [*files.values(), *map(self.file, extra)])))

    @property
    def is_pickled(self) -> bool:
        return any(path.suffix != ".safetensors" for path in self.weight_files)

    def tensors(self) -> dict[str, Stored]:
        """Each `read` gives memory of its own. Pickles cannot be read in parts, so the first read loads them whole."""
        tensors = open_files(self.weight_files)
        if not self.is_pickled:
            return {name: stored.unmapped() for name, stored in tensors.items()}
        values = cache(lambda: {name: stored.read() for name, stored in tensors.items()})
        copy = lambda name: values()[name].clone()  # noqa: E731
        return {name: Stored.computed(t.shape, t.dtype, partial(copy, name)) for name, t in tensors.items()}

    def headers(self) -> Mapping[str, Stored] | None:
        """Shapes and dtypes, not to be read. None if they cannot be had without downloading the weights."""
        if self.is_downloaded:
            return self.tensors()
        if is_offline_mode() or self.download_options.get("local_files_only"):
            return None
        api, index, headers = HfApi(token=self.token), self.file(with_variant(INDEX, self.variant)), {}
        for shard in listed_shards(index) if index else [with_variant(SINGLE, self.variant)]:
            path = Path(self.subfolder, shard).as_posix()
            try:
                found = api.parse_safetensors_file_metadata(self.name, path, revision=self.commit).tensors
            except errors.SafetensorsParsingError as error:
                raise CheckpointError(f"{shard} is cut off or damaged ({error}).") from None
            except (OSError, errors.HTTPError):  # Whatever is really wrong shows when the weights are fetched.
                return None
            headers.update({name: stored_from_header(name, t.dtype, t.shape) for name, t in found.items()})
        return dict(sorted(headers.items()))

    def digest(self) -> str:
        """Changes with any byte of the config or the weights."""
        digest = hashlib.sha256()
        for path in filter(None, [self.file("config.json"), *self.weight_files]):
            # The Hub cache names large files by their SHA-256.
            blob = path.resolve()
            known = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
            digest.update(bytes.fromhex(blob.name if known else file_digest(path)))
        return digest.hexdigest()

    def stamp(self) -> str:
        """A cheap sign of whether the weights of a folder have been replaced. A commit never changes."""
        files = [] if self.hub_id else [path.stat() for path in self.weight_files]
        return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in files)
