//! In-process request handling, for a program that has its own engine and HTTP server.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use metainfer_engine::Engine;
use serde_json::json;

use super::bodies::BodyReader;
use super::response::{Response, no_such_route};
use crate::gateway::backend::Backend;
use crate::gateway::models::health::ModelView;
use crate::options::ServerOptions;
use crate::protocol::error::ApiError;
use crate::protocol::openai::engine::{Generations, start_generations};
use crate::protocol::paths::{HEALTH, MODELS};
use crate::protocol::{ApiFormat, Encoder, INFERENCE_ROUTES, generate_id};

/// Handles a request for the route `path` as the server would, but checks no key, host or method, and applies no policy.
///
/// The body is parsed and tokenized in this call, on the caller's thread. The future needs no runtime, and dropping it
/// cancels generation. Errors are returned as responses.
pub fn respond(engine: &Engine, path: &str, body: &[u8]) -> impl Future<Output = Response> + Send + use<> {
    let path = path.split_once('?').map_or(path, |(path, _)| path);
    let started = ApiFormat::from_path(path).map(|format| (format, start_request(engine, format, body)));
    let started = started.ok_or_else(|| describe(engine, path));
    async move {
        let (format, started) = match started {
            Ok(started) => started,
            Err(response) => return response,
        };
        let response = async {
            let (generations, encoder) = started?;
            Response::from_output(generations.into_output().await?, encoder, None)
        };
        response.await.unwrap_or_else(|error| Response::from_error(format, &error))
    }
}

fn start_request(engine: &Engine, format: ApiFormat, body: &[u8]) -> Result<(Generations, Encoder), ApiError> {
    BodyReader::new(&ServerOptions::default()).check_body(body)?;
    let (mut request, encoder) = format.parse_request(body, generate_id("req"))?;
    request.model = engine.info().name.clone();
    let generations = start_generations(engine, &request)
        .or_else(|error| start_generations(engine, &request.create_retry(&error).ok_or(error)?))?;
    Ok((generations, encoder))
}

fn describe(engine: &Engine, path: &str) -> Response {
    let info = engine.info();
    let view = ModelView::of(info.name.clone(), Arc::new(Backend::built_in(engine.clone())));
    Response::json(&match path {
        MODELS => json!({"object": "list", "data": [view.entry()]}),
        HEALTH => {
            let loaded = info.loaded_at.duration_since(UNIX_EPOCH).unwrap_or_default();
            view.health(&format!("{:016x}", loaded.as_nanos()))
        }
        path if path.starts_with("/v1/models/") => view.entry(),
        path => {
            let routes = INFERENCE_ROUTES.iter().map(|&(path, _)| path).chain([MODELS, HEALTH]);
            return Response::from_api_error(no_such_route(path, routes));
        }
    })
}
