//! The architecture table in the docs, generated from the shipped recipes and their evidence.

use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::{Recipe, fixture, get_shipped_recipes};

const NOTES_DIRECTORY: &str = "notebooks-cn/02_model_specifics";
const HEADING: &str = "| `model_type` | Recipe | Checked on | Pinned keys |\n|---|---|---|---|\n";
/// Keys that transformers gives every class, and that no language model sets.
const ALWAYS_PINNED: [&str; 2] = ["is_causal", "per_layer_config"];

#[derive(Deserialize)]
struct Evidence {
    format: u64,
    learned: bool,
    /// The model on whose real weights the recipe passed the gates.
    real_weights: Option<String>,
}

fn format_row(root: &Path, recipe: &Recipe) -> String {
    let directory = format!("{NOTES_DIRECTORY}/{}", recipe.name);
    assert!(root.join(&directory).join("README.md").is_file(), "{directory} has no note");
    assert!(fixture(&format!("references/{}.json", recipe.name)).is_file(), "no test runs {directory}");
    let evidence = fs::read(root.join(&directory).join("evidence.json")).unwrap();
    let Evidence { format, learned, real_weights } = serde_json::from_slice(&evidence).unwrap();
    assert_eq!(format, 1);

    let list = |words: Vec<&String>| words.iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ");
    let types = list(recipe.model_types.iter().collect());
    let origin = if learned { "learned" } else { "written" };
    let weights = real_weights.map_or("random weights".into(), |model| format!("**real weights**: `{model}`"));
    let pins = list(recipe.config.pinned.keys().filter(|key| !ALWAYS_PINNED.contains(&key.as_str())).collect());
    format!("| {types} | [{origin}](../../{directory}) | {weights} | {pins} |\n")
}

#[test]
fn architecture_table_in_docs_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    let page = root.join("docs/reference/models.md");
    let text = fs::read_to_string(&page).unwrap().replace("\r\n", "\n");
    let (before, rest) = text.split_once(HEADING).unwrap();
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
    let rows: String = get_shipped_recipes().iter().map(|recipe| format_row(&root, recipe)).collect();
    let current = format!("{before}{HEADING}{rows}{after}");
    if std::env::var_os("METAINFER_TEST_REWRITE").is_some() {
        fs::write(page, current).unwrap();
    } else {
        assert!(text == current, "run this test with METAINFER_TEST_REWRITE=1, which writes these rows:\n{rows}");
    }
}
