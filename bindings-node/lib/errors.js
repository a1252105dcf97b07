// One class for each kind of error that the core reports.
"use strict";

class MetaInferError extends Error {
  /**
   * @param {{ message: string, code: string, status: number }} error
   * @param {ErrorOptions} [options]
   */
  constructor({ message, code, status }, options) {
    super(message, options);
    this.name = new.target.name;
    this.code = code;
    this.status = status;
  }
}

class InvalidRequestError extends MetaInferError {}
class ModelError extends MetaInferError {}
class UpstreamError extends MetaInferError {}
class BusyError extends MetaInferError {}
class ClosedError extends MetaInferError {}
/** Named like Node's own, which callers detect by `error.name`. */
class AbortError extends MetaInferError {}
class KnowledgeError extends MetaInferError {}
class LearningError extends MetaInferError {}
class CloudError extends MetaInferError {}
class InternalError extends MetaInferError {}

module.exports = {
  MetaInferError,
  InvalidRequestError,
  ModelError,
  UpstreamError,
  BusyError,
  ClosedError,
  AbortError,
  KnowledgeError,
  LearningError,
  CloudError,
  InternalError,
};
