import array
import asyncio
import json
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ENDLESS, FIXTURES, HELLO, SHORT, TINY, assert_raises, wait_until, wait_until_idle

import metainfer
from metainfer._channel import call
from metainfer._jobs import job


def test_completions_match_transformers():
    recorded = json.loads((FIXTURES / "references/llama.json").read_text())
    with metainfer.Engine(TINY, precision="f32", threads=1) as engine:
        assert (engine.info.path, engine.info.precision) == (TINY, "f32")
        for prompt, steps in zip(recorded["prompts"], recorded["cases"][0]["answers"], strict=True):
            completion = engine.complete(prompt, **SHORT | {"max_tokens": len(steps)}, logprobs=2)
            assert [token.id for token in completion.tokens] == [step[0][0] for step in steps]
            second_logprobs = [token.top[1].logprob for token in completion.tokens]
            assert second_logprobs == pytest.approx([step[1][1] for step in steps], abs=1e-3)


def test_streamed_and_non_streamed_completions_match_sync_and_async(engine):
    async def run_async():
        return await engine.achat(HELLO, **SHORT), [chunk async for chunk in engine.astream(HELLO, **SHORT)]

    completion = engine.chat(HELLO, **SHORT)
    assert (completion.finish.reason, completion.finish.usage.completion_tokens) == ("length", 12)
    awaited_completion, streamed = asyncio.run(run_async())
    assert awaited_completion.tokens == completion.tokens
    for chunks in (streamed, list(engine.stream(HELLO, **SHORT))):
        assert "".join(chunk.text for chunk in chunks) == completion.text
        assert [chunk.finish is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]


def test_tokenization_round_trips_and_accepts_any_sequence_of_ids(engine):
    ids = engine.tokenize("你好 🦀\0")
    assert engine.detokenize(ids).endswith("你好 🦀\0")
    assert engine.detokenize(array.array("I", ids)) == asyncio.run(engine.adetokenize(tuple(ids)))
    forced = next(engine.stream(prompt=range(5), max_tokens=1, logit_bias={ids[-1]: 100}, seed=2**64 - 1))
    assert forced.text == "\0"


def test_unpaired_surrogate_in_message_becomes_replacement_character(engine):
    actual, expected = (engine.chat([{"role": "user", "content": text}], **SHORT) for text in ("a\ud83d", "a\ufffd"))
    assert actual.tokens == expected.tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_token": 3}, "max_token"),
        ({"max_tokens": "3"}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": "\ud800"}, "stop"),
        ({"stop": b"bytes"}, "stop"),
        ({"seed": 10**400}, "seed"),
        ({"template_variables": json.loads('{"a":' * 200 + "1" + "}" * 200)}, "template_variables"),
    ],
)
def test_invalid_option_is_rejected_by_name(engine, options, cause):
    for attempt in (lambda: engine.chat(HELLO, **options), lambda: next(engine.stream(HELLO, **options))):
        with pytest.raises(metainfer.InvalidRequestError, match=cause) as caught:
            attempt()
        assert caught.value.status == 400


def test_error_class_code_and_status_survive_pickling(tmp_path):
    with pytest.raises(metainfer.ModelError) as missing:
        metainfer.Engine(tmp_path / "nothing")
    copy = pickle.loads(pickle.dumps(missing.value))
    assert (type(copy), copy.code, copy.status) == (metainfer.ModelError, "model_not_found", 404)
    assert str(tmp_path / "nothing") in str(copy)
    with metainfer.Engine(TINY, max_seq=32) as engine, assert_raises(ValueError, "context_length_exceeded", 400, "32"):
        engine.complete([1] * 40)


def test_full_queue_raises_busy_error(long_model):
    engine = metainfer.Engine(long_model, threads=1, max_batch=1, max_queue=0)
    with engine, engine.stream(HELLO, **ENDLESS) as stream:
        next(stream)
        with assert_raises(metainfer.BusyError, "queue_full", 429):
            engine.chat(HELLO, **SHORT)


def test_panic_becomes_exception_and_engine_stays_usable(engine):
    for panic in (lambda: call("test.panic", None), lambda: job("test.panic", None).run()):
        with assert_raises(metainfer.InternalError, "panic", 500):
            panic()
    assert len(engine.chat(HELLO, **SHORT).tokens) == 12


def test_loading_reports_progress_and_its_warnings_reach_logging(caplog):
    steps = []
    metainfer.Engine(TINY, max_seq=5000, on_progress=steps.append).close()
    assert steps[-1].event == "weights" and steps[-1].data["done"] == steps[-1].data["total"]
    warning = "max_seq is lowered from 5000 to the model's own limit of 1024 tokens"
    assert ("metainfer", logging.WARNING, warning) in caplog.record_tuples


def test_threads_are_batched_and_closing_fails_their_calls(engine):
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(engine.chat, HELLO, **ENDLESS) for _ in range(8)]
        try:
            wait_until(lambda: engine.stats().running == 8)
        finally:
            engine.close()
    errors = [future.exception() for future in calls]
    assert [(type(error), error.code) for error in errors] == [(metainfer.ClosedError, "closed")] * 8


def test_threads_and_tasks_each_get_their_own_completion(engine):
    prompts = [f"Prompt number {number}" for number in range(8)]
    expected = [engine.complete(prompt, **SHORT).tokens for prompt in prompts]
    assert len(set(map(str, expected))) > 1

    async def complete_all():
        completions = await asyncio.gather(*(engine.acomplete(prompt, **SHORT) for prompt in prompts))
        return [completion.tokens for completion in completions]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: engine.complete(prompt, **SHORT).tokens, prompts)) == expected
        # Each of these has an event loop of its own.
        assert list(pool.map(asyncio.run, [complete_all(), complete_all()])) == [expected, expected]


def test_tasks_are_batched_and_cancelling_them_frees_the_engine(engine):
    async def main():
        tasks = [asyncio.create_task(engine.achat(HELLO, **ENDLESS)) for _ in range(8)]
        await asyncio.to_thread(wait_until, lambda: engine.stats().running == 8)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return tasks

    assert all(task.cancelled() for task in asyncio.run(main()))
    wait_until_idle(engine)


def test_dropping_or_closing_a_stream_cancels_it(engine):
    for _ in engine.stream(HELLO, **ENDLESS):
        assert engine.stats().running == 1
        break
    wait_until_idle(engine)

    with engine.stream(HELLO, **ENDLESS) as stream:
        next(stream)
    wait_until_idle(engine)
    assert list(stream) == []

    with ThreadPoolExecutor() as pool, engine.stream(HELLO, **ENDLESS) as stream:
        next(stream)
        reader = pool.submit(list, stream)
        wait_until(reader.running)
    assert all(chunk.finish is None for chunk in reader.result())
    wait_until_idle(engine)


def test_dropping_or_closing_an_async_stream_cancels_it(engine):
    async def read(stream):
        return [chunk async for chunk in stream]

    async def main():
        async for _ in engine.astream(HELLO, **ENDLESS):
            break
        wait_until_idle(engine)

        stream = engine.astream(HELLO, **ENDLESS)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(read(stream), 0.05)
        wait_until_idle(engine)

        async with engine.astream(HELLO, **ENDLESS) as stream:
            await anext(stream)
            reader = asyncio.create_task(read(stream))
            await asyncio.sleep(0)
        assert all(chunk.finish is None for chunk in await reader)
        wait_until_idle(engine)

    asyncio.run(main())


def test_closed_engine_raises_closed_error():
    async def use():
        async with await metainfer.Engine.aload(TINY) as engine:
            assert not engine.closed
        return engine

    engine = asyncio.run(use())
    engine.close()
    assert engine.closed
    for attempt in (engine.stats, lambda: engine.tokenize("a"), lambda: list(engine.stream(HELLO))):
        with pytest.raises(metainfer.ClosedError, match="closed"):
            attempt()


def test_bench_reports_decode_speed(engine):
    assert engine.bench(prompt=8, generate=4).decode_tok_s > 0


def test_tiers_and_plans_accept_hypothetical_gpus(tmp_path):
    assert metainfer.choose_tier(memory_mib=24564).quantization == "int8"
    hypothetical = metainfer.detect_gpus(memory_mib=[24564, 24564])
    assert [gpu.memory.total_mib for gpu in hypothetical.cards] == [24564, 24564]
    detected = asyncio.run(metainfer.adetect_gpus())
    assert bool(detected.cards) != bool(detected.absence)
    plan = metainfer.Engine.plan(TINY, memory_mib=24564, precision="f16")
    assert (plan.fits, plan.precision, plan.cards) == (True, "f16", [0])
    report = metainfer.gpu_report(memory_mib=24564, write=tmp_path)
    assert report == json.loads((tmp_path / "tune-inference.json").read_text())


def test_perplexity_scores_the_second_half_of_each_chunk(engine):
    report = engine.perplexity("word " * 100, context=64, chunks=2)
    assert (report.chunks, report.tokens) == (2, 62) and report.perplexity > 1


def test_stream_with_a_backlog_yields_to_the_event_loop(engine):
    async def count_yields():
        chunks, count = engine.astream(HELLO, **SHORT), 0
        await anext(chunks)
        wait_until_idle(engine)
        await anext(chunks)
        while True:
            has_yielded = asyncio.Event()
            asyncio.get_running_loop().call_soon(has_yielded.set)
            if not await anext(chunks, None):
                return count
            assert has_yielded.is_set()
            count += 1

    assert asyncio.run(count_yields()) > 1
