//! The layout of the step buffer, in 32-bit words: a header, then tables of records. `gpu::step` writes it.

/// Fields of the header.
pub mod header {
    pub const ROW_COUNT: usize = 0;
    pub const SEGMENT_COUNT: usize = 1;
    pub const TASK_COUNT: usize = 2;
    pub const MERGE_COUNT: usize = 3;
    /// The rows of logits in this pass of the head.
    pub const LOGIT_COUNT: usize = 4;
    pub const SEGMENTS_OFFSET: usize = 5;
    pub const TASKS_OFFSET: usize = 6;
    pub const MERGES_OFFSET: usize = 7;
    pub const LOGITS_OFFSET: usize = 8;
    /// The table of rows follows the header.
    pub const SIZE: usize = 12;
}

/// One token of the step.
pub mod row {
    pub const TOKEN: usize = 0;
    pub const POSITION: usize = 1;
    pub const PAGE: usize = 2;
    pub const SEGMENT: usize = 3;
    pub const SIZE: usize = 4;
}

/// Consecutive rows of one sequence.
pub mod segment {
    pub const FIRST_ROW: usize = 0;
    pub const ROW_COUNT: usize = 1;
    pub const FIRST_POSITION: usize = 2;
    pub const STATE_SLOT: usize = 3;
    pub const SIZE: usize = 4;
}

/// Attention of some rows of a segment over one split of their keys.
pub mod task {
    pub const FIRST_ROW: usize = 0;
    pub const ROW_COUNT: usize = 1;
    pub const FIRST_POSITION: usize = 2;
    pub const PAGE_TABLE_OFFSET: usize = 3;
    pub const SPLIT_INDEX: usize = 4;
    pub const SPLIT_COUNT: usize = 5;
    /// The first row's slot of partial results. Later rows follow at a stride of the split count.
    pub const PARTIAL_SLOT: usize = 6;
    pub const SIZE: usize = 7;
}

/// A row whose attention was split.
pub mod merge {
    pub const ROW: usize = 0;
    pub const PARTIAL_SLOT: usize = 1;
    pub const SPLIT_COUNT: usize = 2;
    pub const SIZE: usize = 3;
}

/// A row of logits and how it is sampled. Fractional values are f32 bits.
pub mod logit {
    pub const ROW: usize = 0;
    /// `log2(e) / temperature`, or 0 for greedy sampling.
    pub const EXPONENT_SCALE: usize = 1;
    /// Logits further than this below the highest are not sampled: min-p, or underflow.
    pub const MAX_DISTANCE: usize = 2;
    pub const TOP_K: usize = 3;
    pub const TOP_P: usize = 4;
    pub const UNIFORM: usize = 5;
    /// Nonzero if there is a mask, a penalty or a bias.
    pub const IS_ADJUSTED: usize = 6;
    pub const REPETITION_PENALTY: usize = 7;
    pub const PRESENCE_PENALTY: usize = 8;
    pub const FREQUENCY_PENALTY: usize = 9;
    pub const COUNTS_OFFSET: usize = 10;
    pub const COUNTS_LENGTH: usize = 11;
    pub const UNCOUNTED_LENGTH: usize = 12;
    pub const BIAS_OFFSET: usize = 13;
    pub const BIAS_LENGTH: usize = 14;
    /// 0 without a mask.
    pub const MASK_OFFSET: usize = 15;
    /// `NO_TOKEN` to sample.
    pub const FORCED_TOKEN: usize = 16;
    /// Where the token goes in the result buffer.
    pub const RESULT_OFFSET: usize = 17;
    /// Where its log-probability goes, followed by (id, log-probability) pairs. 0 if none is requested.
    pub const LOGPROB_OFFSET: usize = 18;
    pub const TOP_LOGPROB_COUNT: usize = 19;
    pub const SIZE: usize = 20;
}

/// The result of a row that cannot be sampled.
pub const NO_TOKEN: u32 = u32::MAX;
