//! The knowledge repository, through a machine's workspace.

use std::collections::BTreeMap;

use metainfer_knowledge::layout::ISSUES;
use metainfer_knowledge::{
    Change, InitOptions, InitReport, Issue, Note, Origin, Severity, Workspace, WorkspaceOptions, Writer, coverage,
};
use metainfer_learning::setup;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::options::{FetchOptions, WithModel};
use super::runtime::handle::Resource;
use super::runtime::operation::{Created, operations};
use super::values::{FilePath, PositiveSeconds, set_field, set_fields};
use super::{Error, Job, Result};

const NOTEBOOKS_DIRECTORY: &str = "notebooks-cn";

operations! {
    "knowledge.init": Graceful => init_repository,
    "workspace.join": Graceful => join_workspace,
    "workspace.open": Graceful => open_workspace,
    "workspace.sync"(): Graceful => |job| Ok(get_workspace(job)?.sync()?),
    "workspace.publish": Graceful => publish_change,
    "workspace.read"(path: String): Detachable => |job| Ok(get_workspace(job)?.snapshot()?.read_text(&path)?),
    "workspace.list"(folder: Option<String>): Detachable =>
        |job| Ok(get_workspace(job)?.snapshot()?.list(folder.as_deref().unwrap_or(NOTEBOOKS_DIRECTORY))?),
    "workspace.notes"(folder: Option<String>, query: Option<String>): Detachable => |job| list_notes(job, folder, query),
    "workspace.issues"(): Detachable => |job| Ok(Issue::group(get_workspace(job)?.snapshot()?.notes(ISSUES)?)),
    "workspace.status"(sync: Option<bool>): Graceful =>
        |job| Ok(setup::Status::collect(&get_workspace(job)?, sync.unwrap_or(true))?),
    "workspace.doctor"(): Graceful => |job| Ok(get_workspace(job)?.doctor()),
    "workspace.scripts"(): Detachable => |job| Ok(get_workspace(job)?.scripts()?),
    "workspace.approve_scripts"(hash: String): Graceful => |job| Ok(get_workspace(job)?.approve_scripts(&hash).map(drop)?),
    "workspace.coverage": Detachable => check_coverage,
}

impl Resource for Workspace {
    fn name() -> &'static str {
        "workspace"
    }
}

/// The job's workspace, whose git commands are stopped when the job is cancelled.
pub(super) fn get_workspace(job: &Job) -> Result<Workspace> {
    Ok(job.get_resource::<Workspace>()?.interruptible(job.stop_flag()))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GitOptions {
    /// The timeout of each git command.
    timeout_seconds: Option<PositiveSeconds>,
}

impl GitOptions {
    fn resolve(self) -> WorkspaceOptions {
        let mut options = WorkspaceOptions::from_env();
        set_field(&mut options.timeout, self.timeout_seconds);
        options
    }
}

#[derive(Deserialize, JsonSchema)]
struct InitArguments {
    remote: String,
    from: Option<FilePath>,
    #[serde(rename = "...git")]
    git: GitOptions,
}

fn init_repository(job: &Job, arguments: InitArguments) -> Result<InitReport> {
    let mut options = InitOptions::default();
    set_field(&mut options.from, arguments.from);
    (options.timeout, options.stop) = (arguments.git.resolve().timeout, job.stop_flag().clone());
    Ok(metainfer_knowledge::init(&arguments.remote, &options)?)
}

#[derive(Serialize, JsonSchema)]
pub(super) struct WorkspaceInfo {
    #[serde(rename = "folder")]
    directory: FilePath,
    machine_id: String,
    remote: String,
}

fn describe_workspace(workspace: Workspace) -> Created<WorkspaceInfo, Workspace> {
    let (directory, machine_id) = (FilePath(workspace.folder().into()), workspace.machine_id().into());
    Created(WorkspaceInfo { directory, machine_id, remote: workspace.shown_remote().to_string() }, workspace)
}

#[derive(Deserialize, JsonSchema)]
struct JoinArguments {
    remote: String,
    #[serde(rename = "folder")]
    directory: FilePath,
    machine_id: String,
    #[serde(rename = "...git")]
    git: GitOptions,
}

fn join_workspace(job: &Job, arguments: JoinArguments) -> Result<Created<WorkspaceInfo, Workspace>> {
    let JoinArguments { remote, directory, machine_id, git } = arguments;
    let workspace = metainfer_knowledge::join(&remote, &directory.0, &machine_id, &git.resolve(), job.stop_flag())?;
    Ok(describe_workspace(workspace))
}

#[derive(Deserialize, JsonSchema)]
struct OpenArguments {
    #[serde(rename = "folder")]
    directory: Option<FilePath>,
    #[serde(rename = "...git")]
    git: GitOptions,
}

fn open_workspace(_: &Job, arguments: OpenArguments) -> Result<Created<WorkspaceInfo, Workspace>> {
    let mut options = arguments.git.resolve();
    set_field(&mut options.folder, arguments.directory);
    Ok(describe_workspace(options.open()?))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct PublishOptions {
    #[schemars(skip)]
    message: String,
    /// File contents by path.
    files: Option<BTreeMap<String, String>>,
    notes: Option<Vec<NewNote>>,
    writer: Option<Writer>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct NewNote {
    kind: NoteKind,
    title: String,
    body: String,
    /// Such as `evo-001`.
    round: String,
    hardware: Option<String>,
    evidence: Option<String>,
    front_matter: Option<BTreeMap<String, String>>,
    /// Required for an issue.
    root_cause: Option<String>,
    /// Only for an issue. Defaults to `major`.
    #[serde(default, deserialize_with = "parse_severity")]
    severity: Option<Severity>,
    /// Required for a draft.
    model_type: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum NoteKind {
    Issue,
    Draft,
    Summary,
    Experience,
    Plan,
}

impl NewNote {
    fn into_note(self, machine_id: &str) -> Result<Note> {
        let mut origin = Origin::new(machine_id, self.round);
        set_fields!(self, origin => hardware, evidence);
        let (title, body) = (&self.title, &self.body);
        let note = match (self.kind, self.root_cause, self.severity, self.model_type) {
            (NoteKind::Issue, Some(root_cause), severity, None) => {
                Note::issue(&origin, title, &root_cause, severity.unwrap_or(Severity::Major), body)
            }
            (NoteKind::Draft, None, None, Some(model_type)) => Note::draft(&origin, &model_type, title, body),
            (NoteKind::Summary, None, None, None) => Note::summary(&origin, title, body),
            (NoteKind::Experience, None, None, None) => Note::experience(&origin, title, body),
            (NoteKind::Plan, None, None, None) => Note::plan(&origin, title, body),
            _ => {
                let reason = "an issue requires `root_cause` and may have `severity`, a draft requires `model_type`, \
                              and no other kind accepts those fields";
                return Err(Error::invalid_option("notes", reason));
            }
        };
        Ok(self.front_matter.into_iter().flatten().fold(note, |note, (key, value)| note.with(&key, value)))
    }
}

/// For `deserialize_with`: ignores letter case.
pub(super) fn parse_severity<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Severity>, D::Error> {
    let severity = Severity::parse(&String::deserialize(deserializer)?);
    severity.map(Some).ok_or_else(|| de::Error::custom("expected minor, major or critical"))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Published {
    published: metainfer_knowledge::Published,
    paths: Vec<String>,
}

fn publish_change(job: &Job, options: PublishOptions) -> Result<Published> {
    let workspace = get_workspace(job)?;
    let (mut change, mut paths) = (Change::new(options.message), Vec::new());
    for (path, text) in options.files.into_iter().flatten() {
        change = change.file(&path, text);
        paths.push(path);
    }
    for note in options.notes.into_iter().flatten() {
        let note = note.into_note(workspace.machine_id())?;
        change = change.note(&note);
        paths.push(note.path);
    }
    Ok(Published { published: workspace.publish(options.writer.unwrap_or(Writer::Person), change)?, paths })
}

fn list_notes(job: &Job, directory: Option<String>, query: Option<String>) -> Result<Vec<Note>> {
    let mut notes = get_workspace(job)?.snapshot()?.notes(directory.as_deref().unwrap_or(NOTEBOOKS_DIRECTORY))?;
    notes.retain(|note| query.as_ref().is_none_or(|query| note.matches(query)));
    Ok(notes)
}

/// Whether a learned or shipped recipe covers a model.
#[derive(Serialize, JsonSchema)]
pub(super) struct Coverage {
    /// The model's directory.
    #[serde(rename = "folder")]
    directory: FilePath,
    covered: bool,
    recipe: Option<String>,
    /// The reason why no recipe covers the model.
    #[serde(rename = "why")]
    reason: Option<String>,
}

fn check_coverage(job: &Job, WithModel { model, options }: WithModel<FetchOptions>) -> Result<Coverage> {
    let (recipes, hub) = (coverage::recipes(&get_workspace(job)?)?, options.hub.resolve());
    let result = coverage::check(&model, &recipes, &hub, |progress| job.report_model_progress(progress))?;
    let reason = result.recipe.as_ref().err().map(|error| Error::invalid(error).message);
    Ok(Coverage { directory: FilePath(result.folder), covered: reason.is_none(), recipe: result.recipe.ok(), reason })
}
