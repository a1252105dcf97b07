"""The gates, and both loops, which run to completion or step by step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ._channel import call
from ._jobs import awaitable, blocking, job
from .results import Build, LearnBrief, LearnEnding, LearnStep, Recording, Report, TuneBrief, TuneEnding, TuneStep, Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._knowledge import Workspace
    from .options import Caps, GateOptions, LearnEvent, LearnOptions, RecordOptions, StrPath, TuneEvent, TuneOptions

_LEARNING_ROLES: dict[str, dict[str, Any]] = {
    "implement": {"brief": LearnBrief},
    "review": {"brief": LearnBrief, "work": Work, "report": Report},
    "consolidate": {"brief": LearnBrief, "work": Work, "report": Report},
    "analyze": {"brief": LearnBrief, "work": Work, "cause": str, "report": Report | None},
}
_TUNING_ROLES: dict[str, dict[str, Any]] = {
    "propose": {"brief": TuneBrief},
    "review": {"brief": TuneBrief, "candidate": Build},
    "summarize": {"brief": TuneBrief, "facts": str},
}


@blocking
def verify(model: StrPath, **options: Unpack[GateOptions]) -> Report:
    """Runs the gates on the built-in engine, a `candidate` directory or the server at `url`."""
    return job("gates.run", Report, model=model, **options)


averify = awaitable(verify)


@blocking
def record_reference(model: StrPath, out: StrPath, **options: Unpack[RecordOptions]) -> Recording:
    """Records transformers' outputs, for machines that do not have it."""
    return job("reference.record", Recording, model=model, out=out, **options)


arecord_reference = awaitable(record_reference)


@blocking
def learn(workspace: Workspace, model: StrPath, **options: Unpack[LearnOptions]) -> LearnEnding:
    """Races to learn a model: with the built-in learner, an `agent`, or functions for the roles."""
    return job("learn", LearnEnding, workspace, model=model, **options).with_roles(_LEARNING_ROLES)


alearn = awaitable(learn)


@blocking
def tune(workspace: Workspace, model: StrPath, **options: Unpack[TuneOptions]) -> TuneEnding:
    """Makes a model faster on this machine, for `rounds` or until it is stopped."""
    return job("tune", TuneEnding, workspace, model=model, **options).with_roles(_TUNING_ROLES)


atune = awaitable(tune)


def learn_state(target_model: str, entry_reason: Literal["coverage_fail", "manual"] | None = None) -> dict[str, Any]:
    """The first state of a learning loop that the caller steps. It is plain JSON, to be stored anywhere."""
    return call("learn.state", dict[str, Any], target_model=target_model, entry_reason=entry_reason)


def learn_step(
    state: Mapping[str, Any], event: LearnEvent, *, caps: Caps | None = None, now_seconds: float | None = None
) -> LearnStep:
    """The state after an event, and the actions to take. It does none of them."""
    return call("learn.step", LearnStep, state=state, event=event, caps=caps, now_seconds=now_seconds)


def tune_state(target_model: str, goal: Literal["throughput", "latency"] | None = None) -> dict[str, Any]:
    """The first state of a tuning loop that the caller steps. It is plain JSON, to be stored anywhere."""
    return call("tune.state", dict[str, Any], target_model=target_model, goal=goal)


def tune_step(state: Mapping[str, Any], event: TuneEvent, *, now_seconds: float | None = None) -> TuneStep:
    """The state after an event, and the actions to take. It does none of them."""
    return call("tune.step", TuneStep, state=state, event=event, now_seconds=now_seconds)
