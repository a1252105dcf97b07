//! Maps the library's errors to a class, a stable code and an HTTP status.

use std::any::Any;
use std::fmt::Display;

use metainfer_cloud::nomad::NomadError;
use metainfer_cloud::ssh::SshError;
use metainfer_cloud::up::{self, UpError};
use metainfer_download::FetchError;
use metainfer_engine::{GenerationError, LoadError, MeasureError, RequestError};
use metainfer_gpu::ReportError;
use metainfer_knowledge::KnowledgeError;
use metainfer_knowledge::race::RaceError;
use metainfer_learning::agent::AgentError;
use metainfer_learning::evolution::LearnError;
use metainfer_learning::gates::GateError;
use metainfer_learning::reference::ReferenceError;
use metainfer_learning::tuning::TuneError;
use metainfer_model::{ModelError, RecipeError};
use metainfer_server::endpoint::EndpointError;
use metainfer_server::{ClientError, ConfigError, ServerError, SwitchError};
use serde::Serialize;

/// The error of a failed operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The class: `invalid_request`, `model`, `upstream`, `busy`, `closed`, `cancelled`, `knowledge`, `learning`,
    /// `cloud` or `internal`.
    pub kind: &'static str,
    /// A stable code for programs to match on.
    pub code: String,
    /// The corresponding HTTP status.
    pub status: u16,
    /// A human-readable description.
    pub message: String,
}

/// A class, a code and a status.
type Category = (&'static str, &'static str, u16);

const INVALID_ARGUMENT: Category = ("invalid_request", "invalid_argument", 400);
pub(super) const INVALID_VALUE: Category = ("invalid_request", "invalid_value", 400);
const CONTEXT_LENGTH: Category = ("invalid_request", "context_length_exceeded", 400);
pub(super) const UNKNOWN_OPERATION: Category = ("invalid_request", "unknown_operation", 400);
const UNEXPECTED_EVENT: Category = ("invalid_request", "unexpected_event", 400);
const KEY_REQUIRED: Category = ("invalid_request", "key_required", 400);
const INVALID_CONFIG: Category = ("invalid_request", "invalid_config", 400);
const ENDPOINT_FILE: Category = ("invalid_request", "invalid_endpoint_file", 400);
const DIRECTORY_OCCUPIED: Category = ("invalid_request", "folder_occupied", 400);
const MODEL_NOT_FOUND: Category = ("model", "model_not_found", 404);
const MODEL_DENIED: Category = ("model", "model_denied", 403);
const DOWNLOAD_FAILED: Category = ("model", "download_failed", 502);
const NO_SPACE: Category = ("model", "no_space", 507);
const INVALID_MODEL: Category = ("model", "invalid_model", 422);
const NOT_COVERED: Category = ("model", "not_covered", 422);
const DOES_NOT_FIT: Category = ("model", "does_not_fit", 507);
const DEVICE: Category = ("model", "device_unavailable", 503);
const START_FAILED: Category = ("model", "start_failed", 502);
const SWITCH_FAILED: Category = ("model", "switch_failed", 500);
const UPSTREAM_UNREACHABLE: Category = ("upstream", "upstream_unreachable", 502);
const UPSTREAM_NOT_READY: Category = ("upstream", "upstream_not_ready", 503);
const UPSTREAM_REFUSED: Category = ("upstream", "upstream_refused", 502);
const KEY_REFUSED: Category = ("upstream", "invalid_api_key", 401);
const QUEUE_FULL: Category = ("busy", "queue_full", 429);
const WORKSPACE_BUSY: Category = ("busy", "workspace_busy", 409);
const PORT_BUSY: Category = ("busy", "port_busy", 409);
const NOMAD_BUSY: Category = ("busy", "nomad_busy", 409);
pub(super) const CLOSED: Category = ("closed", "closed", 503);
pub(super) const FORKED: Category = ("closed", "forked", 503);
const CANCELLED: Category = ("cancelled", "cancelled", 499);
const UNREACHABLE: Category = ("knowledge", "remote_unreachable", 503);
const REFUSED: Category = ("knowledge", "remote_refused", 403);
const NOT_A_WORKSPACE: Category = ("knowledge", "not_a_workspace", 404);
const FORBIDDEN: Category = ("knowledge", "forbidden", 403);
const NOT_APPROVED: Category = ("knowledge", "not_approved", 403);
const NO_SUCH_VICTORY: Category = ("knowledge", "no_such_victory", 404);
const UNSETTLED: Category = ("knowledge", "unsettled", 503);
const KNOWLEDGE_FAILED: Category = ("knowledge", "knowledge_failed", 500);
const NO_REFERENCE: Category = ("learning", "no_reference", 424);
const REFERENCE_FAILED: Category = ("learning", "reference_failed", 502);
const SANDBOX: Category = ("learning", "sandbox_unavailable", 503);
const AGENT_FAILED: Category = ("learning", "agent_failed", 502);
const ROLE_FAILED: Category = ("learning", "role_failed", 500);
const NOT_LEARNED: Category = ("learning", "not_learned", 422);
const BASELINE_FAILED: Category = ("learning", "baseline_failed", 422);
const DAMAGED_STATE: Category = ("learning", "damaged_state", 500);
const UP_FAILED: Category = ("cloud", "up_failed", 500);
const UP_STALLED: Category = ("cloud", "up_stalled", 504);
const SSH_UNREACHABLE: Category = ("cloud", "ssh_unreachable", 502);
const LOGIN_REFUSED: Category = ("cloud", "login_refused", 403);
const HOST_KEY_CHANGED: Category = ("cloud", "host_key_changed", 409);
const SSH_FAILED: Category = ("cloud", "ssh_failed", 500);
const OVERRULED: Category = ("cloud", "overruled", 409);
const NOMAD_FAILED: Category = ("cloud", "nomad_failed", 500);
const PANIC: Category = ("internal", "panic", 500);
const GENERATION_FAILED: Category = ("internal", "generation_failed", 500);
pub(super) const IO: Category = ("internal", "io_error", 500);
pub(super) const RESOURCES: Category = ("internal", "out_of_resources", 503);

/// Command-line flags that messages recommend, and the corresponding options. A complete command line is not rewritten,
/// since the packages include the command.
const FLAG_REPLACEMENTS: [(&str, &str); 14] = [
    ("--allow-cpu", "`allow_cpu`"),
    ("With --ignore-pins", "With `ignore_pins`"),
    ("`--precision int8` or `int4`", "`precision` int8 or int4"),
    ("pass `--sandbox off`", "set `sandbox` to off"),
    ("give --api-key", "give `api_key`"),
    ("or --allow-keyless", "or `allow_keyless`"),
    ("`--from DIR`", "that directory as `from`"),
    ("`--from`", "`from`"),
    ("`--trust-fleet-code`", "`trust_fleet_code`"),
    ("`--python`", "`python`"),
    ("with --python", "with `python`"),
    ("give --python", "give `python`"),
    ("`--reference`", "`reference`"),
    ("give --reference FILE", "give that file as `reference`"),
];

impl Error {
    pub(super) fn new((kind, code, status): Category, message: impl Display) -> Self {
        let message =
            FLAG_REPLACEMENTS.iter().fold(message.to_string(), |text, (flag, option)| text.replace(flag, option));
        Self { kind, code: code.into(), status, message }
    }

    pub(super) fn invalid(reason: impl Display) -> Self {
        Self::new(INVALID_ARGUMENT, reason)
    }

    pub(super) fn invalid_option(name: &str, reason: impl Display) -> Self {
        Self::invalid(format_args!("invalid `{name}`: {reason}"))
    }

    pub(super) fn cancelled() -> Self {
        Self::new(CANCELLED, "the operation was cancelled")
    }

    pub(super) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        Self::new(PANIC, metainfer_engine::format_panic(panic))
    }
}

/// An API error keeps the server's own code and status, so that a proxy can forward them.
impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Invalid(reason) => Self::invalid(reason),
            ClientError::Connection(reason) => Self::new(UPSTREAM_UNREACHABLE, reason),
            ClientError::Refused { status, code, message, .. } => {
                let (kind, default_code, default_status) = UPSTREAM_REFUSED;
                Self {
                    kind,
                    code: code.unwrap_or(default_code.into()),
                    status: status.unwrap_or(default_status),
                    message,
                }
            }
        }
    }
}

/// The message is the operator's summary, which includes the failed step and the tail of the log.
impl From<UpError> for Error {
    fn from(error: UpError) -> Self {
        let category = match error.kind {
            up::ErrorKind::Failed => UP_FAILED,
            up::ErrorKind::Stalled => UP_STALLED,
            up::ErrorKind::Stopped => CANCELLED,
        };
        Self::new(category, error.receipt())
    }
}

/// Implements `From` for each type, with its own message and the category that its arms select.
macro_rules! classify {
    ($($kind:ty { $($pattern:pat => $category:expr),+ $(,)? })+) => {$(
        impl Classified for $kind {
            fn category(&self) -> Category {
                #[allow(unreachable_patterns, reason = "only non-exhaustive enums need the last arm")]
                match self { $($pattern => $category,)+ _ => PANIC }
            }
        }

        impl From<$kind> for Error {
            fn from(error: $kind) -> Self {
                Self::new(error.category(), &error)
            }
        }
    )+};
}

trait Classified {
    fn category(&self) -> Category;
}

classify! {
    ModelError {
        Self::NotFound { .. } => MODEL_NOT_FOUND,
        Self::Denied { .. } => MODEL_DENIED,
        Self::Download { .. } => DOWNLOAD_FAILED,
        Self::Io { .. } => IO,
        Self::Invalid { .. } | Self::Tokenizer(_) | Self::Template(_) => INVALID_MODEL,
    }
    RecipeError {
        Self::UnknownModelType { .. } | Self::Pinned { .. } => NOT_COVERED,
        Self::MissingTensor(_) | Self::UnaccountedTensors { .. } => NOT_COVERED,
        _ => INVALID_MODEL,
    }
    LoadError {
        Self::Model(error) => error.category(),
        Self::Recipe(cause) => cause.category(),
        Self::NotCovered { .. } => NOT_COVERED,
        Self::InvalidOption { .. } => INVALID_ARGUMENT,
        Self::UnsupportedDevice(_) | Self::Device { .. } => DEVICE,
        Self::DoesNotFit(_) => DOES_NOT_FIT,
        Self::Weights(_) => INVALID_MODEL,
        Self::Resources(_) => RESOURCES,
    }
    RequestError {
        Self::ContextLength { .. } => CONTEXT_LENGTH,
        Self::QueueFull => QUEUE_FULL,
        Self::Invalid { .. } => INVALID_VALUE,
        Self::Stopped => CLOSED,
    }
    GenerationError {
        Self::Schema(_) => INVALID_VALUE,
        Self::Stopped => CLOSED,
        Self::NotFinite | Self::Step(_) | Self::AlreadyRead => GENERATION_FAILED,
    }
    MeasureError {
        Self::Request(error) => error.category(),
        Self::Generation(error) => error.category(),
    }
    ServerError {
        Self::Invalid { .. } => INVALID_ARGUMENT,
        Self::KeyRequired { .. } => KEY_REQUIRED,
        Self::PortBusy { .. } => PORT_BUSY,
        Self::Listen { .. } => IO,
        Self::Start { .. } => START_FAILED,
        Self::Load(error) => error.category(),
    }
    ConfigError {
        _ => INVALID_CONFIG,
    }
    SwitchError {
        Self::Unknown { .. } => MODEL_NOT_FOUND,
        Self::Failed { .. } => SWITCH_FAILED,
        Self::Stopped => CLOSED,
    }
    EndpointError {
        Self::Address(_) | Self::Confirmation => INVALID_ARGUMENT,
        Self::Key(_) => KEY_REFUSED,
        Self::Unreachable(_) => UPSTREAM_UNREACHABLE,
        Self::NotReady(_) => UPSTREAM_NOT_READY,
        Self::File { .. } => ENDPOINT_FILE,
    }
    FetchError {
        Self::Model(error) => error.category(),
        Self::NoSpace { .. } => NO_SPACE,
        Self::Occupied { .. } => DIRECTORY_OCCUPIED,
        Self::Stopped => CANCELLED,
    }
    SshError {
        Self::Line(_) | Self::Invalid(_) => INVALID_ARGUMENT,
        Self::Unreachable { .. } | Self::Lost { .. } | Self::TimedOut(_) => SSH_UNREACHABLE,
        Self::LoginRefused { .. } => LOGIN_REFUSED,
        Self::HostKeyChanged { .. } => HOST_KEY_CHANGED,
        Self::Stopped => CANCELLED,
        _ => SSH_FAILED,
    }
    NomadError {
        Self::Config { .. } => INVALID_CONFIG,
        Self::Invalid(_) => INVALID_ARGUMENT,
        Self::Busy(_) => NOMAD_BUSY,
        Self::Overruled => OVERRULED,
        Self::Stopped => CANCELLED,
        _ => NOMAD_FAILED,
    }
    ReportError {
        Self::Io { .. } => IO,
        Self::SameVariable { .. } | Self::Nul(_) => INVALID_ARGUMENT,
    }
    KnowledgeError {
        Self::Unreachable { .. } => UNREACHABLE,
        Self::Refused { .. } | Self::DubiousOwnership { .. } => REFUSED,
        Self::NotAWorkspace { .. } => NOT_A_WORKSPACE,
        Self::Busy { .. } => WORKSPACE_BUSY,
        Self::Forbidden { .. } => FORBIDDEN,
        Self::ScriptsNotApproved { .. } => NOT_APPROVED,
        Self::Invalid(_) => INVALID_ARGUMENT,
        Self::Stopped => CANCELLED,
        Self::Damaged { .. } | Self::NewerFormat { .. } => DAMAGED_STATE,
        Self::Io { .. } => IO,
        _ => KNOWLEDGE_FAILED,
    }
    RaceError {
        Self::Model(error) => error.category(),
        Self::Knowledge(error) => error.category(),
        Self::Invalid(_) => INVALID_ARGUMENT,
        Self::NoSuchVictory { .. } => NO_SUCH_VICTORY,
        Self::Unsettled { .. } => UNSETTLED,
        Self::Thread(_) => RESOURCES,
        _ => KNOWLEDGE_FAILED,
    }
    ReferenceError {
        Self::Model(error) => error.category(),
        Self::Missing { .. } | Self::Python { .. } | Self::UrlCannotTeach => NO_REFERENCE,
        Self::Io { .. } => IO,
        Self::Stopped => CANCELLED,
        _ => REFERENCE_FAILED,
    }
    GateError {
        Self::Model(error) => error.category(),
        Self::Sandbox(_) => SANDBOX,
        Self::Stopped => CANCELLED,
        _ => INVALID_ARGUMENT,
    }
    AgentError {
        Self::Invalid(_) => INVALID_ARGUMENT,
        Self::Knowledge(error) => error.category(),
        Self::Sandbox(_) => SANDBOX,
        Self::Stopped => CANCELLED,
        _ => AGENT_FAILED,
    }
    LearnError {
        Self::Model(error) => error.category(),
        Self::Knowledge(error) => error.category(),
        Self::Race(error) => error.category(),
        Self::Reference(error) => error.category(),
        Self::Gates(error) => error.category(),
        Self::Agent(error) => error.category(),
        Self::NotApproved { .. } => NOT_APPROVED,
        Self::Invalid(_) => INVALID_ARGUMENT,
        Self::Role(_) => ROLE_FAILED,
        Self::Stopped => CANCELLED,
        Self::Unexpected(_) => UNEXPECTED_EVENT,
    }
    TuneError {
        Self::Model(error) => error.category(),
        Self::Knowledge(error) => error.category(),
        Self::Race(error) => error.category(),
        Self::Reference(error) => error.category(),
        Self::Gates(error) => error.category(),
        Self::Learn(error) => error.category(),
        Self::Agent(error) => error.category(),
        Self::NotLearned(_) => NOT_LEARNED,
        Self::Baseline(_) => BASELINE_FAILED,
        Self::Proposer(_) => ROLE_FAILED,
        Self::Stopped => CANCELLED,
        Self::Unexpected(_) => UNEXPECTED_EVENT,
        _ => INVALID_ARGUMENT,
    }
}
