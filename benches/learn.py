"""Learns tiny random checkpoints from the six recipes that were not learned, then serves a second checkpoint of each
architecture, with other sizes and constants, and compares it with transformers. Prints a Markdown table.
See docs/development/validation.md."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from launcher import RELEASE_PROGRAM, ROOT, LoadError, launch_server
from serving import TINY_MODELS, TOLERANCE, compute_errors, create_transformers_reference

ARCHITECTURES = [
    *("bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt_neox", "gptj", "granite", "mistral"),
    *("mixtral", "olmo2", "opt", "phi", "phi3", "qwen2_moe", "qwen3_next", "smollm3", "stablelm", "starcoder2"),
]
SEED_RECIPES = "llama,qwen2,qwen3,qwen3_moe,qwen3_5,qwen3_5_moe"
# Trained models that are small enough for a shipped recipe to be checked on.
TRAINED = {"gpt_neox": "EleutherAI/pythia-70m"}
NOTES = ROOT / "notebooks-cn/02_model_specifics"

# Each key's value in the checkpoint that is learned and in the one that is served. A class takes those that it has.
VALUES: dict[str, tuple[Any, Any]] = {
    "vocab_size": (288, 300),
    "hidden_size": (128, 240),
    "intermediate_size": (176, 100),
    "num_hidden_layers": (6, 7),
    "num_attention_heads": (4, 6),
    "num_key_value_heads": (2, 3),
    "head_dim": (32, 24),
    "max_position_embeddings": (1024, 700),
    "original_max_position_embeddings": (1024, 700),
    "sliding_window": (24, 57),
    "window_size": (24, 57),
    "attention_types": ([[["global", "local"], 3]], [[["local"], 2], [["global"], 5]]),
    "ffn_dim": (176, 100),
    "ffn_hidden_size": (176, 100),
    "word_embed_proj_dim": (128, 240),
    "rotary_dim": (16, 12),
    "no_rope_layer_interval": (4, 3),
    "num_experts": (7, 5),
    "num_local_experts": (7, 5),
    "n_routed_experts": (7, 5),
    "n_shared_experts": (1, 2),
    "num_experts_per_tok": (3, 2),
    "moe_intermediate_size": (96, 44),
    "shared_expert_intermediate_size": (160, 52),
    "linear_num_key_heads": (5, 2),
    "linear_num_value_heads": (10, 6),
    "linear_key_head_dim": (48, 20),
    "linear_value_head_dim": (64, 12),
    "linear_conv_kernel_dim": (4, 3),
    "logit_scale": (0.6, 1.3),
    "layer_norm_epsilon": (0.003, 0.02),
    "norm_eps": (0.003, 0.02),
    "rms_norm_eps": (0.003, 0.02),
    "layer_norm_eps": (0.003, 0.02),
    "norm_epsilon": (0.003, 0.02),
    "query_pre_attn_scalar": (50, 13),
    "attn_logit_softcapping": (3.0, 1.9),
    "final_logit_softcapping": (7.0, 4.5),
    "embedding_multiplier": (12.0, 2.2),
    "residual_multiplier": (0.22, 0.7),
    "attention_multiplier": (0.015625, 0.31),
    "logits_scaling": (8.0, 0.8),
    "bos_token_id": (256, 256),
    "eos_token_id": (258, 258),
    "pad_token_id": (256, 256),
}
ROTARY = {"rope_theta": (20000.0, 350.0), "partial_rotary_factor": (0.5, 0.75)}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def build_rope_parameters(table: dict[str, Any], variant: int, theta_scale: float = 1.0) -> dict[str, Any]:
    """If each layer type has its own table, each gets a different `rope_theta`."""
    if "rope_theta" not in table:
        return {
            kind: build_rope_parameters(inner, variant, 1 + index) for index, (kind, inner) in enumerate(table.items())
        }
    values = table | {key: pair[variant] for key, pair in ROTARY.items() if key in table}
    return values | {"rope_theta": values["rope_theta"] * theta_scale}


def create_tiny_config(architecture: str, variant: int) -> Any:
    kind = transformers.CONFIG_MAPPING[architecture]
    if "text_config" in kind.sub_configs:
        text = create_tiny_config(kind().get_text_config().model_type, variant)
        return kind(text_config=text.to_dict(), vision_config=kind().vision_config.to_dict() | VISION)
    defaults = kind().to_dict()
    values = {kind.attribute_map.get(key, key): pair[variant] for key, pair in VALUES.items()}
    values = {key: value for key, value in values.items() if key in defaults}
    if table := defaults.get("rope_parameters"):
        values["rope_parameters"] = build_rope_parameters(table, variant)
    return kind(**values)


def save_checkpoint(architecture: str, variant: int, directory: Path) -> None:
    torch.manual_seed(variant)
    model = transformers.AutoModelForCausalLM.from_config(create_tiny_config(architecture, variant))
    # Freshly initialized weights are so close to 0 or 1 that they would hide most errors.
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.data = weight.data + noise / 4 if weight.ndim == 1 else noise * 1.4 / weight.shape[-1] ** 0.5
    model.save_pretrained(directory)
    for file in TINY_MODELS.glob("llama/tokenizer*.json"):
        shutil.copy(file, directory)


def ship_recipe(architecture: str, workspace: Path, error: float, trained: str | None) -> None:
    """Copies the winning recipe into the notes, with the checks that it passed."""
    directory = NOTES / architecture
    (directory / "recipes").mkdir(parents=True, exist_ok=True)
    [recipe] = (workspace / directory.relative_to(ROOT) / "recipes").glob("*.toml")
    shutil.copy(recipe, directory / f"recipes/{architecture}.toml")
    report = json.loads(max(workspace.glob("evolution/results/evo-???.json")).read_text())["report"]
    passed = [check for gate in report["gates"][1:] for check in gate["checks"] if check["outcome"] == "passed"]
    evidence = {
        "format": 1,
        "learned": True,
        "real_weights": trained,
        "reference": report["reference"],
        "gates": {check["name"]: check["summary"] for check in passed},
        "second_checkpoint_worst_error": round(error, 6),
    }
    (directory / "evidence.json").write_text(json.dumps(evidence, indent=2) + "\n")


def try_architecture(
    program: Path, architecture: str, work_directory: Path, variables: dict[str, str], should_ship: bool
) -> list[str]:
    learned, served = work_directory / "learned", work_directory / "served"
    save_checkpoint(architecture, 0, learned)
    save_checkpoint(architecture, 1, served)
    environment = os.environ | {"METAINFER_HOME": str(work_directory / "home")} | variables
    environment.pop("METAINFER_WORKSPACE", None)
    start = time.monotonic()
    learn: list[str | Path] = [program, "learn", learned, "--python", sys.executable, "--json"]
    result = json.loads(subprocess.run(learn, env=environment, stdout=subprocess.PIPE, check=False).stdout)
    cells = [f"`{architecture}`", result.get("outcome") or result["error"], f"{time.monotonic() - start:.0f}"]
    try:
        with launch_server(
            program, "serve", served, "--precision", "f32", env=environment, stderr=subprocess.DEVNULL
        ) as url:
            error = max(compute_errors(url, create_transformers_reference(served)))
    except LoadError:
        return [*cells, "refused"]
    if should_ship and result.get("outcome") == "won" and error <= TOLERANCE:
        if trained := TRAINED.get(architecture):
            verify: list[str | Path] = [program, "verify", trained, "--python", sys.executable]
            subprocess.run(verify, env=environment, stdout=sys.stderr, check=True)
        ship_recipe(architecture, work_directory / "home/workspace", error, trained)
    return [*cells, f"{error:.6f}" + ("" if error <= TOLERANCE else ", WRONG")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, help="model types that transformers knows")
    parser.add_argument("--metainfer", type=Path, default=RELEASE_PROGRAM)
    parser.add_argument("--ship", action="store_true", help="write each recipe that passes into notebooks-cn/")
    parser.add_argument("--all-recipes", action="store_true", help="start from every shipped recipe, as a user does")
    options = parser.parse_args()
    variables = {} if options.all_recipes else {"METAINFER_SHIPPED_RECIPES": SEED_RECIPES}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Architecture | Outcome | Seconds | Worst error on the second checkpoint |\n|---|---|---|---|")
    has_mismatch = False
    for architecture in options.architectures:
        with tempfile.TemporaryDirectory() as work_directory:
            row = try_architecture(options.metainfer, architecture, Path(work_directory), variables, options.ship)
        print(f"| {' | '.join(row)} |", flush=True)
        has_mismatch |= "WRONG" in row[-1]
    sys.exit(has_mismatch)


if __name__ == "__main__":
    main()
