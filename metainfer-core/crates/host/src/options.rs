//! Groups of options that several operations take. Each overrides the library's `from_env` defaults.

use metainfer_engine::EngineOverrides;
use metainfer_knowledge::{Workspace, WorkspaceOptions};
use metainfer_model::Recipe;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::values::{FilePath, Secret, set_field, set_fields};
use super::{Job, Result};

/// The arguments of an operation on a model.
#[derive(Deserialize, JsonSchema)]
pub(super) struct WithModel<T> {
    pub model: String,
    #[serde(rename = "...options")]
    pub options: T,
}

/// The address and credentials of an object store.
#[derive(Deserialize, JsonSchema)]
pub(super) struct StoreOptions {
    endpoint: Option<String>,
    region: Option<String>,
    key_id: Option<String>,
    secret: Option<Secret>,
    session_token: Option<Secret>,
}

/// How a Hugging Face id or an object store's URL is downloaded.
#[derive(Default, Deserialize, JsonSchema)]
pub(super) struct HubOptions {
    /// Uses only files that are already downloaded.
    offline: Option<bool>,
    hub_endpoint: Option<String>,
    hub_token: Option<Secret>,
    hub_cache: Option<FilePath>,
    /// The number of parallel connections.
    connections: Option<usize>,
    cos: Option<StoreOptions>,
    s3: Option<StoreOptions>,
}

impl HubOptions {
    pub fn resolve(self) -> metainfer_download::HubOptions {
        let mut hub = metainfer_download::HubOptions::from_env();
        set_fields!(self, hub => offline, connections);
        set_field(&mut hub.endpoint, self.hub_endpoint);
        set_field(&mut hub.token, self.hub_token);
        set_field(&mut hub.cache, self.hub_cache);
        for (overrides, store) in [(self.cos, &mut hub.cos), (self.s3, &mut hub.s3)] {
            if let Some(overrides) = overrides {
                set_fields!(overrides, store => endpoint, region, key_id, secret, session_token);
            }
        }
        hub
    }
}

/// The options of an operation that may download a model.
#[derive(Deserialize, JsonSchema)]
pub(super) struct FetchOptions {
    #[serde(rename = "...hub")]
    pub hub: HubOptions,
}

/// How to load and run a model.
#[derive(Default, Deserialize, JsonSchema)]
pub(super) struct EngineOptions {
    #[serde(rename = "...overrides")]
    pub overrides: EngineOverrides,
    /// Additional recipes, as TOML text.
    recipes: Option<Vec<RecipeToml>>,
    #[serde(rename = "...hub")]
    hub: HubOptions,
}

impl EngineOptions {
    pub fn resolve(self) -> metainfer_engine::EngineOptions {
        let mut options = metainfer_engine::EngineOptions::from_env();
        self.overrides.apply(&mut options);
        options.recipes.extend(self.recipes.into_iter().flatten().map(|toml| toml.0));
        options.hub = self.hub.resolve();
        options
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
struct RecipeToml(#[schemars(with = "String")] Recipe);

impl TryFrom<String> for RecipeToml {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Recipe::parse(&text).map(Self).map_err(|error| error.to_string())
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct WorkspaceChoice {
    /// The workspace whose recipes and tuned settings apply: an open one, its directory, or false for none.
    /// Defaults to the default workspace, if it exists.
    #[schemars(with = "Option<Value>")]
    #[schemars(extend("python" = "Workspace | StrPath | Literal[False]", "typescript" = "Workspace | string | false"))]
    workspace: Option<WorkspaceLocation>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a workspace, a path or false")]
enum WorkspaceLocation {
    UseDefault(bool),
    Directory(std::path::PathBuf),
}

impl WorkspaceChoice {
    /// A workspace that is already open arrives as one of the job's handles.
    pub fn open(&self, job: &Job) -> Result<Option<Workspace>> {
        let workspace = match (job.find_resource::<Workspace>()?, &self.workspace) {
            (Some(workspace), _) => Some(Workspace::clone(&workspace)),
            (None, Some(WorkspaceLocation::UseDefault(false))) => None,
            (None, location) => {
                let mut options = WorkspaceOptions::from_env();
                if let Some(WorkspaceLocation::Directory(directory)) = location {
                    options.folder = Some(directory.clone());
                }
                metainfer_knowledge::loading::open_optional_workspace(&options)?
            }
        };
        Ok(workspace.map(|workspace| workspace.interruptible(job.stop_flag())))
    }
}
