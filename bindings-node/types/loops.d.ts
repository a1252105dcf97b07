import type { Data } from "./common.js";
import type {
  Build, Caps, GateOptions, Goal, LearnBrief, LearnEnding, LearnEvent, LearnOptions, LearnStep, RecordOptions,
  Recording, Report, Severity, Spend, TuneBrief, TuneEnding, TuneEvent, TuneOptions, TuneStep, Work,
} from "./generated.js";
import type { Workspace } from "./knowledge.js";

/** A candidate that fails returns a report, not an error. */
export function verify(model: string, options?: GateOptions): Promise<Report>;
export function recordReference(model: string, out: string, options?: RecordOptions): Promise<Recording>;

/** A plain or an async function. `signal` is aborted once its result is no longer needed. */
export type Role<Input, Output> = (brief: Input & { signal: AbortSignal }) => Output | PromiseLike<Output>;
export type Prose = string | ({ text: string } & Spend);

export interface WithRoles<Roles> {
  /** Callbacks that implement the loop's roles. */
  roles?: Roles;
}

export interface LearnRoles {
  /** Returns TOML text, a server's directory, or the cause of the failure. */
  implement: Role<LearnBrief, ({ recipe: string } | { server: string } | { cause: string }) & { account?: string } & Spend>;
  review?: Role<LearnBrief & { work: Work; report: Report }, ({ agrees: boolean; why?: string } & Spend) | null>;
  consolidate?: Role<LearnBrief & { work: Work; report: Report }, Prose>;
  analyze?: Role<
    LearnBrief & { work: Work; cause: string; report: Report | null },
    { rootCause: string; body?: string; severity?: Severity } & Spend
  >;
}

export function learn(workspace: Workspace, model: string, options?: LearnOptions): Promise<LearnEnding>;

export function learnState(targetModel: string, options?: { entryReason?: "coverage_fail" | "manual" }): Data;
export function learnStep(state: Data, event: LearnEvent, options?: { caps?: Caps; nowSeconds?: number }): LearnStep;

export interface TuneRoles {
  /** `null` says that nothing of this kind is left. Settings keep their own names, such as `prefill_chunk`. */
  propose: Role<
    TuneBrief,
    (({ direction: string; settings: Data } | { direction: string; server: string } | { cause: string }) & Spend) | null
  >;
  /** Returns an objection, or `null`. */
  review?: Role<TuneBrief & { candidate: Build }, Prose | null>;
  summarize?: Role<TuneBrief & { facts: string }, Prose>;
}

export function tune(workspace: Workspace, model: string, options?: TuneOptions): Promise<TuneEnding>;

export function tuneState(targetModel: string, options?: { goal?: Goal }): Data;
export function tuneStep(state: Data, event: TuneEvent, options?: { nowSeconds?: number }): TuneStep;
