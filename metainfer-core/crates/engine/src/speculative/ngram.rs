//! The n-gram proposer (prompt lookup): finds an earlier occurrence of the sequence's last tokens, in the prompt or the
//! completion, and proposes the tokens that followed it.

use super::AcceptanceRate;

const NGRAM_SIZES: [usize; 3] = [2, 4, 8];
/// The hash table is rebuilt with twice this many slots per token whenever it has fewer.
const SLOTS_PER_TOKEN: usize = 8;
/// Limits the backward comparison, which bounds the work per token.
const MAX_MATCH_LENGTH: usize = 32;
/// Buckets of matches: the minimum match length, and the prior acceptance rate.
const MATCH_BUCKETS: [(usize, f64); 7] = [(2, 0.25), (3, 0.4), (4, 0.5), (6, 0.65), (8, 0.75), (16, 0.88), (32, 0.95)];

/// The index of one sequence's n-grams.
pub(super) struct NgramProposer {
    /// The last end position of each n-gram, by hash. No key is stored, since comparing the tokens detects collisions.
    end_positions: Vec<u32>,
    /// Tokens that are in the index.
    indexed_count: usize,
    /// The last `match_length` tokens also occur before this position.
    source: usize,
    match_length: usize,
    acceptance_rates: [AcceptanceRate; MATCH_BUCKETS.len()],
}

impl Default for NgramProposer {
    fn default() -> Self {
        let acceptance_rates = MATCH_BUCKETS.map(|(_, probability)| AcceptanceRate::new(probability));
        Self { end_positions: Vec::new(), indexed_count: 0, source: 0, match_length: 0, acceptance_rates }
    }
}

fn get_bucket(match_length: usize) -> usize {
    MATCH_BUCKETS.iter().rposition(|&(min_length, _)| match_length >= min_length).unwrap_or(0)
}

impl NgramProposer {
    /// Returns `count` draft tokens or none, each with its conditional acceptance probability. `tokens` must only grow
    /// between calls.
    pub fn propose(&mut self, tokens: &[u32], count: usize) -> (Vec<u32>, Vec<f64>) {
        self.update_index(tokens);
        // A match that reaches the end of the sequence is periodic, so it repeats.
        let next = tokens[self.source..].iter().cycle().take(if self.match_length > 0 { count } else { 0 });
        next.zip(self.match_length..)
            .map(|(&token, match_length)| (token, self.acceptance_rates[get_bucket(match_length)].probability))
            .unzip()
    }

    fn update_index(&mut self, tokens: &[u32]) {
        if self.end_positions.is_empty() {
            // The acceptance rates describe the model's output, so the prompt does not update them.
            self.indexed_count = tokens.len().saturating_sub(1);
        }
        if self.end_positions.len() < SLOTS_PER_TOKEN * tokens.len() {
            self.end_positions = vec![0; 2 * SLOTS_PER_TOKEN * tokens.len()];
            for end in 1..=self.indexed_count {
                for ngram_size in NGRAM_SIZES {
                    self.insert_ngram(&tokens[..end], ngram_size);
                }
            }
        }
        for end in self.indexed_count + 1..=tokens.len() {
            self.append_token(&tokens[..end]);
        }
        self.indexed_count = tokens.len();
    }

    /// Indexes the last token of `tokens`. The acceptance rate is updated even if no draft token was proposed, so
    /// learning it is free.
    fn append_token(&mut self, tokens: &[u32]) {
        if self.match_length > 0 {
            let is_accepted = tokens[self.source] == tokens[tokens.len() - 1];
            self.acceptance_rates[get_bucket(self.match_length)].record(is_accepted);
            (self.source, self.match_length) =
                if is_accepted { (self.source + 1, self.match_length + 1) } else { (0, 0) };
        }
        for ngram_size in NGRAM_SIZES {
            let Some(previous_end) = self.insert_ngram(tokens, ngram_size) else { continue };
            let pairs = tokens[..previous_end].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH_LENGTH);
            let match_length = pairs.take_while(|(previous, current)| previous == current).count();
            if match_length >= ngram_size && match_length > self.match_length {
                (self.source, self.match_length) = (previous_end, match_length);
            }
        }
    }

    /// Indexes the last `ngram_size` tokens of `tokens`, and returns the previous end position with the same hash.
    fn insert_ngram(&mut self, tokens: &[u32], ngram_size: usize) -> Option<usize> {
        let mix =
            |hash: u64, &token: &u32| (hash.rotate_left(29) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = tokens[tokens.len().checked_sub(ngram_size)?..].iter().fold(ngram_size as u64, mix);
        let slot = ((u128::from(hash) * self.end_positions.len() as u128) >> 64) as usize;
        let previous_end = std::mem::replace(&mut self.end_positions[slot], tokens.len() as u32) as usize;
        (previous_end < tokens.len()).then_some(previous_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The proposal after `completion` has followed `prompt` token by token.
    fn propose_after(prompt: &str, completion: &str, count: usize) -> (String, Vec<f64>) {
        let tokens: Vec<u32> = prompt.bytes().chain(completion.bytes()).map(u32::from).collect();
        let (mut proposer, mut last) = Default::default();
        for end in prompt.len()..=tokens.len() {
            last = NgramProposer::propose(&mut proposer, &tokens[..end], count);
        }
        let (draft_tokens, probabilities): (Vec<u32>, Vec<f64>) = last;
        (draft_tokens.into_iter().filter_map(char::from_u32).collect(), probabilities)
    }

    #[test]
    fn proposes_from_the_longest_match_or_nothing() {
        assert_eq!(propose_after("let total = 1; let count = 2; ", "let total = ", 2).0, "1;");
        assert_eq!(propose_after("abcdefg", "hij", 3).0, "");
    }

    #[test]
    fn match_resumes_after_an_edit() {
        assert_eq!(propose_after("if size > limit: return None\n", "if LENGTH > ", 6).0, "limit:");
    }

    #[test]
    fn periodic_match_extends_past_the_sequence_end() {
        assert_eq!(propose_after("x", "abcab", 7).0, "cabcabc");
    }

    #[test]
    fn prompt_stays_indexed_after_rehashing() {
        assert_eq!(propose_after("quick fox", &format!("{}quick", "0123456789".repeat(20)), 4).0, " fox");
    }

    #[test]
    fn acceptance_rate_falls_on_mismatches_and_rises_on_long_matches() {
        let noise: String = ('A'..='Z').map(|letter| format!("ab{letter}")).collect();
        let [fresh, degraded] =
            ["", &noise].map(|completion| propose_after("abc", &format!("{completion}-ab"), 1).1[0]);
        assert!(degraded < 0.1 && fresh > 0.2, "{fresh}, {degraded}");
        assert!(propose_after(&noise, &noise[..70], 1).1[0] > 0.98);
    }
}
