// A race as a timeline: a lane for each machine, a bar for each round, and its gates in the bar.

import { h } from "./dom.js";
import { badge, navLink, placeholder, formatGate, join, legend, roundPanel, section, toHref } from "./components.js";
import { timeScale } from "./scales.js";
import { formatTime, formatDate, formatDuration, t, translate } from "./i18n.js";

/** Summaries have a resolution of one second, so a fast round may have zero duration. */
const MIN_BAR_MS = 500;
const LABEL_WIDTH = 110;
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** @type {(races: RaceSummary[], race: Race | undefined, urlState: UrlState, width: number) => Child} */
export function racesSection(races, race, urlState, width) {
  if (races.length === 0) return placeholder(t.races, t.noRaces, "metainfer learn distilbert/distilgpt2 --learners 3");
  const list = races.map(({ id, model, state, machines, time }) =>
    h(
      "a",
      navLink(id, { race: id, evo: "" }, id === urlState.race),
      h("span", { class: "name", title: model }, model),
      badge(state, t.states[state]),
      h("small", {}, join(machines > 0 && t.machines(machines), formatDate(time))),
    ),
  );
  return section(t.races, list, race && raceCard(race, urlState, width));
}

/** @type {(race: Race, urlState: UrlState, width: number) => HTMLElement} */
function raceCard(race, urlState, width) {
  const rounds = race.lanes.flatMap((lane) => lane.rounds).toSorted((a, b) => a.time - b.time);
  const winning = rounds.find((round) => findVictory(race, round)?.revoked === null);
  const selected = rounds.find((round) => round.path === urlState.evo) ?? winning ?? rounds.at(-1);
  const elapsed =
    race.began !== null && race.time !== null && rounds.length > 0 && formatDuration(race.time - race.began);
  const kind = translate(t.kinds, race.id.split("-")[0]);
  return h(
    "article",
    { class: "card", "data-key": race.id },
    h(
      "header",
      {},
      h(
        "div",
        {},
        h("h3", {}, race.model),
        h("p", { class: "quiet" }, join(kind, t.rounds(rounds.length), elapsed, race.id)),
      ),
      badge(race.state, race.winner === null ? t.states[race.state] : `★ ${t.wonBy(race.winner)}`),
    ),
    selected && timeline(race, selected, width),
    selected && roundPanel(selected, describe(selected)),
    race.victories.map(victoryDetails),
  );
}

/** @type {(race: Race, round: Round) => Victory | undefined} */
const findVictory = (race, round) =>
  race.victories.find((victory) => victory.machine === round.machine && victory.round === round.name);

/** @type {(round: Round) => string} */
const describe = (round) =>
  join(round.machine, translate(t.phases, round.phase), formatDuration(round.time - round.began));

/** @type {(fraction: number) => string} */
const toCssPercent = (fraction) => `${(fraction * 100).toFixed(3)}%`;

/** @type {(from: number, until: number) => string} */
const spanStyle = (from, until) => `left: ${toCssPercent(from)}; width: ${toCssPercent(until - from)}`;

/** @type {(race: Race, selected: Round, width: number) => Child} */
function timeline(race, selected, width) {
  const lanes = race.lanes
    .toSorted((a, b) => compareNames(a.machine, b.machine))
    .map((lane) => ({ lane, bars: layOutBars(lane) }));
  const maxTicks = Math.max(2, Math.floor((width * 0.7) / LABEL_WIDTH));
  const { scale, ticks, hasDays, gaps } = timeScale(
    lanes.flatMap(({ bars }) => bars),
    maxTicks,
  );

  const rows = lanes.map(({ lane, bars }) => {
    const outcome = getOutcome(race, lane);
    return h(
      "div",
      { class: "lane", "data-key": lane.machine, "data-row": "" },
      h("span", { class: "name", title: join(lane.machine, lane.hardware) }, lane.machine),
      h(
        "div",
        { class: "track" },
        bars.map((bar) => roundBar(race, bar.round, selected, spanStyle(scale(bar.began), scale(bar.time)))),
      ),
      h("span", { class: "outcome", "data-kind": outcome }, t.lanes[outcome]),
    );
  });
  const marks = [
    ticks.map((time) =>
      h(
        "span",
        { class: "tick", style: `left: ${toCssPercent(scale(time))}` },
        hasDays ? formatDate(time) : formatTime(time),
      ),
    ),
    gaps.map(([from, until]) => h("span", { class: "fold", title: t.pause, style: spanStyle(from, until) })),
  ];
  const phases = Object.entries(t.phases).filter(([phase]) =>
    lanes.some(({ bars }) => bars.some((bar) => bar.round.phase === phase)),
  );
  return [
    h(
      "div",
      { class: lanes.length > 8 ? "timeline dense" : "timeline", "data-arrows": "choose" },
      h("div", { class: "axis", "aria-hidden": "true" }, marks),
      rows,
    ),
    legend(
      ...phases.map(([phase, text]) => legendEntry(h("i", { class: "swatch", "data-phase": phase }), text)),
      [gateIndicator(["", true]), t.gatePassed],
      [gateIndicator(["", false]), t.gateFailed],
      [h("i", { class: "swatch ungated" }), t.noGates],
      ...gaps.slice(0, 1).map(() => legendEntry(h("i", { class: "swatch fold" }), t.pause)),
    ),
  ];
}

/** @type {(mark: Child, text: string) => [Child, string]} */
const legendEntry = (mark, text) => [mark, text];

/** @param {Lane} lane */
function layOutBars(lane) {
  let time = -Infinity;
  return lane.rounds
    .toSorted((a, b) => a.time - b.time)
    .map((round) => {
      const began = Math.max(round.began, time);
      time = Math.max(round.time, began + MIN_BAR_MS);
      return { round, began, time };
    });
}

/** @type {(race: Race, lane: Lane) => keyof typeof t.lanes} */
function getOutcome(race, { machine, rounds }) {
  const last = rounds[rounds.length - 1];
  if (race.winner === machine) return "won";
  if (findVictory(race, last)) return "revoked";
  if (last.verdict === "PAUSE") return "left";
  return race.winner !== null || last.verdict === "DONE" ? "lost" : "racing";
}

/** @type {(race: Race, round: Round, selected: Round, style: string) => HTMLElement} */
function roundBar(race, round, selected, style) {
  const label = join(round.name, describe(round), translate(t.verdicts, round.verdict), ...round.gates.map(formatGate));
  return h(
    "a",
    {
      ...navLink(round.path, { race: race.id, evo: round.path }, round === selected),
      class: round.gates.length > 0 ? "bar" : "bar ungated",
      "data-phase": round.phase,
      style,
      title: label,
      "aria-label": label,
    },
    h("span", { class: "label" }, findVictory(race, round)?.revoked === null && "★ ", round.name),
    round.gates.map(gateIndicator),
  );
}

/** @type {(gate: Round["gates"][number]) => HTMLElement} */
const gateIndicator = ([name, passed]) =>
  h("i", { class: "pip", "data-kind": passed ? "passed" : "failed" }, h("span", {}, `${name}${passed ? "✓" : "✕"}`));

/** @param {Victory} victory */
function victoryDetails({ name, machine, time, recipe, checks, revoked }) {
  const rows = checks.map(([gate, check, outcome, summary]) =>
    h(
      "tr",
      {},
      [gate, check, badge(outcome, translate(t.outcomes, outcome)), summary].map((cell) => h("td", {}, cell)),
    ),
  );
  const heading = revoked === null ? t.wonBy(machine) : join(t.revoked(machine), revoked);
  return h(
    "details",
    { class: "victory", "data-key": name },
    h("summary", {}, join(heading, formatDate(time), t.checks(checks.length))),
    recipe && h("p", {}, h("a", { href: toHref({ note: recipe }) }, t.recipe)),
    h("table", {}, rows),
  );
}
