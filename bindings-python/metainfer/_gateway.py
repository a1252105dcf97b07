"""A gateway in this process, a client for a server elsewhere, and the endpoint file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._channel import Channel, call
from ._engine import Server
from ._jobs import Addressed, awaitable, blocking, job
from ._streams import Stream
from .results import Switched

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import GatewayOptions, RefreshOptions, StrPath


class Gateway(Server):
    """A running HTTP server for the models of a config file."""

    models: list[str]
    """Their names, in the file's order."""

    def __init__(self, config: StrPath, **options: Unpack[GatewayOptions]) -> None:
        """Starts it on other threads, and blocks until the default model has been started."""
        vars(self).update(vars(Gateway.start(config, **options)))

    def _describe(self, description: Any) -> None:
        self.models = description.pop("models")
        super()._describe(description)

    @staticmethod
    @blocking
    def start(config: StrPath, **options: Unpack[GatewayOptions]) -> Gateway:
        """Starts it on other threads, and waits until the default model has been started."""
        return job("gateway.start", Gateway, config=config, **options)

    astart = staticmethod(awaitable(start))

    def health(self) -> dict[str, Any]:
        """The document of /v1/health."""
        return call("gateway.health", dict[str, Any], [self._handle])

    @blocking
    def switch(self, name: str) -> Switched:
        """Makes `name` the active model. If that fails, the previous one stays active."""
        return job("gateway.switch", Switched, self, name=name)

    aswitch = awaitable(switch)


class Client(Addressed):
    """A client for a server on another machine, using the JSON of its routes. Threads and tasks can share it."""

    def __init__(self, url: str, *, api_key: str | None = None, timeout_seconds: float | None = None) -> None:
        """Sends nothing yet. `timeout_seconds` is the read timeout."""
        opening = job("client.open", Client, url=url, api_key=api_key, timeout_seconds=timeout_seconds)
        vars(self).update(vars(opening.run()))

    @staticmethod
    @blocking
    def from_endpoint_file(file: StrPath, *, timeout_seconds: float | None = None) -> Client:
        """A client for the server that the file points at now, with its key."""
        return job("client.from_endpoint_file", Client, file=file, timeout_seconds=timeout_seconds)

    afrom_endpoint_file = staticmethod(awaitable(from_endpoint_file))

    @blocking
    def health(self) -> dict[str, Any]:
        """The document of /v1/health. A server that is not ready is no error: look at `ready`."""
        return job("client.health", dict[str, Any], self)

    ahealth = awaitable(health)

    @blocking
    def switch(self, name: str) -> Switched:
        """Makes `name` the server's active model."""
        return job("client.switch", Switched, self, name=name)

    aswitch = awaitable(switch)

    @blocking
    def chat(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """OpenAI's reply to the body of a chat completion."""
        return job("client.chat", dict[str, Any], self, body=body)

    achat = awaitable(chat)

    def stream(self, body: Mapping[str, Any]) -> Stream[dict[str, Any]]:
        """The same response as OpenAI chunks. A truncated stream raises."""
        return Stream(Channel("client.stream", [self._handle], {"body": body}), dict)

    astream = stream


@blocking
def refresh_endpoint(host: str, **options: Unpack[RefreshOptions]) -> dict[str, Any]:
    """Points the endpoint file at a server that is ready, and returns what `endpoint refresh --json` prints."""
    return job("endpoint.refresh", dict[str, Any], host=host, **options)


arefresh_endpoint = awaitable(refresh_endpoint)
