//! Between the QKV product and attention, in one launch: partial sums, bias, q/k norm, clipping, rotation and the
//! cache write. The cache is `[page, kv head, keys then values, position in page, head_dim]`.

use cubecl::prelude::*;

use super::common::{NormConfig, compute_moments, load_index, store_pair, sum_partials, wait_for_inputs};
use super::step_layout::{header, row};
use super::weights::CHUNK_SIZE;
use super::{Element, F32x2, Platform, UNIT_COUNT};
use crate::NormKind;

#[derive(Clone, Copy, Debug)]
pub struct QkNormConfig {
    pub query: NormConfig,
    pub key: NormConfig,
    pub is_per_head: bool,
    pub follows_rotation: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct QkvConfig {
    pub platform: Platform,
    pub head_count: usize,
    pub kv_head_count: usize,
    pub head_dim: usize,
    pub page_size: usize,
    pub partial_count: usize,
    pub has_bias: bool,
    pub norm: Option<QkNormConfig>,
    pub clip: Option<f32>,
    /// 0 without rotation.
    pub rotary_pair_count: usize,
    pub is_interleaved: bool,
    /// `angles` is indexed by the row of the step instead of the position.
    pub has_row_angles: bool,
    pub query_element: Element,
    pub cache_element: Element,
}

impl QkvConfig {
    pub fn count_heads(&self) -> usize {
        self.head_count + 2 * self.kv_head_count
    }

    /// The columns of queries and keys.
    fn count_rotated_columns(&self) -> usize {
        (self.head_count + self.kv_head_count) * self.head_dim
    }

    fn has_norm(&self, follows_rotation: bool) -> bool {
        self.norm.is_some_and(|norm| norm.follows_rotation == follows_rotation)
    }
}

/// The offsets of a row's operands.
#[derive(CubeType, Clone, Copy)]
struct Offsets {
    partials: usize,
    bias: usize,
    /// The weights of the query norm and the key norm, then the biases of both.
    norm: usize,
    angles: usize,
}

#[cube]
fn load_projection(
    partials: &Array<f32>,
    constants: &Array<f32>,
    offsets: &Offsets,
    column: usize,
    #[comptime] config: QkvConfig,
) -> f32 {
    let pitch = comptime![(config.count_heads() * config.head_dim).next_multiple_of(CHUNK_SIZE)];
    let mut value = sum_partials(partials, offsets.partials + column, pitch, comptime![config.partial_count]);
    if comptime![config.has_bias] {
        value += constants[offsets.bias + column];
    }
    value
}

/// Leaves the columns of values unchanged.
#[cube]
fn apply_norm(
    value: f32,
    constants: &Array<f32>,
    offsets: &Offsets,
    column: usize,
    moments: F32x2,
    #[comptime] config: QkvConfig,
) -> f32 {
    let column_count = comptime![config.count_rotated_columns()];
    let index = offsets.norm + usize::min(column, column_count - 1);
    let mut normalized = (value - moments[0]) * moments[1] * constants[index];
    if comptime![config.norm.is_some_and(|norm| norm.query.has_bias || norm.key.has_bias)] {
        normalized += constants[index + column_count];
    }
    select(column < column_count, normalized, value)
}

#[cube]
fn load_unrotated(
    partials: &Array<f32>,
    constants: &Array<f32>,
    offsets: &Offsets,
    column: usize,
    moments: F32x2,
    #[comptime] config: QkvConfig,
) -> f32 {
    let mut value = load_projection(partials, constants, offsets, column, config);
    if comptime![config.has_norm(false)] {
        value = apply_norm(value, constants, offsets, column, moments, config);
    }
    if comptime![config.clip.is_some()] {
        value = f32::min(f32::max(value, comptime![-config.clip.unwrap()]), comptime![config.clip.unwrap()]);
    }
    value
}

#[cube]
fn load_rotated(
    partials: &Array<f32>,
    constants: &Array<f32>,
    angles: &Array<F32x2>,
    offsets: &Offsets,
    column: usize,
    moments: F32x2,
    #[comptime] config: QkvConfig,
) -> f32 {
    let pair_count = comptime![config.rotary_pair_count];
    let mut value = load_unrotated(partials, constants, offsets, column, moments, config);
    if comptime![pair_count > 0] {
        let element = column % comptime![config.head_dim];
        let is_rotated = column < comptime![config.count_rotated_columns()] && element < 2 * pair_count;
        let distance = comptime![if config.is_interleaved { 1 } else { pair_count }];
        let is_first = element / distance % 2 == 0;
        let pair = element / comptime![1 + usize::from(config.is_interleaved)] % pair_count;
        let partner_column = select(is_rotated, select(is_first, column + distance, column - distance), column);
        let partner = load_unrotated(partials, constants, offsets, partner_column, moments, config);
        let angle = angles[offsets.angles + pair];
        value = select(is_rotated, value * angle[1] + select(is_first, -partner, partner) * angle[0], value);
    }
    value
}

/// A warp for each head. `angles` is `[position, pair]` of (sine, cosine). Grid: rows by heads in fours.
#[cube]
pub fn rotate_and_store(
    step: &Array<u32>,
    partials: &Array<f32>,
    constants: &Array<f32>,
    angles: &Array<F32x2>,
    queries: &mut Array<u32>,
    cache: &mut Array<u32>,
    bias_offset: usize,
    norm_offset: usize,
    #[comptime] config: QkvConfig,
) {
    let platform = comptime![config.platform];
    let head_count = comptime![config.head_count];
    let kv_head_count = comptime![config.kv_head_count];
    let head_dim = comptime![config.head_dim];
    let page_size = comptime![config.page_size];
    let pitch = comptime![(config.count_heads() * head_dim).next_multiple_of(CHUNK_SIZE)];
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    let row_index = CUBE_POS_X as usize;
    let row_count = load_index(step, header::ROW_COUNT);
    let record = header::SIZE + row_index * row::SIZE;
    let position = load_index(step, record + row::POSITION);
    let page = load_index(step, record + row::PAGE);
    wait_for_inputs(platform);
    if row_index >= row_count {
        terminate!();
    }
    let angle_row = if comptime![config.has_row_angles] { row_index } else { position };
    let offsets = Offsets {
        partials: row_index * comptime![config.partial_count * pitch],
        bias: bias_offset,
        norm: norm_offset,
        angles: angle_row * comptime![config.rotary_pair_count],
    };
    let lane = UNIT_POS as usize % 32;
    let unclamped_head = CUBE_POS_Y as usize * comptime![UNIT_COUNT / 32] + UNIT_POS as usize / 32;
    let head = usize::min(unclamped_head, comptime![config.count_heads() - 1]);
    let is_query = head < head_count;

    let mut moments = F32x2::new(0.0);
    if comptime![config.norm.is_some()] {
        let norm = comptime![config.norm.unwrap()];
        let mut first_column = head * head_dim;
        let mut column_count = select(is_query, head_count * head_dim, kv_head_count * head_dim);
        if comptime![norm.is_per_head] {
            column_count = head_dim;
        } else {
            first_column = select(is_query, 0, head_count * head_dim);
        }
        let mut sum = 0.0f32;
        let mut square_sum = 0.0f32;
        for pass in 0..(column_count + 31) / 32 {
            let offset = 32 * pass + lane;
            let column = first_column + usize::min(offset, column_count - 1);
            let loaded = if comptime![norm.follows_rotation] {
                load_rotated(partials, constants, angles, &offsets, column, moments, config)
            } else {
                load_projection(partials, constants, &offsets, column, config)
            };
            let value = select(offset < column_count, loaded, 0.0);
            sum += value;
            square_sum += value * value;
        }
        let is_centered = select(
            is_query,
            comptime![norm.query.kind == NormKind::Layer],
            comptime![norm.key.kind == NormKind::Layer],
        );
        let epsilon = select(is_query, comptime![norm.query.epsilon], comptime![norm.key.epsilon]);
        moments = compute_moments(sum, square_sum, column_count, is_centered, epsilon, &mut scratch, platform);
    }

    let pass_count = comptime![head_dim.div_ceil(64)];
    let mut values = Array::<f32>::new(comptime![2 * pass_count]);
    #[unroll]
    for index in 0..comptime![2 * pass_count] {
        let column = head * head_dim + usize::min(comptime![index / 2 * 64 + index % 2] + 2 * lane, head_dim - 1);
        let mut value = load_rotated(partials, constants, angles, &offsets, column, moments, config);
        if comptime![config.has_norm(true)] {
            value = apply_norm(value, constants, &offsets, column, moments, config);
        }
        values[index] = value;
    }
    #[unroll]
    for pass in 0..pass_count {
        let element = 64 * pass + 2 * lane;
        let (low, high) = (values[comptime![2 * pass]], values[comptime![2 * pass + 1]]);
        let has_high = element + 1 < head_dim;
        if unclamped_head == head && element < head_dim {
            if is_query {
                let index = (row_index * head_count + head) * head_dim + element;
                store_pair(queries, index, low, high, has_high, comptime![config.query_element], platform);
            } else {
                let kv_index = head - head_count;
                let block = (page * kv_head_count + kv_index % kv_head_count) * 2 + kv_index / kv_head_count;
                let index = (block * page_size + position % page_size) * head_dim + element;
                store_pair(cache, index, low, high, has_high, comptime![config.cache_element], platform);
            }
        }
    }
}
