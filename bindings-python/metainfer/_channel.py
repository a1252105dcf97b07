"""Waits for the events of one native task, in a thread or in an asyncio loop."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

from . import _native, _values
from ._errors import create_error

# Python handles a signal only between native calls, so this is how late Ctrl-C can be noticed.
POLL_INTERVAL_SECONDS = 0.05

_log = logging.getLogger("metainfer")
_task_ids = itertools.count()
_parse = json.JSONDecoder().raw_decode


class Event(NamedTuple):
    kind: str
    value: Any
    handle: _native.Handle | None

    @property
    def is_last(self) -> bool:
        return self.kind not in ("item", "role_call")

    def raise_if_failed(self) -> Event:
        if self.kind == "failed":
            raise create_error(self.value)
        return self


@overload
def _receive_event(event: _native._Event) -> Event: ...
@overload
def _receive_event(event: None) -> None: ...
def _receive_event(event: _native._Event | None) -> Event | None:
    for level, message in _native.take_log_records():
        _log.log(level, "%s", message)
    return event and Event(event[0], _parse(event[1])[0], event[2])


def call(operation: str, result: Any, handles: Sequence[_native.Handle] = (), /, **arguments: object) -> Any:
    """Runs a non-blocking operation."""
    event = _receive_event(_native.call(operation, handles, _values.encode_arguments(arguments)))
    return _values.convert(result, event.raise_if_failed().value)


class _Waiters:
    """The futures that wait in one event loop, by task id."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for task_id in self.notifier.take_ready_ids():
            future = self.futures.get(task_id)
            if future and not future.done():
                future.set_result(None)


_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()


class Channel:
    """Starts an operation. Dropping the channel cancels it."""

    def __init__(self, operation: str, handles: Sequence[_native.Handle], arguments: Mapping[str, object]) -> None:
        self.task = _native.start(operation, handles, _values.encode_arguments(arguments))
        self._task_id = next(_task_ids)
        self._has_backlog = False

    def poll(self) -> Event | None:
        """The next event, if it arrives within the poll interval."""
        return _receive_event(self.task.wait(POLL_INTERVAL_SECONDS))

    def next(self) -> Event:
        while not (event := self.poll()):
            pass
        return event

    async def apoll(self) -> Event | None:
        """The next event if it is ready. Otherwise None, after a wake-up or the poll interval."""
        waiters = self._get_waiters()
        if event := self.task.poll(waiters.notifier, self._task_id):
            return _receive_event(event)
        future = waiters.futures[self._task_id] = asyncio.Future()
        try:
            await asyncio.wait([future], timeout=POLL_INTERVAL_SECONDS)
        finally:
            del waiters.futures[self._task_id]
        return _receive_event(None)

    async def anext(self) -> Event:
        # Without a turn of the loop, a long run of ready events would starve its other tasks.
        if self._has_backlog:
            await asyncio.sleep(0)
        self._has_backlog, waiters = True, self._get_waiters()
        while not (event := self.task.poll(waiters.notifier, self._task_id)):
            self._has_backlog = False
            future = waiters.futures[self._task_id] = asyncio.Future()
            try:
                await future
            finally:
                del waiters.futures[self._task_id]
        return _receive_event(event)

    def _get_waiters(self) -> _Waiters:
        loop = asyncio.get_running_loop()
        waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
        if self._task_id in waiters.futures:
            raise RuntimeError("another task is already waiting for this stream")
        return waiters
