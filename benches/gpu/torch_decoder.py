"""Qwen2 in torch.compile, cuBLAS and fused attention, replayed as a CUDA graph.

It omits sampling and HTTP, so it is an upper bound on what a torch server does with these kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .shapes import Shape


def apply_norm(hidden: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, 1e-6)


def project_qkv(hidden: Tensor, norm: Tensor, qkv: Tensor, bias: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
    head_size = rotation.shape[-1]
    head_count = hidden.shape[-1] // head_size
    fused = functional.linear(apply_norm(hidden, norm), qkv, bias).unflatten(-1, (-1, head_size))
    value_start = (fused.shape[2] + head_count) // 2
    rotated, value = fused[:, :, :value_start], fused[:, :, value_start:]
    first_half, second_half = rotated.chunk(2, -1)
    rotated = rotated * rotation[0] + torch.cat([-second_half, first_half], -1) * rotation[1]
    return rotated[:, :, :head_count].transpose(1, 2), rotated[:, :, head_count:].transpose(1, 2), value.transpose(1, 2)


def finish_layer(
    hidden: Tensor, attended: Tensor, output: Tensor, norm: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), output)
    gate, up = functional.linear(apply_norm(hidden, norm), gate_up).chunk(2, -1)
    return hidden + functional.linear(functional.silu(gate) * up, down)


class TorchDecoder:
    def __init__(self, shape: Shape, device: str) -> None:
        self.device = device
        self.hidden_size = hidden_size = shape.sizes["hidden_size"]
        self.head_size = hidden_size // shape.sizes["num_attention_heads"]
        self.kv_head_count = shape.sizes["num_key_value_heads"]
        qkv_size, inner_size = hidden_size + 2 * self.kv_head_count * self.head_size, shape.sizes["intermediate_size"]
        sizes = [
            (qkv_size, hidden_size),
            (qkv_size,),
            (hidden_size, hidden_size),
            (2 * inner_size, hidden_size),
            (hidden_size, inner_size),
        ]
        self.layers = [[self.create_random(*size) for size in sizes] for _ in range(shape.sizes["num_hidden_layers"])]
        self.norm = self.create_random(hidden_size) + 1
        self.head = self.create_random(shape.sizes["vocab_size"], hidden_size)
        self.project_qkv = torch.compile(project_qkv, dynamic=False, disable=device == "cpu")
        self.finish_layer = torch.compile(finish_layer, dynamic=False, disable=device == "cpu")
        # A graph holds only addresses, so the tensors that its step refers to must stay alive.
        self.captured_steps: list[Callable[[], Tensor]] = []

    def create_random(self, *size: int, deviation: float = 0.02) -> Tensor:
        return torch.empty(size, device=self.device, dtype=torch.bfloat16).normal_(0, deviation)

    def prepare_step(self, batch_size: int, token_count: int, context_length: int) -> Callable[[], object]:
        """Compiles and captures one step, and returns the function that runs it."""
        embedded = self.create_random(batch_size, token_count, self.hidden_size)
        rotation = self.create_random(2, 1, token_count, 1, self.head_size, deviation=0.7)
        cache_size = (2, batch_size, self.kv_head_count, context_length, self.head_size)
        caches = [self.create_random(*cache_size, deviation=1) for _ in self.layers]

        def run_step() -> Tensor:
            hidden = embedded
            for (qkv, bias, output, gate_up, down), (keys, values) in zip(self.layers, caches, strict=True):
                query, key, value = self.project_qkv(hidden, self.norm, qkv, bias, rotation)
                keys[:, :, -token_count:], values[:, :, -token_count:] = key, value
                attended = functional.scaled_dot_product_attention(
                    query, keys, values, is_causal=token_count > 1, enable_gqa=True
                )
                hidden = self.finish_layer(hidden, attended, output, self.norm, gate_up, down)
            return functional.linear(apply_norm(hidden[:, -1], self.norm), self.head).argmax(-1)

        if self.device == "cpu":
            return run_step
        # Compilation, autotuning and the libraries' workspaces must be done on this stream before its capture.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run_step()
            run_step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            run_step()
        self.captured_steps.append(run_step)
        replay: Callable[[], object] = graph.replay
        return replay
