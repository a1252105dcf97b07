"""The soak test's HTTP requests, and the response parser for each route."""

import contextlib
import http.client
import json
import random
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TIMEOUT_SECONDS = 300
MAX_BODY_MIB = 1

TOPICS = ["rivers", "the moon", "bread", "上海", "chess", "glaciers", "bicycles", "owls"]
PERSONAS = [
    "You guide visitors through a museum of natural history. Keep to what the exhibits show, use plain words, "
    "and say so when you do not know. Most visitors are children, and some have come a long way.",
    "You answer the telephone at a ferry port. Boats leave on the hour unless there is fog, tickets are sold at the "
    "gate, and dogs travel free. Be brief, because there is always somebody waiting on the other line.",
]


class SoakError(Exception):
    """The server violated an invariant."""


@dataclass(frozen=True)
class Case:
    """A request with a deterministic completion."""

    kind: str
    route: str
    body: dict[str, Any]


@dataclass
class Completion:
    """The response fields that must not depend on batching or streaming."""

    text: str = ""
    finish_reason: str | None = None
    tokens: int | None = None
    logprobs: tuple[float, ...] = ()


def create_case(kind: str, route: str, text: str, system: str = "", schema: Any = None, **sampling: Any) -> Case:
    """Builds a request in the format of `route`."""
    user = [{"role": "user", "content": text}]
    named_schema = {"name": "thing", "schema": schema}
    body: dict[str, Any]
    if route == CHAT:
        body = {"messages": ([{"role": "system", "content": system}] if system else []) + user, "logprobs": True}
    elif route == COMPLETIONS:
        body = {"prompt": f"{system}\n{text}", "logprobs": 0}
    elif route == RESPONSES:
        body = {"input": user, "instructions": system or None}
        body["text"] = schema and {"format": {"type": "json_schema"} | named_schema}
    else:
        body = {"messages": user, "system": system or None}
        body["output_config"] = schema and {"format": {"type": "json_schema", "schema": schema}}
    if route in (CHAT, COMPLETIONS):
        body["response_format"] = schema and {"type": "json_schema", "json_schema": named_schema}
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    return Case(kind, route, body | {limit: 20, "temperature": 0} | sampling)


def create_schema(key: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "maxLength": 8}, "size": {"enum": ["small", "large"]}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def create_cases(variants: int) -> list[Case]:
    """`variants` cases of each kind, on each route that supports it."""
    cases, topics = [], random.Random(0)
    for variant in range(variants):
        for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
            topic, persona = f"{topics.choice(TOPICS)} in {1900 + variant}", topics.choice(PERSONAS)
            lines = "".join(f"{number}. Think of {topic}.\n" for number in (1, 2, 1, 2, 1))
            cases += [
                create_case("plain", route, f"Tell me about {topic}."),
                create_case("shared prefix", route, f"What about {topic}?", persona),
                create_case("copying", route, f"Repeat these lines.\n{lines}"),
                create_case("schema", route, f"Describe {topic} in JSON.", schema=create_schema("name")),
            ]
            # The other routes take no seed.
            if route in (CHAT, COMPLETIONS):
                sampling = {"temperature": 0.9, "top_p": 0.95, "seed": variant, "presence_penalty": 0.5, "stop": "\n\n"}
                cases.append(create_case("seeded", route, f"A story about {topic}.", "", None, **sampling))
    return cases


def read_events(response: http.client.HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def read_choices(parts: Iterable[Any]) -> tuple[str, Completion]:
    model, completion = "", Completion()
    for part in parts:
        model = part["model"]
        completion.tokens = (part.get("usage") or {}).get("completion_tokens", completion.tokens)
        for choice in part["choices"]:
            message, scores = choice.get("message") or choice.get("delta") or {}, choice.get("logprobs") or {}
            completion.text += choice.get("text") or message.get("content") or ""
            completion.finish_reason = choice.get("finish_reason") or completion.finish_reason
            completion.logprobs += tuple(scores.get("token_logprobs") or ())
            completion.logprobs += tuple(token["logprob"] for token in scores.get("content") or ())
    return model, completion


def read_response(body: Any) -> tuple[str, Completion]:
    text = "".join(part["text"] for item in body["output"] for part in item["content"])
    return body["model"], Completion(text, body["status"], body["usage"]["output_tokens"])


def read_response_events(parts: list[Any]) -> tuple[str, Completion]:
    model, completion = read_response(parts[-1]["response"])
    completion.text = "".join(part["delta"] for part in parts if part["type"] == "response.output_text.delta")
    return model, completion


def read_message(body: Any) -> tuple[str, Completion]:
    text = "".join(block["text"] for block in body["content"])
    return body["model"], Completion(text, body["stop_reason"], body["usage"]["output_tokens"])


def read_message_events(parts: list[Any]) -> tuple[str, Completion]:
    text = "".join(part["delta"]["text"] for part in parts if part["type"] == "content_block_delta")
    last = parts[-2]
    return parts[0]["message"]["model"], Completion(text, last["delta"]["stop_reason"], last["usage"]["output_tokens"])


class Client(http.client.HTTPConnection):
    """One connection to the server, which is opened again if it was closed."""

    def __init__(self, port: int) -> None:
        super().__init__("127.0.0.1", port, timeout=TIMEOUT_SECONDS)

    def call(self, method: str, route: str, body: Any = None, status: int = 200) -> http.client.HTTPResponse:
        self.request(method, route, body if body is None or isinstance(body, bytes) else json.dumps(body).encode())
        response = self.getresponse()
        if response.status != status:
            raise SoakError(f"{method} {route} got {response.status}, not {status}: {response.read()[:300]!r}")
        return response

    def complete(self, case: Case, model: str | None, stream: bool) -> tuple[str, Completion]:
        """Returns the model's name and the completion. `None` selects the active model."""
        body = case.body | {"model": model, "stream": stream}
        if stream and case.route in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        response = self.call("POST", case.route, body)
        parts = list(read_events(response)) if stream else [json.load(response)]
        try:
            if case.route == RESPONSES:
                return read_response_events(parts) if stream else read_response(parts[0])
            if case.route == MESSAGES:
                return read_message_events(parts) if stream else read_message(parts[0])
            return read_choices(parts)
        except (LookupError, TypeError) as error:
            raise SoakError(f"{case.route} lacks {error}, and ends with {parts[-2:]}") from error

    def switch(self, model: str, status: int = 200) -> None:
        self.call("POST", "/v1/switch-model", {"name": model}, status).read()

    def read_metric(self, name: str, model: str | None = None) -> int:
        """The sum over all labels, or over those of one model."""
        lines = self.call("GET", "/metrics").read().decode().splitlines()
        start = f"metainfer_{name}{{" + (f'model="{model}"' if model else "")
        values = [float(line.split()[-1]) for line in lines if line.startswith(start)]
        if not values:
            raise SoakError(f"/metrics has no {name}")
        return round(sum(values))

    def disconnect(self, model: str | None, rng: random.Random) -> None:
        """Disconnects at a random phase of a request. Its text and schema are new, so an unbounded cache would grow."""
        word, route = f"w{rng.getrandbits(48):x}", rng.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES])
        case = create_case("", route, f"Define {word}.", schema=rng.choice([None, create_schema(word)]))
        phase = rng.choice(["half sent", "sent", "first event"])
        stream = phase == "first event" or rng.random() < 0.5
        body = json.dumps(case.body | {"model": model, "stream": stream}).encode()
        self.putrequest("POST", route)
        self.putheader("Content-Length", str(len(body)))
        self.endheaders(body[: len(body) // 2] if phase == "half sent" else body)
        if rng.random() < 0.5:
            # Sends RST instead of FIN.
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if phase == "first event":
            with self.getresponse() as response:
                if response.status != 200 or not response.readline():
                    raise SoakError(f"a stream of {route} did not open, with status {response.status}")
        self.close()

    def send_bad_request(self, model: str | None, rng: random.Random) -> None:
        """Sends a bad request, which must get its own status and a message."""
        word, hello = f"w{rng.getrandbits(48):x}", [{"role": "user", "content": "Hello"}]
        chat = {"model": model, "messages": hello, "max_tokens": 4}
        unenforceable = {"type": "json_schema", "json_schema": {"schema": {"not": {"const": word}}}}
        bad_requests: list[tuple[str, str, Any, int]] = [
            ("POST", CHAT, b'{"messages": [' + word.encode(), 400),
            ("POST", CHAT, b"\xff\xfe", 400),
            ("POST", RESPONSES, b"[" * 500, 400),
            ("POST", CHAT, chat | {"messages": [{"role": word, "content": 7}]}, 400),
            ("POST", CHAT, chat | {"temperature": -1, "stream": True}, 400),
            ("POST", CHAT, chat | {"response_format": unenforceable}, 400),
            ("POST", COMPLETIONS, {"model": model, "prompt": f"{word} " * 1500}, 400),
            ("POST", COMPLETIONS, {"model": model, "prompt": [2**31 - 1]}, 400),
            ("POST", RESPONSES, {"model": model, "input": "Hello", "previous_response_id": word}, 400),
            ("POST", MESSAGES, chat | {"messages": word}, 400),
            ("POST", "/v1/switch-model", {"name": word}, 404),
            ("GET", f"/{word}", None, 404),
            ("GET", CHAT, None, 405),
            ("POST", CHAT, None, 413),
        ]
        method, route, body, status = rng.choice(bad_requests)
        if status == 413:
            self.putrequest(method, route)
            self.putheader("Content-Length", str((MAX_BODY_MIB << 20) + 1))
            # The server may reject the request before reading the whole body.
            with contextlib.suppress(ConnectionError):
                self.endheaders(b" " * ((MAX_BODY_MIB << 20) + 1))
            response = self.getresponse()
        else:
            response = self.call(method, route, body, status)
        if response.status != status or not json.load(response)["error"]["message"]:
            raise SoakError(f"{method} {route} got {response.status}, not {status} with a message")
        if status == 413:
            self.close()
