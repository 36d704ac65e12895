"""A folder to a Hub repository, in one commit that exposes nothing private and replaces nobody's work."""

import shlex
import sys
import time
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_quant_plugin.checkpoint.auxiliary import CARD, has_tokenizer
from hf_quant_plugin.checkpoint.copying import fitting_beside
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.shards import SINGLE
from hf_quant_plugin.make.workflows.hub.contents import affects_loading, is_beside_gguf, is_weights
from hf_quant_plugin.make.workflows.hub.failures import CLIENT_ERRORS, PushError, explained, http_error, status_of
from hf_quant_plugin.make.workflows.hub.remote import Remote, read_remote
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.utils.files import file_digest
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import is_gguf
from hf_quant_plugin.write.saving.users_files import users_files

#: Seconds before each further attempt. The client retries the transfer of files, but not the commit.
RETRY_WAITS = (2, 10)
_OVERWRITE = "--overwrite (overwrite=True)"


@dataclass
class Destination:
    repo_id: str
    #: None: private if the model comes from a private repository, and otherwise as the Hub decides.
    private: bool | None = None
    revision: str | None = None
    create_pr: bool = False
    token: str | bool | None = field(default=None, repr=False)
    commit_message: str | None = None
    commit_description: str | None = None
    #: Further arguments of `create_repo`.
    repo_options: dict[str, Any] = field(default_factory=dict)
    #: Whether the model goes there as a GGUF file.
    gguf: bool = False
    #: Whether others' weights, a different GGUF file of the same name and an edited card may be replaced.
    overwrite: bool = False
    #: Why the repository must be private, although the user did not say so. `open` finds out.
    _reason_for_privacy: str | None = field(default=None, init=False)
    _said: set[str] = field(default_factory=set, init=False, repr=False)

    @property
    def secret(self) -> str | None:
        return get_token() if self.token in (None, True) else str(self.token or "") or None

    def check(self, origins: Origins | None = None) -> None:
        """Refuse what can be known to fail without the network."""
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError:
            raise PushError(f"{self.repo_id!r} is not a repository id; write it as owner/name.") from None
        if not self.secret:
            raise PushError(f"Pushing to {self.repo_id} needs a token; run `hf auth login` or set HF_TOKEN.")
        if origins and not self.create_pr and origins.has_input(self.repo_id, self.revision or "main"):
            raise PushError(
                f"{self.repo_id} is the base model or its adapter, whose weights would be replaced; "
                "choose another name or branch."
            )

    def open(self, origins: Origins | None = None, gguf_name: str | None = None) -> None:
        """Create the repository and branch if need be, say who will see it, and prove that a commit would be accepted.

        `gguf_name` is the name that the user gave to a GGUF file which is yet to be made.
        """
        self.check(origins)
        api = HfApi(token=self.secret)
        with explained(f"Cannot push to {self.repo_id}"):
            if self.private is None and origins is not None:
                self._reason_for_privacy = origins.reason_for_privacy(api)
            private = True if self._reason_for_privacy else self.private
            self.repo_id = api.create_repo(self.repo_id, private=private, exist_ok=True, **self.repo_options).repo_id
            self.check(origins)  # a bare name has its owner now
            is_private = bool(api.model_info(self.repo_id).private)
            self._check_visibility(is_private)
            if self.revision is not None:
                try:
                    api.model_info(self.repo_id, revision=self.revision)
                except RevisionNotFoundError:
                    api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
            # The first step of a commit needs the same rights as the last, and sends nothing for an empty file.
            weights = [gguf_name or "model.gguf"] if self.gguf else [SINGLE, "config.json"]
            self._preupload(api, [CommitOperationAdd(name, b"") for name in (*weights, RECIPE_FILE, REPORT_FILE)])
            since = f", since {self._reason_for_privacy}" if self._reason_for_privacy else ""
            self._say(f"{self.repo_id} is {f'private{since}' if is_private else 'public: anyone can download it'}.")
            with self.remote() as remote:
                self._keeps_card(remote, self._check_weights(api, remote, {gguf_name: None} if gguf_name else {}))

    def remote(self) -> AbstractContextManager[Remote]:
        return read_remote(HfApi(token=self.secret), self.repo_id, self.revision)

    def upload(self, folder: Path, names: Collection[str]) -> CommitInfo:
        """Commit these files of `folder`, and remove those of an earlier model. The user's tokenizer stays."""
        with explained(f"The push to {self.repo_id} failed"):
            for wait in RETRY_WAITS:
                try:
                    return self._commit(folder, names)
                except CLIENT_ERRORS as error:
                    if not self._may_retry(error):
                        raise
                time.sleep(wait)
            return self._commit(folder, names)

    def command(self, folder: Path, *options: str) -> str:
        """The command line that pushes `folder` here."""
        words = ["hf-quant", "push", str(folder), str(self.repo_id), *options]
        flags = {"--private": self.private, "--public": self.private is False, "--create-pr": self.create_pr}
        flags |= {"--gguf": self.gguf, "--overwrite": self.overwrite}
        words += [flag for flag, is_set in flags.items() if is_set]
        for option, value in (("--revision", self.revision), ("--commit-message", self.commit_message)):
            words += [option, value] if value else []
        return shlex.join(words)

    def _commit(self, folder: Path, names: Collection[str]) -> CommitInfo:
        api = HfApi(token=self.secret)
        with self.remote() as remote:
            # The repository may have changed during a long run.
            self._check_visibility(remote.is_private)
            replaces_others = self._check_weights(api, remote, {name: folder / name for name in names})
            kept = remote.users_files(users_files(folder))
            if replaces_others and remote.report is None and has_tokenizer(names):
                kept = []  # That tokenizer belongs to the model which is replaced.
            if has_tokenizer(kept):
                self._warn(
                    f"{self.repo_id} keeps the tokenizer that it has. If that is not this model's, push the right one."
                )
            if self._keeps_card(remote, replaces_others):
                kept.append(CARD)
        names = fitting_beside(kept, names)
        others = (name for name in sorted(remote.names - {*names, *kept}) if not self.gguf or is_beside_gguf(name))
        stale = [CommitOperationDelete(name) for name in others if affects_loading(name)]
        additions = [CommitOperationAdd(name, folder / name) for name in sorted(names)]
        self._preupload(api, additions)
        # upload_folder would split a large push into several commits.
        return api.create_commit(
            self.repo_id,
            [*additions, *stale],
            commit_message=self.commit_message or "Upload the quantized model",
            commit_description=self.commit_description,
            revision=self.revision,
            create_pr=self.create_pr,
            parent_commit=remote.commit,
        )

    def _preupload(self, api: HfApi, additions: list[CommitOperationAdd]) -> None:
        """Send the large files. The client would leave out of the commit those that .gitignore matches, and succeed."""
        api.preupload_lfs_files(
            self.repo_id, additions, revision=self.revision, create_pr=self.create_pr, free_memory=False
        )
        if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
            raise PushError(
                f"The .gitignore of {self.repo_id} keeps {some(ignored)} out of every commit. Remove that rule there."
            )

    def _check_visibility(self, is_private: bool) -> None:
        if self.private and not is_private:
            raise PushError(f"{self.repo_id} exists and is public; make it private, or choose another name.")
        if self._reason_for_privacy and not is_private:
            raise PushError(
                f"{self.repo_id} is public, and {self._reason_for_privacy}. Choose a new name or a private "
                "repository, or publish the model to everyone with --public (private=False)."
            )

    def _check_weights(self, api: HfApi, remote: Remote, files: dict[str, Path | None]) -> bool:
        """Refuse to replace weights that are not ours, say what is replaced, and return whether any is not ours.

        `files` are those to be pushed, as far as they are known. One that is yet to be written has no path.
        """
        if self.gguf and any(map(is_weights, remote.names)):
            raise PushError(
                f"{self.repo_id} holds a model for transformers, which a GGUF file would replace; "
                f"choose another name, such as {self.repo_id}-GGUF."
            )

        def is_unchanged(name: str) -> bool:
            path = files.get(name)
            return path is not None and file_digest(path) == remote.sha256(name)

        if self.gguf:
            others = [name for name in files if is_gguf(name) and name in remote.names and not is_unchanged(name)]
            what = f"a different GGUF file named {some(others)}"
        else:
            others = [name for name in remote.other_weights(files) if not is_unchanged(name)]
            what = f"weights that hf-quant did not push, or that were changed since ({some(others)})"
        if others and not (self.overwrite or self._leaves_originals(api, remote)):
            raise PushError(f"{self.repo_id} holds {what}. Choose another name, or push anyway with {_OVERWRITE}.")
        where = f"A pull request to {self.repo_id}" if self.create_pr else f"The push to {self.repo_id}"
        if others:
            self._say(f"{where} replaces {what}.")
        elif not self.gguf and remote.own_weights:
            self._say(f"{where} replaces the model that hf-quant pushed there before, in commit {remote.commit}.")
        return bool(others) and not self.gguf

    def _leaves_originals(self, api: HfApi, remote: Remote) -> bool:
        """Whether the commit goes to a pull request, or to a branch that is only a copy of main."""
        if self.create_pr:
            return True
        return self.revision not in (None, "main") and api.model_info(self.repo_id).sha == remote.commit

    def _keeps_card(self, remote: Remote, replaces_others: bool) -> bool:
        """Whether the repository's card stays. The card of someone else's model goes when that model does."""
        if self.overwrite or replaces_others or not remote.has_edited_card():
            return False
        self._warn(
            f"The card of {self.repo_id} was written or edited by someone, so it stays as it is, with any figures of "
            f"an earlier model. {_OVERWRITE} replaces it."
        )
        return True

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            print(message, file=sys.stderr)

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)

    def _may_retry(self, error: BaseException) -> bool:
        status = status_of(error)
        if status in (409, 429):
            return True
        # The commit may have been made. Made again it changes nothing, unless it opens a second pull request.
        unclear = status >= 500 if status else http_error(error) is not None
        return unclear and not self.create_pr
