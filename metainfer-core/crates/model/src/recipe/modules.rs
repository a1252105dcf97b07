//! Binds a recipe's norms and projections to the checkpoint's tensors.

use metainfer_compute::{Norm, Projection, WeightRef};

use super::format::{self, Fused, FusedPart};
use super::scope::Scope;
use super::tensors::TensorUsage;
use super::value::Value;
use super::{RecipeError, Result};

/// Binds the weights of the layer of `scope`, or those outside the layers.
pub(super) struct WeightBinder<'a> {
    pub scope: Scope<'a>,
    pub usage: TensorUsage<'a>,
    /// Prepended to every tensor name.
    pub prefix: String,
    pub hidden: usize,
}

/// How a projection is stored. Its own options override those of its block.
#[derive(Clone, Copy)]
pub(super) struct ProjectionLayout<'a> {
    pub bias: &'a Option<Value<bool>>,
    pub transposed: &'a Option<Value<bool>>,
}

/// A projection that reads a block's input.
pub(super) struct InputProjection<'a> {
    pub part: FusedPart,
    pub unfused: &'a Option<format::Projection>,
    pub output_size: usize,
}

impl WeightBinder<'_> {
    /// Binds the tensor `{module}.{suffix}`, which must have `shape`.
    pub fn bind_tensor(&mut self, module: &str, suffix: &str, shape: &[usize]) -> Result<WeightRef> {
        self.bind_parameter(&format!("{module}.{suffix}"), shape)
    }

    /// Like [`Self::bind_tensor`], for a full tensor name.
    pub fn bind_parameter(&mut self, name: &str, shape: &[usize]) -> Result<WeightRef> {
        self.usage.take(&self.expand_tensor_name(name), shape).map(WeightRef::from_name)
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.usage.find(&self.expand_tensor_name(name)).is_some()
    }

    /// The shape of a module's weight, if the checkpoint has it.
    pub fn get_weight_shape(&self, module: &str) -> Option<&[usize]> {
        self.usage.find(&self.expand_tensor_name(&format!("{module}.weight"))).map(|(_, shape)| shape)
    }

    fn expand_tensor_name(&self, name: &str) -> String {
        let name = format!("{}{name}", self.prefix);
        match self.scope.layer {
            Some(layer) => name.replace("{layer}", &layer.to_string()),
            None => name,
        }
    }

    /// A norm of the residual stream's width.
    pub fn bind_hidden_norm(&mut self, spec: &Option<format::Norm>) -> Result<Option<Norm>> {
        self.bind_optional_norm(spec, self.hidden)
    }

    pub fn bind_optional_norm(&mut self, spec: &Option<format::Norm>, width: usize) -> Result<Option<Norm>> {
        spec.as_ref().map_or(Ok(None), |spec| self.bind_norm(spec, &[width], &[]))
    }

    /// A norm whose tensors have `default_shape` or one of `alternative_shapes`.
    pub fn bind_norm(
        &mut self,
        spec: &format::Norm,
        default_shape: &[usize],
        alternative_shapes: &[&[usize]],
    ) -> Result<Option<Norm>> {
        let scope = self.scope;
        let Some(name) = scope.eval_nullable(&spec.name)? else { return Ok(None) };
        let (own, shared) = (&spec.options, &scope.recipe.norm);
        let stored_shape = self.get_weight_shape(&name);
        let shape = alternative_shapes.iter().copied().find(|&shape| stored_shape == Some(shape));
        let shape = shape.unwrap_or(default_shape);

        let kind = scope.eval_inherited(&own.kind, &shared.kind)?;
        let kind = kind.ok_or_else(|| RecipeError::Invalid(format!("the norm `{name}` has no `kind`")))?;
        let epsilon = match (scope.eval_optional(&own.epsilon)?, &shared.epsilon) {
            (Some(own), _) => own,
            (None, Some(shared)) => scope.eval_required(shared)?,
            (None, None) => return Err(RecipeError::Invalid(format!("the norm `{name}` has no `epsilon`"))),
        };
        if epsilon < 0.0 {
            return Err(RecipeError::Config(format!("the epsilon of `{name}` is {epsilon}, and cannot be negative")));
        }
        let has_weight = scope.eval_inherited(&own.weight, &shared.weight)?.unwrap_or(true);
        let has_bias = scope.eval_inherited(&own.bias, &shared.bias)?.unwrap_or(false);
        Ok(Some(Norm {
            kind,
            epsilon: epsilon as f32,
            weight: has_weight.then(|| self.bind_tensor(&name, "weight", shape)).transpose()?,
            weight_offset: scope.eval_inherited(&own.weight_offset, &shared.weight_offset)?.unwrap_or(0.0) as f32,
            bias: has_bias.then(|| self.bind_tensor(&name, "bias", shape)).transpose()?,
        }))
    }

    /// The projection from `input_size` back to the residual stream.
    pub fn bind_output(
        &mut self,
        spec: &format::Projection,
        shared: ProjectionLayout,
        input_size: usize,
    ) -> Result<Projection> {
        self.bind_projection(&self.scope.eval_required(&spec.name)?, spec.into(), shared, [self.hidden, input_size])
    }

    /// An unfused projection from the residual stream to `output_size`.
    pub fn bind_input(
        &mut self,
        spec: &format::Projection,
        shared: ProjectionLayout,
        output_size: usize,
    ) -> Result<Projection> {
        self.bind_projection(&self.scope.eval_required(&spec.name)?, spec.into(), shared, [output_size, self.hidden])
    }

    /// Like [`Self::bind_input`], but `None` if the name is null.
    pub fn bind_optional_input(
        &mut self,
        spec: &format::Projection,
        shared: ProjectionLayout,
        output_size: usize,
    ) -> Result<Option<Projection>> {
        self.scope.eval_nullable(&spec.name)?.map(|_| self.bind_input(spec, shared, output_size)).transpose()
    }

    /// A block's input projections, each from its own tensor or sliced from the fused one.
    pub fn bind_inputs<const N: usize>(
        &mut self,
        inputs: [InputProjection<'_>; N],
        fused: &Option<Fused>,
        shared: ProjectionLayout,
    ) -> Result<[Option<Projection>; N]> {
        let mut projections = [const { None }; N];
        for (input, slot) in inputs.iter().zip(&mut projections) {
            if let Some(spec) = input.unfused {
                *slot = self.bind_optional_input(spec, shared, input.output_size)?;
            }
        }
        let Some(fused) = fused else { return Ok(projections) };
        let Some(name) = self.scope.eval_nullable(&fused.name)? else { return Ok(projections) };

        let create_part_error =
            || RecipeError::Invalid(format!("`{name}` has a part that is listed twice or belongs to another block"));
        let slots = fused.parts.iter().map(|&part| inputs.iter().position(|input| input.part == part));
        let slots: Vec<usize> = slots.collect::<Option<_>>().ok_or_else(create_part_error)?;
        let total_size = slots.iter().fold(0, |total_size, &slot| inputs[slot].output_size.saturating_add(total_size));
        let own = ProjectionLayout { bias: &fused.bias, transposed: &fused.transposed };
        let fused_projection = self.bind_projection(&name, own, shared, [total_size, self.hidden])?;

        let groups = self.scope.eval_optional(&fused.groups)?.unwrap_or(1);
        let mut offset = 0;
        for slot in slots {
            let output_size = inputs[slot].output_size;
            if !output_size.is_multiple_of(groups) {
                let reason = format!("{output_size} outputs of `{name}` cannot be split into {groups} groups");
                return Err(RecipeError::Config(reason));
            }
            let (group_size, stride) = (output_size / groups, total_size / groups);
            let rows = (0..groups).map(|group| group * stride + offset).map(|first| first..first + group_size);
            let slice_rows = |tensor: &WeightRef| WeightRef { rows: Some(rows.clone().collect()), ..tensor.clone() };
            let (weight, bias) = (slice_rows(&fused_projection.weight), fused_projection.bias.as_ref().map(slice_rows));
            if projections[slot].replace(Projection { weight, bias }).is_some() {
                return Err(create_part_error());
            }
            offset += group_size;
        }
        Ok(projections)
    }

    fn bind_projection(
        &mut self,
        name: &str,
        own: ProjectionLayout,
        shared: ProjectionLayout,
        [output_size, input_size]: [usize; 2],
    ) -> Result<Projection> {
        let transposed = self.scope.eval_inherited(own.transposed, shared.transposed)?.unwrap_or(false);
        let has_bias = self.scope.eval_inherited(own.bias, shared.bias)?.unwrap_or(false);
        // A quantized matrix is always exposed as `[outputs, inputs]`, and its all-zero bias is hidden. The decoder
        // knows which tensors are quantized, and rejects any other with a wrong shape or a missing bias.
        let quantized = self.scope.config.quantization().is_some();
        let is_row_major = !transposed || quantized && self.get_weight_shape(name) == Some(&[output_size, input_size]);
        let shape = if is_row_major { [output_size, input_size] } else { [input_size, output_size] };
        let weight = WeightRef { transposed, ..self.bind_tensor(name, "weight", &shape)? };
        let bias = match has_bias.then(|| self.bind_tensor(name, "bias", &[output_size])) {
            Some(Err(RecipeError::MissingTensor(_))) if quantized => {
                Some(WeightRef::from_name(format!("{}bias", weight.tensor.trim_end_matches("weight"))))
            }
            result => result.transpose()?,
        };
        Ok(Projection { weight, bias })
    }
}

impl<'a> From<&'a format::Projection> for ProjectionLayout<'a> {
    fn from(spec: &'a format::Projection) -> Self {
        Self { bias: &spec.options.bias, transposed: &spec.options.transposed }
    }
}
