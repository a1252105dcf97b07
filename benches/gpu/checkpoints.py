"""Writes random bf16 checkpoints, without ever holding a whole model in memory."""

import json
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from serving import TINY_MODELS

from .shapes import Shape

# Writes to one file are serialized by its lock, so each thread writes its own shard.
SHARD_COUNT = 8
CHUNK_ELEMENT_COUNT = 1 << 24


def get_distribution(shape: Shape, tensor_name: str) -> tuple[float, float]:
    """The mean and the standard deviation of a tensor's values."""
    if tensor_name == "lm_head.weight":
        return 0.0, shape.logit_deviation / shape.sizes["hidden_size"] ** 0.5
    # Qwen3.5 stores a norm's weight minus 1, except in linear attention.
    is_offset = shape.model_type == "qwen3_5_text" and "linear_attn" not in tensor_name
    return float(tensor_name.endswith("norm.weight") and not is_offset), 0.02


def write_shard(path: Path, shape: Shape, tensors: dict[str, torch.Size], device: str) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, size in tensors.items():
        header[name] = {"dtype": "BF16", "shape": list(size), "data_offsets": [offset, offset + 2 * size.numel()]}
        offset += 2 * size.numel()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-(len(encoded) + 8) % 64)
    buffer = torch.empty(CHUNK_ELEMENT_COUNT, dtype=torch.bfloat16, pin_memory=device != "cpu")
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name, size in tensors.items():
            for start in range(0, size.numel(), CHUNK_ELEMENT_COUNT):
                chunk = buffer[: min(CHUNK_ELEMENT_COUNT, size.numel() - start)]
                values = torch.empty(len(chunk), dtype=torch.bfloat16, device=device)
                chunk.copy_(values.normal_(*get_distribution(shape, name)))
                file.write(chunk.view(torch.uint8).numpy().data)
        # Otherwise writeback to a disk would run during the measurements.
        file.flush()
        os.fsync(file.fileno())


def write_checkpoint(shape: Shape, directory: Path, device: str) -> None:
    """Generates the values on the torch `device`. The tokenizer has 259 tokens, and other ids decode to no text."""
    shape.create_config().save_pretrained(directory)
    for path in TINY_MODELS.glob("qwen2/tokenizer*.json"):
        shutil.copy(path, directory)
    shards: dict[str, dict[str, torch.Size]] = {
        f"model-{index + 1:05}-of-{SHARD_COUNT:05}.safetensors": {} for index in range(SHARD_COUNT)
    }
    for name, size in sorted(shape.list_tensors().items(), key=lambda item: -item[1].numel()):
        min(shards.values(), key=lambda shard: sum(other.numel() for other in shard.values()))[name] = size
    with ThreadPoolExecutor(SHARD_COUNT) as pool:
        list(pool.map(lambda file_name: write_shard(directory / file_name, shape, shards[file_name], device), shards))
    weight_map = {name: file_name for file_name, tensors in shards.items() for name in tensors}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
