// Components that the three sections share.

import { h } from "./dom.js";
import { formatDate, t, translate } from "./i18n.js";

/**
 * The href of a link that changes these keys of the URL state. An empty value clears its key.
 * @type {(change: UrlState) => string}
 */
export const toHref = (change) => `#${new URLSearchParams(Object.entries(change))}`;

/**
 * Attributes of a link in a roving-tabindex group: one tab stop, with arrow keys inside.
 * @type {(key: string, change: UrlState, isCurrent: boolean, isTabStop?: boolean) => Attributes}
 */
export const navLink = (key, change, isCurrent, isTabStop = isCurrent) => ({
  "data-key": key,
  href: toHref(change),
  "aria-current": isCurrent && "true",
  tabindex: isTabStop ? 0 : -1,
});

/** @type {(title: string, list: Child, card: Child) => Child} */
export const section = (title, list, card) => [
  h("h2", { tabindex: -1 }, title),
  h("div", { class: "split" }, h("nav", { class: "list", "aria-label": title, "data-arrows": "" }, list), card),
];

/** @type {(title: string, text: string, command: string) => Child} */
export const placeholder = (title, text, command) => [
  h("h2", { tabindex: -1 }, title),
  h("div", { class: "card empty" }, h("p", {}, text), h("code", {}, command)),
];

/** @type {(kind: string, text: string) => HTMLElement} */
export const badge = (kind, text) => h("span", { class: "badge", "data-kind": kind }, text);

/** @type {(...parts: (string | false | null)[]) => string} */
export const join = (...parts) => parts.filter(Boolean).join(" · ");

/** @type {(gate: Round["gates"][number]) => string} */
export const formatGate = ([name, passed]) =>
  `${name} ${translate(t.gates, name)} ${passed ? t.outcomes.passed : t.outcomes.failed}`;

/** @type {(...entries: [mark: Child, text: string][]) => HTMLElement} */
export const legend = (...entries) =>
  h(
    "ul",
    { class: "legend" },
    entries.map(([mark, text]) => h("li", {}, mark, text)),
  );

/**
 * Details of the selected round.
 * @type {(round: Round, details: string, extra?: Child) => HTMLElement}
 */
export function roundPanel(round, details, extra) {
  const gates = round.gates.map(([name, passed]) =>
    badge(passed ? "passed" : "failed", `${passed ? "✓" : "✕"} ${name} ${translate(t.gates, name)}`),
  );
  return h(
    "div",
    { class: "round" },
    h(
      "p",
      { class: "row" },
      h("strong", {}, round.name),
      badge(round.verdict, translate(t.verdicts, round.verdict)),
      h("span", { class: "quiet" }, join(details, formatDate(round.time))),
      h("a", { class: "end", href: toHref({ note: round.path }) }, t.summary),
    ),
    h("p", { class: "row" }, gates.length > 0 ? gates : badge("", t.noGates), h("span", {}, round.reason)),
    extra,
  );
}
