//! For both providers: a mutation with an unknown outcome is reported as such and is not retried.

use std::time::Duration;

use metainfer_core::cloud::provider::{AutoDl, CompShare, Disk, Error, ErrorKind, Offer, Provider};
use serde_json::{Value, json};

use super::server::{Reply, Request, Server};
use super::{assert_fails, autodl, compshare};
use crate::http::{DEFAULT_TIMEOUT, wait_until};

pub struct ProviderCase {
    pub connect: fn(&str, Duration) -> Box<dyn Provider>,
    pub respond: fn(&Request) -> Reply,
    pub offer: Offer,
    /// The actions that create, start, stop and delete.
    pub mutations: [&'static str; 4],
    pub running: &'static str,
    pub stopped: &'static str,
}

pub fn provider_cases() -> [ProviderCase; 2] {
    let compshare = ProviderCase {
        connect: |url, timeout| {
            let account = CompShare::new(compshare::PUBLIC_KEY, compshare::PRIVATE_KEY).unwrap();
            Box::new(account.with_base_url(url).unwrap().with_timeout(timeout))
        },
        respond: compshare::respond,
        offer: compshare::offer(),
        mutations: [compshare::CREATE, "StartCompShareInstance", "StopCompShareInstance", "TerminateCompShareInstance"],
        running: "uhost-0",
        stopped: "uhost-1",
    };
    let autodl = ProviderCase {
        connect: |url, timeout| {
            Box::new(AutoDl::new(autodl::TOKEN).unwrap().with_base_url(url).unwrap().with_timeout(timeout))
        },
        respond: autodl::respond,
        offer: autodl::offer(),
        mutations: ["create", "power_on", "power_off", "release"],
        running: "pro-0",
        stopped: "pro-1",
    };
    [compshare, autodl]
}

impl ProviderCase {
    fn mutate(&self, url: &str, index: usize) -> Result<(), Error> {
        let account = (self.connect)(url, DEFAULT_TIMEOUT);
        match index {
            0 => account.create("box", &self.offer).map(drop),
            1 => account.start(self.stopped),
            2 => account.stop(self.running),
            _ => account.delete(self.stopped, Disk::Release),
        }
    }
}

fn ambiguous_replies() -> [Reply; 8] {
    [
        Reply::Raw(""),
        Reply::Raw("HTTP/1.1 200 OK\r\ncontent-length: 90\r\n\r\n{\"RetCode\":0,"),
        Reply::Raw("HTTP/1.1 307 Moved\r\nlocation: /again\r\ncontent-length: 0\r\n\r\n"),
        Reply::Status(200, "<html>Please log in to the network</html>".into()),
        Reply::Status(504, "<html>Gateway time-out</html>".into()),
        Reply::Status(500, json!({ "RetCode": 0, "code": "Success" }).to_string()),
        Reply::Json(json!({})),
        Reply::Json(json!([1])),
    ]
}

#[test]
fn mutation_with_ambiguous_reply_is_lost_and_not_retried() {
    for case in provider_cases() {
        for (index, action) in case.mutations.into_iter().enumerate() {
            for reply in ambiguous_replies() {
                let server = Server::with_reply(case.respond, action, reply.clone());
                let error = case.mutate(&server.url, index).unwrap_err();
                assert!(error.may_have_happened() && error.message.contains(action), "{reply:?}: {error}");
                let sent = server.take();
                assert_eq!(sent.iter().position(|request| request.get_action() == action), Some(sent.len() - 1));
            }
        }
    }
}

#[test]
fn create_timeout_or_missing_id_may_have_happened() {
    let nameless = [compshare::ok_reply(json!({ "UHostIds": [] })), autodl::ok_reply(Value::Null)];
    for (case, nameless) in provider_cases().into_iter().zip(nameless) {
        let server = Server::start(move |_| nameless.clone());
        assert_fails(case.mutate(&server.url, 0), ErrorKind::Lost, "names no instance");

        let server = Server::start(|_| Reply::Hang);
        let account = (case.connect)(&server.url, Duration::from_millis(200));
        // On a busy machine the timeout can expire before anything is sent.
        wait_until("a request goes unanswered", || account.create("box", &case.offer).unwrap_err().may_have_happened());
    }
}

#[test]
fn query_with_ambiguous_reply_sends_no_mutation() {
    for case in provider_cases() {
        for reply in ambiguous_replies() {
            let server = Server::start(move |_| reply.clone());
            assert_fails((case.connect)(&server.url, DEFAULT_TIMEOUT).instances(), ErrorKind::Unavailable, "failed");
            (1..4).for_each(|index| assert_fails(case.mutate(&server.url, index), ErrorKind::Unavailable, "failed"));
            assert_eq!(server.take().len(), 4);
        }
    }
}

#[test]
fn undelivered_create_is_a_definite_failure() {
    for case in provider_cases() {
        let server = Server::start(case.respond);
        // The mock has no TLS, so the connection fails before the request is sent.
        assert_fails(case.mutate(&server.url.replace("http", "https"), 0), ErrorKind::Unavailable, "no reply");
        // A 404 refers to the URL, not to an instance.
        for (status, kind) in [(401, ErrorKind::BadKey), (404, ErrorKind::Refused), (429, ErrorKind::Unavailable)] {
            let server = Server::start(move |_| Reply::Status(status, "no".into()));
            assert_fails(case.mutate(&server.url, 0), kind, &format!("HTTP {status}"));
        }
    }
}
