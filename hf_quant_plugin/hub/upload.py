"""A folder to a Hub repository, in one commit."""

import shlex
import tempfile
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_quant_plugin.checkpoint.auxiliary import has_tokenizer, matches
from hf_quant_plugin.checkpoint.copying import USERS_GROUPS, fitting_beside, users_files
from hf_quant_plugin.checkpoint.report import REPORT_FILE
from hf_quant_plugin.checkpoint.source import NoProgress
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.hub.contents import affects_loading, is_beside_gguf, is_weights

#: Seconds before each further attempt. The client retries the transfer of files, but not the commit.
RETRY_WAITS = (2, 10)
#: The client wraps some transport errors in RuntimeError, and reports refused metadata as ValueError.
_CLIENT_ERRORS = (HTTPError, OSError, RuntimeError, ValueError)
_CAUSES = {
    401: "the Hub does not accept the token (401); run `hf auth login` or correct HF_TOKEN",
    403: "the token may not write there (403); use one with write access, or open a pull request",
    409: "another commit is in progress (409)",
    412: "someone else committed meanwhile (412); look at their change first",
    429: "the Hub is limiting requests (429); wait a few minutes",
}


class PushError(HfQuantError):
    """A model was not pushed. Whatever was written to disk is still there."""


@dataclass
class Destination:
    repo_id: str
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

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.repo_id)
        except HFValidationError:
            raise PushError(f"{self.repo_id!r} is not a repository id; write it as owner/name.") from None

    @property
    def secret(self) -> str | None:
        return get_token() if self.token in (None, True) else str(self.token or "") or None

    def check(self, base_model: str | None = None) -> None:
        """What can be known without the network."""
        if not self.secret:
            raise PushError(f"Pushing to {self.repo_id} needs a token; run `hf auth login` or set HF_TOKEN.")
        on_main = self.revision in (None, "main") and not self.create_pr
        if on_main and base_model and base_model.lower() == self.repo_id.lower():
            raise PushError(f"{self.repo_id} is the base model, whose weights would be replaced; choose another name.")

    def open(self, base_model: str | None = None) -> None:
        """Create the repository and branch if need be, and prove that a commit would be accepted."""
        self.check(base_model)
        api = HfApi(token=self.secret)
        with _explained(f"Cannot push to {self.repo_id}"):
            self.repo_id = api.create_repo(
                self.repo_id, private=self.private, exist_ok=True, **self.repo_options
            ).repo_id
            self.check(base_model)  # a bare name has its owner now
            if self.private and api.model_info(self.repo_id).private is False:
                raise PushError(f"{self.repo_id} exists and is public; make it private, or choose another name.")
            if self.revision is not None:
                try:
                    api.model_info(self.repo_id, revision=self.revision)
                except RevisionNotFoundError:
                    api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
            if self.gguf:
                files = api.model_info(self.repo_id, revision=self.revision).siblings or ()
                if any(is_weights(file.rfilename) for file in files):
                    raise PushError(
                        f"{self.repo_id} holds a model for transformers, which a GGUF file would replace; "
                        f"choose another name, such as {self.repo_id}-GGUF."
                    )
            # The first step of a commit needs the same rights as the last, and sends nothing for an empty file.
            probe = [CommitOperationAdd("README.md", b"")]
            api.preupload_lfs_files(self.repo_id, probe, revision=self.revision, create_pr=self.create_pr)

    def upload(self, folder: Path, names: Collection[str], retry_command: str) -> CommitInfo:
        """Commit these files of `folder`, and remove those of an earlier model. The user's tokenizer stays."""
        with _explained(f"The push to {self.repo_id} failed", f" The folder is intact. To retry: {retry_command}"):
            for wait in RETRY_WAITS:
                try:
                    return self._commit(folder, names)
                except _CLIENT_ERRORS as error:
                    if not self._may_retry(error):
                        raise
                time.sleep(wait)
            return self._commit(folder, names)

    def command(self, folder: Path, *options: str) -> str:
        """The command line that pushes `folder` here."""
        words = ["hf-quant", "push", str(folder), self.repo_id, *options]
        words += ["--private"] * bool(self.private) + ["--create-pr"] * self.create_pr + ["--gguf"] * self.gguf
        for option, value in (("--revision", self.revision), ("--commit-message", self.commit_message)):
            words += [option, value] if value else []
        return shlex.join(words)

    def _commit(self, folder: Path, names: Collection[str]) -> CommitInfo:
        api = HfApi(token=self.secret)
        head = api.model_info(self.repo_id, revision=self.revision)
        remote = {file.rfilename for file in head.siblings or ()}
        kept = self._users_files(api, head.sha, remote, users_files(folder))
        names = fitting_beside(kept, names)
        others = (name for name in sorted(remote - {*names, *kept}) if not self.gguf or is_beside_gguf(name))
        stale = [CommitOperationDelete(name) for name in others if affects_loading(name)]
        # upload_folder would split a large push into several commits.
        return api.create_commit(
            self.repo_id,
            [*(CommitOperationAdd(name, folder / name) for name in sorted(names)), *stale],
            commit_message=self.commit_message or "Upload the quantized model",
            commit_description=self.commit_description,
            revision=self.revision,
            create_pr=self.create_pr,
            parent_commit=head.sha,
        )

    def _users_files(self, api: HfApi, commit: str | None, remote: set[str], own: list[str]) -> list[str]:
        """The tokenizer and the processor that the user pushed there, unless the folder brings the user's `own`."""
        groups = [group for group in USERS_GROUPS if not any(matches(name, group) for name in own)]
        names = [name for name in remote if any(matches(name, group) for group in groups)]
        with tempfile.TemporaryDirectory() as copy:
            for name in [*names, *remote & {REPORT_FILE}] if names else ():
                api.hf_hub_download(self.repo_id, name, revision=commit, local_dir=copy, tqdm_class=NoProgress)
            kept = users_files(Path(copy))
        if has_tokenizer(kept):
            message = (
                f"{self.repo_id} keeps the tokenizer that it has. If that is not this model's, push the right one."
            )
            warnings.warn(message, stacklevel=2)
        return kept

    def _may_retry(self, error: BaseException) -> bool:
        status = _status(error)
        if status in (409, 429):
            return True
        # The commit may have been made. Made again it changes nothing, unless it opens a second pull request.
        unclear = status >= 500 if status else isinstance(_root(error), HTTPError)
        return unclear and not self.create_pr


def _root(error: BaseException) -> BaseException:
    """The HTTP error behind an error, if there is one."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, HTTPError):
        cause = cause.__cause__
    return cause or error


def _status(error: BaseException) -> int | None:
    root = _root(error)
    return root.response.status_code if isinstance(root, HfHubHTTPError) else None


@contextmanager
def _explained(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except HfQuantError:
        raise
    except _CLIENT_ERRORS as error:
        status, root = _status(error), _root(error)
        detail = " ".join(str(getattr(root, "server_message", None) or root).split()).rstrip(".")[:300]
        if status is not None:
            cause = _CAUSES.get(status, f"the Hub answered {status} ({detail})")
        else:
            cause = f"the connection failed ({detail})" if isinstance(root, HTTPError) else detail
        raise PushError(f"{what}: {cause}.{remedy}") from error
