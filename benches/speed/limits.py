"""The machine's peak bandwidth and arithmetic rate, and the resulting roofline for a model."""

import json
import os
import platform
from dataclasses import astuple, dataclass
from pathlib import Path

from peer import run


@dataclass(frozen=True)
class Cost:
    """The minimum work per token."""

    bytes: float
    multiplications: float


@dataclass(frozen=True)
class Limits:
    """Bytes read and multiply-accumulates (MACs) per second, on all threads."""

    read: float = 0
    bf16: float = 0
    int8: float = 0

    @staticmethod
    def measure(work_directory: Path, threads: int) -> "Limits":
        source, program = Path(__file__).with_suffix(".c"), work_directory / "limits"
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        run(os.environ.get("CC", "cc"), "-O2", native, "-pthread", source, "-o", program)
        return Limits(**json.loads(run(program, threads).stdout))

    def merge(self, other: "Limits") -> "Limits":
        return Limits(*map(max, astuple(self), astuple(other)))

    def get_max_token_rate(self, cost: Cost, precision: str) -> float:
        # int4 weights are widened to 8 bits for their products.
        arithmetic = self.bf16 if precision == "bf16" else self.int8
        return min(self.read / cost.bytes, arithmetic / cost.multiplications)


@dataclass(frozen=True)
class Shape:
    """A dense model's MACs per token: in the layers, in the LM head, and per attended token."""

    layers: int
    logits: int
    attention: int

    @staticmethod
    def from_directory(directory: Path) -> "Shape":
        config = json.loads((directory / "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        layer = hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
        return Shape(layers * layer, hidden * config["vocab_size"], layers * 2 * hidden)

    def count_prefill_macs(self, tokens: int) -> float:
        """The mean per prompt token."""
        return self.layers + self.attention * (tokens + 1) / 2 + self.logits / tokens

    def count_decode_macs(self, depth: float) -> float:
        return self.layers + self.attention * depth + self.logits
