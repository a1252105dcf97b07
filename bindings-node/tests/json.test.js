"use strict";

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { decode, encode } = require("../lib/json.js");
const { getShapes } = require("../lib/shapes.js");

test("a BigInt reaches the core as a number with every digit", () => {
  const encoded = encode({ messages: [{ input: { id: -(10n ** 20n) - 123n, text: "7" } }], seed: 7n });
  assert.equal(encoded, '{"messages":[{"input":{"id":-100000000000000000123,"text":"7"}}],"seed":7}');
});

test("only the keys of declared structs are renamed", () => {
  const data = { myKey: { my_key: 1 } };
  const options = { maxSpend: 1, engine: { s3: { keyId: "id" } }, settings: data, undeclared: data };
  const expected = { max_spend: 1, engine: { s3: { key_id: "id" } }, settings: data, undeclared: data };
  assert.deepEqual(JSON.parse(encode(options, getShapes("tune").input)), expected);
  const json = JSON.stringify({ victory: { model_type: "llama", evidence: data } });
  assert.deepEqual(decode(json, getShapes("race.claim").output), { victory: { modelType: "llama", evidence: data } });
});
