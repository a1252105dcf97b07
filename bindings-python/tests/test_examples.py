import json
import re
import signal
import urllib.request

import openai
import pytest
from support import ENDLESS, HELLO, ROOT, SHORT, get_stdout, spawn_python, wait_for_exit, wait_until

import metainfer


def test_fastapi_example_serves_the_openai_client(long_model):
    with metainfer.Engine(long_model) as engine:
        expected = engine.chat(HELLO, **SHORT).text
    with spawn_python(ROOT / "examples/fastapi_server.py", long_model, "--port", 0) as process:
        url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))

        def get_running_count():
            with urllib.request.urlopen(f"{url}/v1/health") as reply:
                return json.load(reply)["running"]

        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            create, chat = client.chat.completions.create, {"model": client.models.list().data[0].id, "messages": HELLO}
            assert create(**chat, extra_body=SHORT).choices[0].message.content == expected
            chunks = create(**chat, stream=True, extra_body=SHORT)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            with pytest.raises(openai.BadRequestError, match="temperature"):
                create(**chat, stream=True, temperature=-1)

            # A client that disconnects frees the engine, with or without a stream.
            with create(**chat, stream=True, extra_body=ENDLESS):
                wait_until(lambda: get_running_count() == 1)
            wait_until(lambda: get_running_count() == 0)
            with pytest.raises(openai.APITimeoutError):
                create(**chat, extra_body=ENDLESS, timeout=0.3)
            wait_until(lambda: get_running_count() == 0)

        process.send_signal(signal.SIGINT)
        status, _, errors = wait_for_exit(process)
        assert status == 0 and "Traceback" not in errors, errors


def test_join_race_example_wins(remote, workspace, uncovered, tmp_path):
    (tmp_path / "recipe.toml").write_text(uncovered.recipe)
    arguments = [remote, tmp_path / "mine", "gpu-7", uncovered.model, "--reference", uncovered.reference]
    arguments += ["--recipe", tmp_path / "recipe.toml"]
    assert get_stdout(spawn_python(ROOT / "examples/join_race.py", *arguments)).startswith("won after 2 rounds\n")
    assert metainfer.Race(workspace, uncovered.model).winner().machine == "gpu-7"
