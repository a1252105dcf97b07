// The engine, its server and the GPUs.
"use strict";

const { isUtf8 } = require("node:buffer");
const { Readable } = require("node:stream");
const { Addressed, Resource, call, run, runToResult, stream } = require("./task.js");

/** @import * as api from "metainfer" */

class Engine extends Resource {
  /** @type {typeof api.Engine.load} */
  static async load(model, options) {
    return new Engine(await runToResult("engine.load", [], { ...options, model }));
  }

  /** @type {typeof api.Engine.plan} */
  static plan(model, options) {
    return run("engine.plan", [], { ...options, model });
  }

  /** @type {api.Engine["info"]} */
  info() {
    return call("engine.info", [this]);
  }

  /** @type {api.Engine["stats"]} */
  stats() {
    return call("engine.stats", [this]);
  }

  /** @type {api.Engine["chat"]} */
  chat(messages, options) {
    return run("engine.chat", [this], { ...options, messages });
  }

  /** @type {api.Engine["complete"]} */
  complete(prompt, options) {
    return run("engine.complete", [this], { ...options, prompt });
  }

  /** @type {api.Engine["stream"]} */
  stream(input, options) {
    const key = Array.isArray(input) && typeof input[0] !== "number" ? "messages" : "prompt";
    return stream("engine.stream", [this], { ...options, [key]: input });
  }

  /** @type {api.Engine["tokenize"]} */
  tokenize(text, options) {
    return run("engine.tokenize", [this], { ...options, text });
  }

  /** @type {api.Engine["detokenize"]} */
  detokenize(tokens, options) {
    return run("engine.detokenize", [this], { ...options, tokens });
  }

  /** @type {api.Engine["respond"]} */
  async respond(request, options) {
    const parts = stream("engine.respond", [this], { ...options, ...encodeBody(request) });
    const { status, headers, body } = (await parts.next()).value;
    if (body === null) return { status, headers, body: parts };
    await parts.return();
    return { status, headers, body: Readable.from([body]) };
  }

  /** @type {api.Engine["serve"]} */
  async serve(options) {
    return new Server(await runToResult("server.start", [this], options));
  }

  /** @type {api.Engine["bench"]} */
  bench(options) {
    return run("engine.bench", [this], options);
  }

  /** @type {api.Engine["perplexity"]} */
  perplexity(text, options) {
    return run("engine.perplexity", [this], { ...options, text });
  }
}

/** @param {unknown} body */
function encodeBody(body) {
  if (body instanceof ArrayBuffer) return encodeBody(new Uint8Array(body));
  if (!ArrayBuffer.isView(body)) return { body };
  const bytes = Buffer.from(body.buffer, body.byteOffset, body.byteLength);
  return isUtf8(bytes) ? { body: bytes.toString() } : { latin1: bytes.toString("latin1") };
}

class Server extends Addressed {
  /** @param {import("./task.js").Result} result */
  constructor(result) {
    super(result);
    // As Node's own servers do, it listens and keeps the process alive until it is closed.
    this.waitClosed().catch(() => {});
  }

  /** @type {api.Server["waitClosed"]} */
  async waitClosed(options) {
    await run("server.wait", [this], options);
  }
}

/** @type {typeof api.detectGpus} */
const detectGpus = (options) => run("gpu.detect", [], options);
/** @type {typeof api.chooseTier} */
const chooseTier = (options) => call("gpu.choose_tier", [], options);
/** @type {typeof api.gpuReport} */
const gpuReport = (options) => run("gpu.report", [], options);

module.exports = { Engine, Server, detectGpus, chooseTier, gpuReport };
