import type { Cancellable, Data } from "./common.js";
import type {
  BenchReport, Chunk, Completion, EngineOptions, EngineStats, GpuReportOptions, Gpus, LoadOptions, MemoryPlan,
  ModelInfo, PerplexityReport, PlanOptions, RequestOptions, ServerOptions, Tier, WhatIf,
} from "./generated.js";
import { Resource } from "./resource.js";

export type Precision = Exclude<EngineOptions["precision"], "auto" | undefined>;

export interface Message {
  role: string;
  content?: string | readonly { type: "text"; text: string }[] | null;
  [key: string]: unknown;
}

export type TokenIds = readonly number[] | Uint32Array;

export interface Reply {
  status: number;
  headers: Record<string, string>;
  /** The JSON in one piece, or server-sent events as they come. Leaving it early cancels the request. */
  body: AsyncIterable<string>;
}

export class Engine extends Resource {
  private constructor();
  /** Loads a directory, a Hugging Face id or a store's URL. */
  static load(model: string, options?: LoadOptions): Promise<Engine>;
  /** The memory that the model would need. It downloads no weights. */
  static plan(model: string, options?: PlanOptions): Promise<MemoryPlan>;
  info(): ModelInfo;
  stats(): EngineStats;
  chat(messages: readonly Message[], options?: RequestOptions): Promise<Completion>;
  complete(prompt: string | TokenIds, options?: RequestOptions): Promise<Completion>;
  /** Starts when first read. Leaving the loop cancels the request. */
  stream(input: readonly Message[] | string | TokenIds, options?: RequestOptions): AsyncGenerator<Chunk, void>;
  tokenize(text: string, options?: Cancellable): Promise<number[]>;
  detokenize(tokens: TokenIds, options?: Cancellable): Promise<string>;
  /** Handles an OpenAI request body as the server would, errors included. The default path is chat's. */
  respond(body?: string | Uint8Array | ArrayBuffer | Data, options?: { path?: string } & Cancellable): Promise<Reply>;
  /** Starts the whole HTTP server on other threads. */
  serve(options?: ServerOptions): Promise<Server>;
  bench(options?: { prompt?: number; generate?: number; concurrency?: number } & Cancellable): Promise<BenchReport>;
  perplexity(text: string, options?: { context?: number; chunks?: number } & Cancellable): Promise<PerplexityReport>;
}

/** Keeps the process alive until it or its engine is closed. */
export class Server extends Resource {
  protected constructor();
  readonly url: string;
  readonly host: string;
  readonly port: number;
  /** Resolves once it has stopped. */
  waitClosed(options?: Cancellable): Promise<void>;
}

export function detectGpus(options?: WhatIf & Cancellable): Promise<Gpus>;
export function chooseTier(options: { memoryMib: number }): Tier;
/** The document of `tune-inference.json`, with that file's keys. */
export function gpuReport(options?: GpuReportOptions): Promise<Data>;
