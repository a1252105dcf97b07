//! Routes for the page's static files and JSON API, and the headers that restrict it to its own origin.

use std::collections::HashMap;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get};
use axum::{Json, Router, middleware};
use metainfer_server::api_error::ApiError;
use metainfer_server::site::Site;
use serde_json::{Value, json};

use super::index::Index;
use super::poller::{PollState, PollerHandle};
use super::{fleet, notes};

const JAVASCRIPT_TYPE: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/app.js", JAVASCRIPT_TYPE, include_str!("page/app.js")),
    ("/dom.js", JAVASCRIPT_TYPE, include_str!("page/dom.js")),
    ("/notes.js", JAVASCRIPT_TYPE, include_str!("page/notes.js")),
    ("/components.js", JAVASCRIPT_TYPE, include_str!("page/components.js")),
    ("/races.js", JAVASCRIPT_TYPE, include_str!("page/races.js")),
    ("/scales.js", JAVASCRIPT_TYPE, include_str!("page/scales.js")),
    ("/tuning.js", JAVASCRIPT_TYPE, include_str!("page/tuning.js")),
    ("/i18n.js", JAVASCRIPT_TYPE, include_str!("page/i18n.js")),
];

const SECURITY_HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        // With no trusted type allowed, the browser refuses to parse any string as HTML.
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-dns-prefetch-control", "off"),
];

struct Query(HashMap<String, String>);

impl Query {
    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }
}

pub(super) fn create_router(site: &Site, handle: PollerHandle) -> Router {
    let page = FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, content_type)], text)))
    });
    let api = Router::new()
        .route("/api/status", get(get_status))
        .route("/api/fleet", json_route(|index, _| Ok(fleet::get_overview(index))))
        .route(
            "/api/race",
            json_route(|index, query| fleet::get_race(index, query.get("id")).ok_or_else(|| not_found("race"))),
        )
        .route(
            "/api/run",
            json_route(|index, query| fleet::get_run(index, query.get("id")).ok_or_else(|| not_found("run"))),
        )
        .route("/api/notes", json_route(search))
        .route("/api/note", json_route(|index, query| notes::get_note(index, query.get("path"))))
        .with_state(handle);
    site.guard(page, api).layer(middleware::map_response(add_security_headers))
}

async fn get_status(State(handle): State<PollerHandle>) -> Json<Value> {
    let PollState { index, remote, error } = handle.get_state();
    Json(json!({"commit": index.snapshot.id(), "remote": remote, "error": error}))
}

/// Runs `handler` on a blocking thread, since a search reads every note.
fn json_route(handler: fn(&Index, &Query) -> Result<Value, ApiError>) -> MethodRouter<PollerHandle> {
    get(move |State(handle): State<PollerHandle>, uri: Uri| async move {
        let query = Query(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect());
        let result = tokio::task::spawn_blocking(move || handler(&handle.get_state().index, &query)).await;
        result.map_err(ApiError::internal)?.map(Json)
    })
}

fn search(index: &Index, query: &Query) -> Result<Value, ApiError> {
    let limit =
        query.get("limit").parse().map_err(|_| ApiError::new(400, "invalid_value", "`limit` must be a count"))?;
    Ok(notes::search(index, query.get("q"), query.get("folder"), limit))
}

fn not_found(resource: &str) -> ApiError {
    ApiError::new(404, "not_found", format!("there is no {resource} with that `id`"))
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
