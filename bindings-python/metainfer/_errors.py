"""One exception class for each kind of error that the core reports."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The base class of MetaInfer's errors. `code` is stable, and `status` is the matching HTTP status."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code, self.status), self.__dict__


class InvalidRequestError(Error, ValueError):
    """An argument or a request is invalid."""


class ModelError(Error):
    """The model cannot be found, read or run here."""


class UpstreamError(Error):
    """A server on another machine cannot be reached, or returned an error, whose code and status this has."""


class BusyError(Error):
    """A queue is full, or a workspace or a port is in use. A retry may succeed."""


class ClosedError(Error):
    """The object has been closed, or belongs to the process that this one was forked from."""


class CancelledError(Error):
    """The work was stopped before it had a result."""


class KnowledgeError(Error):
    """The knowledge repository or a race rejected the operation, or the remote is unreachable."""


class LearningError(Error):
    """A reference, an agent, a role or a loop's stored state failed."""


class CloudError(Error):
    """`up`, an SSH login or the nomad failed."""


class InternalError(Error):
    """A panic, a failed step of the model, or a fault of the system."""


_CLASSES: dict[str, type[Error]] = {
    "invalid_request": InvalidRequestError,
    "model": ModelError,
    "upstream": UpstreamError,
    "busy": BusyError,
    "closed": ClosedError,
    "cancelled": CancelledError,
    "knowledge": KnowledgeError,
    "learning": LearningError,
    "cloud": CloudError,
    "internal": InternalError,
}


def create_error(failure: dict[str, Any]) -> Error:
    return _CLASSES[failure["kind"]](failure["message"], failure["code"], failure["status"])
