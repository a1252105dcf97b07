//! The input of one step: token spans of several sequences, concatenated into rows.

use crate::sampling::PENDING_TOKEN_FLAG;
use crate::{KvCacheShape, Result, require};

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// The tokens to run.
    pub tokens: &'a [u32],
    /// The position of the first token. All earlier positions are already in the KV cache.
    pub start_position: usize,
    /// The block table: the KV cache page indices, covering `start_position + tokens.len()` positions. A page that a
    /// step writes must belong to only one segment.
    pub block_table: &'a [u32],
    /// The number of trailing tokens that need logits.
    pub logit_count: usize,
    /// The sequence's recurrent state slot, if the model has such state. It is read (as zeros if `start_position` is 0)
    /// and holds the state after the last token on return. Must be unique among the segments of a step.
    pub state_slot: u32,
    /// The length of the sequence's prompt. Dynamic rotary scaling uses one base for the whole prompt, as in a single
    /// forward pass. A later token uses its position plus 1 as the length.
    pub prompt_length: usize,
}

impl<'a> Segment<'a> {
    /// A segment in state slot 0 that requests logits for all of `tokens`.
    pub(crate) fn new(tokens: &'a [u32], start_position: usize, block_table: &'a [u32]) -> Self {
        Self { tokens, start_position, block_table, logit_count: tokens.len(), state_slot: 0, prompt_length: 0 }
    }
}

/// The next-token logits at one position.
#[derive(Debug)]
pub struct Logits<'a> {
    /// The index of the token's segment in the batch.
    pub segment: usize,
    /// The token's position in its sequence.
    pub position: usize,
    /// One logit for each token id. The receiver may overwrite them.
    pub values: &'a mut [f32],
}

/// The limits that a batch is validated against.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchLimits {
    pub vocabulary_size: usize,
    pub position_count: Option<usize>,
    /// `state_slot_count` is 0 if the model has no recurrent state.
    pub cache: KvCacheShape,
}

impl BatchLimits {
    pub fn check_state_slot(&self, slot: u32) -> Result<()> {
        let slot_count = self.cache.state_slot_count;
        require(slot_count == 0 || (slot as usize) < slot_count, || {
            format!("state slot {slot} is out of range 0..{slot_count}")
        })
    }
}

/// Segments that were validated against a decoder's limits.
pub(crate) struct Batch<'a> {
    segments: &'a [Segment<'a>],
}

/// A row that needs logits.
pub(crate) struct LogitRow {
    pub row: u32,
    pub segment: usize,
    pub position: usize,
}

impl<'a> Batch<'a> {
    pub fn new(segments: &'a [Segment<'a>], limits: BatchLimits) -> Result<Self> {
        Self::with_pending_tokens(segments, limits, 0)
    }

    /// Also accepts a [`crate::pending_token`] whose row index is below `pending_row_count`.
    pub fn with_pending_tokens(
        segments: &'a [Segment<'a>],
        limits: BatchLimits,
        pending_row_count: usize,
    ) -> Result<Self> {
        let vocabulary_size = limits.vocabulary_size;
        let is_valid = |token: u32| {
            (token as usize) < vocabulary_size || ((token ^ PENDING_TOKEN_FLAG) as usize) < pending_row_count
        };
        let KvCacheShape { page_count, page_tokens, state_slot_count } = limits.cache;
        let max_length = limits.position_count.unwrap_or(usize::MAX);
        require(!segments.is_empty(), || "the batch is empty".into())?;
        for (index, segment) in segments.iter().enumerate() {
            let Segment { tokens, start_position, block_table, logit_count, state_slot, .. } = *segment;
            let end = start_position.saturating_add(tokens.len());
            require(!tokens.is_empty() && logit_count <= tokens.len(), || {
                format!("segment {index} is empty, or requests more logits than it has tokens")
            })?;
            for &token in tokens {
                require(is_valid(token), || format!("token {token} is outside the vocabulary of {vocabulary_size}"))?;
            }
            require(end <= max_length, || {
                format!("sequence length {end} exceeds the model's {max_length} learned positions")
            })?;
            let max_page = block_table.iter().copied().fold(0, u32::max) as usize;
            require(block_table.len() >= end.div_ceil(page_tokens) && max_page < page_count, || {
                format!("the block table of segment {index} does not map {end} positions to valid pages")
            })?;
            let is_unique = || segments[..index].iter().all(|other| other.state_slot != state_slot);
            require(state_slot_count == 0 || (state_slot as usize) < state_slot_count && is_unique(), || {
                format!("state slot {state_slot} is used twice in a step, or is out of range 0..{state_slot_count}")
            })?;
        }
        Ok(Self { segments })
    }

    /// Each segment with the index of its first row.
    pub fn segments(&self) -> impl Iterator<Item = (usize, &'a Segment<'a>)> {
        self.segments.iter().scan(0, |next, segment| {
            let first_row = *next;
            *next += segment.tokens.len();
            Some((first_row, segment))
        })
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.segments.iter().flat_map(|segment| segment.tokens).copied().collect()
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| segment.start_position..segment.start_position + segment.tokens.len())
    }

    pub fn list_logit_rows(&self) -> Vec<LogitRow> {
        let mut logit_rows = Vec::new();
        for (index, (first_row, segment)) in self.segments().enumerate() {
            let count = segment.tokens.len();
            logit_rows.extend((count - segment.logit_count..count).map(|offset| LogitRow {
                row: (first_row + offset) as u32,
                segment: index,
                position: segment.start_position + offset,
            }));
        }
        logit_rows
    }
}
