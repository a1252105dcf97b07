//! Prometheus metrics. Every label comes from the config or from a fixed list, so no client can add a series.

use std::time::Duration;

use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::gateway::models::health::ModelView;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PREFIX: &str = "metainfer";

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: Counters,
    responses: Counters,
    prompt_tokens: Counters,
    completion_tokens: Counters,
    failovers: Counters,
    switches: Counters,
    loads: Counters,
    ttft: Histograms,
    duration: Histograms,
}

fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|&(name, value)| (name, value.to_owned())).collect()
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let [ttft, duration] = [
            ("first_token_seconds", "From a streamed request's arrival to its first token"),
            ("answer_seconds", "From a request's arrival to the end of its response"),
        ]
        .map(|(name, help)| {
            // From 10 ms to 11 minutes.
            let family = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 17)));
            register(&mut registry, name, help, family)
        });
        let mut counters = |name, help| register(&mut registry, name, help, Counters::default());
        Self {
            requests: counters("requests", "HTTP requests, by route and status"),
            responses: counters("answers", "Requests that reached a model, by outcome"),
            prompt_tokens: counters("prompt_tokens", "Prompt tokens of responses with known usage"),
            completion_tokens: counters("completion_tokens", "Generated tokens of responses with known usage"),
            failovers: counters("failovers", "Failed requests that were sent to a fallback model"),
            switches: counters("switches", "Switches of the active model"),
            loads: counters("loads", "Loads of a model on this machine"),
            ttft,
            duration,
            registry,
        }
    }

    pub fn record_request(&self, route: &'static str, status: &str) {
        self.requests.get_or_create(&labels(&[("route", route), ("status", status)])).inc();
    }

    pub fn record_ttft(&self, model: &str, elapsed: Duration) {
        self.ttft.get_or_create(&labels(&[("model", model)])).observe(elapsed.as_secs_f64());
    }

    pub fn record_response(&self, model: &str, outcome: &str, elapsed: Duration) {
        self.responses.get_or_create(&labels(&[("model", model), ("outcome", outcome)])).inc();
        if outcome == "ok" {
            self.duration.get_or_create(&labels(&[("model", model)])).observe(elapsed.as_secs_f64());
        }
    }

    pub fn record_usage(&self, model: &str, prompt_tokens: u64, completion_tokens: u64) {
        let model = labels(&[("model", model)]);
        self.prompt_tokens.get_or_create(&model).inc_by(prompt_tokens);
        self.completion_tokens.get_or_create(&model).inc_by(completion_tokens);
    }

    pub fn record_failover(&self) {
        self.failovers.get_or_create(&Vec::new()).inc();
    }

    /// `noop` is `None` for a switch that failed.
    pub fn record_switch(&self, noop: Option<bool>) {
        let outcome = noop.map_or("failed", |noop| if noop { "noop" } else { "ok" });
        self.switches.get_or_create(&labels(&[("outcome", outcome)])).inc();
    }

    pub fn record_load(&self, model: &str, is_ok: bool) {
        self.loads.get_or_create(&labels(&[("model", model), ("outcome", if is_ok { "ok" } else { "failed" })])).inc();
    }

    /// `views` has the active model first.
    pub fn encode_text(&self, views: &[ModelView]) -> Result<String, std::fmt::Error> {
        let mut snapshot = Registry::with_prefix(PREFIX);
        let mut gauge = |name: &str, help: &str, read: &dyn Fn(&ModelView) -> Option<usize>| {
            let family = register(&mut snapshot, name, help, Family::<Labels, Gauge>::default());
            for (view, value) in views.iter().filter_map(|view| Some((view, read(view)?))) {
                family.get_or_create(&labels(&[("model", &view.name)])).set(value as i64);
            }
        };
        gauge("model_active", "1 for the active model", &|view| Some((view.name == views[0].name).into()));
        gauge("model_ready", "1 for a model that is loaded, or up", &|view| Some(view.health.ready.into()));
        gauge("requests_running", "Requests in flight", &|view| Some(view.running));
        gauge("requests_waiting", "Requests that wait for a model to be loaded", &|view| Some(view.waiting));
        #[cfg(feature = "engine")]
        {
            let stats = |view: &ModelView| Some(view.backend.as_ref()?.engine()?.stats());
            gauge("engine_batch", "Sequences in the built-in engine's batch", &|view| Some(stats(view)?.running));
            gauge("engine_queue", "Sequences in the built-in engine's queue", &|view| Some(stats(view)?.queued));
            gauge("engine_pages_used", "KV cache pages in use", &|view| Some(stats(view)?.pages_in_use));
            gauge("engine_pages", "All cache pages", &|view| Some(stats(view)?.pages_total));
            let [drafted, accepted] = [
                ("engine_guessed_tokens", "Speculative draft tokens since the model was loaded"),
                ("engine_accepted_tokens", "Draft tokens that the model accepted"),
            ]
            .map(|(name, help)| register(&mut snapshot, name, help, Counters::default()));
            for (view, stats) in views.iter().filter_map(|view| Some((view, stats(view)?))) {
                let model = labels(&[("model", &view.name)]);
                drafted.get_or_create(&model).inc_by(stats.guessed_tokens);
                accepted.get_or_create(&model).inc_by(stats.accepted_tokens);
            }
        }
        let mut text = String::new();
        encode_registry(&mut text, &snapshot)?;
        encode(&mut text, &self.registry)?;
        Ok(text)
    }
}
