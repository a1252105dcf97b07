//! Downloads from a hub that returns 429.

use std::thread;
use std::time::{Duration, Instant};

use metainfer_util::StopFlag;
use ureq::http::HeaderMap;

use super::{MODEL, Setup};
use crate::rate_limit::RateLimit;
use crate::{FetchError, FetchOptions, fetch};

#[test]
fn uses_longest_delay_from_headers() {
    let now = "2027-01-10T03:00:00Z".parse().unwrap();
    let quotas = r#""day";r=9;t=9000, "resolvers"; r=0; t=55"#;
    for (status, headers, expected) in [
        (429, &[("retry-after", "7")][..], Some("HTTP status 429, retry after 7 s")),
        (503, &[("retry-after", "Sun, 10 Jan 2027 03:02:00 GMT")], Some("HTTP status 503, retry after 120 s")),
        (429, &[("retry-after", "1"), ("ratelimit", quotas)], Some("HTTP status 429, retry after 55 s")),
        (429, &[("retry-after", "soon")], Some("HTTP status 429")),
        (503, &[], None),
        (200, &[("ratelimit", r#""resolvers";r=0;t=55"#)], None),
    ] {
        let headers: HeaderMap =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        assert_eq!(RateLimit::from_response(status, &headers, now).map(RateLimit::describe).as_deref(), expected);
    }
}

#[test]
fn retries_rate_limited_lookup_and_download() {
    for (prefix, headers) in [("HEAD", "retry-after: 1\r\n"), ("GET /storage", "ratelimit: \"resolvers\";r=0;t=1\r\n")]
    {
        let setup = Setup::new();
        setup.hub.state().rate_limit = Some((Instant::now() + Duration::from_secs(1), prefix, headers));
        setup.assert_downloads();
        let requests = &setup.hub.state().requests;
        let first = requests.iter().find(|request| request.line.starts_with(prefix)).unwrap();
        assert!(requests.iter().filter(|request| request.line == first.line).count() <= 2, "{requests:?}");
    }
}

#[test]
fn does_not_wait_past_max_delay_or_with_cached_copy() {
    let setup = Setup::new();
    setup.hub.state().forced_response = Some((429, "retry-after: 86400\r\n".into()));
    setup.assert_fails(MODEL, &["429", "86400 s"]);
    setup.hub.state().forced_response = None;
    setup.assert_downloads();
    setup.hub.state().requests.clear();
    setup.hub.state().forced_response = Some((429, "retry-after: 1\r\n".into()));
    setup.assert_downloads();
    assert_eq!(setup.hub.state().requests.len(), 1);
}

#[test]
fn stop_flag_interrupts_backoff() {
    let (setup, stop) = (Setup::new(), StopFlag::default());
    setup.hub.state().forced_response = Some((429, "retry-after: 300\r\n".into()));
    let options = FetchOptions { hub: setup.options.clone(), out: None };
    thread::scope(|scope| {
        let download = scope.spawn(|| fetch(MODEL, &options, drop, &stop));
        while !options.hub.rate_limit.is_waiting() && !download.is_finished() {
            thread::sleep(Duration::from_millis(5));
        }
        stop.stop();
        assert!(matches!(download.join().unwrap(), Err(FetchError::Stopped)));
    });
}
