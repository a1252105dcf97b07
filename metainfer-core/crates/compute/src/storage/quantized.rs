//! Matrices of GPTQ and AWQ checkpoints: quantized values, scales and zero points, read in place.
//! A weight is `(value - zero_point) * scale`, with one scale and zero point per output and group of inputs.

use half::f16;

use super::{StoredIntTensor, StoredTensor};

/// The number of consecutive packed columns that always belong to one quantization group.
pub(crate) const BLOCK_SIZE: usize = 32;

/// Which nibble of an AWQ word holds each of its eight outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The layout of quantized values and zero points in 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantizedLayout {
    /// `qweight` is `[inputs * bits / 32, outputs]`, and each zero point is stored minus 1.
    Gptq,
    /// Like `Gptq`, but zero points are stored without the offset.
    GptqV2,
    /// `qweight` is `[inputs, outputs / 8]`, with a word's even outputs before its odd ones.
    AwqGemm,
}

/// The checkpoint tensors of one quantized matrix.
#[derive(Clone, Debug)]
pub struct QuantizedTensors {
    /// The layout.
    pub layout: QuantizedLayout,
    /// The bit width from the config. `g_idx` overrides it, since a config may vary it by module.
    pub bits: usize,
    /// The group size from the config, or `None` for a single group. The tensors' shapes override it.
    pub group_size: Option<usize>,
    /// The quantized values, as `layout` describes.
    pub qweight: StoredIntTensor,
    /// The zero points: `[groups, outputs * bits / 32]`.
    pub qzeros: StoredIntTensor,
    /// `[groups, outputs]`.
    pub scales: StoredTensor,
    /// The group index of each input: `[inputs]`.
    pub g_idx: Option<StoredIntTensor>,
}

/// What a backend needs to keep a prequantized matrix without requantizing it. The input count is a multiple of 32.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QuantizationInfo {
    /// 4 or 8. Quantized values and zero points are below `1 << bits`.
    pub bits: u8,
    /// The act-order permutation: packed column `i` is input `column_order[i]`, so that each 32 columns share a group.
    pub column_order: Option<Vec<u32>>,
}

/// A quantized matrix whose tensors have been validated.
#[derive(Debug)]
pub(crate) struct QuantizedMatrix {
    tensors: QuantizedTensors,
    pub outputs: usize,
    pub inputs: usize,
    pub bits: usize,
    /// As in [`QuantizationInfo`].
    pub column_order: Option<Vec<u32>>,
    /// The group of each block of packed columns.
    groups: Vec<u32>,
}

impl QuantizedTensors {
    /// Validates the shapes, and returns the output count, input count, bit width and group count.
    fn check_shapes(&self) -> Result<[usize; 4], String> {
        let (qweight, scales) = (self.qweight.shape(), self.scales.shape());
        let (&[rows @ 1..=usize::MAX, columns], &[groups @ 1..=usize::MAX, outputs @ 1..=usize::MAX]) =
            (qweight, scales)
        else {
            return Err(format!("`qweight` and `scales` must be matrices, but have shapes {qweight:?} and {scales:?}"));
        };
        let outputs_per_word = if self.layout == QuantizedLayout::AwqGemm { 8 } else { 1 };
        if columns.saturating_mul(outputs_per_word) != outputs {
            return Err(format!("`qweight` of shape {qweight:?} does not match `scales` of shape {scales:?}"));
        }
        let (inputs, bits) = match (self.layout, self.g_idx.as_ref().map(StoredIntTensor::shape)) {
            (QuantizedLayout::AwqGemm, None) => (rows, 4),
            (QuantizedLayout::AwqGemm, Some(_)) => return Err("it has a `g_idx`, which AWQ does not use".into()),
            (_, None) => (rows * 32 / self.bits.max(1), self.bits),
            (_, Some(&[inputs])) if (rows * 32).is_multiple_of(inputs) => (inputs, rows * 32 / inputs),
            (_, Some(shape)) => {
                return Err(format!("`g_idx` of shape {shape:?} does not match `qweight` of shape {qweight:?}"));
            }
        };
        if !matches!(bits, 4 | 8) {
            return Err(format!("its weights have {bits} bits, and only 4 and 8 are supported"));
        }
        if !inputs.is_multiple_of(BLOCK_SIZE) || u32::try_from(inputs).is_err() {
            return Err(format!("it has {inputs} inputs, and only multiples of {BLOCK_SIZE} are supported"));
        }
        let (actual, expected) = (self.qzeros.shape(), [groups, (outputs * bits).div_ceil(32)]);
        if actual != expected {
            return Err(format!("`qzeros` has shape {actual:?}, but `scales` at {bits} bits requires {expected:?}"));
        }
        Ok([outputs, inputs, bits, groups])
    }

    /// The group of each input.
    fn compute_group_indices(&self, inputs: usize, groups: usize) -> Result<Vec<u32>, String> {
        let Some(g_idx) = &self.g_idx else {
            let configured = self.group_size.filter(|&size| size > 0 && inputs.div_ceil(size) == groups);
            let size = configured.or(inputs.is_multiple_of(groups).then_some(inputs / groups));
            let size = size
                .ok_or_else(|| format!("its {inputs} inputs cannot be divided into the {groups} groups of `scales`"))?;
            return Ok((0..inputs).map(|input| (input / size) as u32).collect());
        };
        let group_indices: Vec<u32> = (0..inputs).map(|input| g_idx.read_word(input)).collect();
        g_idx.release();
        match group_indices.iter().find(|&&group| group as usize >= groups) {
            Some(&group) => Err(format!("`g_idx` names group {}, but `scales` has {groups} groups", group as i32)),
            None => Ok(group_indices),
        }
    }
}

impl QuantizedMatrix {
    pub fn new(tensors: QuantizedTensors) -> Result<Self, String> {
        let [outputs, inputs, bits, groups] = tensors.check_shapes()?;
        let mut group_indices = tensors.compute_group_indices(inputs, groups)?;
        let column_order = (!group_indices.is_sorted()).then(|| {
            let mut column_order: Vec<u32> = (0..inputs as u32).collect();
            // Stable, so that matrices with the same groups get the same order and can be fused.
            column_order.sort_by_key(|&input| group_indices[input as usize]);
            group_indices.sort_unstable();
            column_order
        });
        if let Some(group) = group_indices.chunk_by(u32::eq).find(|group| !group.len().is_multiple_of(BLOCK_SIZE)) {
            return Err(format!(
                "it has a group of {} inputs, and only multiples of {BLOCK_SIZE} are supported",
                group.len()
            ));
        }
        let groups = group_indices.into_iter().step_by(BLOCK_SIZE).collect();
        Ok(Self { tensors, outputs, inputs, bits, column_order, groups })
    }

    /// Whether every scale is finite, including after conversion to f16.
    pub fn has_finite_scales(&self) -> bool {
        let mut scales = vec![0.0; self.outputs];
        (0..self.tensors.scales.shape()[0]).all(|group| {
            self.tensors.scales.read(group * self.outputs, &mut scales);
            scales.iter().fold(true, |is_finite, scale| is_finite & (scale.abs() <= f16::MAX.to_f32_const()))
        })
    }

    /// The bit offset of `output` in a row that is packed along the outputs.
    fn get_output_bit_offset(&self, output: usize) -> usize {
        match self.tensors.layout {
            QuantizedLayout::AwqGemm => output / 8 * 32 + AWQ_NIBBLES[output % 8] * 4,
            QuantizedLayout::Gptq | QuantizedLayout::GptqV2 => output * self.bits,
        }
    }

    /// Reads whole rows from `first_row`: a value for each packed column, and a scale and a zero point for each block.
    pub fn read_quantized(&self, first_row: usize, values: &mut [u8], scales: &mut [f32], zero_points: &mut [u16]) {
        let Self { outputs, inputs, bits, .. } = *self;
        let (rows, blocks) = (values.len() / inputs, self.groups.len());
        let (bytes, mask) = (self.tensors.qweight.bytes(), u8::MAX >> (8 - bits));
        let is_awq = self.tensors.layout == QuantizedLayout::AwqGemm;
        let mut group_scales = vec![0.0; rows];
        // Both layouts store an input's outputs contiguously, so iterating by block reuses each cache line.
        for (block, &group) in self.groups.iter().enumerate() {
            let input_bits: [usize; BLOCK_SIZE] = std::array::from_fn(|index| {
                let column = block * BLOCK_SIZE + index;
                let input = self.column_order.as_ref().map_or(column, |column_order| column_order[column] as usize);
                if is_awq { input * outputs * 4 } else { input * bits / 32 * outputs * 32 + input * bits % 32 }
            });
            self.tensors.scales.read(group as usize * outputs + first_row, &mut group_scales);
            for (row, &scale) in group_scales.iter().enumerate() {
                let output = first_row + row;
                let start = if is_awq { self.get_output_bit_offset(output) } else { output * 32 };
                for (value, bit) in
                    values[row * inputs + block * BLOCK_SIZE..][..BLOCK_SIZE].iter_mut().zip(&input_bits)
                {
                    *value = bytes[(start + bit) / 8] >> ((start + bit) % 8) & mask;
                }
                scales[row * blocks + block] = scale;
                zero_points[row * blocks + block] = u16::from(self.read_zero_point(group as usize, output) & mask);
            }
        }
    }

    /// A zero point, in the low bits.
    fn read_zero_point(&self, group: usize, output: usize) -> u8 {
        let bit = self.get_output_bit_offset(output);
        let mut word = self.tensors.qzeros.read_word(group * self.tensors.qzeros.shape()[1] + bit / 32);
        if self.tensors.layout == QuantizedLayout::Gptq {
            // GPTQModel subtracts the offsets from a whole word at once, so a zero point of 0 borrows from the next.
            word = word.wrapping_add(if self.bits == 4 { 0x1111_1111 } else { 0x0101_0101 });
        }
        (word >> (bit % 32)) as u8
    }

    /// Dequantizes into `out`, from the row-major index `first_index`.
    pub fn read(&self, first_index: usize, out: &mut [f32]) {
        let (inputs, blocks) = (self.inputs, self.groups.len());
        let rows = first_index / inputs..(first_index + out.len()).div_ceil(inputs);
        let mut values = vec![0; rows.len() * inputs];
        let (mut scales, mut zero_points) = (vec![0.0; rows.len() * blocks], vec![0; rows.len() * blocks]);
        self.read_quantized(rows.start, &mut values, &mut scales, &mut zero_points);
        let mut weights = vec![0.0; values.len()];
        for (index, ((values, scale), zero_point)) in values.chunks(BLOCK_SIZE).zip(scales).zip(zero_points).enumerate()
        {
            let row = &mut weights[index / blocks * inputs..][..inputs];
            for (column, &value) in (index % blocks * BLOCK_SIZE..).zip(values) {
                let input = self.column_order.as_ref().map_or(column, |column_order| column_order[column] as usize);
                row[input] = (f32::from(value) - f32::from(zero_point)) * scale;
            }
        }
        out.copy_from_slice(&weights[first_index % inputs..][..out.len()]);
    }

    /// Releases all resident pages. Rows are not contiguous, so a partial release is impossible.
    pub fn release(&self) {
        self.tensors.qweight.release();
        self.tensors.qzeros.release();
        self.tensors.scales.release(0..self.tensors.scales.shape().iter().product());
    }
}
