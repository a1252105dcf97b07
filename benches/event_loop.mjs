// Measures the delay of Node's event loop while a model loads and generates, and the memory after many loads.
//
//     node benches/event_loop.mjs [MODEL] [LOADS]

import { monitorEventLoopDelay } from "node:perf_hooks";
import { setTimeout as sleep } from "node:timers/promises";
import { Engine } from "metainfer";

const [model = "HuggingFaceTB/SmolLM2-135M-Instruct", loads = "50"] = process.argv.slice(2);
const request = { maxTokens: 128, ignoreEos: true, temperature: 0 };
const load = () => Engine.load(model, { precision: "int8", workspace: false });

/**
 * Prints the gaps between the ticks of a 1 ms timer, that millisecond included.
 * @template T
 * @param {string} name
 * @param {() => Promise<T>} work
 */
async function measure(name, work) {
  const delay = monitorEventLoopDelay({ resolution: 1 });
  delay.enable();
  // A gap is recorded only between two ticks.
  await sleep(5);
  const result = await work();
  await sleep(5);
  delay.disable();
  const [p99, worst] = [delay.percentile(99), delay.max].map((time) => (time / 1e6).toFixed(1));
  console.log(`${name}: ${delay.count} ticks, 99th percentile ${p99} ms, worst ${worst} ms`);
  return result;
}

/** @type {(engine: Engine, content: string) => Promise<void>} */
const read = async (engine, content) => {
  for await (const chunk of engine.stream([{ role: "user", content }], request)) void chunk;
};

await measure("idle", () => sleep(2000));
const engine = await measure("loading", load);
await measure("one stream", () => read(engine, "Why is the sky blue?"));
await measure("a long prompt", () => read(engine, "The sky is blue. ".repeat(400)));
await measure("16 streams", () => Promise.all(Array.from({ length: 16 }, (_, n) => read(engine, `Count to ${n}.`))));
await measure("closing", () => engine.close());

const sizes = [];
for (let count = 0; count < Number(loads); count++) {
  const reloaded = await load();
  await reloaded.complete("Once", { maxTokens: 2 });
  await reloaded.close();
  sizes.push(Math.round(process.memoryUsage.rss() / 2 ** 20));
}
console.log(`resident MiB after each load and close: ${sizes.join(" ")}`);
