mod generated;
mod keywords;
mod limits;

use metainfer_model::{ModelDirectory, Tokenizer};
use metainfer_test_support::fixture;
use serde_json::{Value, json};

use super::*;
use crate::Thinking;

const END: u32 = 258;

/// On a tokenizer with one token for each byte.
struct Harness {
    grammar_vocabulary: GrammarVocabulary,
    tokenizer: Tokenizer,
}

impl Harness {
    fn new() -> Self {
        let tokenizer = ModelDirectory::open(&fixture("qwen2")).unwrap().tokenizer;
        Self { grammar_vocabulary: GrammarVocabulary::new(&tokenizer, 288, &[END]).unwrap(), tokenizer }
    }

    fn compile_rule(&self, rule: &str, thinking: Thinking) -> GrammarMatcher {
        let grammar =
            Grammar { field: "json_schema", rules: format!("completion: {rule}").into(), allows_stops: false };
        self.grammar_vocabulary
            .create_grammar_matcher(&grammar, thinking)
            .unwrap_or_else(|error| panic!("{error} in {rule:.2000}"))
    }

    fn compile(&self, schema: &Value, unsupported: Unsupported) -> Result<GrammarMatcher, String> {
        Ok(self.compile_rule(&create_json_rule(schema, schema, unsupported, &mut Budget::default())?, Thinking::Off))
    }

    /// Whether `text` can be generated, and the completion may end after it.
    fn accepts(&self, matcher: &GrammarMatcher, text: &str) -> bool {
        let mut matcher = matcher.clone_at_start();
        let mut tokens = self.tokenizer.encode(text).unwrap().into_iter();
        tokens.all(|id| matcher.allowed.is_allowed(id) && matcher.advance(id).map(|()| true).unwrap())
            && matcher.allowed.is_allowed(END)
    }

    #[track_caller]
    fn assert_language(&self, schema: Value, accepted: &[&str], rejected: &[&str]) {
        let matcher = self.compile(&schema, Unsupported::Reject).unwrap_or_else(|error| panic!("{schema}: {error}"));
        for (texts, expected) in [(accepted, true), (rejected, false)] {
            texts.iter().for_each(|text| assert_eq!(self.accepts(&matcher, text), expected, "{text} under {schema}"));
        }
    }
}

#[test]
fn schema_applies_only_after_a_permitted_think_block() {
    let (harness, schema) = (Harness::new(), json!({"type": "array", "items": {"type": "integer"}}));
    let rule = create_json_rule(&schema, &schema, Unsupported::Reject, &mut Budget::default()).unwrap();
    let matchers = [Thinking::Off, Thinking::Possible, Thinking::Open].map(|mode| harness.compile_rule(&rule, mode));
    for (text, expected) in [
        ("[1, 2]", [true, true, false]),
        ("<think>{ 好\n</think>\n\n[1]", [false, true, true]),
        ("hm</think>[]", [false, false, true]),
        ("<think>hm</think>[1.5]", [false; 3]),
        ("<think>hm</think>so </think>[1]", [false; 3]),
        ("<think>hm<|im_start|></think>[1]", [false; 3]),
        ("<think>hm", [false; 3]),
        (&format!("[{}]", " ".repeat(41)), [false; 3]),
    ] {
        assert_eq!(matchers.each_ref().map(|matcher| harness.accepts(matcher, text)), expected, "{text}");
    }
}

#[test]
fn a_regex_matches_the_entire_completion() {
    let harness = Harness::new();
    let compile =
        |regex| harness.compile_rule(&create_regex_rule(regex, &mut Budget::default()).unwrap(), Thinking::Off);
    for (regex, accepted, rejected) in [
        (r#"\d+/"[^\n]"#, "12/\"\\", " 12/\"\\"),
        ("^(yes|no)$", "no", "no\n"),
        ("(?is)a.b", "A\nB", "ab"),
        ("a*", "", "b"),
    ] {
        let matcher = compile(regex);
        assert!(harness.accepts(&matcher, accepted) && !harness.accepts(&matcher, rejected), "{regex}");
    }
    for (regex, cause) in
        [("(?=a)a", "look-ahead"), (".*a.{30}", "too ambiguous"), ("a$b", "no text"), ("(", "invalid")]
    {
        let error = create_regex_rule(regex, &mut Budget::default()).unwrap_err();
        assert!(error.contains(cause), "{regex}: {error}");
    }
}
