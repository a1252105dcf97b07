// A gateway in this process, a client for a server elsewhere, and the endpoint file.
"use strict";

const { Server } = require("./engine.js");
const { Addressed, call, run, runToResult, stream } = require("./task.js");

/** @import * as api from "metainfer" */

class Gateway extends Server {
  /** @param {import("./task.js").Result} result */
  constructor(result) {
    super(result);
    this.models = /** @type {api.Gateway} */ (result.value).models;
  }

  /** @type {typeof api.Gateway.start} */
  static async start(config, options) {
    return new Gateway(await runToResult("gateway.start", [], { ...options, config }));
  }

  /** @type {api.Gateway["health"]} */
  health() {
    return call("gateway.health", [this]);
  }

  /** @type {api.Gateway["switch"]} */
  switch(name, options) {
    return run("gateway.switch", [this], { ...options, name });
  }
}

class Client extends Addressed {
  /** @type {typeof api.Client.open} */
  static async open(url, options) {
    return new Client(await runToResult("client.open", [], { ...options, url }));
  }

  /** @type {typeof api.Client.fromEndpointFile} */
  static async fromEndpointFile(file, options) {
    return new Client(await runToResult("client.from_endpoint_file", [], { ...options, file }));
  }

  /** @type {api.Client["health"]} */
  health(options) {
    return run("client.health", [this], options);
  }

  /** @type {api.Client["switch"]} */
  switch(name, options) {
    return run("client.switch", [this], { ...options, name });
  }

  /** @type {api.Client["chat"]} */
  chat(body, options) {
    return run("client.chat", [this], { ...options, body });
  }

  /** @type {api.Client["stream"]} */
  stream(body, options) {
    return stream("client.stream", [this], { ...options, body });
  }
}

/** @type {typeof api.refreshEndpoint} */
const refreshEndpoint = (host, options) => run("endpoint.refresh", [], { ...options, host });

module.exports = { Gateway, Client, refreshEndpoint };
