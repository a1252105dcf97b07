//! The task text that follows each role's prompt in the learning loop.

use metainfer_knowledge::layout::DESIGN;
use metainfer_knowledge::race::RaceKind;

use super::calls::get_design_note_name;
use crate::agent::Role;
use crate::evolution::Brief;

const RECIPE: &str = "Write `recipe.toml` in your current directory: a recipe that lists this model's `model_type`, \
    accounts for every tensor and config key, and gives the reference's log-probabilities at f32, on the real weights \
    and on tiny models with other config values.";

const SERVER: &str = "Write a whole inference server in your current directory, in any language. It is started as \
    `serve.sh PORT` with `MODEL_DIR` set, and must keep the contracts. It runs with no network, and cannot use \
    transformers or another engine. Only UTF-8 text files are kept, 2 MiB in all, without links, names that start with \
    a dot, logs or build directories: so `serve.sh` must build whatever needs building.";

pub(super) const REVIEW: &str = "This round's candidate has passed every other check. Check it against the contracts. \
    Write `answer.md`, whose first line is PASS or FAIL, followed by your reasons.";

fn describe_goal(brief: &Brief) -> String {
    let deliverable = if brief.target.kind() == RaceKind::Recipe { "a recipe" } else { "a whole inference server" };
    let (label, model_type) = (brief.target.label(), brief.target.model_type());
    let open_source = if brief.round.phase.open_source() { "on" } else { "off" };
    format!(
        "This is round {} of the learning loop, with open source {open_source}. The goal is {deliverable} for the model {label:?}, \
         of type {model_type:?}, in {}.",
        brief.round,
        brief.model.display()
    )
}

pub(super) fn format_explore_task(brief: &Brief) -> String {
    let failure = match &*brief.diagnosis {
        "" => String::new(),
        cause => format!("\n\nCause of the last failed round: {cause}"),
    };
    format!(
        "{}{failure}\n\nWork out what the model computes. Write the implementer's plan to `answer.md`, in Chinese.",
        describe_goal(brief)
    )
}

pub(super) fn format_build_task(brief: &Brief, role: Role, is_repair: bool) -> String {
    let deliverable = if brief.target.kind() == RaceKind::Recipe { RECIPE } else { SERVER };
    let instructions = match role {
        _ if is_repair => {
            "Your earlier work is in your current directory, and fails the check. Fix the errors in `findings.txt`."
        }
        Role::Verifier => "You have only the notes and the model. Start from `draft.md`.",
        _ => "Start from `plan.md`.",
    };
    format!("{}\n\n{deliverable}\n\n{instructions}", describe_goal(brief))
}

pub(super) fn format_consolidate_task(brief: &Brief) -> String {
    format!(
        "{}\n\nThe candidate has passed the gates. Write the draft to `answer.md`, in Chinese. The next round must \
         build it again from the notes and the model alone, so say all that is needed, and do not paste a server's \
         source. What holds for every model, and is not in the notes yet, may go into `{}`.",
        describe_goal(brief),
        DESIGN.map(get_design_note_name).join("`, `")
    )
}

pub(super) fn format_analyze_task(cause: &str) -> String {
    format!(
        "This round's candidate failed: {cause}\n\nWrite `answer.md` in Chinese. Its first line is the root cause, its \
         second is `severity: critical`, `severity: major` or `severity: minor`, and the evidence and what to try \
         next follow."
    )
}
