"use strict";

const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { test } = require("node:test");
const {
  ENDLESS, HELLO, LONG, TINY, assertDeclared, collect, loadEngine, makeTempDir, matchError, runNode, waitUntil,
  waitUntilIdle,
} = require("./support.js");
const { AbortError, Client, ClosedError, Gateway, InvalidRequestError, ModelError, UpstreamError, refreshEndpoint } = require("metainfer");

const CHAT_BODY = { messages: HELLO, max_tokens: 12, temperature: 0, ignore_eos: true };
const ENDLESS_BODY = { ...CHAT_BODY, max_tokens: ENDLESS.maxTokens };

function writeConfig(text) {
  const file = path.join(makeTempDir(), "网关.toml");
  fs.writeFileSync(file, `listen = "127.0.0.1:0"\n${text}`);
  return file;
}

const model = (name, directory) => `[models.${name}]\npath = '${directory}'\nthreads = 1\n`;

test("a gateway switches models directly and through a client", async (t) => {
  const file = writeConfig(`default_model = "tiny"\n${model("tiny", TINY)}${model("other", TINY)}${model("gone", "/no/such")}`);
  const gateway = await Gateway.start(file, { apiKey: "sesame" });
  t.after(() => gateway.close());
  assert.deepEqual(gateway.models, ["tiny", "other", "gone"]);
  const switched = await gateway.switch(" Other ");
  assert.deepEqual([switched.model, switched.noop], ["other", false]);
  await assert.rejects(gateway.switch("wombat"), matchError(ModelError, "model_not_found", 404, /tiny, other/));
  await assert.rejects(gateway.switch("gone"), matchError(ModelError, "switch_failed", 500));

  const client = await Client.open(`${gateway.url}/v1`, { apiKey: "sesame" });
  const health = await client.health();
  assert.deepEqual(health, gateway.health());
  assert.deepEqual([health.ready, health.model.name, typeof health.server_id], [true, "other", "string"]);
  assertDeclared({ "Switched[]": [switched, await client.switch("tiny")] });
  assert.equal((await client.chat(CHAT_BODY)).model, "tiny");
  await assert.rejects((await Client.open(gateway.url)).chat(CHAT_BODY), matchError(UpstreamError, "invalid_api_key", 401));
  await gateway.close();
  await assert.rejects(client.health(), matchError(UpstreamError, "upstream_unreachable", 502));
});

test("aborting a gateway's startup kills its child process", async () => {
  const command = ["sh", "-c", "echo $$ > draft; mv draft pid; exec sleep 120", "{port}"];
  const [file, controller] = [writeConfig(`[models.a]\ncommand = ${JSON.stringify(command)}`), new AbortController()];
  const [pid, starting] = [path.join(path.dirname(file), "pid"), Gateway.start(file, { signal: controller.signal })];
  await waitUntil(() => fs.existsSync(pid));
  controller.abort();
  await assert.rejects(starting, matchError(AbortError, "cancelled", 499));
  assert.throws(() => process.kill(Number(fs.readFileSync(pid, "utf8")), 0), { code: "ESRCH" });
});

test("a config error names the key and its line", async () => {
  const starting = Gateway.start(writeConfig('[models.a]\nulr = "http://127.0.0.1:1"'));
  await assert.rejects(starting, matchError(InvalidRequestError, "invalid_config", 400, /line 3.*ulr/));
});

test("a client streams OpenAI's chunks, and an abort or a close cancels", async (t) => {
  const engine = await loadEngine(t, LONG);
  const client = await Client.open((await engine.serve({ port: 0 })).url);
  const choices = (await collect(client.stream(CHAT_BODY))).map((chunk) => chunk.choices[0]);
  const { text } = await engine.chat(HELLO, { maxTokens: 12, temperature: 0, ignoreEos: true });
  assert.equal(choices.map(({ delta }) => delta.content ?? "").join(""), text);
  assert.equal(choices.at(-1).finish_reason, "length");

  const controller = new AbortController();
  const aborted = client.stream(ENDLESS_BODY, { signal: controller.signal });
  await aborted.next();
  controller.abort();
  await assert.rejects(collect(aborted), matchError(AbortError, "cancelled", 499));
  await waitUntilIdle(engine);

  const closed = client.stream(ENDLESS_BODY);
  await closed.next();
  await client.close();
  await assert.rejects(collect(closed), matchError(ClosedError, "closed", 503));
  await waitUntilIdle(engine);
});

test("the endpoint file is refreshed and read by a client, and an idle client lets the process exit", async (t) => {
  const server = await (await loadEngine(t)).serve({ port: 0, apiKey: "sesame", maxOutputTokens: 3 });
  const options = { port: ` ${server.port}`, file: path.join(makeTempDir(), "端点.json"), apiKey: "sesame" };
  assert.equal((await refreshEndpoint("127.0.0.1", options)).written, false);
  const done = await refreshEndpoint("127.0.0.1", { ...options, confirm: "刷新推理端点" });
  assert.deepEqual([done.written, done.endpoint_url], [true, server.url]);

  const program = `require("metainfer").Client.fromEndpointFile(process.argv[1])
    .then((client) => (globalThis.kept = client).chat(${JSON.stringify(CHAT_BODY)}))
    .then((reply) => console.log(String(reply.usage.completion_tokens)))`;
  assert.equal(await runNode(["-e", program, options.file]), "3");
  const wrong = refreshEndpoint("127.0.0.1", { ...options, apiKey: "wrong" });
  await assert.rejects(wrong, matchError(UpstreamError, "invalid_api_key", 401, /刷新失败/));
});

test("a schema is enforced, and its keys keep their spelling", async (t) => {
  const properties = { isWombat: { type: "boolean" } };
  const jsonSchema = { type: "object", properties, required: ["isWombat"], additionalProperties: false };
  const { text } = await (await loadEngine(t, LONG)).chat(HELLO, { jsonSchema, temperature: 0, maxTokens: 200 });
  assert.deepEqual(Object.keys(JSON.parse(text)), ["isWombat"]);
});
