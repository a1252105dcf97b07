"""The rows timed over HTTP: speculation, the second turn of a chat, and a restart."""

import sys
from collections.abc import Collection

from peer import START_SETTINGS
from tokenizers import Tokenizer

from speed import prompts
from speed.case import Case, SettingSearch
from speed.engine import NO_SPECULATION
from speed.results import Result
from speed.servers import Server, start_server

CHAT_TOKENS, COMPLETION_TOKENS = 2000, 32
# Tokens that the chat template and the question add to the text of the first turn.
TEMPLATE_TOKENS = 45


def measure_speculation(case: Case, rows: Collection[str]) -> list[Result]:
    workloads = {"rewrite": (prompts.REWRITES, 320), "prose": (prompts.PROSE, 64)}
    with case.ours.serve() as default, case.ours.serve(*NO_SPECULATION) as plain:
        return [measure_completions(case, row, [default, plain], *workloads[row]) for row in rows]


def measure_completions(case: Case, row: str, servers: list[Server], questions: list[str], max_tokens: int) -> Result:
    result, is_same_text = case.create_result(row), True
    for index in case.iterate_rounds(row):
        seconds, tokens, repeated = [0.0, 0.0], [0, 0], []
        for number, question in enumerate(questions):
            texts = set()
            for side in (0, 1) if (index + number) % 2 else (1, 0):
                # Once the prompt is cached, a full completion's latency minus the first token's is decode time.
                lengths = (1, 1, max_tokens)
                _, first, full = (
                    servers[side].chat([question], length, stop=prompts.END_OF_FILE) for length in lengths
                )
                seconds[side] += full.seconds - first.seconds
                tokens[side] += full.body["usage"]["completion_tokens"] - 1
                texts.add(full.body["choices"][0]["message"]["content"])
            is_same_text &= len(texts) == 1
            repeated += prompts.find_repeated_trigrams(question, min(texts))
        result.add(tokens[0] / seconds[0], tokens[1] / seconds[1])
    result.details = {"same_text": is_same_text, "tokens": tokens[1], "repeated": sum(repeated) / len(repeated)}
    return result


def measure_second_turn(case: Case, _: Collection[str]) -> list[Result]:
    tokenizer = Tokenizer.from_file(str(case.ours.directory / "tokenizer.json"))
    tokens = tokenizer.encode(case.text.read_text()).ids
    if len(tokens) < CHAT_TOKENS:
        sys.exit(f"{case.text} has {len(tokens)} tokens, and the chat needs {CHAT_TOKENS}")
    text = tokenizer.decode(tokens[: CHAT_TOKENS - TEMPLATE_TOKENS])

    result = case.create_result("turn")
    with case.ours.serve() as server:
        for index in case.iterate_rounds("turn"):
            # The index prevents prefix cache hits across rounds.
            question = f"Document {index}:\n\n{text}\n\nWhat is this about?"
            first = server.chat([question], 1)
            completion = server.chat([question], COMPLETION_TOKENS).body["choices"][0]["message"]["content"]
            second = server.chat([question, completion or "", "Who is it written for, and why?"], 1)
            result.add(1e3 * second.seconds, 1e3 * first.seconds)
    result.details = {"first_usage": first.body["usage"], "second_usage": second.body["usage"]}
    return [result]


def measure_restart(case: Case, _: Collection[str]) -> list[Result]:
    def time_engine_start() -> float:
        with case.ours.serve() as server:
            return server.start_seconds

    def time_peer_start(setting: str) -> float:
        with start_server(*case.peer.build_server_command(case.gguf, setting)) as server:
            return server.start_seconds

    result = case.create_result("restart")
    llama = SettingSearch(lambda setting: {"starts": 1 / time_peer_start(setting)}, START_SETTINGS, ["starts"])
    # A warm-up start fills the page cache and each engine's own caches.
    time_peer_start(llama.settings[0])
    time_engine_start()
    for _round in case.iterate_rounds("restart"):
        peer_seconds = 1 / llama.run()["starts"]
        result.add(1e3 * time_engine_start(), 1e3 * peer_seconds)
    result.details["setting"] = llama.get_best_setting("starts")
    return [result]
