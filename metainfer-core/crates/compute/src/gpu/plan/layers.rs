//! The order of a step: the embedding, each layer's two branches around the residual stream, and the head.

use super::product::{Destination, Partials};
use super::{Planner, get_pitch};
use crate::Activation;
use crate::backend::NormWeights;
use crate::decoder::blocks::{FeedForwardLayer, TokenMixer};
use crate::decoder::layer::Residual;
use crate::gpu::executor::Buffer;
use crate::gpu::kernels::common::NormConfig;
use crate::gpu::kernels::rowwise::{GateConfig, LogitConfig, ResidualConfig};
use crate::gpu::kernels::sampling::SampleConfig;
use crate::gpu::kernels::step_layout::header;
use crate::gpu::kernels::weights::{DecodeConfig, EmbedConfig};
use crate::gpu::kernels::{Element, UNIT_COUNT, launch};

/// A block's result, which the next norm adds to the residual stream.
pub struct BranchOutput {
    pub partials: Partials,
    /// 0 without a bias.
    pub bias_offset: usize,
    /// The routing weights, and their count for each row.
    pub routing_weights: Option<(Buffer, usize)>,
}

/// A norm's formula, and the offset of its weights.
type PlannedNorm = Option<(NormConfig, usize)>;

/// What is still to be applied to the residual stream.
#[derive(Default)]
struct PendingUpdate {
    branch: Option<BranchOutput>,
    scale: f32,
    output_norm: PlannedNorm,
    post_norm: PlannedNorm,
}

/// A product whose activation multiplies other values.
pub struct Gate {
    pub partials: Partials,
    pub bias_offset: usize,
    pub activation: Activation,
}

pub fn create_norm_config(norm: &NormWeights) -> NormConfig {
    NormConfig { kind: norm.kind, epsilon: norm.epsilon, has_bias: norm.bias.is_some() }
}

impl Planner<'_> {
    fn get_max_unit_count(&self) -> usize {
        if self.platform.is_cuda { 1024 } else { 256 }
    }

    fn get_hidden(&mut self) -> Buffer {
        self.get_floats("hidden", self.shape.row_count * get_pitch(self.model.hidden_size))
    }

    fn get_tokens(&mut self) -> Buffer {
        self.get_floats("tokens", self.shape.row_count)
    }

    fn plan_norm(&mut self, name: [&'static str; 2], norm: Option<&NormWeights>) -> PlannedNorm {
        let norm = norm?;
        let offset = self.get_constant(name, || {
            let mut values = norm.weight.clone();
            values.resize(get_pitch(values.len()), 0.0);
            values.extend(norm.bias.iter().flatten());
            values
        });
        Some((create_norm_config(norm), offset))
    }

    fn create_update(&mut self, role: &'static str, branch: BranchOutput, residual: &Residual) -> PendingUpdate {
        PendingUpdate {
            branch: Some(branch),
            scale: residual.scale,
            output_norm: self.plan_norm([role, "output norm"], residual.output_norm.as_ref()),
            post_norm: self.plan_norm([role, "post norm"], residual.post_norm.as_ref()),
        }
    }

    /// Applies `update`, and writes the normalized residual stream to scratch buffer `output_role`.
    fn plan_residual(&mut self, update: PendingUpdate, input_norm: PlannedNorm, output_role: &'static str) -> Buffer {
        let (width, row_count) = (self.model.hidden_size, self.shape.row_count);
        let (hidden, output) = (self.get_hidden(), self.get_activations(output_role, row_count, width));
        let quad_count = get_pitch(width) / 4;
        // Few rows need all the parallelism within one. Many rows need several cubes on each multiprocessor.
        let max_unit_count = if self.is_large() { 256 } else { self.get_max_unit_count() };
        let unit_count = quad_count.div_ceil(quad_count.div_ceil(max_unit_count)).next_multiple_of(32);
        let constants = &self.resources.constants;
        let branch = update.branch.as_ref();
        let routing_weights = branch.and_then(|branch| branch.routing_weights.as_ref());
        let bias_offset = branch.map_or(0, |branch| branch.bias_offset);
        let norms = [update.output_norm, update.post_norm, input_norm];
        let [output_norm, post_norm, input_norm] = norms.map(|norm| norm.map(|(config, _)| config));
        let offsets = norms.map(|norm| norm.map_or(0, |(_, offset)| offset));
        let config = ResidualConfig {
            platform: self.platform,
            width,
            unit_count,
            partial_count: branch.map_or(0, |branch| branch.partials.count),
            weight_count: routing_weights.map_or(0, |(_, count)| *count),
            has_bias: bias_offset > 0,
            scale: update.scale,
            output_norm,
            post_norm,
            input_norm,
        };
        let partials = branch.map_or(constants, |branch| &branch.partials.buffer);
        let weights = routing_weights.map_or(constants, |(buffer, _)| buffer);
        self.push(launch!(
            rowwise::add_and_normalize(config),
            [row_count, 1, 1],
            unit_count,
            [self.resources.step, partials, weights, constants],
            [hidden, output],
            [bias_offset, offsets[0], offsets[1], offsets[2]],
        ));
        output
    }

    /// `norm(input) * activation(gate)` over rows of `width`, into scratch buffer `role`.
    pub(super) fn plan_norm_and_gate(
        &mut self,
        role: &'static str,
        (input, element): (Buffer, Element),
        width: usize,
        norm: Option<&NormWeights>,
        gate: Option<Gate>,
    ) -> Buffer {
        if norm.is_none() && gate.is_none() {
            return input;
        }
        let group_size = norm.map_or(if width.is_multiple_of(64) { 64 } else { width }, |norm| norm.width);
        let (norm, output) =
            (self.plan_norm([role, "norm"], norm), self.get_activations(role, self.shape.row_count, width));
        let gate_bias_offset = gate.as_ref().map_or(0, |gate| gate.bias_offset);
        let config = GateConfig {
            platform: self.platform,
            input: element,
            group_size,
            norm: norm.map(|(config, _)| config),
            gate: gate.as_ref().map(|gate| gate.activation),
            gate_partial_count: gate.as_ref().map_or(0, |gate| gate.partials.count),
            has_gate_bias: gate_bias_offset > 0,
        };
        let (constants, group_count) = (&self.resources.constants, width / group_size);
        let gates = gate.as_ref().map_or(constants, |gate| &gate.partials.buffer);
        self.push(launch!(
            rowwise::normalize_and_gate(config),
            [self.shape.row_count, group_count.div_ceil(UNIT_COUNT / 32), 1],
            UNIT_COUNT,
            [self.resources.step, input, gates, constants],
            [output],
            [group_count, get_pitch(width), norm.map_or(0, |(_, offset)| offset), gate_bias_offset],
        ));
        output
    }

    fn plan_embedding(&mut self) {
        let embedding = &self.model.embedding;
        let (tokens, hidden, table) = (self.get_tokens(), self.get_hidden(), &embedding.table);
        let config = EmbedConfig {
            decode: DecodeConfig { platform: self.platform, encoding: table.encoding },
            scale: embedding.scale,
            has_positions: embedding.positions.is_some() || embedding.sinusoidal.is_some(),
        };
        let grid = [self.shape.row_count, get_pitch(table.input_count).div_ceil(8 * UNIT_COUNT), 1];
        let resources = &self.resources;
        self.push(launch!(
            weights::embed(config),
            grid,
            UNIT_COUNT,
            [resources.step, resources.results, table.weights, resources.positions],
            [tokens, hidden],
            [table.count_chunks(), table.output_count],
        ));
    }

    pub(super) fn plan_layers(&mut self) {
        let model = self.model;
        self.plan_embedding();
        let post_norm = self.plan_norm(["embedding", "norm"], model.embedding.norm.as_ref());
        let mut update = PendingUpdate { post_norm, ..PendingUpdate::default() };
        for (index, layer) in model.layers.iter().enumerate() {
            self.layer_index = index;
            let mixer_norm = self.plan_norm(["mixer", "input norm"], layer.mixer_residual.input_norm.as_ref());
            let feed_forward_norm =
                self.plan_norm(["feed forward", "input norm"], layer.feed_forward_residual.input_norm.as_ref());
            let input = self.plan_residual(update, mixer_norm, "normalized");
            let parallel_input = layer
                .parallel
                .then(|| self.plan_residual(PendingUpdate::default(), feed_forward_norm, "parallel input"));
            let mixed = match &layer.mixer {
                TokenMixer::Full(block) => self.plan_attention(block, &input),
                TokenMixer::Linear(block) => self.plan_delta_rule(block, &input),
            };
            let partials = self.plan_partials("output", "partials", &mixed, &layer.output);
            let bias_offset = self.get_bias("output", &layer.output.bias);
            let branch = BranchOutput { partials, bias_offset, routing_weights: None };
            update = self.create_update("mixer", branch, &layer.mixer_residual);
            let input = self.plan_residual(update, feed_forward_norm.filter(|_| !layer.parallel), "normalized");
            let input = parallel_input.unwrap_or(input);
            let branch = match &layer.feed_forward {
                FeedForwardLayer::Dense(block) => self.plan_mlp(block, &input),
                FeedForwardLayer::MixtureOfExperts(block) => self.plan_experts(block, &input),
            };
            update = self.create_update("feed forward", branch, &layer.feed_forward_residual);
        }
        let final_norm = self.plan_norm(["final", "norm"], model.final_norm.as_ref());
        self.plan_residual(update, final_norm, "normalized");
    }

    pub(super) fn plan_head(&mut self) {
        self.layer_index = 0;
        let (head, platform, row_count) = (&self.model.head, self.platform, self.shape.row_count);
        let (matrix, width, step) = (&*head.projection.matrix, self.model.hidden_size, self.resources.step.clone());
        let [normalized, gathered] =
            ["normalized", "gathered"].map(|role| self.get_activations(role, row_count, width));
        let vector_count = get_pitch(width) * platform.activation.get_byte_count() / 16;
        let grid = [row_count, vector_count.div_ceil(UNIT_COUNT), 1];
        let launch =
            launch!(rowwise::gather_rows(platform), grid, UNIT_COUNT, [step, normalized], [gathered], [vector_count]);
        self.push(launch);

        let (size, pitch) = (matrix.output_count, get_pitch(matrix.output_count));
        let (rows, logits) = (self.get_rows(header::LOGIT_COUNT), self.get_floats("logits", 2 * row_count * pitch));
        let (method, destination) =
            (self.choose_method(matrix, &rows, None, false), Destination::new(logits.clone(), 1, size));
        self.plan_product("head", method, (&rows, &gathered), matrix, &destination, Element::F32, 0);
        let bias_offset = self.get_bias("head", &head.projection.bias);
        if bias_offset > 0 || head.scale != 1.0 || head.soft_cap.is_some() {
            let config =
                LogitConfig { platform, has_bias: bias_offset > 0, scale: head.scale, soft_cap: head.soft_cap };
            let (grid, constants) = ([row_count, size.div_ceil(UNIT_COUNT), 1], &self.resources.constants);
            let launch = launch!(
                rowwise::scale_logits(config),
                grid,
                UNIT_COUNT,
                [constants],
                [logits],
                [size, pitch, bias_offset]
            );
            self.push(launch);
        }
        let unit_count = self.get_max_unit_count();
        let tokens = self.get_tokens();
        self.push(launch!(
            sampling::sample(SampleConfig { platform, unit_count }),
            [row_count, 1, 1],
            unit_count,
            [step, tokens],
            [logits, self.resources.results],
            [size, pitch, row_count * pitch],
        ));
    }
}
