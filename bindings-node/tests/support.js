"use strict";

const assert = require("node:assert/strict");
const { execFile, spawn, spawnSync } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { promisify } = require("node:util");
const { Engine, MetaInferError, Workspace, init } = require("metainfer");

const ROOT = path.join(__dirname, "..", "..");
const FIXTURES = path.join(ROOT, "metainfer-core", "tests", "fixtures");
const TINY = path.join(FIXTURES, "models", "llama");
const RECORDING = path.join(FIXTURES, "recordings", "llama.json");
const RECIPE = fs.readFileSync(path.join(ROOT, "notebooks-cn/02_model_specifics/llama/recipes/llama.toml"), "utf8");
const HELLO = [{ role: "user", content: "你好, world" }];
const TIMEOUT_MS = 120_000;

const tempRoot = fs.mkdtempSync(path.join(os.tmpdir(), "metainfer 测试-"));
process.on("exit", () => fs.rmSync(tempRoot, { recursive: true, force: true, maxRetries: 3 }));
process.env.METAINFER_HOME = path.join(tempRoot, "home");
for (const name of ["METAINFER_WORKSPACE", "METAINFER_API_KEY", "PYTHON_PATH"]) delete process.env[name];

const makeTempDir = () => fs.mkdtempSync(path.join(tempRoot, "t"));

function copyTinyModel(config) {
  const model = makeTempDir();
  fs.cpSync(TINY, model, { recursive: true });
  const file = path.join(model, "config.json");
  fs.writeFileSync(file, JSON.stringify({ ...JSON.parse(fs.readFileSync(file, "utf8")), ...config }));
  return model;
}

/** With `ENDLESS`, this model generates for far longer than any test waits. */
const LONG = copyTinyModel({ max_position_embeddings: 1_000_000 });
const ENDLESS = { maxTokens: 900_000, ignoreEos: true, temperature: 0 };

async function loadEngine(t, model = TINY, options = {}) {
  const engine = await Engine.load(model, { device: "cpu", threads: 1, ...options });
  t.after(() => engine.close());
  return engine;
}

/** Workspaces that share a new repository. */
async function createWorkspaces(...machines) {
  const { remote } = await init(path.join(makeTempDir(), "knowledge.git"));
  return Promise.all(machines.map((machineId) => Workspace.join(remote, path.join(makeTempDir(), "w"), { machineId })));
}

async function collect(items) {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}

async function waitUntil(condition) {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `timed out waiting for ${condition}`);
    await sleep(5);
  }
}

const waitUntilIdle = (engine) => waitUntil(() => engine.stats().running + engine.stats().queued === 0);

/** For `assert.rejects` and `assert.throws`. */
const matchError = (Class, code, status, pattern = /./) => (error) => {
  assert.ok(error instanceof Class && error instanceof MetaInferError, error);
  assert.deepEqual([error.name, error.code, error.status], [Class.name, code, status], error.message);
  assert.match(error.message, pattern);
  return true;
};

/** Runs Node until it exits by itself, with status 0, and returns its stdout. */
async function runNode(args, options = {}) {
  const settings = { cwd: ROOT, timeout: TIMEOUT_MS, killSignal: "SIGKILL", ...options };
  return (await promisify(execFile)(process.execPath, args, settings)).stdout.trim();
}

/** Starts a Node program that prints its URL. */
async function spawnServer(t, args, env = {}) {
  const child = spawn(process.execPath, args, { cwd: ROOT, env: { ...process.env, ...env } });
  t.after(() => child.kill("SIGKILL"));
  let log = "";
  child.stderr.on("data", (text) => (log += text));
  for await (const line of readline.createInterface(child.stdout)) {
    const url = line.match(/http:\/\/[\d.]+:\d+/)?.[0];
    if (url) return { child, url };
  }
  throw new Error(`it printed no URL: ${log}`);
}

/** Type-checks real results as literals of their declared types, so a missing, extra or mistyped field fails. */
function assertDeclared(valuesByType) {
  const file = path.join(makeTempDir(), "results.ts");
  const types = JSON.stringify(path.join(ROOT, "bindings-node", "types", "index.js"));
  const lines = Object.entries(valuesByType).map(([type, value]) => `(${JSON.stringify(value)}) satisfies api.${type};`);
  fs.writeFileSync(file, [`import type * as api from ${types};`, ...lines].join("\n"));
  const args = [path.join(ROOT, "node_modules/.bin/tsc"), "--noEmit", "--strict", "--skipLibCheck", file];
  const tsc = spawnSync(process.execPath, args, { cwd: path.dirname(file), encoding: "utf8" });
  assert.equal(tsc.status, 0, tsc.stdout + tsc.stderr);
}

module.exports = {
  ROOT, TINY, LONG, RECORDING, RECIPE, HELLO, ENDLESS,
  makeTempDir, copyTinyModel, loadEngine, createWorkspaces, collect, waitUntil, waitUntilIdle,
  matchError, runNode, spawnServer, assertDeclared,
};
