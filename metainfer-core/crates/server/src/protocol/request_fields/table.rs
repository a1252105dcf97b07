//! Every request field of OpenAI, Anthropic, vLLM, SGLang and llama.cpp, and what is done with it.
//! `docs/reference/request-fields.md` is generated from this table.

use super::rule::{Rule, honor, ignore, refuse, translate};

pub const CHAT: u8 = 1;
pub(super) const COMPLETIONS: u8 = 2;
pub(super) const RESPONSES: u8 = 4;
pub(super) const MESSAGES: u8 = 8;
pub(super) const ALL_ROUTES: u8 = CHAT | COMPLETIONS | RESPONSES | MESSAGES;
const NATIVE_ROUTES: u8 = CHAT | COMPLETIONS;
const CHAT_ROUTES: u8 = CHAT | RESPONSES | MESSAGES;

pub(super) const VLLM: u8 = 1;
pub(super) const SGLANG: u8 = 2;
pub(super) const LLAMA_CPP: u8 = 4;
pub(super) const ALL_SERVERS: u8 = VLLM | SGLANG | LLAMA_CPP;
const NO_SERVER: u8 = 0;

pub(super) const RULES: &[Rule] = &[
    // The prompt.
    translate("model", ALL_ROUTES, "[Chooses the model](api.md#model-routing)"),
    translate("messages", CHAT | MESSAGES, "The [conversation](api.md#messages)").ignored_elsewhere(),
    translate("prompt", COMPLETIONS, "Text, token ids, or a list of either").ignored_elsewhere(),
    translate("input", RESPONSES, "The [conversation](api.md#responses-api)").ignored_elsewhere(),
    translate("instructions", RESPONSES, "The system message"),
    translate("system", MESSAGES, "The system message"),
    honor("suffix", COMPLETIONS, "The text after the completion, for a model with fill-in-the-middle tokens")
        .read_by(VLLM | SGLANG),
    honor("chat_template_kwargs", CHAT_ROUTES, "Variables for the chat template").ignored_elsewhere(),
    honor("documents", CHAT_ROUTES, "The template's `documents`").read_by(VLLM),
    honor("add_generation_prompt", CHAT_ROUTES, "False leaves out the start of the assistant's turn")
        .read_by(VLLM | LLAMA_CPP)
        .neutral("true")
        .ignored_elsewhere(),
    honor("continue_final_message", CHAT_ROUTES, "Continues the last message").neutral("false").ignored_elsewhere(),
    honor("add_special_tokens", CHAT_ROUTES, "True lets the tokenizer add BOS to the template's text")
        .read_by(VLLM)
        .neutral("false"),
    honor("add_special_tokens", COMPLETIONS, "False keeps the tokenizer from adding BOS").read_by(VLLM).neutral("true"),
    honor(
        "truncate_prompt_tokens",
        ALL_ROUTES,
        "Keeps this many tokens of the prompt. -1 keeps as many as leave room for `max_tokens`",
    )
    .read_by(VLLM),
    honor("truncation_side", ALL_ROUTES, "`left` keeps the last tokens, and `right` the first")
        .read_by(VLLM)
        .neutral(r#""left""#),
    honor("cache_salt", ALL_ROUTES, "The request neither reads from the prefix cache nor adds to it")
        .read_by(VLLM | SGLANG)
        .aliases(&[("extra_key", SGLANG)]),
    // Length and stopping.
    translate(
        "max_tokens",
        ALL_ROUTES,
        "By default the rest of the context in a chat, and 16 in completions. -1 is the rest of the context",
    )
    .aliases(&[("max_output_tokens", NO_SERVER), ("n_predict", LLAMA_CPP)]),
    translate("max_completion_tokens", ALL_ROUTES, "Takes precedence over `max_tokens`"),
    honor("min_tokens", ALL_ROUTES, "No end token or stop ends the completion before this many tokens")
        .read_by(VLLM | SGLANG)
        .neutral("0"),
    honor("stop", ALL_ROUTES, "A string or a list. [Ends the content](api.md#stopping), and is named in `stop_reason`"),
    translate("stop_sequences", MESSAGES, "As `stop`"),
    honor("stop_token_ids", ALL_ROUTES, "Ends the completion at one of these tokens, whose id is in `stop_reason`")
        .read_by(VLLM | SGLANG),
    honor("include_stop_str_in_output", ALL_ROUTES, "Keeps the stop string or the stop token in the text")
        .read_by(VLLM)
        .aliases(&[("no_stop_trim", SGLANG)])
        .neutral("false"),
    honor("ignore_eos", ALL_ROUTES, "Goes on past end tokens").neutral("false"),
    // Sampling.
    honor("temperature top_p min_p", ALL_ROUTES, "By default the model's own"),
    honor("top_k", ALL_ROUTES, "By default the model's own. 0 or -1 keeps all tokens"),
    honor("repetition_penalty", ALL_ROUTES, "By default the model's own. Covers the prompt and the completion")
        .read_by(VLLM | SGLANG)
        .aliases(&[("repeat_penalty", LLAMA_CPP)])
        .neutral("1"),
    honor("presence_penalty frequency_penalty", ALL_ROUTES, "As OpenAI's"),
    honor("logit_bias", ALL_ROUTES, "An object that maps token ids to biases from -100 to 100"),
    honor("allowed_token_ids", ALL_ROUTES, "Samples only from these tokens").read_by(VLLM),
    honor("seed", ALL_ROUTES, "Choice *i* of a prompt uses `seed` + *i*. -1 is random"),
    honor("n", NATIVE_ROUTES, "Choices for each prompt. Usage counts the prompt once")
        .aliases(&[("n_cmpl", LLAMA_CPP)])
        .neutral("1"),
    honor("best_of", NATIVE_ROUTES, "Refused above `n`").read_by(NO_SERVER).neutral("1"),
    // Tools, reasoning and structured output.
    translate("tools", CHAT_ROUTES, "[Tools](tools.md)"),
    translate("tool_choice parallel_tool_calls", CHAT_ROUTES, "[Tools](tools.md)").ignored_elsewhere(),
    honor("reasoning_effort", CHAT_ROUTES, "Mapped to the [nearest level](api.md#reasoning) of the template")
        .aliases(&[("reasoning.effort", SGLANG), ("output_config.effort", NO_SERVER)])
        .ignored_elsewhere(),
    honor("enable_thinking", CHAT_ROUTES, "The template's `enable_thinking`")
        .read_by(NO_SERVER)
        .aliases(&[("reasoning.enabled", NO_SERVER)])
        .ignored_elsewhere(),
    translate("thinking.type", CHAT | MESSAGES, "`disabled` turns reasoning off, and any other value on")
        .read_by(NO_SERVER),
    honor("thinking_token_budget", CHAT_ROUTES, "Closes the think block after this many tokens")
        .read_by(VLLM)
        .aliases(&[
            ("reasoning_budget_tokens", LLAMA_CPP),
            ("thinking_budget_tokens", LLAMA_CPP),
            ("thinking.budget_tokens", NO_SERVER),
        ])
        .neutral("-1"),
    honor("include_reasoning", CHAT_ROUTES, "False leaves the reasoning out of the reply")
        .read_by(VLLM)
        .neutral("true")
        .ignored_elsewhere(),
    honor("response_format", CHAT_ROUTES, "JSON, with or without a [schema](tools.md#schemas)"),
    honor("response_format", COMPLETIONS, "As in a chat").read_by(VLLM | SGLANG).neutral(r#"{}, {"type": "text"}"#),
    translate("text.format", RESPONSES, "As `response_format`"),
    translate("output_config.format output_format", MESSAGES, "As `response_format`"),
    honor("structured_outputs.json", ALL_ROUTES, "A JSON schema, as an object or as a string")
        .read_by(VLLM)
        .aliases(&[("json_schema", LLAMA_CPP), ("guided_json", NO_SERVER)]),
    honor("structured_outputs.json_object", ALL_ROUTES, "True gives a JSON object").read_by(VLLM).neutral("false"),
    honor("structured_outputs.regex", ALL_ROUTES, "The whole content matches this regular expression")
        .read_by(VLLM)
        .aliases(&[("regex", SGLANG), ("guided_regex", NO_SERVER)]),
    honor("structured_outputs.choice", ALL_ROUTES, "The content is one of these strings")
        .read_by(VLLM)
        .aliases(&[("guided_choice", NO_SERVER)]),
    // The response.
    translate("stream", ALL_ROUTES, "[Server-sent events](api.md#streams)"),
    translate("stream_options.include_usage", NATIVE_ROUTES, "Ends a stream with its usage").ignored_elsewhere(),
    honor("skip_special_tokens", ALL_ROUTES, "False writes special tokens as text")
        .read_by(VLLM | SGLANG)
        .neutral("true"),
    honor("echo", COMPLETIONS, "Puts the prompt before the completion, and with `logprobs` scores it").neutral("false"),
    honor("logprobs", NATIVE_ROUTES, "[Log probabilities](api.md#log-probabilities)").neutral("false"),
    honor("top_logprobs", CHAT, "The number of alternatives for each token").neutral("0"),
    honor("return_tokens_as_token_ids", NATIVE_ROUTES, "Writes tokens in log probabilities as `token_id:123`")
        .neutral("false"),
    // Prompts that the built-in engine cannot build.
    refuse("chat_template", CHAT_ROUTES, VLLM, "a chat template of the client's"),
    refuse("input_ids", CHAT, SGLANG, "token ids in place of `messages`"),
    refuse("prompt_embeds", COMPLETIONS, VLLM, "embeddings in place of a prompt"),
    refuse("task", CHAT_ROUTES, SGLANG, "a task token of DeepSeek"),
    refuse("session_params", NATIVE_ROUTES, SGLANG, "a stored session"),
    refuse(
        "previous_response_id conversation prompt previous_input_messages",
        RESPONSES,
        NO_SERVER,
        "stored state in place of the whole conversation in `input`",
    ),
    refuse("background", RESPONSES, NO_SERVER, "a response to be fetched later").neutral("false"),
    refuse("thread resumption container", MESSAGES, NO_SERVER, "state that the server stores"),
    refuse("compaction", MESSAGES, NO_SERVER, "a summary in place of a completion"),
    refuse("lora", ALL_ROUTES, LLAMA_CPP, "an adapter"),
    refuse("lora_path", ALL_ROUTES, SGLANG, "an adapter"),
    // Samplers and constraints that it lacks.
    refuse("use_beam_search", ALL_ROUTES, VLLM, "beam search").neutral("false"),
    refuse("length_penalty", ALL_ROUTES, VLLM, "a length penalty in beam search").neutral("1"),
    refuse("bad_words", ALL_ROUTES, VLLM, "banned words"),
    refuse("repetition_detection", ALL_ROUTES, VLLM, "a stop at repeated n-grams"),
    refuse("vllm_xargs", ALL_ROUTES, VLLM, "a logits processor's arguments").neutral("{}"),
    refuse("logits_processors", ALL_ROUTES, NO_SERVER, "a logits processor"),
    refuse("custom_logit_processor custom_params", ALL_ROUTES, SGLANG, "a logits processor").neutral("{}"),
    refuse("watermarking", ALL_ROUTES, VLLM, "a watermark").neutral("false"),
    refuse("watermark", ALL_ROUTES, SGLANG, "a watermark").neutral("false"),
    refuse("stop_regex", ALL_ROUTES, SGLANG, "a stop at a regular expression"),
    refuse("typical_p", ALL_ROUTES, LLAMA_CPP, "locally typical sampling").neutral("1"),
    refuse("top_n_sigma", ALL_ROUTES, LLAMA_CPP, "top-n-sigma sampling").neutral("-1, 0"),
    refuse("mirostat xtc_probability dry_multiplier dynatemp_range", ALL_ROUTES, LLAMA_CPP, "a sampler of llama.cpp")
        .neutral("0"),
    refuse("adaptive_target", ALL_ROUTES, LLAMA_CPP, "adaptive-p sampling").neutral("-1"),
    refuse("min_keep", ALL_ROUTES, LLAMA_CPP, "a minimum number of candidate tokens").neutral("0, 1"),
    refuse("repeat_last_n", ALL_ROUTES, LLAMA_CPP, "a window for the penalties").neutral("-1, 64"),
    refuse("samplers", ALL_ROUTES, LLAMA_CPP, "another order of samplers")
        .neutral(r#"["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]"#),
    refuse("n_indent", ALL_ROUTES, LLAMA_CPP, "a stop at a lower indentation").neutral("0"),
    refuse("t_max_predict_ms", ALL_ROUTES, LLAMA_CPP, "a time limit").neutral("-1, 0"),
    refuse("structured_outputs.grammar", ALL_ROUTES, VLLM, "an EBNF grammar").aliases(&[
        ("ebnf", SGLANG),
        ("grammar", LLAMA_CPP),
        ("guided_grammar", NO_SERVER),
    ]),
    refuse("grammar_lazy grammar_triggers", ALL_ROUTES, LLAMA_CPP, "a grammar that starts at a trigger")
        .neutral("false"),
    refuse("structured_outputs.structural_tag", ALL_ROUTES, VLLM, "structural tags")
        .aliases(&[("structural_tag", NO_SERVER)]),
    refuse("structured_outputs.whitespace_pattern", ALL_ROUTES, VLLM, "a pattern for white space in JSON")
        .aliases(&[("guided_whitespace_pattern", NO_SERVER)]),
    refuse(
        "structured_outputs.disable_any_whitespace structured_outputs.disable_additional_properties",
        ALL_ROUTES,
        VLLM,
        "stricter JSON than the schema's",
    )
    .neutral("false"),
    refuse(
        "reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags",
        CHAT_ROUTES,
        LLAMA_CPP,
        "other text around a reasoning budget",
    ),
    // Features of hosted models.
    refuse("functions", CHAT, NO_SERVER, "the older form of `tools`"),
    refuse("function_call", CHAT, NO_SERVER, "the older form of `tool_choice`").neutral(r#""none", "auto""#),
    refuse("modalities", CHAT, NO_SERVER, "output other than text").neutral(r#"["text"]"#),
    refuse("audio", CHAT, NO_SERVER, "spoken output"),
    refuse("web_search_options", CHAT, NO_SERVER, "a web search"),
    refuse("mcp_servers", MESSAGES, NO_SERVER, "tools that the server calls"),
    refuse("moderation", CHAT | RESPONSES, NO_SERVER, "a moderation model"),
    refuse("verbosity", CHAT_ROUTES, NO_SERVER, "a level of verbosity").neutral(r#""medium""#),
    // Codex sends `low` by default when the model has one of OpenAI's names.
    refuse("text.verbosity", RESPONSES, NO_SERVER, "a level of verbosity").neutral(r#""low", "medium""#),
    refuse("reasoning.mode", RESPONSES, NO_SERVER, "another reasoning mode").neutral(r#""standard""#),
    refuse("output_config.task_budget", MESSAGES, NO_SERVER, "a token budget across requests"),
    // Other response formats.
    refuse("echo", CHAT, VLLM | LLAMA_CPP, "the last message before the completion").neutral("false"),
    refuse("separate_reasoning", CHAT, SGLANG, "reasoning inside the content").neutral("true"),
    refuse("reasoning_format", CHAT, LLAMA_CPP, "reasoning inside the content").neutral(r#""auto", "deepseek""#),
    refuse("preserved_tokens", ALL_ROUTES, LLAMA_CPP, "some special tokens as text"),
    refuse("response_fields", NATIVE_ROUTES, LLAMA_CPP, "a selection of reply fields"),
    refuse("prompt_logprobs", NATIVE_ROUTES, VLLM, "the prompt's log probabilities without `echo`"),
    refuse("logprob_token_ids", NATIVE_ROUTES, VLLM, "log probabilities of chosen tokens"),
    refuse("n_probs post_sampling_probs", NATIVE_ROUTES, LLAMA_CPP, "probabilities in llama.cpp's form")
        .neutral("0, false"),
    refuse("return_token_ids", NATIVE_ROUTES, VLLM | SGLANG, "further reply fields").neutral("false"),
    refuse("return_tokens", NATIVE_ROUTES, LLAMA_CPP, "further reply fields").neutral("false"),
    refuse(
        "return_token_offsets return_prompt_text return_weight_versions enable_response_messages",
        NATIVE_ROUTES,
        VLLM,
        "further reply fields",
    )
    .neutral("false"),
    refuse(
        "return_hidden_states return_routed_experts return_prompt_token_ids return_meta_info return_sampling_mask \
         return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_output_top_logprobs",
        NATIVE_ROUTES,
        SGLANG,
        "further reply fields",
    )
    .neutral("false"),
    // No effect on the generated text.
    ignore(
        "user metadata client_metadata safety_identifier user_profile_id workspace_id request_id rid session_id \
         custom_labels betas access_programs request_country billing_policy fallback_credit_token",
        "Identify the caller or the request",
    ),
    ignore(
        "store service_tier speed priority inference_geo storage_routing server_timeout_minutes background_options \
         fallbacks id_slot data_parallel_rank routed_dp_rank disagg_prefill_dp_rank bootstrap_host bootstrap_port \
         bootstrap_room kv_transfer_params ec_transfer_params",
        "Storage, scheduling and routing",
    ),
    ignore(
        "prompt_cache_key prompt_cache_options prompt_cache_retention cache_control cache_prompt n_cache_reuse \
         prediction backend_sampling guided_decoding_backend",
        "Change only the speed",
    ),
    ignore(
        "stream_options.include_obfuscation stream_options.continuous_usage_stats stream_interval stream_reasoning \
         sse_ping_interval return_progress timings_per_token verbose diagnostics return_cached_tokens_details \
         return_spec_tokens_details",
        "Chunking and diagnostics",
    ),
    ignore(
        "truncation context_management n_keep n_discard",
        "Apply only to a prompt that overflows the context, which gets a 400 here",
    ),
    ignore(
        "include reasoning.summary reasoning.generate_summary reasoning.context thinking.display reasoning_control",
        "Reasoning is returned as plain text, and the template decides which turns keep theirs. Log probabilities in \
         `include` are refused",
    ),
    ignore(
        "mirostat_tau mirostat_eta xtc_threshold dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers \
         dynatemp_exponent adaptive_decay max_tool_calls routed_experts_prompt_start routed_experts_start_len \
         sampling_logprobs_mode return_flat_raw_top_logprobs_b64",
        "Parameters of a feature that is refused",
    ),
    ignore(
        "mm_processor_kwargs media_io_kwargs mm_payload return_mm_kwargs images_config video_config image \
         max_dynamic_patch min_dynamic_patch use_audio_in_video",
        "Apply only to images, audio and video, which are refused",
    ),
    ignore("spaces_between_special_tokens", "No space is ever added"),
];
