//! Runs steps. A step of up to 64 rows is one upload, one graph launch and one read-back.

use std::collections::VecDeque;
use std::ops::Range;

use super::executor::{GpuInfo, Graph, Operation, Queue, Work};
use super::kernels::step_layout::NO_TOKEN;
use super::loader::GpuLoader;
use super::plan::{KernelSelection, Plans};
use super::profile::Profile;
use super::step::{MAX_BUCKET_ROWS, StepEncoder};
use crate::batch::{Batch, BatchLimits, LogitRow};
use crate::decoder::{DeviceSampler, Model, ModelRunner};
use crate::{
    ComputeError, GpuFeature, GpuOptions, Logits, MAX_TOP_LOGPROBS, Result, RowSampling, SampledRow, Segment, require,
};

/// The prepared launches for steps of up to a power of two of rows.
struct Bucket {
    graph: Option<Box<dyn Graph>>,
    /// The layers, then the head.
    operations: Vec<Operation>,
    head_start: usize,
}

/// A step whose results have not been collected.
struct PendingStep {
    rows: Vec<LogitRow>,
    /// Where each row's log-probabilities are in the results. Empty if it has none.
    logprob_ranges: Vec<Range<usize>>,
}

/// Called after each pass of the head, with that pass's rows.
type HeadCallback<'a> = &'a mut dyn FnMut(&mut dyn Queue, &Plans, &[LogitRow]) -> Result<()>;

pub struct GpuDecoder {
    /// Dropped first, since that waits for the work that uses the buffers.
    queue: Box<dyn Queue>,
    buckets: Vec<Bucket>,
    plans: Plans,
    encoder: StepEncoder,
    pending_steps: VecDeque<PendingStep>,
    /// The rows of logits of the latest step, which pending tokens refer to.
    previous_row_count: usize,
    profile: Option<Profile>,
    warnings: Vec<String>,
}

fn get_bucket_index(row_count: usize) -> usize {
    row_count.next_power_of_two().ilog2() as usize
}

fn check_grids(operations: &[Operation], info: &GpuInfo, options: &GpuOptions) -> Result<()> {
    // Only CUDA's x dimension is larger.
    let fits = |grid: &[usize]| grid[usize::from(info.is_cuda)..].iter().all(|&size| size <= u16::MAX.into());
    let all_fit =
        operations.iter().all(|operation| !matches!(&operation.work, Work::Launch(launch) if !fits(&launch.grid)));
    require(all_fit, || {
        format!("a step of {} tokens exceeds the GPU's grid size; lower `prefill_chunk`", options.max_step_tokens)
    })
}

/// Kernels index with these values and check no bounds.
fn check_sampling(sampling: &RowSampling<'_>, segment_offset: usize, vocabulary_size: usize) -> Result<()> {
    let counted_ids = sampling.token_counts.iter().map(|&[id, _]| id);
    let ids = counted_ids.chain(sampling.logit_bias.iter().map(|&(id, _)| id)).chain(sampling.forced_token);
    let highest_id = ids.fold(0, u32::max) as usize;
    let max_list_length = sampling.token_counts.len().max(sampling.logit_bias.len());
    require(highest_id < vocabulary_size && max_list_length <= vocabulary_size, || {
        format!("sampling refers to token {highest_id} or repeats a token, with a vocabulary of {vocabulary_size}")
    })?;
    require(sampling.uncounted_token_count <= segment_offset + 1, || {
        format!("`uncounted_token_count` {} reaches before its segment", sampling.uncounted_token_count)
    })?;
    require(sampling.top_logprob_count <= Some(MAX_TOP_LOGPROBS), || {
        format!("`top_logprob_count` must be at most {MAX_TOP_LOGPROBS}")
    })
}

impl GpuDecoder {
    /// Allocates every buffer, compiles every kernel and captures every graph.
    pub fn new(
        model: Model<GpuLoader>,
        selection: KernelSelection,
        options: &GpuOptions,
        warnings: Vec<String>,
    ) -> Result<Self> {
        let executor = model.kernels.executor.clone();
        let uses_graphs = selection.has(GpuFeature::Graphs) && options.profile_path.is_none();
        let uses_dependent_launch = selection.has(GpuFeature::DependentLaunch);
        let mut plans = Plans::new(model, selection, options)?;
        let mut buckets = Vec::new();
        for row_count in plans.list_buckets() {
            let mut operations = plans.plan_layers(plans.bound_shape(row_count));
            let head_start = operations.len();
            operations.extend(plans.plan_head(row_count));
            buckets.push(Bucket { graph: None, operations, head_start });
        }
        let mut others = plans.plan_largest_steps();
        check_grids(&others, executor.get_info(), options)?;
        others.extend(plans.plan_state_copy(0, 0));
        let operations = buckets.iter().flat_map(|bucket| &bucket.operations).chain(&others);
        executor.compile(&mut operations.filter_map(Operation::get_kernel))?;

        let [step_words, result_words] = plans.count_transfer_words();
        let angle_words = plans.list_dynamic_rotaries().map(|(_, buffer)| buffer.get_byte_count() / 4);
        let max_words = angle_words.fold(step_words.max(result_words), usize::max);
        let mut queue = executor.create_queue(max_words, uses_dependent_launch)?;
        for bucket in buckets.iter_mut().filter(|_| uses_graphs) {
            bucket.graph = Some(queue.capture(&bucket.operations)?);
        }
        let (encoder, profile) = (StepEncoder::new(step_words), options.profile_path.clone().map(Profile::new));
        let pending_steps = VecDeque::new();
        Ok(Self { queue, buckets, plans, encoder, pending_steps, previous_row_count: 0, profile, warnings })
    }

    fn create_batch<'a>(&self, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        let batch = Batch::with_pending_tokens(segments, self.limits(), self.previous_row_count)?;
        let GpuOptions { max_step_tokens, max_segments, max_positions, .. } = self.plans.options;
        let row_count: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        require(row_count <= max_step_tokens && segments.len() <= max_segments, || {
            let counts = format!("{row_count} tokens in {} segments", segments.len());
            format!("a step of {counts} exceeds the limit of {max_step_tokens} tokens in {max_segments} segments")
        })?;
        let end = segments.iter().map(|segment| segment.start_position + segment.tokens.len()).max().unwrap_or(0);
        require(end <= max_positions, || format!("a sequence of {end} tokens exceeds the limit of {max_positions}"))?;
        Ok(batch)
    }

    /// Queues the layers, and the head in as many passes as `rows` need.
    fn launch_step(
        &mut self,
        batch: &Batch<'_>,
        rows: &[LogitRow],
        samplings: &[RowSampling<'_>],
        logprob_offsets: &[usize],
        finish_pass: HeadCallback<'_>,
    ) -> Result<()> {
        let BatchLimits { vocabulary_size, cache, .. } = self.limits();
        let Self { queue, buckets, plans, encoder, profile, .. } = self;
        let row_count = batch.segments().map(|(_, segment)| segment.tokens.len()).sum();
        let shape = encoder.encode_body(batch, cache.page_tokens, plans.get_task_layout(row_count));
        let bucket = (row_count <= MAX_BUCKET_ROWS).then(|| &buckets[get_bucket_index(row_count)]);
        let step_size = if bucket.is_some() { row_count.next_power_of_two() } else { row_count };
        let mut run = |queue: &mut dyn Queue, operations: &[Operation]| match profile {
            Some(profile) => {
                queue.profile(operations).map(|durations| profile.record(step_size, operations, &durations))
            }
            None => queue.run(operations),
        };
        for (rotary, buffer) in plans.list_dynamic_rotaries() {
            let angles = rotary.compute_rows(batch).flat_map(|(sin, cos)| [sin.to_bits(), cos.to_bits()]);
            queue.write(buffer, &angles.collect::<Vec<_>>())?;
        }
        let mut first = 0;
        loop {
            let (samplings, logprob_offsets) = (&samplings[first..], &logprob_offsets[first..]);
            let count = encoder.encode_head(&rows[first..], samplings, first, logprob_offsets, vocabulary_size);
            queue.write(&plans.resources.step, &encoder.words)?;
            match bucket.filter(|_| first == 0) {
                Some(Bucket { graph: Some(graph), .. }) => graph.replay()?,
                Some(bucket) => run(&mut **queue, &bucket.operations)?,
                None => {
                    if first == 0 {
                        run(&mut **queue, &plans.plan_layers(shape))?;
                    }
                    if count > 0 {
                        let head = &buckets[get_bucket_index(count)];
                        run(&mut **queue, &head.operations[head.head_start..])?;
                    }
                }
            }
            finish_pass(&mut **queue, plans, &rows[first..first + count])?;
            first += count;
            if first == rows.len() {
                self.previous_row_count = rows.len();
                return Ok(());
            }
        }
    }
}

impl DeviceSampler for GpuDecoder {
    fn submit(&mut self, segments: &[Segment<'_>], samplings: &[RowSampling<'_>]) -> Result<()> {
        require(self.pending_steps.len() < 2, || "two steps are uncollected already".into())?;
        let batch = self.create_batch(segments)?;
        let rows = batch.list_logit_rows();
        require(rows.len() == samplings.len(), || {
            format!("{} rows of logits were given {} sets of sampling parameters", rows.len(), samplings.len())
        })?;
        let (mut logprob_ranges, mut result_words) = (Vec::with_capacity(rows.len()), rows.len());
        for (row, sampling) in rows.iter().zip(samplings) {
            let segment_offset = row.position - segments[row.segment].start_position;
            check_sampling(sampling, segment_offset, self.limits().vocabulary_size)?;
            let range = sampling.top_logprob_count.map_or(0..0, |count| result_words..result_words + 1 + 2 * count);
            result_words += range.len();
            logprob_ranges.push(range);
        }
        let logprob_offsets: Vec<usize> = logprob_ranges.iter().map(|range| range.start).collect();
        self.launch_step(&batch, &rows, samplings, &logprob_offsets, &mut |_, _, _| Ok(()))?;
        self.queue.start_read(&self.plans.resources.results, result_words)?;
        self.pending_steps.push_back(PendingStep { rows, logprob_ranges });
        Ok(())
    }

    fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<()> {
        let step =
            self.pending_steps.pop_front().ok_or_else(|| ComputeError::Invalid("no step is uncollected".into()))?;
        let words = self.queue.finish_read()?;
        for ((row, range), &token) in step.rows.into_iter().zip(step.logprob_ranges).zip(words) {
            let logprobs = words[range].split_first().filter(|_| token != NO_TOKEN);
            let alternatives =
                logprobs.iter().flat_map(|(_, pairs)| pairs.as_chunks().0).filter(|[id, _]| *id != NO_TOKEN);
            receive(SampledRow {
                segment: row.segment,
                position: row.position,
                token: Some(token).filter(|&token| token != NO_TOKEN),
                logprob: logprobs.map(|(&bits, _)| f32::from_bits(bits)),
                top_logprobs: alternatives.map(|&[id, bits]| (id, f32::from_bits(bits))).collect(),
            });
        }
        Ok(())
    }

    fn discard_pending(&mut self) {
        while !self.pending_steps.is_empty() {
            let _ = self.collect(&mut drop);
        }
    }
}

impl ModelRunner for GpuDecoder {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<()> {
        let (batch, vocabulary_size) = (self.create_batch(segments)?, self.limits().vocabulary_size);
        let rows = batch.list_logit_rows();
        let (samplings, logprob_offsets) = (vec![RowSampling::GREEDY; rows.len()], vec![0; rows.len()]);
        self.launch_step(&batch, &rows, &samplings, &logprob_offsets, &mut |queue, plans, rows| {
            if rows.is_empty() {
                return queue.synchronize();
            }
            let (buffer, pitch) = plans.get_logits();
            let mut words = queue.read(&buffer, rows.len() * pitch)?;
            for (row, values) in rows.iter().zip(bytemuck::cast_slice_mut(&mut words).chunks_mut(pitch)) {
                let values = &mut values[..vocabulary_size];
                receive(Logits { segment: row.segment, position: row.position, values });
            }
            Ok(())
        })
    }

    fn trace(&mut self, _: &[u32], _: &mut dyn FnMut(&[Vec<f32>]) -> bool) -> Result<()> {
        Err(ComputeError::Invalid("activations can be traced only on the CPU".into()))
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<()> {
        self.limits().check_state_slot(from.max(to))?;
        if from == to { Ok(()) } else { self.queue.run(&self.plans.plan_state_copy(from as usize, to as usize)) }
    }

    fn limits(&self) -> BatchLimits {
        self.plans.model.limits
    }

    fn get_sampler(&mut self) -> Option<&mut dyn DeviceSampler> {
        Some(self)
    }

    fn samples_on_device(&self) -> bool {
        true
    }

    fn get_warnings(&self) -> &[String] {
        &self.warnings
    }
}
