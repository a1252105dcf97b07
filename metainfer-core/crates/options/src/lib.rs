//! The table of engine options, from which `EngineOptions`, the flags, the config keys and the bindings' options are
//! generated. It is outside the engine crate because a gateway built without the engine accepts the same config keys.

/// Invokes the macro `$callback` with every engine option, in this form:
///
/// ```text
/// /// Documentation, for Rust, Python and TypeScript.
/// name: FieldType = default, kind(ValueType), arg(clap attributes);
/// ```
///
/// `kind` selects how the config file reads the value: `parsed` (a string, through `FromStr`), `count` (above 0),
/// `number`, `boolean`, `string`, `model` or `directory` (both relative to the config file).
/// Types, defaults and attributes are resolved in `metainfer_engine`'s `options` module.
#[macro_export]
macro_rules! with_engine_options {
    ($callback:ident) => {
        $callback! {
            /// The data type of the weights in memory.
            precision: Precision = Precision::Auto, parsed(Precision),
            arg(long, help = "Data type of the weights: auto, f32, bf16, f16, int8 or int4 [default: auto]");

            /// The data type of the KV cache: f32, f16, or auto, which is f32 for f32 weights and otherwise f16.
            /// f32 weights never get an f16 cache.
            cache_precision: Precision = Precision::Auto, parsed(Precision),
            arg(long, value_name = "PRECISION", help = "Data type of the KV cache: auto, f32 or f16 \
[default: auto, which is f32 only with f32 weights]");

            /// The compute device: `auto`, `cpu`, `cuda`, `cuda:N` or `wgpu`.
            device: Device = Device::Auto, parsed(Device),
            arg(long, help = "The compute device: auto, cpu, cuda, cuda:N or wgpu [default: auto]");

            /// Forces a set of CPU kernels, such as `avx2`. Defaults to the fastest that the CPU supports.
            kernels: Option<String> = None, string(String),
            arg(long, value_name = "NAME",
                help = "Force a set of CPU kernels, such as avx2 [default: METAINFER_KERNELS, or the fastest]");

            /// The number of compute threads. Defaults to one per physical core that the process may use.
            threads: Option<usize> = None, count(usize),
            arg(long, value_name = "N", help = "Compute threads [default: one for each physical core]");

            /// The KiB of weights that a CPU thread keeps in its cache in a step of many tokens. Outputs do not change.
            tile_kib: usize = Tuning::default().tile_bytes >> 10, count(usize),
            arg(long, value_name = "KIB", help = format!(
                "Weights that a CPU thread keeps in its cache in a step of many tokens [default: {}]",
                EngineOptions::default().tile_kib));

            /// The KiB of weights that a CPU thread reads at a time in a step of few tokens. Outputs do not change.
            stream_kib: usize = Tuning::default().stream_bytes >> 10, count(usize),
            arg(long, value_name = "KIB", help = format!(
                "Weights that a CPU thread takes at a time in a step of few tokens [default: {}]",
                EngineOptions::default().stream_kib));

            /// The tiling of matrix products on CUDA: `search`, `default`, or one tiling such as `4x1x3`.
            /// Defaults to `METAINFER_GPU_TILING` if the environment is read, or else to timing the candidates at load.
            gpu_tiling: Option<GpuTiling> = None, parsed(GpuTiling),
            arg(long, value_name = "TILING", help = "How products are tiled on an NVIDIA GPU: search, default, or one \
tiling such as 4x1x3 [default: METAINFER_GPU_TILING, or search]");

            /// The maximum number of running requests. Defaults to 16, or on a GPU to as many as fit at full length.
            max_batch: Option<usize> = None, count(usize),
            arg(long, value_name = "N", help = "Maximum concurrent requests [default: 16, or what fits on the GPU]");

            /// The maximum length of a request in tokens, prompt and completion together, up to the model's limit.
            /// Defaults to that limit, lowered to what the KV cache holds, and on a GPU to 32,768.
            max_seq: Option<usize> = None, count(usize),
            arg(long, value_name = "TOKENS", help = "Maximum tokens per request, prompt and completion together \
[default: the model's limit, or what fits]");

            /// The maximum number of requests queued beyond `max_batch`. Further ones are rejected.
            max_queue: usize = 256, number(usize),
            arg(long, value_name = "N", help = format!(
                "Maximum requests queued beyond --max-batch [default: {}]", EngineOptions::default().max_queue));

            /// The maximum number of tokens in one step. A smaller value lowers inter-token latency during prefill.
            /// The default, 0, selects it by device: 256 on the CPU, 2,048 on CUDA and 512 on wgpu.
            prefill_chunk: usize = 0, number(usize),
            arg(long, value_name = "TOKENS",
                help = "Tokens in one step [default: 0, which is 256 on the CPU, 2048 on CUDA and 512 on wgpu]");

            /// Tokens per page of the KV cache: a multiple of 16. Prefixes are reused in whole pages.
            page_size: usize = 16, count(usize),
            arg(long, value_name = "TOKENS", help = format!(
                "Tokens per page of the KV cache, a multiple of 16 [default: {}]", EngineOptions::default().page_size));

            /// The size of the KV cache, whose memory is committed on first use. Defaults to enough for `max_batch`
            /// requests of `max_seq` tokens, within half of the memory that the weights leave free.
            /// Cached prefixes may fill an explicit size, but add only 64 MiB to what requests use of the default one.
            /// On a GPU it is all allocated at load, and the default is that of `Engine.plan`.
            cache_mib: Option<usize> = None, count(usize),
            arg(long, value_name = "MIB", help = "The size of the KV cache \
[default: what the batch needs, within half of free memory]");

            /// Enables prefix caching, so that a prefix shared with an earlier request is computed once.
            prefix_reuse: bool = true, boolean(bool),
            arg(long = "no-prefix-reuse", num_args = 0, default_missing_value = "false",
                help = "Disable prefix caching");

            /// The maximum number of draft tokens per request and step, up to 64; 0 disables speculative decoding.
            /// Drafts come from n-gram lookup and from `draft_model`, and only while they increase throughput.
            speculate: usize = 7, number(usize),
            arg(long, value_name = "N", help = format!(
                "Maximum draft tokens per step; 0 disables speculative decoding [default: {}]",
                EngineOptions::default().speculate));

            /// A smaller model with the same tokenizer, which drafts tokens where n-gram lookup finds none. It is
            /// specified like the model, and is not loaded if `speculate` is 0.
            draft_model: Option<String> = None, model(String),
            arg(long, value_name = "MODEL",
                help = "A smaller model with the same tokenizer, which proposes draft tokens when no n-gram matches");

            /// The directory that caches packed weights and compiled GPU kernels for the next load. Defaults to the
            /// user's cache directory if the environment is read, or else to none. Outside Rust, `off` disables it.
            packed_cache: Option<PathBuf> = None, directory(PathBuf),
            arg(long, value_name = "DIR", help = "The directory that caches packed weights, or `off` \
[default: METAINFER_PACKED_CACHE, or metainfer/packed in HF_HOME or ~/.cache]");

            /// Loads a checkpoint even if its config differs from the values that its recipe was verified with.
            ignore_pins: bool = false, boolean(bool),
            arg(long, num_args = 0, default_missing_value = "true",
                help = "Load a model whose config differs from the values that its recipe was verified with");
        }
    };
}
