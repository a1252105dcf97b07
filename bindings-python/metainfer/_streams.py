"""Streamed responses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _values
from ._channel import Channel, Event
from .results import _Head

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Stream(Generic[T]):
    """An iterator for both `for` and `async for`. Closing or dropping it cancels the request."""

    def __init__(self, channel: Channel | None, read: Callable[[Any], T]) -> None:
        self._channel, self._read = channel, read
        self._ready: list[T] = []

    def close(self) -> None:
        """Cancels the request, from any thread. The iteration then ends."""
        channel, self._channel = self._channel, None
        self._ready = []
        if channel:
            channel.task.cancel()

    async def aclose(self) -> None:
        self.close()

    def _handle_event(self, event: Event) -> None:
        # Events that follow a `close` in another thread are ignored.
        if self._channel and event.is_last:
            self._channel = None
            event.raise_if_failed()
        elif self._channel:
            self._ready.append(self._read(event.value))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            if channel := self._channel:
                self._handle_event(channel.next())
        except BaseException:
            # A traceback keeps the stream alive, indefinitely in an interactive session.
            self.close()
            raise
        if ready := self._ready:
            return ready.pop()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            if channel := self._channel:
                self._handle_event(await channel.anext())
        except BaseException:
            self.close()
            raise
        if ready := self._ready:
            return ready.pop()
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Reply(Stream[bytes]):
    """An HTTP reply. Iterating yields the bytes to send, whether or not the request asked for a stream."""

    status: int
    content_type: str
    headers: dict[str, str]
    body: bytes | None
    """The whole body, or None for server-sent events."""

    def __init__(self, channel: Channel, first: Event) -> None:
        head: _Head = _values.convert(_Head, first.raise_if_failed().value)
        super().__init__(channel if head.body is None else None, str.encode)
        self.status, self.content_type, self.headers = head.status, head.content_type, head.headers
        self.body = None if head.body is None else head.body.encode()
        if self.body is not None:
            self._ready.append(self.body)
