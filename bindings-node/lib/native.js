// Loads the addon for this platform.
"use strict";

const path = require("node:path");

/**
 * @typedef {{ kind: "item" | "role_call" | "done" | "failed", json: string, handle?: object }} NativeEvent
 * @typedef {object} NativeTask
 * @property {() => NativeEvent | null} poll
 * @property {(listener: (() => void) | null) => void} listen
 * @property {(json: string) => void} reply
 * @property {(reason: string) => void} reject
 * @property {() => boolean} isReplyAwaited
 * @property {() => void} cancel
 * @typedef {object} Addon
 * @property {(operation: string, handles: unknown[], json: string) => NativeEvent} call
 * @property {new (operation: string, handles: unknown[], json: string) => NativeTask} Task
 * @property {(args: string[], selfCommand: string[]) => number} command
 */

/** @returns {Addon} */
function load() {
  const platform = `${process.platform}-${process.arch}`;
  const addon = path.join(__dirname, "..", "addons", `metainfer.${platform}.node`);
  try {
    return require(addon);
  } catch (cause) {
    const { code, message } = /** @type {NodeJS.ErrnoException} */ (cause);
    const reason = code === "MODULE_NOT_FOUND" ? `${addon} is missing` : message;
    const hint = "Install a release for this platform, or install from git with Rust on PATH and scripts allowed.";
    throw new Error(`metainfer has no working addon for ${platform}: ${reason}. ${hint}`, { cause });
  }
}

module.exports = load();
