// The shapes of the core's arguments and results, which determine the keys that are converted to or from camelCase.
"use strict";

/**
 * An object describes a struct, or a list of structs, whose keys are converted. It maps each field that contains further
 * structs to their shape. `null`, or a field that is not listed, describes data that is passed unchanged.
 * @typedef {{ [field: string]: Shape } | null} Shape
 */

/**
 * An operation that is not listed takes and returns a struct with no structs inside it.
 * @type {(operation: string) => { input: Shape, output: Shape }}
 */
exports.getShapes = (operation) => exports.OPERATIONS[operation] ?? { input: {}, output: {} };

// Generated from the Rust types by metainfer-host's `codegen` module. Do not edit below this line.

/** @type {Shape} */
exports.PROGRESS = {"data":{"round":{},"checks":{},"data":{"round":{},"checks":{}},"kpi":{}}};

/** @type {Shape} */
exports.ROLE_CALL = {"brief":{"round":{},"target":{},"baseline":{},"history":{"kpi":{}}},"work":{},"report":{"gates":{"checks":{}}},"candidate":{}};

/** @type {Record<string, { input: Shape, output: Shape }>} */
exports.OPERATIONS = {
  "close": { input: {}, output: null },
  "is_closed": { input: {}, output: null },
  "test.panic": { input: {}, output: null },
  "engine.load": { input: {"cos":{},"s3":{}}, output: {} },
  "engine.tokenize": { input: {}, output: null },
  "engine.detokenize": { input: {}, output: null },
  "engine.chat": { input: {}, output: {"tokens":{"top":{}},"prompt_logprobs":{"top":{}},"finish":{"usage":{}}} },
  "engine.complete": { input: {}, output: {"tokens":{"top":{}},"prompt_logprobs":{"top":{}},"finish":{"usage":{}}} },
  "engine.stream": { input: {}, output: {"tokens":{"top":{}},"prompt_logprobs":{"top":{}},"finish":{"usage":{}}} },
  "server.wait": { input: {}, output: null },
  "gateway.health": { input: {}, output: null },
  "client.health": { input: {}, output: null },
  "client.chat": { input: {}, output: null },
  "client.stream": { input: {}, output: null },
  "endpoint.refresh": { input: {}, output: null },
  "gpu.detect": { input: {}, output: {"cards":{"memory":{}},"tier":{}} },
  "gpu.report": { input: {"cos":{},"s3":{}}, output: null },
  "engine.plan": { input: {"cos":{},"s3":{}}, output: {} },
  "workspace.publish": { input: {"notes":{}}, output: {} },
  "workspace.read": { input: {}, output: null },
  "workspace.list": { input: {}, output: null },
  "workspace.issues": { input: {}, output: {"notes":{}} },
  "workspace.status": { input: {}, output: {"fleet":{},"victories":{},"tuning":{"fleet":{}}} },
  "workspace.approve_scripts": { input: {}, output: null },
  "workspace.coverage": { input: {"cos":{},"s3":{}}, output: {} },
  "race.new": { input: {"cos":{},"s3":{}}, output: {} },
  "race.claim": { input: {}, output: {"victory":{}} },
  "gates.run": { input: {"engine":{"cos":{},"s3":{}}}, output: {"gates":{"checks":{}}} },
  "reference.record": { input: {"cos":{},"s3":{}}, output: {} },
  "learn": { input: {"engine":{"cos":{},"s3":{}},"caps":{}}, output: {} },
  "tune": { input: {"engine":{"cos":{},"s3":{}}}, output: {"baseline_kpi":{},"history":{"kpi":{}}} },
  "learn.state": { input: {}, output: null },
  "learn.step": { input: {"event":{},"caps":{}}, output: {"actions":{"round":{},"decision":{}}} },
  "tune.state": { input: {}, output: null },
  "tune.step": { input: {"event":{"kpi":{},"measured":{"baseline":{},"candidate":{}}}}, output: {"actions":{"decision":{"kpi":{}}}} },
  "fetch": { input: {"cos":{},"s3":{}}, output: {"files":{}} },
  "up": { input: {"cos":{},"s3":{}}, output: {"gpu":{},"tier":{}} },
  "down": { input: {}, output: null },
  "nomad.open": { input: {"cos":{},"s3":{}}, output: null },
  "nomad.run": { input: {}, output: null },
  "nomad.keep": { input: {}, output: null },
  "nomad.go": { input: {}, output: {"instances":{}} },
  "nomad.off": { input: {}, output: {"instances":{}} },
  "nomad.report": { input: {}, output: {"instances":{}} },
  "nomad.dry_run": { input: {}, output: null },
};
