//! Position encodings: RoPE frequencies for each scaling type, ALiBi slopes and sinusoidal embeddings.

use std::f64::consts::TAU;

use metainfer_compute::{DynamicScaling, Rotary, SinusoidalEmbedding};
use serde_json::{Map, Value as Json};

use super::scope::{Scope, format_truncated};
use super::value::{EnumField, FieldType, Positive};
use super::{RecipeError, Result, format, keys};
use crate::config::ORIGINAL_MAX_POSITIONS_KEY;

#[derive(Clone, Copy)]
enum RopeType {
    Default,
    Dynamic,
    Linear,
    Llama3,
    Yarn,
    LongRope,
}

impl EnumField for RopeType {
    const NAMES: &[(&str, Self)] = &[
        ("default", Self::Default),
        ("dynamic", Self::Dynamic),
        ("linear", Self::Linear),
        ("llama3", Self::Llama3),
        ("yarn", Self::Yarn),
        ("longrope", Self::LongRope),
    ];
}

/// A layer's rotary embedding and the context length that it supports. `positions` is the length from the config.
pub(super) fn build_rotary(
    scope: Scope,
    spec: &format::Attention,
    head_dim: usize,
    positions: Option<usize>,
) -> Result<Option<(Rotary, Option<usize>)>> {
    let Some(spec) = &spec.rotary else { return Ok(None) };
    let Some(pairing) = scope.eval_nullable(&spec.pairing)? else { return Ok(None) };
    let fraction = scope.eval_optional(&spec.fraction)?.map_or(1.0, |fraction| fraction.0);
    let width = (scope.eval_optional(&spec.width)?.unwrap_or(head_dim) as f64 * fraction) as usize;
    if width == 0 || width.div_ceil(2) > head_dim / 2 {
        return Err(RecipeError::Config(format!("cannot rotate {width} elements of a head of {head_dim} in pairs")));
    }
    let theta = scope.eval_required(&spec.theta)?.0;
    // Computed in f32 like transformers, because large positions amplify any rounding difference.
    let frequencies = (0..width).step_by(2).map(|i| (theta as f32).powf(i as f32 / width as f32).recip()).collect();
    let mut rotary = Rotary { pairing, frequencies, attention_factor: 1.0, dynamic_scaling: None };

    let mut parameters = scope.eval_optional(&spec.scaling)?.unwrap_or_default();
    // If the config class declares this key, even its default overrides the entry in the scaling table.
    if scope.recipe.config.defaults.contains_key(ORIGINAL_MAX_POSITIONS_KEY) {
        let length = Some(keys::get_config_value(scope.recipe, scope.config, ORIGINAL_MAX_POSITIONS_KEY))
            .filter(|length| !length.is_null());
        parameters.extend(length.map(|length| (ORIGINAL_MAX_POSITIONS_KEY.into(), length.clone())));
    }
    let scaling = RopeScaling { parameters, theta, width, positions };
    let kind =
        scaling.get_optional("rope_type")?.map_or_else(|| scaling.get_optional("type"), |kind| Ok(Some(kind)))?;
    // Qwen tells users to add YaRN without changing the configured length. Other models configure the scaled length.
    let extend_context_limit =
        |scaled_length: f64| positions.map(|configured| configured.max(scaled_length as u32 as usize));
    let context_limit = match kind.unwrap_or(RopeType::Default) {
        RopeType::Default => positions,
        RopeType::Dynamic => extend_context_limit(scaling.apply_dynamic(&mut rotary)?),
        RopeType::Linear => extend_context_limit(scaling.apply_linear(&mut rotary)?),
        RopeType::Llama3 => scaling.apply_llama3(&mut rotary).map(|()| positions)?,
        RopeType::Yarn => extend_context_limit(scaling.apply_yarn(&mut rotary)?),
        RopeType::LongRope => Some(scaling.apply_longrope(&mut rotary)?),
    };
    if !rotary.frequencies.iter().chain([&rotary.attention_factor]).all(|number| number.is_finite()) {
        return Err(RecipeError::Config("its rotary base and scaling give numbers that are not finite".into()));
    }
    if scope.eval_flag(&spec.reversed)? {
        rotary.frequencies.iter_mut().for_each(|frequency| *frequency = -*frequency);
    }
    Ok(Some((rotary, context_limit)))
}

/// Interpolates each frequency toward `frequency / factor`, with the weight `ramp(pair_index, frequency)`.
fn interpolate_frequencies(rotary: &mut Rotary, factor: f64, ramp: impl Fn(usize, f64) -> f64) {
    for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
        let original = f64::from(*frequency);
        let ramp = ramp(pair, original);
        *frequency = (original * (1.0 - ramp) + original / factor * ramp) as f32;
    }
}

/// A config's `rope_parameters`, and the unscaled embedding that they apply to.
struct RopeScaling {
    parameters: Map<String, Json>,
    theta: f64,
    width: usize,
    /// The context length from the config.
    positions: Option<usize>,
}

impl RopeScaling {
    /// Grows the base with the length of a sequence that exceeds `positions`. Returns the scaled context length.
    fn apply_dynamic(&self, rotary: &mut Rotary) -> Result<f64> {
        let Self { theta, width, positions, .. } = *self;
        let factor = self.get_positive("factor")?;
        let Some(trained_length) = positions.filter(|_| width > 2) else {
            let reason = "dynamic rotary scaling needs `max_position_embeddings` and more than 2 rotated elements";
            return Err(RecipeError::Config(reason.into()));
        };
        rotary.dynamic_scaling =
            Some(DynamicScaling { trained_length, factor: factor as f32, theta: theta as f32, width });
        Ok(trained_length as f64 * factor)
    }

    /// Divides every frequency by `factor`. Returns the scaled context length.
    fn apply_linear(&self, rotary: &mut Rotary) -> Result<f64> {
        let factor = self.get_positive("factor")?;
        interpolate_frequencies(rotary, factor, |_, _| 1.0);
        Ok(self.get_optional(ORIGINAL_MAX_POSITIONS_KEY)?.or(self.positions).unwrap_or(0) as f64 * factor)
    }

    /// Interpolates the frequencies that complete few rotations within the original context length.
    fn apply_llama3(&self, rotary: &mut Rotary) -> Result<()> {
        let (low_freq_factor, high_freq_factor) =
            (self.get_positive("low_freq_factor")?, self.get_positive("high_freq_factor")?);
        let original_length = self.get_positive(ORIGINAL_MAX_POSITIONS_KEY)?;
        interpolate_frequencies(rotary, self.get_positive("factor")?, |_, frequency| {
            match original_length * frequency / TAU {
                rotations if rotations < low_freq_factor => 1.0,
                rotations if rotations > high_freq_factor => 0.0,
                rotations => (high_freq_factor - rotations) / (high_freq_factor - low_freq_factor),
            }
        });
        Ok(())
    }

    /// Like llama3, but the ramp is linear in the pair index and the magnitude is scaled. Returns the scaled context
    /// length.
    fn apply_yarn(&self, rotary: &mut Rotary) -> Result<f64> {
        let Self { theta, width, positions, .. } = *self;
        let original_length = self.get_optional(ORIGINAL_MAX_POSITIONS_KEY)?.or(positions).map(|length| length as f64);
        let original_length = original_length.map_or_else(|| self.get_positive(ORIGINAL_MAX_POSITIONS_KEY), Ok)?;
        let factor = match (self.parameters.get("factor"), positions) {
            (Some(Json::Null), Some(configured)) => configured as f64 / original_length,
            _ => self.get_positive("factor")?,
        };
        let get_nonzero = |key| Ok::<_, RecipeError>(self.get_optional::<f64>(key)?.filter(|&number| number != 0.0));

        let find_correction_dim =
            |rotations: f64| width as f64 * (original_length / (rotations * TAU)).ln() / (2.0 * theta.ln());
        let mut start = find_correction_dim(get_nonzero("beta_fast")?.unwrap_or(32.0));
        let mut end = find_correction_dim(get_nonzero("beta_slow")?.unwrap_or(1.0));
        if !(start.is_finite() && end.is_finite()) {
            return Err(RecipeError::Config("YaRN needs a `rope_theta` other than 1, and betas above 0".into()));
        }
        // Absent means true here, and null means false.
        if self.get_optional("truncate")?.unwrap_or(!self.parameters.contains_key("truncate")) {
            (start, end) = (start.floor(), end.ceil());
        }
        (start, end) = (start.max(0.0), end.min(width as f64 - 1.0));
        let length = if start == end { 0.001 } else { end - start };
        interpolate_frequencies(rotary, factor, |pair, _| ((pair as f64 - start) / length).clamp(0.0, 1.0));

        let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        rotary.attention_factor =
            match (self.get_optional("attention_factor")?, get_nonzero("mscale")?, get_nonzero("mscale_all_dim")?) {
                (Some(attention_factor), ..) => attention_factor,
                (None, Some(numerator), Some(denominator)) => mscale(numerator) / mscale(denominator),
                _ => mscale(1.0),
            } as f32;
        Ok(original_length * factor)
    }

    /// Divides each frequency by its own factor. Returns the original length as the context limit: beyond it
    /// transformers switches factors for the entire sequence, which would invalidate cached keys.
    fn apply_longrope(&self, rotary: &mut Rotary) -> Result<usize> {
        let (original_length, pairs) = (self.get_positive(ORIGINAL_MAX_POSITIONS_KEY)?, rotary.frequencies.len());
        let list = self.parameters.get("short_factor").and_then(Json::as_array).filter(|list| list.len() == pairs);
        let factors = list.and_then(|list| list.iter().map(Positive::read).collect::<Option<Vec<_>>>());
        let factors = factors.ok_or_else(|| {
            RecipeError::Config(format!("its rotary scaling needs a `short_factor` of {pairs} numbers above 0"))
        })?;
        for (frequency, factor) in rotary.frequencies.iter_mut().zip(factors) {
            *frequency /= factor.0 as f32;
        }
        let default_factor = self.positions.map_or(1.0, |configured| configured as f64 / original_length);
        let factor = self.get_optional("factor")?.unwrap_or(default_factor);
        let mscale = (1.0 + factor.max(1.0).ln() / original_length.ln()).sqrt();
        rotary.attention_factor = self.get_optional("attention_factor")?.unwrap_or(mscale) as f32;
        Ok((original_length as usize).min(self.positions.unwrap_or(usize::MAX)))
    }

    fn get_optional<T: FieldType>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.parameters.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        T::read(value).map(Some).ok_or_else(|| {
            let (value, expected) = (format_truncated(value), T::expected());
            RecipeError::Config(format!("its rotary scaling has {key} = {value}; expected {expected}"))
        })
    }

    fn get_positive(&self, key: &str) -> Result<f64> {
        let missing = || RecipeError::Config(format!("its rotary scaling has no `{key}`"));
        Ok(self.get_optional::<Positive>(key)?.ok_or_else(missing)?.0)
    }
}

/// Call only after the token embedding's shape has validated `hidden`.
pub(super) fn build_sinusoidal_embedding(
    scope: Scope,
    spec: &format::Embedding,
    hidden: usize,
) -> Result<Option<SinusoidalEmbedding>> {
    let Some(sinusoidal) = &spec.sinusoidal else { return Ok(None) };
    let Some(theta) = scope.eval_nullable(&sinusoidal.theta)? else { return Ok(None) };
    if hidden < 4 || !hidden.is_multiple_of(2) {
        let reason = format!("sinusoidal position embeddings need an even hidden size of at least 4, not {hidden}");
        return Err(RecipeError::Config(reason));
    }
    let steps = hidden / 2 - usize::from(scope.eval_flag(&sinusoidal.inclusive)?);
    let log_increment = (theta.0.ln() / steps as f64) as f32;
    Ok(Some(SinusoidalEmbedding {
        frequencies: (0..hidden / 2).map(|pair| (pair as f32 * -log_increment).exp()).collect(),
        offset: scope.eval_optional(&spec.position_offset)?.map_or(0, |offset| offset.0),
    }))
}

/// A geometric series down to 1/256 for the largest power of two of heads. The remaining heads use the midpoints.
pub(super) fn compute_alibi_slopes(heads: usize, scale: f64) -> Vec<f32> {
    let series = 1 << heads.ilog2();
    let step = |head: usize| if head < series { head as f64 + 1.0 } else { (head - series) as f64 + 0.5 };
    (0..heads).map(|head| (scale * (-8.0 * step(head) / series as f64).exp2()) as f32).collect()
}
