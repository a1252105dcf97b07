// The gates, and the learning and tuning loops, which run to completion or step by step.
"use strict";

const { call, run } = require("./task.js");

/** @import * as api from "metainfer" */

/** @type {typeof api.verify} */
const verify = (model, options) => run("gates.run", [], { ...options, model });
/** @type {typeof api.recordReference} */
const recordReference = (model, out, options) => run("reference.record", [], { ...options, model, out });

/** @type {typeof api.learn} */
const learn = (workspace, model, options) => run("learn", [], { ...options, workspace, model });
/** @type {typeof api.learnState} */
const learnState = (targetModel, options) => call("learn.state", [], { ...options, targetModel });
/** @type {typeof api.learnStep} */
const learnStep = (state, event, options) => call("learn.step", [], { ...options, state, event });

/** @type {typeof api.tune} */
const tune = (workspace, model, options) => run("tune", [], { ...options, workspace, model });
/** @type {typeof api.tuneState} */
const tuneState = (targetModel, options) => call("tune.state", [], { ...options, targetModel });
/** @type {typeof api.tuneStep} */
const tuneStep = (state, event, options) => call("tune.step", [], { ...options, state, event });

module.exports = { verify, recordReference, learn, learnState, learnStep, tune, tuneState, tuneStep };
