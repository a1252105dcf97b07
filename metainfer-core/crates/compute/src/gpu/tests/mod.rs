//! The GPU path against the CPU's reference: on the CUDA simulator, on wgpu, and through the real NVRTC.
//!
//! With `METAINFER_TEST_GPU=1`, the tests that need no simulator settings run on the machine's own GPU.

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda;
mod models;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod nvrtc;
mod sampling;
#[cfg(feature = "wgpu")]
mod wgpu;

use fastrand::Rng;

use super::Tensors;
use super::self_check::compute_relative_error;
use crate::{
    Architecture, Decoder, Device, GpuOptions, InstructionSet, KvCacheShape, PackedWeights, Result, Segment, Settings,
    Tuning, WeightFormat, Weights,
};

const SEQUENCE_LENGTH: usize = 150;
const PAGES_PER_SEQUENCE: usize = SEQUENCE_LENGTH.div_ceil(16);
const SEQUENCE_COUNT: usize = 3;
const CACHE: KvCacheShape =
    KvCacheShape { page_count: SEQUENCE_COUNT * PAGES_PER_SEQUENCE, page_tokens: 16, state_slot_count: 4 };

struct TestModel {
    architecture: Architecture,
    tensors: Tensors,
}

fn create_options() -> GpuOptions {
    let cache_directory = std::env::var_os("METAINFER_TEST_KERNEL_CACHE").map(Into::into);
    GpuOptions { max_step_tokens: 2 * SEQUENCE_LENGTH, cache_directory, ..GpuOptions::default() }
}

impl TestModel {
    fn open(
        &self,
        device: Device,
        format: WeightFormat,
        options: GpuOptions,
        packed: PackedWeights,
    ) -> Result<Weights> {
        let settings =
            Settings { device, format, kernels: InstructionSet::Reference, threads: 2, tuning: Tuning::default() };
        Weights::with_packed_weights(self.tensors.clone(), settings, packed, options)
    }

    fn try_load(&self, device: Device, format: WeightFormat, options: GpuOptions) -> Result<Decoder> {
        let mut weights = self.open(device, format, options, PackedWeights::default())?;
        weights.build_decoder(&self.architecture, CACHE, &mut |_, _| {})
    }

    /// Fails if the self-check replaced a kernel, which would hide its fault.
    fn load(&self, device: Device, format: WeightFormat, options: GpuOptions) -> Decoder {
        let decoder = self.try_load(device, format, options).unwrap();
        assert_eq!(decoder.warnings(), [""; 0]);
        decoder
    }

    /// Compares `decoder` with the reference on one sequence alone, and on several in uneven batches.
    #[track_caller]
    fn assert_matches_reference(&self, decoder: &mut Decoder, format: WeightFormat, tolerance: f32, case: &str) {
        let mut reference = self.load(Device::Cpu, format, GpuOptions::default());
        let mut rng = Rng::with_seed(2);
        let vocabulary_size = reference.vocabulary_size();
        let sequences = [SEQUENCE_LENGTH, 70, 41]
            .map(|length| (0..length).map(|_| rng.u32(..vocabulary_size as u32)).collect::<Vec<_>>());
        let expected = sequences.each_ref().map(|tokens| compute_alone(&mut reference, tokens));
        let actual = [vec![compute_alone(decoder, &sequences[0])], compute_batched(decoder, &sequences)];
        for (mode, actual) in ["alone", "batched"].into_iter().zip(actual) {
            for (actual, expected) in actual.iter().zip(&expected) {
                let error = compute_worst_error(actual, expected, vocabulary_size);
                println!("{case} {format:?} {mode}: {error}");
                assert!(error <= tolerance, "{case} {format:?} {mode}: a row has a relative error of {error}");
            }
        }
    }
}

/// The largest relative error of a row, or NaN.
fn compute_worst_error(actual: &[f32], expected: &[f32], row_length: usize) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let rows = actual.chunks(row_length).zip(expected.chunks(row_length));
    rows.map(|(actual, expected)| compute_relative_error(actual, expected).abs()).max_by(f32::total_cmp).unwrap()
}

/// The logits of every position, from one step.
fn compute_alone(decoder: &mut Decoder, tokens: &[u32]) -> Vec<f32> {
    let (pages, mut logits) = ((0..PAGES_PER_SEQUENCE as u32).collect::<Vec<_>>(), Vec::new());
    let segment = Segment { prompt_length: tokens.len() / 2, ..Segment::new(tokens, 0, &pages) };
    decoder.run(&[segment], &mut |row| logits.extend_from_slice(row.values)).unwrap();
    logits
}

/// The same on shuffled pages, in steps that reach every bucket and mix prompts with single tokens. Each sequence's
/// state moves to another slot between steps.
fn compute_batched(decoder: &mut Decoder, sequences: &[Vec<u32>; SEQUENCE_COUNT]) -> Vec<Vec<f32>> {
    const STEPS: [[usize; SEQUENCE_COUNT]; 9] =
        [[1, 2, 1], [30, 3, 20], [9, 0, 5], [90, 1, 1], [1, 55, 12], [15, 6, 0], [2, 2, 1], [1, 1, 0], [1, 0, 1]];
    let mut pages: Vec<u32> = (0..CACHE.page_count as u32).collect();
    Rng::with_seed(3).shuffle(&mut pages);
    let (mut logits, vocabulary_size) = (vec![Vec::new(); SEQUENCE_COUNT], decoder.vocabulary_size());
    let mut slots = [0, 1, 2, 3];
    for (step_index, counts) in STEPS.into_iter().enumerate() {
        let owners: Vec<usize> = (0..SEQUENCE_COUNT).filter(|&index| counts[index] > 0).collect();
        let segments = owners.iter().map(|&index| {
            let start = logits[index].len() / vocabulary_size;
            let block_table = &pages[index * PAGES_PER_SEQUENCE..][..PAGES_PER_SEQUENCE];
            let segment = Segment::new(&sequences[index][start..start + counts[index]], start, block_table);
            Segment { state_slot: slots[index], prompt_length: sequences[index].len() / 2, ..segment }
        });
        let segments: Vec<_> = segments.collect();
        decoder.run(&segments, &mut |row| logits[owners[row.segment]].extend_from_slice(row.values)).unwrap();
        decoder.copy_state(slots[step_index % SEQUENCE_COUNT], slots[SEQUENCE_COUNT]).unwrap();
        slots.swap(step_index % SEQUENCE_COUNT, SEQUENCE_COUNT);
    }
    logits
}
