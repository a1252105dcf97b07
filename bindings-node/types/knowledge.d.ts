import type { Cancellable } from "./common.js";
import type {
  ClaimOptions, Coverage, Diagnosis, FetchOptions, GitOptions, InitReport, Issue, Note, PublishOptions, Published,
  RaceOptions, Revocation, Scripts, Status, SyncReport, Target, Verdict, Victory,
} from "./generated.js";
import { Resource } from "./resource.js";

/** Creates the bare repository that a fleet shares. `from` is a directory whose files it keeps. */
export function init(remote: string, options?: { from?: string } & GitOptions): Promise<InitReport>;

export class Workspace extends Resource {
  private constructor();
  static join(remote: string, folder: string, options: { machineId: string } & GitOptions): Promise<Workspace>;
  /** Without `folder` it opens the default workspace, which is created on first use. */
  static open(folder?: string, options?: GitOptions): Promise<Workspace>;
  readonly folder: string;
  readonly machineId: string;
  readonly remote: string;
  sync(options?: Cancellable): Promise<SyncReport>;
  publish(message: string, options: PublishOptions): Promise<Published>;
  read(path: string, options?: Cancellable): Promise<string | null>;
  list(options?: { folder?: string } & Cancellable): Promise<string[]>;
  notes(options?: { folder?: string; query?: string } & Cancellable): Promise<Note[]>;
  /** Reports grouped by their root cause. */
  issues(options?: Cancellable): Promise<Issue[]>;
  status(options?: { sync?: boolean } & Cancellable): Promise<Status>;
  doctor(options?: Cancellable): Promise<Diagnosis[]>;
  scripts(options?: Cancellable): Promise<Scripts | null>;
  approveScripts(hash: string, options?: Cancellable): Promise<null>;
  coverage(model: string, options?: FetchOptions): Promise<Coverage>;
  victories(options?: { modelType?: string } & Cancellable): Promise<Victory[]>;
  revoke(victory: string, reason: string, options?: Cancellable): Promise<Revocation>;
}

export class Race extends Resource {
  private constructor();
  static new(workspace: Workspace, model: string, options?: RaceOptions): Promise<Race>;
  readonly target: Target;
  winner(options?: Cancellable): Promise<Victory | null>;
  /** Runs no gates. */
  claim(options: ClaimOptions): Promise<Verdict>;
  /** Resolves once the race is won. */
  watch(options?: { intervalSeconds?: number } & Cancellable): Promise<Victory>;
  revoke(reason: string, options?: Cancellable): Promise<Revocation>;
}
