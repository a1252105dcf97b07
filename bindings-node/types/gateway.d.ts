import type { Cancellable, Data } from "./common.js";
import { Server } from "./engine.js";
import type { ClientOptions, GatewayOptions, RefreshOptions, Switched } from "./generated.js";
import { Resource } from "./resource.js";

/** A server for the models of a config file. */
export class Gateway extends Server {
  private constructor();
  /** Resolves once the default model has been started. */
  static start(config: string, options?: GatewayOptions): Promise<Gateway>;
  /** The models' names, in the file's order. */
  readonly models: string[];
  /** The document of `/v1/health`. */
  health(): Data;
  /** If it fails, the previous model stays active. */
  switch(name: string, options?: Cancellable): Promise<Switched>;
}

/** A client for a server on another machine, using the JSON of its routes. */
export class Client extends Resource {
  private constructor();
  /** Sends nothing yet. */
  static open(url: string, options?: ClientOptions & { apiKey?: string }): Promise<Client>;
  /** For the server that the file points at now, with its key. */
  static fromEndpointFile(file: string, options?: ClientOptions): Promise<Client>;
  readonly url: string;
  readonly host: string;
  readonly port: number;
  /** A server that is not ready is no error: look at `ready`. */
  health(options?: Cancellable): Promise<Data>;
  switch(name: string, options?: Cancellable): Promise<Switched>;
  /** OpenAI's reply to the body of a chat completion. */
  chat(body: Data, options?: Cancellable): Promise<Data>;
  /** The same response as OpenAI chunks. A truncated stream throws. */
  stream(body: Data, options?: Cancellable): AsyncGenerator<Data, void>;
}

/** Points the endpoint file at a server that is ready, and returns what `endpoint refresh --json` prints. */
export function refreshEndpoint(host: string, options?: RefreshOptions): Promise<Data>;
