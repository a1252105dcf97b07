"""Never run. mypy checks that callers see these types, and rejects the marked lines."""

from pathlib import Path

from typing_extensions import assert_type

import metainfer
from metainfer.results import Chunk, Completion, LearnEnding, Victory


async def check_calls(messages: list[dict[str, str]]) -> None:
    engine = await metainfer.Engine.aload(Path("model"), precision="int8")
    assert_type(engine.chat(messages, max_tokens=64, temperature=0), Completion)
    assert_type(await engine.achat(messages, stop=["\n"]), Completion)
    async for chunk in engine.astream(messages):
        assert_type(chunk, Chunk)
    workspace = metainfer.Workspace.join("remote", "directory", machine_id="1")
    assert_type(await workspace.alist(), list[str])
    assert_type(await metainfer.Race(workspace, "model").awinner(), Victory | None)
    assert_type(metainfer.learn(workspace, "model", implement=lambda brief: {"recipe": brief.known[0]}), LearnEnding)

    metainfer.Engine("model", precision="int3")  # type: ignore[arg-type]
    engine.chat(messages, maxTokens=64)  # type: ignore[call-arg]
    await engine.achat(messages, max_tokens="64")  # type: ignore[arg-type]
