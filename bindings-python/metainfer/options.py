"""The types of keyword options and of roles' results. An option that is omitted, or None, takes the core's default."""
# ruff: noqa: E501

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from ._knowledge import Workspace
from .results import Build, Kpi, LearnBrief, Progress, Report, TuneBrief, Work

if TYPE_CHECKING:
    from typing_extensions import Required

_T = TypeVar("_T")

StrPath: TypeAlias = str | os.PathLike[str]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Body: TypeAlias = bytes | bytearray | memoryview | str | Mapping[str, Any]
Answer: TypeAlias = _T | Awaitable[_T]
"""A role may be a coroutine function in `alearn` and `atune`."""


class StopEvent(Protocol):
    """Such as a `threading.Event` or an `asyncio.Event`. Setting it cancels the operation."""

    def is_set(self) -> bool: ...


class Watched(TypedDict, total=False):
    on_progress: Callable[[Progress], object] | None
    stop_event: StopEvent | None


class _LearnRoles(TypedDict, total=False):
    implement: Callable[[LearnBrief], Answer[Implementation]] | None
    review: Callable[[LearnBrief, Work, Report], Answer[Review | None]] | None
    consolidate: Callable[[LearnBrief, Work, Report], Answer[str | Text]] | None
    analyze: Callable[[LearnBrief, Work, str, Report | None], Answer[Analysis]] | None


class _TuneRoles(TypedDict, total=False):
    propose: Callable[[TuneBrief], Answer[Proposal | None]] | None
    review: Callable[[TuneBrief, Build], Answer[str | Text | None]] | None
    summarize: Callable[[TuneBrief, str], Answer[str | Text]] | None


# fmt: off
# Generated from the Rust types by metainfer-host's `codegen` module. Do not edit below this line.


Sandbox: TypeAlias = Literal["auto", "bubblewrap", "landlock", "off"]


Severity: TypeAlias = Literal["minor", "major", "critical"]


class StoreOptions(TypedDict, total=False):
    """The address and credentials of an object store."""

    endpoint: str | None
    region: str | None
    key_id: str | None
    secret: str | None
    session_token: str | None


class HubOptions(TypedDict, total=False):
    """How a Hugging Face id or an object store's URL is downloaded."""

    offline: bool | None
    """Uses only files that are already downloaded."""
    hub_endpoint: str | None
    hub_token: str | None
    hub_cache: StrPath | None
    connections: int | None
    """The number of parallel connections."""
    cos: StoreOptions | None
    s3: StoreOptions | None


class FetchOptions(HubOptions, Watched, total=False):
    """The options of an operation that may download a model."""


class EngineOptions(HubOptions, total=False):
    """How to load and run a model."""

    precision: Literal["auto", "f32", "bf16", "f16", "int8", "int4"] | None
    """The data type of the weights in memory."""
    cache_precision: Literal["auto", "f32", "bf16", "f16", "int8", "int4"] | None
    """The data type of the KV cache: f32, f16, or auto, which is f32 for f32 weights and otherwise f16.
    f32 weights never get an f16 cache."""
    device: str | None
    """The compute device: `auto`, `cpu`, `cuda`, `cuda:N` or `wgpu`."""
    kernels: str | None
    """Forces a set of CPU kernels, such as `avx2`. Defaults to the fastest that the CPU supports."""
    threads: int | None
    """The number of compute threads. Defaults to one per physical core that the process may use."""
    tile_kib: int | None
    """The KiB of weights that a CPU thread keeps in its cache in a step of many tokens. Outputs do not change."""
    stream_kib: int | None
    """The KiB of weights that a CPU thread reads at a time in a step of few tokens. Outputs do not change."""
    gpu_tiling: str | None
    """The tiling of matrix products on CUDA: `search`, `default`, or one tiling such as `4x1x3`.
    Defaults to `METAINFER_GPU_TILING` if the environment is read, or else to timing the candidates at load."""
    max_batch: int | None
    """The maximum number of running requests. Defaults to 16, or on a GPU to as many as fit at full length."""
    max_seq: int | None
    """The maximum length of a request in tokens, prompt and completion together, up to the model's limit.
    Defaults to that limit, lowered to what the KV cache holds, and on a GPU to 32,768."""
    max_queue: int | None
    """The maximum number of requests queued beyond `max_batch`. Further ones are rejected."""
    prefill_chunk: int | None
    """The maximum number of tokens in one step. A smaller value lowers inter-token latency during prefill.
    The default, 0, selects it by device: 256 on the CPU, 2,048 on CUDA and 512 on wgpu."""
    page_size: int | None
    """Tokens per page of the KV cache: a multiple of 16. Prefixes are reused in whole pages."""
    cache_mib: int | None
    """The size of the KV cache, whose memory is committed on first use. Defaults to enough for `max_batch`
    requests of `max_seq` tokens, within half of the memory that the weights leave free.
    Cached prefixes may fill an explicit size, but add only 64 MiB to what requests use of the default one.
    On a GPU it is all allocated at load, and the default is that of `Engine.plan`."""
    prefix_reuse: bool | None
    """Enables prefix caching, so that a prefix shared with an earlier request is computed once."""
    speculate: int | None
    """The maximum number of draft tokens per request and step, up to 64; 0 disables speculative decoding.
    Drafts come from n-gram lookup and from `draft_model`, and only while they increase throughput."""
    draft_model: StrPath | None
    """A smaller model with the same tokenizer, which drafts tokens where n-gram lookup finds none. It is
    specified like the model, and is not loaded if `speculate` is 0."""
    packed_cache: StrPath | None
    """The directory that caches packed weights and compiled GPU kernels for the next load. Defaults to the
    user's cache directory if the environment is read, or else to none. Outside Rust, `off` disables it."""
    ignore_pins: bool | None
    """Loads a checkpoint even if its config differs from the values that its recipe was verified with."""
    recipes: str | Sequence[str] | None
    """Additional recipes, as TOML text."""


class _WorkspaceChoice(TypedDict, total=False):
    workspace: Workspace | StrPath | Literal[False] | None
    """The workspace whose recipes and tuned settings apply: an open one, its directory, or false for none.
    Defaults to the default workspace, if it exists."""


class LoadOptions(EngineOptions, _WorkspaceChoice, Watched, total=False):
    tuned: bool | None
    """Whether to apply the workspace's tuned settings. Defaults to true."""


class PlanOptions(EngineOptions, _WorkspaceChoice, total=False):
    memory_mib: int | Sequence[int] | None
    """Assumes GPUs with these memory sizes instead of detecting the real ones."""


class GpuReportOptions(PlanOptions, total=False):
    model: StrPath | None
    """A model whose memory plan is added to the report."""
    write: StrPath | None
    """The directory to write the three report files to."""
    host: str | None
    port: int | None
    server_id: str | None


class RequestOptions(TypedDict, total=False):
    """The options of one request."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    allowed_token_ids: Sequence[int] | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    """Mapped to the nearest level that the chat template accepts."""
    thinking_token_budget: int | None
    continue_final_message: bool | None
    suffix: str | None
    """The text after the completion, for fill-in-the-middle."""
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    ignore_eos: bool | None
    logprobs: int | None
    """Returns each token's log probability, with this many alternatives."""
    prompt_logprobs: bool | None
    template_variables: Mapping[str, Any] | None
    """Additional variables for the chat template."""
    json_schema: Mapping[str, Any] | None
    """Constrains the output to JSON that matches. The schema is not added to the prompt, so describe it there."""


class ServerOptions(TypedDict, total=False):
    """A server's listen address, access control and request policy."""

    host: str | None
    """The address to listen on. A non-loopback address requires an API key [default: 127.0.0.1]."""
    port: int | None
    """The port to listen on; 0 selects a free port [default: 8000]."""
    api_key: str | None
    allow_keyless: bool | None
    """Allow a non-loopback address without an API key."""
    allowed_hosts: str | Sequence[str] | None
    """A host name that a keyless server also accepts in Host and Origin."""
    cors: str | Sequence[str] | None
    """The origin of a web page that may call the server, or * for all."""
    system: Literal["keep", "strip", "replace", "prepend"] | None
    """The policy for clients' system messages: keep, strip, replace or prepend [default: keep]."""
    system_prompt: str | None
    """The system message of the policies replace and prepend."""
    stop: str | Sequence[str] | None
    """A stop string to add to every request."""
    max_output_tokens: int | None
    """The limit on completion tokens, regardless of the request's own."""
    max_body_bytes: int | None
    max_connections: int | None
    """The maximum number of open connections [default: 2048]."""
    max_buffered_bytes: int | None
    header_timeout_seconds: float | None
    body_timeout_seconds: float | None
    heartbeat_seconds: float | None
    shutdown_grace_seconds: float | None


class GatewayOptions(ServerOptions, _WorkspaceChoice, total=False):
    """These override the top-level keys of the config file."""

    on_demand: bool | None
    drain_timeout_seconds: float | None


class RefreshOptions(TypedDict, total=False):
    """How the endpoint file is pointed at a server."""

    port: int | str | None
    """The server's port, unless the host includes one [default: 8000, or the scheme's own for a URL]."""
    scheme: str | None
    """http or https, unless the host includes one [default: http]."""
    file: StrPath | None
    """The endpoint file."""
    confirm: str | None
    """刷新推理端点 to write the file. Without it, this is a dry run."""
    run_id: str | None
    """Recorded as refreshed_by_run_id."""
    api_key: str | None
    tries: int | None
    """The maximum number of health checks."""
    timeout_seconds: float | None
    pause_seconds: float | None
    """The delay between health checks."""


class NewNote(TypedDict, total=False):
    kind: Required[Literal["issue", "draft", "summary", "experience", "plan"]]
    title: Required[str]
    body: Required[str]
    round: Required[str]
    """Such as `evo-001`."""
    hardware: str | None
    evidence: str | None
    front_matter: Mapping[str, str] | None
    root_cause: str | None
    """Required for an issue."""
    severity: Literal["minor", "major", "critical"] | None
    """Only for an issue. Defaults to `major`."""
    model_type: str | None
    """Required for a draft."""


class RaceOptions(FetchOptions, total=False):
    label: str | None
    """The model's display name."""
    kind: Literal["recipe", "server"] | None


class ClaimOptions(TypedDict, total=False):
    id: str | None
    """An idempotency key. Store it first, to retry the claim after a crash."""
    recipe: str | None
    """A recipe, as TOML text."""
    source: StrPath | None
    """The directory of a server's source."""
    evidence: Any
    regression: Any
    """The field of this name in the gates' report."""
    round: str | None


class _VerificationOptions(Watched, total=False):
    """The options that the gates and both loops share."""

    python: StrPath | None
    """A Python with torch and transformers, or its directory. Candidate servers also use it [default: PYTHON_PATH]."""
    reference: StrPath | None
    """A recording from `metainfer reference`, instead of Python. To verify a server, it may be another server's URL."""
    sandbox: Literal["auto", "bubblewrap", "landlock", "off"] | None
    """The sandbox for agents and candidates: auto, bubblewrap, landlock or off."""
    engine: EngineOptions | None


class GateOptions(_VerificationOptions, _WorkspaceChoice, total=False):
    candidate: StrPath | None
    """Verify the server that this directory's serve.sh starts, instead of the built-in engine."""
    url: str | None
    """Verify a running server. Its API key is read from METAINFER_API_KEY."""
    start_timeout_seconds: float | None
    """The timeout for the candidate to load its model."""
    request_timeout_seconds: float | None
    """The timeout for each request or script."""
    api_key: str | None
    """The key of the server at `url`, instead of METAINFER_API_KEY."""


class RecordOptions(FetchOptions, _WorkspaceChoice, total=False):
    python: StrPath | None
    """A Python interpreter with torch and transformers."""


class _LoopOptions(_VerificationOptions, total=False):
    label: str | None
    """The model's display name."""
    remote_timeout_seconds: float | None
    """How long to retry an unreachable remote."""
    agent: str | None
    """The coding agent: claude, codex, aider or qwen, with optional arguments, or a command in which {prompt} or
    {prompt_file} is replaced."""
    call_timeout_seconds: float | None
    """The timeout for each agent invocation."""
    silence_timeout_seconds: float | None
    """The idle timeout for the agent's output."""
    agent_state: StrPath | Sequence[StrPath] | None
    """An additional path that the agent may write, such as its credentials directory."""
    agent_env: str | Sequence[str] | None
    """An environment variable to pass to the agent, in addition to its provider's."""


class Spend(TypedDict, total=False):
    spend: float | None
    """The cost of the call, in dollars."""


class Text(Spend, total=False):
    """A role's result. A plain string is equivalent to this without `spend`."""

    text: Required[str]


class Implementation(Spend, total=False):
    """The result of `implement`: a `recipe`, the directory of a `server`, or the `cause` of having neither."""

    recipe: str | None
    server: StrPath | None
    cause: str | None
    account: str | None
    """An explanation of the work."""


class Review(Spend, total=False):
    """The result of the learning loop's `review`."""

    agrees: Required[bool]
    why: str | None


class Analysis(Spend, total=False):
    """The result of `analyze`."""

    root_cause: Required[str]
    body: str | None
    severity: Literal["minor", "major", "critical"] | None


class Proposal(Spend, total=False):
    """The result of `propose`: a `direction` with `settings` or the directory of a `server`, or the `cause` of a failure."""

    direction: str | None
    settings: Mapping[str, Any] | None
    server: StrPath | None
    cause: str | None


class Caps(TypedDict, total=False):
    """The limits at which the learning loop gives up."""

    failures: int | None
    rounds: int | None
    """The maximum number of rounds."""
    time_seconds: float | None
    """The limit on the total time spent in rounds."""
    spend: float | None
    """The limit on the cost in US dollars."""


class LearnOptions(_LoopOptions, _LearnRoles, total=False):
    again: bool | None
    """Verify the model on its real weights even if a recipe covers it."""
    repairs: int | None
    """The maximum number of agent retries per round after a failed self-test."""
    caps: Caps | None
    watch_interval_seconds: float | None
    """How often to check whether another machine has won."""
    kind: Literal["recipe", "server"] | None


class TuneOptions(_LoopOptions, _TuneRoles, total=False):
    rounds: int | None
    """Stop after this many more rounds; 0 only measures the baseline [default: run until stopped]."""
    workload: StrPath | None
    """Your own requests, as a file of OpenAI request bodies in JSON lines [default: a short mix]."""
    concurrency: int | None
    """The number of concurrent requests [default: 4]."""
    goal: Literal["throughput", "latency"] | None
    """The metric to optimize: throughput or latency."""
    quality_budget: float | None
    """The allowed relative increase in perplexity, such as 0.02."""
    settings: Mapping[str, Any] | None
    """The settings to start from. Their names are snake_case in every language."""
    server: bool | None
    """Optimize a generated server's code instead of the built-in engine's settings."""
    from_: StrPath | None
    """Start from the server in this directory, which is not modified [default: the server that won the race]."""
    trust_fleet_code: bool | None
    """Run servers that other machines of the fleet have published."""
    max_spend: float | None
    """Stop once the agent has cost this many US dollars on this task, earlier runs included."""
    poll_interval_seconds: float | None


class LearnEvent(TypedDict, total=False):
    """An input of the learning state machine."""

    type: Required[Literal["start", "pause", "open", "passed", "failed", "won", "lost", "revoked", "finished"]]
    reason: str | None
    knowledge: str | None
    last_round: int | None
    seconds: float | None
    spend: float | None
    cause: str | None
    machine: str | None


class TuneEvent(TypedDict, total=False):
    """An input of the tuning state machine. `tried` has exactly one of `unusable`, `failed_gate`, `wrong_answers` and
    `measured`."""

    type: Required[Literal["start", "pause", "established", "pulled", "nothing_to_try", "written", "tried"]]
    reason: str | None
    kpi: Kpi | Mapping[str, float] | None
    knowledge: str | None
    last_round: int | None
    spend: float | None
    direction: str | None
    settings: Mapping[str, Any] | None
    rival: str | None
    unusable: str | None
    failed_gate: str | None
    wrong_answers: str | None
    measured: Mapping[str, Any] | None


class UpOptions(FetchOptions, total=False):
    config: StrPath | None
    """A TOML file of named models, as for `serve`."""
    dir: StrPath | None
    """The directory for the server's files, key and log [default: up under METAINFER_HOME, or ~/.metainfer/up]."""
    host: str | None
    """The address to listen on [default: the config's, or 127.0.0.1]."""
    port: int | None
    """The port to listen on; 0 selects a free port [default: the config's, or 6006]."""
    api_key: str | None
    system: Literal["keep", "strip", "replace", "prepend"] | None
    """The policy for clients' system messages [default: the config's, the last one used for the directory, or keep]."""
    stall_timeout_seconds: float | None
    """Fail after a download or a load makes no progress for this long."""
    allow_cpu: bool | None
    """Accept a server that runs on the CPU instead of the GPU."""
    precision: Literal["auto", "f32", "bf16", "f16", "int8", "int4"] | None
    """Weight precision: auto, f32, bf16, f16, int8 or int4 [default: auto]."""
    device: str | None
    """The compute device: auto, cpu, cuda, cuda:N or wgpu [default: auto]."""
    threads: int | None
    """Compute threads [default: one per physical core]."""
    max_batch: int | None
    """The maximum number of concurrent requests [default: 16, or what fits on the GPU]."""
    max_seq: int | None
    """The maximum sequence length [default: the model's limit, or what fits]."""


class TunnelOptions(TypedDict, total=False):
    host: str | None
    """The local address to listen on."""
    port: int | None
    """The local port to listen on."""
    remote_port: int | None
    """The server's port on the remote [default: the SSH command's -L, or 6006]."""
    key: StrPath | None
    """A private key file [default: the SSH command's -i]."""
    instance: str | None
    """The name to pin the host key under, so that the pin survives a port change [default: the host and port]."""
    host_keys: StrPath | None
    """The directory of pinned host keys [default: ssh under METAINFER_HOME]."""
    password: str | None
    timeout_seconds: float | None
    """The timeout of the first login."""


class NomadOptions(HubOptions, total=False):
    variables: Mapping[str, str] | None
    """Values for the variables of `pass_env` and for METAINFER_SSH_PASSWORD, which override the environment."""


class GoOptions(Watched, total=False):
    instance: str | None
    """An existing instance of the account to adopt. The nomad stops it once another replaces it, and never deletes it."""
