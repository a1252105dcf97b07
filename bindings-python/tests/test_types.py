"""Compares the declared types with the core. The `checked_classes` fixture checks the results of all other tests."""

import dataclasses
from functools import partial

import pytest
from support import HELLO, TINY, check_shape

import metainfer
from metainfer import options, results


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 1, "cached_tokens": 0},
        {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1, "new": 1},
        {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": None},
    ],
)
def test_check_shape_detects_missing_extra_and_mistyped_fields(usage):
    with pytest.raises(AssertionError, match="Usage"):
        check_shape(results.Finish, {"reason": "length", "stop_string": None, "usage": usage}, set())


def test_core_accepts_every_declared_option(engine, workspace, config, nomad_config):
    calls = {
        options.LoadOptions: partial(metainfer.Engine, TINY),
        options.PlanOptions: partial(metainfer.Engine.plan, TINY),
        options.GpuReportOptions: partial(metainfer.gpu_report, model=TINY),
        options.RequestOptions: partial(engine.chat, HELLO),
        options.ServerOptions: partial(engine.serve, port=0),
        options.GatewayOptions: partial(metainfer.Gateway, config),
        options.RefreshOptions: partial(metainfer.refresh_endpoint, "127.0.0.1"),
        options.FetchOptions: partial(workspace.coverage, TINY),
        options.UpOptions: partial(metainfer.up, TINY),
        options.TunnelOptions: partial(metainfer.Tunnel, "ssh -p 1 nobody@127.0.0.1"),
        options.NomadOptions: partial(metainfer.Nomad, nomad_config),
        options.GoOptions: metainfer.Nomad(nomad_config).go,
        options.RaceOptions: partial(metainfer.Race, workspace, TINY),
        options.ClaimOptions: metainfer.Race(workspace, TINY).claim,
        options.GateOptions: partial(metainfer.verify, TINY),
        options.RecordOptions: partial(metainfer.record_reference, TINY, workspace.folder / "out"),
        options.LearnOptions: partial(metainfer.learn, workspace, TINY),
        options.TuneOptions: partial(metainfer.tune, workspace, TINY),
    }

    def get_error(call, name):
        # No option takes this value, so nothing is run.
        with pytest.raises(metainfer.InvalidRequestError, match=name.removesuffix("_")) as caught:
            call(**{name: [[None]]})
        return str(caught.value)

    for declared, call in calls.items():
        assert "unknown" in get_error(call, "wombat")
        for name, hint in declared.__annotations__.items():
            if not any(word in str(hint) for word in ("Callable", "StopEvent", "'Any'")):
                assert "unknown" not in get_error(call, name), declared


def test_every_declared_result_class_was_checked(checked_classes, request):
    if request.config.args_source is not pytest.Config.ArgsSource.TESTPATHS or request.config.option.keyword:
        pytest.skip("needs the whole suite")
    declared = {kind for kind in vars(results).values() if dataclasses.is_dataclass(kind)}
    # A recording needs transformers, and an instance a cloud.
    assert declared - checked_classes == {results.Recording, results.Instance}
