//! Entry points of the learning loop, with its options, result and status. Locks the workspace and locates the model.

use std::time::Duration;

use metainfer_engine::EngineOptions;
use metainfer_knowledge::race::{RaceKind, Target, Victory};
use metainfer_knowledge::{KnowledgeError, MODEL_PLACEHOLDER, Note, Workspace, race};
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::store::Store;
use super::{Caps, LearnError, Outcome, Progress, Roles, State};
use crate::agent::AgentOptions;
use crate::loops;
use crate::reference::ReferenceOptions;

/// Options of [`learn`]. Start from [`Default`] or [`LearnOptions::from_env`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LearnOptions {
    /// The source of the expected outputs. If `python` is unset, the workspace's `.env_agent_infer` may set it.
    pub reference: ReferenceOptions,
    /// How the model is fetched, and how the engine runs under the gates.
    pub engine: EngineOptions,
    /// The model's name in notes and victories. Default: the model id, or the last component of its path.
    pub label: Option<String>,
    /// Verifies the model on its real weights even if a recipe covers it.
    pub again: bool,
    /// A coding agent that takes every role instead of the built-in learner. Its sandbox also applies to its servers.
    pub agent: Option<AgentOptions>,
    /// The artifact to produce. Default: a recipe. A server needs an agent or custom [`Roles`].
    pub kind: RaceKind,
    /// Maximum repair calls per round after a failed self-check. Default: 2.
    pub repairs: u32,
    /// Limits on failures, rounds, time and cost.
    pub caps: Caps,
    /// Interval between checks for a winner during a round. Default: 1 second.
    pub watch_interval: Duration,
    /// Timeout for retrying an unreachable remote. Default: 10 minutes.
    pub patience: Duration,
}

impl Default for LearnOptions {
    fn default() -> Self {
        Self {
            reference: ReferenceOptions::default(),
            engine: EngineOptions::default(),
            label: None,
            again: false,
            agent: None,
            kind: RaceKind::Recipe,
            repairs: 2,
            caps: Caps::default(),
            watch_interval: Duration::from_secs(1),
            patience: Duration::from_secs(600),
        }
    }
}

impl LearnOptions {
    /// The defaults, with what [`ReferenceOptions::from_env`] and [`EngineOptions::from_env`] read.
    pub fn from_env() -> Self {
        Self { reference: ReferenceOptions::from_env(), engine: EngineOptions::from_env(), ..Self::default() }
    }
}

/// The result of [`learn`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Ending {
    /// The outcome for this machine.
    pub outcome: Outcome,
    /// The machine that holds the victory for this target.
    pub winner: Option<String>,
    /// Rounds that this machine started in the race, including those before a restart.
    pub rounds: u32,
    /// The target's id.
    pub target: String,
    /// The reason for [`Outcome::GaveUp`].
    pub reason: Option<String>,
    /// The `model_type` in the model's config.
    #[serde(default)]
    pub model_type: String,
    /// The name of the recipe that covers the model. `None` in a server race, and after giving up.
    #[serde(default)]
    pub recipe: Option<String>,
    /// The path of that recipe in the knowledge repository. `None` unless it won a race, as for a shipped recipe.
    #[serde(default)]
    pub recipe_path: Option<String>,
}

/// Races to learn `model`, a directory or a Hugging Face id, with the built-in learner or `options.agent`. Blocks.
///
/// After an error, a stop or a crash, the same call resumes without losing or repeating work.
pub fn learn(
    workspace: &Workspace,
    model: &str,
    options: &LearnOptions,
    stop: &StopFlag,
    mut progress: impl FnMut(Progress),
) -> Result<Ending, LearnError> {
    run_learning(workspace, model, options, None, stop, &mut progress)
}

/// [`learn`], with `roles` instead of the built-in learner. The same gates apply.
pub fn learn_with(
    workspace: &Workspace,
    model: &str,
    options: &LearnOptions,
    roles: &mut dyn Roles,
    stop: &StopFlag,
    mut progress: impl FnMut(Progress),
) -> Result<Ending, LearnError> {
    run_learning(workspace, model, options, Some(roles), stop, &mut progress)
}

fn run_learning(
    workspace: &Workspace,
    model: &str,
    options: &LearnOptions,
    roles: Option<&mut dyn Roles>,
    stop: &StopFlag,
    progress: &mut dyn FnMut(Progress),
) -> Result<Ending, LearnError> {
    if options.kind == RaceKind::Server && options.agent.is_none() && roles.is_none() {
        return Err(LearnError::Invalid("the built-in learner writes only recipes; a server needs an agent".into()));
    }
    let _guard = workspace.lock("learn")?;
    let host = &find_host_workspace(workspace)?;
    let workspace = &workspace.interruptible(stop);
    let run = || {
        // Reports a damaged state file before a long download.
        Store::new(workspace.folder()).load_state()?;
        let directory = metainfer_download::resolve_model_directory(model, &options.engine.hub, &mut |step| {
            progress(Progress::Model(step))
        })?;
        let directory = &std::path::absolute(&directory).unwrap_or(directory);
        let workspace = workspace.with_redacted_path(directory, MODEL_PLACEHOLDER);
        let workspace = &workspace.with_redacted_path(host.folder(), "$WORKSPACE");
        let target = &Target::of_model(directory, options.label.as_deref().unwrap_or(model), options.kind)?;
        Job { workspace, host, model: directory, target, options, stop }.run(roles, progress)
    };
    // An operation that the stop flag interrupts fails with an error of its own.
    run().map_err(|error| if stop.is_stopped() { LearnError::Stopped } else { error })
}

/// The workspace whose `iterations/learners/` contains `workspace`, or else `workspace` itself.
fn find_host_workspace(workspace: &Workspace) -> Result<Workspace, KnowledgeError> {
    let learners = workspace.folder().parent().filter(|directory| directory.ends_with("iterations/learners"));
    match learners.and_then(|directory| directory.ancestors().nth(2)).map(Workspace::open) {
        None | Some(Err(KnowledgeError::NotAWorkspace { .. })) => Ok(workspace.clone()),
        Some(opened) => opened,
    }
}

/// The learning status of a machine and its fleet.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Status {
    /// This machine's current or last race.
    pub learning: Option<State>,
    /// The summary of each machine's last learning round.
    pub fleet: Vec<Note>,
    /// The unrevoked victories, newest first.
    pub victories: Vec<Victory>,
}

/// Reads the status, even while a learner runs. Does not contact the remote: sync first for current data.
pub fn status(workspace: &Workspace) -> Result<Status, LearnError> {
    let fleet = loops::read_last_summaries::<State>(&workspace.snapshot()?)?;
    let learning = Store::new(workspace.folder()).load_state()?;
    Ok(Status { learning, fleet, victories: race::victories(workspace, None)? })
}
