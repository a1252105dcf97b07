"""The types of results, with the Rust API's field names. `dataclasses.asdict` converts any of them to a dict.

A later release may add fields, and values of a `Literal`. Only `Kpi` is meant to be constructed by a caller.
"""
# ruff: noqa: E501

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


class _PrintsText:
    def __str__(self) -> str:
        return str(vars(self)["text"])


class _Brief:
    def is_wanted(self) -> bool:
        """False once another machine has won, time is up or the loop was stopped. A slow role should then return."""
        return bool(vars(self)["_is_reply_awaited"]())


# fmt: off
# Generated from the Rust types by metainfer-host's `codegen` module. Do not edit below this line.


@dataclass(frozen=True)
class Progress(_PrintsText):
    """A progress event of a long operation."""

    event: str
    """The type of event, such as `download`, `weights` or `gate`."""
    text: str
    """A human-readable line."""
    data: Any
    """Details, whose type depends on `event`."""


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model, with every option resolved."""

    name: str
    """The directory or id, as passed to `load`."""
    path: Path
    """The directory that it was read from."""
    recipe: str
    """The name of its recipe."""
    precision: Literal["auto", "f32", "bf16", "f16", "int8", "int4"]
    """The weight precision. Never `Auto`."""
    device: str
    """The device. Never `Auto`."""
    why_cpu: str | None
    """The reason that `Device::Auto` fell back to the CPU, if it did."""
    kernels: str
    """The name of the kernels in use."""
    threads: int
    """The number of compute threads."""
    max_batch: int
    """The maximum number of concurrent requests."""
    max_seq: int
    """The maximum number of tokens per request, prompt and completion together."""
    vocabulary: int
    """The vocabulary size."""
    weight_bytes: int
    """The memory of its matrices."""
    loaded_at: int
    """When it became ready. Serialized as Unix seconds."""


@dataclass(frozen=True)
class EngineStats:
    """Scheduler and KV cache statistics, as of the latest step."""

    running: int
    """Requests in the batch."""
    queued: int
    """Requests waiting for admission to the batch."""
    pages_in_use: int
    """KV cache pages (blocks) referenced by running requests."""
    pages_cached: int
    """Unreferenced pages, kept for prefix caching."""
    pages_total: int
    """All pages."""
    states_in_use: int
    """Slots of recurrent state that running requests hold. Only a model with linear attention has any."""
    states_saved: int
    """Slots that hold a snapshot for prefix caching."""
    states_total: int
    """All slots."""
    peak_cache_bytes: int
    """The memory of all pages and slots that were ever allocated."""
    preemptions: int
    """The number of preemptions, in which a request releases its pages and is recomputed later."""
    guessed_tokens: int
    """Draft tokens proposed by speculative decoding."""
    accepted_tokens: int
    """Draft tokens that were accepted, each of which saved its request a step."""


@dataclass(frozen=True)
class Alternative:
    """One of the most probable tokens at a position."""

    id: int
    """Its id in the vocabulary."""
    logprob: float
    """The natural logarithm of its probability."""


@dataclass(frozen=True)
class Token:
    """A token of a completion or a prompt."""

    id: int
    """Its id in the vocabulary."""
    logprob: float | None
    """Its natural log probability under the model, before penalties, bias and temperature. `None` unless logprobs were
    requested, and for a prompt's first token."""
    top: list[Alternative]
    """The top logprobs at this position, in descending order."""


@dataclass(frozen=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    """Tokens in the prompt."""
    cached_tokens: int
    """Prompt tokens that were served from the prefix cache."""
    completion_tokens: int
    """Tokens generated, an end token included."""


@dataclass(frozen=True)
class Finish:
    """How a completion ended."""

    reason: Literal["end_token", "stop_string", "stop_token", "length"]
    stop_string: str | None
    usage: Usage
    """The token counts."""


@dataclass(frozen=True)
class Chunk:
    """The output of one generated token."""

    text: str
    """New text. It lags behind `tokens`, and may be empty, while a character is incomplete or the latest text is a
    prefix of a stop string."""
    tokens: list[Token]
    """New tokens, with those that add no text: an end token, or the tokens of a stop string."""
    prompt_logprobs: list[Token]
    """Every token of the prompt, in the first chunk of a request that set `prompt_logprobs`. Otherwise empty."""
    finish: Finish | None
    """Set in the last chunk."""


@dataclass(frozen=True)
class Completion:
    """All chunks of a generation, concatenated."""

    text: str
    """The generated text, without the end token or stop string."""
    tokens: list[Token]
    """Every generated token."""
    prompt_logprobs: list[Token]
    """Every token of the prompt, if the request set `prompt_logprobs`."""
    finish: Finish
    """The finish reason and token counts."""


@dataclass(frozen=True)
class _Head:
    """The first item of a response. If `body` is null, server-sent events follow as strings."""

    status: int
    content_type: str
    headers: dict[str, str]
    body: str | None


@dataclass(frozen=True)
class _Address:
    url: str
    host: str
    port: int


@dataclass(frozen=True)
class Switched:
    """The result of a successful model switch."""

    message: str
    """A human-readable summary."""
    model: str
    """The active model, as the config spells it."""
    noop: bool
    """Whether the model was already active."""


@dataclass(frozen=True)
class BenchReport:
    """The result of `Engine::bench`."""

    prefill_tok_s: float
    """Prompt tokens per second, summed over all streams."""
    decode_tok_s: float
    """Decoded tokens per second after all prefills, summed over all streams."""
    ttft_ms: float
    """The mean time from submitting a stream to its first token."""
    tpot_ms: float
    """The mean time between two tokens of one stream."""
    peak_rss_mib: float | None
    """The peak resident set size of the process. `None` except on Linux."""
    kernels: str
    """The name of the kernels in use."""


@dataclass(frozen=True)
class PerplexityReport:
    """The result of `Engine::perplexity`."""

    perplexity: float
    """`exp` of the mean negative log probability of the scored tokens."""
    chunks: int
    """Chunks scored."""
    tokens: int
    """Tokens scored."""


@dataclass(frozen=True)
class MemoryPlan:
    """The memory that a model would need."""

    device: str
    """The device. Never `Auto`."""
    cards: list[int]
    """The indices of the NVIDIA GPUs that it uses. The built-in engine runs on one; more need vLLM."""
    precision: Literal["auto", "f32", "bf16", "f16", "int8", "int4"]
    """The weight precision. Never `Auto`."""
    saved_bits: int | None
    """The bit width of the checkpoint's quantized matrices, which they keep at every precision except f32."""
    max_batch: int
    """The maximum number of concurrent requests."""
    max_seq: int
    """The maximum number of tokens per request."""
    weight_bytes: int
    """The weights."""
    cache_bytes: int
    """The KV cache."""
    state_bytes: int
    """Recurrent states, including snapshots."""
    overhead_bytes: int
    """Activations, any draft model, and the overhead of the driver or the process."""
    free_bytes: int | None
    """The device's free memory, if it reports it."""
    fits: bool
    total_bytes: int
    missing_bytes: int
    text: str
    """A human-readable summary."""


@dataclass(frozen=True)
class Tier:
    """The default serving settings for a size of GPU."""

    size_tier: Literal["small", "medium", "large", "xlarge"]
    quantization: Literal["fp32", "fp16", "int8", "int4"]
    max_batch: int
    max_seq: int


@dataclass(frozen=True)
class CardMemory:
    total_mib: int
    free_mib: int
    unified: bool


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str | None
    memory: CardMemory | None
    compute_capability: list[int] | None
    has_bf16: bool


@dataclass(frozen=True)
class Gpus:
    cards: list[Card]
    driver: str | None
    cuda: str | None
    absence: str | None
    """The reason why no GPU was detected."""
    tier: Tier


@dataclass(frozen=True)
class InitReport:
    """What `init` made."""

    remote: str
    """The address to join, without any password."""
    branch: str
    """The branch that machines push to."""
    commit: str
    """The first commit."""
    files: int
    """How many files it holds."""


@dataclass(frozen=True)
class _WorkspaceInfo:
    folder: Path
    machine_id: str
    remote: str


@dataclass(frozen=True)
class SyncReport:
    """What `Workspace::sync` did."""

    commit: str
    """The remote's commit afterwards."""
    pulled: bool
    """Whether the remote had anything new."""
    pushed: int
    """How many waiting changes are now on the remote."""
    held: list[str]
    """Why each change that still waits cannot be pushed. It is kept."""
    work_tree_behind: str | None
    """Why the work tree was left as it was, such as a person's edit to a file that has changed.
    Machines read git objects, so they have the new knowledge all the same."""


@dataclass(frozen=True)
class Published:
    published: Literal["pushed", "queued"]
    paths: list[str]


@dataclass(frozen=True)
class Note:
    """A note to publish, or one that was read. The constructors give a safe path for any names."""

    path: str
    """From the repository's root."""
    title: str
    """The opening heading, or else the file's name."""
    front_matter: dict[str, str]
    """`machine`, `round`, `hardware`, `evidence`, an issue's `root_cause` and `severity`, and any others.
    A plain note has none."""
    body: str
    """The text below the title."""


@dataclass(frozen=True)
class Issue:
    """One root cause, and every report of it."""

    root_cause: str
    """As the first report puts it. For a plain note, its title."""
    severity: Literal["minor", "major", "critical"] | None
    """The worst that a report states."""
    notes: list[Note]
    """The reports."""


@dataclass(frozen=True)
class Diagnosis:
    """One line of `Workspace::doctor`'s report."""

    name: str
    """What was checked: `git`, `objects`, `remote`, `writable`, `locks`, `work_tree`, `machine_id`, `model`, `python`,
    `links`, `private_state`, `scripts`, `queue` or, with the `learn` feature, `sandbox`."""
    status: Literal["ok", "warning", "failed"]
    """How it came out."""
    detail: str
    """What was found."""


@dataclass(frozen=True)
class Scripts:
    """`scripts/` as the workspace's `snapshot` has it."""

    hash: str
    """git's hash of the directory. It covers every name, mode and byte."""
    approved: bool
    """Whether this machine's owner has approved that hash."""
    files: list[str]
    """The files, from the repository's root."""


@dataclass(frozen=True)
class Coverage:
    """Whether a learned or shipped recipe covers a model."""

    folder: Path
    """The model's directory."""
    covered: bool
    recipe: str | None
    why: str | None
    """The reason why no recipe covers the model."""


@dataclass(frozen=True)
class Target:
    """The goal of a race. Fine-tunes that keep a model's config and tensors share its target."""

    id: str
    kind: Literal["recipe", "server"]
    model_type: str
    label: str


@dataclass(frozen=True)
class Victory:
    """A won race."""

    name: str
    """The target's id and a hash of the machine and the claim. The victory's files bear this name."""
    target: str
    """The target's id."""
    kind: Literal["recipe", "server"]
    """What was delivered."""
    model_type: str
    """The config's `model_type`."""
    label: str
    """The winner's name for the model."""
    machine: str
    """The winner's machine id."""
    claim: str
    """The winning claim's id."""
    round: str
    time: str
    """When it was claimed, by the winner's clock, in RFC 3339 and UTC."""
    knowledge_commit: str
    """The commit that the victory was added to."""
    recipe_path: str | None
    """The verified recipe's path from the repository's root. A server race has none."""
    evidence: Any
    """What the gates found."""
    source_digest: str | None = None
    """The digest of the winning server, as its winner states it. A recipe race has none."""


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["won", "lost", "revoked"]
    victory: Victory | None


@dataclass(frozen=True)
class Revocation:
    """Who revoked a victory, and why."""

    victory: str
    """The victory's name."""
    machine: str
    """The machine that revoked it."""
    time: str
    """When, in RFC 3339 and UTC."""
    reason: str
    """What was wrong with it."""


@dataclass(frozen=True)
class TuningStatus:
    """The tuning status of a machine and its fleet."""

    state: dict[str, Any] | None
    """This machine's current or last task."""
    server: Path | None
    """The directory of the best server, if the task tunes one."""
    fleet: list[Note]
    """The summary of each machine's last tuning round."""


@dataclass(frozen=True)
class Status:
    """The learning and tuning status of this machine and its fleet."""

    learning: dict[str, Any] | None
    """This machine's current or last race."""
    fleet: list[Note]
    """The summary of each machine's last learning round."""
    victories: list[Victory]
    """The unrevoked victories, newest first."""
    tuning: TuningStatus
    machine: str
    workspace: Path
    remote: str
    remote_error: str | None
    """The sync error, if any. The other fields may then be stale."""
    queued: int


@dataclass(frozen=True)
class Check:
    """One check of a gate."""

    name: str
    """Such as `stream` or `batched`."""
    outcome: Literal["passed", "failed", "not_applicable"]
    summary: str
    """The result. It names at most the kind of a held-out case, and never quotes candidate output."""
    detail: str | None = None
    """Human-readable details: the case, the token, and the expected and actual output."""


@dataclass(frozen=True)
class GateResult:
    """The verdict of one gate. `Display` gives its name, its verdict and a line for each check."""

    gate: Literal["L0", "L1", "L2", "L3"]
    passed: bool
    """Whether no check failed."""
    checks: list[Check]
    """In the order in which they ran."""


@dataclass(frozen=True)
class Report:
    """The verdict of all gates. It contains held-out outputs: publish only its `redacted` form."""

    format: int
    passed: bool
    """Whether every gate passed."""
    proves_recipe: bool
    """Whether it passed with a recipe compared against transformers at f32, on the real weights or on proxy models."""
    candidate: str
    """The kind of candidate, with no path or address."""
    recipe: str | None
    """The name of the verified recipe."""
    reference: str
    """The kind of reference."""
    precision: str
    """The precision at which the real weights were verified."""
    gates: list[GateResult]
    """L0 to L3."""
    regression: Any = None


@dataclass(frozen=True)
class Recording:
    """A recording of a model's reference outputs."""

    file: Path
    transformers: str
    """The version of transformers."""
    cases: int
    twins: int
    """The number of proxy models that were traced."""


@dataclass(frozen=True)
class Round:
    """One round of the loop, displayed as `evo-NNN`."""

    number: int
    """Increases across all of a machine's races, so that its note names are unique."""
    phase: Literal["attempt_without_opensource", "attempt_with_opensource", "verify_without_opensource"]


@dataclass(frozen=True)
class LearnBrief(_Brief):
    """The context of a learning round, which each role receives."""

    round: Round
    machine: str
    target: Target
    model: Path
    """The model's directory."""
    engine: Path
    """An empty working directory."""
    known: list[str]
    """The known recipes, as TOML text."""
    diagnosis: str
    budget: float
    """The remaining budget, in dollars."""


@dataclass(frozen=True)
class Work:
    """What `implement` produced: a `recipe`, a server's `files`, or the `cause` of its failure."""

    recipe: str | None
    files: dict[str, str] | None
    cause: str | None
    account: str
    """The implementer's explanation."""


@dataclass(frozen=True)
class LearnEnding:
    """The result of `learn`."""

    outcome: Literal["won", "lost", "covered", "gave_up"]
    """The outcome for this machine."""
    winner: str | None
    """The machine that holds the victory for this target."""
    rounds: int
    """Rounds that this machine started in the race, including those before a restart."""
    target: str
    """The target's id."""
    reason: str | None
    """The reason for `Outcome::GaveUp`."""
    model_type: str
    """The `model_type` in the model's config."""
    recipe: str | None
    """The name of the recipe that covers the model. `None` in a server race, and after giving up."""
    recipe_path: str | None
    """The path of that recipe in the knowledge repository. `None` unless it won a race, as for a shipped recipe."""


@dataclass(frozen=True)
class LearnDecision:
    """A line of the decision log."""

    evo_id: str
    """The round, such as `evo-001`."""
    phase: Literal["attempt_without_opensource", "attempt_with_opensource", "verify_without_opensource"]
    verdict: Literal["ADVANCE", "RETRY", "DONE", "PAUSE"]
    open_source_enabled: bool
    """Whether the round could use open source."""
    timestamp: str
    """When it was decided, in RFC 3339 and UTC."""
    reason: str
    """The reason for the verdict."""


@dataclass(frozen=True)
class LearnAction:
    type: Literal["pull", "attempt", "publish_draft", "publish_issue", "claim", "log", "publish_summary", "finish"]
    round: Round | None
    decision: LearnDecision | None
    outcome: Literal["won", "lost", "covered", "gave_up"] | None


@dataclass(frozen=True)
class LearnStep:
    state: dict[str, Any]
    """Plain data with the keys of `state.json`. Store it, and pass it back unchanged."""
    actions: list[LearnAction]
    finished: bool


@dataclass(frozen=True)
class Kpi:
    """How fast a server processed a workload, by the harness's own clock and count."""

    throughput_tok_s: float
    """Tokens generated, over the time from the first request to the end of the last completion."""
    ttft_ms: float
    """The mean time from sending a request to its first text."""
    tpot_ms: float
    """The mean time for each token after the first."""


@dataclass(frozen=True)
class Build:
    """A baseline or a candidate: the engine's `settings`, or a server's `files`."""

    settings: dict[str, Any] | None
    files: dict[str, str] | None


@dataclass(frozen=True)
class TuneDecision:
    """A line of the decision log, and an entry of the history."""

    iter_id: str
    """The round, such as `iter-001`."""
    verdict: Literal["ADVANCE", "ROLLBACK", "PAUSE"]
    reason: str
    """The reason for the verdict."""
    direction: str
    """The idea that was tried."""
    kind: Literal["parameter", "new_parameter", "algorithm", "architecture"]
    """The requested kind of strategy."""
    settings: dict[str, Any] | None
    """The candidate's settings, unless it is a server."""
    kpi: Kpi | None
    """The candidate's KPI, if it was timed."""
    gain: float | None
    """How much better it was for the goal, if it was timed."""
    signals: list[Literal["large_gain", "new_pattern", "streak", "bug_fixed", "large_loss", "failed_gate", "wrong_answers"]]
    timestamp: str
    """When it was decided, in RFC 3339 and UTC."""


@dataclass(frozen=True)
class TuneBrief(_Brief):
    """The context of a tuning round, which each role receives."""

    round: int
    kind: Literal["parameter", "new_parameter", "algorithm", "architecture"]
    goal: Literal["throughput", "latency"]
    model: Path
    """The model's directory."""
    baseline: Build
    history: list[TuneDecision]
    failed_directions: list[str]
    folder: Path
    """A working directory."""
    budget: float
    """The remaining budget, in dollars."""


@dataclass(frozen=True)
class TuneEnding:
    """The result of `tune`."""

    end: Literal["rounds", "nothing_left", "spend", "stopped"]
    """The stop reason."""
    rounds: int
    """The rounds that this call decided."""
    baseline_kpi: Kpi
    """The baseline's KPI when it became the baseline."""
    baseline_iter_id: str | None
    """The round that made the baseline, unless it is still the starting point."""
    total_gain: float
    """The gains of all advances, compounded: 0.05 is 5% better than the starting point."""
    settings: dict[str, Any] | None
    """The baseline's settings, unless it is a server."""
    server: Path | None
    """The baseline's directory, if it is a server."""
    spend: float
    """What the task has cost, in US dollars."""
    history: list[TuneDecision]
    """The task's last 200 rounds, those of earlier calls included."""


@dataclass(frozen=True)
class TuneAction:
    type: Literal["establish", "pull", "attempt", "log", "publish_winner", "publish_summary", "publish_experience", "publish_issue", "forget", "wait"]
    round: int | None
    kind: Literal["parameter", "new_parameter", "algorithm", "architecture"] | None
    decision: TuneDecision | None


@dataclass(frozen=True)
class TuneStep:
    state: dict[str, Any]
    """Plain data with the keys of the stored state. Store it, and pass it back unchanged."""
    actions: list[TuneAction]
    waiting: bool


@dataclass(frozen=True)
class FetchedFile:
    """One file of a `Fetched` model."""

    name: str
    """Its name in the directory, with `/` between parts."""
    bytes: int
    """Its size."""
    checked: Literal["sha256", "crc64", "crc32", "git_sha1", "md5", "size", "cached"]
    """How its content was verified after the download."""


@dataclass(frozen=True)
class Fetched:
    """A completely downloaded model."""

    model: str
    """The requested model name."""
    path: Path
    """The directory that holds it."""
    bytes: int
    """The size of all its files."""
    downloaded_bytes: int
    """The bytes that this call downloaded."""
    files: list[FetchedFile]
    """Its files. The list is empty if the name was a directory already."""
    not_updated: str | None
    """The error that prevented an update. If set, the directory holds a previously downloaded copy."""


@dataclass(frozen=True)
class UpReceipt:
    """Describes a ready server. It is displayed as a Chinese summary, and contains no key."""

    outcome: Literal["started", "unchanged", "replaced"]
    """Whether this call started it."""
    url: str
    """The server's URL from this machine."""
    host: str
    """The address that it listens on."""
    port: int
    pid: int
    """Its process id."""
    model: str
    """The active model."""
    models: list[str]
    """All models, in the config's order."""
    backend: str
    """What runs the active model, as in `/v1/current-model`."""
    gpu: dict[str, Any] | None
    tier: dict[str, Any]
    system_policy: Literal["keep", "strip", "replace", "prepend"]
    """How the active model treats clients' system messages."""
    notice: str | None
    """Why the backend differs from the configured one, or why a model may be out of date."""
    dir: Path
    """The directory of the files for scripts."""
    key_file: Path
    """The API key file."""
    log_file: Path
    """The server's log."""
    receipt: str
    """A human-readable summary."""


@dataclass(frozen=True)
class TunnelState:
    """The state of an SSH tunnel."""

    state: Literal["connecting", "up", "down", "failed"]
    """A tunnel that is `down` keeps reconnecting, and one that has `failed` does not."""
    reason: str | None


@dataclass(frozen=True)
class Instance:
    """A rented machine."""

    id: str
    """The provider's instance id."""
    name: str
    """The name, which need not be unique."""
    state: Literal["starting", "running", "stopping", "stopped", "failed", "other"]
    """The lifecycle state."""
    zone: str
    """The zone. A provider may spell it differently in offers, as AutoDL does."""
    gpu: str | None
    """Its GPU type, where known."""
    price: float | None
    """The hourly price while it runs, where known."""


@dataclass(frozen=True)
class NomadReport:
    """The nomad's status and instances. It is displayed as a Chinese summary."""

    status: Literal["busy", "serving", "stuck", "off", "asleep"]
    """The current status."""
    url: str | None
    """The tunnel's local URL, while serving."""
    instances: list[Instance]
    """The managed instances."""
    line: str | None
    """The machine's SSH command, if there is no provider."""
    problem: str | None
    """The last unresolved error."""
    holds_tunnel: bool
    """Whether the `Nomad` that returned this report owns the tunnel, which closes when it is dropped."""
    receipt: str
    """A human-readable summary."""
