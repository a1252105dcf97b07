// The notes section: the search form, its results, and the selected note.

import { h } from "./dom.js";
import { badge, navLink, join, toHref } from "./components.js";
import { formatDate, t, translate } from "./i18n.js";

export const PAGE_SIZE = 50;

/** @type {(results: SearchResults, note: Note | string | undefined, urlState: UrlState) => Child} */
export function notesSection(results, note, urlState) {
  const words = (urlState.q ?? "").split(/\s+/).filter(Boolean);
  const isListed = results.entries.some(({ path }) => path === urlState.note);
  const entries = results.entries.map(({ path, title, directory, machine, time, severity, reports, excerpt }, index) =>
    h(
      "a",
      navLink(path, { note: path }, path === urlState.note, isListed ? path === urlState.note : index === 0),
      h("span", { class: "name", title, lang: detectLanguage(title) }, highlight(title, words)),
      severity && badge(severity, translate(t.severities, severity)),
      h(
        "small",
        {},
        join(translate(t.directories, directory), reports > 1 ? t.reports(reports) : machine, formatDate(time)),
      ),
      excerpt && h("small", { class: "excerpt", lang: detectLanguage(excerpt) }, highlight(excerpt, words)),
    ),
  );
  const nextLimit = String(entries.length + 2 * PAGE_SIZE);
  const directories = results.directories.map(([name, count]) =>
    h("option", { "data-key": name, value: name }, `${translate(t.directories, name)} (${count})`),
  );
  return [
    h("h2", { tabindex: -1 }, t.notes),
    h(
      "div",
      { class: "split" },
      h(
        "div",
        { class: "finder", role: "search" },
        h("input", {
          id: "q",
          type: "search",
          placeholder: t.search,
          "aria-label": t.search,
          "aria-keyshortcuts": "/",
          maxlength: 200,
        }),
        h(
          "div",
          { class: "row" },
          h(
            "select",
            { id: "directory", "aria-label": t.directory },
            h("option", { value: "" }, t.allDirectories),
            directories,
          ),
          h("span", { class: "quiet end", role: "status" }, t.found(results.total)),
        ),
        h(
          "nav",
          {
            class: "list",
            "aria-label": t.notes,
            "data-arrows": "",
            "data-key": join(urlState.q ?? "", urlState.folder ?? ""),
          },
          entries,
          entries.length === 0 && h("p", { class: "quiet" }, t.noResults),
          entries.length < results.total && h("a", { class: "more", href: toHref({ limit: nextLimit }) }, t.more),
        ),
      ),
      typeof note === "object"
        ? noteView(note, words)
        : h("div", { id: "reader", class: "card empty", tabindex: -1 }, h("p", {}, note ?? t.noNotes)),
    ),
  ];
}

/** @type {(note: Note, words: string[]) => HTMLElement} */
function noteView({ path, title, fields, body, related }, words) {
  const links = related.map((other) =>
    h("li", {}, h("a", { href: toHref({ note: other.path }) }, other.title), " ", h("small", {}, other.origin)),
  );
  return h(
    "article",
    { id: "reader", class: "card", "data-key": path, tabindex: -1, "aria-label": title },
    h("header", {}, h("div", {}, h("h3", { lang: detectLanguage(title) }, title), h("p", { class: "quiet" }, path))),
    renderTokens(body, words),
    fields.length > 0 &&
      h(
        "dl",
        {},
        fields.map(([key, value]) => [h("dt", {}, key), h("dd", {}, value)]),
      ),
    links.length > 0 && h("div", { class: "related" }, h("strong", {}, t.related), h("ul", {}, links)),
  );
}

/** @type {(tokens: Token[], words: string[]) => HTMLElement} */
function renderTokens(tokens, words) {
  const open = [
    h("div", { class: "prose", lang: detectLanguage(tokens.filter((token) => typeof token === "string").join("")) }),
  ];
  for (const token of tokens) {
    const parent = open[open.length - 1];
    if (token === null) open.pop();
    else if (typeof token === "string") for (const part of highlight(token, words)) parent.append(part);
    else open.push(parent.appendChild(createElement(token)));
  }
  return open[0];
}

/** @param {Exclude<Token, string | null>} token */
function createElement(token) {
  if ("url" in token)
    return h("a", { href: token.url, title: token.url, target: "_blank", rel: "noopener noreferrer" });
  if ("start" in token) return h("ol", { start: token.start });
  if ("tag" in token) return h(token.tag);
  // A search also matches paths.
  return h("a", { href: toHref(token.path.endsWith("/") ? { q: token.path, folder: "" } : { note: token.path }) });
}

/** @type {(text: string, words: string[]) => (string | HTMLElement)[]} */
function highlight(text, words) {
  if (words.length === 0) return [text];
  const pattern = new RegExp(`(${words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|")})`, "iu");
  return text.split(pattern).map((part, index) => (index % 2 === 1 ? h("mark", {}, part) : part));
}

/**
 * Without `lang`, an English page may render Chinese with Japanese glyphs.
 * @type {(text: string) => string}
 */
const detectLanguage = (text) => (/\p{Script=Han}/u.test(text) ? "zh-CN" : "en");
