//! Limits on the work and the memory of compiling one grammar. They count operations, so whether a schema is accepted
//! does not depend on the machine's load.

use metainfer_util::preparation::check_budget;

const MAX_STEPS: usize = 4_000_000;
const MAX_RULES: usize = 20_000;
const MAX_TEXT_BYTES: usize = 4 << 20;
/// In derivre's unit, of which it spends about 20,000 per millisecond.
const MAX_REGEX_FUEL: u64 = 20_000_000;

/// What the schemas and regular expressions of one grammar have consumed so far.
#[derive(Default)]
pub struct Budget {
    step_count: usize,
    rule_count: usize,
    text_bytes: usize,
    regex_fuel: u64,
}

impl Budget {
    /// A step is about one visit of a subschema.
    pub(super) fn charge_steps(&mut self, count: usize) -> Result<(), String> {
        self.step_count = self.step_count.saturating_add(count);
        check_limit(self.step_count <= MAX_STEPS, || {
            "the schema's `allOf`, `anyOf`, `oneOf` and `$ref` multiply out to too many cases".to_owned()
        })
    }

    pub(super) fn charge_rule(&mut self, bytes: usize) -> Result<(), String> {
        self.rule_count += 1;
        check_limit(self.rule_count <= MAX_RULES, || format!("the grammar has more than {MAX_RULES} rules"))?;
        self.charge_text(bytes)
    }

    /// For generated rules and regular expressions.
    pub fn charge_text(&mut self, bytes: usize) -> Result<(), String> {
        self.text_bytes = self.text_bytes.saturating_add(bytes);
        check_limit(self.text_bytes <= MAX_TEXT_BYTES, || format!("the grammar exceeds {MAX_TEXT_BYTES} bytes"))
    }

    pub(super) fn charge_regex_fuel(&mut self, fuel: u64) -> Result<(), String> {
        self.regex_fuel = self.regex_fuel.saturating_add(fuel);
        check_limit(self.regex_fuel <= MAX_REGEX_FUEL, || {
            "the grammar's regular expressions together are too complex to analyze".to_owned()
        })
    }
}

fn check_limit(is_within_limit: bool, format_error: impl FnOnce() -> String) -> Result<(), String> {
    check_budget().map_err(|error| error.to_string())?;
    if is_within_limit { Ok(()) } else { Err(format_error()) }
}
