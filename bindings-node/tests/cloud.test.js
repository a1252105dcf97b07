"use strict";

const assert = require("node:assert/strict");
const { execFileSync, spawn } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const readline = require("node:readline");
const { test } = require("node:test");
const { HELLO, TINY, assertDeclared, loadEngine, makeTempDir, matchError } = require("./support.js");
const { Client, CloudError, ModelError, Nomad, Tunnel, down, fetchModel, up } = require("metainfer");

const CHAT_BODY = { messages: HELLO, max_tokens: 2 };
const SSHD = "/usr/sbin/sshd";

/** Starts a local sshd and returns its SSH command. It accepts the key `user` in `home`. */
async function startSshd(t, home) {
  if (!fs.existsSync(SSHD)) {
    assert.ok(!process.env.CI, "install openssh-server");
    return t.skip("there is no sshd");
  }
  for (const key of ["host", "user"]) execFileSync("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-f", key], { cwd: home });
  if (process.getuid() === 0) fs.mkdirSync("/run/sshd", { recursive: true });
  const server = await (await loadEngine(t)).serve({ port: 0 });
  await server.close();
  const settings = [`ListenAddress=127.0.0.1:${server.port}`, `AuthorizedKeysFile="${home}/user.pub"`, "StrictModes=no", "PidFile=none", "UsePAM=yes"];
  const sshd = spawn(SSHD, ["-D", "-e", "-f", os.devNull, "-h", `${home}/host`, ...settings.map((setting) => `-o${setting}`)]);
  t.after(() => sshd.kill("SIGKILL"));
  for await (const line of readline.createInterface(sshd.stderr)) {
    if (line.includes("listening")) return `ssh -p ${server.port} ${os.userInfo().username}@127.0.0.1`;
  }
  throw new Error("sshd did not start");
}

test("a local directory is not downloaded, and a model missing from an object store is a ModelError", async (t) => {
  const fetched = await fetchModel(TINY);
  assert.deepEqual([fetched.path, fetched.downloadedBytes], [TINY, 0]);
  assertDeclared({ Fetched: fetched });
  const s3 = { endpoint: (await (await loadEngine(t)).serve({ port: 0 })).url, region: "r", keyId: "id", secret: "s" };
  await assert.rejects(fetchModel("s3://bucket/m", { s3, out: path.join(makeTempDir(), "m") }), ModelError);
});

test("up starts this package as a server, and down stops it", async (t) => {
  const [dir, steps] = [makeTempDir(), []];
  t.after(() => down({ dir }));
  const started = await up({ model: TINY, dir, port: 0, threads: 1, allowCpu: true, apiKey: "sesame", onProgress: ({ data }) => steps.push(data.step) });
  assertDeclared({ UpReceipt: started });
  assert.ok(steps.includes("wait"), steps);
  assert.ok((await (await Client.open(started.url, { apiKey: "sesame" })).chat(CHAT_BODY)).choices);
  assert.deepEqual([await down({ dir }), await down({ dir })], [started.pid, null]);
  await assert.rejects(up({ config: path.join(dir, "nothing"), dir }), matchError(CloudError, "up_failed", 500, /步骤/));
});

test("a tunnel forwards to a server", async (t) => {
  const home = makeTempDir();
  const line = await startSshd(t, home);
  if (!line) return;
  const server = await (await loadEngine(t)).serve({ port: 0 });
  const tunnel = await Tunnel.open(line, { key: `${home}/user`, port: 0, remotePort: server.port });
  t.after(() => tunnel.close());
  assert.deepEqual(tunnel.state(), { state: "up", reason: null });
  assert.ok((await (await Client.open(tunnel.url)).health()).ready);
  await assert.rejects(Tunnel.open(line, { key: `${home}/host`, port: 0 }), matchError(CloudError, "login_refused", 403));
});

test("the nomad adopts a machine, runs until it is aborted, and stops it", async (t) => {
  const home = makeTempDir();
  const line = await startSshd(t, home);
  if (!line) return;
  const write = (name, text) => fs.writeFileSync(path.join(home, name), text);
  write("metainfer", `#!/bin/sh\nexec '${process.execPath}' '${require.resolve("../lib/command.js")}' "$@"\n`);
  write("gpu.toml", `[models.tiny]\npath = '${TINY}'\nthreads = 1\n`);
  write("nomad.toml", `binary = "metainfer"\nserver_config = "gpu.toml"\nssh_key = "user"\nremote_dir = '${home}/up'
    pass_env = ["METAINFER_HOME", "MY_KEY"]\nup_args = ["--port", "0", "--allow-cpu"]`);
  t.after(() => down({ dir: `${home}/up` }));
  const nomad = await Nomad.open(`${home}/nomad.toml`, { variables: { MY_KEY: "sesame" } });
  t.after(() => nomad.close());

  assert.ok((await nomad.dryRun("go", { line })).length > 0);
  const report = await nomad.go({ line });
  assert.equal(report.status, "serving", report.problem);
  assertDeclared({ NomadReport: report });
  assert.ok((await (await Client.fromEndpointFile(`${home}/inference-endpoint.json`)).chat(CHAT_BODY)).choices);
  const controller = new AbortController();
  await nomad.run({ signal: controller.signal, onProgress: () => controller.abort() });
  assert.equal((await nomad.off()).problem, null);
  assert.equal((await nomad.report()).status, "off");
});
