//! The router and its middleware: request id, CORS and access control.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::ServerOptions;
use crate::gateway::metrics;
use crate::gateway::models::{Models, SwitchError};
use crate::http::access::Access;
use crate::http::handler::Handler;
use crate::http::response;
use crate::options::ANY_ORIGIN;
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::{self, Field};
use crate::protocol::paths::{self, ACTIVE, CURRENT, HEALTH, METRICS, MODELS, SWITCH};
use crate::protocol::{ApiFormat, INFERENCE_ROUTES, Switched, generate_id};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;

#[derive(Clone)]
struct RequestId(String);

type Shared = State<Arc<Handler>>;

/// `options.cors` has been through `normalize_origin`.
pub(crate) fn create_router(models: Arc<Models>, access: Access, options: &ServerOptions) -> Router {
    let guard = middleware::from_fn_with_state(Arc::new((models.clone(), access)), guard);
    let inference_routes = INFERENCE_ROUTES.iter().fold(Router::new(), |router, &(path, format)| {
        router.route(path, post(move |handler, request| generate(handler, format, request)))
    });
    let mut router = inference_routes
        .route(SWITCH, post(switch))
        .route(MODELS, get(list_models))
        .route("/v1/models/{*name}", get(get_model))
        .route(HEALTH, get(async |State(handler): Shared| Json(handler.models.health())))
        .route(ACTIVE, get(async |State(handler): Shared| Json(handler.models.active_model())))
        .route(CURRENT, get(async |State(handler): Shared| Json(handler.models.current_model())))
        .route(METRICS, get(report_metrics))
        .fallback(async |uri: Uri| response::no_such_route(uri.path(), paths::ALL.into_iter()))
        .method_not_allowed_fallback(reject_method)
        .layer(guard);
    if !options.cors.is_empty() {
        // Outside the guard, since a preflight carries no key and a page must be able to read a rejection.
        router = router.layer(create_cors_layer(&options.cors));
    }
    router.with_state(Arc::new(Handler::new(models, options)))
}

fn create_cors_layer(origins: &[String]) -> CorsLayer {
    let allowed = if origins.iter().any(|origin| origin == ANY_ORIGIN) {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().filter_map(|origin| HeaderValue::from_str(origin).ok()))
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        // A wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, RETRY_AFTER])
        .max_age(Duration::from_secs(600))
}

/// The router for connections over the limit.
pub(crate) fn create_overload_router(limit: usize) -> Router {
    Router::new().fallback(async move |uri: Uri| {
        let message = format!("the server is at its limit of {limit} connections");
        reject(uri.path(), ApiError::new(503, "too_many_connections", message))
    })
}

/// Uses the error format of the route's API.
fn reject(path: &str, error: ApiError) -> Response {
    match ApiFormat::from_path(path) {
        Some(format) => into_axum(response::Response::from_error(format, &error)),
        None => error.into_response(),
    }
}

async fn guard(State(shared): State<Arc<(Arc<Models>, Access)>>, mut request: Request, next: Next) -> Response {
    let (models, access) = &*shared;
    let (method, path) = (request.method().clone(), create_excerpt(request.uri().path()));
    let is_valid = |id: &&str| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_graphic());
    let provided = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_valid);
    let id = provided.map_or_else(|| generate_id("req"), str::to_owned);
    request.extensions_mut().insert(RequestId(id.clone()));

    let mut response = match access.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(_) if access.has_key() && path == HEALTH && method == Method::GET => {
            let health = models.health();
            Json(json!({"status": health["status"], "ready": health["ready"]})).into_response()
        }
        Err(error) => reject(&path, error),
    };
    let status = response.status();
    let route = paths::ALL.into_iter().find(|&known| known == path).unwrap_or("other");
    models.metrics.record_request(route, status.as_str());
    tracing::info!("{method} {path} {} {id}", status.as_u16());
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

async fn generate(State(handler): Shared, format: ApiFormat, mut request: Request) -> Response {
    let id = request.extensions_mut().remove().map_or_else(|| generate_id("req"), |RequestId(id)| id);
    let result = handler.handle_request(format, id, request).await;
    into_axum(result.unwrap_or_else(|error| response::Response::from_error(format, &error)))
}

async fn list_models(State(handler): Shared) -> Result<Json<Value>, ApiError> {
    wait_for_model_name(&handler.models).await?;
    let entries: Vec<_> = handler.models.views().iter().map(|view| view.entry()).collect();
    Ok(Json(json!({"object": "list", "data": entries})))
}

async fn get_model(State(handler): Shared, name: Result<Path<String>, PathRejection>) -> Result<Json<Value>, ApiError> {
    wait_for_model_name(&handler.models).await?;
    // A name that is not UTF-8 matches no model.
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.to_string(), |Path(name)| name);
    Ok(Json(handler.models.get_view(&name)?.entry()))
}

/// A caller-owned engine has no name until it is loaded.
async fn wait_for_model_name(models: &Arc<Models>) -> Result<(), ApiError> {
    if models.get_active_view().name.is_empty() {
        models.acquire(0, false).lease().await?;
    }
    Ok(())
}

async fn switch(State(handler): Shared, body: Body) -> Response {
    let switched = async {
        let name = {
            let (bytes, _reservation) = handler.bodies.read(body).await?;
            parse_switch_target(&fields::parse(&bytes)?)?
        };
        wait_for_model_name(&handler.models).await?;
        handler.models.switch(&name).await.map_err(|error| match error {
            SwitchError::Unknown { .. } => ApiError::new(404, "model_not_found", error.to_string()).with_param("name"),
            SwitchError::Failed { why } => ApiError::new(500, "switch_failed", why),
            SwitchError::Stopped => ApiError::unavailable(error),
        })
    };
    match switched.await {
        Ok(Switched { message, model, noop }) => {
            Json(json!({"ok": true, "message": message, "model": model, "noop": noop})).into_response()
        }
        Err(error) => {
            let mut body = error.body();
            (body["ok"], body["detail"]) = (false.into(), error.message.into());
            into_axum(response::Response { status: error.status, ..response::Response::json(&body) })
        }
    }
}

fn parse_switch_target(body: &Value) -> Result<String, ApiError> {
    let body = Field::root(body);
    for key in ["name", "model"] {
        if let Some(name) = body.optional(key, Field::text)?.filter(|name| !name.trim().is_empty()) {
            return Ok(name.to_owned());
        }
    }
    Err(ApiError::invalid_value("name", "`name` or `model` must name the model to switch to"))
}

async fn report_metrics(State(handler): Shared) -> Result<Response, ApiError> {
    let text = handler.models.metrics.encode_text(&handler.models.views()).map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}

async fn reject_method(method: Method, uri: Uri) -> Response {
    let message = format!("`{}` does not take {method}", create_excerpt(uri.path()));
    reject(uri.path(), ApiError::new(405, "method_not_allowed", message))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        into_axum(response::Response::from_api_error(self))
    }
}

/// Not `IntoResponse`, which would make axum's version part of the public API.
fn into_axum(result: response::Response) -> Response {
    let headers = result.headers();
    let mut response = Response::new(match result.body {
        response::Body::Json(text) => Body::from(text),
        response::Body::Events(events) => Body::from_stream(events.map(Ok::<_, Infallible>)),
    });
    *response.status_mut() = StatusCode::from_u16(result.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    for (name, value) in headers {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
