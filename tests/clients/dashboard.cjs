// Uses the dashboard as an operator would. Each line on stdout asks tests/it/dashboard.rs to change the fleet.
//
//     node dashboard.cjs CHROMIUM PLAYWRIGHT URL

const assert = require("node:assert/strict");

const [executablePath, playwright, url] = process.argv.slice(2);
const { chromium } = require(playwright);

const requestStep = (step) => console.log(step);

async function runScenario(page) {
  const waitFor = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
  const textsOf = (selector) => page.locator(selector).allTextContents();
  const submitKey = async (key) => {
    await page.getByLabel("Key").fill(key);
    await page.keyboard.press("Enter");
  };

  await page.goto(url);
  await submitKey("guess");
  await waitFor("form", "That is not the key.");
  await submitKey("secret");
  await waitFor("#races .empty", "metainfer learn");
  await waitFor("#tuning .empty", "metainfer tune");

  requestStep("fail a round");
  requestStep("write notes");
  await waitFor("#races h3", "<i>袋熊</i>");
  await waitFor("#races .list", "Given up");
  assert.deepEqual((await textsOf(".lane .pip")).slice(0, 2), ["L0✓", "L1✕"]);
  await waitFor("#alerts summary", "1 file left out");
  assert.match((await textsOf("#alerts li"))[0], /^later.md is in format 2/);

  await page.keyboard.press("/");
  await page.keyboard.insertText("位置编码 BOLD");
  await waitFor("[role=status]", /^1 result$/);
  assert.deepEqual(await textsOf("#notes .list mark"), ["位置编码", "bold"]);
  await page.locator("#notes .list a").click();
  await waitFor("#reader h3", "<u>不可信</u>");
  const [prose] = await textsOf(".prose");
  for (const raw of ["<script>document.title", 'onerror="', '<b onclick="alert(1)">', "/image.png)"]) {
    assert.ok(prose.includes(raw), prose);
  }
  const tags = await page.locator(".prose *").evaluateAll((all) => all.map((element) => element.localName));
  assert.deepEqual(new Set(tags), new Set(["pre", "p", "mark", "strong", "span", "a"]));
  assert.deepEqual(await textsOf(".prose a"), ["web", "operators"]);
  await assert.rejects(
    page.locator("h1").evaluate((element) => (element.innerHTML = "")),
    /TrustedHTML/,
  );

  // An update above the reader changes neither its scroll position nor the focus.
  await page.locator("#reader").evaluate((element) => element.scrollIntoView());
  await page.getByRole("link", { name: "operators", exact: true }).focus();
  const before = await page.locator("#reader").boundingBox();
  requestStep("win");
  requestStep("tune");
  await waitFor("#races .card .badge", "Won by gpu-2");
  await waitFor("#tuning .round", "iter-001");
  assert.ok(Math.abs((await page.locator("#reader").boundingBox()).y - before.y) < 2);
  assert.deepEqual([await textsOf(":focus"), await page.locator("#q").inputValue()], [["operators"], "位置编码 BOLD"]);
  await page.keyboard.press("Enter");
  await waitFor("#reader header", "03_operators/rotary.md");
  await page.goBack();
  await waitFor("#reader h3", "不可信");

  assert.deepEqual(await textsOf(".outcome"), ["gave up", "won"]);
  assert.deepEqual(await textsOf(".bar .label"), ["evo-001", "evo-001", "★ evo-002"]);
  await page.locator(".bar[aria-current]").press("ArrowUp");
  await waitFor("#races .round", "✕ L1 correctness");
  await page.getByRole("link", { name: "First token" }).click();
  await waitFor("#tuning", "lower is better");
  assert.equal(await page.locator(".plot .range").count(), 2);
  assert.equal(await page.locator(".plot :is(.ADVANCE, .ROLLBACK)").count(), 1);

  await page.getByRole("button", { name: "中文" }).click();
  await page.setViewportSize({ width: 360, height: 740 });
  await page.reload();
  await waitFor("#races .round", "✕ L1 正确性");
  assert.deepEqual([await page.title(), await textsOf("h2")], ["MetaInfer 集群", ["竞赛", "调优", "笔记"]]);
  assert.equal(await page.locator("html").evaluate((element) => element.scrollWidth - element.clientWidth), 0);

  requestStep("lose the remote");
  await waitFor(".alert", "无法读取远端仓库");
  await waitFor("#races .card .badge", "gpu-2 获胜");
  requestStep("find the remote");
  await waitFor(".pulse", "实时");
}

async function main() {
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--no-proxy-server"] });
  try {
    const page = await browser.newPage({ locale: "en-GB", viewport: { width: 1280, height: 720 } });
    page.setDefaultTimeout(120_000);
    const [origins, errors] = [new Set(), []];
    page.on("request", (request) => origins.add(new URL(request.url()).origin));
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("dialog", (dialog) => errors.push(dialog.message()));
    page.on("console", (line) => /Content Security Policy|^Error/.test(line.text()) && errors.push(line.text()));
    await runScenario(page);
    assert.deepEqual([[...origins], errors], [[url], []]);
  } finally {
    await browser.close();
  }
}

void main();
