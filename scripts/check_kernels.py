"""Compiles every GPU kernel with NVRTC for each compute capability, and checks the machine code of the hot ones."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLKIT = ROOT / "target/cuda"
CAPABILITIES = [70, 75, 80, 86, 89, 90, 120]
TENSOR_CORE_KERNELS = ["linear", "flash_attention"]
HOT_KERNELS = [*TENSOR_CORE_KERNELS, "apply_delta_rule", "add_and_normalize"]
MAX_STACK_BYTES = 16
TENSOR_CORE_INSTRUCTION = re.compile(r"\bHMMA\.")
WIDE_GLOBAL_LOAD = re.compile(r"\b(LDG|LDGSTS)(\.\w+)*\.128\b")


@dataclass(frozen=True)
class Kernel:
    key: str
    register_count: int
    # Spilled registers and local arrays.
    stack_bytes: int
    has_tensor_core_instructions: bool
    has_wide_loads: bool


def compile_kernels(directory: Path, capabilities: list[int]) -> None:
    """Writes the cubins to `directory`, with an index `sm_NN.tsv` for each capability."""
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(TOOLKIT / "lib"),
        "METAINFER_TEST_CUBIN_DIRECTORY": str(directory),
        "METAINFER_TEST_CAPABILITIES": ",".join(map(str, capabilities)),
    }
    command = [str(ROOT / "scripts/test"), "--lib", "--", "--ignored", "every_kernel_compiles"]
    if subprocess.run(command, env=environment).returncode != 0:
        sys.exit("every_kernel_compiles failed")


def run_tool(name: str, *arguments: str | Path) -> str:
    result = subprocess.run([TOOLKIT / "bin" / name, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{name} failed with status {result.returncode}: {result.stderr}")
    return result.stdout


def inspect_cubin(path: Path, key: str) -> Kernel:
    usage = run_tool("cuobjdump", "--dump-resource-usage", path)
    counts = re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    if counts is None:
        sys.exit(f"cuobjdump reported no resource usage for {path}: {usage}")
    code = run_tool("nvdisasm", "--print-code", "--no-dataflow", path)
    return Kernel(
        key=key,
        register_count=int(counts[1]),
        stack_bytes=int(counts[2]) + int(counts[3]),
        has_tensor_core_instructions=bool(TENSOR_CORE_INSTRUCTION.search(code)),
        has_wide_loads=bool(WIDE_GLOBAL_LOAD.search(code)),
    )


def list_violations(capability: int, name: str, kernel: Kernel) -> list[str]:
    violations = []
    if name in TENSOR_CORE_KERNELS and not kernel.has_tensor_core_instructions:
        violations.append("no HMMA instruction")
    if capability >= 80 and not kernel.has_wide_loads:
        violations.append("no 128-bit global load")
    if capability >= 80 and kernel.stack_bytes > MAX_STACK_BYTES:
        violations.append(f"{kernel.stack_bytes} bytes of stack, above the limit of {MAX_STACK_BYTES}")
    return violations


def check_capability(directory: Path, capability: int) -> list[str]:
    """Prints a row for each hot kernel, and returns the failures."""
    index_path = directory / f"sm_{capability}.tsv"
    entries = [line.split("\t") for line in index_path.read_text().splitlines()] if index_path.exists() else []
    if not entries:
        return [f"sm_{capability}: no kernel was compiled"]
    print(f"sm_{capability}: {len(entries)} kernels compiled")
    failures = []
    for name in HOT_KERNELS if capability >= 80 else TENSOR_CORE_KERNELS if capability >= 75 else []:
        keys = {directory / file: key for file, size, key in entries if size == "full" and key.split()[0] == name}
        if not keys:
            failures.append(f"sm_{capability}: no full-size `{name}` kernel was compiled")
            continue
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            kernels = list(pool.map(inspect_cubin, keys.keys(), keys.values()))
        print_row(
            name,
            len(kernels),
            sum(kernel.has_tensor_core_instructions for kernel in kernels),
            sum(kernel.has_wide_loads for kernel in kernels),
            max(kernel.register_count for kernel in kernels),
            max(kernel.stack_bytes for kernel in kernels),
        )
        for kernel in kernels:
            failures += [f"sm_{capability}: {text}: {kernel.key}" for text in list_violations(capability, name, kernel)]
    return failures


def print_row(name: str, *cells: int | str) -> None:
    print(f"  {name:<18}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", default=CAPABILITIES, metavar="NN")
    parser.add_argument("--cubins", type=Path, metavar="DIRECTORY", help="check cubins that were compiled earlier")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cubins or Path(temporary_directory)
        if arguments.cubins is None:
            compile_kernels(directory, arguments.capabilities)
        print_row("kernel", "variants", "with HMMA", "128-bit loads", "max registers", "max stack")
        failures = [text for capability in arguments.capabilities for text in check_capability(directory, capability)]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
