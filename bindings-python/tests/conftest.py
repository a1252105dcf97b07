import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from support import RECORDING, ROOT, TINY, check_shape, copy_tiny_model

import metainfer
from metainfer import _values


def pytest_collection_modifyitems(items):
    # It checks the result classes that all other tests have received, so it runs last.
    items.sort(key=lambda item: item.path.name == "test_types.py")


@pytest.fixture(scope="session", autouse=True)
def checked_classes(tmp_path_factory):
    """Checks every result of every test against its declared type, and isolates the tests from the user's workspace."""
    classes, convert = set(), _values.convert

    def check_and_convert(kind, value):
        check_shape(kind, value, classes)
        return convert(kind, value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_values, "convert", check_and_convert)
        patch.setenv("METAINFER_HOME", str(tmp_path_factory.mktemp("home")))
        for name in {"METAINFER_WORKSPACE", "METAINFER_API_KEY", "PYTHON_PATH", "HF_HUB_OFFLINE"} & set(os.environ):
            patch.delenv(name)
        yield classes


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return copy_tiny_model(tmp_path_factory.mktemp("模型 s") / "long", max_position_embeddings=131_072)


@pytest.fixture
def engine(long_model):
    with metainfer.Engine(long_model, precision="f32", threads=1, max_batch=8) as engine:
        yield engine


@pytest.fixture
def config(long_model, tmp_path):
    models = {"tiny": TINY, "long": long_model, "gone": tmp_path / "gone"}
    tables = [f"[models.{name}]\npath = '{path}'\nthreads = 1\nprecision = 'f32'\n" for name, path in models.items()]
    file = tmp_path / "网关.toml"
    file.write_text('listen = "127.0.0.1:0"\ndefault_model = "tiny"\n' + "".join(tables), encoding="utf-8")
    return file


@pytest.fixture
def nomad_config(tmp_path):
    """For a machine without a provider API. The uploaded binary is a script that runs this package."""
    variables = [f"PYTHONPATH={Path(metainfer.__file__).parents[1]}", f"METAINFER_HOME={tmp_path / 'home'}"]
    command = shlex.join(["env", *variables, sys.executable, "-m", "metainfer"])
    (tmp_path / "metainfer").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (tmp_path / "gpu.toml").write_text(f"[models.tiny]\npath = '{TINY}'\nthreads = 1\n")
    file = tmp_path / "nomad.toml"
    file.write_text(
        f"""binary = "metainfer"
        server_config = "gpu.toml"
        ssh_key = "user"
        remote_dir = '{tmp_path / "up"}'
        up_args = ["--port", "0", "--allow-cpu"]
        """
    )
    return file


@pytest.fixture
def remote(tmp_path):
    return metainfer.init(tmp_path / "知识 库.git").remote


@pytest.fixture
def workspace(remote, tmp_path):
    return metainfer.Workspace.join(remote, tmp_path / "工作 区", machine_id="1")


@pytest.fixture
def peer(remote, tmp_path):
    """The workspace of a second machine."""
    return metainfer.Workspace.join(remote, tmp_path / "peer", machine_id="2")


@pytest.fixture(scope="session")
def uncovered(tmp_path_factory):
    """The tiny Llama under a model type that no recipe covers, with its reference and a recipe that covers it."""

    class UncoveredModel:
        directory = tmp_path_factory.mktemp("wombat")
        model = copy_tiny_model(directory / "model", model_type="wombat")
        reference = directory / "reference.json"
        recipe = next((ROOT / "notebooks-cn").rglob("llama.toml")).read_text().replace('"llama"', '"wombat"')

    UncoveredModel.reference.write_text(RECORDING.read_text().replace('"llama"', '"wombat"'))
    return UncoveredModel


@pytest.fixture
def tune_options(tmp_path):
    """The model and the options for quick rounds."""
    (tmp_path / "workload.jsonl").write_text(json.dumps({"prompt": "Once upon a time", "max_tokens": 4}))
    return {"model": TINY, "workload": tmp_path / "workload.jsonl", "engine": {"threads": 1}}
