//! Whole models on wgpu, through the server, compared with the CPU.

use super::*;

fn has_adapter() -> bool {
    let (status, _, stderr) = capture_output(create_chat_command("wgpu"));
    if status != Some(0) {
        assert_contains(&stderr, "while starting");
        skip(stderr);
    }
    status == Some(0)
}

/// Greedy completions of a batch with log-probabilities, then without, when only token ids are read back.
fn generate_choices(model: &str, device: &str) -> [Value; 2] {
    let mut command = metainfer("serve", fixture(model));
    let (_server, client) =
        Process::serve(command.args(["--device", device, "--precision", "f32", "--max-batch", "4"]));
    let prompts: Vec<Vec<usize>> =
        [1, 40, 150].map(|length| (0..length).map(|index| index * index % 251).collect()).into();
    [json!(1), Value::Null].map(|logprobs| {
        let request =
            json!({"prompt": prompts, "max_tokens": 6, "temperature": 0, "ignore_eos": true, "logprobs": logprobs});
        client.post(COMPLETIONS, &request).json()["choices"].take()
    })
}

#[test]
fn dense_recurrent_and_sparse_models_match_the_cpu() {
    if !has_adapter() {
        return;
    }
    for model in ["qwen2", "qwen3_5_moe_text"] {
        let ([actual, tokens_only], [expected, _]) = (generate_choices(model, "wgpu"), generate_choices(model, "cpu"));
        for choice in 0..3 {
            let text = expected[choice]["text"].as_str().unwrap();
            assert!(actual[choice]["text"] == text && tokens_only[choice]["text"] == text, "{model}");
            for step in 0..6 {
                let [actual, expected] = [&actual, &expected]
                    .map(|choices| choices[choice]["logprobs"]["token_logprobs"][step].as_f64().unwrap());
                assert!((actual - expected).abs() < 5e-4, "{model}: {actual}, not {expected}");
            }
        }
    }
}
