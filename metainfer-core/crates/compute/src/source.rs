//! Logical weights: matrices and vectors assembled from checkpoint tensors that may be fused, split or transposed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::calibration::QuantizationPlan;
use crate::storage::{BLOCK_SIZE, QuantizationInfo};
use crate::{ComputeError, Result, StoredTensor, WeightFormat, WeightRef};

/// Consecutive outputs taken from one stored tensor.
struct RowSlice {
    name: String,
    tensor: StoredTensor,
    transposed: bool,
    rows: Range<usize>,
    /// The index of `rows.start` in the logical matrix.
    first_row: usize,
}

/// A `[outputs, inputs]` matrix that is read a few rows at a time.
pub(crate) struct MatrixSource {
    slices: Vec<RowSlice>,
    pub outputs: usize,
    pub inputs: usize,
    /// The minimum bit width of a weight at any model precision: 4, 8 or 16.
    pub min_bits: u8,
    /// The int4 quantization plan, if the inputs were calibrated.
    pub plan: Option<Arc<QuantizationPlan>>,
}

/// The tensors of a checkpoint by name.
pub(crate) struct Tensors(pub HashMap<String, StoredTensor>);

impl Tensors {
    fn get(&self, weight: &WeightRef) -> Result<&StoredTensor> {
        self.0.get(&weight.tensor).ok_or_else(|| ComputeError::MissingTensor(weight.tensor.clone()))
    }

    /// The number of outputs of `weight`, for sizes that only the checkpoint specifies.
    pub fn count_outputs(&self, weight: &WeightRef) -> Result<usize> {
        let tensor = self.get(weight)?;
        let stored = tensor.shape().get(usize::from(is_transposed(weight, tensor))).copied().unwrap_or(0);
        Ok(weight.rows.as_ref().map_or(stored, |rows| rows.iter().map(Range::len).sum()))
    }

    /// Concatenates the rows of `parts`, each a weight with its expected output count.
    pub fn open_matrix(&self, parts: &[(&WeightRef, usize)], inputs: usize) -> Result<MatrixSource> {
        let mut source = MatrixSource { slices: Vec::new(), outputs: 0, inputs, min_bits: 4, plan: None };
        for &(weight, outputs) in parts {
            let tensor = self.get(weight)?;
            if tensor.quantized().is_some_and(|matrix| !matrix.has_finite_scales()) {
                return Err(ComputeError::NotFinite(weight.tensor.clone()));
            }
            let transposed = is_transposed(weight, tensor);
            let stored = match (tensor.shape(), transposed) {
                (&[rows, columns], false) | (&[columns, rows], true) if columns == inputs => Some(rows),
                (&[matrices, rows, columns], false) if columns == inputs => matrices.checked_mul(rows),
                _ => None,
            };
            let expected = if transposed { [inputs, outputs] } else { [outputs, inputs] };
            for rows in select_rows(weight, tensor, stored, outputs, &expected)? {
                let (name, first_row) = (weight.tensor.clone(), source.outputs);
                source.outputs += rows.len();
                source.slices.push(RowSlice { name, tensor: tensor.clone(), transposed, rows, first_row });
            }
        }
        Ok(source)
    }

    /// Reads a vector of `length` values. A tensor of several dimensions is flattened.
    pub fn read_vector(&self, weight: &WeightRef, length: usize) -> Result<Vec<f32>> {
        let tensor = self.get(weight)?;
        let ranges = select_rows(weight, tensor, Some(tensor.shape().iter().product()), length, &[length])?;
        let mut values = Vec::with_capacity(length);
        for rows in ranges {
            let filled = values.len();
            values.resize(filled + rows.len(), 0.0);
            tensor.read(rows.start, &mut values[filled..]);
            tensor.release(rows);
        }
        if values.iter().all(|value| value.is_finite()) {
            Ok(values)
        } else {
            Err(ComputeError::NotFinite(weight.tensor.clone()))
        }
    }

    /// The number of values in `weight` when it is read as a vector.
    pub fn count_vector_values(&self, weight: &WeightRef) -> Result<usize> {
        match weight.rows {
            Some(_) => self.count_outputs(weight),
            None => Ok(self.get(weight)?.shape().iter().product()),
        }
    }
}

/// A quantized matrix is never transposed, whatever the orientation of the original module.
fn is_transposed(weight: &WeightRef, tensor: &StoredTensor) -> bool {
    weight.transposed && tensor.quantized().is_none()
}

/// The row ranges that `weight` selects from `stored_rows` rows. They must total `expected_rows`.
fn select_rows(
    weight: &WeightRef,
    tensor: &StoredTensor,
    stored_rows: Option<usize>,
    expected_rows: usize,
    shape: &[usize],
) -> Result<Vec<Range<usize>>> {
    let ranges = stored_rows.and_then(|stored| {
        let ranges = weight.rows.clone().unwrap_or_else(|| std::iter::once(0..stored).collect());
        let is_in_bounds = ranges.iter().all(|rows| !rows.is_empty() && rows.end <= stored);
        (is_in_bounds && expected_rows > 0 && ranges.iter().map(Range::len).sum::<usize>() == expected_rows)
            .then_some(ranges)
    });
    ranges.ok_or_else(|| {
        let expected =
            if weight.rows.is_some() { format!("a slice of shape {shape:?} within it") } else { format!("{shape:?}") };
        ComputeError::Shape { tensor: weight.tensor.clone(), actual: tensor.shape().to_vec(), expected }
    })
}

impl MatrixSource {
    /// This matrix's format when the model's format is `requested`.
    pub fn select_format(&self, requested: WeightFormat) -> WeightFormat {
        use crate::WeightFormat::{F16, Int4, Int8};
        // Prequantized parts that cannot keep their stored form are never requantized.
        let was_quantized = self.slices.iter().any(|slice| slice.tensor.quantized().is_some());
        match requested {
            Int8 | Int4 if self.min_bits == 16 || was_quantized => F16,
            Int4 if self.min_bits == 8 => Int8,
            _ => requested,
        }
    }

    /// Each slice that overlaps `rows`, with the overlap's first row in the matrix and its range in the tensor.
    fn find_overlaps(&self, rows: Range<usize>) -> impl Iterator<Item = (&RowSlice, usize, Range<usize>)> {
        self.slices.iter().filter_map(move |slice| {
            let (start, end) = (rows.start.max(slice.first_row), rows.end.min(slice.first_row + slice.rows.len()));
            (start < end).then(|| {
                (slice, start, slice.rows.start + start - slice.first_row..slice.rows.start + end - slice.first_row)
            })
        })
    }

    /// Writes `rows` to `out` at intervals of `stride`. Fails if a value is NaN or its magnitude exceeds `limit`.
    #[inline(always)]
    pub fn read(&self, rows: Range<usize>, out: &mut [f32], stride: usize, limit: f32) -> Result<()> {
        for (slice, first_row, stored) in self.find_overlaps(rows.clone()) {
            let out = &mut out[(first_row - rows.start) * stride..][..stored.len() * stride];
            if slice.transposed {
                let mut column = vec![0.0; stored.len()];
                for input in 0..self.inputs {
                    slice.tensor.read(input * slice.tensor.shape()[1] + stored.start, &mut column);
                    out.chunks_mut(stride).zip(&column).for_each(|(row, &value)| row[input] = value);
                }
            } else {
                for (row, index) in out.chunks_mut(stride).zip(stored) {
                    slice.tensor.read(index * self.inputs, &mut row[..self.inputs]);
                }
            }
            // No early exit, so that the check is vectorized.
            if !out.iter().fold(true, |is_in_range, value| is_in_range & (value.abs() <= limit)) {
                return Err(ComputeError::NotFinite(slice.name.clone()));
            }
        }
        Ok(())
    }

    /// Copies `rows` to `out`, `stride_bytes` apart, if they are all stored row-major as the 16-bit type `element`.
    /// Returns whether they were.
    #[cfg(feature = "gpu")]
    pub fn copy_rows(
        &self,
        rows: Range<usize>,
        element: crate::StoredType,
        out: &mut [u8],
        stride_bytes: usize,
    ) -> Result<bool> {
        let exponent_mask: u16 = if element == crate::StoredType::Bf16 { 0x7f80 } else { 0x7c00 };
        for (slice, first_row, stored) in self.find_overlaps(rows.clone()) {
            let elements = stored.start * self.inputs..stored.end * self.inputs;
            let Some(bytes) = slice.tensor.get_bytes(elements, element).filter(|_| !slice.transposed) else {
                return Ok(false);
            };
            let destinations = out[(first_row - rows.start) * stride_bytes..].chunks_mut(stride_bytes);
            for (row, destination) in bytes.chunks(2 * self.inputs).zip(destinations) {
                destination[..row.len()].copy_from_slice(row);
                let exponents = row.as_chunks().0.iter().map(|bits| u16::from_le_bytes(*bits) & exponent_mask);
                // No early exit, so that the check is vectorized.
                if exponents.fold(0, |max_exponent, exponent| max_exponent.max(exponent as i16)) == exponent_mask as i16
                {
                    return Err(ComputeError::NotFinite(slice.name.clone()));
                }
            }
        }
        Ok(true)
    }

    /// `Some` if all parts are prequantized with the same column order.
    pub fn get_quantization_info(&self) -> Option<QuantizationInfo> {
        let column_order = &self.slices.first()?.tensor.quantized()?.column_order;
        let bits = self.slices.iter().try_fold(0, |bits, slice| {
            // 4-bit values are also valid 8-bit values.
            slice.tensor.quantized().filter(|part| part.column_order == *column_order).map(|part| part.bits.max(bits))
        })?;
        Some(QuantizationInfo { bits: bits as u8, column_order: column_order.clone() })
    }

    /// Requires [`Self::get_quantization_info`]. Reads rows from `row` until `values` is full: a value for each packed
    /// column, and a scale and a zero point for each 32. A weight is `(value - zero_point) * scale`, and each scale is
    /// within the range of f16. Reading at least 16 rows at once is much faster than single rows.
    pub fn read_quantized(&self, row: usize, values: &mut [u8], scales: &mut [f32], zero_points: &mut [u16]) {
        for (slice, first_row, stored) in self.find_overlaps(row..row + values.len() / self.inputs) {
            let start = (first_row - row) * self.inputs;
            let values = &mut values[start..][..stored.len() * self.inputs];
            if let Some(part) = slice.tensor.quantized() {
                let block = start / BLOCK_SIZE;
                part.read_quantized(stored.start, values, &mut scales[block..], &mut zero_points[block..]);
            }
        }
    }

    /// Releases the resident checkpoint pages of `rows`, so that loading never keeps a second copy.
    pub fn release(&self, rows: Range<usize>) {
        let is_whole_matrix = rows.len() == self.outputs;
        for (slice, _, stored) in self.find_overlaps(rows) {
            if is_whole_matrix {
                slice.tensor.release(0..slice.tensor.shape().iter().product());
            } else if !slice.transposed {
                slice.tensor.release(stored.start * self.inputs..stored.end * self.inputs);
            }
        }
    }

    /// A hash of the tensor names and row ranges, which identifies the matrix.
    pub fn compute_id(&self) -> u32 {
        let slices = self.slices.iter().map(|slice| format!("{} {:?} {}", slice.name, slice.rows, slice.transposed));
        crc32fast::hash(slices.collect::<Vec<_>>().join(",").as_bytes())
    }

    /// Reads the whole matrix in row-major order.
    pub fn read_all(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.outputs * self.inputs];
        self.read(0..self.outputs, &mut values, self.inputs, f32::MAX)?;
        self.release(0..self.outputs);
        Ok(values)
    }
}
