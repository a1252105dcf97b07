//! `engine = "vllm"`, with a mock that validates its arguments as vLLM does.

use super::*;

const MOCK_VLLM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cloud/up/vllm_stand_in.py");

fn create_serve_command(machine: &Machine) -> Command {
    write_program(&machine.path("bin/vllm"), &format!("exec '{}' -S '{MOCK_VLLM}' \"$@\"", get_python()));
    let mut command = machine.command(METAINFER);
    command.env("PATH", format!("{}:{}", machine.path("bin").display(), std::env::var("PATH").unwrap()));
    command.args(["serve", "--config", "metainfer.toml"]).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// The config of a vLLM model in the directory `name`.
fn create_table(name: &str) -> String {
    format!("[models.{name}]\npath = './{name}'\nengine = 'vllm'\n")
}

#[test]
fn parsers_follow_the_chat_template_and_the_child_accepts_every_stop_string() {
    let json_style = r#"{{ tools }} <tool_call>{"name": ...}</tool_call> {% if add_generation_prompt %}"#;
    let xml_style = "{{ tools }} <tool_call><function=f><parameter=p> {% if add_generation_prompt %}<think>";
    let machine = Machine::with_config(&(create_table("json") + &create_table("xml")));
    for (name, template) in [("json", json_style), ("xml", xml_style)] {
        fs::create_dir(machine.path(name)).unwrap();
        fs::write(machine.path(name).join("chat_template.jinja"), template).unwrap();
    }
    let (_server, client) = Process::serve(&mut create_serve_command(&machine));
    for (name, expected) in [("json", json!(["hermes", null])), ("xml", json!(["qwen3_coder", "qwen3"]))] {
        let mut request = create_request(name);
        request["tools"] =
            json!([{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]);
        request["stop"] = (0..64).map(|index| format!("\nEND{index}:")).collect();
        let report = parse_report(client.post(CHAT, &request));
        assert_eq!(json!([report["tool_call_parser"], report["reasoning_parser"]]), expected);
        assert_eq!(report["request"]["stop"], request["stop"]);
    }
}

#[cfg(feature = "learn")]
#[test]
fn a_hybrid_model_gets_the_planned_batch_gpu_and_memory_share() {
    let hybrid = Path::new(TINY_MODEL).with_file_name("qwen3_5_text");
    let machine = Machine::with_config(&format!("[models.hybrid]\npath = {hybrid:?}\nengine = 'vllm'\nmax_seq = 64"));
    let gpus = "H100,81559,9000,9,plain;H100,81559,60000,9,plain";
    let mut command = super::gpus::with_gpu(&machine, gpus, create_serve_command(&machine));
    let (_server, client) = Process::serve(command.env("CUDA_VISIBLE_DEVICES", "GPU-c00,GPU-c11"));
    let report = parse_report(client.post(CHAT, &create_request("hybrid")));
    let fields = ["visible_devices", "gpu_memory_utilization", "max_num_seqs", "max_model_len", "tensor_parallel_size"];
    assert_eq!(json!(fields.map(|field| &report[field])), json!(["GPU-c11", 0.72, 16, 64, 1]));
}

#[test]
fn lora_modules_run_on_vllm_on_any_gpu_and_are_selected_by_name() {
    let arguments = json!(["--enable-lora", "--lora-modules", "sql=a", "coder=b"]);
    let table = |name| format!("[models.{name}]\npath = {TINY_MODEL:?}\nengine = 'vllm'\nvllm_args = {arguments}\n");
    let machine = Machine::with_config(&(table("coder") + &table("other")));
    let (_server, client) = Process::serve(&mut create_serve_command(&machine));
    assert_eq!(parse_report(client.post(CHAT, &create_request("coder")))["request"]["model"], "coder");
    client.post(CHAT, &create_request("other")).assert_error(502, "upstream_model_not_found", "sql, coder");
}

#[cfg(feature = "learn")]
#[test]
fn the_built_in_engine_replaces_a_child_only_if_the_output_stays_the_same() {
    let table = |name, keys| format!("[models.{name}]\npath = {TINY_MODEL:?}\nthreads = 1\n{keys}\n");
    let tables = [
        table("neutral", "engine = 'vllm'\nvllm_args = ['--max-num-seqs', '4', '--enforce-eager']"),
        table("lora", "engine = 'vllm'\nvllm_args = ['--lora-modules', 'lora=adapter']"),
        table("child", "command = ['no-such-server', '{path}', '--lora', 'adapter.gguf']"),
    ];
    let machine = Machine::with_config(&tables.concat());
    let (_server, client) = Process::serve(create_serve_command(&machine).env("PATH", "/nowhere"));
    let switch_to = |name| client.post("/v1/switch-model", &json!({"name": name}));
    switch_to("lora").assert_error(500, "switch_failed", "`--lora-modules` in `vllm_args` may change the output");
    assert!(client.get("/metrics").body.contains("metainfer_loads_total{model=\"neutral\",outcome=\"ok\"} 1\n"));
    switch_to("child").assert_error(500, "switch_failed", "`--lora` in `command` may change the output");
    assert_eq!(client.get("/v1/current-model").json(), json!({"model": "neutral", "backend": "metainfer"}));
}

#[cfg(feature = "learn")]
#[test]
fn fp8_weights_are_split_across_gpus_and_an_unnamed_adapter_is_refused() {
    const BYTE_COUNT: u64 = 30 << 30;
    let machine = Machine::with_config(&(create_table("fp8") + &create_table("lora")));
    let config = json!({"model_type": "qwen3", "hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64,
        "num_key_value_heads": 8, "quantization_config": {"quant_method": "fp8"}});
    let header = json!({"a.weight": {"dtype": "F8_E4M3", "shape": [BYTE_COUNT], "data_offsets": [0, BYTE_COUNT]}});
    let header = [&(header.to_string().len() as u64).to_le_bytes(), header.to_string().as_bytes()].concat();
    for name in ["fp8", "lora"] {
        let weights_path = machine.path(name).join("model.safetensors");
        fs::create_dir(machine.path(name)).unwrap();
        fs::write(machine.path(name).join("config.json"), config.to_string()).unwrap();
        fs::write(&weights_path, &header).unwrap();
        fs::File::options().write(true).open(weights_path).unwrap().set_len(header.len() as u64 + BYTE_COUNT).unwrap();
    }
    fs::write(machine.path("lora/adapter_model.bin"), "x").unwrap();
    let gpus = "L4,23034,23034,8,plain;L4,23034,23034,8,plain";
    let mut command = super::gpus::with_gpu(&machine, gpus, create_serve_command(&machine));
    let (_server, client) = Process::serve(command.env("CUDA_VISIBLE_DEVICES", "GPU-c00,GPU-c11"));
    assert_eq!(parse_report(client.post(CHAT, &create_request("fp8")))["tensor_parallel_size"], 2);
    client.post("/v1/switch-model", &json!({"name": "lora"})).assert_error(500, "switch_failed", "adapter_model.bin");
}
