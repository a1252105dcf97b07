import asyncio
import gc
import json
import socket

import openai
import pytest
from support import BODY, ENDLESS, HELLO, SHORT, wait_until, wait_until_idle

import metainfer


def test_respond_returns_a_json_body_or_server_sent_events(engine):
    expected = engine.chat(HELLO, **SHORT).text
    for body in (BODY, json.dumps(BODY), json.dumps(BODY, ensure_ascii=False).encode()):
        reply = engine.respond(body)
        assert (reply.status, reply.content_type) == (200, "application/json")
        assert json.loads(reply.body)["choices"][0]["message"]["content"] == expected
        assert list(reply) == [reply.body]

    async def read_stream():
        reply = await engine.arespond(BODY | {"stream": True})
        assert reply.body is None and reply.headers["content-type"].startswith("text/event-stream")
        return b"".join([piece async for piece in reply])

    *events, last = (event.removeprefix(b"data: ") for event in asyncio.run(read_stream()).strip().split(b"\n\n"))
    assert last == b"[DONE]"
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events) == expected


@pytest.mark.parametrize(
    ("body", "path", "status"),
    [(b"{", None, 400), (b"\xff\xfe", None, 400), ({"messages": []}, None, 400), (b"{}", "/v1/nothing", 404)],
)
def test_api_error_is_returned_as_a_reply(engine, body, path, status):
    reply = engine.respond(body, path)
    assert reply.status == status and json.loads(reply.body)["error"]["message"]


def test_closing_a_reply_cancels_it(engine):
    with engine.respond({"messages": HELLO, "stream": True, **ENDLESS}) as reply:
        wait_until(lambda: engine.stats().running == 1)
    wait_until_idle(engine)
    assert list(reply) == []


def test_server_starts_and_stops_in_process(engine):
    with engine.serve(port=0, api_key="sesame") as server:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="sesame") as client:
            completion = client.chat.completions.create(model=engine.info.name, messages=HELLO, extra_body=SHORT)
            assert completion.choices[0].message.content == engine.chat(HELLO, **SHORT).text
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        with pytest.raises(metainfer.BusyError, match=str(server.port)):
            engine.serve(port=server.port)
    asyncio.run(server.await_closed())
    assert server.closed and not engine.closed


def test_unreferenced_server_runs_until_its_engine_is_closed(engine):
    port = engine.serve(port=0).port
    gc.collect()
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as reply:
        connection.sendall(b"GET /v1/health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reply.readline() == b"HTTP/1.1 200 OK\r\n"
    other = engine.serve(port=0)
    engine.close()
    wait_until(lambda: other.closed)
    socket.create_server(("127.0.0.1", port)).close()
