// The three ways to run one of the core's operations: `call` synchronously, `run` as a promise and `stream` item by item.
"use strict";

const { setImmediate: nextTurn } = require("node:timers/promises");
const errors = require("./errors.js");
const { encode, decode } = require("./json.js");
const native = require("./native.js");
const { Roles } = require("./roles.js");
const { PROGRESS, ROLE_CALL, getShapes } = require("./shapes.js");

/** @import { NativeEvent } from "./native.js" */
/** @typedef {{ value: any, handle?: object | undefined }} Result an operation's decoded result, and the handle that it created */

/** @type {WeakMap<object, object>} */
const handles = new WeakMap();

/** @type {Record<string, typeof errors.MetaInferError>} */
const ERROR_CLASSES = {
  invalid_request: errors.InvalidRequestError,
  model: errors.ModelError,
  upstream: errors.UpstreamError,
  busy: errors.BusyError,
  closed: errors.ClosedError,
  cancelled: errors.AbortError,
  knowledge: errors.KnowledgeError,
  learning: errors.LearningError,
  cloud: errors.CloudError,
  internal: errors.InternalError,
};

/**
 * @param {{ kind: string, message: string, code: string, status: number }} error
 * @param {unknown} [cause]
 */
function toError(error, cause) {
  return new (ERROR_CLASSES[error.kind] ?? errors.MetaInferError)(error, cause === undefined ? undefined : { cause });
}

/** A handle to an object in the core, such as an engine. */
class Resource {
  /** @param {Result} result */
  constructor(result) {
    if (!result?.handle) throw new TypeError(`${new.target.name} has no public constructor; use its async factory`);
    handles.set(this, result.handle);
  }

  /** @returns {boolean} */
  get closed() {
    return call("is_closed", [this]);
  }

  async close() {
    await run("close", [this]);
  }

  [Symbol.asyncDispose]() {
    return this.close();
  }
}

/** A resource that listens on an address or connects to one. */
class Addressed extends Resource {
  /** @param {Result} result */
  constructor(result) {
    super(result);
    const { url, host, port } = /** @type {{ url: string, host: string, port: number }} */ (result.value);
    this.url = url;
    this.host = host;
    this.port = port;
  }
}

/**
 * Passes an operation's resources and arguments to `send`, in the form that the addon takes.
 * @template T
 * @param {string} operation
 * @param {object[]} resources
 * @param {any} options
 * @param {(operation: string, handles: unknown[], json: string) => T} send
 */
function sendArguments(operation, resources, options, send) {
  const { workspace, ...rest } = options;
  const [all, values] = handles.has(workspace) ? [[...resources, workspace], rest] : [resources, options];
  try {
    return send(operation, all.map((resource) => handles.get(resource)), encode(values, getShapes(operation).input));
  } catch (cause) {
    const message = `the arguments cannot be converted: ${/** @type {Error} */ (cause).message}`;
    throw toError({ kind: "invalid_request", code: "invalid_argument", status: 400, message }, cause);
  }
}

/**
 * @param {string} operation
 * @param {object[]} resources
 * @param {object} [options]
 */
function call(operation, resources, options) {
  const event = sendArguments(operation, resources, { ...options }, native.call);
  if (event.kind === "failed") throw toError(JSON.parse(event.json));
  return decode(event.json, getShapes(operation).output);
}

/** @param {AbortSignal | undefined} signal */
function throwIfAborted(signal) {
  if (!signal?.aborted) return;
  throw toError({ kind: "cancelled", code: "cancelled", status: 499, message: "the call was aborted" }, signal.reason);
}

/**
 * Only this wait keeps the process alive.
 * @param {import("./native.js").NativeTask} task
 * @returns {Promise<NativeEvent>}
 */
async function waitForEvent(task) {
  for (;;) {
    const event = task.poll();
    // Without a turn of the loop, a long run of ready items would starve timers and sockets.
    if (event) return nextTurn(event);
    const woken = await new Promise((resolve) => {
      task.listen(() => resolve(null));
      // The wake may have come before there was a listener.
      const late = task.poll();
      if (late) resolve(late);
    }).finally(() => task.listen(null));
    const found = woken ?? task.poll();
    if (found) return found;
  }
}

/**
 * Yields the items, and returns the result. Leaving early cancels the task, and waits until it has ended.
 * @param {string} operation
 * @param {object[]} resources
 * @param {any} options
 * @param {import("./shapes.js").Shape} itemShape
 * @returns {AsyncGenerator<any, Result>}
 */
async function* readEvents(operation, resources, { signal, roles: functions, ...options }, itemShape) {
  throwIfAborted(signal);
  const roles = functions ? new Roles(functions) : undefined;
  const values = roles ? { ...options, roles: roles.names } : options;
  /** @type {import("./native.js").NativeTask | undefined} */
  let task;
  const cancel = () => task?.cancel();
  // First, so that nothing has started if `signal` is not an AbortSignal.
  signal?.addEventListener("abort", cancel);
  let ended = false;
  try {
    task = sendArguments(operation, resources, values, (...sent) => new native.Task(...sent));
    for (;;) {
      const event = await waitForEvent(task);
      ended = isLast(event);
      const { kind, json, handle } = event;
      if (kind === "done") return { value: decode(json, getShapes(operation).output), handle };
      if (kind === "failed") {
        const error = JSON.parse(json);
        throw toError(error, error.kind === "cancelled" ? signal?.reason : roles?.failure);
      }
      if (kind === "role_call") roles?.invoke(task, decode(json, ROLE_CALL));
      else yield decode(json, itemShape);
    }
  } finally {
    signal?.removeEventListener("abort", cancel);
    if (!ended) cancel();
    roles?.abandon();
    if (task) while (!ended) ended = isLast(await waitForEvent(task));
  }
}

/** @param {NativeEvent} event */
const isLast = (event) => event.kind === "done" || event.kind === "failed";

/**
 * @param {string} operation
 * @param {object[]} resources
 * @param {any} [options] the operation's arguments, with `signal`, `onProgress` and `roles`
 * @returns {Promise<Result>}
 */
async function runToResult(operation, resources, options) {
  const { onProgress, ...rest } = { ...options };
  const items = readEvents(operation, resources, rest, PROGRESS);
  let step = await items.next();
  while (!step.done) {
    try {
      await onProgress?.(step.value);
    } catch (error) {
      await items.throw(error);
    }
    step = await items.next();
  }
  return step.value;
}

/** @type {(...task: Parameters<typeof runToResult>) => Promise<any>} */
const run = async (...task) => (await runToResult(...task)).value;

/**
 * @param {string} operation
 * @param {object[]} resources
 * @param {any} options
 * @returns {AsyncGenerator<any, void>}
 */
async function* stream(operation, resources, options) {
  for await (const item of readEvents(operation, resources, options, getShapes(operation).output)) {
    // Buffered items are discarded after an abort.
    throwIfAborted(options.signal);
    yield item;
  }
}

module.exports = { Addressed, Resource, call, runToResult, run, stream };
