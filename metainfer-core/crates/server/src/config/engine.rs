//! The built-in engine's keys in a model's table, which are defined in `metainfer_options`.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use metainfer_engine::{EngineOptions, EngineOverrides, weight_cache};

use super::document::Key;
use super::file::{Table, get_value};
use super::model::resolve_path;
use super::reader::{Reader, Result};

#[derive(Clone, Default)]
pub struct Settings {
    pub options: EngineOptions,
    /// The names of the options that were set explicitly, which take precedence over tuned settings.
    pub chosen: Vec<&'static str>,
    pub is_untuned: bool,
}

impl Reader<'_> {
    pub(super) fn read_settings(&self, table: &Table) -> Result<Settings> {
        macro_rules! read_key {
            (parsed, $key:expr) => {
                self.parse_key($key)?
            };
            (count, $key:expr) => {
                self.read_count($key)?
            };
            (model, $key:expr) => {
                get_value($key).map(|model| resolve_path(&self.directory, &self.expand_home(&model)))
            };
            (directory, $key:expr) => {
                get_value($key).map(|name| self.resolve_cache_directory(name))
            };
            ($plain:ident, $key:expr) => {
                get_value($key)
            };
        }
        macro_rules! read_overrides {
            ($($(#[$doc:meta])* $name:ident: $field:ty = $default:expr, $kind:ident $value:tt, arg $flag:tt;)*) => {
                EngineOverrides { $($name: read_key!($kind, &table.$name)),* }
            };
        }
        let overrides = metainfer_options::with_engine_options!(read_overrides);
        let mut options = self.engine.clone();
        overrides.apply(&mut options);
        Ok(Settings { options, chosen: overrides.list_names(), is_untuned: get_value(&table.tuned) == Some(false) })
    }

    fn parse_key<T: FromStr<Err: Display>>(&self, key: &Key<String>) -> Result<Option<T>> {
        let parsed = key.as_ref().map(|text| text.get_ref().parse().map_err(|error| self.error_at(text, error)));
        parsed.transpose()
    }

    /// Resolves `name` against the config file's directory, unless it disables the cache.
    fn resolve_cache_directory(&self, name: String) -> PathBuf {
        weight_cache::parse_directory(self.expand_home(&name))
            .map_or_else(|| name.into(), |cache| self.directory.join(cache))
    }
}
