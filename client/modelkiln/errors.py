"""The client's exceptions, divided by what the caller can do about them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelkiln.report_data import Diagnostic


class ModelkilnError(Exception):
    """The base of all the client's errors."""

    def __init__(self, message: str, diagnostics: Iterable[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.diagnostics = tuple(diagnostics)

    def __str__(self) -> str:
        return "\n".join([self.message, *map(str, self.diagnostics)])


class InvalidSpecError(ModelkilnError):
    """The spec has mistakes, and `diagnostics` lists them all."""


class CaptureError(InvalidSpecError):
    """A module does things that no spec can say, and `diagnostics` gives the file and line of each."""

    capture: Any = None
    """The `Capture`, if all of forward could be traced, in which a server can find the obstacles that only it knows."""


class BuildError(ModelkilnError):
    """The spec is valid, but nothing that was asked for could be built; `diagnostics` says why."""


class InvalidRequestError(ModelkilnError, ValueError):
    """An argument or a setting is wrong, or the request passes one of the server's limits."""


class FileError(ModelkilnError, OSError):
    """A file on this machine cannot be read or written."""


class NotFoundError(ModelkilnError, LookupError):
    """The server has no such component, manifest or blob."""


class IntegrityError(ModelkilnError):
    """Bytes did not match their digest or checksums, even when fetched again. None of them were kept."""


class LoadError(ModelkilnError):
    """A build cannot become a module here: a package is missing, or the module does not fit the manifest."""


class ServerError(ModelkilnError):
    """A fault in the server, such as a crashed worker."""


class UnimplementedError(ServerError):
    """The server is older than the call that was made."""


class UnavailableError(ModelkilnError, ConnectionError):
    """The server cannot be reached or started, or stayed busy through every retry."""


class AuthenticationError(ModelkilnError):
    """The server wants a token, or does not know this one."""


class DeadlineError(ModelkilnError, TimeoutError):
    """The timeout passed."""
