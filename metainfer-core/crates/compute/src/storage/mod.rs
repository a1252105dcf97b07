//! Checkpoint tensors in memory-mapped files.

mod quantized;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::{Mmap, MmapMut};
use quantized::QuantizedMatrix;
#[cfg(feature = "decoder")]
pub(crate) use quantized::{BLOCK_SIZE, QuantizationInfo};
pub use quantized::{QuantizedLayout, QuantizedTensors};

#[cfg(unix)]
use crate::bus_error::BusErrorGuard;

/// A read-only file mapping. Clones share it.
#[derive(Clone, Debug)]
pub struct MappedFile(Arc<Mapping>);

#[derive(Debug)]
struct Mapping {
    /// `None` for an anonymous mapping. Declared first, so that it is dropped before `map`.
    #[cfg(unix)]
    guard: Option<BusErrorGuard>,
    map: Mmap,
}

impl MappedFile {
    /// Maps all of `file`.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: another process may rewrite the file while it is mapped. Indices are copied out before they are
        // checked, so that only changes weights, and the loader discards those of a file that has changed.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self(Arc::new(Mapping {
            // SAFETY: `Mapping` drops the guard before the mapping.
            #[cfg(unix)]
            guard: Some(unsafe { BusErrorGuard::new(&map) }),
            map,
        })))
    }

    /// Whether a read failed because the file was truncated or its device failed. It reads as zeros from then on.
    pub fn has_read_error(&self) -> bool {
        #[cfg(unix)]
        return self.0.guard.as_ref().is_some_and(BusErrorGuard::has_faulted);
        #[cfg(not(unix))]
        false
    }

    /// Copies `bytes` to an anonymous mapping.
    pub(crate) fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        let mut map = MmapMut::map_anon(bytes.len())?;
        map.copy_from_slice(bytes);
        Ok(Self(Arc::new(Mapping {
            #[cfg(unix)]
            guard: None,
            map: map.make_read_only()?,
        })))
    }

    /// The byte range of a tensor at `offset`, or `None` if it extends past the end of the file.
    fn get_byte_range(&self, offset: usize, element_bytes: usize, shape: &[usize]) -> Option<Range<usize>> {
        let bytes = shape.iter().try_fold(element_bytes, |size, &dim| size.checked_mul(dim))?;
        Some(offset..offset.checked_add(bytes).filter(|&end| end <= self.bytes().len())?)
    }

    /// The file's content.
    pub fn bytes(&self) -> &[u8] {
        &self.0.map
    }

    /// Removes `range` from the process's resident set. Reading it again pages it back in.
    fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if self.0.guard.is_some() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the pages of a read-only file mapping come back with the same content.
            let _ = unsafe { self.0.map.unchecked_advise_range(advice, range.start, range.len()) };
        }
    }
}

/// The element type of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoredType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

impl StoredType {
    fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A little-endian, row-major tensor of 32-bit integers.
#[derive(Clone, Debug)]
pub struct StoredIntTensor {
    file: MappedFile,
    byte_range: Range<usize>,
    shape: Vec<usize>,
}

impl StoredIntTensor {
    /// The tensor at byte `offset` of `file`, or `None` if it extends past the end of the file.
    pub fn new(file: MappedFile, offset: usize, shape: Vec<usize>) -> Option<Self> {
        Some(Self { byte_range: file.get_byte_range(offset, size_of::<u32>(), &shape)?, file, shape })
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.byte_range.clone()]
    }

    pub(crate) fn read_word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.bytes().as_chunks().0[index])
    }

    pub(crate) fn release(&self) {
        self.file.release(self.byte_range.clone());
    }
}

#[derive(Clone, Debug)]
enum Content {
    Floats { file: MappedFile, offset: usize },
    Quantized(Arc<QuantizedMatrix>),
}

/// A row-major tensor of real numbers: little-endian floats, or a prequantized matrix.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    content: Content,
    dtype: StoredType,
    shape: Vec<usize>,
}

impl StoredTensor {
    /// The tensor at byte `offset` of `file`, or `None` if it extends past the end of the file.
    pub fn new(file: MappedFile, offset: usize, dtype: StoredType, shape: Vec<usize>) -> Option<Self> {
        file.get_byte_range(offset, dtype.bytes(), &shape)?;
        Some(Self { content: Content::Floats { file, offset }, dtype, shape })
    }

    /// The `[outputs, inputs]` matrix that `tensors` encode, or an error message if they are inconsistent.
    pub fn from_quantized(tensors: QuantizedTensors) -> Result<Self, String> {
        let (dtype, matrix) = (tensors.scales.dtype, QuantizedMatrix::new(tensors)?);
        Ok(Self { shape: vec![matrix.outputs, matrix.inputs], content: Content::Quantized(Arc::new(matrix)), dtype })
    }

    /// A tensor held in memory.
    pub fn from_values(values: &[f32], shape: Vec<usize>) -> io::Result<Self> {
        let file = MappedFile::from_bytes(bytemuck::cast_slice(values))?;
        Self::new(file, 0, StoredType::F32, shape).ok_or_else(|| io::Error::other("too few values for the shape"))
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type, or that of the scales if the tensor is prequantized.
    pub fn dtype(&self) -> StoredType {
        self.dtype
    }

    /// The bit width, if the tensor is prequantized.
    pub fn quantized_bits(&self) -> Option<usize> {
        self.quantized().map(|matrix| matrix.bits)
    }

    pub(crate) fn quantized(&self) -> Option<&QuantizedMatrix> {
        match &self.content {
            Content::Floats { .. } => None,
            Content::Quantized(matrix) => Some(matrix),
        }
    }

    fn byte_range(&self, offset: usize, elements: Range<usize>) -> Range<usize> {
        let size = self.dtype.bytes();
        offset + elements.start * size..offset + elements.end * size
    }

    /// The bytes of `elements`, if the tensor is stored unquantized as `dtype`.
    #[cfg(feature = "gpu")]
    pub(crate) fn get_bytes(&self, elements: Range<usize>, dtype: StoredType) -> Option<&[u8]> {
        match &self.content {
            Content::Floats { file, offset } if self.dtype == dtype => {
                Some(&file.bytes()[self.byte_range(*offset, elements)])
            }
            _ => None,
        }
    }

    /// Fills `out` with the elements from `first_index`.
    pub fn read(&self, first_index: usize, out: &mut [f32]) {
        let bytes = match &self.content {
            Content::Floats { file, offset } => {
                &file.bytes()[self.byte_range(*offset, first_index..first_index + out.len())]
            }
            Content::Quantized(matrix) => return matrix.read(first_index, out),
        };
        // File offsets may be unaligned, so elements are read as byte arrays.
        let halves = bytes.as_chunks::<2>().0;
        match self.dtype {
            StoredType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            StoredType::Bf16 => {
                for (value, bits) in out.iter_mut().zip(halves) {
                    *value = f32::from_bits(u32::from(bf16::from_le_bytes(*bits).to_bits()) << 16);
                }
            }
            StoredType::F16 => {
                let mut aligned = [f16::ZERO; 256];
                for (values, bits) in out.chunks_mut(256).zip(halves.chunks(256)) {
                    let aligned = &mut aligned[..bits.len()];
                    bytemuck::cast_slice_mut(aligned).copy_from_slice(bits.as_flattened());
                    aligned.convert_to_f32_slice(values);
                }
            }
        }
    }

    /// Releases the resident pages of `elements`.
    pub(crate) fn release(&self, elements: Range<usize>) {
        match &self.content {
            Content::Floats { file, offset } => file.release(self.byte_range(*offset, elements)),
            Content::Quantized(matrix) if elements.len() == matrix.outputs * matrix.inputs => matrix.release(),
            Content::Quantized(_) => {}
        }
    }
}
