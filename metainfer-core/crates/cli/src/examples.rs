//! The examples that end each command's `--help`. The tests parse them, and those of the docs, as a shell would.

pub const TOP: &str = "\
Examples:
  metainfer serve HuggingFaceTB/SmolLM2-135M-Instruct    # OpenAI's API at http://127.0.0.1:8000/v1
  metainfer chat ./my-fine-tune 'Why is the sky blue?'
  metainfer learn distilbert/distilgpt2 --learners 3     # an architecture that no recipe covers
  metainfer serve --help                                 # a command's flags and examples

Exit status: 0 success, 1 failure, 2 usage error, 3 a loop reached a limit or a gate failed.";

pub const SERVE: &str = "\
Examples:
  metainfer serve HuggingFaceTB/SmolLM2-135M-Instruct
  metainfer serve ./my-fine-tune --precision int8 --port 9000
  METAINFER_API_KEY=secret metainfer serve ./my-fine-tune --host 0.0.0.0    # for other machines
  metainfer serve --config metainfer.toml                                   # several models at one address";

pub const UP: &str = "\
Examples:
  metainfer up Qwen/Qwen2.5-Coder-7B-Instruct
  metainfer up cos://models-1250000000/mother --system keep    # behind a gateway with its own policy
  metainfer up --config gpu.toml --dir /data/serving";

pub const DOWN: &str = "\
Examples:
  metainfer down
  metainfer down --dir /data/serving    # the same --dir as for `up`";

pub const CHAT: &str = "\
Examples:
  metainfer chat HuggingFaceTB/SmolLM2-135M-Instruct    # a conversation
  metainfer chat ./my-fine-tune 'Why is the sky blue?' --max-tokens 64 --temperature 0
  metainfer chat ./my-fine-tune --json < question.txt";

pub const BENCH: &str = "\
Examples:
  metainfer bench HuggingFaceTB/SmolLM2-135M-Instruct --precision int8
  metainfer bench ./my-fine-tune --prompt 1024 --generate 128 --concurrency 4
  metainfer bench ./my-fine-tune --time default --time threads=4,page_size=64    # is the second faster?";

pub const PERPLEXITY: &str = "\
Examples:
  metainfer perplexity ./my-fine-tune --text book.txt --chunks 6
  metainfer perplexity ./my-fine-tune --text book.txt --chunks 6 --precision int4    # the quality loss of int4";

pub const GPU: &str = "\
Examples:
  metainfer gpu
  metainfer gpu --model Qwen/Qwen2.5-Coder-7B-Instruct --memory-mib 24564    # would it fit? No weights are fetched
  metainfer gpu --model mother=./my-fine-tune --write /data/serving";

pub const VERIFY: &str = "\
Examples:
  metainfer verify HuggingFaceTB/SmolLM2-135M-Instruct --python ~/venv    # against transformers
  metainfer verify ./my-fine-tune --reference recording.json              # without Python
  metainfer verify ./my-fine-tune --candidate my-server                   # a directory with a serve.sh
  metainfer verify ./my-fine-tune --url http://127.0.0.1:8000";

pub const REFERENCE: &str = "\
Examples:
  metainfer reference ./new-model --out recording.json --python ~/venv
  metainfer learn ./new-model --reference recording.json    # then, on any machine";

pub const LEARN: &str = "\
Examples:
  metainfer learn distilbert/distilgpt2 --learners 3     # its reference is built in
  metainfer learn ./new-model --python ~/venv            # any other needs torch and transformers
  metainfer learn ./new-model --agent claude --engine    # an agent generates a server";

pub const TUNE: &str = "\
Examples:
  metainfer tune HuggingFaceTB/SmolLM2-135M-Instruct --rounds 10
  metainfer tune ./my-fine-tune --workload requests.jsonl --goal latency    # until Ctrl-C
  metainfer tune ./my-fine-tune --quality-budget 2%                         # precision may change too
  metainfer tune ./my-fine-tune --agent claude --engine --max-spend 20";

pub const STATUS: &str = "\
Examples:
  metainfer status
  metainfer status --workspace work --offline --json";

pub const INIT: &str = "\
Examples:
  metainfer init /shared/knowledge.git
  metainfer init me@host:knowledge.git --from ./my-project    # an empty repository, created by `git init --bare`";

pub const JOIN: &str = "\
Examples:
  metainfer join /shared/knowledge.git work --machine-id gpu-1
  metainfer join me@host:knowledge.git work --machine-id gpu-2";

pub const KNOWLEDGE: &str = "\
Examples:
  metainfer knowledge sync --workspace work
  metainfer knowledge list 08_issues
  metainfer knowledge search rope theta";

pub const LIST: &str = "\
Examples:
  metainfer knowledge list
  metainfer knowledge list fleet    # each machine's rounds";

pub const SHOW: &str = "\
Examples:
  metainfer knowledge show 03_operators/rotary.md
  metainfer knowledge show llama.toml";

pub const SEARCH: &str = "\
Examples:
  metainfer knowledge search rope theta
  metainfer knowledge search 量化 --json";

pub const SYNC: &str = "\
Examples:
  metainfer knowledge sync
  metainfer knowledge sync --workspace work";

pub const REVOKE: &str = "\
Examples:
  metainfer knowledge revoke distilbert/distilgpt2 --reason 'the window is off by one'";

pub const EXPORT: &str = "\
Examples:
  metainfer knowledge export ./new-model server    # prints the digest that `serve --engine --approve` needs";

pub const APPROVE: &str = "\
Examples:
  metainfer knowledge approve            # the scripts, and their hash
  metainfer knowledge approve \"$HASH\"    # after reviewing them";

pub const DASHBOARD: &str = "\
Examples:
  metainfer dashboard                                        # the default workspace, on http://127.0.0.1:8100
  metainfer join /shared/knowledge.git watch --machine-id watch
  metainfer dashboard --workspace watch                      # a fleet, from any machine that can fetch
  METAINFER_API_KEY=KEY metainfer dashboard --host 0.0.0.0   # for other machines; the page asks for the key";

pub const DOCTOR: &str = "\
Examples:
  metainfer doctor
  metainfer doctor --workspace work --json";

pub const FETCH: &str = "\
Examples:
  metainfer fetch HuggingFaceTB/SmolLM2-135M-Instruct
  HF_ENDPOINT=https://hf-mirror.com metainfer fetch Qwen/Qwen2.5-Coder-7B-Instruct --out /data/coder
  COS_REGION=ap-guangzhou metainfer fetch cos://models-1250000000/mother    # with COS_SECRET_ID and COS_SECRET_KEY";

pub const REFRESH: &str = "\
Examples:
  metainfer endpoint refresh --host 192.0.2.7:6006 --key-env GPU_KEY    # a dry run, which only probes
  metainfer endpoint refresh --host 192.0.2.7:6006 --key-env GPU_KEY --confirm 刷新推理端点 --after 'pm2 reload portal'";

pub const TUNNEL: &str = "\
Examples:
  metainfer tunnel 'ssh -p 23456 root@gpu.example.com'    # a password comes from METAINFER_SSH_PASSWORD
  metainfer tunnel root@gpu.example.com --key ~/.ssh/id_ed25519 --listen 8006 --remote-port 6006";

pub const NOMAD: &str = "\
Examples:
  metainfer nomad run --dry-run    # the offer it would rent, and its price
  metainfer nomad run              # keep a GPU serving
  metainfer nomad off              # stop paying for it";

pub const RUN: &str = "\
Examples:
  metainfer nomad run --dry-run
  metainfer nomad run --config /var/lib/metainfer/nomad.toml    # Ctrl-C leaves the instance running";

pub const GO: &str = "\
Examples:
  metainfer nomad go
  metainfer nomad go 'ssh -p 23456 root@gpu.example.com'    # a machine without a provider API";

pub const OFF: &str = "\
Examples:
  metainfer nomad off --dry-run
  metainfer nomad off";
