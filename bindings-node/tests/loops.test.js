"use strict";

const assert = require("node:assert/strict");
const { once } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const { test } = require("node:test");
const metainfer = require("metainfer");
const { RECIPE, RECORDING, TINY, assertDeclared, createWorkspaces, makeTempDir, matchError } = require("./support.js");

const { AbortError, InvalidRequestError, LearningError, learn, learnState, learnStep, verify, tune } = metainfer;
const VERIFY_OPTIONS = { reference: RECORDING, engine: { threads: 1, device: "cpu" } };
const LEARN_OPTIONS = { ...VERIFY_OPTIONS, again: true, watchIntervalSeconds: 0.05 };
const WRONG_RECIPE = RECIPE.replace('pairing = "halves"', 'pairing = "interleaved"');

/** Wraps roles so that each records its last argument. */
function recordArguments(functions) {
  const lastArguments = {};
  const keep = (name) => (brief) => functions[name]((lastArguments[name] = { ...brief, signal: undefined }));
  return [Object.fromEntries(Object.keys(functions).map((name) => [name, keep(name)])), lastArguments];
}

/** The declared type of a role's argument. */
const getArgumentType = (roles, name) => `${roles}["${name}"] extends api.Role<infer Argument, any> | undefined ? Argument : never`;

test("the gates pass the built-in engine, and report each finished gate", async () => {
  const finished = [];
  const onProgress = ({ event, data }) => event === "finished" && finished.push(data);
  const report = await verify(TINY, { ...VERIFY_OPTIONS, onProgress });
  assert.equal(report.passed, true);
  assert.deepEqual(finished, report.gates);
  assertDeclared({ Report: report });
});

test("recording a reference without transformers is a LearningError", async () => {
  const recording = metainfer.recordReference(TINY, path.join(makeTempDir(), "out.json"), { python: makeTempDir() });
  await assert.rejects(recording, (error) => error instanceof LearningError && /python/i.test(error.message));
});

test("role callbacks fail, retry and win a race, which aborts a peer's role", async () => {
  const [mine, peer] = await createWorkspaces("mine", "peer");
  let began;
  const waiting = new Promise((resolve) => (began = resolve));
  const never = ({ signal }) => new Promise(() => began(signal));
  const peerResult = learn(peer, TINY, { ...LEARN_OPTIONS, roles: { implement: never } });
  const peerSignal = await Promise.race([waiting, peerResult]);

  const [roles, lastArguments] = recordArguments({
    implement: async ({ round }) => ({ recipe: round.number < 3 ? WRONG_RECIPE : RECIPE, account: "从笔记得出" }),
    review: () => ({ agrees: true, why: "it is the shipped recipe" }),
    consolidate: async () => "旋转按两半配对",
    analyze: () => ({ rootCause: "旋转方式不对" }),
  });
  const events = new Set();
  const result = await learn(mine, TINY, { ...LEARN_OPTIONS, roles, onProgress: ({ event }) => events.add(event) });

  assert.deepEqual([result.outcome, result.winner, result.rounds], ["won", "mine", 4]);
  assert.deepEqual([(await peerResult).outcome, peerSignal.aborted], ["lost", true]);
  assert.ok(events.has("gate") && events.has("claimed"), [...events].join());
  assert.ok((await mine.issues()).some((issue) => issue.rootCause.includes("旋转方式不对")));
  assert.equal((await mine.notes({ query: "旋转按两半配对" })).length > 0, true);
  const briefs = Object.keys(roles).map((name) => [getArgumentType("LearnRoles", name), lastArguments[name]]);
  assertDeclared({ LearnEnding: result, Status: await mine.status(), ...Object.fromEntries(briefs) });
});

test("a role that throws pauses the loop, and an abort stops one that waits", async () => {
  const [workspace] = await createWorkspaces("1");
  class Thrower {
    #error = new Error("no ideas");
    implement() {
      throw this.#error;
    }
  }
  const failed = matchError(LearningError, "role_failed", 500, /it threw \w*Error/);
  const thrown = learn(workspace, TINY, { ...LEARN_OPTIONS, roles: new Thrower() });
  await assert.rejects(thrown, (error) => failed(error) && error.cause.message === "no ideas");

  const stop = new AbortController();
  const implement = ({ signal }) => {
    stop.abort();
    return once(signal, "abort");
  };
  const stopped = learn(workspace, TINY, { ...LEARN_OPTIONS, roles: { implement }, signal: stop.signal });
  await assert.rejects(stopped, matchError(AbortError, "cancelled", 499));

  const misspelled = learn(workspace, TINY, { ...LEARN_OPTIONS, roles: { implement, reveiw: () => null } });
  await assert.rejects(misspelled, matchError(InvalidRequestError, "invalid_argument", 400, /reveiw/));
});

test("the settings of a proposer callback are benchmarked", async () => {
  const [workspace] = await createWorkspaces("1");
  const workload = path.join(makeTempDir(), "workload.jsonl");
  fs.writeFileSync(workload, JSON.stringify({ prompt: "Once upon a time", max_tokens: 4 }));
  const [roles, lastArguments] = recordArguments({
    propose: () => ({ direction: "a smaller chunk", settings: { prefill_chunk: 16 } }),
    review: () => null,
  });
  const result = await tune(workspace, TINY, { engine: VERIFY_OPTIONS.engine, workload, rounds: 1, roles });
  const [{ direction, settings, kpi }] = result.history;
  assert.deepEqual([result.end, direction, settings.prefill_chunk], ["rounds", "a smaller chunk", 16]);
  assert.ok(kpi.throughputTokS > 0);
  const briefs = Object.keys(lastArguments).map((name) => [getArgumentType("TuneRoles", name), lastArguments[name]]);
  assertDeclared({ TuneEnding: result, ...Object.fromEntries(briefs) });
});

test("the state of learnStep round-trips through JSON", () => {
  const replies = {
    pull: { type: "open", knowledge: "a commit" },
    attempt: { type: "passed", seconds: 2 },
    claim: { type: "won", machine: "mine" },
    finish: { type: "finished" },
  };
  const steps = [learnStep(learnState("model", { entryReason: "coverage_fail" }), { type: "start" })];
  while (!steps.at(-1).finished) {
    const { state, actions } = JSON.parse(JSON.stringify(steps.at(-1)));
    steps.push(learnStep(state, replies[actions.at(-1).type], { caps: { rounds: 5 } }));
  }
  const attempts = steps.flatMap((step) => step.actions).filter((action) => action.type === "attempt");
  assert.deepEqual(attempts.map(({ round }) => round.phase), ["attempt_with_opensource", "verify_without_opensource"]);
  assert.equal(steps.at(-1).state.target_model, "model");
  assert.throws(() => learnStep(steps[0].state, replies.claim), matchError(InvalidRequestError, "unexpected_event", 400));
  assertDeclared({ "LearnStep[]": steps });
});

test("tuneStep advances on a measured gain", () => {
  const baseline = { throughputTokS: 100, ttftMs: 10, tpotMs: 10 };
  const measured = { baseline, candidate: { ...baseline, throughputTokS: 150 }, gain: 0.5, shown: true };
  const events = [
    { type: "start" },
    { type: "established", kpi: baseline },
    { type: "pulled", knowledge: "a commit" },
    { type: "tried", direction: "more threads", settings: { threads: 2 }, measured },
  ];
  const steps = [];
  for (const event of events) steps.push(metainfer.tuneStep(steps.at(-1)?.state ?? metainfer.tuneState("model"), event));
  const { decision } = steps.at(-1).actions.find((action) => action.type === "log");
  assert.deepEqual([decision.verdict, decision.kpi.throughputTokS], ["ADVANCE", 150]);
  assertDeclared({ "TuneStep[]": steps, "TuneEvent[]": events });
});
