"use strict";

const assert = require("node:assert/strict");
const { getEventListeners } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const { json, text } = require("node:stream/consumers");
const { test } = require("node:test");
const metainfer = require("metainfer");
const {
  ENDLESS, HELLO, LONG, TINY, assertDeclared, collect, copyTinyModel, loadEngine, makeTempDir, matchError, waitUntil,
  waitUntilIdle,
} = require("./support.js");

const { AbortError, BusyError, ClosedError, Engine, InvalidRequestError, ModelError } = metainfer;
const GREEDY = { maxTokens: 12, temperature: 0, ignoreEos: true };
const matchInvalidArgument = (pattern) => matchError(InvalidRequestError, "invalid_argument", 400, pattern);
const getIds = (chunk) => chunk.tokens.map((token) => token.id);

test("streamed chunks concatenate to the completion, and results have their declared fields", async (t) => {
  const progress = [];
  const engine = await loadEngine(t, TINY, { precision: "f32", maxBatch: 3, onProgress: (step) => progress.push(step) });
  const completion = await engine.chat(HELLO, { ...GREEDY, logprobs: 2, promptLogprobs: true });
  const chunks = await collect(engine.stream(HELLO, GREEDY));

  assert.equal(chunks.map((chunk) => chunk.text).join(""), completion.text);
  assert.deepEqual(chunks.flatMap(getIds), getIds(completion));
  assert.deepEqual([completion.finish.reason, completion.finish.usage.completionTokens], ["length", 12]);
  assert.equal(completion.tokens[0].top[0].id, completion.tokens[0].id);
  assert.deepEqual([engine.info().precision, engine.info().maxBatch], ["f32", 3]);
  assert.ok(progress.some((step) => step.event === "weights"));
  assertDeclared({
    Completion: completion,
    "Chunk[]": chunks,
    "Progress[]": progress,
    ModelInfo: engine.info(),
    EngineStats: engine.stats(),
    BenchReport: await engine.bench({ prompt: 8, generate: 4 }),
  });
});

test("a prompt may be text or token ids, and tokenization round-trips", async (t) => {
  const engine = await loadEngine(t, TINY, { precision: "f32" });
  const tokens = await engine.tokenize("天空 is blue");
  assert.match(await engine.detokenize(tokens), /天空 is blue$/);
  const expected = getIds(await engine.complete("天空 is blue", GREEDY));
  assert.deepEqual(getIds(await engine.complete(Uint32Array.from(tokens), GREEDY)), expected);
  assert.deepEqual((await collect(engine.stream(tokens, GREEDY))).flatMap(getIds), expected);
  assert.deepEqual(await engine.tokenize("cut \ud83d"), await engine.tokenize("cut \ufffd"));
});

test("the user's own keys keep their spelling", async (t) => {
  const model = copyTinyModel({});
  fs.writeFileSync(path.join(model, "chat_template.jinja"), "{{ myVariable }}{{ messages[0].content }}");
  const engine = await loadEngine(t, model);
  const messages = [{ role: "user", content: [{ type: "text", text: "cd" }] }];
  const options = { ...GREEDY, promptLogprobs: true, templateVariables: { myVariable: "ab" } };
  const completion = await engine.chat(messages, { ...options, logitBias: new Map([[65, 100]]), seed: 7n });
  assert.equal(await engine.detokenize(completion.promptLogprobs.map((token) => token.id)), "abcd");
  assert.deepEqual(new Set(getIds(completion)), new Set([65]));
});

test("invalid input is an error with a class, a code and a status, and the engine stays usable", async (t) => {
  const engine = await loadEngine(t);
  const circular = { role: "user" };
  circular.content = circular;
  await assert.rejects(engine.chat(HELLO, { maxToken: 3 }), matchInvalidArgument(/max_token\b/));
  await assert.rejects(engine.chat(HELLO, { maxTokens: "3" }), matchInvalidArgument(/max_tokens/));
  await assert.rejects(engine.chat(HELLO, { temperature: NaN }), matchInvalidArgument(/temperature/));
  await assert.rejects(engine.chat([circular]), matchInvalidArgument(/circular/));
  await assert.rejects(engine.chat(), matchInvalidArgument(/messages/));
  await assert.rejects(
    collect(engine.stream("long ".repeat(2000))),
    matchError(InvalidRequestError, "context_length_exceeded", 400),
  );
  await assert.rejects(Engine.load(path.join(makeTempDir(), "none")), matchError(ModelError, "model_not_found", 404));
  await assert.rejects(Engine.load(copyTinyModel({ model_type: "novel" })), matchError(ModelError, "not_covered", 422));
  assert.throws(() => new Engine(TINY), TypeError);
  assert.equal((await engine.chat(HELLO, GREEDY)).tokens.length, 12);
});

test("an unknown option is rejected even if it is a function, and an API key is never quoted", async (t) => {
  const engine = await loadEngine(t);
  await assert.rejects(engine.chat(HELLO, { onprogress() {} }), matchInvalidArgument(/`onprogress` is a function/));
  await assert.rejects(engine.serve({ apiKey: 123456 }), matchInvalidArgument(/^\D+$/));
  await assert.rejects((await engine.serve({ port: 0 })).waitClosed({ wombat: 1 }), matchInvalidArgument(/wombat/));
  assertDeclared({ PerplexityReport: await engine.perplexity("word ".repeat(20), { context: 32 }) });
});

test("a full queue is a BusyError, and closing fails running requests", async (t) => {
  const engine = await loadEngine(t, LONG, { maxBatch: 1, maxQueue: 0 });
  const closed = matchError(ClosedError, "closed", 503);
  const running = assert.rejects(engine.chat(HELLO, ENDLESS), closed);
  await waitUntil(() => engine.stats().running === 1);
  await assert.rejects(engine.chat(HELLO), matchError(BusyError, "queue_full", 429));
  assert.equal(engine.closed, false);
  await engine[Symbol.asyncDispose]();
  await running;
  assert.equal(engine.closed, true);
  assert.throws(() => engine.stats(), closed);
  await assert.rejects(engine.chat(HELLO), closed);
});

test("an AbortSignal cancels a completion and a stream", async (t) => {
  const engine = await loadEngine(t, LONG);
  const aborted = matchError(AbortError, "cancelled", 499);
  const stop = new AbortController();
  const { signal } = stop;
  const completion = engine.chat(HELLO, { ...ENDLESS, signal });
  const stream = engine.stream(HELLO, { ...ENDLESS, signal });
  await stream.next();
  await waitUntil(() => engine.stats().running === 2);
  stop.abort("enough");
  await assert.rejects(completion, (error) => aborted(error) && error.cause === "enough");
  await assert.rejects(stream.next(), aborted);
  await waitUntilIdle(engine);
  assert.deepEqual(getEventListeners(signal, "abort"), []);
  await assert.rejects(engine.chat(HELLO, { signal }), aborted);
});

test("breaking out of a stream cancels it, and so does a progress callback that throws", async (t) => {
  const engine = await loadEngine(t, LONG);
  for await (const chunk of engine.stream(HELLO, ENDLESS)) {
    assert.deepEqual([chunk.finish, engine.stats().running], [null, 1]);
    break;
  }
  await waitUntilIdle(engine);
  const failure = new Error("the callback failed");
  await assert.rejects(Engine.load(TINY, { onProgress: () => Promise.reject(failure) }), (error) => error === failure);
});

test("respond returns a JSON body, server-sent events or an API error", async (t) => {
  const engine = await loadEngine(t, LONG, { precision: "f32" });
  const request = { messages: HELLO, max_tokens: 12, temperature: 0, ignore_eos: true };
  const expected = (await engine.chat(HELLO, GREEDY)).text;
  for (const body of [request, JSON.stringify(request), Buffer.from(JSON.stringify(request))]) {
    const reply = await engine.respond(body);
    assert.deepEqual([reply.status, reply.headers["content-type"]], [200, "application/json"]);
    assert.equal((await json(reply.body)).choices[0].message.content, expected);
  }

  const streamed = await engine.respond({ ...request, stream: true });
  assert.match(streamed.headers["content-type"], /^text\/event-stream/);
  const events = (await text(streamed.body)).trim().split("\n\n").map((event) => event.slice("data: ".length));
  assert.equal(events.pop(), "[DONE]");
  assert.equal(events.map((event) => JSON.parse(event).choices[0].delta.content ?? "").join(""), expected);

  for (const body of ["{", Buffer.from([0xff]), { messages: 3 }]) {
    const reply = await engine.respond(body);
    assert.deepEqual([reply.status, (await json(reply.body)).error.type], [400, "invalid_request_error"]);
  }
  assert.equal((await engine.respond(undefined, { path: "/v1/health" })).status, 200);

  const endless = await engine.respond({ ...request, max_tokens: ENDLESS.maxTokens, stream: true });
  await waitUntil(() => engine.stats().running === 1);
  await endless.body[Symbol.asyncIterator]().return();
  await waitUntilIdle(engine);
});

test("the server starts and stops in process", async (t) => {
  const engine = await loadEngine(t);
  const server = await engine.serve({ port: 0, apiKey: "secret" });
  const url = `http://${server.host}:${server.port}/v1/chat/completions`;
  const body = JSON.stringify({ messages: HELLO, max_tokens: 3, ignore_eos: true });
  const post = (key) => fetch(url, { method: "POST", body, headers: { authorization: `Bearer ${key}` } });
  assert.ok(url.startsWith(server.url));
  assert.equal((await post("wrong")).status, 401);
  assert.equal((await (await post("secret")).json()).usage.completion_tokens, 3);
  await assert.rejects(engine.serve({ port: server.port }), matchError(BusyError, "port_busy", 409));
  await Promise.all([server.waitClosed(), server.close()]);
  await assert.rejects(post("secret"), TypeError);
});

test("tiers and memory plans accept hypothetical GPUs", async () => {
  const tier = metainfer.chooseTier({ memoryMib: 24564 });
  const gpus = await metainfer.detectGpus({ memoryMib: [24564] });
  const plan = await Engine.plan(TINY, { memoryMib: 24564, maxBatch: 2 });
  assert.equal(tier.quantization, "int8");
  assert.deepEqual([gpus.tier, gpus.cards[0].memory.totalMib], [tier, 24564]);
  assert.deepEqual([plan.fits, plan.maxBatch], [true, 2]);
  assert.throws(() => metainfer.chooseTier({}), matchInvalidArgument(/memory_mib/));
  assertDeclared({ Tier: tier, "Gpus[]": [gpus, await metainfer.detectGpus()], MemoryPlan: plan });

  const write = makeTempDir();
  const report = await metainfer.gpuReport({ memoryMib: 24564, write });
  const file = fs.readdirSync(write, { recursive: true }).find((name) => name.endsWith("tune-inference.json"));
  assert.deepEqual(report, JSON.parse(fs.readFileSync(path.join(write, file), "utf8")));
});
