//! Sampling on the device: the parameters of each row of logits, and what is read back for it.

/// The maximum `RowSampling::top_logprob_count`.
pub const MAX_TOP_LOGPROBS: usize = 20;
/// The maximum number of rows of logits in a step whose results [`pending_token`] may refer to.
pub const MAX_CHAINED_ROWS: usize = 64;

pub(crate) const PENDING_TOKEN_FLAG: u32 = 1 << 31;

/// A placeholder in `Segment::tokens` for the token sampled for row `row_index` of the previously submitted step.
/// The device resolves it, so a step can be submitted before its predecessor's results are collected.
pub const fn pending_token(row_index: usize) -> u32 {
    PENDING_TOKEN_FLAG | row_index as u32
}

/// How to sample one row of logits. The order is: mask, penalties, bias, temperature, top-k, then top-p and min-p.
#[derive(Clone, Copy, Debug)]
pub struct RowSampling<'a> {
    /// 0 selects the token with the highest logit. A tie goes to the lowest id.
    pub temperature: f32,
    /// 0 keeps all tokens.
    pub top_k: usize,
    /// 1 keeps all tokens.
    pub top_p: f32,
    /// 0 keeps all tokens.
    pub min_p: f32,
    /// A uniform random number in `0..1`. The cumulative distribution is inverted in order of token id.
    pub uniform: f32,
    /// Divides a positive logit of a penalized token, and multiplies a negative one.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of a token whose count is above 0.
    pub presence_penalty: f32,
    /// Subtracted once for each count.
    pub frequency_penalty: f32,
    /// The penalized tokens as distinct `[id, count in the completion]`. A token of the prompt alone has count 0.
    pub token_counts: &'a [[u32; 2]],
    /// How many of the segment's tokens, ending with this row's, belong to the completion but are not in
    /// `token_counts` yet: draft tokens, or a [`pending_token`].
    pub uncounted_token_count: usize,
    /// Distinct token ids, with the value to add to each logit.
    pub logit_bias: &'a [(u32, f32)],
    /// The allowed tokens: bit `id % 32` of word `id / 32`. Missing words count as 0.
    pub mask: Option<&'a [u32]>,
    /// Scores this token instead of sampling one.
    pub forced_token: Option<u32>,
    /// Requests the token's log-probability and this many alternatives, all from the unmodified logits.
    pub top_logprob_count: Option<usize>,
}

impl RowSampling<'_> {
    /// The token with the highest logit, without log-probabilities.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        uniform: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        token_counts: &[],
        uncounted_token_count: 0,
        logit_bias: &[],
        mask: None,
        forced_token: None,
        top_logprob_count: None,
    };
}

/// The result for one row of logits.
#[derive(Clone, Debug, PartialEq)]
pub struct SampledRow {
    /// The index of the row's segment in the step.
    pub segment: usize,
    /// The row's position in its sequence.
    pub position: usize,
    /// `None` if the logits hold NaN or positive infinity, or the mask allows no token.
    pub token: Option<u32>,
    /// Present if `top_logprob_count` was.
    pub logprob: Option<f32>,
    /// Token ids with their log-probabilities, in descending order.
    pub top_logprobs: Vec<(u32, f32)>,
}
