//! The types that the bindings declare, under their released names. Each is listed after those that it refers to.

use metainfer_cli::options as shared;
use metainfer_cloud::{nomad as cloud_nomad, provider, up};
use metainfer_knowledge as library;
use metainfer_learning::{evolution, gates as verification, sandbox, setup, tuning};
use schemars::JsonSchema;
use serde_json::{Value, json};

use crate::machine::WithSummary;
use crate::schema::{Export, Schemas};
use crate::*;

// Pairs of hand-written base types, for Python and for TypeScript.
const CANCELLABLE: [&str; 2] = ["", "Cancellable"];
const WATCHED: [&str; 2] = ["Watched", "Watchable"];
const SPEND: [&str; 2] = ["Spend", "Spend"];
const BRIEF: [&str; 2] = ["_Brief", ""];

/// Each entry is `Type`, optionally followed by `as ("PythonName", "TypeScriptName")` and by `: BASES`.
macro_rules! export {
    ($schemas:ident.$add:ident, $is_input:literal; $($type:ty $(as $names:tt)? $(: $bases:expr)?,)+) => {$(
        let name = <$type>::schema_name();
        let (python, typescript) = *[(&name[..], &name[..]) $(, $names)?].last().unwrap();
        let (schema, bases) = ($schemas.$add::<$type>(), *[[""; 2] $(, $bases)?].last().unwrap());
        let names = [python.into(), typescript.into()];
        $schemas.exports.push(Export { schema, is_input: $is_input, names, bases });
    )+};
}

pub fn collect_schemas() -> Schemas {
    let mut schemas = Schemas::new();
    export! { schemas.add_input, true;
        sandbox::Sandbox, library::Severity, library::race::RaceKind as ("", "RaceKind"), tuning::Goal as ("", "Goal"),
        options::StoreOptions, options::HubOptions, options::FetchOptions: WATCHED, options::EngineOptions,
        options::WorkspaceChoice as ("_WorkspaceChoice", "WorkspaceChoice"), engine::LoadOptions: WATCHED,
        gpu::GpuSelection as ("", "WhatIf"), gpu::PlanOptions: CANCELLABLE, gpu::GpuReportOptions,
        generation::RequestOptions: CANCELLABLE,
        shared::ServerOverrides as ("ServerOptions", "ServerOptions"): CANCELLABLE, gateway::GatewayOptions,
        remote::ClientOptions as ("", "ClientOptions"): CANCELLABLE,
        shared::RefreshOverrides as ("RefreshOptions", "RefreshOptions"): CANCELLABLE,
        knowledge::GitOptions as ("", "GitOptions"): CANCELLABLE, knowledge::NewNote,
        knowledge::PublishOptions as ("", "PublishOptions"): CANCELLABLE,
        race::RaceOptions, race::ClaimOptions: CANCELLABLE,
        gates::VerificationOptions as ("_VerificationOptions", "JudgeOptions"): WATCHED,
        gates::GateOptions, gates::RecordOptions, loops::LoopOptions as ("_LoopOptions", "LoopOptions"),
        loops::Spend, loops::Text as ("Text", ""): SPEND, learn::Implementation as ("Implementation", ""): SPEND,
        learn::Review as ("Review", ""): SPEND, learn::Analysis as ("Analysis", ""): SPEND,
        tune::Proposal as ("Proposal", ""): SPEND, shared::LimitOverrides as ("Caps", "Caps"),
        learn::LearnOptions: ["_LearnRoles", "WithRoles<LearnRoles>"],
        tune::TuneOptions: ["_TuneRoles", "WithRoles<TuneRoles>"], steps::LearnEvent, steps::TuneEvent,
        machine::UpOptions, tunnel::TunnelOptions: CANCELLABLE, nomad::NomadOptions: CANCELLABLE,
        nomad::GoOptions as ("GoOptions", ""): WATCHED, nomad::TargetMachine as ("", "Place"),
    }
    export! { schemas.add_output, false;
        runtime::job::Progress: ["_PrintsText", ""], metainfer_engine::ModelInfo, metainfer_engine::EngineStats,
        metainfer_engine::Alternative, metainfer_engine::Token, metainfer_engine::Usage,
        metainfer_engine::Finish, metainfer_engine::Chunk, metainfer_engine::Completion,
        server::ResponseHead as ("_Head", ""), server::Address as ("_Address", ""), metainfer_server::Switched,
        metainfer_engine::BenchReport, metainfer_engine::PerplexityReport,
        gpu::MemoryPlan, gpu::Tier, gpu::GpuMemory as ("CardMemory", "CardMemory"), gpu::Gpu as ("Card", "Card"),
        gpu::Gpus, library::InitReport, knowledge::WorkspaceInfo as ("_WorkspaceInfo", ""), library::SyncReport,
        knowledge::Published, library::Note, library::Issue, library::Check as ("Diagnosis", "Diagnosis"),
        library::Scripts, knowledge::Coverage, library::race::Target, library::race::Victory, race::Verdict,
        library::race::Revocation, tuning::Status as ("TuningStatus", "TuningStatus"),
        setup::Status as ("Status", "Status"), verification::Check, verification::GateResult, verification::Report,
        gates::Recording, evolution::Phase as ("", "Phase"), evolution::Outcome as ("", "Outcome"), evolution::Round,
        learn::LearnBrief: BRIEF, learn::Work, evolution::Ending as ("LearnEnding", "LearnEnding"),
        evolution::Decision as ("LearnDecision", "LearnDecision"), steps::LearnAction, steps::LearnStep,
        tuning::Kpi, tune::Build, tuning::Decision as ("TuneDecision", "TuneDecision"), tune::TuneBrief: BRIEF,
        tuning::Ending as ("TuneEnding", "TuneEnding"), steps::TuneAction, steps::TuneStep,
        metainfer_download::FetchedFile, metainfer_download::Fetched,
        WithSummary<up::Receipt> as ("UpReceipt", "UpReceipt"), tunnel::TunnelState, provider::Instance,
        WithSummary<cloud_nomad::Report> as ("NomadReport", "NomadReport"),
    }
    refine_library_fields(&mut schemas);
    schemas
}

/// The schema of a `PathBuf` is that of a string, and the schema of a `Value` has no fields.
fn refine_library_fields(schemas: &mut Schemas) {
    let receipt = schemas.add_output::<WithSummary<up::Receipt>>();
    for (schema, fields) in [
        (schemas.add_input::<metainfer_engine::EngineOverrides>(), &["draft_model", "packed_cache"][..]),
        (schemas.add_output::<metainfer_engine::ModelInfo>(), &["path"]),
        (schemas.add_output::<metainfer_download::Fetched>(), &["path"]),
        (schemas.add_output::<setup::Status>(), &["workspace"]),
        (schemas.add_output::<tuning::Status>(), &["server"]),
        (schemas.add_output::<tuning::Ending>(), &["server"]),
        (receipt.clone(), &["dir", "key_file", "log_file"]),
    ] {
        fields.iter().for_each(|field| schemas.get_field_mut(&schema, field)["format"] = "path".into());
    }
    *schemas.get_field_mut(&receipt, "gpu") = schemas.add_output::<Option<ReceiptGpu>>();
    *schemas.get_field_mut(&receipt, "tier") = schemas.add_output::<ReceiptTier>();
}

#[derive(JsonSchema)]
#[allow(dead_code, reason = "only its schema is used")]
struct ReceiptGpu {
    name: String,
    memory_gb: f64,
    count: usize,
    driver: Option<String>,
    cuda: Option<String>,
}

#[derive(JsonSchema)]
#[allow(dead_code, reason = "only its schema is used")]
struct ReceiptTier {
    size_tier: String,
    quantization: Option<String>,
    max_batch: Option<usize>,
    max_seq: Option<usize>,
}

/// What a [`job::Progress`] may hold. The loops' events have their own `data`.
pub fn list_progress_schemas(schemas: &mut Schemas) -> Vec<Value> {
    let data = [
        schemas.add_output::<library::tuned::winners::Tuned>(),
        schemas.add_output::<metainfer_download::Progress>(),
        schemas.add_output::<up::Progress>(),
        schemas.add_output::<verification::GateResult>(),
    ];
    let others = json!({"type": "object", "properties": {"data": {"anyOf": data}}});
    vec![schemas.add_output::<evolution::Progress>(), schemas.add_output::<tuning::Progress>(), others]
}

pub fn list_role_call_schemas(schemas: &mut Schemas) -> Vec<Value> {
    vec![schemas.add_output::<learn::LearnCall>(), schemas.add_output::<tune::TuneCall>()]
}
