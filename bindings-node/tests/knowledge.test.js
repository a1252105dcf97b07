"use strict";

const assert = require("node:assert/strict");
const path = require("node:path");
const { test } = require("node:test");
const { AbortError, KnowledgeError, Race, Workspace, init } = require("metainfer");
const {
  HELLO, RECIPE, ROOT, TINY, assertDeclared, copyTinyModel, createWorkspaces, loadEngine, makeTempDir, matchError,
  spawnServer,
} = require("./support.js");

test("published files and notes are read by a peer", async () => {
  const [first, second] = await createWorkspaces("1", "2");
  const file = "notebooks-cn/06_experience/My_Notes.md";
  const note = { kind: "issue", title: "第 0 层不一致", body: "正文", round: "evo-001", rootCause: "旋转方式不对" };
  const notes = [{ ...note, frontMatter: { my_key: "kept" } }];
  const published = await first.publish("Report", { files: { [file]: "# 笔记\n" }, notes });
  const synced = await second.sync();
  const issues = await second.issues();
  const found = await second.notes({ query: "旋转方式不对" });

  assert.deepEqual([second.machineId, published.published, synced.pulled], ["2", "pushed", true]);
  assert.deepEqual([await second.read(file), await second.read("none.md")], ["# 笔记\n", null]);
  assert.ok((await second.list({ folder: path.dirname(file) })).includes(file));
  assert.equal(issues.find((issue) => issue.rootCause === note.rootCause).notes[0].frontMatter.my_key, "kept");
  assert.deepEqual(found.map(({ title }) => title), [note.title]);
  assert.equal((await Workspace.open(second.folder)).remote, first.remote);
  assertDeclared({
    InitReport: await init(path.join(makeTempDir(), "other.git")),
    Published: published,
    SyncReport: synced,
    "Issue[]": issues,
    "Note[]": found,
    "Diagnosis[]": await second.doctor(),
  });

  const contract = { files: { "notebooks-cn/00_contracts/easier.md": "" }, writer: "learner" };
  await assert.rejects(first.publish("Relax", contract), matchError(KnowledgeError, "forbidden", 403));
  await assert.rejects(Workspace.open(makeTempDir()), matchError(KnowledgeError, "not_a_workspace", 404));
});

test("a fleet's scripts are approved by their hash", async () => {
  const [workspace] = await createWorkspaces("1");
  assert.equal(await workspace.scripts(), null);
  await workspace.publish("Add a check", { files: { "scripts/test_more.sh": "true\n" } });
  const scripts = await workspace.scripts();
  await workspace.approveScripts(scripts.hash);
  assert.deepEqual([scripts.approved, (await workspace.scripts()).approved], [false, true]);
  assertDeclared({ Scripts: scripts });
});

test("a race has one winner, whose recipe the loser can load until it is revoked", async (t) => {
  const model = copyTinyModel({ model_type: "novel" });
  const recipe = RECIPE.replace(/^name = .*$/m, 'name = "novel"').replace(/^model_types = .*$/m, 'model_types = ["novel"]');
  const workspaces = await createWorkspaces("1", "2");
  const races = await Promise.all(workspaces.map((workspace) => Race.new(workspace, model, { label: "novel" })));
  const uncovered = await workspaces[1].coverage(model);
  assert.deepEqual([uncovered.covered, await races[0].winner()], [false, null]);
  await assert.rejects(races[0].watch({ signal: AbortSignal.timeout(50) }), matchError(AbortError, "cancelled", 499));

  const watched = races[1].watch({ intervalSeconds: 0.05 });
  const evidence = { my_key: { otherKey: 1 } };
  const claims = await Promise.all(races.map((race) => race.claim({ recipe, evidence })));
  const victory = await watched;
  assert.deepEqual(claims.map((claim) => claim.verdict).toSorted(), ["lost", "won"]);
  assert.deepEqual(claims.map((claim) => claim.victory), [victory, victory]);
  assert.deepEqual([victory.evidence, victory.target], [evidence, races[0].target.id]);

  const loser = workspaces.find((workspace) => workspace.machineId !== victory.machine);
  const status = await loser.status();
  assert.deepEqual([status.victories, await loser.victories({ modelType: "novel" })], [[victory], [victory]]);
  assert.equal((await loadEngine(t, model, { workspace: loser })).info().recipe, "novel");

  const revocation = await loser.revoke(victory.name, "it was a test");
  assert.equal(await races[0].winner(), null);
  assert.equal((await races[0].claim({ recipe })).verdict, "won");
  assert.equal((await races[1].revoke("so was that")).reason, "so was that");
  assertDeclared({ Target: races[0].target, "Verdict[]": claims, Status: status, Revocation: revocation, Coverage: uncovered });
});

test("the console example checks a token, streams chat and shows the race", async (t) => {
  const [workspace] = await createWorkspaces("console");
  await (await Race.new(workspace, TINY)).claim({ recipe: RECIPE });
  const args = [path.join(ROOT, "examples", "console.mjs"), TINY, workspace.folder];
  const { url } = await spawnServer(t, args, { CONSOLE_TOKEN: "secret", PORT: "0" });
  const request = (route, token, body) =>
    fetch(url + route, { headers: { authorization: `Bearer ${token}` }, ...(body && { method: "POST", body }) });
  const chat = JSON.stringify({ messages: HELLO, max_tokens: 5, ignore_eos: true, stream: true });

  assert.equal((await request("/race", "wrong")).status, 401);
  assert.equal((await request("/v1/chat/completions", "wrong", chat)).status, 401);
  assert.equal((await request("/v1/chat/completions", "secret", "{")).status, 400);
  assert.equal((await request("/v1/chat/completions", "secret", " ".repeat(2 ** 20 + 1))).status, 413);
  assert.match(await (await request("/v1/chat/completions", "secret", chat)).text(), /"length".*data: \[DONE\]\n\n$/s);
  assert.deepEqual((await (await request("/race", "secret")).json()).victories.map(({ machine }) => machine), ["console"]);
});
