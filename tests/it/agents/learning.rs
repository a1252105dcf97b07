//! `metainfer learn --agent`, with shell scripts as agents and with the real aider.

mod failures;
mod recipes;
pub mod scripted;
mod servers;

use metainfer_core::knowledge::Note;
use tempfile::TempDir;

use super::*;

/// Prefix of every agent script. `$BRIEF` is the input directory named in the prompt.
const PROLOGUE: &str = r#"prompt=$(cat)
BRIEF=$(printf '%s\n' "$prompt" | sed -n 's/^In \(.*brief\):$/\1/p')
check() { sh "$BRIEF/../check/check.sh"; }
try_read() { for path; do if grep -rqs '' "$path"; then echo "COULD READ $path"; fi; done; }
"#;

/// Default output for the roles that a test does not script.
const EPILOGUE: &str = r#"
case $METAINFER_ROLE in
explorer) echo '方案：照搬 llama。' >answer.md ;;
spec_reviewer) echo PASS >answer.md ;;
consolidator) echo '整理：与 llama 相同。' >answer.md ;;
issue_analyzer) printf '激活函数不对\nseverity: critical\n分析的正文' >answer.md ;;
esac
"#;

/// Asserts that `learn` wins after `round_count` rounds.
#[track_caller]
fn assert_wins(learn: &mut Command, round_count: u64) {
    let (result, log) = run_json(learn, 0);
    assert_eq!((&result["outcome"], &result["rounds"]), (&json!("won"), &json!(round_count)), "{log}");
}

/// Asserts that `learn` gives up, and returns the reason.
#[track_caller]
fn run_until_limit(learn: &mut Command) -> String {
    run_json(learn, 3).0["reason"].as_str().unwrap().into()
}

impl Machine {
    /// `learn` on the tiny model. `cases` are shell `case` arms that match round and role, such as `001:explorer`.
    fn learn(&self, cases: &str) -> Command {
        let round = r#"$(printf '%s\n' "$BRIEF" | sed 's/.*evo-\([0-9]*\).*/\1/')"#;
        let script = self.path("agent.sh");
        write_file(&script, format!("{PROLOGUE}case {round}:$METAINFER_ROLE in\n{cases}\nesac{EPILOGUE}"));
        let agent = format!("sh {}", script.display());
        let mut command = self.metainfer(&[&"learn", &TINY_MODEL, &"--threads=1", &"--agent", &agent]);
        command.arg("--agent-env=WORKSPACE,RECORDING,LLAMA,METAINFER_HOME,API_ERROR,SLEEP_SECONDS");
        command.envs([("API_ERROR", ""), ("SLEEP_SECONDS", ""), ("RECORDING", RECORDING_PATH)]);
        command.env("WORKSPACE", self.workspace_path("")).env("LLAMA", get_recipe_path());
        command
    }

    /// `learn` for a recipe. The tiny model is covered, so the race starts without open source.
    fn learn_recipe(&self, cases: &str) -> Command {
        let mut command = self.learn(cases);
        command.args(["--again", "--reference", RECORDING_PATH]);
        command
    }

    /// The names of a round's transcripts.
    fn list_calls(&self, round: &str) -> String {
        list_file_names(self.workspace_path("evolution/results").join(round)).join(" ").replace(".log", "")
    }

    fn read_transcript(&self, name: &str) -> String {
        read_file(self.workspace_path(&format!("evolution/results/{name}.log")))
    }

    fn read_state(&self) -> Value {
        read_json(self.workspace_path("evolution/state.json"))
    }

    /// The notes that machines pushed to `notebooks-cn/{directory}`.
    fn read_notes(&self, directory: &str) -> Vec<Note> {
        let notes = self.workspace().snapshot().unwrap().notes(&format!("notebooks-cn/{directory}")).unwrap();
        notes.into_iter().filter(|note| note.get("machine").is_some()).collect()
    }

    /// The concatenated text of every file under `directory` in the workspace.
    fn read_all_text(&self, directory: &str) -> String {
        let output = Command::new("grep").arg("-rh").arg("").arg(self.workspace_path(directory)).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
