// Values are passed to the core as JSON. The API's own keys are camelCase here and snake_case there.
"use strict";

const { randomUUID } = require("node:crypto");

/** @import { Shape } from "./shapes.js" */

/** `JSON.stringify` cannot write a BigInt, so it passes as a string with this prefix. No user's string starts with it. */
const BIGINT_MARKER = randomUUID();
const MARKED_BIGINT = new RegExp(`"${BIGINT_MARKER}(-?\\d+)"`, "g");

/** @param {string} key */
const toSnakeCase = (key) => key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
/** @param {string} key */
const toCamelCase = (key) => key.replace(/_([a-z])/g, (_, letter) => letter.toUpperCase());

/**
 * Renames the keys of the structs in `value`, and leaves all other data unchanged.
 * @param {any} value
 * @param {Shape} shape
 * @param {(key: string) => string} rename
 * @returns {any}
 */
function renameKeys(value, shape, rename) {
  if (!shape) return value;
  if (Array.isArray(value)) return value.map((item) => renameKeys(item, shape, rename));
  if (Object.prototype.toString.call(value) !== "[object Object]") return value;
  const entries = Object.entries(value).map(([key, item]) => {
    const field = toSnakeCase(key);
    return [rename(key), Object.hasOwn(shape, field) ? renameKeys(item, shape[field], rename) : item];
  });
  return Object.fromEntries(entries);
}

/**
 * JSON would turn NaN into null, which means "absent", and a Map into an empty object. It would drop a function.
 * @param {string} key
 * @param {any} value
 */
function replaceValue(key, value) {
  if (typeof value === "function") throw new TypeError(`\`${key}\` is a function, and no option of that name takes one`);
  if (typeof value === "string") return value.toWellFormed();
  if (typeof value === "number") return Number.isFinite(value) ? value : String(value);
  if (typeof value === "bigint") return `${BIGINT_MARKER}${value}`;
  if (value instanceof Map) return Object.fromEntries(value);
  if (value instanceof Set || ArrayBuffer.isView(value)) return Array.from(/** @type {Set<unknown>} */ (value));
  return value;
}

/** @type {(value: unknown, shape?: Shape) => string} */
const encode = (value, shape = null) =>
  JSON.stringify(renameKeys(value ?? null, shape, toSnakeCase), replaceValue).replace(MARKED_BIGINT, "$1");
/** @type {(json: string, shape: Shape) => any} */
const decode = (json, shape) => renameKeys(JSON.parse(json), shape, toCamelCase);

module.exports = { encode, decode };
