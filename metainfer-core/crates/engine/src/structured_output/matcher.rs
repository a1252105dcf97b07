//! Compiles a grammar for a model's vocabulary, and tracks a completion's position in it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use metainfer_model::Tokenizer;
use metainfer_util::preparation::check_budget;
use metainfer_util::sync::lock_ignoring_poison;

use super::Grammar;
use crate::error::format_panic;
use crate::{GenerationError, Thinking};

/// llguidance recurses from rule to rule, further than a caller's stack may allow.
const BASE_STACK_BYTES: usize = 32 << 20;
const STACK_BYTES_PER_RULE: usize = 16 << 10;
const MESSAGE_BYTES: usize = 400;
/// The lexer's fuel is renewed only when a mask is computed.
const REPLAYED_TOKENS_PER_MASK: usize = 256;

/// A model's vocabulary as a token trie, with a cache of compiled grammars.
pub(crate) struct GrammarVocabulary {
    pub(super) factory: ParserFactory,
    /// Those that some request still uses, so that a batch of prompts compiles its grammar once.
    grammars: Mutex<Vec<Weak<CompiledGrammar>>>,
}

struct CompiledGrammar {
    source: String,
    initial_matcher: Mutex<Matcher>,
    initial_mask: SimpleVob,
}

impl CompiledGrammar {
    /// It shares no state with other matchers, so none uses up another's limits.
    fn create_matcher(&self) -> Matcher {
        lock_ignoring_poison(&self.initial_matcher).deep_clone()
    }
}

impl GrammarVocabulary {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Result<Self, String> {
        let end_tokens: Vec<u32> = end_tokens.iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let &first_end = end_tokens.first().ok_or("structured output requires an end token, and the model has none")?;
        let get_token_bytes = |id| {
            let adds_no_text =
                end_tokens.contains(&id) || tokenizer.is_special(id) && tokenizer.get_content_tag(id).is_none();
            let marker = adds_no_text.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id)).collect()
        };
        let token_bytes: Vec<Vec<u8>> = (0..vocabulary as u32).map(get_token_bytes).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(vocabulary as u32, first_end), &token_bytes).with_eos_tokens(&end_tokens);
        // With a real tokenizer llguidance would expand forced text in advance, and no budget bounds its length.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(format_error)?;
        // The limits of a step are a backstop, far above what a grammar that passed the static checks needs.
        *factory.quiet().limits_mut() = ParserLimits {
            initial_lexer_fuel: 4_000_000,
            step_lexer_fuel: 1_000_000,
            max_items_in_row: 32_000,
            step_max_items: 4_000_000,
            max_lexer_states: 400_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { factory, grammars: Mutex::default() })
    }

    /// Also computes the first mask, so that a grammar that exceeds its limits is rejected before generation.
    pub fn create_grammar_matcher(&self, grammar: &Grammar, thinking: Thinking) -> Result<GrammarMatcher, String> {
        let start = match thinking {
            Thinking::Off => "start: completion",
            Thinking::Possible => r#"start: ("<think>" thought GAP?)? completion"#,
            Thinking::Open => "start: thought GAP? completion",
        };
        let source = [start, r"thought[lazy]: /(?s:.*)<\/think>/", r"GAP: /\n{1,2}/", &grammar.rules].join("\n");
        let lock_grammars = || lock_ignoring_poison(&self.grammars);
        if let Some(cached) = lock_grammars().iter().filter_map(Weak::upgrade).find(|cached| cached.source == source) {
            return Ok(GrammarMatcher::new(cached));
        }
        check_budget().map_err(format_error)?;
        let compiled = Arc::new(self.compile(source)?);
        let mut grammars = lock_grammars();
        grammars.retain(|grammar| grammar.strong_count() > 0);
        grammars.push(Arc::downgrade(&compiled));
        Ok(GrammarMatcher::new(compiled))
    }

    fn compile(&self, source: String) -> Result<CompiledGrammar, String> {
        let stack_bytes = BASE_STACK_BYTES + source.lines().count() * STACK_BYTES_PER_RULE;
        let compile = || {
            let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(source.clone())));
            let initial_mask = matcher.compute_mask_or_eos().map_err(format_error)?;
            Ok(CompiledGrammar { source, initial_matcher: Mutex::new(matcher), initial_mask })
        };
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().name("metainfer-grammar".into()).stack_size(stack_bytes);
            let thread = builder.spawn_scoped(scope, compile).map_err(format_error)?;
            thread.join().unwrap_or_else(|panic| Err(format_panic(&*panic)))
        })
    }
}

/// One completion's position in its grammar.
pub(crate) struct GrammarMatcher {
    grammar: Arc<CompiledGrammar>,
    /// Created at the first token, so that a queued request holds no copy of the grammar.
    matcher: Option<Matcher>,
    tokens: Vec<u32>,
    pub(super) allowed: SimpleVob,
    /// Draft tokens in order, each with the tokens that are allowed after it.
    draft_masks: VecDeque<(u32, SimpleVob)>,
}

impl GrammarMatcher {
    fn new(grammar: Arc<CompiledGrammar>) -> Self {
        let allowed = grammar.initial_mask.clone();
        Self { grammar, matcher: None, tokens: Vec::new(), allowed, draft_masks: VecDeque::new() }
    }

    /// A matcher for another completion, at the start of the same grammar.
    pub fn clone_at_start(&self) -> Self {
        Self::new(self.grammar.clone())
    }

    /// The bit mask of the tokens that are allowed after the first `draft_token_count` tokens of the last
    /// [`Self::compute_draft_masks`].
    pub fn get_mask(&self, draft_token_count: usize) -> &[u32] {
        draft_token_count.checked_sub(1).map_or(&self.allowed, |index| &self.draft_masks[index].1).as_slice()
    }

    /// Computes the mask after each of `draft_tokens`, up to the first that the grammar rejects. Returns their number.
    pub fn compute_draft_masks(&mut self, draft_tokens: &[u32]) -> usize {
        self.draft_masks.clear();
        // A clone, since a matcher cannot roll back an error, and one in a draft must not fail the request.
        let mut draft_matcher = None;
        for &token in draft_tokens {
            if !self.draft_masks.back().map_or(&self.allowed, |(_, mask)| mask).is_allowed(token) {
                break;
            }
            let clone_matcher = || self.matcher.get_or_insert_with(|| self.grammar.create_matcher()).clone();
            let matcher = draft_matcher.get_or_insert_with(clone_matcher);
            let Ok(mask) = matcher.consume_token(token).and_then(|()| matcher.compute_mask_or_eos()) else { break };
            self.draft_masks.push_back((token, mask));
        }
        self.draft_masks.len()
    }

    pub fn advance(&mut self, token: u32) -> Result<(), GenerationError> {
        self.tokens.push(token);
        let matcher = self.matcher.get_or_insert_with(|| self.grammar.create_matcher());
        let draft_mask = self.draft_masks.pop_front().filter(|&(draft_token, _)| draft_token == token);
        let allowed = matcher.consume_token(token).and_then(|()| match draft_mask {
            Some((_, mask)) => Ok(mask),
            None => {
                self.draft_masks.clear();
                matcher.compute_mask_or_eos()
            }
        });
        self.allowed = allowed.or_else(|_| self.replay_tokens()).map_err(GenerationError::Schema)?;
        Ok(())
    }

    /// The lexer keeps every state that a mask has visited, and a long string with `maxLength` reaches the limit on
    /// them. A new matcher needs only those on the path that was taken.
    fn replay_tokens(&mut self) -> Result<SimpleVob, String> {
        let matcher = self.matcher.insert(self.grammar.create_matcher());
        self.tokens.chunks(REPLAYED_TOKENS_PER_MASK).try_fold(SimpleVob::new(), |_, tokens| {
            matcher.consume_tokens(tokens).and_then(|()| matcher.compute_mask_or_eos()).map_err(format_error)
        })
    }
}

/// llguidance's message without the excerpt of a grammar that the caller never saw.
fn format_error(error: impl ToString) -> String {
    let message = error.to_string();
    // It asserts that its symbols can be numbered with 16 bits.
    if message.contains("grammar.symbols.len()") {
        return format!("the grammar has more than {} symbols", u16::MAX);
    }
    let line = message.lines().next().unwrap_or_default();
    line[..line.floor_char_boundary(MESSAGE_BYTES)].to_owned()
}
