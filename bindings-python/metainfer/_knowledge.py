"""The knowledge repository and the race."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _values
from ._jobs import Resource, awaitable, blocking, job
from .results import (
    Coverage,
    Diagnosis,
    InitReport,
    Issue,
    Note,
    Published,
    Revocation,
    Scripts,
    Status,
    SyncReport,
    Target,
    Verdict,
    Victory,
    _WorkspaceInfo,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .options import ClaimOptions, FetchOptions, NewNote, RaceOptions, StopEvent, StrPath


@blocking
def init(remote: StrPath, *, from_: StrPath | None = None, timeout_seconds: float | None = None) -> InitReport:
    """Creates the bare repository that a fleet shares. `from_` is an existing project whose files it keeps."""
    return job("knowledge.init", InitReport, remote=remote, from_=from_, timeout_seconds=timeout_seconds)


ainit = awaitable(init)


class Workspace(Resource):
    """This machine's clone of the knowledge repository, from `Workspace.join` or `Workspace.open`."""

    folder: Path
    machine_id: str
    remote: str

    def __init__(self, folder: StrPath | None = None, *, timeout_seconds: float | None = None) -> None:
        """As `Workspace.open`."""
        vars(self).update(vars(Workspace.open(folder, timeout_seconds=timeout_seconds)))

    def _describe(self, description: Any) -> None:
        vars(self).update(vars(_values.convert(_WorkspaceInfo, description)))

    def __repr__(self) -> str:
        return f"<metainfer.Workspace of {self.machine_id!r} at {self.folder}>"

    @staticmethod
    @blocking
    def join(remote: StrPath, folder: StrPath, machine_id: str, *, timeout_seconds: float | None = None) -> Workspace:
        """Creates this machine's workspace in `folder`."""
        arguments = {"remote": remote, "folder": folder, "machine_id": machine_id, "timeout_seconds": timeout_seconds}
        return job("workspace.join", Workspace, **arguments)

    ajoin = staticmethod(awaitable(join))

    @staticmethod
    @blocking
    def open(folder: StrPath | None = None, *, timeout_seconds: float | None = None) -> Workspace:
        """Opens a workspace. Without `folder` it is the default one, which is created on first use."""
        return job("workspace.open", Workspace, folder=folder, timeout_seconds=timeout_seconds)

    aopen = staticmethod(awaitable(open))

    @blocking
    def sync(self) -> SyncReport:
        """Pulls, and pushes what is queued."""
        return job("workspace.sync", SyncReport, self)

    async_ = awaitable(sync)

    @blocking
    def publish(
        self,
        message: str,
        *,
        files: Mapping[str, str] | None = None,
        notes: Sequence[NewNote] | None = None,
        writer: Literal["learner", "tuner", "consolidator", "person"] | None = None,
    ) -> Published:
        """Pushes one commit, or queues it while the remote is unreachable."""
        return job("workspace.publish", Published, self, message=message, files=files, notes=notes, writer=writer)

    apublish = awaitable(publish)

    @blocking
    def read(self, path: StrPath) -> str | None:
        """A file of the repository as of the last pull, or None."""
        return job("workspace.read", str | None, self, path=path)

    aread = awaitable(read)

    @blocking
    def notes(self, folder: StrPath | None = None, *, query: str | None = None) -> list[Note]:
        """The notes under a directory, or those of them that match `query`."""
        return job("workspace.notes", list[Note], self, folder=folder, query=query)

    anotes = awaitable(notes)

    @blocking
    def issues(self) -> list[Issue]:
        """The fleet's issues, grouped by root cause."""
        return job("workspace.issues", list[Issue], self)

    aissues = awaitable(issues)

    @blocking
    def status(self, *, sync: bool | None = None) -> Status:
        """This machine's loops, the victories and the fleet. It syncs first, unless `sync` is false."""
        return job("workspace.status", Status, self, sync=sync)

    astatus = awaitable(status)

    @blocking
    def doctor(self) -> list[Diagnosis]:
        """Checks the workspace and its remote."""
        return job("workspace.doctor", list[Diagnosis], self)

    adoctor = awaitable(doctor)

    @blocking
    def scripts(self) -> Scripts | None:
        """The repository's own gate scripts, if it has any."""
        return job("workspace.scripts", Scripts | None, self)

    ascripts = awaitable(scripts)

    @blocking
    def approve_scripts(self, hash: str) -> None:
        """Lets the scripts with this hash run on this machine."""
        return job("workspace.approve_scripts", None, self, hash=hash)

    aapprove_scripts = awaitable(approve_scripts)

    @blocking
    def coverage(self, model: StrPath, **options: Unpack[FetchOptions]) -> Coverage:
        """Whether a learned or shipped recipe covers a model."""
        return job("workspace.coverage", Coverage, self, model=model, **options)

    acoverage = awaitable(coverage)

    @blocking
    def victories(self, model_type: str | None = None) -> list[Victory]:
        """The unrevoked winner records as of the last pull, newest first."""
        return job("workspace.victories", list[Victory], self, model_type=model_type)

    avictories = awaitable(victories)

    @blocking
    def revoke(self, victory: str, reason: str) -> Revocation:
        """Reopens the race that the victory of this name ended."""
        return job("workspace.revoke", Revocation, self, victory=victory, reason=reason)

    arevoke = awaitable(revoke)

    # Last, since from here on the name hides the builtin.
    @blocking
    def list(self, folder: StrPath | None = None) -> list[str]:
        """The paths of the files under a directory."""
        return job("workspace.list", list[str], self, folder=folder)

    alist = awaitable(list)


class Race(Resource):
    """The race for one model, as one workspace sees it."""

    target: Target

    def __init__(self, workspace: Workspace, model: StrPath, **options: Unpack[RaceOptions]) -> None:
        """As `Race.new`."""
        vars(self).update(vars(Race.new(workspace, model, **options)))

    def _describe(self, description: Any) -> None:
        self.target = _values.convert(Target, description)

    def __repr__(self) -> str:
        return f"<metainfer.Race {self.target.id} for {self.target.label!r}>"

    @staticmethod
    @blocking
    def new(workspace: Workspace, model: StrPath, **options: Unpack[RaceOptions]) -> Race:
        """Names the race for a directory, a Hugging Face id or a store's URL."""
        return job("race.new", Race, workspace, model=model, **options)

    anew = staticmethod(awaitable(new))

    @blocking
    def winner(self) -> Victory | None:
        """Fetches, and returns the current winner record."""
        return job("race.winner", Victory | None, self)

    awinner = awaitable(winner)

    @blocking
    def claim(self, **options: Unpack[ClaimOptions]) -> Verdict:
        """Claims the victory with a `recipe`, or with a server's `source`. It runs no gates."""
        return job("race.claim", Verdict, self, **options)

    aclaim = awaitable(claim)

    @blocking
    def watch(self, *, interval_seconds: float | None = None, stop_event: StopEvent | None = None) -> Victory:
        """Waits until the race is won."""
        return job("race.watch", Victory, self, interval_seconds=interval_seconds, stop_event=stop_event)

    awatch = awaitable(watch)

    @blocking
    def revoke(self, reason: str) -> Revocation:
        """Reopens the race."""
        return job("race.revoke", Revocation, self, reason=reason)

    arevoke = awaitable(revoke)
