//! `up` with the built-in engine.

use metainfer_core::knowledge::{Workspace, WorkspaceOptions};
use metainfer_core::race::{Claim, Race, RaceKind, Target};

use super::gpus::{IDLE_GPU, with_gpu};
use super::*;

const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/notebooks-cn/02_model_specifics/llama/recipes/llama.toml");

fn up(machine: &Machine, model: &str) -> Command {
    machine.metainfer(&["up", model, "--port", "0", "--threads", "1", "--precision", "int8", "--max-seq", "96"])
}

#[test]
fn fetches_plans_and_serves_model_then_works_without_hub() {
    let (machine, hub) = (Machine::new(), Site::files(TINY_MODEL));
    let mut up = up(&machine, "owner/tiny");
    let summary = run(up.env("HF_ENDPOINT", &hub.url)).assert_ok();
    assert_eq!([&summary["model"], &summary["backend"]], ["tiny", "metainfer"]);
    assert_eq!(summary["tier"]["quantization"], "int8");
    assert_eq!(summary["tier"]["max_seq"], 96);
    let variables = machine.read(".env.tune");
    assert!(["QUANT=int8\n", "MAX_SEQ=96\n", "/snapshots/"].iter().all(|line| variables.contains(line)), "{variables}");
    let reply = machine.chat(&summary, json!([{"role": "user", "content": "Hi"}])).json();
    assert!(reply["usage"]["completion_tokens"].as_u64() > Some(0), "{reply}");

    drop(hub);
    assert_eq!(run(&mut up).assert_ok()["pid"], summary["pid"]);
}

#[test]
fn fails_on_cpu_fallback_or_insufficient_gpu_memory() {
    let machine = Machine::new();
    let with = |gpu| with_gpu(&machine, gpu, up(&machine, TINY_MODEL));
    run(&mut with("Small,512,512,8,plain")).assert_err(1, "detect", "does not fit");
    let failure = run(&mut with(IDLE_GPU)).assert_err(1, "check", "RTX 4090 is there and unused");
    assert!(contains(&failure["log_tail"], "using the CPU"), "{failure}");
    run(with(IDLE_GPU).args(["--device", "cpu"])).assert_err(1, "check", "the model runs on the CPU");
    assert!(!machine.has_server());
    assert_eq!(run(with(IDLE_GPU).arg("--allow-cpu")).assert_ok()["model"], "llama");
}

#[test]
fn unknown_architecture_fails_early_and_is_served_once_learned() {
    let (machine, model) = (Machine::new(), tempfile::tempdir().unwrap());
    for file in fs::read_dir(TINY_MODEL).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), model.path().join(file.file_name())).unwrap();
    }
    let renamed = |file: &Path| fs::read_to_string(file).unwrap().replace("\"llama\"", "\"wombat\"");
    fs::write(model.path().join("config.json"), renamed(&Path::new(TINY_MODEL).join("config.json"))).unwrap();
    let hub = Site::files(model.path());
    let up_new = || run(up(&machine, "owner/new").env("HF_ENDPOINT", &hub.url));
    let snapshot = machine.path(".cache/huggingface/hub/models--owner--new/snapshots").join("a".repeat(40));
    let weights = snapshot.join("model.safetensors");

    up_new().assert_err(1, "config", "metainfer learn owner/new");
    let old = run(&mut up(&machine, TINY_MODEL)).assert_ok();
    let mut options = WorkspaceOptions::default();
    options.home = Some(machine.path(".metainfer"));
    let remote = options.open().unwrap().shown_remote();
    up_new().assert_err(1, "config", "metainfer learn owner/new --workspace");
    assert!(is_running(&old["pid"]));
    assert!(!weights.exists());

    let other = Workspace::join(&remote, machine.path("other"), "other").unwrap();
    let mut claim = Claim::new(Claim::unique_id());
    claim.recipe = Some(renamed(Path::new(LLAMA)));
    Race::new(&other, &Target::of_model(model.path(), "new", RaceKind::Recipe).unwrap()).claim(&claim).unwrap();
    assert_eq!(up_new().assert_ok()["outcome"], "replaced");
    assert!(weights.exists());
    assert!(machine.read(".env.tune").contains("MAX_SEQ=96\n"), "the learned recipe gives a plan");
}
