//! The layout of weights on the device, and the kernels that only decode them.
//!
//! A panel is 8 rows, a chunk 128 inputs, and a step 32 inputs with one scale. Rows and inputs are padded with zeros to
//! whole panels and chunks. In each step, lane `4 * row + member` holds inputs `8 * member ..+ 8` of its row.
//!
//! - Dense weights are row-major, as in the checkpoint and as cuBLAS takes them.
//! - Quantized weights are `[panel, chunk]` blocks of 16-byte vectors: `[bits / 4, lane]` of values, then the scales.
//!   `locate_qweight` gives the bit order. Word `step` of scale vector `row / 2` has the f16 scales of two rows. With
//!   zero points, word `step` of scale vector `row` has the scale, and the zero point in its high half.

use cubecl::prelude::*;

use super::common::{create_words, load_index, load_octet, pack_pair, unpack_pair, wait_for_inputs};
use super::step_layout::{header, row};
use super::{Element, Platform, U32x4, UNIT_COUNT};
use crate::sampling::PENDING_TOKEN_FLAG;

pub const PANEL_ROWS: usize = 8;
pub const CHUNK_SIZE: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Dense(Element),
    /// A weight is `(value - zero_point) * scale`. Without stored zero points it is the midpoint.
    Quantized {
        bits: usize,
        has_zero_points: bool,
    },
}

impl Encoding {
    pub fn get_bits(self) -> usize {
        match self {
            Self::Dense(element) => 8 * element.get_byte_count(),
            Self::Quantized { bits, .. } => bits,
        }
    }

    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Quantized { .. })
    }

    pub fn has_zero_points(self) -> bool {
        matches!(self, Self::Quantized { has_zero_points: true, .. })
    }

    /// The vectors of weights in one chunk of one panel.
    pub fn count_weight_vectors(self) -> usize {
        8 * self.get_bits()
    }

    /// The same with their scales.
    pub fn count_block_vectors(self) -> usize {
        self.count_weight_vectors() + 4 * (usize::from(self.is_quantized()) + usize::from(self.has_zero_points()))
    }
}

/// The word among a lane's vectors, and the shift, that put the values of inputs `2 * pair` and `2 * pair + 1` of a
/// step in the low bits of the two halves.
pub const fn locate_qweight(bits: usize, step: usize, pair: usize) -> (usize, u32) {
    let bit_index = (4 * step + pair) * bits;
    (bit_index / 16, (bit_index % 16) as u32)
}

/// Decodes inputs `8 * octet ..+ 8` of `row` into `values`.
#[cube]
pub fn load_weights(
    weights: &Array<U32x4>,
    row: usize,
    octet: usize,
    chunk_count: usize,
    values: &mut Array<f32>,
    #[comptime] encoding: Encoding,
    #[comptime] platform: Platform,
) {
    if comptime![encoding.is_quantized()] {
        let bits = comptime![encoding.get_bits()];
        let block = (row / PANEL_ROWS * chunk_count + octet / 16) * comptime![encoding.count_block_vectors()];
        let step = octet % 16 / 4;
        let group = row % PANEL_ROWS;
        let first_word = step * comptime![bits / 4];
        let qweights = weights[block + first_word / 4 * 32 + 4 * group + octet % 4];
        let rows_per_vector = comptime![if encoding.has_zero_points() { 1usize } else { 2usize }];
        let scales = weights[block + comptime![encoding.count_weight_vectors()] + group / rows_per_vector];
        let scale_word = select_word(scales, step) >> (group % rows_per_vector * 16) as u32;
        let scale = unpack_pair(scale_word & 0xffffu32, Element::F16, platform);
        let zero_point = select(comptime![encoding.has_zero_points()], scale_word >> 16, comptime![1u32 << (bits - 1)]);
        #[unroll]
        for index in 0..8usize {
            let word = select_word(qweights, (first_word + comptime![locate_qweight(bits, 0, index / 2).0]) % 4);
            let shift = comptime![locate_qweight(bits, 0, index / 2).1 + 16 * (index % 2) as u32];
            let qweight = (word >> shift) & comptime![(1u32 << bits) - 1];
            values[index] = (qweight as f32 - zero_point as f32) * scale[0];
        }
    } else {
        let element = comptime![if let Encoding::Dense(element) = encoding { element } else { Element::F32 }];
        load_octet(weights, row * chunk_count * 16 + octet, values, element, platform);
    }
}

#[cube]
fn select_word(words: U32x4, index: usize) -> u32 {
    select(index < 2, select(index == 0, words[0], words[1]), select(index == 2, words[2], words[3]))
}

#[derive(Clone, Copy, Debug)]
pub struct DecodeConfig {
    pub platform: Platform,
    pub encoding: Encoding,
}

/// Writes weights row-major in the activation type, for cuBLAS. Grid: panels by chunks.
#[cube]
pub fn dequantize(
    weights: &Array<U32x4>,
    output: &mut Array<U32x4>,
    chunk_count: usize,
    #[comptime] config: DecodeConfig,
) {
    let platform = comptime![config.platform];
    let element = comptime![platform.activation];
    let row = CUBE_POS_X as usize * PANEL_ROWS + UNIT_POS as usize / 16;
    let first_chunk = CUBE_POS_Y as usize * DEQUANTIZED_CHUNKS;
    let mut values = Array::<f32>::new(8usize);
    let mut vectors = Array::<U32x4>::new(comptime![DEQUANTIZED_CHUNKS * 2]);
    let vector_count = comptime![element.get_byte_count() / 2];
    #[unroll]
    for offset in 0..DEQUANTIZED_CHUNKS {
        let octet = usize::min(first_chunk + offset, chunk_count - 1) * 16 + UNIT_POS as usize % 16;
        load_weights(weights, row, octet, chunk_count, &mut values, comptime![config.encoding], platform);
        #[unroll]
        for part in 0..vector_count {
            let mut words = create_words(0, 0, 0, 0);
            #[unroll]
            for lane in 0..4usize {
                if comptime![element == Element::F32] {
                    words[lane] = u32::reinterpret(values[comptime![4 * part + lane]]);
                } else {
                    words[lane] =
                        pack_pair(values[comptime![2 * lane]], values[comptime![2 * lane + 1]], element, platform);
                }
            }
            vectors[comptime![2 * offset + part]] = words;
        }
    }
    wait_for_inputs(platform);
    #[unroll]
    for offset in 0..DEQUANTIZED_CHUNKS {
        if first_chunk + offset < chunk_count {
            let index = (row * chunk_count + first_chunk + offset) * 16 + UNIT_POS as usize % 16;
            #[unroll]
            for part in 0..vector_count {
                output[index * vector_count + part] = vectors[comptime![2 * offset + part]];
            }
        }
    }
}

/// The chunks that a cube of `dequantize` takes.
pub const DEQUANTIZED_CHUNKS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct EmbedConfig {
    pub decode: DecodeConfig,
    pub scale: f32,
    pub has_positions: bool,
}

/// Resolves pending tokens from the previous step's `results`, and writes the first hidden states.
/// Grid: rows by octets of a row.
#[cube]
pub fn embed(
    step: &Array<u32>,
    results: &Array<u32>,
    table: &Array<U32x4>,
    positions: &Array<f32>,
    tokens: &mut Array<u32>,
    hidden: &mut Array<f32>,
    chunk_count: usize,
    vocabulary_size: usize,
    #[comptime] config: EmbedConfig,
) {
    let platform = comptime![config.decode.platform];
    wait_for_inputs(platform);
    let row_index = CUBE_POS_X as usize;
    let octet = CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize;
    if row_index < load_index(step, header::ROW_COUNT) && octet < 16 * chunk_count {
        let record = header::SIZE + row_index * row::SIZE;
        let mut token = step[record + row::TOKEN];
        if token >= PENDING_TOKEN_FLAG {
            // A row that could not be sampled has no token. Its request ends, and this row is discarded.
            token = u32::min(results[(token - PENDING_TOKEN_FLAG) as usize], vocabulary_size as u32 - 1);
        }
        if octet == 0 {
            tokens[row_index] = token;
        }
        let mut values = Array::<f32>::new(8usize);
        load_weights(
            table,
            token as usize,
            octet,
            chunk_count,
            &mut values,
            comptime![config.decode.encoding],
            platform,
        );
        let pitch = CHUNK_SIZE * chunk_count;
        #[unroll]
        for index in 0..8usize {
            let mut value = values[index] * comptime![config.scale];
            if comptime![config.has_positions] {
                value += positions[load_index(step, record + row::POSITION) * pitch + 8 * octet + index];
            }
            hidden[row_index * pitch + 8 * octet + index] = value;
        }
    }
}
