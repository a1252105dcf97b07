//! Credential parsing and redaction.

use std::fs::File;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use metainfer_core::cloud::provider::{AutoDl, CompShare, ErrorKind, Provider};
use serde_json::json;

use super::autodl::TOKEN;
use super::compshare::{PASSWORD, PRIVATE_KEY, PUBLIC_KEY};
use super::failures::provider_cases;
use super::server::{Reply, Request, Server};
use super::{assert_fails, autodl, compshare, parse_spec};
use crate::http::DEFAULT_TIMEOUT;

#[track_caller]
fn assert_no_secrets(text: &str) {
    let encoded = STANDARD.encode(PASSWORD);
    let in_form: String = form_urlencoded::byte_serialize(PUBLIC_KEY.as_bytes()).collect();
    for secret in [PUBLIC_KEY, PRIVATE_KEY, TOKEN, PASSWORD, &encoded, &in_form] {
        let exposed = (8..=secret.len()).map(|end| &secret[end - 8..end]).find(|fragment| text.contains(fragment));
        assert_eq!(exposed, None, "{text}");
    }
}

/// Reruns the current test in a subprocess. Returns true in that subprocess and false in the parent.
fn enter_subprocess(variables: &[(&str, &str)]) -> bool {
    if std::env::var_os("METAINFER_TEST_ALONE").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env_clear().envs(variables.iter().copied());
    let output = command.env("METAINFER_TEST_ALONE", "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}");
    false
}

#[test]
fn echoed_secrets_are_redacted_in_errors_and_logs() {
    // The subscriber is process-wide, so that it also captures the HTTP client's log lines.
    if !enter_subprocess(&[]) {
        return;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let file = File::options().append(true).open(log.path()).unwrap();
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(file).init();
    let echoes: [fn(&Request) -> String; 4] = [
        |request| format!("{} {:?}", request.body, request.headers.get("authorization")),
        |request| format!("password {PASSWORD}\n{}{}", STANDARD.encode(PASSWORD), request.line),
        |request| if request.line == "POST /" { format!("signed Name{PRIVATE_KEY}") } else { TOKEN[..14].into() },
        |request| format!("{}{}", "长".repeat(125), request.headers.get("authorization").map_or(PUBLIC_KEY, |key| key)),
    ];
    for case in provider_cases() {
        for (echo, is_json) in echoes.into_iter().flat_map(|echo| [(echo, true), (echo, false)]) {
            let (respond, stop) = (case.respond, case.mutations[2]);
            let server = Server::start(move |request| {
                let message = format!("sorry: {}", echo(request));
                match request.get_action() == stop || request.get_field("Zone") == "cn-wlcb-01" {
                    false => respond(request),
                    true if is_json => {
                        Reply::Json(json!({ "RetCode": 230, "Message": message, "code": "No", "msg": message }))
                    }
                    true => Reply::Status(500, message),
                }
            });
            let account = (case.connect)(&server.url, DEFAULT_TIMEOUT);
            let access = account.access(case.running).unwrap();
            // At CompShare one zone fails, which is logged.
            account.offers(&parse_spec("gpus = ['4090']\nstock_image = 'image-ubuntu'")).unwrap();
            let error = account.stop(case.running).unwrap_err();
            assert_eq!(error.message.contains("sorry: "), is_json, "{error}");
            assert_no_secrets(&format!("{error} {error:?} {access:?}"));
            let signature = server.take_only(stop)[0].get_field("Signature");
            assert!(signature.is_empty() || !error.message.contains(&signature), "{error}");
        }
    }
    let logged = std::fs::read_to_string(log.path()).unwrap();
    assert!(logged.contains("sorry: ") && logged.contains("AutoDL power_off"), "{logged}");
    assert_no_secrets(&logged);
}

#[test]
fn debug_output_omits_keys() {
    let server = Server::start(compshare::respond);
    let exposed = format!("{:?} {:#?}", compshare::account(&server), autodl::account(&server));
    assert!(exposed.contains(&server.url), "{exposed}");
    assert_no_secrets(&exposed);
}

#[test]
fn invalid_key_or_url_is_rejected_without_echo() {
    assert_fails(CompShare::new(PUBLIC_KEY, " \n"), ErrorKind::BadKey, "private key is empty");
    let error = AutoDl::new(&format!("{TOKEN}\r\nx: y")).unwrap_err();
    assert_no_secrets(&error.message);
    assert_fails::<()>(Err(error), ErrorKind::BadKey, "holds a space");
    for (url, cause) in [
        ("localhost:1", "starts with https://"),
        ("http://cloud.invalid", "use https"),
        (&format!("http://me:{TOKEN}@localhost"), "no user"),
        (&format!("http://localhost/?token={TOKEN}"), "no user"),
    ] {
        let result = AutoDl::new(TOKEN).unwrap().with_base_url(url);
        assert_no_secrets(&format!("{result:?}"));
        assert_fails(result, ErrorKind::Invalid, cause);
    }
}

#[test]
fn keys_from_environment_are_normalized() {
    let (first, second, proxy) =
        (Server::start(compshare::respond), Server::start(autodl::respond), Server::start(|_| Reply::Raw("")));
    let variables = [
        ("COMPSHARE_PUBLIC_KEY", &*format!("\u{feff}{PUBLIC_KEY}\r\n")),
        ("COMPSHARE_PRIVATE_KEY", &format!("\"{PRIVATE_KEY}\" ")),
        ("COMPSHARE_PROJECT_ID", "org-a1\r"),
        ("COMPSHARE_BASE_URL", &format!("{}/", first.url)),
        ("AUTODL_TOKEN", &format!("Bearer {TOKEN}\n")),
        ("AUTODL_BASE_URL", &second.url),
        ("ALL_PROXY", &proxy.url),
    ];
    if enter_subprocess(&variables) {
        let (first, second) = (CompShare::from_env().unwrap(), AutoDl::from_env().unwrap());
        assert_eq!(format!("{first:?}{second:?}").matches("http://127.0.0.1:").count(), 2);
        first.access("uhost-0").unwrap();
        second.access("pro-0").unwrap();
        return;
    }
    compshare::account(&first).with_project("org-a1").access("uhost-0").unwrap();
    let requests = first.take();
    assert_eq!((&requests[0].line, requests[0].parse_form()), (&requests[1].line, requests[1].parse_form()));
    assert!(proxy.take().is_empty());
}

#[test]
fn missing_key_error_names_variable() {
    if enter_subprocess(&[("COMPSHARE_PUBLIC_KEY", PUBLIC_KEY), ("AUTODL_TOKEN", " ")]) {
        assert_fails(CompShare::from_env(), ErrorKind::BadKey, "COMPSHARE_PRIVATE_KEY is not set");
        assert_fails(AutoDl::from_env(), ErrorKind::BadKey, "AUTODL_TOKEN is not set");
    }
}
