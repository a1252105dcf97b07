//! Time per kernel, for `GpuOptions::profile_path`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::executor::Operation;

#[derive(Default)]
struct Total {
    step_count: usize,
    launch_count: usize,
    microseconds: f64,
}

/// Dropping it writes a line for each step size and label: both of those, then the totals, separated by tabs.
pub struct Profile {
    path: PathBuf,
    totals: BTreeMap<(usize, String), Total>,
}

impl Profile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, totals: BTreeMap::new() }
    }

    pub fn record(&mut self, step_size: usize, operations: &[Operation], microseconds: &[f32]) {
        let mut durations = BTreeMap::<String, Vec<f32>>::new();
        for (operation, &duration) in operations.iter().zip(microseconds) {
            let name = operation.get_kernel().map_or("cublas", |kernel| kernel.name);
            durations.entry(format!("{name} {}", operation.role).trim_end().into()).or_default().push(duration);
        }
        for (label, durations) in durations {
            let total = self.totals.entry((step_size, label)).or_default();
            total.step_count += 1;
            total.launch_count += durations.len();
            total.microseconds += f64::from(durations.iter().sum::<f32>());
        }
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let lines = self.totals.iter().map(|((step_size, label), Total { step_count, launch_count, microseconds })| {
            format!("{step_size}\t{label}\t{step_count}\t{launch_count}\t{microseconds:.1}\n")
        });
        if let Err(error) = std::fs::write(&self.path, lines.collect::<String>()) {
            eprintln!("cannot write the GPU profile to {}: {error}", self.path.display());
        }
    }
}
