//! What the learning and tuning loops share: their options, and roles that the caller implements as callbacks.

use std::collections::BTreeMap;

use metainfer_cli::options::LoopOverrides;
use metainfer_knowledge::Source;
use metainfer_util::StopFlag;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::arguments::parse_value;
use super::gates::VerificationOptions;
use super::values::NonNegative;
use super::{Error, Job, Result};

#[derive(Deserialize, JsonSchema)]
pub(super) struct LoopOptions {
    #[serde(rename = "...verification")]
    pub verification: VerificationOptions,
    /// The model's display name.
    pub label: Option<String>,
    #[serde(rename = "...overrides")]
    pub overrides: LoopOverrides,
    /// The names of the roles that the caller implements.
    #[schemars(skip)]
    #[serde(default)]
    pub roles: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Spend {
    /// The cost of the call, in dollars.
    spend: Option<NonNegative>,
}

/// A role's result. A plain string is equivalent to this without `spend`.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Text {
    #[schemars(required)]
    pub text: Option<String>,
}

pub(super) enum RoleError {
    Stopped,
    Failed(String),
}

/// The roles that the caller implements.
pub(super) struct RoleCallbacks<'a> {
    job: &'a Job,
    names: Vec<String>,
    /// The cost that the callbacks have reported since the loop last took it.
    pub spend: f64,
}

impl<'a> RoleCallbacks<'a> {
    /// Returns `None` if there are no callbacks. The first of `valid_names` is the loop's mandatory role.
    pub fn new(job: &'a Job, names: Vec<String>, valid_names: &[&str]) -> Result<Option<Self>> {
        let reason = match names.iter().find(|name| !valid_names.contains(&name.as_str())) {
            Some(name) => format!("unknown role `{name}`; expected any of {}", valid_names.join(", ")),
            None if names.is_empty() => return Ok(None),
            None if names.iter().any(|name| name == valid_names[0]) => {
                return Ok(Some(Self { job, names, spend: 0.0 }));
            }
            None => format!("the role `{}` is required", valid_names[0]),
        };
        Err(Error::invalid_option("roles", reason))
    }

    /// Invokes the callback that the `role` tag of `call` names. Returns `None` if the caller does not implement it.
    pub fn invoke<R: DeserializeOwned, T>(
        &mut self,
        call: impl Serialize,
        stop: &StopFlag,
        convert: impl FnOnce(R) -> Result<T>,
    ) -> Result<Option<T>, RoleError> {
        let call = json!(call);
        let Some(role) = self.names.iter().find(|&name| call["role"] == *name).cloned() else { return Ok(None) };
        let result = self.job.call_role(call, stop).ok_or(RoleError::Stopped)?;
        let result = result.map_err(|reason| RoleError::Failed(format!("`{role}` failed: {reason}")))?;
        let converted = self.parse_result(result).and_then(convert).map(Some);
        converted.map_err(|error| RoleError::Failed(format!("`{role}` returned an invalid result: {error}")))
    }

    /// Counts `spend` even if the rest of the result is invalid.
    fn parse_result<R: DeserializeOwned>(&mut self, result: Value) -> Result<R> {
        let mut result = if result.is_string() { json!({"text": result}) } else { result };
        let spend = result.as_object_mut().and_then(|fields| fields.shift_remove("spend"));
        let Spend { spend } = parse_value(json!({"spend": spend})).map_err(Error::invalid)?;
        self.spend += NonNegative::or_zero(spend);
        parse_value(result).map_err(Error::invalid)
    }
}

/// The text of each file by its path.
pub(super) type Files = BTreeMap<String, String>;

pub(super) fn list_files(source: &Source) -> Files {
    source.paths().filter_map(|path| Some((path.to_owned(), source.text(path)?.to_owned()))).collect()
}
