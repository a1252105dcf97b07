//! Loads the draft model for speculative decoding, on the target model's device and at its precision.

use metainfer_compute::Decoder;
use metainfer_model::{ModelDirectory, Progress, Tokenizer};

use super::{BuiltModel, ModelBuilder, ModelSource};
use crate::memory_plan::MIB;
use crate::planner::MemoryPlanner;
use crate::planner::sizing::{PREFIX_CACHE_MIB, limit_prefill_chunk};
use crate::speculative::{DraftModelLimits, DraftModelProposer};
use crate::{EngineOptions, LoadError, MemoryPlan};

/// The maximum number of sequences that it drafts for at once. Larger batches have few free rows.
const MAX_DRAFT_SEQUENCES: usize = 4;
/// The tokens in its KV cache, shared by all sequences, unless `max_seq` is set.
const DEFAULT_CONTEXT_LENGTH: usize = 32_768;
/// It prefills in small chunks, and a GPU allocates buffers for the largest.
const MAX_PREFILL_CHUNK: usize = 512;

/// A draft model whose weights have not been read.
pub(super) struct DraftSource {
    source: ModelSource,
    options: EngineOptions,
}

fn get_draft_model_name(options: &EngineOptions) -> Option<&str> {
    options.draft_model.as_deref().filter(|_| options.speculate > 0)
}

/// Otherwise the error would seem to concern the target model.
fn to_draft_model_error(reason: impl ToString) -> LoadError {
    LoadError::invalid("draft_model", reason)
}

impl DraftSource {
    /// Opens `options.draft_model`, downloading it if necessary. Its vocabulary must match `tokenizer`.
    pub fn open(
        options: &EngineOptions,
        tokenizer: &Tokenizer,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Option<Self>, LoadError> {
        let Some(name) = get_draft_model_name(options) else { return Ok(None) };
        let path = metainfer_download::resolve_model_directory(name, &options.hub, progress);
        let directory = path.and_then(|path| ModelDirectory::open(&path)).map_err(to_draft_model_error)?;
        if let Some((id, tokens)) = tokenizer.find_first_difference(&directory.tokenizer) {
            let [target_token, draft_token] =
                tokens.map(|token| token.map_or("missing".into(), |token| format!("{token:?}")));
            return Err(to_draft_model_error(format!(
                "{name} has another tokenizer: token {id} is {draft_token} there and {target_token} in the model; \
                 choose a smaller model of the same family"
            )));
        }
        let source = ModelSource::new(&directory.path, &directory.config, directory.checkpoint, options)
            .map_err(to_draft_model_error)?;
        Ok(Some(Self::new(source, options)))
    }

    /// Reads only the config and the tensor headers, which suffices for [`Self::estimate_bytes`].
    pub fn from_metadata(options: &EngineOptions) -> Result<Option<Self>, LoadError> {
        let read = |name| ModelSource::from_metadata(name, options).map(|source| Self::new(source, options));
        get_draft_model_name(options).map(read).transpose().map_err(to_draft_model_error)
    }

    fn new(source: ModelSource, options: &EngineOptions) -> Self {
        let context_length =
            options.max_seq.unwrap_or(DEFAULT_CONTEXT_LENGTH).min(source.footprint.max_positions.unwrap_or(usize::MAX));
        let (max_seq, max_batch) = (Some(context_length), Some(2 * MAX_DRAFT_SEQUENCES));
        // These options give it exactly two slots of recurrent state per sequence.
        let options = EngineOptions { max_seq, max_batch, prefix_reuse: false, speculate: 0, ..options.clone() };
        Self { source, options }
    }

    fn create_planner(&self) -> MemoryPlanner<'_> {
        MemoryPlanner { model: &self.source.footprint, options: &self.options }
    }

    fn count_cache_bytes(&self, plan: &MemoryPlan) -> usize {
        let (context_length, block_size) =
            (self.options.max_seq.unwrap_or(DEFAULT_CONTEXT_LENGTH), self.options.page_size);
        let token_count = context_length.div_ceil(block_size).saturating_mul(block_size);
        token_count.saturating_mul(self.create_planner().count_token_bytes(plan.precision)).max(1)
    }

    /// The memory to reserve for it.
    pub fn estimate_bytes(&self) -> usize {
        let plan = self.create_planner().plan_for_cpu(None);
        let states = self.source.footprint.state_bytes.saturating_mul(2 * MAX_DRAFT_SEQUENCES);
        plan.weight_bytes.saturating_add(self.count_cache_bytes(&plan)).saturating_add(states)
    }

    /// `model` is the target model, which `builder` has built.
    pub fn build(
        self,
        builder: ModelBuilder<'_>,
        model: &mut BuiltModel,
    ) -> Result<DraftModelProposer<Decoder>, LoadError> {
        let cache_mib = Some(self.count_cache_bytes(&model.plan).div_ceil(MIB));
        let prefill_chunk = self.options.resolve_prefill_chunk(model.plan.device).min(MAX_PREFILL_CHUNK);
        let options = EngineOptions { cache_mib, prefill_chunk, gpu_profile_path: None, ..self.options };
        let prefix_reuse = builder.options.prefix_reuse;
        let mut builder =
            ModelBuilder { source: &self.source, options: &options, progress: &mut *builder.progress, ..builder };
        let BuiltModel { decoder, sizes, sizing_inputs, cache_writes, .. } =
            builder.build(model.plan.clone(), &options).map_err(to_draft_model_error)?;
        model.cache_writes.extend(cache_writes);
        let limits = DraftModelLimits {
            cache: sizes.cache,
            max_cached_blocks: PREFIX_CACHE_MIB * MIB
                / (sizing_inputs.bytes_per_token * sizes.cache.page_tokens).max(1),
            max_sequences: MAX_DRAFT_SEQUENCES,
            max_seq: sizes.max_seq.min(decoder.learned_position_count().unwrap_or(usize::MAX)),
            max_batched_tokens: limit_prefill_chunk(&options, model.plan.device, sizes.max_batch, sizes.max_seq),
            prefix_reuse,
            vocabulary: decoder.vocabulary_size().min(model.decoder.vocabulary_size()),
        };
        Ok(DraftModelProposer::new(decoder, limits))
    }
}
