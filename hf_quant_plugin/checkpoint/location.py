"""Where a checkpoint's files are: in a folder, or in one commit of a Hub repository."""

import glob
import re
import warnings
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from hf_quant_plugin.checkpoint.auxiliary import CARD, LEGAL, LOADED, all_files
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.sentence_modules import MODULES_FILE, all_modules
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, HfQuantError
from hf_quant_plugin.utils.wording import hub_id

#: The patterns of the files, other than weights, that are downloaded together.
_SMALL_FILES = (*LOADED, *LEGAL, "*.py", "config.json", neural_compressor.CONFIG_FILE, CARD, RECIPE_FILE, REPORT_FILE)
#: The arguments of `from_pretrained` that say how files are downloaded.
DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies")
_HUB_REFUSALS = {
    errors.GatedRepoError: "is gated; accept its terms on the Hub, then `hf auth login`",
    errors.RepositoryNotFoundError: "is no folder, and no model on the Hub that you may read; check the name, or run "
    "`hf auth login`",
    errors.RevisionNotFoundError: "has no such revision; check its name",
}


class HubAccessError(CheckpointError, OSError):
    """The error for a Hub repository that cannot be read. It is an OSError too, as in transformers."""


class NoProgress(tqdm):
    """A progress bar that never shows, for downloads of small files."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@dataclass
class CheckpointLocation:
    """A folder or a Hub repository whose files can be asked for by name.

    Every file of a repository comes from the commit that `revision` stood for at first use, and is downloaded when it
    is needed.
    """

    name: str
    _: KW_ONLY
    revision: str | None = None
    subfolder: str = ""
    variant: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    trust_remote_code: bool | None = False
    #: The arguments among `DOWNLOAD_OPTIONS` that the caller gave.
    download_options: dict[str, Any] = field(default_factory=dict)
    _downloaded: dict[str, Path | None] = field(default_factory=dict, repr=False)

    @cached_property
    def hub_id(self) -> str | None:
        """The id of the Hub repository, or None for a folder."""
        return hub_id(self.name)

    @cached_property
    def _snapshot(self) -> Path | None:
        """The top folder of the commit in the Hub cache."""
        for name in self._first_files():
            if found := self._download(name, self.revision):
                return found.parents[len(Path(self.subfolder, name).parts) - 1]
        return None

    def _first_files(self) -> tuple[str, ...]:
        """The files that are tried in turn to find the commit."""
        return "config.json", neural_compressor.CONFIG_FILE, ADAPTER_CONFIG_NAME, "tokenizer_config.json"

    def refuse_local_revision(self, option: str) -> None:
        """Raise if a revision was given, with the option of this name, for files that are not on the Hub."""
        if self.revision is not None and not self.hub_id:
            raise HfQuantError(f"{option} is for a model on the Hub, and {self.name} is local; leave it out.")

    def repository_files(self) -> list[str]:
        """The names of all files of the Hub repository. Without the Hub, they are those in the cache."""
        name = str(self.hub_id)
        if not (is_offline_mode() or self.download_options.get("local_files_only")):
            try:
                return HfApi(token=self.token).list_repo_files(name, revision=self.revision)
            except (OSError, errors.HTTPError) as error:
                self._refuse_access(error)
        with suppress(OSError):
            options: dict[str, Any] = {"revision": self.revision, "cache_dir": self.download_options.get("cache_dir")}
            return all_files(Path(snapshot_download(name, local_files_only=True, allow_patterns=[], **options)))
        raise HubAccessError(f"The Hub cannot be reached, and {name} is not in the cache.")

    def _refuse_access(self, error: BaseException | None) -> None:
        """Raise with the remedy if an error of the Hub's client means that the repository cannot be read."""
        for kind, cause in _HUB_REFUSALS.items():
            if isinstance(error, kind):
                raise HubAccessError(f"{self.hub_id} {cause}.") from None

    @property
    def commit(self) -> str | None:
        """The hash of the commit from which files are read. It is None for a folder, or if no commit is found."""
        if self.hub_id and re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return str(self.revision)
        return self._snapshot.name if self.hub_id and self._snapshot else None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments with which `from_pretrained` reads the same files."""
        own = {"revision": self.commit or self.revision, "subfolder": self.subfolder, "variant": self.variant}
        return {key: value for key, value in own.items() if value} | {"token": self.token, **self.download_options}

    @property
    def location(self) -> dict[str, Any]:
        """The arguments of `CheckpointSource.of` that lead here, as plain data and without the token."""
        if self.hub_id:
            where = {"name": self.hub_id, "revision": self.revision}
        else:
            where = {"name": str(Path(self.name).resolve()), "revision": None}
        return {**where, "subfolder": self.subfolder, "variant": self.variant, **self.download_options}

    def file(self, name: str) -> Path | None:
        """The path of one of the checkpoint's files, downloaded if need be, or None if there is no such file."""
        if not self.hub_id:
            path = Path(self.name, self.subfolder, name)
            return path if path.is_file() else None
        if name not in self._downloaded:
            self._downloaded[name] = self._download(name, self.commit or self.revision)
        return self._downloaded[name]

    def _download(self, name: str, revision: str | None) -> Path | None:
        """Download one file and return its path, or None if the repository lacks it."""
        options = {"revision": revision, "subfolder": self.subfolder, "token": self.token, **self.download_options}
        try:
            found = cached_file(str(self.hub_id), name, _raise_exceptions_for_missing_entries=False, **options)
        except OSError as error:
            self._refuse_access(error.__cause__)
            raise
        return None if found is None else Path(found)

    def _cached(self, name: str) -> Path | None:
        """The path of a file if it is on this machine already, and otherwise None. Nothing is downloaded."""
        if not self.hub_id:
            return self.file(name)
        place = Path(self.subfolder, name).as_posix()
        found = try_to_load_from_cache(self.hub_id, place, self.download_options.get("cache_dir"), self.commit)
        return Path(found) if isinstance(found, str) else None

    @cached_property
    def folder(self) -> Path:
        """The local folder with the checkpoint's small files. These are downloaded now, but the weights are not."""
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
            str(self.hub_id),
            revision=self.commit,
            allow_patterns=patterns,
            token=self.token,
            tqdm_class=NoProgress,
            **options,
        )

    @property
    def _top_folder(self) -> Path:
        """The folder above `subfolder`, whose tokenizer and licence a model in a subfolder may share."""
        return self.folder.joinpath(*[".."] * len(Path(self.subfolder).parts)).resolve()

    def _refuse_nested_transformer(self) -> None:
        """Refuse a sentence-transformers model whose config and weights lie in the folder of one of its modules."""
        if self.file(MODULES_FILE) is not None and self.file("config.json") is None:
            raise CheckpointError(
                f"{self.name} is a sentence-transformers model with no transformer in its top folder. Load it in that "
                "library, pass it to hf_quant_plugin.quantize, and call its `save`."
            )
