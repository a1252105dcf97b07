// Rented GPUs: fetching a model, bringing a machine up, the tunnel to it, and the nomad.
"use strict";

const { Addressed, Resource, call, run, runToResult } = require("./task.js");

/** @import * as api from "metainfer" */

/** @type {typeof api.fetchModel} */
const fetchModel = (model, options) => run("fetch", [], { ...options, model });
/** @type {typeof api.up} */
const up = (options) => run("up", [], { ...options, command: [process.execPath, require.resolve("./command.js")] });
/** @type {typeof api.down} */
const down = (options) => run("down", [], options);

class Tunnel extends Addressed {
  /** @type {typeof api.Tunnel.open} */
  static async open(line, options) {
    return new Tunnel(await runToResult("tunnel.open", [], { ...options, line }));
  }

  /** @type {api.Tunnel["state"]} */
  state() {
    return call("tunnel.state", [this]);
  }
}

class Nomad extends Resource {
  /** @type {typeof api.Nomad.open} */
  static async open(config, options) {
    return new Nomad(await runToResult("nomad.open", [], { ...options, config }));
  }

  /** @type {api.Nomad["run"]} */
  async run(options) {
    await run("nomad.run", [this], options);
  }

  /** @type {api.Nomad["go"]} */
  go(options) {
    return run("nomad.go", [this], options);
  }

  /** @type {api.Nomad["keep"]} */
  async keep(options) {
    await run("nomad.keep", [this], options);
  }

  /** @type {api.Nomad["off"]} */
  off(options) {
    return run("nomad.off", [this], options);
  }

  /** @type {api.Nomad["report"]} */
  report(options) {
    return run("nomad.report", [this], options);
  }

  /** @type {api.Nomad["dryRun"]} */
  dryRun(command, options) {
    return run("nomad.dry_run", [this], { ...options, command });
  }
}

module.exports = { fetchModel, up, down, Tunnel, Nomad };
