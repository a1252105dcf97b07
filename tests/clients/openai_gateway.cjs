// Drives a gateway with the official client, at OPENAI_BASE_URL with OPENAI_API_KEY.
// Behind it is the scripted forecaster of tests/gateway/scripts.rs. It is CommonJS so that NODE_PATH finds the client.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { OpenAI } = require("openai");

const client = new OpenAI({ maxRetries: 0 });
const model = "mother";
const parameters = { type: "object", properties: { city: { type: "string" } } };

/** @type {(text: string) => string} */
const forecast = (text) => ({ 北京: "sunny", Oslo: "wet" })[JSON.parse(text).city];

test("chat streams, and the client's own loop runs the tools", async () => {
  const messages = [{ role: "user", content: "hi" }];
  let text = "";
  for await (const chunk of await client.chat.completions.create({ model, messages, stream: true })) {
    text += chunk.choices[0].delta.content ?? "";
  }
  assert.equal(text, "你好, world");

  const tools = [{ type: "function", function: { name: "weather", description: "", parameters, function: forecast } }];
  const runner = client.chat.completions.runTools({ model, messages, tools, stream: true });
  assert.equal(await runner.finalContent(), "It is sunny and wet.");
});

test("responses completes a streamed tool call round trip", async () => {
  const tools = [{ type: "function", name: "weather", parameters, strict: false }];
  const input = [{ role: "user", content: "Weather?" }];
  const { output } = await client.responses.stream({ model, input, tools }).finalResponse();
  const results = output
    .filter((item) => item.type === "function_call")
    .map((call) => ({ type: "function_call_output", call_id: call.call_id, output: forecast(call.arguments) }));
  const response = await client.responses.create({ model, input: [...input, ...output, ...results], tools });
  assert.equal(response.output_text, "It is sunny and wet.");
});

test("errors are thrown as SDK errors", async () => {
  await assert.rejects(client.responses.create({ model, input: "overflow" }), { code: "context_length_exceeded" });
  await assert.rejects(client.responses.stream({ model, input: "die" }).finalResponse(), OpenAI.APIError);
  await assert.rejects(new OpenAI({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
});
