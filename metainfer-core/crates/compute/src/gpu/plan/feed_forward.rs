//! Plans dense feed-forward blocks and mixtures of experts.

use super::layers::BranchOutput;
use super::product::{Destination, Groups, Partials, Rows};
use super::{Planner, get_pitch};
use crate::GpuFeature;
use crate::decoder::blocks::{Mlp, MoeBlock};
use crate::gpu::executor::Buffer;
use crate::gpu::kernels::experts::{GROUP_UNIT_COUNT, GroupConfig, RouteConfig, block};
use crate::gpu::kernels::linear::Epilogue;
use crate::gpu::kernels::step_layout::header;
use crate::gpu::kernels::{Element, UNIT_COUNT, launch};
use crate::gpu::loader::GpuLoader;

impl Planner<'_> {
    /// Returns what the down projection reads.
    fn plan_mlp_inner(&mut self, mlp: &Mlp<GpuLoader>, input: &Buffer) -> Buffer {
        let bias_offset = self.get_bias("gate_up", &mlp.gate_up.bias);
        let epilogue = Epilogue { activation: mlp.activation, is_gated: mlp.gated, has_bias: bias_offset > 0 };
        let rows = self.get_rows(header::ROW_COUNT);
        let inner = self.plan_activated("gate_up", (&rows, input), &mlp.gate_up.matrix, epilogue, bias_offset);
        let (inner, width) = ((inner, self.platform.activation), mlp.down.matrix.input_count);
        self.plan_norm_and_gate("normalized inner", inner, width, mlp.inner_norm.as_ref(), None)
    }

    pub(super) fn plan_mlp(&mut self, mlp: &Mlp<GpuLoader>, input: &Buffer) -> BranchOutput {
        let inner = self.plan_mlp_inner(mlp, input);
        let partials = self.plan_partials("down", "partials", &inner, &mlp.down);
        BranchOutput { partials, bias_offset: self.get_bias("down", &mlp.down.bias), routing_weights: None }
    }

    /// Returns each pair's expert, and the routing weights with their count for each token.
    fn plan_routing(&mut self, experts: &MoeBlock<GpuLoader>, input: &Buffer) -> (Buffer, (Buffer, usize)) {
        let (expert_count, row_count) = (experts.weights.gate_up.stack_size, self.shape.row_count);
        let logits = self.plan_partials("router", "partials", input, &experts.router);
        let shared_gate = experts.shared_gate.as_ref().filter(|_| experts.shared.is_some());
        let gate = shared_gate.map(|gate| self.plan_partials("shared_gate", "gate partials", input, gate));
        let router = experts.routing.as_ref();
        let biases_offset = self.get_constant(["router", "biases"], || {
            let biases = [experts.router.bias.as_ref(), router.map(|router| &router.bias)];
            let biases = biases.map(|bias| bias.cloned().unwrap_or_else(|| vec![0.0; expert_count]));
            let gate_bias = shared_gate.and_then(|gate| gate.bias.as_ref()).map_or(0.0, |bias| bias[0]);
            [&biases[0][..], &biases[1], &[gate_bias]].concat()
        });
        let config = RouteConfig {
            platform: self.platform,
            expert_count,
            active_count: experts.weights.top_k,
            partial_count: logits.count,
            is_sigmoid: router.is_some_and(|router| router.routing.sigmoid),
            has_selection_bias: router.is_some(),
            group_count: router.map_or(1, |router| router.routing.group_count),
            active_group_count: router.map_or(1, |router| router.routing.top_k_groups),
            is_normalized: router.map_or(experts.weights.normalize, |router| router.normalize),
            scale: router.map_or(1.0, |router| router.routing.scale),
            has_shared_expert: experts.shared.is_some(),
            shared_gate_partial_count: gate.as_ref().map_or(0, |gate| gate.count),
        };
        let choices = self.get_floats("expert choices", row_count * config.active_count);
        let weights = self.get_floats("routing weights", row_count * config.count_weights());
        let (step, constants) = (&self.resources.step, &self.resources.constants);
        let gates = gate.as_ref().map_or(constants, |gate| &gate.buffer);
        self.push(launch!(
            experts::route(config),
            [row_count, 1, 1],
            UNIT_COUNT,
            [step, logits.buffer, gates, constants],
            [choices, weights],
            [biases_offset],
        ));
        (choices, (weights, config.count_weights()))
    }

    /// Sorts the pairs by expert.
    fn plan_groups(&mut self, experts: &MoeBlock<GpuLoader>, choices: &Buffer) -> Rows {
        let (expert_count, active_count) = (experts.weights.gate_up.stack_size, experts.weights.top_k);
        let pair_count = self.shape.row_count * active_count;
        let block_rows = match (self.is_large(), self.selection.has(GpuFeature::TensorCoreLinear)) {
            (true, true) => 64,
            (false, true) if pair_count > 4 * expert_count => 16,
            _ => 8,
        };
        // Each expert has at most one block that is not full.
        let block_count = pair_count.min(pair_count / block_rows + expert_count);
        let table = self.get_floats("expert groups", block_count * block::SIZE + pair_count);
        self.push(launch!(
            experts::group_by_expert(GroupConfig { platform: self.platform, expert_count }),
            [1, 1, 1],
            GROUP_UNIT_COUNT,
            [self.resources.step, choices],
            [table],
            [active_count, block_rows, block_count],
        ));
        let groups = Some(Groups { block_rows, block_count, input_divisor: active_count });
        let table_offset = block_count * block::SIZE;
        Rows { table, table_offset, input_row_count: self.shape.row_count, count: pair_count, groups }
    }

    /// Each expert's result is a partial sum of the branch, which the next norm weights and adds.
    pub(super) fn plan_experts(&mut self, experts: &MoeBlock<GpuLoader>, input: &Buffer) -> BranchOutput {
        let (weights, pitch) = (&experts.weights, get_pitch(self.model.hidden_size));
        let (choices, routing_weights) = self.plan_routing(experts, input);
        let (pairs, tokens) = (self.plan_groups(experts, &choices), self.get_rows(header::ROW_COUNT));
        let shared =
            experts.shared.as_ref().map(|mlp| (mlp, self.choose_method(&mlp.down.matrix, &tokens, None, true)));
        let count = weights.top_k + shared.map_or(0, |(_, method)| method.get_split_count());
        let buffer = self.get_floats("expert partials", tokens.count * count * pitch);
        let mut destination = Destination { divisor: weights.top_k, ..Destination::new(buffer.clone(), count, pitch) };

        let epilogue = Epilogue { activation: weights.activation, is_gated: true, has_bias: false };
        let inner = self.plan_activated("experts_gate_up", (&pairs, input), &weights.gate_up, epilogue, 0);
        let groups = pairs.groups.map(|groups| Groups { input_divisor: 1, ..groups });
        let pairs = Rows { input_row_count: pairs.count, groups, ..pairs };
        let method = self.choose_method(&weights.down, &pairs, None, false);
        self.plan_product("experts_down", method, (&pairs, &inner), &weights.down, &destination, Element::F32, 0);

        let mut bias_offset = 0;
        if let Some((mlp, method)) = shared {
            let inner = self.plan_mlp_inner(mlp, input);
            (destination.offset, destination.divisor) = (weights.top_k * pitch, 1);
            self.plan_product("down", method, (&tokens, &inner), &mlp.down.matrix, &destination, Element::F32, 0);
            bias_offset = self.get_bias("down", &mlp.down.bias);
        }
        BranchOutput { partials: Partials { buffer, count }, bias_offset, routing_weights: Some(routing_weights) }
    }
}
