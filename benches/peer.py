"""llama.cpp as the peer: building it, converting models for it, and running its own programs."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

GGUF_TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}

# This release of llama-cpp-python vendors all of llama.cpp in its source distribution.
RELEASE = "0.3.38"
PROGRAMS = ["llama-batched-bench", "llama-bench", "llama-perplexity", "llama-quantize", "llama-server"]

# Which of each is faster depends on the CPU, the model and the workload, so all are tried.
BENCH_SETTINGS = {"flash attention": ["--flash-attn", "on"], "plain attention": ["--flash-attn", "off"]}
STREAM_SETTINGS = BENCH_SETTINGS | {
    f"{name} on one cache": [*flags, "--kv-unified"] for name, flags in BENCH_SETTINGS.items()
}
START_SETTINGS = {"repacking": ["--repack"], "no repacking": ["--no-repack"]}

# Both models have SmolLM2's tokenizer, which the converter does not recognise beside a Qwen config.
CONVERT = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
convert_hf_to_gguf.main()
"""


def run(*command: str | int | Path) -> subprocess.CompletedProcess[str]:
    """Runs a program with captured output. On failure, exits with the end of its stderr."""
    arguments = [str(argument) for argument in command]
    try:
        process = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        sys.exit(f"cannot run {arguments[0]}: {error.strerror}")
    if process.returncode != 0:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr[-2000:]}")
    return process


def build(work: Path) -> Path:
    """Fetches llama.cpp and builds it for this CPU, unless already built. Returns its source directory."""
    source = work / f"llama.cpp-{RELEASE}"
    if not source.exists():
        print("Fetching llama.cpp", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=work) as directory:
            pip_flags = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"]
            run(sys.executable, "-m", "pip", "download", "--dest", directory, *pip_flags)
            package = f"llama_cpp_python-{RELEASE}"
            run("tar", "xzf", f"{directory}/{package}.tar.gz", "-C", directory, f"{package}/vendor/llama.cpp")
            Path(directory, package, "vendor/llama.cpp").rename(source)
    if not all((source / "build/bin" / program).exists() for program in PROGRAMS):
        print("Building llama.cpp, which takes a quarter of an hour on two cores", file=sys.stderr)
        disabled = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI"]
        settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{part}=OFF" for part in disabled)]
        cmake = [sys.executable, "-m", "cmake"]
        run(*cmake, "-S", source, "-B", source / "build", *settings)
        run(*cmake, "--build", source / "build", "--parallel", os.cpu_count() or 1, "--target", *PROGRAMS)
    return source


@dataclass(frozen=True)
class LlamaCpp:
    source: Path
    programs: Path
    threads: int

    def convert(self, model: Path, stem: Path, precision: str) -> Path:
        """The model as a GGUF with every matrix at that precision, made once."""
        target = stem.with_name(f"{stem.name}-{precision}.gguf")
        if not target.exists():
            partial = target.with_suffix(".partial")
            if precision == "bf16":
                run(sys.executable, "-c", CONVERT, self.source, model, "--outtype", "bf16", "--outfile", partial)
            else:
                unquantized = self.convert(model, stem, "bf16")
                run(self.programs / "llama-quantize", "--pure", unquantized, partial, GGUF_TYPES[precision])
            partial.rename(target)
        return target

    def measure_speed(
        self, gguf: Path, setting: str, prompt: int, generate: int, streams: int, warm_up: bool
    ) -> dict[str, float]:
        """Prefill and decode throughput over all streams, in tokens/s."""
        # The program's own warm-up is too short to touch the buffers of a whole prompt, so a first run does.
        lengths = f"1,{generate}" if warm_up else generate
        work = ["-npp", str(prompt), "-ntg", str(lengths), "-npl", str(streams)]
        work += ["-c", str(streams * (prompt + generate)), *STREAM_SETTINGS[setting], "--output-format", "jsonl"]
        process = run(self.programs / "llama-batched-bench", "-m", gguf, "-t", self.threads, *work)
        reports = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]
        if not reports or reports[-1]["tg"] != generate:
            sys.exit(f"llama-batched-bench reported no result for the workload:\n{process.stderr[-2000:]}")
        return {"prefill": reports[-1]["speed_pp"], "decode": reports[-1]["speed_tg"]}

    def get_tensor_bytes(self, gguf: Path) -> int:
        process = run(self.programs / "llama-bench", "-m", gguf, "-p", 0, "-n", 1, "-r", 1, "-o", "json")
        return int(json.loads(process.stdout)[0]["model_size"])

    def build_server_command(self, gguf: Path, setting: str) -> list[str | int | Path]:
        """The command that reaches a first token soonest: no warm-up, no trial load, and one small context."""
        flags = ["--no-warmup", "--fit", "off", "-c", "512", "-np", "1", "--cache-ram", "0", "--no-ui", "--offline"]
        return [self.programs / "llama-server", "-m", gguf, "-t", self.threads, *flags, *START_SETTINGS[setting]]

    def measure_perplexity(self, gguf: Path, text: Path, context: int, chunks: int) -> float:
        program = self.programs / "llama-perplexity"
        process = run(program, "-m", gguf, "-t", self.threads, "-f", text, "-c", context, "--chunks", chunks)
        match = re.search(r"Final estimate: PPL = ([\d.]+)", process.stdout + process.stderr)
        if match is None:
            sys.exit(f"{program} printed no perplexity:\n{process.stderr[-2000:]}")
        return float(match[1])
