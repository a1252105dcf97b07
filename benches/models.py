"""The models that are measured."""

import functools
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

NAMES = {"smollm2": "SmolLM2-135M", "qwen-0.5b": "Qwen2.5-0.5B shape"}
# The perplexity and speculation rows are meaningless with random weights.
TRAINED = {"smollm2"}


@functools.cache
def ensure_model(name: str, work_directory: Path) -> Path:
    """Returns the model's directory, downloading or generating it on first use."""
    patterns = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    smollm2 = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
    if name == "smollm2":
        return smollm2
    directory = work_directory / name
    if not directory.exists():
        # Imported lazily, since it takes seconds and only the first run needs them.
        import torch
        from transformers import AutoModelForCausalLM, Qwen2Config

        config = Qwen2Config(
            vocab_size=151936,
            hidden_size=896,
            intermediate_size=4864,
            num_hidden_layers=24,
            num_attention_heads=14,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            bos_token_id=1,
            eos_token_id=2,
        )
        partial = work_directory / "partial"
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(partial)
        # Both engines require a tokenizer, and any that fits the vocabulary suffices for timing.
        for file in smollm2.glob("tokenizer*.json"):
            shutil.copyfile(file, partial / file.name)
        partial.rename(directory)
    return directory
