// The knowledge repository and the race.
"use strict";

const { Resource, run, runToResult } = require("./task.js");

/** @import * as api from "metainfer" */

/** @type {typeof api.init} */
const init = (remote, options) => run("knowledge.init", [], { ...options, remote });

class Workspace extends Resource {
  /** @param {import("./task.js").Result} result */
  constructor(result) {
    super(result);
    const { folder, machineId, remote } = /** @type {api.Workspace} */ (result.value);
    this.folder = folder;
    this.machineId = machineId;
    this.remote = remote;
  }

  /** @type {typeof api.Workspace.join} */
  static async join(remote, folder, options) {
    return new Workspace(await runToResult("workspace.join", [], { ...options, remote, folder }));
  }

  /** @type {typeof api.Workspace.open} */
  static async open(folder, options) {
    return new Workspace(await runToResult("workspace.open", [], { ...options, folder }));
  }

  /** @type {api.Workspace["sync"]} */
  sync(options) {
    return run("workspace.sync", [this], options);
  }

  /** @type {api.Workspace["publish"]} */
  publish(message, options) {
    return run("workspace.publish", [this], { ...options, message });
  }

  /** @type {api.Workspace["read"]} */
  read(path, options) {
    return run("workspace.read", [this], { ...options, path });
  }

  /** @type {api.Workspace["list"]} */
  list(options) {
    return run("workspace.list", [this], options);
  }

  /** @type {api.Workspace["notes"]} */
  notes(options) {
    return run("workspace.notes", [this], options);
  }

  /** @type {api.Workspace["issues"]} */
  issues(options) {
    return run("workspace.issues", [this], options);
  }

  /** @type {api.Workspace["status"]} */
  status(options) {
    return run("workspace.status", [this], options);
  }

  /** @type {api.Workspace["doctor"]} */
  doctor(options) {
    return run("workspace.doctor", [this], options);
  }

  /** @type {api.Workspace["scripts"]} */
  scripts(options) {
    return run("workspace.scripts", [this], options);
  }

  /** @type {api.Workspace["approveScripts"]} */
  approveScripts(hash, options) {
    return run("workspace.approve_scripts", [this], { ...options, hash });
  }

  /** @type {api.Workspace["coverage"]} */
  coverage(model, options) {
    return run("workspace.coverage", [this], { ...options, model });
  }

  /** @type {api.Workspace["victories"]} */
  victories(options) {
    return run("workspace.victories", [this], options);
  }

  /** @type {api.Workspace["revoke"]} */
  revoke(victory, reason, options) {
    return run("workspace.revoke", [this], { ...options, victory, reason });
  }
}

class Race extends Resource {
  /** @param {import("./task.js").Result} result */
  constructor(result) {
    super(result);
    this.target = /** @type {api.Target} */ (result.value);
  }

  /** @type {typeof api.Race.new} */
  static async new(workspace, model, options) {
    return new Race(await runToResult("race.new", [workspace], { ...options, model }));
  }

  /** @type {api.Race["winner"]} */
  winner(options) {
    return run("race.winner", [this], options);
  }

  /** @type {api.Race["claim"]} */
  claim(options) {
    return run("race.claim", [this], options);
  }

  /** @type {api.Race["watch"]} */
  watch(options) {
    return run("race.watch", [this], options);
  }

  /** @type {api.Race["revoke"]} */
  revoke(reason, options) {
    return run("race.revoke", [this], { ...options, reason });
  }
}

module.exports = { init, Workspace, Race };
