// Compiled by tsc and never run: the source matches its declarations, valid uses compile, and invalid ones do not.

import * as api from "metainfer";
import { Engine, MetaInferError, Workspace, chooseTier, learn, learnState, learnStep, tune } from "metainfer";
import type * as source from "../lib/index.js";

/** A class's constructor is private in the declarations, so compare its statics and its instances. */
type Surface<Module> = { [Name in keyof Module]: Module[Name] extends { prototype: infer Instance } ? Members<Module[Name], Instance> : Module[Name] };
type Members<Class, Instance> = 0 extends 1 & Instance ? Class : [Omit<Class, "prototype">, Instance];
declare const declared: Surface<Omit<typeof api, "default" | "module.exports">>;
declare const written: Surface<Omit<typeof source, "default" | "module.exports">>;
written satisfies typeof declared;
declared satisfies typeof written;

await using engine = await Engine.load("model", { precision: "int8", onProgress: ({ text }) => console.log(text) });
const messages = [{ role: "user", content: "Hello" }];
const signal = AbortSignal.timeout(1000);
(await engine.chat(messages, { maxTokens: 64, temperature: 0 })).finish.usage.completionTokens satisfies number;
for await (const chunk of engine.stream(messages, { signal })) process.stdout.write(chunk.text);
chooseTier({ memoryMib: 24564 }).quantization satisfies string;

const workspace = await Workspace.join("remote", "directory", { machineId: "1" });
await learn(workspace, "model", { roles: { implement: async ({ known }) => ({ recipe: known[0] }) } });
await tune(workspace, "model", { roles: { propose: () => ({ direction: "less", settings: { threads: 1 } }) } });
learnStep(learnState("model"), { type: "open", knowledge: "commit" }).actions[0].round?.number satisfies number | undefined;
await engine.close().catch((error: unknown) => error instanceof MetaInferError && (error.status satisfies number));

// @ts-expect-error an engine is loaded
void new Engine();
// @ts-expect-error no such precision
await Engine.load("model", { precision: "int3" });
// @ts-expect-error options are camelCase
await engine.chat(messages, { max_tokens: 64 });
// @ts-expect-error only the last chunk has a finish
for await (const chunk of engine.stream("text")) console.log(chunk.finish.reason);
// @ts-expect-error a role returns an object
await learn(workspace, "model", { roles: { implement: () => "text" } });
// @ts-expect-error a failure has a cause
learnStep({}, { type: "failed" });
