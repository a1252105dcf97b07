import asyncio
import json
import sys

import pytest
from support import BODY, ENDLESS, HELLO, SHORT, assert_raises, assert_script_prints, wait_until_idle

import metainfer


def get_text(reply):
    return reply["choices"][0]["message"]["content"]


def get_error(call, kind):
    with pytest.raises(kind) as caught:
        call()
    return caught.value.code, caught.value.status


def test_gateway_switches_models_directly_and_through_a_client(config):
    with metainfer.Gateway(config, api_key="sesame") as gateway:
        assert gateway.models == ["tiny", "long", "gone"]
        assert (gateway.health()["ready"], gateway.health()["model"]["name"]) == (True, "tiny")
        switched = gateway.switch(" Long ")
        assert (switched.model, switched.noop) == ("long", False)
        assert get_error(lambda: gateway.switch("wombat"), metainfer.ModelError) == ("model_not_found", 404)
        assert get_error(lambda: gateway.switch("gone"), metainfer.ModelError) == ("switch_failed", 500)

        with metainfer.Client(f"{gateway.url}/v1", api_key="sesame") as client:
            assert client.health() == gateway.health()
            assert client.switch("long").noop
            assert asyncio.run(client.aswitch("tiny")).model == client.chat(BODY)["model"] == "tiny"
            assert get_error(lambda: client.switch("wombat"), metainfer.UpstreamError) == ("model_not_found", 404)
        keyless_client = metainfer.Client(gateway.url)
        assert get_error(lambda: keyless_client.chat(BODY), metainfer.UpstreamError) == ("invalid_api_key", 401)
    assert get_error(gateway.health, metainfer.ClosedError) == ("closed", 503)
    assert get_error(keyless_client.health, metainfer.UpstreamError) == ("upstream_unreachable", 502)


def test_gateway_startup_error_names_the_cause(config):
    config.write_text('listen = "127.0.0.1:0"\n[models.a]\nulr = "http://127.0.0.1:1"\n')
    with pytest.raises(metainfer.InvalidRequestError, match=r"line 3.*ulr"):
        metainfer.Gateway(config)
    command = json.dumps([sys.executable, "-c", "raise SystemExit('no GPU')", "{port}"])
    config.write_text(f'listen = "127.0.0.1:0"\n[models.a]\ncommand = {command}\n')
    with assert_raises(metainfer.ModelError, "start_failed", 502, "no GPU"):
        asyncio.run(metainfer.Gateway.astart(config))


def test_server_applies_system_policy_and_output_limit(engine):
    persona = [{"role": "system", "content": "Be a wombat."}, *HELLO]
    expected = engine.chat(persona, **SHORT | {"max_tokens": 5})
    with engine.serve(port=0, system="replace", system_prompt="Be a wombat.", max_output_tokens=5) as server:
        reply = metainfer.Client(server.url).chat(BODY | {"messages": [{"role": "system", "content": "No."}, *HELLO]})
    assert (get_text(reply), reply["usage"]["prompt_tokens"]) == (expected.text, expected.finish.usage.prompt_tokens)


def test_client_streams_and_closing_the_stream_or_client_cancels(engine):
    async def read_deltas(client):
        return [chunk["choices"][0]["delta"].get("content") or "" async for chunk in client.astream(BODY)]

    with engine.serve(port=0) as server, metainfer.Client(server.url) as client:
        expected = engine.chat(HELLO, **SHORT).text
        assert "".join(asyncio.run(read_deltas(client))) == get_text(client.chat(BODY)) == expected
        with client.stream(BODY | ENDLESS) as chunks:
            next(chunks)
        wait_until_idle(engine)

        chunks = client.stream(BODY | ENDLESS)
        next(chunks)
        client.close()
        assert get_error(lambda: list(chunks), metainfer.ClosedError) == ("closed", 503)
        wait_until_idle(engine)


def test_truncated_stream_raises(engine):
    with engine.serve(port=0, shutdown_grace_seconds=0) as server:
        chunks = metainfer.Client(server.url).stream(BODY | ENDLESS)
        next(chunks)
    with pytest.raises(metainfer.UpstreamError):
        list(chunks)


def test_endpoint_file_is_refreshed_and_read_by_a_client(engine, tmp_path):
    file = tmp_path / "端点.json"
    with engine.serve(port=0, api_key="sesame") as server:
        options = {"port": server.port, "file": file, "api_key": "sesame"}
        assert not metainfer.refresh_endpoint("127.0.0.1", **options)["written"] and not file.exists()
        with assert_raises(ValueError, "invalid_endpoint_file", 400):
            metainfer.Client.from_endpoint_file(file)
        result = asyncio.run(metainfer.arefresh_endpoint(" 127。0。0。1 ", confirm="刷新推理端点", **options))
        assert result["written"] and engine.info.name in result["receipt"] and "sesame" not in str(result)
        assert get_text(metainfer.Client.from_endpoint_file(file).chat(BODY)) == engine.chat(HELLO, **SHORT).text
    before = file.read_bytes()
    with pytest.raises(metainfer.UpstreamError, match="刷新失败"):
        metainfer.refresh_endpoint("127.0.0.1", confirm="刷新推理端点", tries=1, **options)
    assert file.read_bytes() == before


def test_json_schema_is_enforced(engine):
    schema = {"type": "object", "properties": {"isWombat": {"type": "boolean"}}, "required": ["isWombat"]}
    completion = engine.chat(HELLO, json_schema=schema | {"additionalProperties": False}, temperature=0, max_tokens=200)
    assert list(json.loads(completion.text)) == ["isWombat"]


def test_process_exits_with_gateway_and_client_still_open(config):
    source = """
        gateway = metainfer.Gateway(sys.argv[1])
        chunks = metainfer.Client(gateway.url).stream({"model": "long", "messages": HELLO, **ENDLESS})
        print(next(chunks)["model"])
    """
    assert_script_prints("long\n", source, config)
