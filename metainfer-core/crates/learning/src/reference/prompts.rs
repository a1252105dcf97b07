//! Random prompts. Real models get synthetic prose, because third-party servers fail on the invalid UTF-8 that follows
//! random tokens. Proxy models get random tokens.

use fastrand::Rng;
use metainfer_model::{Config, ModelError};

use super::cases::{CaseKind, STEP_COUNT};
use super::target::ModelUnderTest;

/// Tokens by which a prompt exceeds the attention window: enough for the masked tokens to matter.
const WINDOW_OVERSHOOT_TOKENS: usize = 24;
/// Eager attention needs memory quadratic in the prompt length for every head.
const MAX_WINDOW: usize = 8192;
/// Limit on parameter count times prompt length: a few minutes on a CPU.
const MAX_PARAMETER_TOKENS: usize = 10_000_000_000_000;
const WINDOW_KEYS: [&str; 3] = ["sliding_window", "window_size", "attention_chunk_size"];

const PEOPLE: &str = "The engineer|My neighbour|A young doctor|The old captain|Her brother|The committee|Our teacher|\
    A stranger|The mayor|Every student|The baker|His lawyer|A team of farmers|The pilot|Nobody|The night guard";
const VERBS: &str = "repaired|described|sold|painted|counted|forgot|measured|carried|asked about|photographed|hid|\
    ordered|inspected|wrote about|borrowed|argued over";
const ADJECTIVES: &str = "broken|yellow|heavy|ancient|cheap|wooden|missing|famous|narrow|frozen|spare|enormous";
const NOUNS: &str = "bridges|letters|engines|maps|windows|apples|boats|clocks|tickets|ladders|coins|books|tents|lamps";
const LOCATIONS: &str = "near the harbour|in Lisbon|behind the station|at the market|on the second floor|in the desert|\
    outside Chengdu|under the stairs|along the river|at the museum|in a small village|beside the road";
const TIMES: &str = "last winter|before sunrise|on Tuesday|after the storm|during the war|at noon|a year ago|in March";
const SEPARATORS: &str = ". |. |. |.\n|. Why? |. Then it rained. |. That was a mistake. |.\n\n";

pub(crate) struct Prompt {
    pub(crate) kind: CaseKind,
    pub(crate) tokens: Vec<u32>,
}

/// A model's context length and attention window.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ContextLimits {
    pub(crate) positions: Option<usize>,
    pub(crate) window: Option<usize>,
}

impl ContextLimits {
    pub(crate) fn from_config(config: &Config, positions: Option<usize>) -> Self {
        let count =
            |key| config.get(key)?.as_u64().and_then(|value| usize::try_from(value).ok()).filter(|&value| value > 0);
        let positions = positions.or_else(|| count("max_position_embeddings")).or_else(|| count("n_positions"));
        let is_off = config.get("use_sliding_window").is_some_and(|switch| switch == false);
        let window = WINDOW_KEYS.into_iter().filter_map(count).max().filter(|_| !is_off);
        // No prompt can exceed a window as long as the context.
        let window = window.filter(|&size| positions.is_none_or(|all| size.saturating_add(STEP_COUNT) < all));
        Self { positions, window }
    }

    /// The window, unless a prompt past it would take too long on a model of this size.
    pub(crate) fn find_testable_window(self, parameter_count: usize) -> Option<usize> {
        self.window
            .filter(|&window| window <= MAX_WINDOW && window.saturating_mul(parameter_count) <= MAX_PARAMETER_TOKENS)
    }

    /// The window, if no prompt will go past it.
    pub(super) fn find_untested_window(self, target: &ModelUnderTest) -> Option<usize> {
        self.window.filter(|_| self.find_testable_window(target.count_parameters()).is_none())
    }

    fn get_max_prompt_length(self) -> usize {
        self.positions.map_or(usize::MAX, |positions| positions.saturating_sub(STEP_COUNT).max(1))
    }
}

/// A text of at least `bytes` bytes.
pub(crate) fn generate_prose(rng: &mut Rng, bytes: usize) -> String {
    let mut text = String::new();
    while text.len() < bytes {
        let count = rng.u32(2..1000);
        let [person, verb, adjective, noun, location, time, separator] =
            [PEOPLE, VERBS, ADJECTIVES, NOUNS, LOCATIONS, TIMES, SEPARATORS]
                .map(|choices| rng.choice(choices.split('|').collect::<Vec<_>>()).unwrap_or_default());
        text += &match rng.u8(..3) {
            0 => format!("{person} {verb} {count} {adjective} {noun} {location}{separator}"),
            1 => format!("{person} {verb} the {noun} {time}, although {count} of them were {adjective}{separator}"),
            _ => format!("{person} said: \"We {verb} some {adjective} {noun} {location} {time}\"{separator}"),
        };
    }
    text
}

/// Prompt lengths cover one token, part of a cache page, several pages, and more than one prefill chunk.
pub(super) fn generate_model_prompts(
    target: &ModelUnderTest,
    limits: ContextLimits,
) -> Result<Vec<Prompt>, ModelError> {
    let mut rng = Rng::new();
    let mut lengths = vec![
        (CaseKind::Short, 1),
        (CaseKind::Short, rng.usize(9..16)),
        (CaseKind::Short, rng.usize(33..48)),
        (CaseKind::Long, rng.usize(260..300)),
        (CaseKind::BatchOnly, rng.usize(4..9)),
        (CaseKind::BatchOnly, rng.usize(17..32)),
        (CaseKind::BatchOnly, rng.usize(49..64)),
    ];
    let window = limits.find_testable_window(target.count_parameters());
    lengths.extend(window.map(|window| (CaseKind::PastWindow, window + WINDOW_OVERSHOOT_TOKENS)));
    let prompt = |(kind, length): (CaseKind, usize)| {
        let length = length.min(limits.get_max_prompt_length());
        // No tokenizer averages this many bytes for a token of prose.
        let mut tokens = target.tokenizer.encode(&generate_prose(&mut rng, length * 12))?;
        tokens.truncate(length);
        Ok(Prompt { kind, tokens })
    };
    lengths.into_iter().map(prompt).collect()
}

pub(super) fn generate_proxy_prompts(vocabulary: usize, limits: ContextLimits) -> Vec<Prompt> {
    let mut rng = Rng::new();
    let length = rng.usize(70..100);
    let long = match limits.window {
        Some(window) if window < 256 => (CaseKind::PastWindow, (window + WINDOW_OVERSHOOT_TOKENS).max(length)),
        _ => (CaseKind::Long, length),
    };
    let ids = u32::try_from(vocabulary).unwrap_or(u32::MAX).max(1);
    let prompt = |(kind, length): (CaseKind, usize)| {
        let tokens = (0..length.min(limits.get_max_prompt_length())).map(|_| rng.u32(..ids)).collect();
        Prompt { kind, tokens }
    };
    [(CaseKind::Short, 5), long].into_iter().map(prompt).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_limits(mut config: Value) -> ContextLimits {
        config["model_type"] = "m".into();
        ContextLimits::from_config(&Config::from_json(config).unwrap(), None)
    }

    #[test]
    fn window_is_ignored_if_disabled_or_as_long_as_context() {
        assert_eq!(parse_limits(json!({"sliding_window": 24, "max_position_embeddings": 64})).window, Some(24));
        assert_eq!(parse_limits(json!({"sliding_window": 64, "max_position_embeddings": 64})).window, None);
        assert_eq!(parse_limits(json!({"sliding_window": 24, "use_sliding_window": false})).window, None);
        assert_eq!(parse_limits(json!({"sliding_window": null})).window, None);
    }

    #[test]
    fn window_is_untestable_on_large_model() {
        let limits = parse_limits(json!({"sliding_window": 4096}));
        assert_eq!(limits.find_testable_window(2_000_000_000), Some(4096));
        assert_eq!(limits.find_testable_window(27_000_000_000), None);
    }

    #[test]
    fn model_prompts_are_random_and_exceed_window() {
        let directory = metainfer_test_support::fixture("llama");
        let (target, limits) =
            (ModelUnderTest::open(&directory).unwrap(), ContextLimits { positions: Some(1024), window: Some(700) });
        let [first, second] = [(); 2].map(|()| generate_model_prompts(&target, limits).unwrap().pop().unwrap());
        assert_eq!((first.kind, first.tokens.len()), (CaseKind::PastWindow, 700 + WINDOW_OVERSHOOT_TOKENS));
        assert_ne!(first.tokens, second.tokens);
    }

    #[test]
    fn proxy_prompts_are_random_exceed_window_and_fit_context() {
        let limits = ContextLimits { positions: Some(200), window: Some(180) };
        let (first, second) = (generate_proxy_prompts(50, limits), generate_proxy_prompts(50, limits));
        assert_eq!((first[1].kind, first[1].tokens.len()), (CaseKind::PastWindow, 200 - STEP_COUNT));
        assert!(first[1].tokens.iter().all(|&token| token < 50));
        assert_ne!(first[1].tokens, second[1].tokens);
    }
}
