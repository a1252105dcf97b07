//! The model runner: the interface through which the worker and the draft model proposer run a decoder.

use metainfer_compute::{ComputeError, Decoder, Logits, RowSampling, SampledRow, Segment};

/// What a step runs on: a [`Decoder`], whose methods these are, or a fake in tests.
pub(crate) trait ModelRunner: Send + 'static {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<(), ComputeError>;
    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), ComputeError>;

    /// `None` if the model returns logits for the host to sample.
    fn get_device_sampler(&mut self) -> Option<&mut dyn DeviceSampler> {
        None
    }
}

/// Asynchronous steps that return only tokens and log-probabilities. At most two may be uncollected.
pub(crate) trait DeviceSampler {
    fn submit(&mut self, segments: &[Segment<'_>], rows: &[RowSampling<'_>]) -> Result<(), ComputeError>;
    fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<(), ComputeError>;
    fn discard_pending(&mut self);
}

impl ModelRunner for Decoder {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<(), ComputeError> {
        Decoder::run(self, segments, receive)
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), ComputeError> {
        Decoder::copy_state(self, from, to)
    }

    fn get_device_sampler(&mut self) -> Option<&mut dyn DeviceSampler> {
        if self.samples_on_device() { Some(self) } else { None }
    }
}

impl DeviceSampler for Decoder {
    fn submit(&mut self, segments: &[Segment<'_>], rows: &[RowSampling<'_>]) -> Result<(), ComputeError> {
        Decoder::submit(self, segments, rows)
    }

    fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<(), ComputeError> {
        Decoder::collect(self, receive)
    }

    fn discard_pending(&mut self) {
        Decoder::discard_pending(self);
    }
}
