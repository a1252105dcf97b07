//! Encodes a batch and its sampling parameters in the layout of `kernels::step_layout`.

use std::cmp::Reverse;

use super::kernels::attention::MAX_SPLITS;
use super::kernels::step_layout::{NO_TOKEN, header, logit, merge, row, segment, task};
use crate::batch::{Batch, LogitRow};
use crate::{GpuOptions, MAX_TOP_LOGPROBS, RowSampling};

/// Steps of up to this many rows have a prepared plan for each power of two, and the head takes this many at a time.
pub const MAX_BUCKET_ROWS: usize = 64;
/// The words of results for one row: its token, its log-probability, and (id, log-probability) pairs.
pub const MAX_RESULT_WORDS: usize = 2 + 2 * MAX_TOP_LOGPROBS;
/// Room for the masks, penalties and biases of one pass of the head, unless a single row can need more.
const SAMPLING_WORDS: usize = 1 << 20;
/// A split has at least a tile of keys.
const MIN_SPLIT_KEYS: usize = 64;

/// The counts of a step, or upper bounds on them, which decide its grids.
#[derive(Clone, Copy, Debug)]
pub struct StepShape {
    pub row_count: usize,
    pub segment_count: usize,
    pub task_count: usize,
    pub merge_count: usize,
}

/// How attention is divided into tasks. All layers use the same ones.
#[derive(Clone, Copy, Debug)]
pub struct TaskLayout {
    pub rows_per_task: usize,
    /// Keys are split while there are fewer tasks than this, so at most this many tasks have partial results.
    pub target_task_count: usize,
}

impl TaskLayout {
    pub fn count_partial_slots(self) -> usize {
        self.rows_per_task * self.target_task_count
    }

    /// Bounds for any step of up to `row_count` rows.
    pub fn bound_shape(self, row_count: usize, max_segments: usize) -> StepShape {
        let task_count = (row_count + self.target_task_count).min(row_count * MAX_SPLITS);
        StepShape { row_count, segment_count: row_count.min(max_segments), task_count, merge_count: row_count }
    }
}

/// The words of the step buffer.
pub fn count_step_words(shape: StepShape, options: &GpuOptions, page_count: usize, vocabulary_size: usize) -> usize {
    let tables = shape.row_count.max(MAX_BUCKET_ROWS) * (row::SIZE + merge::SIZE) + shape.task_count * task::SIZE;
    let sampling = MAX_BUCKET_ROWS * logit::SIZE + SAMPLING_WORDS.max(5 * vocabulary_size);
    header::SIZE + tables + options.max_segments * (segment::SIZE + page_count) + sampling
}

pub struct StepEncoder {
    pub words: Vec<u32>,
    capacity: usize,
    /// The length of what all passes of the head share.
    body_length: usize,
    tasks: Vec<[u32; task::SIZE]>,
}

fn create_record<const SIZE: usize>(fields: [(usize, usize); SIZE]) -> [u32; SIZE] {
    let mut record = [0; SIZE];
    fields.into_iter().for_each(|(field, value)| record[field] = value as u32);
    record
}

impl StepEncoder {
    pub fn new(capacity: usize) -> Self {
        Self { words: Vec::new(), capacity, body_length: 0, tasks: Vec::new() }
    }

    fn start_table(&mut self, offset_field: usize) {
        self.words[offset_field] = self.words.len() as u32;
    }

    /// Encodes what the layers need.
    pub fn encode_body(&mut self, batch: &Batch<'_>, page_size: usize, layout: TaskLayout) -> StepShape {
        self.words.clear();
        self.words.resize(header::SIZE, 0);
        for (index, (_, segment)) in batch.segments().enumerate() {
            for (position, &token) in (segment.start_position..).zip(segment.tokens) {
                self.words.extend(create_record::<{ row::SIZE }>([
                    (row::TOKEN, token as usize),
                    (row::POSITION, position),
                    (row::PAGE, segment.block_table[position / page_size] as usize),
                    (row::SEGMENT, index),
                ]));
            }
        }
        let row_count = (self.words.len() - header::SIZE) / row::SIZE;
        self.start_table(header::SEGMENTS_OFFSET);
        for (first_row, segment) in batch.segments() {
            self.words.extend(create_record::<{ segment::SIZE }>([
                (segment::FIRST_ROW, first_row),
                (segment::ROW_COUNT, segment.tokens.len()),
                (segment::FIRST_POSITION, segment.start_position),
                (segment::STATE_SLOT, segment.state_slot as usize),
            ]));
        }
        let merge_count = self.encode_attention(batch, page_size, layout);
        let segment_count = batch.segments().count();
        let shape = StepShape { row_count, segment_count, task_count: self.tasks.len(), merge_count };
        self.words[header::ROW_COUNT] = row_count as u32;
        self.words[header::SEGMENT_COUNT] = segment_count as u32;
        self.words[header::TASK_COUNT] = shape.task_count as u32;
        self.words[header::MERGE_COUNT] = merge_count as u32;
        self.body_length = self.words.len();
        shape
    }

    /// Writes the page tables, the rows to merge and the tasks. Returns the number of rows to merge.
    fn encode_attention(&mut self, batch: &Batch<'_>, page_size: usize, layout: TaskLayout) -> usize {
        let count_keys = |segment: &crate::Segment<'_>| segment.start_position + segment.tokens.len().div_ceil(2);
        let total_keys: usize = (batch.segments())
            .map(|(_, segment)| segment.tokens.len().div_ceil(layout.rows_per_task) * count_keys(segment))
            .sum();
        let keys_per_split = total_keys.div_ceil(layout.target_task_count).max(MIN_SPLIT_KEYS);
        let (mut merges, mut next_slot) = (Vec::new(), 0);
        self.tasks.clear();
        for (first_row, segment) in batch.segments() {
            let (row_count, page_table_offset) = (segment.tokens.len(), self.words.len());
            self.words.extend(&segment.block_table[..(segment.start_position + row_count).div_ceil(page_size)]);
            let split_count = (count_keys(segment) / keys_per_split).clamp(1, MAX_SPLITS);
            for offset in (0..row_count).step_by(layout.rows_per_task) {
                self.tasks.extend((0..split_count).map(|split_index| {
                    create_record([
                        (task::FIRST_ROW, first_row + offset),
                        (task::ROW_COUNT, layout.rows_per_task.min(row_count - offset)),
                        (task::FIRST_POSITION, segment.start_position + offset),
                        (task::PAGE_TABLE_OFFSET, page_table_offset),
                        (task::SPLIT_INDEX, split_index),
                        (task::SPLIT_COUNT, split_count),
                        (task::PARTIAL_SLOT, next_slot + offset * split_count),
                    ])
                }));
            }
            if split_count > 1 {
                merges.extend((0..row_count).map(|offset| {
                    create_record::<{ merge::SIZE }>([
                        (merge::ROW, first_row + offset),
                        (merge::PARTIAL_SLOT, next_slot + offset * split_count),
                        (merge::SPLIT_COUNT, split_count),
                    ])
                }));
                next_slot += row_count * split_count;
            }
        }
        assert!(next_slot <= layout.count_partial_slots());
        // The longest tasks start first, so that the last wave of cubes is short.
        self.tasks.sort_by_key(|task| Reverse(task[task::FIRST_POSITION] / task[task::SPLIT_COUNT]));
        self.start_table(header::MERGES_OFFSET);
        self.words.extend(merges.as_flattened());
        self.start_table(header::TASKS_OFFSET);
        self.words.extend(self.tasks.as_flattened());
        merges.len()
    }

    /// Encodes one pass of the head over as many `rows` as fit, and returns that count. Row `index` puts its token at
    /// `first_result + index`, and its log-probabilities at `logprob_offsets[index]`.
    pub fn encode_head(
        &mut self,
        rows: &[LogitRow],
        samplings: &[RowSampling<'_>],
        first_result: usize,
        logprob_offsets: &[usize],
        vocabulary_size: usize,
    ) -> usize {
        self.words.truncate(self.body_length);
        self.start_table(header::LOGITS_OFFSET);
        let max_row_count = rows.len().min(MAX_BUCKET_ROWS);
        self.words.resize(self.body_length + max_row_count.max(1) * logit::SIZE, 0);
        let mask_length = vocabulary_size.div_ceil(32);
        let mut row_count = 0;
        for (index, sampling) in samplings[..max_row_count].iter().enumerate() {
            let start = self.words.len();
            if start + 2 * (sampling.token_counts.len() + sampling.logit_bias.len()) + mask_length > self.capacity {
                break;
            }
            self.words.extend(sampling.token_counts.as_flattened());
            let bias_offset = self.words.len();
            self.words.extend(sampling.logit_bias.iter().flat_map(|&(id, bias)| [id, bias.to_bits()]));
            let mask_offset = sampling.mask.map_or(0, |mask| {
                let offset = self.words.len();
                self.words.extend(&mask[..mask.len().min(mask_length)]);
                self.words.resize(offset + mask_length, 0);
                offset
            });
            let RowSampling { temperature, top_k, repetition_penalty, presence_penalty, frequency_penalty, .. } =
                *sampling;
            let has_penalty = [repetition_penalty - 1.0, presence_penalty, frequency_penalty] != [0.0; 3];
            let is_greedy = temperature < 1e-6 || top_k == 1;
            let to_bits = |value: f32| value.to_bits() as usize;
            let record = create_record::<{ logit::SIZE }>([
                (logit::ROW, rows[index].row as usize),
                (logit::EXPONENT_SCALE, if is_greedy { 0 } else { to_bits(std::f32::consts::LOG2_E / temperature) }),
                (logit::MAX_DISTANCE, to_bits((-sampling.min_p.ln()).min(80.0) * temperature)),
                (logit::TOP_K, if top_k < vocabulary_size { top_k } else { 0 }),
                (logit::TOP_P, to_bits(sampling.top_p)),
                (logit::UNIFORM, to_bits(sampling.uniform)),
                (logit::IS_ADJUSTED, (has_penalty || mask_offset > 0 || !sampling.logit_bias.is_empty()).into()),
                (logit::REPETITION_PENALTY, to_bits(repetition_penalty)),
                (logit::PRESENCE_PENALTY, to_bits(presence_penalty)),
                (logit::FREQUENCY_PENALTY, to_bits(frequency_penalty)),
                (logit::COUNTS_OFFSET, start),
                (logit::COUNTS_LENGTH, sampling.token_counts.len()),
                (logit::UNCOUNTED_LENGTH, sampling.uncounted_token_count),
                (logit::BIAS_OFFSET, bias_offset),
                (logit::BIAS_LENGTH, sampling.logit_bias.len()),
                (logit::MASK_OFFSET, mask_offset),
                (logit::FORCED_TOKEN, sampling.forced_token.unwrap_or(NO_TOKEN) as usize),
                (logit::RESULT_OFFSET, first_result + index),
                (logit::LOGPROB_OFFSET, logprob_offsets[index]),
                (logit::TOP_LOGPROB_COUNT, sampling.top_logprob_count.unwrap_or(0)),
            ]);
            self.words[self.body_length + index * logit::SIZE..][..logit::SIZE].copy_from_slice(&record);
            row_count += 1;
        }
        self.words[header::LOGIT_COUNT] = row_count as u32;
        row_count
    }
}
