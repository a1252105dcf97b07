// The responses of the routes under /api. Times are in milliseconds since the Unix epoch.

interface Status {
  commit: string;
  remote: string;
  error: string | null;
}

interface Fleet {
  races: RaceSummary[];
  runs: RunSummary[];
  notes: number;
  problems: string[];
  problem_count: number;
}

interface SampleStats {
  low: number;
  median: number;
  high: number;
  runs: number;
}

interface Round {
  path: string;
  machine: string;
  name: string;
  phase: string;
  verdict: string;
  reason: string;
  began: number;
  time: number;
  gates: [name: string, passed: boolean][];
  direction: string;
  settings: string;
  gain: number | null;
  figures: Partial<Record<string, { baseline: SampleStats; candidate: SampleStats }>>;
}

interface RaceSummary {
  id: string;
  model: string;
  state: "won" | "open" | "reopened" | "abandoned" | "unreadable";
  winner: string | null;
  machines: number;
  began: number | null;
  time: number | null;
}

interface Lane {
  machine: string;
  hardware: string;
  rounds: Round[];
}

interface Victory {
  name: string;
  machine: string;
  round: string;
  time: number | null;
  recipe: string | null;
  checks: [gate: string, name: string, outcome: string, summary: string][];
  /** The reason, which may be empty. */
  revoked: string | null;
}

interface Race extends RaceSummary {
  lanes: Lane[];
  victories: Victory[];
}

interface RunSummary {
  id: string;
  model: string;
  machine: string;
  hardware: string;
  goal: string;
  round_count: number;
  gain: number | null;
  began: number;
  time: number;
}

interface Run extends RunSummary {
  rounds: Round[];
}

interface SearchEntry {
  path: string;
  title: string;
  directory: string;
  machine: string | null;
  time: number | null;
  severity: string | null;
  reports: number;
  excerpt: string;
}

interface SearchResults {
  total: number;
  directories: [name: string, count: number][];
  entries: SearchEntry[];
}

/** Text, the start of an element, or null for the end of one. */
type Token = string | { tag: string } | { start: number } | { url: string } | { path: string } | null;

interface Note {
  path: string;
  title: string;
  fields: [key: string, value: string][];
  body: Token[];
  related: { path: string; title: string; origin: string | null }[];
}

/** The user's selection, stored in the URL fragment. */
type UrlState = Partial<Record<"race" | "evo" | "run" | "iter" | "figure" | "q" | "folder" | "limit" | "note", string>>;

type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined>;
