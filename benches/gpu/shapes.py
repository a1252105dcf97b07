"""The shapes of the measured models, and the sizes of the workloads."""

import dataclasses
from typing import Any

import torch
import transformers

PROMPT_LENGTH = 2048
LONG_PROMPT_LENGTH = 16384
STREAM_COUNT = 32
# The prompts of all streams together are shorter than PROMPT_LENGTH, so a profile tells the two prefills apart.
STREAM_PROMPT_LENGTH = 48
DECODE_TOKEN_COUNT = 256

# Quantized sizes are nominal: a few small matrices keep more bits.
BYTES_PER_WEIGHT = {"f32": 4, "bf16": 2, "f16": 2, "int8": 34 / 32, "int4": 18 / 32}


@dataclasses.dataclass(frozen=True)
class Shape:
    model_type: str
    sizes: dict[str, Any]
    # At 4, top-p keeps a few tokens, as for a trained model. At 1 it keeps tens of thousands.
    logit_deviation: float = 4.0

    def create_config(self) -> Any:
        constants = dict(max_position_embeddings=32768, bos_token_id=256, eos_token_id=258, tie_word_embeddings=False)
        return transformers.CONFIG_MAPPING[self.model_type](**self.sizes, **constants, dtype="bfloat16")

    def create_model(self, device: str) -> Any:
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(self.create_config(), dtype=torch.bfloat16).eval()

    def list_tensors(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.create_model("meta").state_dict().items()}

    def count_step_weights(self) -> float:
        """The weights that decoding one token reads: no embedding table, and only the selected experts."""
        expert_share = self.sizes.get("num_experts_per_tok", 1) / self.sizes.get("num_experts", 1)
        tensors = {name: size for name, size in self.list_tensors().items() if "embed_tokens" not in name}
        return float(sum(size.numel() * (expert_share if ".experts." in name else 1) for name, size in tensors.items()))


QWEN2_7B = dict(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
# Qwen3.6-27B with 16 of its 64 layers.
HYBRID = dict(
    vocab_size=248320,
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=16,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
# Qwen3-30B-A3B with 8 of its 48 layers.
MOE = dict(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
SHAPES = {
    "7b": Shape("qwen2", QWEN2_7B),
    # Errors in log-probabilities grow with the logits, and the tolerance is absolute.
    "7b-2-layers": Shape("qwen2", QWEN2_7B | {"num_hidden_layers": 2}, logit_deviation=1.0),
    "hybrid": Shape("qwen3_5_text", HYBRID),
    "moe": Shape("qwen3_moe", MOE),
}
TINY_LIMITS = dict(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=96,
    moe_intermediate_size=32,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_experts=16,
)


def get_shape(name: str, is_tiny: bool) -> Shape:
    shape = SHAPES[name]
    if not is_tiny:
        return shape
    sizes = {key: min(value, TINY_LIMITS.get(key, value)) for key, value in shape.sizes.items()}
    return dataclasses.replace(shape, sizes=sizes)
