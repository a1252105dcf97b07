// Invokes the callbacks that implement a loop's roles.
"use strict";

const { encode } = require("./json.js");

const ROLE_NAMES = ["implement", "review", "consolidate", "analyze", "propose", "summarize"];
const POLL_INTERVAL_MS = 100;

class Roles {
  #functions;
  /** Stops waiting for the running callback, if any. */
  abandon = () => {};
  /** @type {unknown} what a callback threw */
  failure;

  /** @param {Record<string, any>} functions an object of functions, or an instance of a class */
  constructor(functions) {
    this.#functions = functions;
    // Includes its other functions, so that the core can reject a misspelled name.
    const own = Object.keys(functions).filter((name) => typeof functions[name] === "function");
    this.names = [...new Set([...ROLE_NAMES.filter((name) => functions[name]), ...own])];
  }

  /**
   * Replies exactly once, and never rejects. The loop does not wait for a callback whose result it no longer needs.
   * @param {import("./native.js").NativeTask} task
   * @param {{ role: string, brief: object }} call
   */
  async invoke(task, { role, brief, ...rest }) {
    this.abandon();
    const stop = new AbortController();
    const timer = setInterval(() => task.isReplyAwaited() || this.abandon(), POLL_INTERVAL_MS);
    const settle = () => {
      clearInterval(timer);
      this.abandon = () => {};
    };
    this.abandon = () => {
      settle();
      task.reject("its result is no longer needed");
      stop.abort();
    };
    try {
      const result = await this.#functions[role]({ ...brief, ...rest, signal: stop.signal });
      if (stop.signal.aborted) return;
      // A result is a struct with no structs inside it.
      task.reply(encode(result, {}));
    } catch (error) {
      if (stop.signal.aborted) return;
      this.failure = error;
      // The reason is stored, and an error's text could hold a secret.
      task.reject(`it threw ${error instanceof Error ? error.name : `a ${typeof error}`}`);
    }
    settle();
  }
}

module.exports = { Roles };
