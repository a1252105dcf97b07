//! The checks that `Workspace::doctor` gains when this crate is linked: both loops' state files, and the sandbox.

use metainfer_knowledge::CheckStatus::{Failed, Ok as Passed, Warning};
use metainfer_knowledge::{Check, DoctorExtension, Workspace};

use crate::loops::Store;
use crate::sandbox::Sandbox;
use crate::{evolution, tuning};

inventory::submit!(DoctorExtension(add_checks));

fn add_checks(workspace: &Workspace, checks: &mut Vec<Check>) {
    let learning_error = Store::<evolution::State>::new(workspace.folder()).load_state().err();
    if let Some(error) = learning_error.or_else(|| Store::<tuning::State>::new(workspace.folder()).load_state().err())
        && let Some(check) = checks.iter_mut().find(|check| check.name == "private_state" && check.status == Passed)
    {
        (check.status, check.detail) = (Failed, error.to_string());
    }
    let (status, detail) = match (Sandbox::Auto.check(), Sandbox::Landlock.check()) {
        (Ok(Sandbox::Bubblewrap), Ok(_)) => (Passed, "bubblewrap works and is used; landlock works too".into()),
        (Ok(sandbox), _) => (Passed, format!("only {sandbox} works, and is used")),
        // Only a warning: serving, learning and tuning recipes need no sandbox.
        (Err(error), _) => (Warning, error.to_string()),
    };
    checks.push(Check { name: "sandbox", status, detail });
}
