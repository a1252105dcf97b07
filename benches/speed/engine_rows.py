"""The rows measured by each engine's own benchmark programs: prefill, decoding and perplexity."""

import functools
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from peer import BENCH_SETTINGS, STREAM_SETTINGS

from speed.case import Case, SettingSearch
from speed.limits import Cost, Shape
from speed.results import Result

PROMPT_LEN, OUTPUT_LEN, LONG_PROMPT_LEN = 512, 64, 2048
STREAMS, STREAM_PROMPT_LEN = 8, 32
CONTEXT, CHUNKS = 512, 6
MIB = 2**20


def measure_prefill_and_decode(case: Case, rows: Collection[str]) -> list[Result]:
    """One run of each engine gives both phases."""
    results = {row: case.create_result(row) for row in rows}
    phases = [row for row in rows if row != "transformers"]
    llama = prepare_llama_cpp(case, PROMPT_LEN, 1, phases)
    torch = prepare_transformers(case.ours.directory, case.ours.threads) if "transformers" in rows else None
    reports = []
    for _ in case.iterate_rounds(*rows):
        theirs = llama.run() if phases else {}
        reports.append(case.ours.bench(PROMPT_LEN, OUTPUT_LEN))
        theirs |= torch.run() if torch else {}
        for row, result in results.items():
            result.add(reports[-1]["decode_tok_s" if row == "decode" else "prefill_tok_s"], theirs[row])

    largest = max(reports, key=lambda report: report["peak_rss_mib"] or 0)
    for row, result in results.items():
        result.details["setting"] = (torch if torch and row == "transformers" else llama).get_best_setting(row)
        if row == "decode":
            result.cost = get_decode_cost(case, largest, PROMPT_LEN, 1)
            result.details |= {name: largest[name] for name in ("peak_rss_mib", "weights_mib", "peak_cache_mib")}
        else:
            result.cost = Cost(
                largest["weights_mib"] * MIB / PROMPT_LEN,
                Shape.from_directory(case.ours.directory).count_prefill_macs(PROMPT_LEN),
            )
    return list(results.values())


def measure_streams(case: Case, _: Collection[str]) -> list[Result]:
    return [measure_decode(case, "streams", STREAM_PROMPT_LEN, STREAMS)]


def measure_deep(case: Case, _: Collection[str]) -> list[Result]:
    return [measure_decode(case, "deep", LONG_PROMPT_LEN, 1)]


def measure_decode(case: Case, row: str, prompt: int, streams: int) -> Result:
    result, llama = case.create_result(row), prepare_llama_cpp(case, prompt, streams, ["decode"])
    for _ in case.iterate_rounds(row):
        theirs = llama.run()["decode"]
        report = case.ours.bench(prompt, OUTPUT_LEN, streams)
        result.add(report["decode_tok_s"], theirs)
    result.cost = get_decode_cost(case, report, prompt, streams)
    result.details["setting"] = llama.get_best_setting("decode")
    return result


def get_decode_cost(case: Case, report: Any, prompt: int, streams: int) -> Cost:
    """A step reads every weight, since both models use their embeddings for the logits too."""
    return Cost(
        report["weights_mib"] * MIB / streams,
        Shape.from_directory(case.ours.directory).count_decode_macs(prompt + OUTPUT_LEN / 2),
    )


def measure_perplexity(case: Case, _: Collection[str]) -> list[Result]:
    result, work = case.create_result("perplexity"), (case.text, CONTEXT, CHUNKS)
    result.add(case.ours.measure_perplexity(*work), case.peer.measure_perplexity(case.gguf, *work))
    peer_size = case.peer.get_tensor_bytes(case.gguf) / MIB
    result.details = {"weights_mib": case.engine_info["weights_mib"], "their_weights_mib": peer_size}
    return [result]


def prepare_llama_cpp(case: Case, prompt: int, streams: int, phases: list[str]) -> SettingSearch:
    def measure_speeds(setting: str) -> dict[str, float]:
        return case.peer.measure_speed(case.gguf, setting, prompt, OUTPUT_LEN, streams, warm_up="prefill" in phases)

    return SettingSearch(measure_speeds, STREAM_SETTINGS if streams > 1 else BENCH_SETTINGS, phases)


# transformers is not quantized here, so one pair of loaded models serves every precision.
@functools.lru_cache(maxsize=1)
def prepare_transformers(directory: Path, threads: int) -> SettingSearch:
    # Imported lazily, since it takes seconds and no other row needs them.
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)

    def time_prefill(model: Any) -> float:
        tokens = torch.randint(model.config.vocab_size, (1, PROMPT_LEN))
        start = time.perf_counter()
        with torch.inference_mode():
            model(tokens, logits_to_keep=1)
        return time.perf_counter() - start

    dtypes = {"bf16": torch.bfloat16, "f32": torch.float32}
    models = {name: AutoModelForCausalLM.from_pretrained(directory, dtype=dtype) for name, dtype in dtypes.items()}
    for model in models.values():
        time_prefill(model)
    return SettingSearch(
        lambda name: {"transformers": PROMPT_LEN / time_prefill(models[name])}, models, ["transformers"]
    )
