// A tuning run as a plot: in each round the candidate's samples next to the baseline's, and the verdict.

import { h, svg } from "./dom.js";
import { navLink, placeholder, join, legend, roundPanel, section, toHref } from "./components.js";
import { niceTicks } from "./scales.js";
import { formatDate, formatMetric, formatPercent, t, translate } from "./i18n.js";

/** @type {Record<string, string>} */
const UNITS = { throughput_tok_s: "tok/s", ttft_ms: "ms", tpot_ms: "ms" };
/** In pixels. Rounds that were not timed are drawn in a row between the plot and its labels. */
const [LEFT, TOP, BOTTOM, UNTIMED, HEIGHT] = [48, 18, 178, 191, 216];
const LABEL_WIDTH = 56;
const MAX_KEPT_ROUNDS = 12;

/** @type {(runs: RunSummary[], run: Run | undefined, urlState: UrlState, width: number) => Child} */
export function tuningSection(runs, run, urlState, width) {
  if (runs.length === 0) return placeholder(t.tuning, t.noRuns, "metainfer tune HuggingFaceTB/SmolLM2-135M-Instruct");
  const list = runs.map(({ id, model, machine, gain, round_count, time }) =>
    h(
      "a",
      navLink(id, { run: id, iter: "" }, id === urlState.run),
      h("span", { class: "name", title: model }, model),
      h("span", { class: gain ? "gain" : "quiet" }, formatPercent(gain)),
      h("small", {}, join(machine, t.rounds(round_count), formatDate(time))),
    ),
  );
  return section(t.tuning, list, run && runCard(run, urlState, width));
}

/** @type {(run: Run, urlState: UrlState, width: number) => HTMLElement} */
function runCard(run, urlState, width) {
  const selected = run.rounds.find((round) => round.path === urlState.iter) ?? run.rounds[run.rounds.length - 1];
  const defaultMetric = run.goal === "latency" ? "ttft_ms" : "throughput_tok_s";
  const metric = Object.keys(UNITS).find((name) => name === urlState.figure) ?? defaultMetric;
  const subtitle = join(run.machine, run.hardware, translate(t.goals, run.goal));
  const tabs = Object.entries(t.figures).map(([name, text]) =>
    h("a", navLink(name, { figure: name }, name === metric), text),
  );
  return h(
    "article",
    { class: "card", "data-key": run.id },
    h(
      "header",
      {},
      h("div", {}, h("h3", {}, run.model), h("p", { class: "quiet" }, subtitle)),
      h(
        "p",
        { class: "total" },
        h("strong", { class: run.gain ? "gain" : "quiet" }, formatPercent(run.gain)),
        h("small", {}, t.totalGain),
      ),
    ),
    h(
      "div",
      { class: "row" },
      h("nav", { class: "tabs", "data-arrows": "choose" }, tabs),
      h("span", { class: "quiet" }, join(UNITS[metric], metric === "throughput_tok_s" ? t.higher : t.lower)),
    ),
    plot(run, metric, selected, width),
    legend(
      [legendSwatch("ADVANCE"), t.verdicts.ADVANCE],
      [legendSwatch("ROLLBACK"), t.verdicts.ROLLBACK],
      [legendSwatch("baseline"), t.baseline],
      [legendSwatch("untimed"), t.untimed],
      [legendSwatch("spread"), t.spread],
    ),
    roundPanel(
      selected,
      join(selected.direction, selected.settings !== selected.direction && selected.settings),
      metricsTable(selected),
    ),
    keptRounds(run),
  );
}

/** @type {(run: Run, metric: string, selected: Round, width: number) => SVGElement} */
function plot(run, metric, selected, width) {
  const samples = run.rounds.flatMap((round) => Object.values(round.figures[metric] ?? {}));
  const low = samples.reduce((min, stats) => Math.min(min, stats.low), Infinity);
  const high = samples.reduce((max, stats) => Math.max(max, stats.high), -Infinity);
  const ticks = samples.length > 0 ? niceTicks(low, high) : [];
  const step = (width - LEFT) / Math.max(run.rounds.length, 4);
  const [size, offset] = [Math.min(Math.max(step / 3, 1.5), 5), Math.min(step / 5, 7)];
  /** @type {(value: number) => number} */
  const y = (value) => BOTTOM - ((value - ticks[0]) / (ticks[ticks.length - 1] - ticks[0])) * (BOTTOM - TOP);
  /** @type {(index: number) => number} */
  const x = (index) => LEFT + (index + 0.5) * step;
  /** @type {(kind: string, at: number, spread: SampleStats, radius: number) => SVGElement} */
  const runs = (kind, at, spread, radius) =>
    svg(
      "g",
      { class: kind },
      rangeBar(at, y(spread.low), y(spread.high), offset / 2),
      mark(kind, at, y(spread.median), radius),
    );

  const labelInterval = Math.ceil(LABEL_WIDTH / step);
  const columns = run.rounds.map((round, index) => {
    const comparison = round.figures[metric];
    const kind = round.verdict === "ADVANCE" ? "ADVANCE" : "ROLLBACK";
    const label = join(round.name, round.direction, translate(t.verdicts, round.verdict), formatPercent(round.gain));
    return svg(
      "a",
      navLink(round.path, { run: run.id, iter: round.path }, round === selected),
      svg("title", {}, label),
      svg("rect", { x: x(index) - step / 2, y: 0, width: step, height: UNTIMED + 8, rx: 4 }),
      comparison
        ? [
            runs("baseline", x(index) - offset, comparison.baseline, size * 0.6),
            runs(kind, x(index) + offset, comparison.candidate, kind === "ADVANCE" ? Math.max(size, 4) : size),
          ]
        : svg("g", { class: "untimed" }, mark("untimed", x(index), UNTIMED, size)),
    );
  });
  let lastLabelX = -Infinity;
  const gains = run.rounds.map(({ verdict, gain, figures: { [metric]: comparison } }, index) => {
    if (verdict !== "ADVANCE" || !comparison || x(index) - lastLabelX < LABEL_WIDTH) return null;
    lastLabelX = x(index);
    const at = { x: Math.min(x(index) + offset, width - LABEL_WIDTH / 3), y: y(comparison.candidate.high) - 8 };
    return svg("text", { class: "gain", ...at }, formatPercent(gain));
  });
  const names = run.rounds.map(
    ({ name }, index) =>
      index % labelInterval === 0 && x(index) + 24 < width && svg("text", { x: x(index), y: HEIGHT - 2 }, name),
  );
  const grid = ticks.map((value) => [
    svg("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { class: "value", x: LEFT - 8, y: y(value) + 4 }, String(value)),
  ]);
  const baseline = run.rounds.flatMap(({ figures: { [metric]: comparison } }, index) =>
    comparison ? [`${x(index) - offset},${y(comparison.baseline.median)}`] : [],
  );
  return svg(
    "svg",
    {
      class: step < 6 ? "plot dense" : "plot",
      viewBox: `0 0 ${width} ${HEIGHT}`,
      role: "group",
      "aria-label": translate(t.figures, metric),
      "data-arrows": "choose",
    },
    svg("g", { class: "grid", "aria-hidden": "true" }, grid, names),
    svg("polyline", { points: baseline.join(" ") }),
    columns,
    svg("g", { "aria-hidden": "true" }, gains),
  );
}

/** @type {(x: number, from: number, until: number, cap: number) => SVGElement} */
const rangeBar = (x, from, until, cap) =>
  svg("path", { class: "range", d: `M${x} ${from}V${until}m${-cap} 0h${2 * cap}M${x - cap} ${from}h${2 * cap}` });

/**
 * Verdicts differ in shape as well as colour.
 * @type {(kind: string, x: number, y: number, size: number) => SVGElement}
 */
function mark(kind, x, y, size) {
  if (kind === "ADVANCE")
    return svg("path", { d: `M${x} ${y - size * 1.2}l${size * 1.1} ${size * 2}h${-size * 2.2}z` });
  if (kind !== "untimed") return svg("circle", { cx: x, cy: y, r: size * 0.8 });
  const arm = size * 1.6;
  return svg("path", { d: `M${x - arm / 2} ${y - arm / 2}l${arm} ${arm}m0 ${-arm}l${-arm} ${arm}` });
}

/** @type {(kind: string) => SVGElement} */
const legendSwatch = (kind) =>
  svg(
    "svg",
    { class: "sample", viewBox: "0 0 14 14", "aria-hidden": "true" },
    kind === "spread"
      ? svg("g", { class: "baseline" }, rangeBar(7, 1, 13, 3))
      : svg("g", { class: kind }, mark(kind, 7, 7, 4.5)),
  );

/** @param {Round} round */
function metricsTable(round) {
  const names = Object.keys(UNITS).filter((name) => round.figures[name]);
  /** @type {(side: "baseline" | "candidate") => HTMLElement} */
  const row = (side) => {
    const samples = names.flatMap((name) => round.figures[name]?.[side] ?? []);
    const cells = samples.map(({ low, median, high }) =>
      h("td", {}, formatMetric(median), " ", h("small", {}, `${formatMetric(low)}–${formatMetric(high)}`)),
    );
    return h("tr", {}, h("th", { scope: "row" }, t[side], " ", h("small", {}, t.runs(samples[0].runs))), cells);
  };
  const headers = names.map((name) =>
    h("th", { scope: "col" }, translate(t.figures, name), " ", h("small", {}, UNITS[name])),
  );
  return (
    names.length > 0 &&
    h("table", { class: "figures" }, h("tr", {}, h("td"), headers), row("baseline"), row("candidate"))
  );
}

/** @param {Run} run */
function keptRounds(run) {
  const advances = run.rounds.filter((round) => round.verdict === "ADVANCE");
  const links = advances
    .slice(-MAX_KEPT_ROUNDS)
    .map(({ path, direction, gain }) =>
      h(
        "a",
        { class: "badge", "data-kind": "ADVANCE", "data-key": path, href: toHref({ run: run.id, iter: path }) },
        `${direction} ${formatPercent(gain)}`,
      ),
    );
  const label = h("span", { class: "quiet" }, t.kept, advances.length > MAX_KEPT_ROUNDS && " …");
  return advances.length > 0 && h("p", { class: "row kept" }, label, links);
}
