// Polls the server, keeps the user's selection in the URL fragment, and renders the page.

import { h, patch } from "./dom.js";
import { notesSection, PAGE_SIZE } from "./notes.js";
import { join } from "./components.js";
import { racesSection } from "./races.js";
import { tuningSection } from "./tuning.js";
import { t, setLanguage } from "./i18n.js";

/** In milliseconds. */
const [POLL_INTERVAL, SEARCH_DEBOUNCE, REQUEST_TIMEOUT] = [1000, 150, 15_000];
/** In pixels. */
const MIN_PLOT_WIDTH = 240;
/** @type {Partial<Record<string, number>>} */
const ARROW_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

let urlState = parseUrlState(location.hash);
let apiKey = accessStorage("sessionStorage", "key");
/** @type {Status | undefined} */
let status;
/** @type {"key" | "unreachable" | undefined} */
let failure;
/** @type {{ fleet: Fleet, race?: Race, run?: Run, results: SearchResults, note?: Note | string } | undefined} */
let data;
/** The responses that `data` was built from, keyed by commit and URL. @type {Map<string, unknown>} */
let responseCache = new Map();
/** The commit that is shown or being loaded. */
let loadedCommit = "";
let [loadCount, searchTimer] = [0, 0];

class HttpError extends Error {
  /** @param {number} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @param {string} url */
async function fetchJson(url) {
  const headers = new Headers(apiKey ? { authorization: `Bearer ${apiKey}` } : {});
  const response = await fetch(`api/${url}`, { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT) });
  const body = await response.json();
  if (!response.ok) throw new HttpError(response.status, body.error.message);
  return body;
}

/** A load that a later one supersedes is discarded. */
async function load() {
  const [loadId, commit, usedResponses] = [++loadCount, status?.commit ?? "", new Map()];
  /** @type {(route: string, query?: Record<string, string>) => Promise<any>} */
  const get = async (route, query) => {
    const url = `${route}?${new URLSearchParams(query)}`;
    const body = responseCache.get(commit + url) ?? (await fetchJson(url));
    usedResponses.set(commit + url, body);
    return body;
  };
  loadedCommit = commit;
  const limit = String(Math.max(parseInt(urlState.limit ?? "") || 0, PAGE_SIZE));
  const searchQuery = { q: urlState.q ?? "", folder: urlState.folder ?? "", limit };
  /** @type {[Fleet, SearchResults]} */
  const [fleet, results] = await Promise.all([get("fleet"), get("notes", searchQuery)]);
  if (loadId !== loadCount) return;
  // Persist the default selection, so that new data does not change it.
  urlState.race = (fleet.races.find(({ id }) => id === urlState.race) ?? fleet.races.at(0))?.id;
  urlState.run = (fleet.runs.find(({ id }) => id === urlState.run) ?? fleet.runs.at(0))?.id;
  urlState.note ||= results.entries.at(0)?.path;
  const [race, run, note] = await Promise.all([
    urlState.race && get("race", { id: urlState.race }),
    urlState.run && get("run", { id: urlState.run }),
    urlState.note && get("note", { path: urlState.note }).catch(toNoteErrorMessage),
  ]);
  if (loadId !== loadCount) return;
  [data, responseCache] = [{ fleet, race, run, results, note }, usedResponses];
  render();
}

/** @param {unknown} error */
function toNoteErrorMessage(error) {
  if (error instanceof HttpError && error.code !== 401) return error.message;
  throw error;
}

/** @param {() => Promise<void>} action */
async function runAndRender(action) {
  try {
    await action();
    failure = undefined;
  } catch (error) {
    loadedCommit = "";
    failure = error instanceof HttpError && error.code === 401 ? "key" : "unreachable";
  }
  renderFrame();
}

const poll = () =>
  runAndRender(async () => {
    status = await fetchJson("status");
    if (status?.commit !== loadedCommit) await load();
  });

async function keepPolling() {
  if (!document.hidden && failure !== "key") await poll();
  setTimeout(keepPolling, POLL_INTERVAL);
}

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(id: string) => HTMLInputElement} */
const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

function render() {
  renderFrame();
  if (!data) return;
  const { fleet, race, run, results, note } = data;
  patch(byId("notes"), notesSection(results, note, urlState));
  if (document.activeElement !== inputById("q")) inputById("q").value = urlState.q ?? "";
  inputById("directory").value = urlState.folder ?? "";
  // All cards are as wide as the reader, so a plot can be sized exactly.
  const reader = byId("reader");
  const width = Math.max(reader.clientWidth - 2 * parseFloat(getComputedStyle(reader).paddingLeft), MIN_PLOT_WIDTH);
  patch(byId("races"), racesSection(fleet.races, race, urlState, width));
  patch(byId("tuning"), tuningSection(fleet.runs, run, urlState, width));
}

function renderFrame() {
  [document.documentElement.lang, document.title] = [t.language, t.title];
  const isLive = !failure && !status?.error;
  const { races, runs, notes, problems = [], problem_count = 0 } = data?.fleet ?? {};
  /** @type {["races" | "tuning" | "notes", number | undefined][]} */
  const counts = [
    ["races", races?.length],
    ["tuning", runs?.length],
    ["notes", notes],
  ];
  patch(
    byId("top"),
    h("h1", {}, h("img", { src: "icon.svg", alt: "" }), h("span", {}, "MetaInfer")),
    h(
      "nav",
      {},
      data && counts.map(([id, count]) => h("a", { href: `#${id}` }, t[id], " ", h("small", {}, String(count)))),
    ),
    h("span", { class: isLive ? "pulse live" : "pulse" }, isLive ? t.live : t.stale),
    h("button", { id: "language", type: "button", lang: t.other.language }, t.other.name),
  );
  patch(
    byId("alerts"),
    failure === "key" && keyForm(),
    failure === "unreachable" && h("p", { class: "alert" }, t.serverDown),
    !failure && status?.error && h("p", { class: "alert" }, t.remoteDown, " ", h("small", {}, status.error)),
    problem_count > 0 &&
      h(
        "details",
        { class: "alert mild" },
        h("summary", {}, t.unreadable(problem_count)),
        h(
          "ul",
          {},
          problems.map((reason) => h("li", {}, reason)),
          problem_count > problems.length && h("li", {}, "…"),
        ),
      ),
  );
  patch(byId("source"), status && join(status.remote, status.commit.slice(0, 12)));
}

const keyForm = () =>
  h(
    "form",
    { class: "card empty" },
    h("p", {}, apiKey ? t.keyInvalid : t.keyRequired),
    h("input", { id: "key", type: "password", required: "", pattern: "\\s*[!-~]+\\s*", "aria-label": t.key }),
    " ",
    h("button", {}, t.open),
  );

/** @type {(hash: string) => UrlState} */
function parseUrlState(hash) {
  return Object.fromEntries(new URLSearchParams(hash.slice(1)));
}

/** @type {(change: UrlState, method?: "pushState" | "replaceState") => Promise<void>} */
function navigate(change, method = "replaceState") {
  const url = () => `#${new URLSearchParams(Object.entries(urlState).filter(([, value]) => value))}`;
  // Save the default selection in the history entry that Back returns to.
  if (method === "pushState") history.replaceState(null, "", url());
  urlState = { ...urlState, ...change };
  history[method](null, "", url());
  return runAndRender(load);
}

/** @param {Element} link */
async function followLink(link) {
  const hash = link.getAttribute("href") ?? "";
  if (!hash.includes("=")) return reveal(byId(hash.slice(1)).querySelector("h2"));
  const [change, list] = [parseUrlState(hash), link.closest(".list")];
  const count = list?.querySelectorAll("[data-key]").length ?? 0;
  await navigate(change, change.note || change.q ? "pushState" : "replaceState");
  if (change.q) reveal(inputById("q"));
  if (change.limit) focus(list?.querySelectorAll("a")[count]);
  if (!change.note) return;
  const { top, left } = byId("reader").getBoundingClientRect();
  const isSideBySide = list !== null && left >= list.getBoundingClientRect().right;
  if (!isSideBySide) reveal(byId("reader"));
  else if (top < 0) byId("reader").scrollIntoView();
}

/** @param {Element | null | undefined} element */
function focus(element) {
  if (element instanceof HTMLElement || element instanceof SVGElement) element.focus();
}

/** @param {Element | null} element */
function reveal(element) {
  element?.scrollIntoView();
  focus(element);
}

/** Up and Down move between lanes, if there are any. @param {KeyboardEvent} event */
function moveWithArrows(event) {
  const [step, link] = [ARROW_STEPS[event.key], event.target];
  const group = link instanceof Element && link.closest("[data-arrows]");
  if (!step || !group) return;
  event.preventDefault();
  const row = /Up|Down/.test(event.key) ? link.closest("[data-row]") : null;
  const items = [...group.querySelectorAll(row ? "[data-row]" : "a")];
  const item = items[Math.min(Math.max(items.indexOf(row ?? link) + step, 0), items.length - 1)];
  const inRow = item.querySelectorAll("a");
  const next = row ? inRow[Math.min([...(link.parentElement?.children ?? [])].indexOf(link), inRow.length - 1)] : item;
  focus(next);
  if (group.getAttribute("data-arrows") === "choose") void followLink(next);
}

/**
 * Writes `value` if set, then reads the item. The page also works if the browser forbids storage.
 * @type {(storage: "localStorage" | "sessionStorage", name: string, value?: string) => string}
 */
function accessStorage(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`metainfer-${name}`, value);
    return window[storage].getItem(`metainfer-${name}`) ?? "";
  } catch {
    return value ?? "";
  }
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof Element) || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const link = event.target.closest("a[href^='#']");
  if (link) {
    event.preventDefault();
    void followLink(link);
  } else if (event.target.id === "language") {
    setLanguage(accessStorage("localStorage", "language", t.other.language));
    render();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "/" && data && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    reveal(inputById("q"));
  }
  moveWithArrows(event);
});

/** Ignores unfinished IME composition. @param {Event} event */
function search(event) {
  if (event.target === inputById("key") || (event instanceof InputEvent && event.isComposing)) return;
  const change = { q: inputById("q").value, folder: inputById("directory").value, limit: "" };
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => navigate(change), event.target === inputById("q") ? SEARCH_DEBOUNCE : 0);
}
document.addEventListener("input", search);
document.addEventListener("compositionend", search);

document.addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = accessStorage("sessionStorage", "key", inputById("key").value.trim());
  void poll();
});

addEventListener("popstate", () => {
  urlState = parseUrlState(location.hash);
  if (data) inputById("q").value = urlState.q ?? "";
  void runAndRender(load);
});
addEventListener("resize", render);

setLanguage(accessStorage("localStorage", "language") || navigator.language);
void keepPolling();
