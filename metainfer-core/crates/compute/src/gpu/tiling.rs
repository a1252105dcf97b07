//! Times the tilings of the tensor-core product on the user's GPU, with the model's own matrices.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::cache_file::{read_cache_file, write_cache_file};
use super::executor::{Buffer, Executor, GpuInfo, Operation, Queue};
use super::kernels::step_layout::header;
use super::kernels::weights::CHUNK_SIZE;
use super::loader::Matrix;
use super::plan::product::{Destination, Operands, Rows};
use super::plan::{KernelSelection, ProductKey, ProductTiling, Products};
use super::self_check::SelfCheck;
use crate::{GpuFeature, GpuOptions, Result, Tiling};

/// Smaller matrices take about a launch's latency with any tiling.
const MIN_MATRIX_BYTES: usize = 1 << 20;
/// A candidate is timed on this much of the weights, so that they do not stay in the L2 cache.
const TIMED_BYTES: usize = 256 << 20;
const REPEAT_COUNT: usize = 2;
/// Products that are not reached in time keep their defaults, until a later load searches them.
const TIMEOUT: Duration = Duration::from_secs(4);
/// What the next kernel takes to read a partial sum: a latency, and a rate.
const SECONDS_PER_SPLIT: f64 = 0.1e-6;
const SECONDS_PER_PARTIAL_BYTE: f64 = 0.5e-12;

fn get_cache_path(
    options: &GpuOptions,
    info: &GpuInfo,
    selection: &KernelSelection,
    key: &ProductKey,
) -> Option<PathBuf> {
    let GpuInfo { name, multiprocessor_count, .. } = info;
    let description =
        format!("{name} {multiprocessor_count} {:?} {key:?} {:?}", selection.platform, Tiling::CANDIDATES);
    let digest = Sha256::new_with_prefix(include_str!("kernels/linear.rs")).chain_update(description).finalize();
    Some(options.cache_directory.as_ref()?.join(format!("{digest:.32x}.tiling")))
}

/// A file has the text of `format_tiling`.
fn format_tiling(choice: ProductTiling) -> String {
    format!("{} {}", choice.tiling, choice.split_count)
}

fn list_candidates(
    key: &ProductKey,
    tilings: &[Tiling],
    selection: &KernelSelection,
    info: &GpuInfo,
) -> Vec<ProductTiling> {
    let fits = |tiling: &&Tiling| {
        key.create_config(selection.platform, **tiling).count_shared_bytes() <= info.max_shared_bytes
    };
    let with_splits = |&tiling| (1..=key.max_split_count).map(move |split_count| ProductTiling { tiling, split_count });
    tilings.iter().filter(fits).flat_map(with_splits).collect()
}

/// The buffers that timed launches use.
struct Benchmark<'a> {
    queue: Box<dyn Queue>,
    selection: &'a KernelSelection,
    step: Buffer,
    zeros: Buffer,
    output: Buffer,
}

impl Benchmark<'_> {
    /// The smallest bucket is timed with one row, its most common use.
    fn count_rows(key: &ProductKey) -> usize {
        if key.block_rows == 8 { 1 } else { key.block_rows }
    }

    fn plan(&self, key: ProductKey, choice: ProductTiling, matrices: &[Matrix]) -> Vec<Operation> {
        let count = Self::count_rows(&key);
        let table = self.step.clone();
        let rows = &Rows { table, table_offset: header::ROW_COUNT, input_row_count: count, count, groups: None };
        let destination = &Destination::new(self.output.clone(), choice.split_count, key.output_count);
        let launch_count = TIMED_BYTES.div_ceil(matrices[0].weights.get_byte_count()).clamp(2, 32);
        let launches = matrices.iter().cycle().take(launch_count).map(|matrix| {
            let operands =
                Operands { rows, input: &self.zeros, matrix, constants: &self.zeros, bias_offset: 0, destination };
            operands.create_launch(self.selection.platform, key, choice)
        });
        launches.map(Operation::from).collect()
    }

    /// The seconds of one product, with an estimate of what its splits cost the next kernel.
    fn measure(&mut self, key: ProductKey, choice: ProductTiling, matrices: &[Matrix]) -> Result<f64> {
        let operations = self.plan(key, choice, matrices);
        let graph = self.selection.has(GpuFeature::Graphs).then(|| self.queue.capture(&operations)).transpose()?;
        self.queue.write(&self.step, &[Self::count_rows(&key) as u32])?;
        self.queue.synchronize()?;
        let mut seconds = f64::MAX;
        for _ in 0..REPEAT_COUNT {
            let start = Instant::now();
            match &graph {
                Some(graph) => graph.replay()?,
                None => self.queue.run(&operations)?,
            }
            self.queue.synchronize()?;
            seconds = seconds.min(start.elapsed().as_secs_f64() / operations.len() as f64);
        }
        let partial_bytes = (4 * Self::count_rows(&key) * key.output_count) as f64;
        Ok(seconds + choice.split_count as f64 * (SECONDS_PER_SPLIT + partial_bytes * SECONDS_PER_PARTIAL_BYTE))
    }
}

/// The fastest tiling of each product, from the cache where possible. A tiling that fails the self-check is left out.
pub fn search(
    executor: &Arc<dyn Executor>,
    products: &Products,
    selection: &KernelSelection,
    self_check: &SelfCheck,
    options: &GpuOptions,
) -> Result<HashMap<ProductKey, ProductTiling>> {
    let (info, mut winners, mut unsearched) = (executor.get_info(), HashMap::new(), Vec::new());
    for (key, matrices) in products {
        if key.is_grouped
            || !key.supports_tensor_cores(selection.platform)
            || matrices[0].weights.get_byte_count() < MIN_MATRIX_BYTES
        {
            continue;
        }
        let cached = get_cache_path(options, info, selection, key).as_deref().and_then(read_cache_file);
        let mut candidates = list_candidates(key, &Tiling::CANDIDATES, selection, info).into_iter();
        match candidates.find(|&choice| cached.as_deref() == Some(format_tiling(choice).as_bytes())) {
            Some(choice) => drop(winners.insert(*key, choice)),
            None => unsearched.push((*key, matrices)),
        }
    }
    let Some(max_width) = unsearched.iter().map(|(key, _)| key.input_count.max(key.output_count)).max() else {
        return Ok(winners);
    };
    let count_sums = |key: &ProductKey| key.block_rows * key.max_split_count * (key.output_count + CHUNK_SIZE);
    let purpose = "the buffers of the tiling search";
    let mut benchmark = Benchmark {
        queue: executor.clone().create_queue(header::SIZE, selection.has(GpuFeature::DependentLaunch))?,
        selection,
        step: executor.allocate(4 * header::SIZE, purpose)?,
        zeros: executor.allocate_zeroed(128 * (max_width + CHUNK_SIZE), purpose)?,
        output: executor.allocate(4 * unsearched.iter().map(|(key, _)| count_sums(key)).max().unwrap_or(1), purpose)?,
    };
    let mut operations = Vec::new();
    for &(key, matrices) in &unsearched {
        let candidates = list_candidates(&key, &Tiling::CANDIDATES, selection, info).into_iter();
        let unsplit = candidates.filter(|choice| choice.split_count == 1);
        operations.extend(unsplit.flat_map(|choice| benchmark.plan(key, choice, matrices).pop()));
    }
    executor.compile(&mut operations.iter().filter_map(Operation::get_kernel))?;
    let is_correct =
        |&tiling: &Tiling| self_check.run(&KernelSelection { fixed_tiling: Some(tiling), ..selection.clone() }).is_ok();
    let tilings: Vec<Tiling> = Tiling::CANDIDATES.into_iter().filter(is_correct).collect();

    unsearched.sort_by_key(|(key, _)| key.block_rows);
    let start = Instant::now();
    for (key, matrices) in unsearched.into_iter().take_while(|_| start.elapsed() < TIMEOUT) {
        let mut timed = Vec::new();
        for choice in list_candidates(&key, &tilings, selection, info) {
            timed.push((benchmark.measure(key, choice, matrices)?, choice));
        }
        let Some((_, winner)) = timed.into_iter().min_by(|left, right| left.0.total_cmp(&right.0)) else { continue };
        if let Some(path) = get_cache_path(options, info, selection, &key) {
            write_cache_file(&path, format_tiling(winner).as_bytes());
        }
        winners.insert(key, winner);
    }
    Ok(winners)
}
