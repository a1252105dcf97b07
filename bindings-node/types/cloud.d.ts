import type { Cancellable, Watchable } from "./common.js";
import type {
  FetchOptions, Fetched, NomadOptions, NomadReport, Place, TunnelOptions, TunnelState, UpOptions, UpReceipt,
} from "./generated.js";
import { Resource } from "./resource.js";

/** Downloads a `cos://` or `s3://` URL or a Hugging Face id, to `out` or else to the cache. */
export function fetchModel(model: string, options?: { out?: string } & FetchOptions): Promise<Fetched>;

/** Brings up a server that outlives this process. It is idempotent. */
export function up(options: UpOptions & ({ model: string } | { config: string })): Promise<UpReceipt>;
/** Stops the server that `up` started, and returns its process id. */
export function down(options?: { dir?: string } & Cancellable): Promise<number | null>;

/** An SSH forward that is kept up until it is closed or collected. It does not keep the process alive. */
export class Tunnel extends Resource {
  private constructor();
  /** Logs in as a pasted `ssh -p PORT user@host` would, and resolves once the forward is up. */
  static open(line: string, options?: TunnelOptions): Promise<Tunnel>;
  readonly url: string;
  readonly host: string;
  readonly port: number;
  state(): TunnelState;
}

/** Keeps one rented GPU serving. Its tunnel ends when it is closed or collected, and the instance runs on. */
export class Nomad extends Resource {
  private constructor();
  /** Reads the config file. Nothing is rented yet. */
  static open(config: string, options?: NomadOptions): Promise<Nomad>;
  /** Keeps a GPU serving, and moves when it must. An abort or a close resolves it. */
  run(options?: Watchable): Promise<void>;
  /** Brings a GPU up once. `status` is `stuck` if nothing more can be tried. */
  go(options?: Place & Watchable): Promise<NomadReport>;
  /** Keeps the tunnel and the server of a machine that runs, and never starts or creates one. */
  keep(options?: Watchable): Promise<void>;
  /** Stops the GPU, which stays off until `go`. */
  off(options?: Watchable): Promise<NomadReport>;
  /** The stored state. It queries neither the cloud nor the server. */
  report(options?: Cancellable): Promise<NomadReport>;
  /** The steps that the command would take. */
  dryRun(command: "run" | "go" | "off", options?: Place & Cancellable): Promise<string[]>;
}
