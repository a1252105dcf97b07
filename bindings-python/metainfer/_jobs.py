"""A call is described once, as a `Job`, and `blocking` and `awaitable` make its two forms."""

from __future__ import annotations

import asyncio
import atexit
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from . import _native, _values
from ._channel import Channel, Event, call
from .results import Progress, _Address

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")

# How long cancelled work gets to end its child processes and release its locks: after an error or at exit, and
# when the caller is interrupted. In the second case the rest of the wait is left to the exit.
_CLEANUP_TIMEOUT_SECONDS = 10.0
_INTERRUPT_CLEANUP_TIMEOUT_SECONDS = 0.5

_unfinished: set[Channel] = set()
_exiting = threading.Event()


class Job:
    """An operation with its arguments. `result` is a type, or a `Resource` class for what the operation creates.

    The arguments `on_progress` and `stop_event` are acted on here, and so is a `workspace` that is open.
    """

    def __init__(self, operation: str, result: Any, resources: Sequence[object], arguments: dict[str, Any]) -> None:
        if isinstance(arguments.get("workspace"), Resource):
            resources = [*resources, arguments.pop("workspace")]
        self._handles = [_get_handle(resource) for resource in resources]
        self._operation, self._result = operation, result
        self._on_progress = arguments.pop("on_progress", None)
        self._stop_event = arguments.pop("stop_event", None)
        self._arguments = arguments
        self._roles: dict[str, tuple[Callable[..., object], Mapping[str, Any]]] = {}

    def with_roles(self, roles: Mapping[str, Mapping[str, Any]]) -> Job:
        """Takes the arguments of these names as functions. Each name maps to its function's parameters and types."""
        for name, parameters in roles.items():
            if function := self._arguments.pop(name, None):
                self._roles[name] = function, parameters
        if self._roles:
            self._arguments["roles"] = list(self._roles)
        return self

    def run(self) -> Any:
        channel = self._start()
        try:
            while True:
                event = channel.poll()
                if self._is_finished(channel, event) and event:
                    return self._finish(event)
                if event and event.kind == "role_call":
                    with _RoleReply(channel) as reply:
                        reply(self._bind_role(channel, event.value)())
                elif event and self._on_progress:
                    self._on_progress(_values.convert(Progress, event.value))
        except BaseException as error:
            deadline = _cancel(channel, error)
            while channel in _unfinished and time.monotonic() < deadline:
                _discard(channel, channel.poll())
            raise

    async def arun(self) -> Any:
        channel = self._start()
        try:
            while True:
                event = await (channel.apoll() if self._stop_event else channel.anext())
                if self._is_finished(channel, event) and event:
                    return self._finish(event)
                if event and event.kind == "role_call":
                    with _RoleReply(channel) as reply:
                        # A plain function may block. A coroutine function only creates its coroutine there.
                        reply(await _await_if_needed(await asyncio.to_thread(self._bind_role(channel, event.value))))
                elif event and self._on_progress:
                    await _await_if_needed(self._on_progress(_values.convert(Progress, event.value)))
        except BaseException as error:
            deadline = _cancel(channel, error)
            # A coroutine that is being closed may not wait.
            while channel in _unfinished and time.monotonic() < deadline and not isinstance(error, GeneratorExit):
                _discard(channel, await channel.apoll())
            raise

    def _start(self) -> Channel:
        channel = Channel(self._operation, self._handles, self._arguments)
        _unfinished.add(channel)
        return channel

    def _is_stopped(self) -> bool:
        return bool(self._stop_event and self._stop_event.is_set())

    def _is_finished(self, channel: Channel, event: Event | None) -> bool:
        if self._is_stopped():
            channel.task.cancel()
        if not (event and event.is_last):
            return False
        _unfinished.discard(channel)
        return True

    def _finish(self, event: Event) -> Any:
        if event.kind != "done" and _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit  # Ends the thread without a traceback.
        event.raise_if_failed()
        if event.handle:
            return self._result._from_handle(event.handle, event.value)
        return _values.convert(self._result, event.value)

    def _bind_role(self, channel: Channel, role_call: dict[str, Any]) -> Callable[[], object]:
        function, parameters = self._roles[role_call["role"]]
        brief, *rest = (_values.convert(kind, role_call.get(name)) for name, kind in parameters.items())

        def is_awaited() -> bool:
            return channel.task.is_reply_awaited() and not self._is_stopped()

        object.__setattr__(brief, "_is_reply_awaited", is_awaited)
        return lambda: function(brief, *rest)


class _RoleReply:
    """Ensures that a role call gets exactly one reply, even if the callback raises."""

    def __init__(self, channel: Channel) -> None:
        self._task = channel.task

    def __enter__(self) -> Callable[[object], None]:
        return lambda result: self._task.reply(_values.encode("result", result))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            # The reason is stored, and an exception's text could hold a secret.
            self._task.reject(f"it raised {kind.__name__}")


def _get_handle(resource: object) -> _native.Handle:
    if not isinstance(resource, Resource):
        raise TypeError(f"expected a Workspace or another of MetaInfer's objects, not {type(resource).__name__}")
    return resource._handle


async def _await_if_needed(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


def _cancel(channel: Channel, error: BaseException) -> float:
    channel.task.cancel()
    timeout = _CLEANUP_TIMEOUT_SECONDS if isinstance(error, Exception) else _INTERRUPT_CLEANUP_TIMEOUT_SECONDS
    return time.monotonic() + timeout


def _discard(channel: Channel, event: Event | None) -> None:
    if event and event.is_last:
        _unfinished.discard(channel)
    elif event and event.kind == "role_call":
        channel.task.reject("it was cancelled")


@atexit.register
def _cancel_all() -> None:
    """Leaves no agent, candidate server or git behind."""
    _exiting.set()
    deadline, channels = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS, list(_unfinished)
    for channel in channels:
        channel.task.cancel()
    for channel in channels:
        while channel in _unfinished and time.monotonic() < deadline:
            _discard(channel, channel.poll())


os.register_at_fork(after_in_child=_unfinished.clear)


def job(operation: str, result: Any, /, *resources: Resource, **arguments: object) -> Any:
    """What a `@blocking` function returns. It is typed `Any`, so that the function can declare its real result."""
    return Job(operation, result, resources, arguments)


def blocking(describe: Callable[P, T]) -> Callable[P, T]:
    """Makes a function that returns a `job` run it."""

    @functools.wraps(describe)
    def run(*arguments: P.args, **options: P.kwargs) -> Any:
        described: Any = describe(*arguments, **options)
        return described.run()

    return run


def awaitable(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The asyncio form of a `@blocking` function."""
    describe = inspect.unwrap(function)

    @functools.wraps(describe)
    async def run(*arguments: P.args, **options: P.kwargs) -> Any:
        return await describe(*arguments, **options).arun()

    return run


class Resource:
    """A handle to an object in the core. Closing it, or leaving its `with` block, releases it."""

    _handle: _native.Handle

    @classmethod
    def _from_handle(cls, handle: _native.Handle, description: Any) -> Self:
        resource = cls.__new__(cls)
        resource._handle = handle
        resource._describe(description)
        return resource

    def _describe(self, description: Any) -> None:
        """Sets its attributes from the result of the operation that created it."""

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or was inherited through a fork."""
        return bool(call("is_closed", bool, [self._handle]))

    @blocking
    def close(self) -> None:
        """Releases it, and waits until that is done. Closing again does nothing."""
        return job("close", None, self)

    aclose = awaitable(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Addressed(Resource):
    """A resource that listens on an address or connects to one."""

    url: str
    host: str
    port: int

    def _describe(self, description: Any) -> None:
        vars(self).update(vars(_values.convert(_Address, description)))

    def __repr__(self) -> str:
        return f"<metainfer.{type(self).__name__} {self.url}>"
