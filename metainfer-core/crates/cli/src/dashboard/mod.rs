//! The dashboard: a single page of a fleet's races, tuning and notes, read only from the knowledge repository.
//!
//! A thread polls the remote and indexes its latest commit. The routes serve the index as JSON, and the files in
//! `page/` render it. Nothing here needs the engine.

pub mod command;
mod fleet;
mod index;
mod markdown;
mod notes;
mod poller;
mod round;
mod routes;

/// Bounds the length of untrusted text from other machines.
fn truncate(text: &str) -> String {
    const MAX_CHARS: usize = 800;
    metainfer_util::text::truncate(text, MAX_CHARS)
}

/// Converts RFC 3339 to milliseconds since the Unix epoch.
fn parse_time_ms(text: &str) -> Option<i64> {
    chrono::DateTime::parse_from_rfc3339(text).ok().map(|time| time.timestamp_millis())
}
