"""The engine, and the HTTP server around it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _values
from ._channel import Channel, call
from ._errors import ClosedError
from ._jobs import Addressed, Resource, awaitable, blocking, job
from ._streams import Reply, Stream
from .results import BenchReport, Chunk, Completion, EngineStats, MemoryPlan, ModelInfo, PerplexityReport

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import Body, LoadOptions, Messages, PlanOptions, RequestOptions, ServerOptions, StrPath


class Engine(Resource):
    """A loaded model. Any number of threads and tasks can share it, and their requests are batched."""

    info: ModelInfo
    """The model, and its effective settings."""

    def __init__(self, model: StrPath, **options: Unpack[LoadOptions]) -> None:
        """Loads a directory, a Hugging Face id or a store's URL, and blocks until it is ready."""
        vars(self).update(vars(Engine.load(model, **options)))

    def _describe(self, description: Any) -> None:
        self.info = _values.convert(ModelInfo, description)

    def __repr__(self) -> str:
        return f"<metainfer.Engine {self.info.name!r} at {self.info.precision} on {self.info.device}>"

    @staticmethod
    @blocking
    def load(model: StrPath, **options: Unpack[LoadOptions]) -> Engine:
        """Loads a directory, a Hugging Face id or a store's URL."""
        return job("engine.load", Engine, model=model, **options)

    aload = staticmethod(awaitable(load))

    @staticmethod
    @blocking
    def plan(model: StrPath, **options: Unpack[PlanOptions]) -> MemoryPlan:
        """The memory that a model would take, here or on GPUs of `memory_mib`. No weights are downloaded."""
        return job("engine.plan", MemoryPlan, model=model, **options)

    aplan = staticmethod(awaitable(plan))

    def stats(self) -> EngineStats:
        """The requests that run and wait, and the use of the cache."""
        return call("engine.stats", EngineStats, [self._handle])

    @blocking
    def chat(self, messages: Messages, **options: Unpack[RequestOptions]) -> Completion:
        """Completes a conversation, formatted by the model's chat template."""
        return job("engine.chat", Completion, self, messages=messages, **options)

    achat = awaitable(chat)

    @blocking
    def complete(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Completion:
        """Continues raw text or token ids."""
        return job("engine.complete", Completion, self, prompt=prompt, **options)

    acomplete = awaitable(complete)

    def stream(
        self,
        messages: Messages | None = None,
        *,
        prompt: str | Sequence[int] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Stream[Chunk]:
        """Streams the completion of `messages` or `prompt`. A request error is raised instead of the first chunk."""
        channel = Channel("engine.stream", [self._handle], {"messages": messages, "prompt": prompt, **options})
        return Stream(channel, functools.partial(_values.convert, Chunk))

    astream = stream

    @blocking
    def tokenize(self, text: str) -> list[int]:
        """The token ids of raw text."""
        return job("engine.tokenize", list[int], self, text=text)

    atokenize = awaitable(tokenize)

    @blocking
    def detokenize(self, tokens: Sequence[int]) -> str:
        """The text of token ids."""
        return job("engine.detokenize", str, self, tokens=tokens)

    adetokenize = awaitable(detokenize)

    @blocking
    def bench(
        self, *, prompt: int | None = None, generate: int | None = None, concurrency: int | None = None
    ) -> BenchReport:
        """Measures the speed of prefill and decoding, as `metainfer bench` does."""
        return job("engine.bench", BenchReport, self, prompt=prompt, generate=generate, concurrency=concurrency)

    abench = awaitable(bench)

    @blocking
    def perplexity(self, text: str, *, context: int | None = None, chunks: int | None = None) -> PerplexityReport:
        """Scores a text, as `metainfer perplexity` does."""
        return job("engine.perplexity", PerplexityReport, self, text=text, context=context, chunks=chunks)

    aperplexity = awaitable(perplexity)

    def respond(self, body: Body | None = None, path: str | None = None) -> Reply:
        """Handles an OpenAI request, by default to /v1/chat/completions. An error is returned as a reply."""
        channel = self._start_request(body, path)
        try:
            return Reply(channel, channel.next())
        except BaseException:
            channel.task.cancel()
            raise

    async def arespond(self, body: Body | None = None, path: str | None = None) -> Reply:
        """Handles an OpenAI request, by default to /v1/chat/completions. An error is returned as a reply."""
        channel = self._start_request(body, path)
        try:
            return Reply(channel, await channel.anext())
        except BaseException:
            channel.task.cancel()
            raise

    def _start_request(self, body: Body | None, path: str | None) -> Channel:
        arguments: Mapping[str, object] = {"body": body}
        if isinstance(body, bytes | bytearray | memoryview):
            try:
                arguments = {"body": str(body, "utf-8")}
            except UnicodeDecodeError:
                arguments = {"latin1": str(body, "latin-1")}
        return Channel("engine.respond", [self._handle], {"path": path, **arguments})

    @blocking
    def serve(self, **options: Unpack[ServerOptions]) -> Server:
        """Starts the whole HTTP server on other threads. It runs until it or this engine is closed."""
        return job("server.start", Server, self, **options)

    aserve = awaitable(serve)


class Server(Addressed):
    """A running HTTP server, from `Engine.serve`."""

    def _describe(self, description: Any) -> None:
        super()._describe(description)
        # Its waiting keeps the server alive, and passes the server's warnings on to `logging`.
        threading.Thread(target=self._wait_in_background, name="metainfer server", daemon=True).start()

    def _wait_in_background(self) -> None:
        with contextlib.suppress(ClosedError):
            self.wait_closed()

    @blocking
    def wait_closed(self) -> None:
        """Waits until the server has stopped."""
        return job("server.wait", None, self)

    await_closed = awaitable(wait_closed)
