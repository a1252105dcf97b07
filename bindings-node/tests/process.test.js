// The package's effects on its process: the event loop, workers, memory, signals and exit.
"use strict";

const assert = require("node:assert/strict");
const { once } = require("node:events");
const fs = require("node:fs");
const { createServer } = require("node:http");
const path = require("node:path");
const { test } = require("node:test");
const { Worker } = require("node:worker_threads");
const metainfer = require("metainfer");
const { call, run } = require("../lib/task.js");
const { ENDLESS, HELLO, LONG, ROOT, TINY, loadEngine, makeTempDir, matchError, runNode, spawnServer, waitUntil } =
  require("./support.js");

const COMMAND = path.join(ROOT, require("metainfer/package.json").bin.metainfer);
const PRELUDE = `
  const { Engine } = require(${JSON.stringify(require.resolve("metainfer"))});
  const { TINY, LONG, HELLO, ENDLESS } = ${JSON.stringify({ TINY, LONG, HELLO, ENDLESS })};`;
const buildScript = (body) => `${PRELUDE} (async () => { ${body} })();`;
const countThreads = () => (process.platform === "linux" ? fs.readdirSync("/proc/self/task").length : 0);

test("import gives the same names and the same classes as require", async () => {
  const imported = await import("metainfer");
  assert.ok(Object.keys(metainfer).length > 20);
  for (const [name, value] of Object.entries(metainfer)) assert.equal(imported[name], value, name);
});

test("the event loop runs while a load is blocked, and can abort it", async (t) => {
  // This hub never responds, and receives the request only if the event loop is not blocked.
  const stop = new AbortController();
  const hub = createServer(() => stop.abort());
  await once(hub.listen(0, "127.0.0.1"), "listening");
  t.after(() => hub.close().closeAllConnections());
  const options = { hubEndpoint: `http://127.0.0.1:${hub.address().port}`, hubCache: makeTempDir(), offline: false };
  const loading = metainfer.Engine.load("some/model", { ...options, signal: stop.signal });
  await assert.rejects(loading, matchError(metainfer.AbortError, "cancelled", 499));
});

test("the event loop runs between any two chunks, even with a backlog", async (t) => {
  const engine = await loadEngine(t);
  const stream = engine.stream(HELLO, { maxTokens: 50, ignoreEos: true });
  await stream.next();
  await waitUntil(() => engine.stats().running === 0);
  let [chunks, turns] = [0, 0];
  for await (const _ of stream) {
    assert.equal(turns, chunks++);
    setImmediate(() => turns++);
  }
  assert.ok(chunks > 10);
});

test("concurrent requests leave libuv's pool free", async () => {
  const body = `
    const engine = await Engine.load(LONG, { threads: 1, maxBatch: 32 });
    const drain = async (stream) => { for await (const _ of stream); };
    const requests = Array.from({ length: 16 }, () => [engine.chat(HELLO, ENDLESS), drain(engine.stream(HELLO, ENDLESS))]);
    const ended = Promise.allSettled(requests.flat());
    while (engine.stats().running < 32) await require("node:fs/promises").stat(".");
    await require("node:fs/promises").stat(".");
    console.log(engine.stats().running);
    await engine.close();
    await ended;`;
  assert.equal(await runNode(["-e", buildScript(body)], { env: { ...process.env, UV_THREADPOOL_SIZE: "1" } }), "32");
});

test("an idle engine and an unread stream let the process exit, and an awaited completion does not", async () => {
  const body = `
    globalThis.engine = await Engine.load(LONG);
    globalThis.unread = engine.stream(HELLO, ENDLESS);
    await unread.next();
    console.log((await engine.chat(HELLO, { maxTokens: 40, ignoreEos: true })).tokens.length);`;
  assert.equal(await runNode(["-e", buildScript(body)]), "40");
});

test("a server keeps the process alive, even when nothing refers to it", async (t) => {
  const body = `console.log((await (await Engine.load(TINY)).serve({ port: 0 })).url); setTimeout(gc);`;
  const { url } = await spawnServer(t, ["--expose-gc", "-e", buildScript(body)]);
  for (let attempt = 0; attempt < 5; attempt++) assert.equal((await fetch(`${url}/v1/health`)).status, 200);
});

test("worker threads each run an engine, and may be terminated in the middle of a stream", async (t) => {
  const body = `
    const engine = await Engine.load(LONG, { threads: 1, device: "cpu" });
    const first = await engine.chat(HELLO, { ...ENDLESS, maxTokens: 8 });
    let sent = false;
    for await (const _ of engine.stream(HELLO, ENDLESS)) {
      if (!sent) require("node:worker_threads").parentPort.postMessage(first.tokens);
      sent = true;
    }`;
  const engine = await loadEngine(t, LONG);
  const expected = (await engine.chat(HELLO, { ...ENDLESS, maxTokens: 8 })).tokens;
  const work = async () => {
    const worker = new Worker(buildScript(body), { eval: true });
    const [tokens] = await once(worker, "message");
    await worker.terminate();
    assert.deepEqual(tokens, expected);
  };
  await work();
  const before = countThreads();
  await Promise.all([work(), work(), work(), work()]);
  await waitUntil(() => countThreads() <= before);
  assert.deepEqual((await engine.chat(HELLO, { ...ENDLESS, maxTokens: 8 })).tokens, expected);
});

test("a panic becomes an exception, on this thread or another", async () => {
  const panic = matchError(metainfer.InternalError, "panic", 500);
  assert.throws(() => call("test.panic", []), panic);
  await assert.rejects(run("test.panic", []), panic);
});

test("repeated load and close leaks no memory", async (t) => {
  // The engines stay referenced, so only closing can free their memory.
  const body = `
    const kept = [];
    async function cycles(count, close) {
      const before = process.memoryUsage.rss();
      while (count--) {
        kept.push(await Engine.load(TINY, { precision: "f32", device: "cpu", threads: 1 }));
        await kept.at(-1).complete(Array(1000).fill(65), { maxTokens: 1 });
        if (close) await kept.at(-1).close();
        gc();
      }
      return process.memoryUsage.rss() - before;
    }
    await cycles(10, true);
    console.log(await cycles(50, true), await cycles(25, false));`;
  const [closed, open] = (await runNode(["--expose-gc", "-e", buildScript(body)])).split(" ").map(Number);
  t.diagnostic(`50 closed engines left ${closed} bytes, and 25 open ones hold ${open}`);
  assert.ok(closed < open / 10);
});

test("the error for a missing addon names it and has a hint", async () => {
  const copy = makeTempDir();
  fs.cpSync(path.join(ROOT, "bindings-node", "lib"), path.join(copy, "lib"), { recursive: true });
  const message = new RegExp(`no working addon for ${process.platform}-${process.arch}: .* is missing. Install`);
  await assert.rejects(runNode([path.join(copy, "lib", "index.js")]), { stderr: message });
});

test("the command runs, with its own exit status", async () => {
  assert.equal(await runNode([COMMAND, "--version"]), `metainfer ${require("metainfer/package.json").version}`);
  const completion = await runNode([COMMAND, "chat", TINY, "你好", "--max-tokens", "3", "--json"]);
  assert.equal(typeof JSON.parse(completion).text, "string");
  await assert.rejects(runNode([COMMAND, "serve"]), { code: 2 });
});

test("the command's server stops cleanly on Ctrl-C and on SIGTERM", async (t) => {
  for (const signal of ["SIGINT", "SIGTERM"]) {
    const { child, url } = await spawnServer(t, [COMMAND, "serve", TINY, "--port", "0"]);
    assert.equal((await fetch(`${url}/v1/health`)).status, 200);
    child.kill(signal);
    assert.deepEqual(await once(child, "exit"), [0, null]);
  }
});
