//! Chooses how each product is computed, and plans it.

use super::{Planner, get_pitch};
use crate::decoder::layer::Linear;
use crate::gpu::executor::{Buffer, Gemm, GpuInfo, Launch, Operation, Work};
use crate::gpu::kernels::linear::{Epilogue, LinearConfig, ProductConfig};
use crate::gpu::kernels::plain_linear::OUTPUTS_PER_CUBE;
use crate::gpu::kernels::rowwise::ActivateConfig;
use crate::gpu::kernels::step_layout::header;
use crate::gpu::kernels::weights::{DEQUANTIZED_CHUNKS, DecodeConfig, Encoding, PANEL_ROWS};
use crate::gpu::kernels::{Element, Platform, UNIT_COUNT, launch};
use crate::gpu::loader::{GpuLoader, Matrix};
use crate::gpu::step::MAX_BUCKET_ROWS;
use crate::{GpuFeature, Tiling};

/// The most splits of a product's inputs. The next kernel reads one partial sum for each.
const MAX_SPLIT_COUNT: usize = 8;

/// What the best tiling of a product depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductKey {
    pub encoding: Encoding,
    pub output_count: usize,
    pub input_count: usize,
    pub block_rows: usize,
    pub is_grouped: bool,
    pub epilogue: Option<Epilogue>,
    pub max_split_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProductTiling {
    pub tiling: Tiling,
    pub split_count: usize,
}

impl ProductKey {
    fn create_product_config(&self, platform: Platform) -> ProductConfig {
        ProductConfig { platform, encoding: self.encoding, block_rows: self.block_rows, is_grouped: self.is_grouped }
    }

    pub fn create_config(&self, platform: Platform, tiling: Tiling) -> LinearConfig {
        LinearConfig { product: self.create_product_config(platform), tiling, epilogue: self.epilogue }
    }

    pub fn supports_tensor_cores(&self, platform: Platform) -> bool {
        self.encoding.is_quantized() || self.encoding == Encoding::Dense(platform.activation)
    }

    fn count_cubes(&self, tiling: Tiling) -> usize {
        self.output_count.div_ceil(2 * PANEL_ROWS * tiling.warp_count * tiling.tile_count)
    }

    /// `tiling` if it fits, or else the default, with enough splits to fill every multiprocessor.
    pub fn derive_tiling(&self, platform: Platform, info: &GpuInfo, tiling: Option<Tiling>) -> ProductTiling {
        let count_shared_bytes = |tiling| self.create_config(platform, tiling).count_shared_bytes();
        let preferred = Tiling::get_default(self.encoding.is_quantized(), self.block_rows);
        let fitting = tiling.filter(|&tiling| count_shared_bytes(tiling) <= info.max_shared_bytes);
        let default = Some(preferred).filter(|&tiling| 2 * count_shared_bytes(tiling) <= info.max_shared_bytes);
        let tiling = fitting.or(default).unwrap_or(Tiling::SMALLEST);
        let cubes_per_multiprocessor = (info.max_shared_bytes / count_shared_bytes(tiling)).clamp(1, 3);
        let split_count = info.multiprocessor_count * cubes_per_multiprocessor / self.count_cubes(tiling);
        ProductTiling { tiling, split_count: split_count.clamp(1, self.max_split_count) }
    }
}

/// The rows that a product takes.
#[derive(Clone)]
pub struct Rows {
    /// The step buffer, or the blocks and pairs of `experts::group_by_expert`.
    pub table: Buffer,
    /// As `linear::find_row_block` takes it.
    pub table_offset: usize,
    /// An upper bound on the rows of the input.
    pub input_row_count: usize,
    /// An upper bound on the rows of the result.
    pub count: usize,
    pub groups: Option<Groups>,
}

#[derive(Clone, Copy)]
pub struct Groups {
    pub block_rows: usize,
    pub block_count: usize,
    /// The pairs that share a row of the input.
    pub input_divisor: usize,
}

/// Where a product's results go: see `linear::linear`.
pub struct Destination {
    pub buffer: Buffer,
    pub offset: usize,
    pub divisor: usize,
    pub stride: usize,
    pub pitch: usize,
}

impl Destination {
    /// `[row, split, pitch]`.
    pub fn new(buffer: Buffer, split_count: usize, width: usize) -> Self {
        Self { buffer, offset: 0, divisor: 1, stride: split_count * get_pitch(width), pitch: get_pitch(width) }
    }
}

/// f32 `[row, split, pitch]`.
#[derive(Clone)]
pub struct Partials {
    pub buffer: Buffer,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub enum Method {
    Cublas,
    TensorCores(ProductKey, ProductTiling),
    Plain(ProductKey, usize),
}

impl Method {
    pub fn get_split_count(self) -> usize {
        match self {
            Self::Cublas => 1,
            Self::TensorCores(_, ProductTiling { split_count, .. }) | Self::Plain(_, split_count) => split_count,
        }
    }
}

/// The operands of a launch of either product kernel.
pub struct Operands<'a> {
    pub rows: &'a Rows,
    pub input: &'a Buffer,
    pub matrix: &'a Matrix,
    pub constants: &'a Buffer,
    pub bias_offset: usize,
    pub destination: &'a Destination,
}

impl Operands<'_> {
    fn count_row_blocks(&self, key: ProductKey) -> usize {
        self.rows.groups.map_or(self.rows.count.div_ceil(key.block_rows), |groups| groups.block_count)
    }

    pub fn create_launch(&self, platform: Platform, key: ProductKey, choice: ProductTiling) -> Launch {
        let Self { rows, matrix, destination, .. } = self;
        launch!(
            linear::linear(key.create_config(platform, choice.tiling)),
            [key.count_cubes(choice.tiling), choice.split_count, self.count_row_blocks(key)],
            32 * choice.tiling.warp_count,
            [rows.table, self.input, matrix.weights, self.constants],
            [destination.buffer],
            [
                rows.table_offset,
                matrix.count_chunks(),
                matrix.output_count,
                rows.groups.map_or(1, |groups| groups.input_divisor),
                destination.divisor,
                destination.offset,
                destination.stride,
                destination.pitch,
                self.bias_offset
            ],
        )
    }

    fn create_plain_launch(&self, platform: Platform, key: ProductKey, split_count: usize) -> Launch {
        let Self { rows, matrix, destination, .. } = self;
        launch!(
            plain_linear::plain_linear(key.create_product_config(platform)),
            [matrix.output_count.div_ceil(OUTPUTS_PER_CUBE), split_count, self.count_row_blocks(key)],
            UNIT_COUNT,
            [rows.table, self.input, matrix.weights],
            [destination.buffer],
            [
                rows.table_offset,
                matrix.count_chunks(),
                matrix.output_count,
                rows.groups.map_or(1, |groups| groups.input_divisor),
                destination.divisor,
                destination.offset,
                destination.stride,
                destination.pitch
            ],
        )
    }
}

impl Planner<'_> {
    /// The rows that field `count_field` of the step's header counts.
    pub(super) fn get_rows(&self, count_field: usize) -> Rows {
        let (table, count) = (self.resources.step.clone(), self.shape.row_count);
        Rows { table, table_offset: count_field, input_row_count: count, count, groups: None }
    }

    /// The result has the `epilogue` only if it is `Method::TensorCores` and its key says so.
    pub(super) fn choose_method(
        &mut self,
        matrix: &Matrix,
        rows: &Rows,
        epilogue: Option<Epilogue>,
        may_split: bool,
    ) -> Method {
        let has_few_rows = !self.is_large()
            || matrix.encoding.is_quantized()
                && self.selection.has(GpuFeature::TensorCoreLinear)
                && rows.count <= self.selection.max_quantized_rows;
        if !has_few_rows && rows.groups.is_none() && self.selection.has(GpuFeature::Cublas) {
            return Method::Cublas;
        }
        // Whole panels must be gates, and whole pairs of columns are stored.
        let epilogue = epilogue
            .filter(|epilogue| matrix.output_count.is_multiple_of(if epilogue.is_gated { 2 * PANEL_ROWS } else { 2 }));
        let may_split = may_split && epilogue.is_none() && rows.groups.is_none() && has_few_rows;
        let block_rows = rows.count.next_power_of_two().clamp(8, MAX_BUCKET_ROWS);
        let key = ProductKey {
            encoding: matrix.encoding,
            output_count: matrix.output_count,
            input_count: matrix.input_count,
            block_rows: rows.groups.map_or(block_rows, |groups| groups.block_rows),
            is_grouped: rows.groups.is_some(),
            epilogue,
            max_split_count: if may_split { (matrix.count_chunks() / 2).clamp(1, MAX_SPLIT_COUNT) } else { 1 },
        };
        if let Some(products) = &mut self.products {
            products.entry(key).or_default().push(matrix.clone());
        }
        let info = self.model.kernels.executor.get_info();
        if self.selection.has(GpuFeature::TensorCoreLinear) && key.supports_tensor_cores(self.platform) {
            let searched = self.selection.searched_tilings.get(&key).copied();
            let derive = || key.derive_tiling(self.platform, info, self.selection.fixed_tiling);
            return Method::TensorCores(key, searched.unwrap_or_else(derive));
        }
        let block_rows = match (key.is_grouped, rows.count) {
            (true, _) => key.block_rows,
            (false, 1) => 1,
            (false, _) => 8,
        };
        let cube_count = matrix.output_count.div_ceil(OUTPUTS_PER_CUBE) * rows.count.div_ceil(block_rows);
        let split_count = (8 * info.multiprocessor_count / cube_count).clamp(1, key.max_split_count);
        Method::Plain(ProductKey { block_rows, epilogue: None, ..key }, split_count)
    }

    /// `output_element` matters only to cuBLAS, and `bias_offset` only to an epilogue.
    #[allow(clippy::too_many_arguments)]
    pub(super) fn plan_product(
        &mut self,
        role: &'static str,
        method: Method,
        (rows, input): (&Rows, &Buffer),
        matrix: &Matrix,
        destination: &Destination,
        output_element: Element,
        bias_offset: usize,
    ) {
        let (platform, input) = (self.platform, &self.plan_permutation(matrix, input, rows.input_row_count));
        let constants = &self.resources.constants.clone();
        let operands = Operands { rows, input, matrix, constants, bias_offset, destination };
        let work = match method {
            Method::TensorCores(key, choice) => Work::Launch(operands.create_launch(platform, key, choice)),
            Method::Plain(key, split_count) => Work::Launch(operands.create_plain_launch(platform, key, split_count)),
            Method::Cublas => Work::Gemm(Gemm {
                input: input.clone(),
                weights: self.plan_dequantization(role, matrix),
                output: destination.buffer.clone(),
                row_count: rows.count,
                column_count: matrix.output_count,
                input_pitch: get_pitch(matrix.input_count),
                output_offset: destination.offset,
                output_stride: destination.stride,
                input_element: platform.activation,
                output_element,
            }),
        };
        self.operations.push(Operation { role, work });
    }

    fn plan_permutation(&mut self, matrix: &Matrix, input: &Buffer, row_count: usize) -> Buffer {
        let Some(order) = &matrix.column_order else { return input.clone() };
        let (width, output) = (matrix.input_count, self.get_activations("permuted", row_count, matrix.input_count));
        let (platform, grid, pitch) = (self.platform, [row_count, width.div_ceil(2 * UNIT_COUNT), 1], get_pitch(width));
        self.push(launch!(
            rowwise::permute_columns(platform),
            grid,
            UNIT_COUNT,
            [input, order],
            [output],
            [width, pitch]
        ));
        output
    }

    /// The weights, row-major in the activation type.
    fn plan_dequantization(&mut self, role: &'static str, matrix: &Matrix) -> Buffer {
        if matrix.encoding == Encoding::Dense(self.platform.activation) {
            return matrix.weights.clone();
        }
        let (panel_count, chunk_count) = (matrix.count_panels(), matrix.count_chunks());
        let output = self.get_activations("dequantized", panel_count * PANEL_ROWS, get_pitch(matrix.input_count));
        let config = DecodeConfig { platform: self.platform, encoding: matrix.encoding };
        let grid = [panel_count, chunk_count.div_ceil(DEQUANTIZED_CHUNKS), 1];
        let launch = launch!(weights::dequantize(config), grid, UNIT_COUNT, [matrix.weights], [output], [chunk_count]);
        self.operations.push(Operation { role, work: Work::Launch(launch) });
        output
    }

    /// The product without its bias, in scratch buffer `scratch_role`.
    pub(super) fn plan_partials(
        &mut self,
        role: &'static str,
        scratch_role: &'static str,
        input: &Buffer,
        linear: &Linear<GpuLoader>,
    ) -> Partials {
        let (rows, matrix) = (self.get_rows(header::ROW_COUNT), &*linear.matrix);
        let method = self.choose_method(matrix, &rows, None, true);
        let count = method.get_split_count();
        let buffer = self.get_floats(scratch_role, rows.count * count * get_pitch(matrix.output_count));
        let destination = Destination::new(buffer.clone(), count, matrix.output_count);
        self.plan_product(role, method, (&rows, input), matrix, &destination, Element::F32, 0);
        Partials { buffer, count }
    }

    /// The product with its bias and its activation, in the activation type.
    pub(super) fn plan_activated(
        &mut self,
        role: &'static str,
        (rows, input): (&Rows, &Buffer),
        matrix: &Matrix,
        epilogue: Epilogue,
        bias_offset: usize,
    ) -> Buffer {
        let width = matrix.output_count / (1 + usize::from(epilogue.is_gated));
        let (input_pitch, output_pitch) = (get_pitch(matrix.output_count), get_pitch(width));
        let output = self.get_activations("inner", rows.count, width);
        let method = self.choose_method(matrix, rows, Some(epilogue), false);
        if matches!(method, Method::TensorCores(ProductKey { epilogue: Some(_), .. }, _)) {
            let destination = Destination::new(output.clone(), 1, width);
            self.plan_product(role, method, (rows, input), matrix, &destination, self.platform.activation, bias_offset);
            return output;
        }
        let is_packed =
            matches!(method, Method::Cublas) && self.platform.activation != Element::F32 && width.is_multiple_of(8);
        let element = if is_packed { self.platform.activation } else { Element::F32 };
        let sums = self.resources.get_scratch("partials", rows.count * input_pitch * element.get_byte_count());
        let destination = Destination::new(sums.clone(), 1, matrix.output_count);
        self.plan_product(role, method, (rows, input), matrix, &destination, element, 0);
        let config = ActivateConfig { platform: self.platform, epilogue };
        let (step, constants) = (&self.resources.step, &self.resources.constants);
        let launch = if is_packed {
            launch!(
                rowwise::activate_packed(config),
                [width.div_ceil(8 * UNIT_COUNT), rows.count, 1],
                UNIT_COUNT,
                [sums, constants],
                [output],
                [width / 8, input_pitch / 8, output_pitch / 8, bias_offset],
            )
        } else {
            launch!(
                rowwise::activate(config),
                [rows.count, width.div_ceil(2 * UNIT_COUNT), 1],
                UNIT_COUNT,
                [step, sums, constants],
                [output],
                [rows.count / self.shape.row_count, width, input_pitch, output_pitch, bias_offset],
            )
        };
        self.push(launch);
        output
    }
}
