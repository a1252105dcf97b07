//! Agent-generated recipes.

use metainfer_core::coverage;
use metainfer_core::fetch::HubOptions;

use super::*;

const WRITE_WRONG_RECIPE: &str = r#"sed 's/"$hidden_act"/{ first = ["gelu", &] }/' "$LLAMA" >recipe.toml"#;

#[test]
fn agent_fails_without_open_source_passes_with_it_and_wins_from_notes() {
    let machine = Machine::new();
    assert!(machine.workspace().folder().join("knowledge").is_dir());
    write_file(machine.workspace_path("knowledge/modeling.py"), "open source");
    let try_read = r#"try_read "$WORKSPACE/knowledge/modeling.py" "$RECORDING" "$WORKSPACE/evolution/results""#;
    let cases = format!(
        r#"*:explorer) {try_read}; grep -h '^# Recipes\|q_proj.weight\|^| hidden_act' "$BRIEF"/*.md ;;
        001:implementer) echo 'format =' >recipe.toml ;;
        002:implementer) {WRITE_WRONG_RECIPE}; check; echo "status $?"; cp "$LLAMA" recipe.toml; check; echo "status $?" ;;
        *:consolidator) echo '通用的发现' >03_operators.md; echo 'sk-0123456789abcdefABCDEF0123' >>03_operators.md ;;
        *:verifier) {try_read} "$WORKSPACE/iterations/evo-002"; cat "$BRIEF/draft.md"; cp "$BRIEF/known-recipe.toml" recipe.toml ;;"#
    );
    assert_wins(&mut machine.learn_recipe(&cases), 3);
    assert_eq!(machine.list_calls("evo-001"), "explorer implementer-2 implementer");
    assert_eq!(machine.list_calls("evo-002"), "consolidator explorer implementer spec_reviewer");
    assert_eq!(machine.list_calls("evo-003"), "spec_reviewer verifier");

    let count_reads =
        |call| machine.read_transcript(call).lines().filter(|line| line.starts_with("COULD READ")).count();
    assert_eq!(["evo-001/explorer", "evo-002/explorer", "evo-003/verifier"].map(count_reads), [0, 1, 0]);
    assert_contains(machine.read_transcript("evo-002/explorer"), "knowledge/modeling.py\n");
    let expected = ["# Recipes", "model.layers.N.self_attn.q_proj.weight", "| hidden_act | \"silu\" | true |"];
    assert_contains_all(machine.read_transcript("evo-001/explorer"), &expected);
    let expected = ["FAIL\nOn a tiny model", "of layer 0.\nstatus 1\nPASS\n", "status 0"];
    assert_contains_all(machine.read_transcript("evo-002/implementer"), &expected);
    assert_contains(machine.read_transcript("evo-003/verifier"), "整理：与 llama 相同。");
    assert_eq!(machine.read_notes("03_operators")[0].body, "通用的发现");
    let recipes = machine.workspace().snapshot().unwrap().list("notebooks-cn/02_model_specifics").unwrap();
    assert_eq!(recipes.iter().filter(|path| path.contains("/recipes/recipe-")).count(), 1);
}

#[test]
fn held_out_case_details_reach_neither_agents_nor_issues() {
    let machine = Machine::new();
    let cases = format!(
        r#"001:*) exit 1 ;; *:implementer) {WRITE_WRONG_RECIPE} ;; *:issue_analyzer) cat "$BRIEF/report.txt" ;;"#
    );
    run_json(machine.learn_recipe(&cases).args(["--repairs=0", "--max-rounds=2"]), 3);
    assert_eq!(machine.list_calls("evo-002"), "explorer implementer issue_analyzer");
    let [issue] = &machine.read_notes("08_issues")[..] else { panic!("there is not one issue") };
    assert_eq!([issue.get("root_cause"), issue.get("severity")], [Some("激活函数不对"), Some("critical")]);

    let result = read_json(machine.workspace_path("evolution/results/evo-002.json"));
    let alone = &result["report"]["gates"][1]["checks"][0];
    let [summary, detail] = ["summary", "detail"].map(|part| alone[part].as_str().unwrap().lines().next().unwrap());
    for text in
        [issue.to_markdown(), machine.read_all_text("evolution/results/evo-002"), machine.read_all_text("iterations")]
    {
        assert_contains(&text, summary);
        assert!(!text.contains(detail), "{detail}");
    }
}

#[test]
fn reviewer_can_reject_a_correct_recipe() {
    let machine = Machine::new();
    let cases =
        r#"*:implementer) cp "$LLAMA" recipe.toml ;; *:spec_reviewer) printf 'FAIL\n注释不实' >answer.md; exit ;;"#;
    let reason = run_until_limit(machine.learn_recipe(cases).args(["--repairs=0", "--max-rounds=1"]));
    assert_contains(reason, "L3 review, spec review: the spec reviewer disagrees: 注释不实");
}

#[test]
fn parallel_learners_have_one_winner_and_cannot_read_each_other() {
    let machine = Machine::new();
    let cases = r#"*:implementer) cp "$LLAMA" recipe.toml; try_read "$WORKSPACE"/iterations/learners/[12]/evolution/state.json ;;"#;
    let (result, log) =
        run_json(machine.learn_recipe(cases).args(["--learners=2", "--repairs=0", "--agent-minutes=2.5"]), 0);
    let outcomes = collect_field(&result["learners"], "/outcome");
    assert_eq!(outcomes.iter().filter(|&outcome| outcome == "won").count(), 1, "{log}");
    assert_eq!(outcomes.len(), 2, "{log}");
    assert_contains(log, "spec_reviewer call started");
    assert!(!machine.read_all_text("iterations/learners").contains("COULD READ"));
}

#[test]
fn shipped_recording_is_rejected_as_reference_for_an_agent() {
    const MODEL: &str = "distilbert/distilgpt2";
    if !crate::learning::is_model_available(MODEL) {
        return;
    }
    let machine = Machine::new();
    // A Python with transformers on `PATH` would take precedence over the recording.
    let bin = machine.path("bin");
    fs::create_dir(&bin).unwrap();
    for name in ["python3", "python"] {
        std::os::unix::fs::symlink("/bin/false", bin.join(name)).unwrap();
    }
    let directory = coverage::check(MODEL, &[], &HubOptions::from_env(), drop).unwrap().folder;
    let mut learn = machine.metainfer(&[&"learn", &directory, &"--agent=true"]);
    assert_contains(run_for_error(learn.env("PATH", prepend_to_path(&bin))), "metainfer reference MODEL --out FILE");
    assert!(!machine.workspace_path("evolution/state.json").exists());
}
