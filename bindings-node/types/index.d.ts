export * from "./cloud.js";
export * from "./common.js";
export * from "./engine.js";
export * from "./gateway.js";
export * from "./generated.js";
export * from "./knowledge.js";
export * from "./loops.js";
