"""Runs transformers for MetaInfer: each line of stdin names an operation, and gets one line of JSON in reply.

Code that comes with a model is never run.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

Step = list[tuple[int, float]]


def describe(directory: str) -> dict[str, Any]:
    """The config as its class reads it, with every default filled in."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    # Classes use different names for this, but all support the standard attribute.
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return {"config": values, "positions": positions if isinstance(positions, int) and positions > 0 else None}


def upcast_on_use(model: Any) -> None:
    """Keeps the weights as they are stored, and turns each into f32 only while it is read."""
    import torch
    from torch.nn.utils import parametrize

    upcast = type("Widen", (torch.nn.Module,), {"forward": lambda _, weight: weight.float()})
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, upcast(), unsafe=True)


def load(directory: str, fits_f32: bool) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    is_wrapper = "text_config" in config.sub_configs and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    cls: Any = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    model, report = cls.from_pretrained(
        directory,
        dtype=torch.float32 if fits_f32 else "auto",
        # The fused kernels leave out soft caps.
        attn_implementation="eager",
        trust_remote_code=False,
        local_files_only=True,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {', '.join(missing[:3])}, which transformers would fill at random")
    if not fits_f32:
        upcast_on_use(model)
    return model.eval()


def generate_greedy(model: Any, prompt: list[int], steps: int, top: int) -> list[Step]:
    import torch

    accepted = inspect.signature(model.forward).parameters
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
    # The parameter name varies by release, and a wrong one is ignored. With neither, each step recomputes all tokens.
    cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), "")
    tokens, cache = list(prompt), None
    result: list[Step] = []
    for _ in range(steps):
        known: dict[str, Any] = {} if cache is None else {cache_name: cache}
        with torch.no_grad():
            output = model(torch.tensor([tokens[-1:] if known else tokens]), use_cache=True, **known, **last_only)
        cache = getattr(output, cache_name, None)
        logprobs = output.logits[0, -1].double().log_softmax(-1)
        if logprobs.isnan().any():
            raise ValueError("the model computes NaN; its weights may be damaged")
        values, ids = logprobs.topk(min(top, len(logprobs)))
        result.append([(token, round(value, 6)) for token, value in zip(ids.tolist(), values.tolist(), strict=True)])
        tokens.append(result[-1][0][0])
    return result


def greedy(directory: str, fits_f32: bool, prompts: list[list[int]], steps: int, top: int) -> list[list[Step]]:
    """For each prompt and each greedy step after it, the most likely tokens with their log-probabilities."""
    model = load(directory, fits_f32)
    proxy_models = importlib.import_module("proxy_models")
    with (
        proxy_models.single_threaded()
        if model.num_parameters() <= proxy_models.MAX_PARAMETERS
        else contextlib.nullcontext()
    ):
        return [generate_greedy(model, prompt, steps, top) for prompt in prompts]


def start() -> tuple[str, dict[str, Callable[..., Any]]]:
    import transformers

    version = str(transformers.__version__)
    if int(version.split(".")[0]) < 5:
        raise ImportError(f"it has transformers {version}")
    # Both load now, so that a broken install shows at once and this directory can be deleted.
    importlib.import_module("torch")
    proxy_models = importlib.import_module("proxy_models")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return version, {**proxy_models.OPERATIONS, "describe": describe, "greedy": greedy}


def send(replies: TextIO, **reply: Any) -> None:
    print(json.dumps(reply, allow_nan=False), file=replies, flush=True)


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def main() -> None:
    # Libraries print to stdout, so replies use a duplicate descriptor and stdout is redirected to the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(file=replies)
    try:
        version, operations = start()
    except Exception as error:
        return send(replies, error=format_error(error))
    send(replies, result=version)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            send(replies, result=operations[request["operation"]](**request["arguments"]))
        except Exception as error:
            send(replies, error=format_error(error))
        if request["operation"] == "greedy":
            # A model's modules refer to one another, so only the collector frees them.
            gc.collect()


if __name__ == "__main__":
    main()
