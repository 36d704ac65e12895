"""Where a checkpoint's weights are: a folder, or one commit of a Hub repository."""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, try_to_load_from_cache
from transformers.utils import cached_file

from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, inside, listed_shards, read_shards
from hf_quant_plugin.checkpoint.tensors import Stored, open_files, stored_from_header
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.loading.auto import load_config

#: In the order in which transformers looks for them.
_ENTRIES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


class Origin:
    """Opening one reads config.json. Only `files` and what follows it download weights."""

    def __init__(
        self,
        source: str | PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self.token, self.trust_remote_code = str(source), token, trust_remote_code
        self.is_local = Path(source).is_dir()
        self.config = load_config(self.name, revision=revision, token=token, trust_remote_code=trust_remote_code)
        self.folder = Path(cached_file(self.name, "config.json", revision=revision, token=token)).parent
        #: The commit that `revision` stood for. A branch may move while a run goes on.
        self.commit = None if self.is_local else self.folder.name

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return {"revision": self.commit, "token": self.token}

    def is_here(self) -> bool:
        """Whether `files` has nothing to download."""
        return self.is_local or self._resolve(self._cached) is not None

    @cached_property
    def files(self) -> list[Path]:
        files = self._resolve(self._fetch)
        if files is None:
            raise CheckpointError(f"{self.name} has no weights ({SINGLE} or {INDEX}). Name a complete checkpoint.")
        return files

    @property
    def is_pickled(self) -> bool:
        return any(path.suffix != ".safetensors" for path in self.files)

    def tensors(self) -> dict[str, Stored]:
        """Each `read` gives memory of its own. Pickles cannot be read in parts, so they are loaded whole."""
        if not self.is_pickled:
            return read_shards(self.files)
        values = {name: stored.read() for name, stored in open_files(self.files).items()}
        return {name: Stored.computed(tuple(t.shape), t.dtype, t.clone) for name, t in values.items()}

    def headers(self) -> dict[str, Stored] | None:
        """Shapes and dtypes, not to be read. None if they cannot be had without downloading the weights."""
        if self.is_here():
            return open_files(self.files) if self.is_pickled else read_shards(self.files)
        try:
            found = HfApi().get_safetensors_metadata(self.name, **self.hub_arguments)
        except Exception:  # Whatever is really wrong shows when the weights are fetched.
            return None
        infos = {name: info for file in found.files_metadata.values() for name, info in file.tensors.items()}
        return {name: stored_from_header(name, info.dtype, info.shape) for name, info in infos.items()}

    def digest(self) -> str:
        """Changes with any byte of the config or the weights."""
        digest = hashlib.sha256()
        for path in (self.folder / "config.json", *self.files):
            blob = path.resolve()
            if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
                # The Hub cache names large files by their SHA-256.
                digest.update(bytes.fromhex(blob.name))
            else:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _cached(self, name: str) -> Path | None:
        found = try_to_load_from_cache(self.name, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def _fetch(self, name: str) -> Path | None:
        found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self.hub_arguments)
        return None if found is None else Path(found)

    def _resolve(self, find: Callable[[str], Path | None]) -> list[Path] | None:
        named = getattr(self.config, "transformers_weights", None)
        entries = [inside(self.name, named)] if named else _ENTRIES
        entry = next(filter(None, map(find, entries)), None)
        if entry is None:
            return None
        files = [entry]
        if entry.suffix == ".json":
            found = {name: find(name) for name in listed_shards(entry)}
            if missing := [name for name, path in found.items() if path is None]:
                if find == self._cached:
                    return None
                raise CheckpointError(f"{self.name} lacks {missing[0]}, which {entry.name} lists. Download it again.")
            files = list(filter(None, found.values()))
        extra = filter(None, map(find, getattr(type(self.config), "extra_files", ())))
        return list(dict.fromkeys([*files, *extra]))
