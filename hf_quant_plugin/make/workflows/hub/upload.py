"""Uploading a folder to a Hub repository, in one commit that exposes nothing private and replaces nobody's work."""

import sys
import time
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Unpack

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_quant_plugin.checkpoint.auxiliary import CARD, has_tokenizer
from hf_quant_plugin.checkpoint.copying import fitting_beside
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.shards import SINGLE
from hf_quant_plugin.make.options.declaration import checked_values, options_in
from hf_quant_plugin.make.options.pushing import DestinationOptions
from hf_quant_plugin.make.workflows.hub.contents import affects_loading, is_beside_runtime_file, is_weights
from hf_quant_plugin.make.workflows.hub.failures import CLIENT_ERRORS, PushError, explained, http_error, status_of
from hf_quant_plugin.make.workflows.hub.remote import Remote, read_remote
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.utils.files import file_digest
from hf_quant_plugin.utils.wording import command_text, some
from hf_quant_plugin.write.runtimes.file_format import FileFormat
from hf_quant_plugin.write.runtimes.table import get_runtime
from hf_quant_plugin.write.saving.users_files import users_files

#: The seconds to wait before each further attempt. The client retries the transfer of files, but not the commit.
RETRY_WAITS = (2, 10)
_OVERWRITE = "--overwrite (overwrite=True)"


class Destination:
    """The repository and branch that a model is pushed to, with the rules for what a push may expose and replace.

    Making a Destination checks no value, so that even a refused push can name its command. `check` does that.
    """

    def __init__(
        self, repo_id: str, file_format: FileFormat | None = None, **options: Unpack[DestinationOptions]
    ) -> None:
        self.repo_id = repo_id
        #: The format of the single file that the model is pushed as. If it is None, the checkpoint folder is pushed.
        self.file_format = file_format
        #: The values of DestinationOptions.
        self.options = SimpleNamespace(**checked_values(DestinationOptions, options))
        #: Why the repository must be private although the user did not say so. `open` finds that out.
        self._reason_for_privacy: str | None = None
        self._said: set[str] = set()

    def use_format_of(self, runtime: str | None) -> None:
        """Push the model as the file that this runtime reads, if the runtime does not load checkpoint folders."""
        self.file_format = get_runtime(runtime).file_format
        if self.file_format is not None:
            self.file_format.require()

    @property
    def private(self) -> bool | None:
        """Whether the user asked for a private repository, or None if the user said nothing.

        A `visibility` that is invalid or contradicts `private` counts as private, so that no retry exposes the model.
        """
        if self.options.visibility is None:
            return self.options.private
        return bool(self.options.private) or self.options.visibility != "public"

    @property
    def secret(self) -> str | None:
        """The access token that the push uses, or None if there is none."""
        token = self.options.token
        if token in (None, True):
            return get_token()
        return str(token) if token else None

    def check(self, origins: Origins | None = None) -> None:
        """Refuse a push that can be known to fail without asking the Hub."""
        options = self.options
        if options.visibility not in (None, "public", "private"):
            raise PushError("visibility is 'public' or 'private'.")
        if options.visibility is not None and options.private is not None:
            raise PushError("visibility does not go together with private=; give one of them.")
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError:
            raise PushError(f"{self.repo_id!r} is not a repository id; write it as owner/name.") from None
        if not self.secret:
            raise PushError(f"Pushing to {self.repo_id} needs a token; run `hf auth login` or set HF_TOKEN.")
        if origins and not options.create_pr and origins.has_input(self.repo_id, options.revision or "main"):
            raise PushError(
                f"{self.repo_id} is the base model or its adapter, whose weights would be replaced; "
                "choose another name or branch."
            )

    def open(self, origins: Origins | None = None, file_name: str | None = None) -> None:
        """Create the repository and branch if need be, say who will see it, and prove that a commit would be accepted.

        `file_name` is the name that the user gave to a runtime's file which is yet to be made.
        """
        self.check(origins)
        api = HfApi(token=self.secret)
        with explained(f"Cannot push to {self.repo_id}"):
            self._create_repository(api, origins)
            # A bare name has its owner now, and may turn out to be the base model.
            self.check(origins)
            is_private = bool(api.model_info(self.repo_id).private)
            self._check_visibility(is_private)
            self._create_branch(api)
            self._prove_write_access(api, file_name)
            self._say_visibility(is_private)
            with self.remote() as remote:
                replaces_others = self._check_weights(api, remote, {file_name: None} if file_name else {})
                self._keeps_card(remote, replaces_others)

    def _create_repository(self, api: HfApi, origins: Origins | None) -> None:
        if self.private is None and origins is not None:
            self._reason_for_privacy = origins.reason_for_privacy(api)
        private = True if self._reason_for_privacy else self.private
        # Older versions of the client lack some of these arguments, so only the given ones are passed.
        given = {name: value for name in ("resource_group_id", "region") if (value := getattr(self.options, name))}
        self.repo_id = api.create_repo(self.repo_id, private=private, exist_ok=True, **given).repo_id

    def _create_branch(self, api: HfApi) -> None:
        if (branch := self.options.revision) is not None:
            try:
                api.model_info(self.repo_id, revision=branch)
            except RevisionNotFoundError:
                api.create_branch(self.repo_id, branch=branch, exist_ok=True)

    def _prove_write_access(self, api: HfApi, file_name: str | None) -> None:
        """Take the first step of a commit, with empty files. That step needs the same rights as the last, and sends
        nothing.
        """
        if self.file_format is None:
            names = [SINGLE, "config.json"]
        else:
            names = [file_name or f"model{self.file_format.suffix}"]
        self._preupload(api, [CommitOperationAdd(name, b"") for name in (*names, RECIPE_FILE, REPORT_FILE)])

    def _say_visibility(self, is_private: bool) -> None:
        if not is_private:
            self._say(f"{self.repo_id} is public: anyone can download it.")
        elif self._reason_for_privacy:
            self._say(f"{self.repo_id} is private, since {self._reason_for_privacy}.")
        else:
            self._say(f"{self.repo_id} is private.")

    def remote(self) -> AbstractContextManager[Remote]:
        """A context that gives what the branch holds at present."""
        return read_remote(HfApi(token=self.secret), self.repo_id, self.options.revision)

    def upload(self, folder: Path, names: Collection[str]) -> CommitInfo:
        """Commit these files of `folder`, and remove those of an earlier model. A commit that fails for a passing
        reason is tried again.
        """
        with explained(f"The push to {self.repo_id} failed"):
            for wait in RETRY_WAITS:
                try:
                    return self._commit(folder, names)
                except CLIENT_ERRORS as error:
                    if not self._may_retry(error):
                        raise
                time.sleep(wait)
            return self._commit(folder, names)

    def command(self, folder: Path, *flags: str) -> str:
        """The command line that pushes `folder` to this destination, with these further flags."""
        repo_id, *own_flags = self.arguments()
        return command_text(["hf-quant", "push", str(folder), repo_id, *flags, *own_flags])

    def arguments(self) -> list[str]:
        """The arguments of `hf-quant push` that stand for this destination: the repository's id, and then flags."""
        words = [str(self.repo_id)]
        values = {**vars(self.options), "private": self.private}
        for name, option in options_in(DestinationOptions).items():
            words += option.words(values[name])
        if self.file_format is not None:
            words.append(f"--{self.file_format.name}")
        return words

    def _commit(self, folder: Path, names: Collection[str]) -> CommitInfo:
        """Make one attempt at the commit. The user's tokenizer and an edited card stay in the repository."""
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
        stale = list(filter(affects_loading, sorted(remote.names - {*names, *kept})))
        if self.file_format is not None:
            stale = list(filter(is_beside_runtime_file, stale))
        additions = [CommitOperationAdd(name, folder / name) for name in sorted(names)]
        self._preupload(api, additions)
        # upload_folder would split a large push into several commits.
        return api.create_commit(
            self.repo_id,
            [*additions, *map(CommitOperationDelete, stale)],
            commit_message=self.options.commit_message or "Upload the quantized model",
            commit_description=self.options.commit_description,
            revision=self.options.revision,
            create_pr=self.options.create_pr,
            parent_commit=remote.commit,
        )

    def _preupload(self, api: HfApi, additions: list[CommitOperationAdd]) -> None:
        """Send the large files, and raise if the repository's .gitignore matches any file.

        The client would leave such a file out of the commit, and report success.
        """
        api.preupload_lfs_files(
            self.repo_id, additions, revision=self.options.revision, create_pr=self.options.create_pr, free_memory=False
        )
        if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
            raise PushError(
                f"The .gitignore of {self.repo_id} keeps {some(ignored)} out of every commit. Remove that rule there."
            )

    def _check_visibility(self, is_private: bool) -> None:
        """Refuse a public repository if the model is to stay private."""
        if self.private and not is_private:
            raise PushError(f"{self.repo_id} exists and is public; make it private, or choose another name.")
        if self._reason_for_privacy and not is_private:
            raise PushError(
                f"{self.repo_id} is public, and {self._reason_for_privacy}. Choose a new name or a private "
                "repository, or publish the model to everyone with --public (private=False)."
            )

    def _check_weights(self, api: HfApi, remote: Remote, files: dict[str, Path | None]) -> bool:
        """Refuse to replace others' weights, say what is replaced, and return whether others' weights are.

        `files` are those to be pushed, as far as they are known. A file that is yet to be written has no path.
        """
        file_format = self.file_format
        if file_format is not None and any(map(is_weights, remote.names)):
            raise PushError(
                f"{self.repo_id} holds a model for transformers, which a {file_format.title} file would replace; "
                f"choose another name, such as {self.repo_id}-{file_format.title}."
            )

        def is_unchanged(name: str) -> bool:
            path = files.get(name)
            return path is not None and file_digest(path) == remote.sha256(name)

        if file_format is not None:
            same_names = filter(file_format.matches, files.keys() & remote.names)
            others = [name for name in sorted(same_names) if not is_unchanged(name)]
            what = f"a different {file_format.title} file named {some(others)}"
        else:
            others = [name for name in remote.other_weights(files) if not is_unchanged(name)]
            what = f"weights that hf-quant did not push, or that were changed since ({some(others)})"
        if others and not (self.options.overwrite or self._leaves_originals(api, remote)):
            raise PushError(f"{self.repo_id} holds {what}. Choose another name, or push anyway with {_OVERWRITE}.")
        where = f"A pull request to {self.repo_id}" if self.options.create_pr else f"The push to {self.repo_id}"
        if others:
            self._say(f"{where} replaces {what}.")
        elif file_format is None and remote.own_weights:
            self._say(f"{where} replaces the model that hf-quant pushed there before, in commit {remote.commit}.")
        return bool(others) and file_format is None

    def _leaves_originals(self, api: HfApi, remote: Remote) -> bool:
        """Whether main keeps the weights: the commit goes to a pull request, or to a branch that is a copy of main."""
        if self.options.create_pr:
            return True
        return self.options.revision not in (None, "main") and api.model_info(self.repo_id).sha == remote.commit

    def _keeps_card(self, remote: Remote, replaces_others: bool) -> bool:
        """Whether the repository's card stays. The card of someone else's model goes when that model does."""
        if self.options.overwrite or replaces_others or not remote.has_edited_card():
            return False
        self._warn(
            f"The card of {self.repo_id} was written or edited by someone, so it stays as it is, with any figures of "
            f"an earlier model. {_OVERWRITE} replaces it."
        )
        return True

    def _say(self, message: str) -> None:
        """Print a message on standard error, unless it has been printed before."""
        if message not in self._said:
            self._said.add(message)
            print(message, file=sys.stderr)

    def _warn(self, message: str) -> None:
        """Give a warning, unless it has been given before."""
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)

    def _may_retry(self, error: BaseException) -> bool:
        """Whether it is useful and safe to try a commit again after this error."""
        status = status_of(error)
        if status in (409, 429):
            return True
        may_have_committed = status >= 500 if status else http_error(error) is not None
        # Making the same commit again changes nothing, unless it opens a second pull request.
        return may_have_committed and not self.options.create_pr
