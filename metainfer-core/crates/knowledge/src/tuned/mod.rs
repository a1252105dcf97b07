//! Tuned engine settings as stored in the knowledge repository. Serving reads them, and the tuning loop writes them.

pub mod kpi;
pub mod settings;
pub mod weights;
pub mod winners;
