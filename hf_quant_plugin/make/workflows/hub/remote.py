"""What a branch of a Hub repository holds, and which of it this package put there."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, ModelCard, ModelCardData, hf_hub_url
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from hf_quant_plugin.checkpoint.auxiliary import CARD, matches
from hf_quant_plugin.checkpoint.location import NoProgress
from hf_quant_plugin.checkpoint.report import REPORT_FILE, Report
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, listed_shards
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.make.workflows.hub.contents import affects_loading, is_weights_in_any_format
from hf_quant_plugin.utils.files import file_digest
from hf_quant_plugin.write.saving.ownership import is_sealed
from hf_quant_plugin.write.saving.users_files import USERS_GROUPS, users_files

#: What transformers writes into the empty form that it pushes as a card, along with a tokenizer.
_FORM_DESCRIPTION = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)


class Remote:
    """The newest commit of a repository's branch. The few files that are read are downloaded to the folder `copy`."""

    def __init__(self, api: HfApi, repo_id: str, revision: str | None, copy: Path) -> None:
        info = api.model_info(repo_id, revision=revision)
        self.commit = info.sha
        self.is_private = bool(info.private)
        self.names = {file.rfilename for file in info.siblings or ()}
        self._api, self._repo_id, self._copy = api, repo_id, copy

    def _file(self, name: str) -> Path:
        """The path of a local copy of one of the repository's files."""
        if not (self._copy / name).is_file():
            options = {"revision": self.commit, "local_dir": self._copy, "tqdm_class": NoProgress}
            self._api.hf_hub_download(self._repo_id, name, **options)  # type: ignore[call-overload]
        return self._copy / name

    def sha256(self, name: str) -> str:
        """The SHA-256 of a file. The Hub gives it for a large file, and a small one is downloaded."""
        url = hf_hub_url(self._repo_id, name, revision=self.commit)
        tag = self._api.get_hf_file_metadata(url=url).etag or ""
        return tag if re.fullmatch("[0-9a-f]{64}", tag) else file_digest(self._file(name))

    @cached_property
    def report(self) -> Report | None:
        """The report that an earlier push left in the repository, or None if there is no readable one."""
        if REPORT_FILE in self.names:
            with suppress(CheckpointError):
                return Report.load(self._file(REPORT_FILE).parent)
        return None

    @cached_property
    def own_weights(self) -> list[str]:
        """The weight files that this package pushed, with their index. The list is empty if they or the config have
        changed since.
        """
        if self.report is None or not self.report.quality:
            return []
        is_sharded = INDEX in self.names and SINGLE not in self.names
        try:
            shards = listed_shards(self._file(INDEX)) if is_sharded else [SINGLE]
        except CheckpointError:
            return []
        if not self.names.issuperset(measured := ["config.json", *shards]):
            return []
        # This computes `CheckpointSource.digest` from the Hub's hashes.
        digest = hashlib.sha256(b"".join(bytes.fromhex(self.sha256(name)) for name in measured)).hexdigest()
        if digest != self.report.quality.get("digest"):
            return []
        return [*shards, INDEX] if is_sharded else shards

    def other_weights(self, pushed: Collection[str]) -> list[str]:
        """The weight files of others that a push of these files would replace, delete or leave unusable.

        Exports that someone has put beside a model of this package, such as ONNX files, are not among them.
        """
        weights = sorted(filter(is_weights_in_any_format, self.names - set(self.own_weights)))
        if not self.own_weights:
            return weights
        return [name for name in weights if (name in pushed or affects_loading(name)) and self.has_others(name)]

    def has_others(self, name: str) -> bool:
        """Whether the repository has a file of this name that someone else wrote or changed."""
        copies = {}
        if self.report is not None and self.report.copied_files:
            copies = self.report.copied_files
        return name in self.names and copies.get(name) != self.sha256(name)

    def has_edited_card(self) -> bool:
        """Whether someone wrote or changed the card. An empty card, or transformers' unfilled form, does not count."""
        if CARD not in self.names:
            return False
        card = self._file(CARD).read_text("utf-8", "replace")
        if not card.strip() or is_sealed(card):
            return False
        blank = ModelCardData(tags=[], library_name="transformers")
        form = ModelCard.from_template(blank, model_description=_FORM_DESCRIPTION).content
        return _words_and_keys(card) != _words_and_keys(form)

    def users_files(self, own: list[str]) -> list[str]:
        """The tokenizer and processor files that the user pushed to the repository, and that should stay there.

        `own` lists the user's files in the folder that is being pushed. Those take the place of the repository's.
        """
        groups = [group for group in USERS_GROUPS if not any(matches(name, group) for name in own)]
        names = [name for name in self.names if any(matches(name, group) for group in groups)]
        if not names:
            return []
        # The report says which of these files this package has copied.
        for name in [*names, *self.names & {REPORT_FILE}]:
            self._file(name)
        return users_files(self._copy)


def _words_and_keys(card: str) -> tuple[list[str], set[str]]:
    """The words of a card's text, and the keys of its metadata."""
    block = REGEX_YAML_BLOCK.search(card)
    if block is None:
        return card.split(), set()
    return card[block.end() :].split(), set(re.findall(r"(?m)^(\w[\w-]*):", block[2]))


@contextmanager
def read_remote(api: HfApi, repo_id: str, revision: str | None) -> Iterator[Remote]:
    """A context that gives the newest commit of a branch, and removes the downloaded files at its end."""
    with TemporaryDirectory(prefix="hf-quant-") as copy:
        yield Remote(api, repo_id, revision, Path(copy))
