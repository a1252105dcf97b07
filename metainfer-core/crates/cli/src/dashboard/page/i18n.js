// English and Chinese messages, and the formatting of times and numbers.

/** @type {(count: number, noun: string) => string} */
const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const en = {
  language: "en",
  other: { language: "zh-CN", name: "中文" },
  title: "MetaInfer fleet",
  races: "Races",
  tuning: "Tuning",
  notes: "Notes",
  live: "Live",
  stale: "Not live",
  remoteDown: "The remote cannot be read, so this is the last commit that was fetched.",
  serverDown: "The dashboard server is not responding. Retrying.",
  keyRequired: "This dashboard needs its key.",
  keyInvalid: "That is not the key.",
  key: "Key",
  open: "Open",
  unreadable: (/** @type {number} */ count) => `${pluralize(count, "file")} left out`,
  noRaces: "No race yet. To start one:",
  noRuns: "Nothing has been tuned yet. To start:",
  machines: (/** @type {number} */ count) => pluralize(count, "machine"),
  rounds: (/** @type {number} */ count) => pluralize(count, "round"),
  reports: (/** @type {number} */ count) => pluralize(count, "report"),
  states: { won: "Won", open: "Open", reopened: "Reopened", abandoned: "Given up", unreadable: "Victory unreadable" },
  lanes: { won: "won", lost: "lost", left: "gave up", racing: "racing", revoked: "revoked" },
  kinds: { recipe: "recipe", server: "whole server" },
  phases: {
    attempt_with_opensource: "With open source",
    attempt_without_opensource: "Without open source",
    verify_without_opensource: "Verifying",
  },
  verdicts: { ADVANCE: "Advance", RETRY: "Retry", DONE: "Done", PAUSE: "Gave up", ROLLBACK: "Rollback" },
  gates: { L0: "contracts", L1: "correctness", L2: "regression", L3: "review" },
  outcomes: { passed: "passed", failed: "failed", not_applicable: "n/a" },
  gatePassed: "Gate passed",
  gateFailed: "Gate failed",
  noGates: "No gate finished",
  pause: "Pause, not to scale",
  wonBy: (/** @type {string} */ machine) => `Won by ${machine}`,
  revoked: (/** @type {string} */ machine) => `The victory of ${machine} was revoked`,
  checks: (/** @type {number} */ count) => pluralize(count, "check"),
  recipe: "Recipe",
  summary: "Notes of this round",
  goals: { throughput: "for throughput", latency: "for latency" },
  figures: { throughput_tok_s: "Throughput", ttft_ms: "First token", tpot_ms: "Per token" },
  higher: "higher is better",
  lower: "lower is better",
  baseline: "Baseline",
  candidate: "Candidate",
  untimed: "Not timed",
  spread: "Median and range of the runs",
  runs: (/** @type {number} */ count) => pluralize(count, "run"),
  totalGain: "over the starting point",
  kept: "Kept",
  search: "Search the notes",
  directory: "Directory",
  allDirectories: "All directories",
  found: (/** @type {number} */ count) => pluralize(count, "result"),
  noResults: "No note contains every word.",
  more: "Show more",
  related: "Related",
  noNotes: "No note to show.",
  severities: { critical: "critical", major: "major", minor: "minor" },
  directories: {
    ".": "Top level",
    "00_contracts": "Contracts",
    "00_overview": "Overview",
    "01_framework_design": "Framework design",
    "02_model_specifics": "Models",
    "03_operators": "Operators",
    "04_parallel_strategies": "Parallelism",
    "05_inference_service": "Serving",
    "06_experience": "Experience",
    "07_improvementPlan": "Plans",
    "08_issues": "Issues",
    fleet: "Round summaries",
  },
  units: ["s", "min", "h"],
};

/** @type {typeof en} */
const zh = {
  language: "zh-CN",
  other: { language: "en", name: "English" },
  title: "MetaInfer 集群",
  races: "竞赛",
  tuning: "调优",
  notes: "笔记",
  live: "实时",
  stale: "未更新",
  remoteDown: "无法读取远端仓库，以下是上次拉取到的提交。",
  serverDown: "看板没有响应，页面会继续重试。",
  keyRequired: "此看板需要密钥。",
  keyInvalid: "密钥不对。",
  key: "密钥",
  open: "打开",
  unreadable: (count) => `已略过 ${count} 个文件`,
  noRaces: "还没有竞赛。运行下面的命令即可开始：",
  noRuns: "还没有调优记录。运行下面的命令即可开始：",
  machines: (count) => `${count} 台机器`,
  rounds: (count) => `${count} 轮`,
  reports: (count) => `${count} 次报告`,
  states: { won: "已决出", open: "进行中", reopened: "已重开", abandoned: "已放弃", unreadable: "胜利记录无法读取" },
  lanes: { won: "获胜", lost: "落败", left: "放弃", racing: "竞赛中", revoked: "已撤销" },
  kinds: { recipe: "配方", server: "完整推理服务" },
  phases: {
    attempt_with_opensource: "参考开源",
    attempt_without_opensource: "不参考开源",
    verify_without_opensource: "验证",
  },
  verdicts: { ADVANCE: "前进", RETRY: "重试", DONE: "结束", PAUSE: "放弃", ROLLBACK: "回滚" },
  gates: { L0: "契约", L1: "正确性", L2: "回归", L3: "审查" },
  outcomes: { passed: "通过", failed: "未通过", not_applicable: "不适用" },
  gatePassed: "门禁通过",
  gateFailed: "门禁未通过",
  noGates: "门禁没有结论",
  pause: "停顿，未按比例",
  wonBy: (machine) => `${machine} 获胜`,
  revoked: (machine) => `${machine} 的胜利已被撤销`,
  checks: (count) => `${count} 项检查`,
  recipe: "配方",
  summary: "本轮的笔记",
  goals: { throughput: "目标：吞吐", latency: "目标：延迟" },
  figures: { throughput_tok_s: "吞吐", ttft_ms: "首 token", tpot_ms: "每 token" },
  higher: "越高越好",
  lower: "越低越好",
  baseline: "基线",
  candidate: "候选",
  untimed: "未计时",
  spread: "各次测量的中位数与范围",
  runs: (count) => `${count} 次`,
  totalGain: "相对起点",
  kept: "已保留",
  search: "搜索笔记",
  directory: "目录",
  allDirectories: "所有目录",
  found: (count) => `${count} 条结果`,
  noResults: "没有同时包含这些词的笔记。",
  more: "显示更多",
  related: "相关笔记",
  noNotes: "没有可显示的笔记。",
  severities: { critical: "严重", major: "主要", minor: "次要" },
  directories: {
    ".": "顶层",
    "00_contracts": "契约",
    "00_overview": "概览",
    "01_framework_design": "框架设计",
    "02_model_specifics": "模型",
    "03_operators": "算子",
    "04_parallel_strategies": "并行策略",
    "05_inference_service": "推理服务",
    "06_experience": "经验",
    "07_improvementPlan": "改进计划",
    "08_issues": "问题",
    fleet: "每轮小结",
  },
  units: ["秒", "分钟", "小时"],
};

/** The messages of the current language. */
export let t = en;
let formats = createTimeFormats();

/** @param {string} language A tag such as `zh-TW` or `en-GB`. */
export function setLanguage(language) {
  t = language.toLowerCase().startsWith("zh") ? zh : en;
  formats = createTimeFormats();
}

/**
 * A key that `table` lacks is returned unchanged.
 * @type {(table: Record<string, string>, key: string) => string}
 */
export const translate = (table, key) => (Object.hasOwn(table, key) ? table[key] : key);

function createTimeFormats() {
  const minute = /** @type {const} */ ({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  return {
    day: new Intl.DateTimeFormat(t.language, { ...minute, month: "short", day: "numeric" }),
    second: new Intl.DateTimeFormat(t.language, { ...minute, second: "2-digit" }),
  };
}

/** @type {(time: number | null) => string} */
export const formatDate = (time) => (time === null ? "" : formats.day.format(time));

/** @type {(time: number) => string} */
export const formatTime = (time) => formats.second.format(time);

/** @param {number} milliseconds */
export function formatDuration(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 120) return `${seconds || "<1"} ${t.units[0]}`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} ${t.units[1]}` : `${(seconds / 3600).toFixed(1)} ${t.units[2]}`;
}

/** @type {(gain: number | null) => string} */
export const formatPercent = (gain) =>
  gain === null ? "" : `${gain < 0 ? "−" : "+"}${Math.abs(gain * 100).toFixed(1)}%`;

/** @type {(value: number) => string} */
export const formatMetric = (value) => value.toFixed(value >= 1000 ? 0 : value >= 10 ? 1 : 2);
