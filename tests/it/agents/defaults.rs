//! Defaults of `learn` and `tune`: workspace, model, agent environment and pushed content.

use metainfer_core::knowledge;
use metainfer_core::knowledge::InitOptions;

use super::*;

#[test]
fn learn_defaults_to_enclosing_workspace_and_model_dir_and_pushes_no_local_path() {
    let root = tempfile::Builder::new().prefix("private-").tempdir().unwrap();
    let [remote, clone, model, home] = ["remote.git", "clone", "name", "home"].map(|name| root.path().join(name));
    knowledge::init(remote.to_str().unwrap(), &InitOptions::default()).unwrap();
    let workspace = Workspace::join(remote.to_str().unwrap(), &clone, "one").unwrap();
    std::os::unix::fs::symlink(TINY_MODEL, &model).unwrap();
    let build_command = |subcommand: &str| {
        let mut command = metainfer_in(&home, &[&subcommand]);
        command.current_dir(clone.join("knowledge")).env_remove("MODEL_DIR");
        command
    };
    for subcommand in ["learn", "tune"] {
        assert!(run_json(build_command(subcommand), 2).1.contains("MODEL_DIR"));
    }

    // Round 1 fails with local paths in its error. Round 2 wins with local paths in its notes and recipe.
    let agent = r##"sh -c 'paths="$MODEL_DIR $(readlink -f "$MODEL_DIR") $PWD"
        case $(cat) in *evo-001/brief:*) echo "cannot use $paths"; exit 1;; esac
        case $METAINFER_ROLE in implementer|verifier) { cat "$0"; echo "# $paths"; } >recipe.toml;;
        *) echo "PASS $paths" >answer.md;; esac'"##;
    write_file(clone.join(".env_agent_infer"), format!("export MODEL_DIR={}\n", model.display()));
    let mut learn = build_command("learn");
    learn.args(["--again", "--threads=1", "--repairs=0", "--sandbox=off", "--reference", RECORDING_PATH]);
    let (result, log) = run_json(learn.arg(format!("--agent={agent} '{}'", get_recipe_path().display())), 0);
    assert_eq!((&result["outcome"], &result["winner"]), (&"won".into(), &"one".into()), "{log}");
    assert!(!home.exists(), "the default workspace was created");

    let history = run_for_stdout(Command::new("git").args(["log", "--patch"]).current_dir(&remote));
    assert_contains_all(&history, &["cannot use $MODEL_DIR $MODEL_DIR $WORKSPACE/", "# $MODEL_DIR", " for name\n"]);
    for path in [root.path(), &fs::canonicalize(TINY_MODEL).unwrap()] {
        let leak = history.lines().find(|line| line.contains(path.to_str().unwrap()));
        assert_eq!(leak, None);
    }

    let status =
        run_for_json(metainfer_in(&home, &[&"status"]).current_dir(root.path()).env("AGENT_INFER_ROOT", &clone));
    assert_eq!(status["workspace"], workspace.folder().to_str().unwrap());
}

#[test]
fn agent_inherits_no_cloud_key_and_hits_spend_limit_without_reporting_cost() {
    let machine = Machine::with_workload("Once", 4);
    let mut tune = machine.tune(&["--agent=sh -c 'env >variables; exit 1'", "--agent-env=ALLOWED", "--max-spend=2"]);
    tune.envs(["COS_SECRET_KEY", "COMPSHARE_PRIVATE_KEY", "HF_TOKEN"].map(|name| (name, "cloud")));
    let (result, log) = run_json(tune.env("ALLOWED", "yes").env("OPENAI_API_KEY", "own"), 3);
    assert_eq!((&result["end"], &result["rounds"]), (&"spend".into(), &2.into()), "{log}");

    let variables = read_file(machine.workspace_path("iterations/iter-001/implementer/variables"));
    assert!(variables.contains("ALLOWED=yes") && variables.contains("OPENAI_API_KEY=own"));
    assert!(!variables.contains("=cloud"), "{variables}");
    assert!(machine.read_pushed("").iter().all(|text| !text.contains(TINY_MODEL)));
}
