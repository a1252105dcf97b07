//! The cost of an agent call: estimated from token counts if the agent reports none, and persisted.

use std::collections::HashMap;
use std::path::Path;

use metainfer_knowledge::store;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::AgentError;

/// US dollars per token. The model's price is unknown, so these are high: a limit on spend should err on the safe side.
const INPUT_PRICE: f64 = 5e-6;
const CACHED_INPUT_PRICE: f64 = 0.5e-6;
const OUTPUT_PRICE: f64 = 25e-6;

#[derive(Default)]
pub(super) struct CostEstimate {
    /// By message id, since claude repeats a message's usage with each content block.
    message_costs: HashMap<String, f64>,
    /// The sum of `message_costs`, which is the only data for an interrupted call.
    message_total: f64,
    /// The sum over completed turns.
    turn_total: f64,
}

impl CostEstimate {
    pub(super) fn get_usd(&self) -> f64 {
        self.message_total.max(self.turn_total)
    }

    /// Reads a JSON event of claude, codex or qwen.
    pub(super) fn read_event(&mut self, event: &Value) {
        match event["type"].as_str() {
            Some("turn.completed" | "result") => self.turn_total += price_usage(&event["usage"]),
            Some("assistant") => {
                let (id, cost) = (event["message"]["id"].as_str(), price_usage(&event["message"]["usage"]));
                let previous_cost = id.and_then(|id| self.message_costs.insert(id.into(), cost));
                self.message_total += cost - previous_cost.unwrap_or(0.0);
            }
            _ => {}
        }
    }

    /// Reads aider's `Tokens: 9.1k sent, 3k cache hit, 120 received.`
    pub(super) fn read_aider_line(&mut self, line: &str) {
        let find_count = |label: &str| -> Option<f64> {
            let count = line.split_once(label)?.0.rsplit(' ').next()?;
            let (digits, unit) = count.strip_suffix('k').map_or((count, 1.0), |digits| (digits, 1000.0));
            digits.parse().ok().filter(|count| (0.0..1e12).contains(count)).map(|count: f64| count * unit)
        };
        let [input, output] = [" sent", " received"].map(|label| find_count(label).unwrap_or(0.0));
        self.turn_total += input * INPUT_PRICE + output * OUTPUT_PRICE;
    }
}

fn price_usage(usage: &Value) -> f64 {
    let get_count = |name: &str| usage[name].as_u64().unwrap_or(0) as f64;
    let cached = get_count("cached_input_tokens") + get_count("cache_read_input_tokens");
    // claude counts cached tokens apart from `input_tokens`, while codex and qwen include them.
    let uncached = match usage.get("cache_creation_input_tokens") {
        Some(_) => get_count("input_tokens") + get_count("cache_creation_input_tokens"),
        None => (get_count("input_tokens") - cached).max(0.0),
    };
    uncached * INPUT_PRICE + cached * CACHED_INPUT_PRICE + get_count("output_tokens") * OUTPUT_PRICE
}

#[derive(Default, Serialize, Deserialize)]
struct StoredCost {
    spend: f64,
}

/// Persists the cost of a call whenever the agent reports it, so that the spend limit holds across a pause or crash.
pub(super) struct CostRecord<'a> {
    path: &'a Path,
    /// Cost in USD of earlier, interrupted attempts.
    previous_cost_usd: f64,
    current_cost_usd: f64,
}

impl<'a> CostRecord<'a> {
    pub(super) fn open(path: &'a Path) -> Result<Self, AgentError> {
        let StoredCost { spend } = store::read(path)?.unwrap_or_default();
        Ok(Self { path, previous_cost_usd: spend, current_cost_usd: 0.0 })
    }

    /// `cost_usd` is the running total of this attempt. It decreases when a reported cost replaces an estimate.
    pub(super) fn update(&mut self, cost_usd: f64) -> Result<(), AgentError> {
        if cost_usd != self.current_cost_usd {
            store::write(self.path, &StoredCost { spend: self.previous_cost_usd + cost_usd })?;
            self.current_cost_usd = cost_usd;
        }
        Ok(())
    }

    pub(super) fn get_total(&self) -> f64 {
        self.previous_cost_usd + self.current_cost_usd
    }
}
