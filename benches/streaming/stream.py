"""The Python side of run.py. For each line on stdin it streams one completion, and prints its tokens and seconds."""

import asyncio
import sys
import time
from typing import Any

import metainfer

mode, model, precision, question, tokens = sys.argv[1:]
options: dict[str, Any] = {"precision": precision, "workspace": False}
request: dict[str, Any] = {"max_tokens": int(tokens), "temperature": 0, "ignore_eos": True}
messages: list[Any] = [{"role": "user", "content": question}]
engine = metainfer.Engine(model, **options)
loop = asyncio.new_event_loop()


def stream_blocking() -> int:
    return sum(len(chunk.tokens) for chunk in engine.stream(messages, **request))


async def stream_async() -> int:
    return sum([len(chunk.tokens) async for chunk in engine.astream(messages, **request)])


for _ in sys.stdin:
    start = time.perf_counter()
    count = stream_blocking() if mode == "blocking" else loop.run_until_complete(stream_async())
    print(count, time.perf_counter() - start, flush=True)
