// Axis scales: round-number ticks for a plot, and a time axis that collapses long gaps.

const SECOND = 1000;
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];
/** The maximum fraction of the axis for all collapsed gaps together, and for each one. */
const [MAX_TOTAL_GAP, MAX_GAP] = [0.3, 0.04];

/**
 * Round numbers from at most `low` to at least `high`.
 * @type {(low: number, high: number) => number[]}
 */
export function niceTicks(low, high) {
  const rawStep = Math.max(high - low, Math.abs(high) / 50, 0.01) / 6;
  const power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rawStep) ?? 10);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step) - first, 1);
  return Array.from({ length: count + 1 }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

/**
 * Maps times to [0, 1], collapsing gaps. A race resumed the next day would otherwise be unreadably narrow.
 * @param {{ began: number, time: number }[]} intervals Non-empty, each with a positive duration.
 * @param {number} maxTicks The number of labels that fit.
 */
export function timeScale(intervals, maxTicks) {
  const gapThreshold = intervals.reduce((length, { began, time }) => Math.max(length, time - began), 60 * SECOND);
  /** @type {{ began: number, time: number, start: number }[]} */
  const spans = [];
  for (const { began, time } of intervals.toSorted((a, b) => a.began - b.began)) {
    const last = spans.at(-1);
    if (last && began - last.time <= gapThreshold) last.time = Math.max(last.time, time);
    else spans.push({ began, time, start: 0 });
  }
  const gap = Math.min(MAX_GAP, MAX_TOTAL_GAP / spans.length);
  const activeTime = spans.reduce((sum, span) => sum + span.time - span.began, 0);
  const rate = (1 - gap * (spans.length - 1)) / activeTime;
  let start = 0;
  for (const span of spans) {
    span.start = start;
    start += (span.time - span.began) * rate + gap;
  }

  /** @param {number} time */
  const scale = (time) => {
    const span = spans.findLast(({ began }) => began <= time) ?? spans[0];
    return span.start + (time - span.began) * rate;
  };
  const minStep = 1 / rate / maxTicks;
  const step = TIME_STEPS.map((seconds) => seconds * SECOND).find((length) => length >= minStep) ?? minStep;
  /** @type {number[]} */
  const ticks = [];
  for (const span of spans) {
    for (let time = span.began; time <= span.time; time = (Math.floor(time / step) + 1) * step) {
      const position = scale(time);
      const hasRoom = ticks.length === 0 || position - scale(ticks[ticks.length - 1]) >= 0.99 / maxTicks;
      if (hasRoom && position <= 1 - 0.7 / maxTicks) ticks.push(time);
    }
  }
  const hasDays = spans[spans.length - 1].time - spans[0].began > 12 * 3600 * SECOND;
  return { scale, ticks, hasDays, gaps: spans.slice(1).map((span) => [span.start - gap, span.start]) };
}
