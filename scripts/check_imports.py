"""Fails if crates, or the top-level modules of one crate, depend on each other in a cycle.

Cargo permits a cycle through dev-dependencies, and rustc permits any between modules. Test code is not read.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CRATES = Path(__file__).resolve().parent.parent / "metainfer-core/crates"
INLINE_TESTS = re.compile(r"#\[cfg\((?:all\()?test.*\n(?:pub\S* )?mod \w+ \{")

Graph = dict[str, set[str]]


def read_source(file: Path) -> str:
    return re.sub("//.*", "", INLINE_TESTS.split(file.read_text(encoding="utf-8"))[0])


def list_imported_names(source: str, root: str) -> Iterator[str]:
    """The first segment after `root::` of each path, with one level of braces expanded."""
    for name, group in re.findall(rf"(?<![\w:]){root}::(?:(\w+)|\{{([^;]*)\}};)", source):
        yield from [name] if name else re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{[^}]*\}", "", group))


def build_module_graph(directory: Path) -> Graph:
    library = read_source(directory / "lib.rs")
    modules = {name: name for name in re.findall(r"mod (\w+);", library)}
    origins = dict(modules)
    for module, names in re.findall(r"use (?:self::|crate::)?(\w+)::([^;]*);", library):
        if module in modules:
            origins |= dict.fromkeys(re.findall(r"\w+(?=\s*(?:[,}]|$))", names), module)
    graph: Graph = defaultdict(set)
    for file in directory.rglob("*.rs"):
        parts = [part for part in file.relative_to(directory).with_suffix("").parts if part != "mod"]
        if "tests" not in parts and parts[0] in modules:
            names = list_imported_names(read_source(file), f"(?:crate|{'::'.join(['super'] * len(parts))})")
            graph[parts[0]] |= {origins[name] for name in names if name in origins} - {parts[0]}
    return graph


def main() -> None:
    crates = [manifest.parent for manifest in CRATES.glob("*/Cargo.toml")]
    graphs = {crate.name: build_module_graph(crate / "src") for crate in crates}
    graphs["the workspace"] = {
        crate.name: set(re.findall(r"(?m)^metainfer-([\w-]+)", (crate / "Cargo.toml").read_text(encoding="utf-8")))
        for crate in crates
    }
    cycles = []
    for name, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycles.append(f"import cycle in {name}: {' <- '.join(error.args[1])}")
    sys.exit("\n".join(cycles) or None)


if __name__ == "__main__":
    main()
