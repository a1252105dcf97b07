import type { Progress } from "./generated.js";

/** Data whose keys keep their spelling: the user's, OpenAI's or a file's. */
export type Data = { [key: string]: any };

export interface Cancellable {
  /** Stops the work. The call then fails with an `AbortError`, unless the work had already finished. */
  signal?: AbortSignal | undefined;
}

export interface Watchable extends Cancellable {
  /** Is called in order, and awaited. If it throws, the work is cancelled and the call fails with that error. */
  onProgress?: (progress: Progress) => unknown;
}

export class MetaInferError extends Error {
  constructor(error: { message: string; code: string; status: number }, options?: { cause?: unknown });
  /** Stable, such as `context_length_exceeded`. */
  readonly code: string;
  /** The HTTP status to respond with. */
  readonly status: number;
}
/** An option or a request is invalid. */
export class InvalidRequestError extends MetaInferError {}
/** A model cannot be found, read or run here. */
export class ModelError extends MetaInferError {}
/** A server on another machine cannot be reached, or returned an error, whose code and status this has. */
export class UpstreamError extends MetaInferError {}
/** The queue, a workspace or a port is in use. A retry may succeed. */
export class BusyError extends MetaInferError {}
export class ClosedError extends MetaInferError {}
/** Its `cause` is the signal's reason. */
export class AbortError extends MetaInferError {}
/** From the knowledge repository or the race. */
export class KnowledgeError extends MetaInferError {}
/** From a loop, the gates or a reference. When a role threw, that is its `cause`. */
export class LearningError extends MetaInferError {}
/** From `up`, an SSH login or the nomad. */
export class CloudError extends MetaInferError {}
/** A fault in MetaInfer or the machine, a panic included. */
export class InternalError extends MetaInferError {}
