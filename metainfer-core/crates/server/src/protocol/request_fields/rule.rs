//! One row of the table of request fields.

use serde_json::Value;

use super::table::{ALL_ROUTES, ALL_SERVERS};
use crate::protocol::fields::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handling {
    /// The built-in engine applies it. Responses and Messages copy it to the chat request.
    Honored,
    /// As `Honored`, but Responses and Messages convert it explicitly.
    Translated,
    /// The built-in engine rejects every value that is not neutral.
    Refused,
    Ignored,
}

#[derive(Debug)]
pub(super) struct Rule {
    /// Separated by spaces. A dot selects a nested field.
    names: &'static str,
    /// Other names of the one field in `names`, each with the servers that read it.
    aliases: &'static [(&'static str, u8)],
    pub handling: Handling,
    /// A bit set of the routes on which `handling` applies.
    pub routes: u8,
    /// On other routes no server gives the field a meaning. Otherwise it is refused there.
    pub is_ignored_elsewhere: bool,
    /// A bit set of the upstream servers that read `names`.
    servers: u8,
    /// The JSON values, separated by commas, that have no effect. `""` and `[]` are always neutral.
    pub neutral_values: &'static str,
    /// For a refused field, the feature that it requests.
    pub description: &'static str,
}

pub(super) const fn honor(names: &'static str, routes: u8, description: &'static str) -> Rule {
    Rule {
        names,
        aliases: &[],
        handling: Handling::Honored,
        routes,
        is_ignored_elsewhere: false,
        servers: ALL_SERVERS,
        neutral_values: "",
        description,
    }
}

pub(super) const fn translate(names: &'static str, routes: u8, description: &'static str) -> Rule {
    Rule { handling: Handling::Translated, ..honor(names, routes, description) }
}

pub(super) const fn refuse(names: &'static str, routes: u8, servers: u8, description: &'static str) -> Rule {
    Rule { handling: Handling::Refused, servers, ..honor(names, routes, description) }
}

pub(super) const fn ignore(names: &'static str, description: &'static str) -> Rule {
    Rule { handling: Handling::Ignored, ..honor(names, ALL_ROUTES, description) }
}

impl Rule {
    pub const fn read_by(self, servers: u8) -> Self {
        Self { servers, ..self }
    }

    pub const fn aliases(self, aliases: &'static [(&'static str, u8)]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn neutral(self, neutral_values: &'static str) -> Self {
        Self { neutral_values, ..self }
    }

    pub const fn ignored_elsewhere(self) -> Self {
        Self { is_ignored_elsewhere: true, ..self }
    }

    /// Each name and alias, with the servers that read it.
    pub fn list_names(&self) -> impl Iterator<Item = (&'static str, u8)> + use<> {
        let servers = self.servers;
        self.names.split(' ').map(move |name| (name, servers)).chain(self.aliases.iter().copied())
    }

    /// The names of the same field as `name`, the primary one first.
    pub fn list_synonyms(&self, name: &str) -> impl Iterator<Item = (&'static str, u8)> {
        self.list_names().filter(move |&(other, _)| other == name || !self.aliases.is_empty())
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.list_names().any(|(candidate, _)| candidate == name)
    }

    pub fn is_neutral(&self, field: &Field) -> bool {
        let values = serde_json::from_str::<Vec<Value>>(&format!("[{}]", self.neutral_values)).unwrap_or_default();
        let is_equal = |value: &Value| match value.as_f64() {
            Some(number) => field.value.as_f64() == Some(number),
            None => value == field.value,
        };
        field.value == "" || field.value.as_array().is_some_and(Vec::is_empty) || values.iter().any(is_equal)
    }
}
