//! Turns a model into lists of launches.
//!
//! Planning happens twice: a first pass over every size of step collects the scratch buffers and constants that the
//! launches need, and once those are allocated, later passes give launches that can run.

mod attention;
mod feed_forward;
mod layers;
pub mod product;
mod resources;

use std::collections::HashMap;

pub use product::{ProductKey, ProductTiling};
use resources::Resources;

use super::executor::{Buffer, Launch, Operation};
use super::kernels::weights::CHUNK_SIZE;
use super::kernels::{Platform, UNIT_COUNT, launch};
use super::loader::{GpuLoader, Matrix};
use super::step::{MAX_BUCKET_ROWS, MAX_RESULT_WORDS, StepShape, TaskLayout, count_step_words};
use crate::decoder::Model;
use crate::decoder::blocks::TokenMixer;
use crate::{ComputeError, GpuFeature, GpuOptions, Result, Rotary, Tiling};

/// Which kernels a decoder uses.
#[derive(Clone, Debug)]
pub struct KernelSelection {
    pub platform: Platform,
    pub features: Vec<GpuFeature>,
    /// Quantized matrices go to cuBLAS only in steps of more rows than this.
    pub max_quantized_rows: usize,
    pub fixed_tiling: Option<Tiling>,
    pub searched_tilings: HashMap<ProductKey, ProductTiling>,
}

impl KernelSelection {
    pub fn has(&self, feature: GpuFeature) -> bool {
        self.features.contains(&feature)
    }
}

/// The matrices of each kind of product in steps of up to 64 rows.
pub type Products = HashMap<ProductKey, Vec<Matrix>>;

/// The padded length of a row of `width` values.
fn get_pitch(width: usize) -> usize {
    width.next_multiple_of(CHUNK_SIZE)
}

/// Collects the launches of one step.
struct Planner<'a> {
    model: &'a Model<GpuLoader>,
    selection: &'a KernelSelection,
    platform: Platform,
    resources: &'a mut Resources,
    shape: StepShape,
    /// Identifies the layer's constants.
    layer_index: usize,
    operations: Vec<Operation>,
    products: Option<&'a mut Products>,
}

impl<'a> Planner<'a> {
    fn new(
        model: &'a Model<GpuLoader>,
        selection: &'a KernelSelection,
        resources: &'a mut Resources,
        shape: StepShape,
    ) -> Self {
        let platform = selection.platform;
        Self { model, selection, platform, resources, shape, layer_index: 0, operations: Vec::new(), products: None }
    }

    fn push(&mut self, launch: Launch) {
        self.operations.push(launch.into());
    }

    /// Whether the step is too large for a bucket. Its grids are then exact, and it is planned when it runs.
    fn is_large(&self) -> bool {
        self.shape.row_count > MAX_BUCKET_ROWS
    }

    /// Rows of activations, whose padding is zero.
    fn get_activations(&mut self, role: &'static str, row_count: usize, width: usize) -> Buffer {
        let byte_count = row_count * get_pitch(width) * self.platform.activation.get_byte_count();
        self.resources.get_padded_scratch(role, width, byte_count)
    }

    fn get_floats(&mut self, role: &'static str, count: usize) -> Buffer {
        self.resources.get_scratch(role, 4 * count)
    }

    /// The offset in the constants buffer of this layer's vector `name`.
    fn get_constant(&mut self, name: [&'static str; 2], create: impl FnOnce() -> Vec<f32>) -> usize {
        self.resources.get_constant(self.layer_index, name, create)
    }

    /// The offset of a product's bias. Offset 0 holds zeros, for kernels that have no bias to read.
    fn get_bias(&mut self, role: &'static str, bias: &Option<Vec<f32>>) -> usize {
        bias.as_ref().map_or(0, |bias| self.get_constant([role, "bias"], || bias.clone()))
    }
}

fn list_buckets(options: &GpuOptions) -> impl Iterator<Item = usize> + use<> {
    let max_row_count = options.max_step_tokens.min(MAX_BUCKET_ROWS).next_power_of_two();
    (0..=max_row_count.ilog2()).map(|exponent| 1 << exponent)
}

pub fn list_products(model: &Model<GpuLoader>, selection: &KernelSelection, options: &GpuOptions) -> Result<Products> {
    if model.embedding.table.column_order.is_some() {
        return Err(ComputeError::Device("an embedding that was quantized with act-order runs only on the CPU".into()));
    }
    let (mut products, mut resources) = (Products::new(), Resources::new(model));
    for row_count in list_buckets(options).skip(3).chain(list_buckets(options).take(1)) {
        let shape = StepShape { row_count, segment_count: 1, task_count: 1, merge_count: 1 };
        let mut planner = Planner::new(model, selection, &mut resources, shape);
        planner.products = Some(&mut products);
        planner.plan_layers();
        planner.plan_head();
    }
    Ok(products)
}

/// A model with all its buffers.
pub struct Plans {
    pub model: Model<GpuLoader>,
    pub options: GpuOptions,
    selection: KernelSelection,
    pub resources: Resources,
    /// For buckets, and for larger steps.
    task_layouts: [TaskLayout; 2],
}

impl Plans {
    pub fn new(model: Model<GpuLoader>, selection: KernelSelection, options: &GpuOptions) -> Result<Self> {
        let cache = model.limits.cache;
        let max_positions = [options.max_positions, cache.page_count * cache.page_tokens];
        let max_positions = max_positions.into_iter().chain(model.limits.position_count).min().unwrap_or(0);
        let task_layouts = [false, true].map(|is_large| attention::create_task_layout(&model, &selection, is_large));
        let (resources, options) = (Resources::new(&model), GpuOptions { max_positions, ..options.clone() });
        let mut plans = Self { model, options, selection, resources, task_layouts };
        for row_count in plans.list_buckets() {
            plans.plan_layers(plans.bound_shape(row_count));
            plans.plan_head(row_count);
        }
        plans.plan_largest_steps();
        let transfer_words = plans.count_transfer_words();
        plans.resources.allocate(&plans.model, max_positions, plans.options.max_step_tokens, transfer_words)?;
        Ok(plans)
    }

    /// The row counts of the buckets, in ascending order.
    pub fn list_buckets(&self) -> impl Iterator<Item = usize> + use<> {
        list_buckets(&self.options)
    }

    pub fn get_task_layout(&self, row_count: usize) -> TaskLayout {
        self.task_layouts[usize::from(row_count > MAX_BUCKET_ROWS)]
    }

    pub fn bound_shape(&self, row_count: usize) -> StepShape {
        self.get_task_layout(row_count).bound_shape(row_count, self.options.max_segments)
    }

    /// The sizes of the step buffer and of the result buffer.
    pub fn count_transfer_words(&self) -> [usize; 2] {
        let row_count = self.options.max_step_tokens;
        let page_count = self.options.max_positions.div_ceil(self.model.limits.cache.page_tokens);
        let step_words = [MAX_BUCKET_ROWS, row_count].map(|row_count| {
            count_step_words(self.bound_shape(row_count), &self.options, page_count, self.model.limits.vocabulary_size)
        });
        [step_words[0].max(step_words[1]), row_count * MAX_RESULT_WORDS]
    }

    /// The rotations whose angles depend on the sequence's length, each with the buffer for a step's angles.
    pub fn list_dynamic_rotaries(&self) -> impl Iterator<Item = (&Rotary, &Buffer)> {
        self.model.rotaries.iter().zip(&self.resources.angles).filter(|(rotary, _)| rotary.dynamic_scaling.is_some())
    }

    /// The logits of the latest pass of the head, and their pitch.
    pub fn get_logits(&self) -> (Buffer, usize) {
        (self.resources.find_scratch("logits"), get_pitch(self.model.limits.vocabulary_size))
    }

    /// From the tokens to the final norm.
    pub fn plan_layers(&mut self, shape: StepShape) -> Vec<Operation> {
        let mut planner = Planner::new(&self.model, &self.selection, &mut self.resources, shape);
        planner.plan_layers();
        planner.operations
    }

    /// Between them, these have every kernel and the largest buffers and grids of the steps that have no bucket.
    pub fn plan_largest_steps(&mut self) -> Vec<Operation> {
        let max_row_count = self.options.max_step_tokens;
        let row_counts = [max_row_count, max_row_count.min(self.selection.max_quantized_rows.max(1))];
        row_counts.into_iter().flat_map(|row_count| self.plan_layers(self.bound_shape(row_count))).collect()
    }

    /// From the final norm to the sampled tokens, for up to `row_count` rows of logits.
    pub fn plan_head(&mut self, row_count: usize) -> Vec<Operation> {
        let shape = self.bound_shape(row_count);
        let mut planner = Planner::new(&self.model, &self.selection, &mut self.resources, shape);
        planner.plan_head();
        planner.operations
    }

    pub fn plan_state_copy(&self, from: usize, to: usize) -> Vec<Operation> {
        let blocks = self.model.layers.iter().filter_map(|layer| match &layer.mixer {
            TokenMixer::Linear(block) => Some(block),
            TokenMixer::Full(_) => None,
        });
        let platform = self.selection.platform;
        let launches = blocks.map(|block| {
            let count = block.weights.shape.get_slot_pitch() / 4;
            let (grid, from, to) = ([count.div_ceil(UNIT_COUNT), 1, 1], from * count, to * count);
            launch!(rowwise::copy_within(platform), grid, UNIT_COUNT, [], [block.state], [from, to, count])
        });
        launches.map(Operation::from).collect()
    }
}
