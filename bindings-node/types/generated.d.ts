import type { Cancellable, Data, Watchable } from "./common.js";
import type { TokenIds } from "./engine.js";
import type { Workspace } from "./knowledge.js";
import type { LearnRoles, TuneRoles, WithRoles } from "./loops.js";

// Generated from the Rust types by metainfer-host's `codegen` module. Do not edit below this line.

/** The sandbox backend for agents and candidates. */
export type Sandbox = "auto" | "bubblewrap" | "landlock" | "off";

/** How much an issue matters. */
export type Severity = "minor" | "major" | "critical";

/** What the winner delivers. Each kind is a race of its own. */
export type RaceKind = "recipe" | "server";

/** What counts as better. */
export type Goal = "throughput" | "latency";

/** The address and credentials of an object store. */
export interface StoreOptions {
  endpoint?: string;
  region?: string;
  keyId?: string;
  secret?: string;
  sessionToken?: string;
}

/** How a Hugging Face id or an object store's URL is downloaded. */
export interface HubOptions {
  /** Uses only files that are already downloaded. */
  offline?: boolean;
  hubEndpoint?: string;
  hubToken?: string;
  hubCache?: string;
  /** The number of parallel connections. */
  connections?: number;
  cos?: StoreOptions;
  s3?: StoreOptions;
}

/** The options of an operation that may download a model. */
export interface FetchOptions extends HubOptions, Watchable {}

/** How to load and run a model. */
export interface EngineOptions extends HubOptions {
  /** The data type of the weights in memory. */
  precision?: "auto" | "f32" | "bf16" | "f16" | "int8" | "int4";
  /** The data type of the KV cache: f32, f16, or auto, which is f32 for f32 weights and otherwise f16.
   * f32 weights never get an f16 cache. */
  cachePrecision?: "auto" | "f32" | "bf16" | "f16" | "int8" | "int4";
  /** The compute device: `auto`, `cpu`, `cuda`, `cuda:N` or `wgpu`. */
  device?: string;
  /** Forces a set of CPU kernels, such as `avx2`. Defaults to the fastest that the CPU supports. */
  kernels?: string;
  /** The number of compute threads. Defaults to one per physical core that the process may use. */
  threads?: number;
  /** The KiB of weights that a CPU thread keeps in its cache in a step of many tokens. Outputs do not change. */
  tileKib?: number;
  /** The KiB of weights that a CPU thread reads at a time in a step of few tokens. Outputs do not change. */
  streamKib?: number;
  /** The tiling of matrix products on CUDA: `search`, `default`, or one tiling such as `4x1x3`.
   * Defaults to `METAINFER_GPU_TILING` if the environment is read, or else to timing the candidates at load. */
  gpuTiling?: string;
  /** The maximum number of running requests. Defaults to 16, or on a GPU to as many as fit at full length. */
  maxBatch?: number;
  /** The maximum length of a request in tokens, prompt and completion together, up to the model's limit.
   * Defaults to that limit, lowered to what the KV cache holds, and on a GPU to 32,768. */
  maxSeq?: number;
  /** The maximum number of requests queued beyond `maxBatch`. Further ones are rejected. */
  maxQueue?: number;
  /** The maximum number of tokens in one step. A smaller value lowers inter-token latency during prefill.
   * The default, 0, selects it by device: 256 on the CPU, 2,048 on CUDA and 512 on wgpu. */
  prefillChunk?: number;
  /** Tokens per page of the KV cache: a multiple of 16. Prefixes are reused in whole pages. */
  pageSize?: number;
  /** The size of the KV cache, whose memory is committed on first use. Defaults to enough for `maxBatch`
   * requests of `maxSeq` tokens, within half of the memory that the weights leave free.
   * Cached prefixes may fill an explicit size, but add only 64 MiB to what requests use of the default one.
   * On a GPU it is all allocated at load, and the default is that of `Engine.plan`. */
  cacheMib?: number;
  /** Enables prefix caching, so that a prefix shared with an earlier request is computed once. */
  prefixReuse?: boolean;
  /** The maximum number of draft tokens per request and step, up to 64; 0 disables speculative decoding.
   * Drafts come from n-gram lookup and from `draftModel`, and only while they increase throughput. */
  speculate?: number;
  /** A smaller model with the same tokenizer, which drafts tokens where n-gram lookup finds none. It is
   * specified like the model, and is not loaded if `speculate` is 0. */
  draftModel?: string;
  /** The directory that caches packed weights and compiled GPU kernels for the next load. Defaults to the
   * user's cache directory if the environment is read, or else to none. Outside Rust, `off` disables it. */
  packedCache?: string;
  /** Loads a checkpoint even if its config differs from the values that its recipe was verified with. */
  ignorePins?: boolean;
  /** Additional recipes, as TOML text. */
  recipes?: string | readonly string[];
}

export interface WorkspaceChoice {
  /** The workspace whose recipes and tuned settings apply: an open one, its directory, or false for none.
   * Defaults to the default workspace, if it exists. */
  workspace?: Workspace | string | false;
}

export interface LoadOptions extends EngineOptions, WorkspaceChoice, Watchable {
  /** Whether to apply the workspace's tuned settings. Defaults to true. */
  tuned?: boolean;
}

export interface WhatIf {
  /** Assumes GPUs with these memory sizes instead of detecting the real ones. */
  memoryMib?: number | readonly number[];
}

export interface PlanOptions extends EngineOptions, WorkspaceChoice, WhatIf, Cancellable {}

export interface GpuReportOptions extends PlanOptions {
  /** A model whose memory plan is added to the report. */
  model?: string;
  /** The directory to write the three report files to. */
  write?: string;
  host?: string;
  port?: number;
  serverId?: string;
}

/** The options of one request. */
export interface RequestOptions extends Cancellable {
  maxTokens?: number;
  minTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  seed?: number;
  repetitionPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  logitBias?: Record<number, number> | Map<number, number>;
  stop?: string | readonly string[];
  stopTokenIds?: TokenIds;
  includeStopStrInOutput?: boolean;
  skipSpecialTokens?: boolean;
  allowedTokenIds?: TokenIds;
  /** Mapped to the nearest level that the chat template accepts. */
  reasoningEffort?: "none" | "minimal" | "low" | "medium" | "high" | "xhigh" | "max";
  thinkingTokenBudget?: number;
  continueFinalMessage?: boolean;
  /** The text after the completion, for fill-in-the-middle. */
  suffix?: string;
  addSpecialTokens?: boolean;
  truncatePromptTokens?: number;
  truncationSide?: "left" | "right";
  ignoreEos?: boolean;
  /** Returns each token's log probability, with this many alternatives. */
  logprobs?: number;
  promptLogprobs?: boolean;
  /** Additional variables for the chat template. */
  templateVariables?: Data;
  /** Constrains the output to JSON that matches. The schema is not added to the prompt, so describe it there. */
  jsonSchema?: Data;
}

/** A server's listen address, access control and request policy. */
export interface ServerOptions extends Cancellable {
  /** The address to listen on. A non-loopback address requires an API key [default: 127.0.0.1]. */
  host?: string;
  /** The port to listen on; 0 selects a free port [default: 8000]. */
  port?: number;
  apiKey?: string;
  /** Allow a non-loopback address without an API key. */
  allowKeyless?: boolean;
  /** A host name that a keyless server also accepts in Host and Origin. */
  allowedHosts?: string | readonly string[];
  /** The origin of a web page that may call the server, or * for all. */
  cors?: string | readonly string[];
  /** The policy for clients' system messages: keep, strip, replace or prepend [default: keep]. */
  system?: "keep" | "strip" | "replace" | "prepend";
  /** The system message of the policies replace and prepend. */
  systemPrompt?: string;
  /** A stop string to add to every request. */
  stop?: string | readonly string[];
  /** The limit on completion tokens, regardless of the request's own. */
  maxOutputTokens?: number;
  maxBodyBytes?: number;
  /** The maximum number of open connections [default: 2048]. */
  maxConnections?: number;
  maxBufferedBytes?: number;
  headerTimeoutSeconds?: number;
  bodyTimeoutSeconds?: number;
  heartbeatSeconds?: number;
  shutdownGraceSeconds?: number;
}

/** These override the top-level keys of the config file. */
export interface GatewayOptions extends ServerOptions, WorkspaceChoice {
  onDemand?: boolean;
  drainTimeoutSeconds?: number;
}

export interface ClientOptions extends Cancellable {
  /** The read timeout: how long the server may send no data. */
  timeoutSeconds?: number;
}

/** How the endpoint file is pointed at a server. */
export interface RefreshOptions extends Cancellable {
  /** The server's port, unless the host includes one [default: 8000, or the scheme's own for a URL]. */
  port?: number | string;
  /** http or https, unless the host includes one [default: http]. */
  scheme?: string;
  /** The endpoint file. */
  file?: string;
  /** 刷新推理端点 to write the file. Without it, this is a dry run. */
  confirm?: string;
  /** Recorded as refreshed_by_run_id. */
  runId?: string;
  apiKey?: string;
  /** The maximum number of health checks. */
  tries?: number;
  timeoutSeconds?: number;
  /** The delay between health checks. */
  pauseSeconds?: number;
}

export interface GitOptions extends Cancellable {
  /** The timeout of each git command. */
  timeoutSeconds?: number;
}

export interface NewNote {
  kind: "issue" | "draft" | "summary" | "experience" | "plan";
  title: string;
  body: string;
  /** Such as `evo-001`. */
  round: string;
  hardware?: string;
  evidence?: string;
  frontMatter?: Record<string, string>;
  /** Required for an issue. */
  rootCause?: string;
  /** Only for an issue. Defaults to `major`. */
  severity?: "minor" | "major" | "critical";
  /** Required for a draft. */
  modelType?: string;
}

export interface PublishOptions extends Cancellable {
  /** File contents by path. */
  files?: Record<string, string>;
  notes?: NewNote | readonly NewNote[];
  writer?: "learner" | "tuner" | "consolidator" | "person";
}

export interface RaceOptions extends FetchOptions {
  /** The model's display name. */
  label?: string;
  kind?: "recipe" | "server";
}

export interface ClaimOptions extends Cancellable {
  /** An idempotency key. Store it first, to retry the claim after a crash. */
  id?: string;
  /** A recipe, as TOML text. */
  recipe?: string;
  /** The directory of a server's source. */
  source?: string;
  evidence?: any;
  /** The field of this name in the gates' report. */
  regression?: any;
  round?: string;
}

/** The options that the gates and both loops share. */
export interface JudgeOptions extends Watchable {
  /** A Python with torch and transformers, or its directory. Candidate servers also use it [default: PYTHON_PATH]. */
  python?: string;
  /** A recording from `metainfer reference`, instead of Python. To verify a server, it may be another server's URL. */
  reference?: string;
  /** The sandbox for agents and candidates: auto, bubblewrap, landlock or off. */
  sandbox?: "auto" | "bubblewrap" | "landlock" | "off";
  engine?: EngineOptions;
}

export interface GateOptions extends JudgeOptions, WorkspaceChoice {
  /** Verify the server that this directory's serve.sh starts, instead of the built-in engine. */
  candidate?: string;
  /** Verify a running server. Its API key is read from METAINFER_API_KEY. */
  url?: string;
  /** The timeout for the candidate to load its model. */
  startTimeoutSeconds?: number;
  /** The timeout for each request or script. */
  requestTimeoutSeconds?: number;
  /** The key of the server at `url`, instead of METAINFER_API_KEY. */
  apiKey?: string;
}

export interface RecordOptions extends FetchOptions, WorkspaceChoice {
  /** A Python interpreter with torch and transformers. */
  python?: string;
}

export interface LoopOptions extends JudgeOptions {
  /** The model's display name. */
  label?: string;
  /** How long to retry an unreachable remote. */
  remoteTimeoutSeconds?: number;
  /** The coding agent: claude, codex, aider or qwen, with optional arguments, or a command in which {prompt} or
   * {prompt_file} is replaced. */
  agent?: string;
  /** The timeout for each agent invocation. */
  callTimeoutSeconds?: number;
  /** The idle timeout for the agent's output. */
  silenceTimeoutSeconds?: number;
  /** An additional path that the agent may write, such as its credentials directory. */
  agentState?: string | readonly string[];
  /** An environment variable to pass to the agent, in addition to its provider's. */
  agentEnv?: string | readonly string[];
}

export interface Spend {
  /** The cost of the call, in dollars. */
  spend?: number;
}

/** The limits at which the learning loop gives up. */
export interface Caps {
  failures?: number;
  /** The maximum number of rounds. */
  rounds?: number;
  /** The limit on the total time spent in rounds. */
  timeSeconds?: number;
  /** The limit on the cost in US dollars. */
  spend?: number;
}

export interface LearnOptions extends LoopOptions, WithRoles<LearnRoles> {
  /** Verify the model on its real weights even if a recipe covers it. */
  again?: boolean;
  /** The maximum number of agent retries per round after a failed self-test. */
  repairs?: number;
  caps?: Caps;
  /** How often to check whether another machine has won. */
  watchIntervalSeconds?: number;
  kind?: "recipe" | "server";
}

export interface TuneOptions extends LoopOptions, WithRoles<TuneRoles> {
  /** Stop after this many more rounds; 0 only measures the baseline [default: run until stopped]. */
  rounds?: number;
  /** Your own requests, as a file of OpenAI request bodies in JSON lines [default: a short mix]. */
  workload?: string;
  /** The number of concurrent requests [default: 4]. */
  concurrency?: number;
  /** The metric to optimize: throughput or latency. */
  goal?: "throughput" | "latency";
  /** The allowed relative increase in perplexity, such as 0.02. */
  qualityBudget?: number;
  /** The settings to start from. Their names are snake_case in every language. */
  settings?: Data;
  /** Optimize a generated server's code instead of the built-in engine's settings. */
  server?: boolean;
  /** Start from the server in this directory, which is not modified [default: the server that won the race]. */
  from?: string;
  /** Run servers that other machines of the fleet have published. */
  trustFleetCode?: boolean;
  /** Stop once the agent has cost this many US dollars on this task, earlier runs included. */
  maxSpend?: number;
  pollIntervalSeconds?: number;
}

/** An input of the learning state machine. */
export type LearnEvent =
  | { type: "start" }
  | { type: "pause"; reason: string }
  | { type: "open"; knowledge: string; lastRound?: number }
  | { type: "passed"; seconds?: number; spend?: number }
  | { type: "failed"; cause: string; seconds?: number; spend?: number }
  | { type: "won"; machine: string }
  | { type: "lost"; machine: string }
  | { type: "revoked" }
  | { type: "finished" };

/** An input of the tuning state machine. `tried` has exactly one of `unusable`, `failedGate`, `wrongAnswers` and
 * `measured`. */
export type TuneEvent =
  | { type: "start" }
  | { type: "pause"; reason: string }
  | { type: "established"; kpi: { throughputTokS: number; ttftMs: number; tpotMs: number } }
  | { type: "pulled"; knowledge: string; lastRound?: number }
  | { type: "nothing_to_try" }
  | { type: "written"; spend?: number }
  | { type: "tried"; direction: string; settings?: Data; rival?: string; spend?: number; unusable?: string; failedGate?: string; wrongAnswers?: string; measured?: { baseline: { throughputTokS: number; ttftMs: number; tpotMs: number }; candidate: { throughputTokS: number; ttftMs: number; tpotMs: number }; gain: number; shown: boolean } };

export interface UpOptions extends FetchOptions {
  /** A TOML file of named models, as for `serve`. */
  config?: string;
  /** The directory for the server's files, key and log [default: up under METAINFER_HOME, or ~/.metainfer/up]. */
  dir?: string;
  /** The address to listen on [default: the config's, or 127.0.0.1]. */
  host?: string;
  /** The port to listen on; 0 selects a free port [default: the config's, or 6006]. */
  port?: number;
  apiKey?: string;
  /** The policy for clients' system messages [default: the config's, the last one used for the directory, or keep]. */
  system?: "keep" | "strip" | "replace" | "prepend";
  /** Fail after a download or a load makes no progress for this long. */
  stallTimeoutSeconds?: number;
  /** Accept a server that runs on the CPU instead of the GPU. */
  allowCpu?: boolean;
  /** Weight precision: auto, f32, bf16, f16, int8 or int4 [default: auto]. */
  precision?: "auto" | "f32" | "bf16" | "f16" | "int8" | "int4";
  /** The compute device: auto, cpu, cuda, cuda:N or wgpu [default: auto]. */
  device?: string;
  /** Compute threads [default: one per physical core]. */
  threads?: number;
  /** The maximum number of concurrent requests [default: 16, or what fits on the GPU]. */
  maxBatch?: number;
  /** The maximum sequence length [default: the model's limit, or what fits]. */
  maxSeq?: number;
}

export interface TunnelOptions extends Cancellable {
  /** The local address to listen on. */
  host?: string;
  /** The local port to listen on. */
  port?: number;
  /** The server's port on the remote [default: the SSH command's -L, or 6006]. */
  remotePort?: number;
  /** A private key file [default: the SSH command's -i]. */
  key?: string;
  /** The name to pin the host key under, so that the pin survives a port change [default: the host and port]. */
  instance?: string;
  /** The directory of pinned host keys [default: ssh under METAINFER_HOME]. */
  hostKeys?: string;
  password?: string;
  /** The timeout of the first login. */
  timeoutSeconds?: number;
}

export interface NomadOptions extends HubOptions, Cancellable {
  /** Values for the variables of `pass_env` and for METAINFER_SSH_PASSWORD, which override the environment. */
  variables?: Record<string, string>;
}

/** The machine to serve on. */
export interface Place {
  /** The SSH command of a machine that has no provider API. */
  line?: string;
  /** An existing instance of the account to adopt. The nomad stops it once another replaces it, and never deletes it. */
  instance?: string;
}

/** A progress event of a long operation. */
export interface Progress {
  /** The type of event, such as `download`, `weights` or `gate`. */
  event: string;
  /** A human-readable line. */
  text: string;
  /** Details, whose type depends on `event`. */
  data: any;
}

/** A loaded model, with every option resolved. */
export interface ModelInfo {
  /** The directory or id, as passed to `load`. */
  name: string;
  /** The directory that it was read from. */
  path: string;
  /** The name of its recipe. */
  recipe: string;
  /** The weight precision. Never `Auto`. */
  precision: "auto" | "f32" | "bf16" | "f16" | "int8" | "int4";
  /** The device. Never `Auto`. */
  device: string;
  /** The reason that `Device::Auto` fell back to the CPU, if it did. */
  whyCpu: string | null;
  /** The name of the kernels in use. */
  kernels: string;
  /** The number of compute threads. */
  threads: number;
  /** The maximum number of concurrent requests. */
  maxBatch: number;
  /** The maximum number of tokens per request, prompt and completion together. */
  maxSeq: number;
  /** The vocabulary size. */
  vocabulary: number;
  /** The memory of its matrices. */
  weightBytes: number;
  /** When it became ready. Serialized as Unix seconds. */
  loadedAt: number;
}

/** Scheduler and KV cache statistics, as of the latest step. */
export interface EngineStats {
  /** Requests in the batch. */
  running: number;
  /** Requests waiting for admission to the batch. */
  queued: number;
  /** KV cache pages (blocks) referenced by running requests. */
  pagesInUse: number;
  /** Unreferenced pages, kept for prefix caching. */
  pagesCached: number;
  /** All pages. */
  pagesTotal: number;
  /** Slots of recurrent state that running requests hold. Only a model with linear attention has any. */
  statesInUse: number;
  /** Slots that hold a snapshot for prefix caching. */
  statesSaved: number;
  /** All slots. */
  statesTotal: number;
  /** The memory of all pages and slots that were ever allocated. */
  peakCacheBytes: number;
  /** The number of preemptions, in which a request releases its pages and is recomputed later. */
  preemptions: number;
  /** Draft tokens proposed by speculative decoding. */
  guessedTokens: number;
  /** Draft tokens that were accepted, each of which saved its request a step. */
  acceptedTokens: number;
}

/** One of the most probable tokens at a position. */
export interface Alternative {
  /** Its id in the vocabulary. */
  id: number;
  /** The natural logarithm of its probability. */
  logprob: number;
}

/** A token of a completion or a prompt. */
export interface Token {
  /** Its id in the vocabulary. */
  id: number;
  /** Its natural log probability under the model, before penalties, bias and temperature. `None` unless logprobs were
   * requested, and for a prompt's first token. */
  logprob: number | null;
  /** The top logprobs at this position, in descending order. */
  top: Alternative[];
}

/** Token counts of one request. */
export interface Usage {
  /** Tokens in the prompt. */
  promptTokens: number;
  /** Prompt tokens that were served from the prefix cache. */
  cachedTokens: number;
  /** Tokens generated, an end token included. */
  completionTokens: number;
}

/** How a completion ended. */
export interface Finish {
  reason: "end_token" | "stop_string" | "stop_token" | "length";
  stopString: string | null;
  /** The token counts. */
  usage: Usage;
}

/** The output of one generated token. */
export interface Chunk {
  /** New text. It lags behind `tokens`, and may be empty, while a character is incomplete or the latest text is a
   * prefix of a stop string. */
  text: string;
  /** New tokens, with those that add no text: an end token, or the tokens of a stop string. */
  tokens: Token[];
  /** Every token of the prompt, in the first chunk of a request that set `prompt_logprobs`. Otherwise empty. */
  promptLogprobs: Token[];
  /** Set in the last chunk. */
  finish: Finish | null;
}

/** All chunks of a generation, concatenated. */
export interface Completion {
  /** The generated text, without the end token or stop string. */
  text: string;
  /** Every generated token. */
  tokens: Token[];
  /** Every token of the prompt, if the request set `prompt_logprobs`. */
  promptLogprobs: Token[];
  /** The finish reason and token counts. */
  finish: Finish;
}

/** The result of a successful model switch. */
export interface Switched {
  /** A human-readable summary. */
  message: string;
  /** The active model, as the config spells it. */
  model: string;
  /** Whether the model was already active. */
  noop: boolean;
}

/** The result of `Engine::bench`. */
export interface BenchReport {
  /** Prompt tokens per second, summed over all streams. */
  prefillTokS: number;
  /** Decoded tokens per second after all prefills, summed over all streams. */
  decodeTokS: number;
  /** The mean time from submitting a stream to its first token. */
  ttftMs: number;
  /** The mean time between two tokens of one stream. */
  tpotMs: number;
  /** The peak resident set size of the process. `None` except on Linux. */
  peakRssMib: number | null;
  /** The name of the kernels in use. */
  kernels: string;
}

/** The result of `Engine::perplexity`. */
export interface PerplexityReport {
  /** `exp` of the mean negative log probability of the scored tokens. */
  perplexity: number;
  /** Chunks scored. */
  chunks: number;
  /** Tokens scored. */
  tokens: number;
}

/** The memory that a model would need. */
export interface MemoryPlan {
  /** The device. Never `Auto`. */
  device: string;
  /** The indices of the NVIDIA GPUs that it uses. The built-in engine runs on one; more need vLLM. */
  cards: number[];
  /** The weight precision. Never `Auto`. */
  precision: "auto" | "f32" | "bf16" | "f16" | "int8" | "int4";
  /** The bit width of the checkpoint's quantized matrices, which they keep at every precision except f32. */
  savedBits: number | null;
  /** The maximum number of concurrent requests. */
  maxBatch: number;
  /** The maximum number of tokens per request. */
  maxSeq: number;
  /** The weights. */
  weightBytes: number;
  /** The KV cache. */
  cacheBytes: number;
  /** Recurrent states, including snapshots. */
  stateBytes: number;
  /** Activations, any draft model, and the overhead of the driver or the process. */
  overheadBytes: number;
  /** The device's free memory, if it reports it. */
  freeBytes: number | null;
  fits: boolean;
  totalBytes: number;
  missingBytes: number;
  /** A human-readable summary. */
  text: string;
}

/** The default serving settings for a size of GPU. */
export interface Tier {
  sizeTier: "small" | "medium" | "large" | "xlarge";
  quantization: "fp32" | "fp16" | "int8" | "int4";
  maxBatch: number;
  maxSeq: number;
}

export interface CardMemory {
  totalMib: number;
  freeMib: number;
  unified: boolean;
}

export interface Card {
  name: string;
  uuid: string | null;
  memory: CardMemory | null;
  computeCapability: [number, number] | null;
  hasBf16: boolean;
}

export interface Gpus {
  cards: Card[];
  driver: string | null;
  cuda: string | null;
  /** The reason why no GPU was detected. */
  absence: string | null;
  tier: Tier;
}

/** What `init` made. */
export interface InitReport {
  /** The address to join, without any password. */
  remote: string;
  /** The branch that machines push to. */
  branch: string;
  /** The first commit. */
  commit: string;
  /** How many files it holds. */
  files: number;
}

/** What `Workspace::sync` did. */
export interface SyncReport {
  /** The remote's commit afterwards. */
  commit: string;
  /** Whether the remote had anything new. */
  pulled: boolean;
  /** How many waiting changes are now on the remote. */
  pushed: number;
  /** Why each change that still waits cannot be pushed. It is kept. */
  held: string[];
  /** Why the work tree was left as it was, such as a person's edit to a file that has changed.
   * Machines read git objects, so they have the new knowledge all the same. */
  workTreeBehind: string | null;
}

export interface Published {
  published: "pushed" | "queued";
  paths: string[];
}

/** A note to publish, or one that was read. The constructors give a safe path for any names. */
export interface Note {
  /** From the repository's root. */
  path: string;
  /** The opening heading, or else the file's name. */
  title: string;
  /** `machine`, `round`, `hardware`, `evidence`, an issue's `root_cause` and `severity`, and any others.
   * A plain note has none. */
  frontMatter: Record<string, string>;
  /** The text below the title. */
  body: string;
}

/** One root cause, and every report of it. */
export interface Issue {
  /** As the first report puts it. For a plain note, its title. */
  rootCause: string;
  /** The worst that a report states. */
  severity: "minor" | "major" | "critical" | null;
  /** The reports. */
  notes: Note[];
}

/** One line of `Workspace::doctor`'s report. */
export interface Diagnosis {
  /** What was checked: `git`, `objects`, `remote`, `writable`, `locks`, `work_tree`, `machine_id`, `model`, `python`,
   * `links`, `private_state`, `scripts`, `queue` or, with the `learn` feature, `sandbox`. */
  name: string;
  /** How it came out. */
  status: "ok" | "warning" | "failed";
  /** What was found. */
  detail: string;
}

/** `scripts/` as the workspace's `snapshot` has it. */
export interface Scripts {
  /** git's hash of the directory. It covers every name, mode and byte. */
  hash: string;
  /** Whether this machine's owner has approved that hash. */
  approved: boolean;
  /** The files, from the repository's root. */
  files: string[];
}

/** Whether a learned or shipped recipe covers a model. */
export interface Coverage {
  /** The model's directory. */
  folder: string;
  covered: boolean;
  recipe: string | null;
  /** The reason why no recipe covers the model. */
  why: string | null;
}

/** The goal of a race. Fine-tunes that keep a model's config and tensors share its target. */
export interface Target {
  id: string;
  kind: "recipe" | "server";
  modelType: string;
  label: string;
}

/** A won race. */
export interface Victory {
  /** The target's id and a hash of the machine and the claim. The victory's files bear this name. */
  name: string;
  /** The target's id. */
  target: string;
  /** What was delivered. */
  kind: "recipe" | "server";
  /** The config's `model_type`. */
  modelType: string;
  /** The winner's name for the model. */
  label: string;
  /** The winner's machine id. */
  machine: string;
  /** The winning claim's id. */
  claim: string;
  round: string;
  /** When it was claimed, by the winner's clock, in RFC 3339 and UTC. */
  time: string;
  /** The commit that the victory was added to. */
  knowledgeCommit: string;
  /** The verified recipe's path from the repository's root. A server race has none. */
  recipePath: string | null;
  /** The digest of the winning server, as its winner states it. A recipe race has none. */
  sourceDigest?: string;
  /** What the gates found. */
  evidence: any;
}

export interface Verdict {
  verdict: "won" | "lost" | "revoked";
  victory: Victory | null;
}

/** Who revoked a victory, and why. */
export interface Revocation {
  /** The victory's name. */
  victory: string;
  /** The machine that revoked it. */
  machine: string;
  /** When, in RFC 3339 and UTC. */
  time: string;
  /** What was wrong with it. */
  reason: string;
}

/** The tuning status of a machine and its fleet. */
export interface TuningStatus {
  /** This machine's current or last task. */
  state: Data | null;
  /** The directory of the best server, if the task tunes one. */
  server: string | null;
  /** The summary of each machine's last tuning round. */
  fleet: Note[];
}

/** The learning and tuning status of this machine and its fleet. */
export interface Status {
  /** This machine's current or last race. */
  learning: Data | null;
  /** The summary of each machine's last learning round. */
  fleet: Note[];
  /** The unrevoked victories, newest first. */
  victories: Victory[];
  tuning: TuningStatus;
  machine: string;
  workspace: string;
  remote: string;
  /** The sync error, if any. The other fields may then be stale. */
  remoteError: string | null;
  queued: number;
}

/** One check of a gate. */
export interface Check {
  /** Such as `stream` or `batched`. */
  name: string;
  outcome: "passed" | "failed" | "not_applicable";
  /** The result. It names at most the kind of a held-out case, and never quotes candidate output. */
  summary: string;
  /** Human-readable details: the case, the token, and the expected and actual output. */
  detail?: string;
}

/** The verdict of one gate. `Display` gives its name, its verdict and a line for each check. */
export interface GateResult {
  gate: "L0" | "L1" | "L2" | "L3";
  /** Whether no check failed. */
  passed: boolean;
  /** In the order in which they ran. */
  checks: Check[];
}

/** The verdict of all gates. It contains held-out outputs: publish only its `redacted` form. */
export interface Report {
  format: number;
  /** Whether every gate passed. */
  passed: boolean;
  /** Whether it passed with a recipe compared against transformers at f32, on the real weights or on proxy models. */
  provesRecipe: boolean;
  /** The kind of candidate, with no path or address. */
  candidate: string;
  /** The name of the verified recipe. */
  recipe: string | null;
  /** The kind of reference. */
  reference: string;
  /** The precision at which the real weights were verified. */
  precision: string;
  /** L0 to L3. */
  gates: GateResult[];
  regression?: any;
}

/** A recording of a model's reference outputs. */
export interface Recording {
  file: string;
  /** The version of transformers. */
  transformers: string;
  cases: number;
  /** The number of proxy models that were traced. */
  twins: number;
}

/** The phase of a round, which determines the sources that it may use. */
export type Phase = "attempt_without_opensource" | "attempt_with_opensource" | "verify_without_opensource";

/** How learning ended. */
export type Outcome = "won" | "lost" | "covered" | "gave_up";

/** One round of the loop, displayed as `evo-NNN`. */
export interface Round {
  /** Increases across all of a machine's races, so that its note names are unique. */
  number: number;
  phase: "attempt_without_opensource" | "attempt_with_opensource" | "verify_without_opensource";
}

/** The context of a learning round, which each role receives. */
export interface LearnBrief {
  round: Round;
  machine: string;
  target: Target;
  /** The model's directory. */
  model: string;
  /** An empty working directory. */
  engine: string;
  /** The known recipes, as TOML text. */
  known: string[];
  diagnosis: string;
  /** The remaining budget, in dollars. */
  budget: number;
}

/** What `implement` produced: a `recipe`, a server's `files`, or the `cause` of its failure. */
export interface Work {
  recipe: string | null;
  files: Record<string, string> | null;
  cause: string | null;
  /** The implementer's explanation. */
  account: string;
}

/** The result of `learn`. */
export interface LearnEnding {
  /** The outcome for this machine. */
  outcome: "won" | "lost" | "covered" | "gave_up";
  /** The machine that holds the victory for this target. */
  winner: string | null;
  /** Rounds that this machine started in the race, including those before a restart. */
  rounds: number;
  /** The target's id. */
  target: string;
  /** The reason for `Outcome::GaveUp`. */
  reason: string | null;
  /** The `model_type` in the model's config. */
  modelType: string;
  /** The name of the recipe that covers the model. `None` in a server race, and after giving up. */
  recipe: string | null;
  /** The path of that recipe in the knowledge repository. `None` unless it won a race, as for a shipped recipe. */
  recipePath: string | null;
}

/** A line of the decision log. */
export interface LearnDecision {
  /** The round, such as `evo-001`. */
  evoId: string;
  phase: "attempt_without_opensource" | "attempt_with_opensource" | "verify_without_opensource";
  verdict: "ADVANCE" | "RETRY" | "DONE" | "PAUSE";
  /** Whether the round could use open source. */
  openSourceEnabled: boolean;
  /** When it was decided, in RFC 3339 and UTC. */
  timestamp: string;
  /** The reason for the verdict. */
  reason: string;
}

export interface LearnAction {
  type: "pull" | "attempt" | "publish_draft" | "publish_issue" | "claim" | "log" | "publish_summary" | "finish";
  round: Round | null;
  decision: LearnDecision | null;
  outcome: "won" | "lost" | "covered" | "gave_up" | null;
}

export interface LearnStep {
  /** Plain data with the keys of `state.json`. Store it, and pass it back unchanged. */
  state: Data;
  actions: LearnAction[];
  finished: boolean;
}

/** How fast a server processed a workload, by the harness's own clock and count. */
export interface Kpi {
  /** Tokens generated, over the time from the first request to the end of the last completion. */
  throughputTokS: number;
  /** The mean time from sending a request to its first text. */
  ttftMs: number;
  /** The mean time for each token after the first. */
  tpotMs: number;
}

/** A baseline or a candidate: the engine's `settings`, or a server's `files`. */
export interface Build {
  settings: Data | null;
  files: Record<string, string> | null;
}

/** A line of the decision log, and an entry of the history. */
export interface TuneDecision {
  /** The round, such as `iter-001`. */
  iterId: string;
  verdict: "ADVANCE" | "ROLLBACK" | "PAUSE";
  /** The reason for the verdict. */
  reason: string;
  /** The idea that was tried. */
  direction: string;
  /** The requested kind of strategy. */
  kind: "parameter" | "new_parameter" | "algorithm" | "architecture";
  /** The candidate's settings, unless it is a server. */
  settings: Data | null;
  /** The candidate's KPI, if it was timed. */
  kpi: Kpi | null;
  /** How much better it was for the goal, if it was timed. */
  gain: number | null;
  signals: ("large_gain" | "new_pattern" | "streak" | "bug_fixed" | "large_loss" | "failed_gate" | "wrong_answers")[];
  /** When it was decided, in RFC 3339 and UTC. */
  timestamp: string;
}

/** The context of a tuning round, which each role receives. */
export interface TuneBrief {
  round: number;
  kind: "parameter" | "new_parameter" | "algorithm" | "architecture";
  goal: "throughput" | "latency";
  /** The model's directory. */
  model: string;
  baseline: Build;
  history: TuneDecision[];
  failedDirections: string[];
  /** A working directory. */
  folder: string;
  /** The remaining budget, in dollars. */
  budget: number;
}

/** The result of `tune`. */
export interface TuneEnding {
  /** The stop reason. */
  end: "rounds" | "nothing_left" | "spend" | "stopped";
  /** The rounds that this call decided. */
  rounds: number;
  /** The baseline's KPI when it became the baseline. */
  baselineKpi: Kpi;
  /** The round that made the baseline, unless it is still the starting point. */
  baselineIterId: string | null;
  /** The gains of all advances, compounded: 0.05 is 5% better than the starting point. */
  totalGain: number;
  /** The baseline's settings, unless it is a server. */
  settings: Data | null;
  /** The baseline's directory, if it is a server. */
  server: string | null;
  /** What the task has cost, in US dollars. */
  spend: number;
  /** The task's last 200 rounds, those of earlier calls included. */
  history: TuneDecision[];
}

export interface TuneAction {
  type: "establish" | "pull" | "attempt" | "log" | "publish_winner" | "publish_summary" | "publish_experience" | "publish_issue" | "forget" | "wait";
  round: number | null;
  kind: "parameter" | "new_parameter" | "algorithm" | "architecture" | null;
  decision: TuneDecision | null;
}

export interface TuneStep {
  /** Plain data with the keys of the stored state. Store it, and pass it back unchanged. */
  state: Data;
  actions: TuneAction[];
  waiting: boolean;
}

/** One file of a `Fetched` model. */
export interface FetchedFile {
  /** Its name in the directory, with `/` between parts. */
  name: string;
  /** Its size. */
  bytes: number;
  /** How its content was verified after the download. */
  checked: "sha256" | "crc64" | "crc32" | "git_sha1" | "md5" | "size" | "cached";
}

/** A completely downloaded model. */
export interface Fetched {
  /** The requested model name. */
  model: string;
  /** The directory that holds it. */
  path: string;
  /** The size of all its files. */
  bytes: number;
  /** The bytes that this call downloaded. */
  downloadedBytes: number;
  /** Its files. The list is empty if the name was a directory already. */
  files: FetchedFile[];
  /** The error that prevented an update. If set, the directory holds a previously downloaded copy. */
  notUpdated: string | null;
}

/** Describes a ready server. It is displayed as a Chinese summary, and contains no key. */
export interface UpReceipt {
  /** Whether this call started it. */
  outcome: "started" | "unchanged" | "replaced";
  /** The server's URL from this machine. */
  url: string;
  /** The address that it listens on. */
  host: string;
  port: number;
  /** Its process id. */
  pid: number;
  /** The active model. */
  model: string;
  /** All models, in the config's order. */
  models: string[];
  /** What runs the active model, as in `/v1/current-model`. */
  backend: string;
  gpu: { name: string; memoryGb: number; count: number; driver: string | null; cuda: string | null } | null;
  tier: { sizeTier: string; quantization: string | null; maxBatch: number | null; maxSeq: number | null };
  /** How the active model treats clients' system messages. */
  systemPolicy: "keep" | "strip" | "replace" | "prepend";
  /** Why the backend differs from the configured one, or why a model may be out of date. */
  notice: string | null;
  /** The directory of the files for scripts. */
  dir: string;
  /** The API key file. */
  keyFile: string;
  /** The server's log. */
  logFile: string;
  /** A human-readable summary. */
  receipt: string;
}

/** The state of an SSH tunnel. */
export interface TunnelState {
  /** A tunnel that is `down` keeps reconnecting, and one that has `failed` does not. */
  state: "connecting" | "up" | "down" | "failed";
  reason: string | null;
}

/** A rented machine. */
export interface Instance {
  /** The provider's instance id. */
  id: string;
  /** The name, which need not be unique. */
  name: string;
  /** The lifecycle state. */
  state: "starting" | "running" | "stopping" | "stopped" | "failed" | "other";
  /** The zone. A provider may spell it differently in offers, as AutoDL does. */
  zone: string;
  /** Its GPU type, where known. */
  gpu: string | null;
  /** The hourly price while it runs, where known. */
  price: number | null;
}

/** The nomad's status and instances. It is displayed as a Chinese summary. */
export interface NomadReport {
  /** The current status. */
  status: "busy" | "serving" | "stuck" | "off" | "asleep";
  /** The tunnel's local URL, while serving. */
  url: string | null;
  /** The managed instances. */
  instances: Instance[];
  /** The machine's SSH command, if there is no provider. */
  line: string | null;
  /** The last unresolved error. */
  problem: string | null;
  /** Whether the `Nomad` that returned this report owns the tunnel, which closes when it is dropped. */
  holdsTunnel: boolean;
  /** A human-readable summary. */
  receipt: string;
}
