//! Generates the bindings' type declarations, and Node's table of keys to convert, from the Rust types.
//!
//! The output is checked in. To update it, run `METAINFER_UPDATE_TYPES=1 cargo test -p metainfer-host`.

mod exports;
mod python;
mod typescript;

use std::fs;
use std::path::Path;

/// Everything after the line with this text is generated. What precedes it is written by hand.
const MARKER: &str =
    "Generated from the Rust types by metainfer-host's `codegen` module. Do not edit below this line.\n";

#[test]
fn generated_files_are_up_to_date() {
    let mut schemas = exports::collect_schemas();
    let files = [
        ("bindings-python/metainfer/options.py", python::render_options(&schemas)),
        ("bindings-python/metainfer/results.py", python::render_results(&schemas)),
        ("bindings-node/types/generated.d.ts", typescript::render_types(&schemas)),
        ("bindings-node/lib/shapes.js", typescript::render_shapes(&mut schemas)),
    ];
    for (name, generated) in files {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..").join(name);
        let text = fs::read_to_string(&path).unwrap();
        let (header, current) = text.split_once(MARKER).expect("the file has the marker");
        if std::env::var_os("METAINFER_UPDATE_TYPES").is_some() {
            fs::write(&path, format!("{header}{MARKER}{generated}")).unwrap();
        } else {
            assert!(current == generated, "{name} is out of date; rerun this test with METAINFER_UPDATE_TYPES=1");
        }
    }
}
