//! A request's sampling parameters, validated and merged with the model's defaults.

use std::collections::BTreeMap;

use metainfer_model::SamplingDefaults;

use crate::error::check_range;
use crate::{RequestError, Sampling};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SamplingParams {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    pub seed: Option<u64>,
}

impl SamplingParams {
    /// A parameter that neither `requested` nor `model` sets leaves the model's distribution unmodified.
    pub fn new(requested: &Sampling, model: &SamplingDefaults) -> Result<Self, RequestError> {
        let biases = requested.logit_bias.values().map(|&bias| ("logit_bias", Some(bias), -100.0..=100.0));
        for (field, value, range) in biases.chain([
            ("temperature", requested.temperature, 0.0..=100.0),
            ("top_p", requested.top_p, 0.0..=1.0),
            ("min_p", requested.min_p, 0.0..=1.0),
            ("repetition_penalty", requested.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", requested.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", requested.frequency_penalty, -2.0..=2.0),
        ]) {
            let Some(value) = value else { continue };
            check_range(value, range).map_err(|reason| RequestError::invalid(field, reason))?;
        }
        Ok(Self {
            temperature: requested.temperature.or(model.temperature).unwrap_or(1.0),
            top_k: requested.top_k.or(model.top_k).unwrap_or(0),
            top_p: requested.top_p.or(model.top_p).unwrap_or(1.0),
            min_p: requested.min_p.or(model.min_p).unwrap_or(0.0),
            repetition_penalty: requested.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0),
            presence_penalty: requested.presence_penalty.unwrap_or(0.0),
            frequency_penalty: requested.frequency_penalty.unwrap_or(0.0),
            logit_bias: requested.logit_bias.clone(),
            seed: requested.seed,
        })
    }

    /// Below this temperature other tokens have negligible probability, and dividing by it could overflow.
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-6 || self.top_k == 1
    }

    pub fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}
