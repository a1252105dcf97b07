//! Random completions under generated schemas, validated by Python's jsonschema.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use metainfer_test_support::needs;

use super::*;

const SEED: u64 = 1;
const SCHEMA_COUNT: usize = 64;
const COMPLETION_COUNT: usize = 3;
const MAX_TOKENS: usize = 1500;

fn run_validator(python: &Path, arguments: &[&str], input: &str) -> String {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/schemas/validator.py");
    let output = Command::new(python).arg(script).args(arguments).stdin(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Draws from one class of bytes at a time, so that strings end and numbers reach their bounds.
/// `None` if the completion does not end within `MAX_TOKENS`.
fn sample_completion(
    harness: &Harness,
    matcher: &GrammarMatcher,
    random: &mut fastrand::Rng,
) -> Result<Option<String>, String> {
    const CLASSES: [&[u8]; 8] = [b"\"]}", b"\"]}", b",:@", b"0", b"9", b"0123456789.-", b"absize\\u", b""];
    let (mut matcher, mut bytes, mut class) = (matcher.clone_at_start(), Vec::new(), CLASSES[0]);
    for _ in 0..MAX_TOKENS {
        if random.u8(..3) == 0 {
            class = random.choice(CLASSES).unwrap();
        }
        let allowed: Vec<_> = matcher.allowed.iter().collect();
        let is_preferred = |&&id: &&u32| harness.tokenizer.token_bytes(id).iter().any(|byte| class.contains(byte));
        let preferred: Vec<_> = allowed.iter().filter(is_preferred).collect();
        let &id = random.choice(preferred).or_else(|| random.choice(&allowed)).ok_or("no token is allowed")?;
        if id == END || allowed.contains(&END) && random.u8(..8) == 0 {
            return Ok(Some(String::from_utf8(bytes).unwrap()));
        }
        bytes.extend(harness.tokenizer.token_bytes(id));
        matcher.advance(id).map_err(|error| format!("{error} after {}", String::from_utf8_lossy(&bytes)))?;
    }
    Ok(None)
}

#[test]
fn every_completion_satisfies_its_schema_and_no_accepted_schema_fails_during_generation() {
    let Some(python) = needs::installed("METAINFER_TEST_PYTHON") else { return };
    let (harness, mut random) = (Harness::new(), fastrand::Rng::with_seed(SEED));
    let (mut results, mut completion_count) = (String::new(), 0);
    let cases = run_validator(&python, &["generate", &SEED.to_string(), &SCHEMA_COUNT.to_string()], "");
    for (index, line) in cases.lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        let schema = &case["schema"];
        let scalars = case["scalars"].as_array().unwrap().iter().map(|pair| (pair[0].to_string(), pair[1] == true));
        let matcher = match harness.compile(schema, Unsupported::Reject) {
            Ok(matcher) => matcher,
            Err(error) => {
                let is_unsatisfiable =
                    error.starts_with("Unsatisfiable") && scalars.clone().all(|(_, is_valid)| !is_valid);
                // The first schema is pydantic's.
                assert!(index > 0 && (is_unsatisfiable || error.contains("cannot be enforced")), "{error}: {schema}");
                continue;
            }
        };
        let mut outputs = Vec::new();
        for (text, is_valid) in scalars.filter(|(_, is_valid)| *is_valid || index % 4 == 0) {
            // Other numerals have an equal one that is accepted, such as `1` for `1.0`, or `0.50` for `0.5` under
            // `multipleOf`. Only Python's `\w` matches letters outside ASCII.
            let is_canonical = !text.contains("e-")
                && !text.ends_with(".0")
                && text.len() < 16
                && text.is_ascii()
                && !(text.contains('.') && line.contains("multipleOf"));
            let is_accepted = harness.accepts(&matcher, &text);
            assert!(is_accepted || !is_valid || !is_canonical, "{text} is rejected under {schema}");
            outputs.extend(is_accepted.then_some(text));
        }
        for _ in 0..COMPLETION_COUNT {
            let output =
                sample_completion(&harness, &matcher, &mut random).unwrap_or_else(|error| panic!("{error}: {schema}"));
            completion_count += usize::from(output.is_some());
            outputs.extend(output);
        }
        // As it was written: parsing has rounded its integers beyond 64 bits.
        results += &format!("{}, \"outputs\": {}}}\n", &line[..line.len() - 1], json!(outputs));
    }
    assert_eq!(run_validator(&python, &["validate"], &results), "");
    assert!(completion_count > SCHEMA_COUNT * COMPLETION_COUNT / 2, "only {completion_count} completions ended");
}
