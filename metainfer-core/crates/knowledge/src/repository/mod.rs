//! The git repository itself: workspaces, snapshots, notes, and publishing changes.

mod change;
mod commit;
mod doctor;
mod environment;
mod error;
mod git;
mod init;
mod join;
#[doc(hidden)]
pub mod layout;
mod names;
mod note;
mod options;
mod process;
mod publish;
#[cfg_attr(not(feature = "engine"), allow(dead_code))]
mod recipes;
mod redaction;
mod ref_repair;
mod remote;
mod repair;
mod scripts;
mod snapshot;
mod source;
#[doc(hidden)]
pub mod store;
#[cfg(all(test, unix))]
mod tests;
mod work_tree;
mod workspace;

pub use change::{Change, Writer};
#[doc(hidden)]
pub use doctor::DoctorExtension;
pub use doctor::{Check, CheckStatus};
pub use error::KnowledgeError;
use error::Result;
pub(crate) use git::PushResult;
pub use init::{InitOptions, InitReport, init};
#[doc(hidden)]
pub use join::join;
#[doc(hidden)]
pub use layout::MODELS;
#[doc(hidden)]
pub use names::{compute_short_hash, generate_random_name, to_safe_name};
#[doc(hidden)]
pub use note::collapse_whitespace;
pub use note::{Issue, Note, Origin, Severity};
pub use options::WorkspaceOptions;
pub use publish::{Published, SyncReport};
#[doc(hidden)]
pub use redaction::MODEL_PLACEHOLDER;
pub use scripts::Scripts;
pub use snapshot::Snapshot;
pub use source::Source;
#[doc(hidden)]
pub use source::read_agent_output;
pub use workspace::Workspace;
