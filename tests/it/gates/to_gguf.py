"""`to_gguf.py MODEL OUT`: a Llama model with a byte-level tokenizer in the GGUF format, at f32."""

import json
import sys
from pathlib import Path

import gguf

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).parents[4] / "examples/candidate"))
from model import read_weights  # noqa: E402

directory = Path(sys.argv[1])
config, tokenizer, settings = (
    json.loads((directory / f"{name}.json").read_text("utf-8")) for name in ("config", "tokenizer", "tokenizer_config")
)
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

out = gguf.GGUFWriter(sys.argv[2], "llama")
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_block_count(config["num_hidden_layers"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_head_count(heads["q_proj"])
out.add_head_count_kv(heads["k_proj"])
out.add_layer_norm_rms_eps(config["rms_norm_eps"])
out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
for token in tokenizer["added_tokens"]:
    texts[token["id"]], kinds[token["id"]] = token["content"], gguf.TokenType.CONTROL
numbers = range(config["vocab_size"])
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list([texts.get(number, f"[PAD{number}]") for number in numbers])
out.add_token_types([kinds.get(number, gguf.TokenType.UNUSED) for number in numbers])
# llama.cpp refuses a tokenizer with no merges, so it gets one that never applies.
merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
out.add_token_merges(merges or ["Ā Ā"])
out.add_bos_token_id(config["bos_token_id"])
out.add_eos_token_id(config["eos_token_id"])
out.add_add_bos_token(False)
out.add_chat_template(settings.get("chat_template") or (directory / "chat_template.jinja").read_text("utf-8"))

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weight in read_weights(directory).items():
    # llama.cpp rotates neighbouring elements of a head, and transformers its two halves.
    if count := heads.get(name.split(".")[-2]):
        weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
