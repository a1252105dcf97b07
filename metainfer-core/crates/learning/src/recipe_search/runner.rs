//! Runs an architecture on a proxy model, only as far as the first diverging activation.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::error::Error;

use metainfer_compute::{
    Architecture, Decoder, Device, InstructionSet, KvCacheShape, Settings, StoredTensor, WeightFormat, Weights,
};

use super::evaluator::MatchResult;
use crate::reference::proxy_models::{self, ActivationDigest, ActivationProbe, PROMPT_LENGTH, Shapes, Trial};

const FAILURE_CACHE_SIZE: usize = 32;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// The activations that an architecture must match.
#[derive(Clone, Copy)]
pub(super) struct MatchGoal<'a> {
    pub(super) trial: usize,
    pub(super) proxy_model: &'a Trial<'a>,
    pub(super) probes: &'a [ActivationProbe],
    /// How many of the prompt's tokens count.
    pub(super) length: usize,
}

/// An architecture that diverged.
struct Failure {
    trial: usize,
    length: usize,
    architecture: Architecture,
    /// Number of layers run up to the divergence.
    depth: usize,
    result: MatchResult,
}

impl Failure {
    /// Whether `other` is identical up to `depth`, and so diverges in the same way.
    fn predicts(&self, other: &Architecture) -> bool {
        let actual = &self.architecture;
        match actual.layers.get(..self.depth) {
            Some(layers) => other.layers.starts_with(layers) && actual.embedding == other.embedding,
            None => actual == other,
        }
    }
}

pub(super) struct Runner {
    seed: u64,
    /// Keyed by layout. Each caches its packed matrices.
    weights: HashMap<usize, Weights>,
    /// In most-recently-used order.
    failures: VecDeque<Failure>,
}

impl Runner {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, weights: HashMap::new(), failures: VecDeque::new() }
    }

    pub(super) fn evaluate(&mut self, architecture: Architecture, goal: MatchGoal<'_>) -> Outcome<MatchResult> {
        let MatchGoal { trial, probes, length, .. } = goal;
        let predicts =
            |failure: &Failure| (failure.trial, failure.length) == (trial, length) && failure.predicts(&architecture);
        let known = self.failures.iter().position(predicts);
        let failure = match known.and_then(|index| self.failures.remove(index)) {
            Some(failure) => failure,
            None => match self.run(&architecture, goal)? {
                result @ MatchResult::DivergesAt { probe, .. } => {
                    Failure { trial, length, architecture, depth: probes[probe].stage, result }
                }
                result => return Ok(result),
            },
        };
        let result = failure.result.clone();
        self.failures.push_front(failure);
        self.failures.truncate(FAILURE_CACHE_SIZE);
        Ok(result)
    }

    fn run(&mut self, architecture: &Architecture, goal: MatchGoal<'_>) -> Outcome<MatchResult> {
        let weights = match self.weights.entry(goal.proxy_model.layout) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => entry.insert(generate_weights(self.seed, goal.proxy_model.shapes)?),
        };
        let page_tokens = PROMPT_LENGTH.next_multiple_of(KvCacheShape::PAGE_UNIT);
        let cache = KvCacheShape { page_count: 1, page_tokens, state_slot_count: 1 };
        // Building a layer costs about as much as running it, and most candidates diverge no later than earlier ones.
        let depths =
            self.failures.iter().filter(|failure| failure.trial == goal.trial).map(|failure| failure.depth.max(1));
        if let Some(depth) = depths.max().filter(|&depth| depth < architecture.layers.len()) {
            let Architecture { hidden_size: hidden, embedding, layers, head, .. } = architecture;
            let (embedding, layers, head) = (embedding.clone(), layers[..depth].to_vec(), head.clone());
            let truncated = Architecture { hidden_size: *hidden, embedding, layers, final_norm: None, head };
            let probes = &goal.probes[..goal.probes.partition_point(|probe| probe.stage <= depth)];
            let decoder = weights.build_decoder(&truncated, cache, &mut |_, _| {})?;
            if let result @ MatchResult::DivergesAt { .. } = compare_activations(decoder, MatchGoal { probes, ..goal })?
            {
                return Ok(result);
            }
        }
        compare_activations(weights.build_decoder(architecture, cache, &mut |_, _| {})?, goal)
    }
}

fn generate_weights(seed: u64, shapes: &Shapes) -> Outcome<Weights> {
    let mut tensors = HashMap::new();
    for (name, shape, values) in proxy_models::generate_weights(seed, shapes)? {
        tensors.insert(name.clone(), StoredTensor::from_values(&values, shape.clone())?);
    }
    let (format, kernels) = (WeightFormat::F32, InstructionSet::detect_best());
    let settings = Settings { device: Device::Cpu, format, kernels, threads: 1, tuning: Default::default() };
    Ok(Weights::new(tensors, settings)?)
}

fn compare_activations(mut decoder: Decoder, MatchGoal { probes, length, .. }: MatchGoal<'_>) -> Outcome<MatchResult> {
    let (mut stage, mut matched, mut distance) = (0, 0, f32::MAX);
    decoder.trace(&proxy_models::build_prompt(), &mut |activations| {
        let digests: Vec<ActivationDigest> =
            activations.iter().map(|values| ActivationDigest::from_activations(values)).collect();
        while let Some(probe) = probes.get(matched).filter(|probe| probe.stage == stage) {
            // A module's input may be any activation of the stage, but the stage's output is the last one.
            let is_result = probes.get(matched + 1).is_none_or(|next| next.stage != stage);
            let candidates = &digests[if is_result { digests.len() - 1 } else { 0 }..];
            distance = candidates.iter().map(|actual| probe.distance(actual, length)).fold(f32::MAX, f32::min);
            if distance > 0.0 {
                return false;
            }
            matched += 1;
        }
        stage += 1;
        matched < probes.len()
    })?;
    Ok(if matched == probes.len() { MatchResult::Exact } else { MatchResult::DivergesAt { probe: matched, distance } })
}
