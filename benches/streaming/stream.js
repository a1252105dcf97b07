// The Node side of run.py. For each line on stdin it streams one completion, and prints its tokens and seconds.
"use strict";

const readline = require("node:readline");

async function main() {
  const [directory, model, precision, question, tokens] = process.argv.slice(2);
  // By its path, since in this repository the name would mean the development build.
  const { Engine } = require(directory);
  const engine = await Engine.load(model, { precision, workspace: false });
  const request = { maxTokens: Number(tokens), temperature: 0, ignoreEos: true };
  for await (const _ of readline.createInterface({ input: process.stdin })) {
    const start = performance.now();
    let count = 0;
    for await (const chunk of engine.stream([{ role: "user", content: question }], request)) {
      count += chunk.tokens.length;
    }
    console.log(count, (performance.now() - start) / 1000);
  }
}

main();
