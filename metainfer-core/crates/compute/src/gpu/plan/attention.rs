//! Plans full attention and the gated delta rule, from the normalized input to what the output projection reads.

use super::layers::{Gate, create_norm_config};
use super::{KernelSelection, Planner, get_pitch};
use crate::decoder::Model;
use crate::decoder::blocks::{DeltaRule, SelfAttention, TokenMixer};
use crate::decoder::layer::Linear;
use crate::gpu::executor::Buffer;
use crate::gpu::kernels::attention::{AttentionConfig, MERGE_UNIT_COUNT, MergeConfig, count_partial_values};
use crate::gpu::kernels::delta::{COLUMNS_PER_CUBE, ConvolutionConfig, DeltaConfig, RECURRENCE_UNIT_COUNT};
use crate::gpu::kernels::flash_attention::FlashConfig;
use crate::gpu::kernels::qkv::{QkNormConfig, QkvConfig};
use crate::gpu::kernels::{Element, UNIT_COUNT, launch};
use crate::gpu::loader::GpuLoader;
use crate::gpu::step::TaskLayout;
use crate::{Activation, GpuFeature, RotaryPairing};

/// The window of a layer that has none. Positions stay below it, and negative distances wrap to above it.
const NO_WINDOW: usize = 1 << 30;
const PLAIN_ROWS_PER_TASK: usize = 8;
const WARP_COUNT: usize = UNIT_COUNT / 32;

fn create_attention_config(
    model: &Model<GpuLoader>,
    selection: &KernelSelection,
    block: &SelfAttention<GpuLoader>,
) -> AttentionConfig {
    AttentionConfig {
        platform: selection.platform,
        head_dim: block.params.heads.dim,
        group_size: block.params.heads.group_size(),
        page_size: model.limits.cache.page_tokens,
        cache_element: block.cache.element,
        scale: block.params.scale,
        soft_cap: block.params.soft_cap,
        has_alibi: block.params.alibi_slopes.is_some(),
    }
}

/// `None` if the layer needs the plain kernel.
fn create_flash_config(
    model: &Model<GpuLoader>,
    selection: &KernelSelection,
    block: &SelfAttention<GpuLoader>,
    is_large: bool,
) -> Option<FlashConfig> {
    let attention = create_attention_config(model, selection, block);
    let head_dim = attention.head_dim;
    let is_supported = attention.cache_element == Element::F16 && head_dim.is_multiple_of(16) && head_dim <= 256;
    if !is_supported || !selection.has(GpuFeature::TensorCoreAttention) {
        return None;
    }
    // The sums of a warp's rows must fit its registers.
    let tile_count = if is_large && head_dim <= 128 { 2 } else { 1 };
    let max_shared_bytes = model.kernels.executor.get_info().max_shared_bytes;
    let candidates = [64, 32, 16].map(|key_tile| FlashConfig { attention, tile_count, key_tile });
    candidates.into_iter().find(|config| config.count_shared_bytes() <= max_shared_bytes)
}

pub fn create_task_layout(model: &Model<GpuLoader>, selection: &KernelSelection, is_large: bool) -> TaskLayout {
    let multiprocessor_count = model.kernels.executor.get_info().multiprocessor_count;
    let layouts = model.layers.iter().filter_map(|layer| {
        let TokenMixer::Full(block) = &layer.mixer else { return None };
        let heads = block.params.heads;
        Some(match create_flash_config(model, selection, block, is_large) {
            Some(config) => TaskLayout {
                rows_per_task: config.count_query_rows() / config.count_heads_per_cube(),
                target_task_count: (multiprocessor_count * if is_large { 2 } else { 4 }).div_ceil(heads.kv),
            },
            None => TaskLayout {
                rows_per_task: PLAIN_ROWS_PER_TASK,
                target_task_count: (8 * multiprocessor_count).div_ceil(heads.query),
            },
        })
    });
    let smallest = layouts.min_by_key(|layout| layout.rows_per_task);
    smallest.unwrap_or(TaskLayout { rows_per_task: PLAIN_ROWS_PER_TASK, target_task_count: 1 })
}

impl Planner<'_> {
    fn plan_gate(&mut self, input: &Buffer, gate: &Linear<GpuLoader>, activation: Activation) -> Gate {
        let partials = self.plan_partials("gate", "gate partials", input, gate);
        Gate { partials, bias_offset: self.get_bias("gate", &gate.bias), activation }
    }

    /// Returns the queries, in `query_element`.
    fn plan_qkv(&mut self, block: &SelfAttention<GpuLoader>, input: &Buffer, query_element: Element) -> Buffer {
        let (heads, row_count) = (block.params.heads, self.shape.row_count);
        let partials = self.plan_partials("qkv", "partials", input, &block.query_key_value);
        let bias_offset = self.get_bias("qkv", &block.query_key_value.bias);
        let norms = block.query_norm.as_ref().zip(block.key_norm.as_ref());
        let norm_offset = norms.map_or(0, |(query, key)| {
            self.get_constant(["qkv", "norm"], || {
                let biases = [query, key].map(|norm| norm.bias.clone().unwrap_or_else(|| vec![0.0; norm.weight.len()]));
                [&query.weight[..], &key.weight, &biases[0], &biases[1]].concat()
            })
        });
        let rotary = block.rotary.map(|index| &self.model.rotaries[index]);
        let config = QkvConfig {
            platform: self.platform,
            head_count: heads.query,
            kv_head_count: heads.kv,
            head_dim: heads.dim,
            page_size: self.model.limits.cache.page_tokens,
            partial_count: partials.count,
            has_bias: bias_offset > 0,
            norm: norms.map(|(query, key)| QkNormConfig {
                query: create_norm_config(query),
                key: create_norm_config(key),
                is_per_head: query.width == heads.dim,
                follows_rotation: block.norms_follow_rotation,
            }),
            clip: block.clip,
            rotary_pair_count: rotary.map_or(0, |rotary| rotary.frequencies.len()),
            is_interleaved: rotary.is_some_and(|rotary| rotary.pairing == RotaryPairing::Interleaved),
            has_row_angles: rotary.is_some_and(|rotary| rotary.dynamic_scaling.is_some()),
            query_element,
            cache_element: block.cache.element,
        };
        let queries =
            self.resources.get_scratch("queries", row_count * heads.query_width() * query_element.get_byte_count());
        let resources = &self.resources;
        let angles = block.rotary.map_or(&resources.constants, |index| &resources.angles[index]);
        self.push(launch!(
            qkv::rotate_and_store(config),
            [row_count, config.count_heads().div_ceil(WARP_COUNT), 1],
            UNIT_COUNT,
            [resources.step, partials.buffer, resources.constants, angles],
            [queries, block.cache.buffer],
            [bias_offset, norm_offset],
        ));
        queries
    }

    pub(super) fn plan_attention(&mut self, block: &SelfAttention<GpuLoader>, input: &Buffer) -> Buffer {
        let (params, heads, shape) = (&block.params, block.params.heads, self.shape);
        let flash = create_flash_config(self.model, self.selection, block, self.is_large());
        let layout = create_task_layout(self.model, self.selection, self.is_large());
        let gate = block.gate.as_ref().map(|gate| self.plan_gate(input, gate, Activation::Sigmoid));
        let queries = self.plan_qkv(block, input, if flash.is_some() { Element::F16 } else { Element::F32 });

        let width = heads.query_width();
        let output = self.get_activations("attended", shape.row_count, width);
        let record_count = layout.count_partial_slots() * heads.query;
        let partials = self.get_floats("attention partials", record_count * count_partial_values(heads.dim));
        let slopes_offset = self.get_bias("alibi", &params.alibi_slopes);
        let (window, pitch) = (params.sliding_window.unwrap_or(NO_WINDOW).min(NO_WINDOW), get_pitch(width));
        let (step, constants) = (self.resources.step.clone(), &self.resources.constants);
        let launch = match flash {
            Some(config) => launch!(
                flash_attention::flash_attention(config),
                [heads.kv * heads.group_size().div_ceil(config.count_heads_per_cube()), shape.task_count, 1],
                UNIT_COUNT,
                [step, queries, block.cache.buffer, constants],
                [output, partials],
                [heads.kv, window, pitch, slopes_offset],
            ),
            None => launch!(
                attention::plain_attention(create_attention_config(self.model, self.selection, block)),
                [heads.query, shape.task_count, layout.rows_per_task.min(shape.row_count)],
                UNIT_COUNT,
                [step, queries, block.cache.buffer, constants],
                [output, partials],
                [heads.kv, window, pitch, slopes_offset],
            ),
        };
        self.push(launch);
        if shape.merge_count > 0 {
            let config = MergeConfig { platform: self.platform, head_dim: heads.dim };
            let grid = [shape.merge_count, heads.query, heads.dim.div_ceil(128)];
            let launch =
                launch!(attention::merge_splits(config), grid, MERGE_UNIT_COUNT, [step, partials], [output], [pitch]);
            self.push(launch);
        }
        let element = self.platform.activation;
        let gated = self.plan_norm_and_gate("gated", (output, element), width, None, gate);
        self.plan_norm_and_gate("normalized attention", (gated, element), width, block.inner_norm.as_ref(), None)
    }

    pub(super) fn plan_delta_rule(&mut self, block: &DeltaRule<GpuLoader>, input: &Buffer) -> Buffer {
        let (weights, shape) = (&block.weights, block.weights.shape);
        let (row_count, segment_count) = (self.shape.row_count, self.shape.segment_count);
        let gate = self.plan_gate(input, &block.gate, block.gate_activation);
        let gate_partials = self.plan_partials("beta_dt", "beta partials", input, &block.fused_beta_dt);
        let partials = self.plan_partials("delta_qkv", "partials", input, &block.query_key_value);
        let bias_offset = self.get_bias("qkv", &block.query_key_value.bias);
        let weights_offset = self.get_constant(["delta rule", "weights"], || {
            let convolution = (0..shape.conv_kernel_size)
                .flat_map(|tap| weights.convolution[tap..].iter().step_by(shape.conv_kernel_size));
            let mut biases = block.fused_beta_dt.bias.clone().unwrap_or_else(|| vec![0.0; 2 * shape.value_heads]);
            biases[shape.value_heads..].iter_mut().zip(&weights.dt_bias).for_each(|(bias, other)| *bias += other);
            convolution.chain(&weights.decay).chain(&biases).copied().collect()
        });
        let delta = DeltaConfig { platform: self.platform, shape };
        let config = ConvolutionConfig {
            delta,
            partial_count: partials.count,
            gate_partial_count: gate_partials.count,
            has_bias: bias_offset > 0,
        };
        let mixed = self.get_floats("convolved", row_count * shape.get_mixed_pitch());
        let output = self.get_floats("recurrence", row_count * get_pitch(shape.value_width()));
        let (step, constants) = (self.resources.step.clone(), self.resources.constants.clone());
        self.push(launch!(
            delta::convolve(config),
            [row_count, (2 * shape.key_heads + shape.value_heads).div_ceil(WARP_COUNT), 1],
            UNIT_COUNT,
            [step, partials.buffer, gate_partials.buffer, constants, block.state],
            [mixed],
            [bias_offset, weights_offset],
        ));
        if shape.conv_kernel_size > 1 {
            self.push(launch!(
                delta::save_history(config),
                [segment_count, shape.channels().div_ceil(UNIT_COUNT), 1],
                UNIT_COUNT,
                [step, partials.buffer, constants],
                [block.state],
                [bias_offset],
            ));
        }
        self.push(launch!(
            delta::apply_delta_rule(delta),
            [shape.value_dim.div_ceil(COLUMNS_PER_CUBE), shape.value_heads, segment_count],
            RECURRENCE_UNIT_COUNT,
            [step, mixed],
            [block.state, output],
            [],
        ));
        self.plan_norm_and_gate("gated", (output, Element::F32), shape.value_width(), Some(&block.norm), Some(gate))
    }
}
