"""The errors of a push. They give the cause in the server's own words, and the command that finishes the push."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HfHubHTTPError, HTTPError

from hf_quant_plugin.errors import HfQuantError

#: The client wraps some transport errors in RuntimeError, and reports refused metadata as ValueError.
CLIENT_ERRORS = (HTTPError, OSError, RuntimeError, ValueError)
#: What a user can do about each HTTP status.
_ADVICE = {
    401: "If the token is the cause, run `hf auth login` or correct HF_TOKEN",
    403: "If the token may not write there, use one with write access, or open a pull request",
    409: "Another commit may be in progress",
    412: "Someone else committed meanwhile; look at their change first",
    429: "The Hub is limiting requests; wait a few minutes",
}
_RETRY = "The folder is intact. To retry:"


class PushError(HfQuantError):
    """A model was not pushed. Whatever was written to disk is still there."""


class QualityError(PushError):
    """A model failed its checks, so repeating the push would not help. The message says where the model is."""


def http_error(error: BaseException) -> HTTPError | None:
    """The HTTP error that caused an error, or None if there is none."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, HTTPError):
        cause = cause.__cause__
    return cause


def status_of(error: BaseException) -> int | None:
    """The HTTP status with which the Hub answered, or None if the error is not such an answer."""
    root = http_error(error)
    return root.response.status_code if isinstance(root, HfHubHTTPError) else None


@contextmanager
def explained(what: str) -> Iterator[None]:
    """A context that turns the errors of the Hub client into a PushError whose message starts with `what`."""
    try:
        yield
    except HfQuantError:
        raise
    except CLIENT_ERRORS as error:
        raise PushError(f"{what}: {_cause(error)}.") from error


def _cause(error: BaseException) -> str:
    """The cause of a client's error in words, with advice where the HTTP status suggests some."""
    root = http_error(error)
    words = " ".join(str(getattr(root, "server_message", None) or root or error).split()).rstrip(".")[:1000]
    if not isinstance(root, HfHubHTTPError):
        return words if root is None else f"the connection failed ({words})"
    status = root.response.status_code
    advice = _ADVICE.get(status)
    stated = re.search(r"Retry after (\d+) seconds", str(root))
    wait = stated[1] if stated else root.response.headers.get("Retry-After", "")
    if wait.isdecimal():
        advice = f"The Hub asks to wait {wait} seconds"
    answer = f"the Hub answered {status} ({words})"
    return answer if advice is None else f"{answer}. {advice}"


@contextmanager
def naming_retry(command: Callable[[], str]) -> Iterator[None]:
    """A context that ends the message of any error with the command that finishes the push.

    If such contexts are nested, the innermost command is the one that is named.
    """
    try:
        yield
    except QualityError:
        raise
    except HfQuantError as error:
        if _RETRY not in str(error):
            error.args = (f"{error} {_RETRY} {command()}",)
        raise
    except Exception as error:
        raise PushError(f"The push failed ({type(error).__name__}: {error}). {_RETRY} {command()}") from error
    except KeyboardInterrupt as error:
        if not getattr(error, "__notes__", None):
            error.add_note(message := f"{_RETRY} {command()}")
            warnings.warn(message, stacklevel=3)
        raise
