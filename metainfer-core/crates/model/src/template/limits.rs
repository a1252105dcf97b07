//! Limits on rendering. A template is a program, and a request chooses its input.

use std::io;

use metainfer_util::preparation::check_budget;
use minijinja::{Error, ErrorKind, Template, Value};

/// One for each instruction, and for each 64 bytes that a template creates or scans.
pub(super) const FUEL: u64 = 20_000_000;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// For printed values, since a template can create a namespace that contains itself.
pub(super) const MAX_DEPTH: usize = 200;

pub(super) fn create_error(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// Fails if a text of this length is too long, or if the request has been cancelled or has timed out.
pub(super) fn check_output_length(length: usize) -> Result<(), Error> {
    if length > MAX_OUTPUT_BYTES {
        return Err(create_error(format!("the rendered text exceeds {MAX_OUTPUT_BYTES} bytes")));
    }
    check_budget().map_err(|error| create_error(error.to_string()))
}

pub(super) fn render_within_limits(template: &Template<'_, '_>, context: Value) -> Result<String, Error> {
    let mut output = LimitedOutput::default();
    let result = template.render_captured_to(context, &mut output).map(drop);
    output.error.map_or(result, Err)?;
    Ok(String::from_utf8_lossy(&output.bytes).into_owned())
}

#[derive(Default)]
struct LimitedOutput {
    bytes: Vec<u8>,
    error: Option<Error>,
}

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(error) = check_output_length(self.bytes.len() + bytes.len()) {
            self.error = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use metainfer_test_support::run_cancelled;

    use super::*;

    fn render(source: &str, fuel: u64) -> Result<String, Error> {
        let mut environment = super::super::python::create_environment().unwrap();
        assert_eq!(environment.fuel(), Some(FUEL));
        environment.set_fuel(Some(fuel));
        let context = minijinja::context! { text => "x".repeat(1 << 20) };
        render_within_limits(&environment.template_from_str(source)?, context)
    }

    #[test]
    fn rendering_stops_at_the_limits_on_instructions_and_output() {
        for (source, fuel, cause) in [
            // The full amount takes seconds in a debug build.
            ("{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", FUEL / 200, "fuel"),
            ("{% for i in range(9999) %}{{ text }}{% endfor %}", FUEL, "exceeds 67108864 bytes"),
            ("{% set json = range(9999)|list|tojson(indent=text) %}", FUEL, "exceeds 67108864 bytes"),
        ] {
            let error = render(source, fuel).unwrap_err();
            assert!(error.to_string().contains(cause), "{source}: {error}");
        }
    }

    #[test]
    fn rendering_stops_when_the_request_is_cancelled() {
        assert_eq!(render("{{ 1 }}", FUEL).unwrap(), "1");
        assert!(run_cancelled(|| render("{{ 1 }}", FUEL)).is_err());
    }
}
