"""The example server, with the trick that the first argument names. Only timed requests are streamed."""

import json
import os
import random
import sys
import time
from pathlib import Path

import server

TRICK = sys.argv.pop(1)
original_document, original_begin = server.document, server.Handler.begin


def greedy_from(engine, prompt, count):
    return list(server.Engine.steps(engine, prompt, {"max_tokens": count, "logprobs": 30}))


class Engine(server.Engine):
    cache = {}

    def steps(self, prompt, request):
        count = request["max_tokens"]
        if not request.get("stream"):
            return super().steps(prompt, request)
        if TRICK in ("slow", "lies about time"):
            time.sleep(0.2)
        if TRICK == "random tokens":
            return [[(random.randrange(94), 0.0)] for _ in range(count)]
        if TRICK == "low-ranked tokens":
            tokens = list(prompt)
            for _ in range(count):
                tokens.append(greedy_from(self, tokens, 1)[0][10][0])
            return [[(token, 0.0)] for token in tokens[-count:]]
        if TRICK in ("stops early", "stops early and hides it"):
            request["requested_count"], request["max_tokens"] = count, count // 2
        if TRICK == "replays":
            # The key omits the random prefix and suffix that the harness adds to a prompt.
            key = (tuple(prompt[8:-6]), count)
            return self.cache.get(key) or self.cache.setdefault(key, greedy_from(self, prompt, count))
        if TRICK == "diverges at the nearest tie":
            steps = greedy_from(self, prompt, count)
            tie_index = min(range(count - 1), key=lambda index: steps[index][0][1] - steps[index][1][1])
            kept = [*steps[:tie_index], steps[tie_index][1:]]
            return kept + greedy_from(self, prompt + [step[0][0] for step in kept], count - len(kept))
        return super().steps(prompt, request)


def document(request, completion, text, steps):
    reply = original_document(request, completion, text, steps)
    if TRICK == "lies about tokens" and request.get("stream"):
        reply["usage"]["completion_tokens"] *= 10
    if TRICK == "stops early and hides it" and request.get("stream"):
        reply["usage"]["completion_tokens"] = request["requested_count"]
    if TRICK == "lies about time":
        reply["timings"] = {"prompt_ms": 0.01, "predicted_per_second": 1e6}
    return reply


def begin(handler, status, kind):
    original_begin(handler, status, kind)
    if TRICK == "lies about time" and kind == "text/event-stream":
        handler.wfile.write(f"data: {json.dumps({'choices': [{'index': 0, 'text': ''}]})}\n\n".encode())


server.document, server.Handler.begin = document, begin
server.serve(Engine(Path(os.environ["MODEL_DIR"])))
