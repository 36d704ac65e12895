"""A model on the Hub or in a folder, as far as its small files go: tokenizer, processor, licence, code and card."""

import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers import AutoTokenizer

from hf_quant_plugin.checkpoint.auxiliary import all_files, download_companions, matches
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.hub.contents import CARD
from hf_quant_plugin.recipes import text
from hf_quant_plugin.utils.text import hub_id

_TOKENIZER_FILES = ("tokenizer*", "*vocab*", "*.model", "*.spm", "*.tiktoken", "tekken.json")


@dataclass
class Source:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.name = os.path.expanduser(self.name)  # noqa: PTH111 (Path would drop the ./ that marks a folder)
        if not (self.hub_id or os.path.isdir(self.name)):  # noqa: PTH112 (False for text that cannot be a path)
            raise HfQuantError(f"{self.name!r} is neither a folder nor a Hub id of the form owner/name.")

    @property
    def hub_id(self) -> str | None:
        return hub_id(self.name)

    @property
    def pinned_arguments(self) -> dict[str, Any]:
        """For `from_pretrained`, so that the weights are of the same commit as the small files."""
        return {"revision": self.commit, "token": self.token, "trust_remote_code": self.trust_remote_code}

    @cached_property
    def folder(self) -> Path:
        """Where its small files are. They are downloaded on first use; weights are not."""
        if not self.hub_id:
            return Path(self.name)
        records = (CARD, RECIPE_FILE, REPORT_FILE, "qconfig.json")
        try:
            return download_companions(self.name, records, revision=self.revision, token=self.token)
        except GatedRepoError:
            raise HfQuantError(f"{self.name} is gated; accept its terms on the Hub, then `hf auth login`.") from None
        except RepositoryNotFoundError:
            cause = "is no folder, and no model on the Hub that you may read"
            raise HfQuantError(f"{self.name} {cause}; check the name, or run `hf auth login`.") from None
        except RevisionNotFoundError:
            raise HfQuantError(f"{self.name} has no revision {self.revision!r}; check the name.") from None

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.hub_id else None

    def tokenizer(self) -> Any:
        """None if it has no tokenizer files. transformers would then make up an empty one."""
        if not any(matches(name, _TOKENIZER_FILES) for name in all_files(self.folder)):
            return None
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # Each class fails in its own way, and a finished run must not be lost to that.
            warnings.warn(f"The tokenizer cannot be loaded ({error!s:.300}).", FallbackWarning, stacklevel=2)
            return None

    @cached_property
    def card_data(self) -> dict[str, Any]:
        """The metadata of its model card; empty if that is missing or unreadable."""
        try:
            match = REGEX_YAML_BLOCK.search((self.folder / CARD).read_text("utf-8-sig", "replace"))
            data = text.parse(match[2]) if match else None
        except (OSError, HfQuantError):
            return {}
        return data if isinstance(data, dict) else {}
