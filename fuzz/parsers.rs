//! The fuzz target. The parsers and their checks are in `metainfer-core/crates/server/src/fuzzing.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    metainfer_core::server::fuzzing::parse(input);
});
