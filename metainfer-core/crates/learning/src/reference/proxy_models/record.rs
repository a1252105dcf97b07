//! Records traces of proxy models with transformers, one config change at a time.

use std::collections::VecDeque;
use std::ops::Range;

use metainfer_model::Config;
use metainfer_util::StopFlag;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::model::splitmix64;
use super::shrink::{ConfigValues, HELD_OUT_SIZES, TRAINING_SIZES, WIDE_TRAINING_SIZES, shrink};
use super::trace::POSITIONS;
use super::vary::{BaseConfig, ConfigChange};
use super::{
    ActivationDigest, ActivationProbe, ConfigClass, Dimension, ProxyModel, Shapes, StoredTrial, TraceDataset,
    build_prompt,
};
use crate::reference::Result;
use crate::reference::transformers::Transformers;

/// Maximum number of proxy models with two flags changed.
const MAX_PAIRS: usize = 28;
/// Maximum number of combined changes on top of which the other changes are retried.
const MAX_DEEP_CONTEXTS: usize = 10;

/// The inner error is the exception with which transformers rejected the proxy model.
type WorkerResult<T> = Result<Result<T, String>>;

#[derive(Deserialize)]
struct ClassResponse {
    #[serde(flatten)]
    class: ConfigClass,
    activations: Vec<String>,
    /// The model's config under current key names, with nested tables and per-layer lists filled in.
    canonical: ConfigValues,
    resolved: Vec<ConfigValues>,
}

#[derive(Deserialize)]
struct ShapesResponse {
    shapes: Shapes,
    resolved: ConfigValues,
}

#[derive(Deserialize)]
struct TraceResponse {
    stage: usize,
    name: String,
    rows: Vec<Vec<f32>>,
    noise: f32,
}

/// A proxy model that transformers has run.
struct Run {
    proxy_model: ProxyModel,
    resolved: ConfigValues,
    probes: Vec<ActivationProbe>,
}

struct Recorder<'a> {
    transformers: &'a mut Transformers,
    stop: &'a StopFlag,
    dataset: TraceDataset,
    /// One for each of the dataset's trials.
    runs: Vec<Run>,
}

/// Records the trace dataset for `config`. Also returns held-out proxy models with other sizes and constants.
pub(crate) fn record(
    transformers: &mut Transformers,
    config: &Config,
    seed: u64,
    stop: &StopFlag,
) -> Result<(TraceDataset, Vec<ProxyModel>)> {
    let ClassResponse { class, activations, canonical, resolved } =
        transformers.call_and_parse("config_class", json!({"config": config.raw_values()}), stop)?;
    let dataset = TraceDataset { class: class.clone(), seed, layouts: Vec::new(), trials: Vec::new(), failure: None };
    let mut recorder = Recorder { transformers, stop, dataset, runs: Vec::new() };

    let first = match recorder.run(shrink(&class, &canonical, &resolved, TRAINING_SIZES), seed)? {
        Ok(first) => first,
        Err(reason) => match recorder.run(shrink(&class, &canonical, &resolved, WIDE_TRAINING_SIZES), seed)? {
            Ok(first) => first,
            Err(_) => return Ok((TraceDataset { failure: Some(reason), ..recorder.dataset }, Vec::new())),
        },
    };
    let small = first.proxy_model.config.clone();
    let base =
        BaseConfig { class: &class, config: &small, resolved: &first.resolved.clone(), activations: &activations };
    recorder.add_trial(None, ConfigChange::to(&small), first);
    let no_effect = recorder.vary_each_key(&base)?;
    let single_key_trials = 1..recorder.runs.len();
    recorder.vary_in_contexts(single_key_trials.clone(), &no_effect)?;
    recorder.vary_in_pairs(single_key_trials)?;
    let held_out = recorder.build_held_out_models(shrink(&class, &canonical, &resolved, HELD_OUT_SIZES))?;
    Ok((recorder.dataset, held_out))
}

impl Recorder<'_> {
    /// Returns the changes that had no effect, then those that transformers rejected in isolation.
    fn vary_each_key(&mut self, base: &BaseConfig<'_>) -> Result<Vec<ConfigChange>> {
        let (mut no_effect, mut rejected) = (Vec::new(), Vec::new());
        for key in base.class.keys() {
            let variations = base.list_variations(key);
            let first = variations.first().and_then(|attempts| attempts.first()).cloned();
            let (mut ran, mut first_ran) = (Vec::new(), false);
            for (index, attempts) in variations.into_iter().enumerate() {
                let mut selected = None;
                for change in attempts {
                    let Ok(run) = self.run_changed(0, &change)? else { continue };
                    let changes_output = self.differs(0, &run);
                    // Of the counts without effect, the last is the smallest, and likeliest to matter in combination.
                    if changes_output || selected.is_none() || change.sets_integer() {
                        selected = Some((change, run));
                    }
                    if changes_output {
                        break;
                    }
                }
                if let Some((change, run)) = selected {
                    ran.push(change.clone());
                    first_ran |= index == 0;
                    self.add_trial(Some(0), change, run);
                }
            }
            if !self.dataset.affects_output(key) && base.class.find_dimension(key).is_none() {
                rejected.extend(first.filter(|_| base.has_value(key) && !first_ran));
                no_effect.extend(ran.into_iter().next());
            }
        }
        Ok([no_effect, rejected].concat())
    }

    /// A key may matter only in combination: a window size once a flag is set, or a period once a list is omitted.
    fn vary_in_contexts(&mut self, single_key_trials: Range<usize>, no_effect: &[ConfigChange]) -> Result<()> {
        let (unlisted, others): (Vec<usize>, Vec<usize>) =
            single_key_trials.partition(|&trial| self.removes_layer_list(trial));
        let switches: Vec<usize> = others.into_iter().filter(|&trial| self.is_switch(trial)).collect();
        let mut pending_contexts = VecDeque::from(unlisted);
        pending_contexts.extend(self.vary_together(0, no_effect)?);
        let has_no_effect = |change: &&ConfigChange| {
            change.keys.iter().all(|key| self.dataset.was_varied(key) && !self.dataset.affects_output(key))
        };
        let confirmed_no_effect: Vec<ConfigChange> = no_effect.iter().filter(has_no_effect).cloned().collect();
        for &context in &switches {
            self.vary_together(context, &confirmed_no_effect)?;
        }
        // A rejected change may need another change first: more expert groups before more active groups.
        for change in no_effect {
            for &context in &switches {
                if change.keys.iter().all(|key| !self.dataset.was_varied(key))
                    && let Ok(run) = self.run_changed(context, change)?
                    // Otherwise this flag may just have disabled the key's block.
                    && self.differs(context, &run)
                {
                    self.add_trial(Some(context), change.clone(), run);
                }
            }
        }
        for _ in 0..MAX_DEEP_CONTEXTS {
            let Some(context) = pending_contexts.pop_front() else { break };
            pending_contexts.extend(self.vary_together(context, no_effect)?);
        }
        Ok(())
    }

    /// Two flags that are each supported alone may interact, and a flag may behave differently with more heads.
    fn vary_in_pairs(&mut self, single_key_trials: Range<usize>) -> Result<()> {
        let class = &self.dataset.class;
        let is_own = |key: &str| class.defaults.contains_key(key) && class.find_dimension(key).is_none();
        let reaches_layers = |trial: usize| {
            let before_logits = self.runs[0].probes.iter().zip(&self.runs[trial].probes).rev().skip(1);
            before_logits.into_iter().any(|(old, new)| old.digest.distance(&new.digest) > 0.0)
        };
        let changes_heads = |&trial: &usize| self.dataset.trials[trial].change.keys == [class.key(Dimension::Heads)];
        let more_heads = single_key_trials.clone().find(changes_heads);
        let toggles: Vec<usize> = single_key_trials
            .filter(|&trial| self.dataset.trials[trial].change.get_toggled_key().is_some_and(is_own))
            .filter(|&trial| reaches_layers(trial) || self.removes_layer_list(trial))
            .collect();
        let pairs = (0..toggles.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        let pairs = pairs.take(MAX_PAIRS).map(|(first, second)| (toggles[first], toggles[second]));
        let with_more_heads =
            more_heads.into_iter().flat_map(|heads| toggles.iter().map(move |&toggle| (heads, toggle)));
        for (first, second) in pairs.chain(with_more_heads) {
            let change = self.dataset.trials[second].change.clone();
            if let Ok(run) = self.run_changed(first, &change)? {
                self.add_trial(Some(first), change, run);
            }
        }
        Ok(())
    }

    fn removes_layer_list(&self, trial: usize) -> bool {
        let toggled_key = self.dataset.trials[trial].change.get_toggled_key();
        let before = toggled_key.and_then(|key| self.runs[0].proxy_model.config.get(key));
        before.and_then(Value::as_array).is_some_and(|list| list.len() > 1)
    }

    fn is_switch(&self, trial: usize) -> bool {
        let StoredTrial { change, probes, .. } = &self.dataset.trials[trial];
        let (before, after) = (&self.runs[0].proxy_model.config, &self.runs[trial].proxy_model.config);
        let is_number = |config: &ConfigValues, key: &String| config.get(key).is_some_and(Value::is_f64);
        let is_plain = |key: &String| key.contains('.') || self.dataset.class.find_dimension(key).is_some();
        probes.is_some()
            && !change.keys.iter().any(|key| is_plain(key) || is_number(before, key) && is_number(after, key))
    }

    /// Checks that changes without individual effect also have no combined effect on top of `context`. Returns the
    /// trials where they do have one and include a non-numeric change.
    fn vary_together(&mut self, context: usize, no_effect: &[ConfigChange]) -> Result<Vec<usize>> {
        let trials = &self.dataset.trials;
        let ancestors = std::iter::successors(Some(&trials[context]), |entry| trials.get(entry.parent?));
        let ancestors: Vec<&ConfigChange> =
            ancestors.filter(|entry| entry.parent.is_some()).map(|entry| &entry.change).collect();
        let mut batch: Vec<&ConfigChange> =
            no_effect.iter().filter(|change| !ancestors.iter().any(|own| change.overlaps(own))).collect();
        let mut found = Vec::new();
        loop {
            let Some(run) = self.run_compatible_changes(context, &mut batch)? else { return Ok(found) };
            if !self.differs(context, &run) {
                self.add_trial(Some(context), ConfigChange::merge(&batch), run);
                return Ok(found);
            }
            // Reduces to a minimal set. Trials that lack exactly one change show the search that each is needed.
            let (mut needed, mut minimal_run) = (batch.clone(), run);
            for stride in [4, 1] {
                let mut index = 0;
                while index < needed.len() {
                    let fewer = [&needed[..index], &needed[needed.len().min(index + stride)..]].concat();
                    match self.run_changed(context, &ConfigChange::merge(&fewer))? {
                        Ok(run) if self.differs(context, &run) => (needed, minimal_run) = (fewer, run),
                        _ => index += stride,
                    }
                }
            }
            for index in (0..needed.len()).filter(|_| needed.len() > 1) {
                let fewer = ConfigChange::merge(&[&needed[..index], &needed[index + 1..]].concat());
                if let Ok(run) = self.run_changed(context, &fewer)? {
                    self.add_trial(Some(context), fewer, run);
                }
            }
            let trial = self.add_trial(Some(context), ConfigChange::merge(&needed), minimal_run);
            found.extend(needed.iter().any(|change| change.sets_non_numeric()).then_some(trial));
            let Some(last) = needed.last() else { return Ok(found) };
            batch.retain(|change| change != last);
        }
    }

    /// Runs all of `batch` together, dropping changes that transformers rejects in combination with earlier ones.
    fn run_compatible_changes(&mut self, context: usize, batch: &mut Vec<&ConfigChange>) -> Result<Option<Run>> {
        if let Ok(run) = self.run_changed(context, &ConfigChange::merge(batch))? {
            return Ok(Some(run));
        }
        let mut last = None;
        for change in std::mem::take(batch) {
            batch.push(change);
            match self.run_changed(context, &ConfigChange::merge(batch))? {
                Ok(run) => last = Some(run),
                Err(_) => drop(batch.pop()),
            }
        }
        Ok(last)
    }

    /// One proxy model with the model's own constants, and one with others.
    fn build_held_out_models(&mut self, config: ConfigValues) -> Result<Vec<ProxyModel>> {
        let mut other = config.clone();
        for (key, value) in &mut other {
            if let Some(number) = value.as_f64().filter(|_| value.is_f64() && self.dataset.affects_output(key)) {
                *value = json!(if number.abs() < 0.01 { 0.007 } else { number * 0.75 });
            }
        }
        let (mut proxy_models, mut seed) = (Vec::new(), self.dataset.seed);
        for config in [config, other] {
            seed = splitmix64(seed) >> 16;
            proxy_models.extend(self.run(config, seed)?.map(|run| run.proxy_model));
        }
        Ok(proxy_models)
    }

    fn differs(&self, parent: usize, run: &Run) -> bool {
        let parent = &self.runs[parent];
        parent.proxy_model.shapes != run.proxy_model.shapes
            || parent.probes.len() != run.probes.len()
            || parent.probes.iter().zip(&run.probes).any(|(old, new)| old.digest.distance(&new.digest) > 0.0)
    }

    /// Adds a trial, and returns its index.
    fn add_trial(&mut self, parent: Option<usize>, change: ConfigChange, run: Run) -> usize {
        let probes = parent.is_none_or(|parent| self.differs(parent, &run)).then(|| run.probes.clone());
        let layouts = &mut self.dataset.layouts;
        let layout = layouts.iter().position(|shapes| *shapes == run.proxy_model.shapes).unwrap_or_else(|| {
            layouts.push(run.proxy_model.shapes.clone());
            layouts.len() - 1
        });
        self.dataset.trials.push(StoredTrial { parent, change, layout, probes });
        self.runs.push(run);
        self.runs.len() - 1
    }

    fn run_changed(&mut self, parent: usize, change: &ConfigChange) -> WorkerResult<Run> {
        self.run(change.apply_to(&self.runs[parent].proxy_model.config), self.dataset.seed)
    }

    fn run(&mut self, config: ConfigValues, seed: u64) -> WorkerResult<Run> {
        let ShapesResponse { shapes, resolved } = match self.call_and_parse("shapes", json!({"config": config}))? {
            Ok(response) => response,
            Err(reason) => return Ok(Err(reason)),
        };
        let proxy_model = ProxyModel { config, seed, shapes };
        let directory = proxy_model.write_temporary_checkpoint()?;
        let request =
            json!({"directory": directory.path().to_string_lossy(), "tokens": build_prompt(), "positions": POSITIONS});
        let to_probe = |TraceResponse { stage, name, rows, noise }| {
            let digest = ActivationDigest::from_sampled_rows(rows.iter().map(Vec::as_slice));
            ActivationProbe { stage, name, digest, noise }
        };
        let traces = self.call_and_parse::<Vec<TraceResponse>>("trace", request)?;
        Ok(traces.map(|traces| Run { proxy_model, resolved, probes: traces.into_iter().map(to_probe).collect() }))
    }

    fn call_and_parse<T: DeserializeOwned>(&mut self, operation: &str, arguments: Value) -> WorkerResult<T> {
        let result = self.transformers.call(operation, arguments, self.stop)?;
        let result = result.inspect_err(|reason| tracing::debug!("transformers rejected a proxy model: {reason}"));
        Ok(result.and_then(|value| serde_json::from_value(value).map_err(|reason| reason.to_string())))
    }
}
