//! What `up` keeps, detects and restores when a directory already has a server.

use super::*;
use crate::fetch::create_model;

fn is_system_prompt_kept(machine: &Machine, summary: &Value) -> bool {
    let messages = json!([{"role": "system", "content": "Be a pirate"}, {"role": "user", "content": "Hi"}]);
    contains(&machine.chat(summary, messages).json()["choices"][0]["message"]["content"], "pirate")
}

#[test]
fn system_policy_defaults_to_keep_persists_and_is_reported() {
    let (echo, machine) = (Site::echo(), Machine::new());
    let runs: [(_, _, &[_], _, _); 6] = [
        ("", "", &[], "started", "keep"),
        ("", "", &["--system", "strip"], "replaced", "strip"),
        ("", "", &[], "unchanged", "strip"),
        ("", "system = 'keep'\n", &[], "replaced", "keep"),
        ("# edited\n", "", &[], "replaced", "strip"),
        ("\u{feff}system = 'keep'\r\n", "", &[], "replaced", "keep"),
    ];
    for (top, table, flags, outcome, policy) in runs {
        machine.configure(&format!("{top}{}{table}", echo.config()));
        let summary = run(machine.up().args(flags)).assert_ok();
        assert_eq!([&summary["outcome"], &summary["system_policy"]], [outcome, policy], "{top} {table} {flags:?}");
        assert!(contains(&summary["receipt"], &format!("系统消息：{policy}")));
        assert_eq!(is_system_prompt_kept(&machine, &summary), policy == "keep");
    }
}

#[test]
fn legacy_directory_keeps_strip_policy() {
    let (machine, _echo) = Machine::with_echo();
    fs::create_dir_all(machine.state_path("")).unwrap();
    let state = json!({
        "format": 1, "dir": machine.state_path("").canonicalize().unwrap(), "id": "0", "fingerprint": "old", "port": 6006,
        "grace": {"secs": 120, "nanos": 0}, "free_mib": [], "is_accepted": true,
    });
    fs::write(machine.state_path("up.json"), state.to_string()).unwrap();
    let summary = run(&mut machine.up()).assert_ok();
    assert!(summary["system_policy"] == "strip" && !is_system_prompt_kept(&machine, &summary), "{summary}");
}

#[test]
fn reloads_replaced_weights_with_same_size_and_mtime() {
    let machine =
        Machine::with_config(&format!("{}path = './weights'", child_config(&["{path}", "--lora=adapter.gguf"])));
    fs::create_dir(machine.path("weights")).unwrap();
    let write_file = |name: &str, content: &str| {
        fs::write(machine.path(name), content).unwrap();
        fs::File::open(machine.path(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    };
    for (name, content, expected) in [
        ("weights/model.safetensors", "old", "started"),
        ("weights/train.log", "step 1", "unchanged"),
        ("weights/model.safetensors", "new", "replaced"),
        ("adapter.gguf", "new", "replaced"),
    ] {
        write_file(name, content);
        assert_eq!(run(&mut machine.up()).assert_ok()["outcome"], expected, "{name}");
    }
}

#[test]
fn reloads_weights_replaced_in_object_store() {
    let (cos, user, _) = start_store(100_000);
    let machine = Machine::with_config(&store_config(&user.url));
    let run_up = || run(machine.up().envs(&user.variables)).assert_ok();
    assert_eq!([run_up(), run_up()].map(|summary| summary["outcome"].clone()), ["started", "unchanged"]);
    let weights = create_model(90_000).remove("model.safetensors").unwrap();
    cos.put("model.safetensors", weights.clone());
    let summary = run_up();
    assert_eq!(summary["outcome"], "replaced");
    let directory = PathBuf::from(machine.child_info(&summary)["modes"][0].as_str().unwrap());
    assert!(fs::read(directory.join("model.safetensors")).unwrap() == weights);
}

#[test]
fn failed_replacement_restores_previous_server() {
    let machine = Machine::with_config(&child_config(&["first"]));
    let first = run(machine.up().env("RUN_LABEL", "first run")).assert_ok();
    let (key, variables) = (machine.read("key"), machine.read(".env.tune"));
    machine.configure(&child_config(&["crash"]).replace("models.child", "models.broken"));
    let failure = run(machine.up().env("METAINFER_API_KEY", "another")).assert_err(1, "wait", "server was restored");
    assert!(contains(&failure["log_tail"], "CUDA out of memory"), "{failure}");

    let child_info = machine.child_info(&first);
    assert_eq!(child_info["modes"], json!(["first"]));
    assert_eq!(child_info["variables"]["RUN_LABEL"], "first run");
    assert_eq!((machine.read("key"), machine.read(".env.tune")), (key, variables));
    machine.configure(&child_config(&["first"]));
    assert_eq!(run(&mut machine.up()).assert_ok()["outcome"], "unchanged");
}

#[cfg(feature = "learn")]
#[test]
fn validates_all_models_before_stopping_server() {
    let (machine, echo) = Machine::with_echo();
    let first = run(&mut machine.up()).assert_ok();
    fs::create_dir(machine.path("export")).unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(Path::new(TINY_MODEL).join(name), machine.path("export").join(name)).unwrap();
    }
    run(&mut machine.metainfer(&["up", "export", "--port", "0"])).assert_err(1, "config", "no tokenizer.json");
    machine.configure(&format!("{}[models.second]\npath = './export'", echo.config()));
    run(&mut machine.up()).assert_err(1, "config", "`second` cannot be served");
    assert!(is_running(&first["pid"]));
}
