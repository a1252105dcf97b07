"""Rented GPUs: fetching a model, bringing a machine up, the tunnel to it, and the nomad."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ._channel import call
from ._jobs import Addressed, Resource, awaitable, blocking, job
from .results import Fetched, NomadReport, TunnelState, UpReceipt

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import FetchOptions, GoOptions, NomadOptions, StrPath, TunnelOptions, UpOptions, Watched


@blocking
def fetch(model: StrPath, *, out: StrPath | None = None, **options: Unpack[FetchOptions]) -> Fetched:
    """Downloads a cos:// or s3:// URL or a Hugging Face id, to `out` or else to the cache."""
    return job("fetch", Fetched, model=model, out=out, **options)


afetch = awaitable(fetch)


@blocking
def up(model: StrPath | None = None, **options: Unpack[UpOptions]) -> UpReceipt:
    """Brings up a server for a model or a `config`, which outlives this process. It is idempotent."""
    command = [sys.executable, Path(__file__).with_name("__main__.py")]
    return job("up", UpReceipt, model=model, command=command, **options)


aup = awaitable(up)


@blocking
def down(*, dir: StrPath | None = None) -> int | None:
    """Stops the server that `up` started, and returns its process id."""
    return job("down", int | None, dir=dir)


adown = awaitable(down)


class Tunnel(Addressed):
    """An SSH forward that is kept up until it is closed or dropped."""

    def __init__(self, line: str, **options: Unpack[TunnelOptions]) -> None:
        """As `Tunnel.open`."""
        vars(self).update(vars(Tunnel.open(line, **options)))

    @staticmethod
    @blocking
    def open(line: str, **options: Unpack[TunnelOptions]) -> Tunnel:
        """Logs in as a pasted `ssh -p PORT user@host` would, and waits until the forward is up."""
        return job("tunnel.open", Tunnel, line=line, **options)

    aopen = staticmethod(awaitable(open))

    def state(self) -> TunnelState:
        """Whether it is up now, and if not, why."""
        return call("tunnel.state", TunnelState, [self._handle])


class Nomad(Resource):
    """Keeps one rented GPU serving. Its tunnel ends when it is closed or dropped, and the instance runs on."""

    def __init__(self, config: StrPath, **options: Unpack[NomadOptions]) -> None:
        """Reads the config file. Nothing is rented yet."""
        vars(self).update(vars(job("nomad.open", Nomad, config=config, **options).run()))

    @blocking
    def run(self, **options: Unpack[Watched]) -> None:
        """Keeps a GPU serving, and moves when it must, until it is stopped."""
        return job("nomad.run", None, self, **options)

    arun = awaitable(run)

    @blocking
    def go(self, line: str | None = None, **options: Unpack[GoOptions]) -> NomadReport:
        """Brings a GPU up once, or adopts an SSH line. `status` is `stuck` if nothing more can be tried."""
        return job("nomad.go", NomadReport, self, line=line, **options)

    ago = awaitable(go)

    @blocking
    def keep(self, **options: Unpack[Watched]) -> None:
        """Keeps the tunnel and the server of a machine that runs, and never starts or creates one."""
        return job("nomad.keep", None, self, **options)

    akeep = awaitable(keep)

    @blocking
    def off(self, **options: Unpack[Watched]) -> NomadReport:
        """Stops the GPU, which stays off until `go`."""
        return job("nomad.off", NomadReport, self, **options)

    aoff = awaitable(off)

    @blocking
    def report(self) -> NomadReport:
        """The stored state. It queries neither the cloud nor the server."""
        return job("nomad.report", NomadReport, self)

    areport = awaitable(report)

    @blocking
    def dry_run(
        self, command: Literal["run", "go", "off"], *, line: str | None = None, instance: str | None = None
    ) -> list[str]:
        """The steps that the command would take."""
        return job("nomad.dry_run", list[str], self, command=command, line=line, instance=instance)

    adry_run = awaitable(dry_run)
