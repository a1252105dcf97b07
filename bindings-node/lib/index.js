// The package. `import` finds the names by parsing, so each module must assign an object literal to `module.exports`.
"use strict";

module.exports = {
  ...require("./cloud.js"),
  ...require("./engine.js"),
  ...require("./errors.js"),
  ...require("./gateway.js"),
  ...require("./knowledge.js"),
  ...require("./loops.js"),
};
