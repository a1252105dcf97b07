//! The knowledge repository: a git remote that a fleet shares, and each machine's clone of it, its [`Workspace`].
//!
//! Machines read git objects and build commits from a [`Change`] alone, so nothing in a work tree is ever published
//! or trusted. Every call blocks.
//!
//! ```no_run
//! # mod metainfer_core { pub use metainfer_knowledge as knowledge; }
//! use metainfer_core::knowledge::{self, Change, InitOptions, Note, Origin, Severity, Workspace, Writer};
//!
//! # fn main() -> Result<(), knowledge::KnowledgeError> {
//! knowledge::init("/shared/knowledge.git", &InitOptions::default())?;
//! let workspace = Workspace::join("/shared/knowledge.git", "workspace", "gpu-1")?;
//! let origin = Origin::new(workspace.machine_id(), "evo-001");
//! let note = Note::issue(&origin, "第 0 层不一致", "旋转方式不对", Severity::Major, "从位置 1 起输出不同。");
//! workspace.publish(Writer::Learner, Change::new("Report a mismatch").note(&note))?;
//! # Ok(())
//! # }
//! ```

#![deny(unsafe_code)]

#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod coverage;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod loading;
#[doc(hidden)]
pub mod python;
#[doc(hidden)]
pub mod race;
mod repository;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod tuned;

pub use repository::*;
