"""Installs the last commit by every supported method, outside the checkout, and smoke-tests each installation."""

import argparse
import filecmp
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
MODEL = FIXTURES / "models/llama"
LIBRARY_CRATES = ["metainfer-core"] + [f"metainfer-{path.name}" for path in (ROOT / "metainfer-core/crates").iterdir()]
CRATES = [*LIBRARY_CRATES, "metainfer-node", "metainfer-python"]
CRATES_IO_LIMIT = 10 << 20
MESSAGES = [{"role": "user", "content": "Hi"}]

PYTHON_SCRIPT = f"""import json, sys, metainfer
print(json.dumps(metainfer.Engine(sys.argv[1]).chat({MESSAGES}, max_tokens=8, temperature=0).text))"""
NODE_SCRIPT = f"""require("metainfer").Engine.load(process.argv[1])
  .then((engine) => engine.chat({MESSAGES}, {{ maxTokens: 8, temperature: 0 }}))
  .then((completion) => console.log(JSON.stringify(completion.text)))"""

Command = list[str | Path]


def run(*command: str | Path, cwd: Path, env: dict[str, str] | None = None) -> str:
    return subprocess.check_output(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, text=True)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@dataclass
class Installation:
    command: Path
    # Given a model, it prints the binding's completion, as JSON.
    binding_command: Command | None = None


@dataclass
class Check:
    work: Path
    dist: Path
    quick: bool

    def __post_init__(self) -> None:
        self.source = self.work / "source"
        self.url = self.source.as_uri()
        run("git", "clone", "--quiet", ROOT, self.source, cwd=self.work)
        # pip and npm build in temporary directories. Those are under `work`, so cargo finds this config.
        self.config = self.work / ".cargo/config.toml"
        for directory in (self.config.parent, self.work / "tmp", self.work / "bin", self.dist):
            directory.mkdir(parents=True, exist_ok=True)
        os.environ.update(TMPDIR=str(self.work / "tmp"), npm_config_cache=str(self.work / "npm"))
        for program in ("git", "node", "npm", "sh"):
            (self.work / "bin" / program).symlink_to(shutil.which(program) or sys.exit(f"{program} is not on PATH"))

    def create_bare_environment(self, home: Path) -> dict[str, str]:
        """An environment with no compiler, and none of the user's settings."""
        return {"PATH": str(self.work / "bin"), "HOME": str(home)}

    def prepare_build(self, optimized: bool = False) -> None:
        """Dependencies are kept. Our own crates are not, as cargo would take an archive's old files for unchanged."""
        overrides = [f"profile.release.package.{crate}.opt-level = 0\n" for crate in CRATES]
        self.config.write_text("".join(overrides if self.quick and not optimized else []))
        run("cargo", "clean", "--quiet", "--release", *(f"--package={crate}" for crate in CRATES), cwd=self.source)

    def run_maturin(self, *arguments: str) -> None:
        tools = self.work / "tools"
        run(sys.executable, "-m", "venv", tools, cwd=self.work)
        run(tools / "bin/pip", "install", "--quiet", "maturin>=1.9.4,<2", cwd=self.work)
        run(tools / "bin/maturin", *arguments, "--out", self.dist, cwd=self.source)

    def install_with_pip(self, home: Path, *arguments: str | Path, env: dict[str, str] | None = None) -> Installation:
        run(sys.executable, "-m", "venv", home / "venv", cwd=home)
        run(home / "venv/bin/pip", "install", "--no-cache-dir", *arguments, cwd=home, env=env)
        expect(any(home.glob("venv/lib/*/site-packages/metainfer/py.typed")), "the package has no types")
        return Installation(home / "venv/bin/metainfer", [home / "venv/bin/python", "-c", PYTHON_SCRIPT])

    def install_with_npm(self, home: Path, *arguments: str | Path, env: dict[str, str] | None = None) -> Installation:
        (home / "package.json").write_text("{}")
        run("npm", "install", "--no-audit", "--no-fund", *arguments, cwd=home, env=env)
        expect(any(home.glob("node_modules/metainfer/**/index.d.ts")), "the package has no types")
        return Installation(home / "node_modules/.bin/metainfer", ["node", "-e", NODE_SCRIPT])

    def wheel(self, home: Path) -> Installation:
        if not any(self.dist.glob("*.whl")):
            self.prepare_build(optimized=True)
            self.run_maturin("build", "--release", "--locked")
        wheels = ["--no-index", "--only-binary=:all:", f"--find-links={self.dist}"]
        return self.install_with_pip(home, *wheels, "metainfer", env=self.create_bare_environment(home))

    def tarball(self, home: Path) -> Installation:
        if not any(self.dist.glob("*.tgz")):
            self.prepare_build(optimized=True)
            run("npm", "pack", "--pack-destination", self.dist, cwd=self.source)
        return self.install_with_npm(
            home, "--offline", *self.dist.glob("*.tgz"), env=self.create_bare_environment(home)
        )

    def sdist(self, home: Path) -> Installation:
        self.run_maturin("sdist")
        self.prepare_build()
        return self.install_with_pip(home, *self.dist.glob("metainfer-[0-9]*.tar.gz"))

    def pip_git(self, home: Path) -> Installation:
        self.prepare_build()
        return self.install_with_pip(home, f"git+{self.url}")

    def npm_git(self, home: Path) -> Installation:
        self.prepare_build()
        return self.install_with_npm(home, f"git+{self.url}")

    def cargo_git(self, home: Path) -> Installation:
        self.prepare_build()
        options: Command = ["--locked", "--config", self.config, "--root", home]
        run("cargo", "install", *options, "--git", self.url, "metainfer-core", cwd=home)
        return Installation(home / "bin/metainfer")

    def crate(self, home: Path) -> Installation:
        """A program of its own, with the packaged crates in place of published ones."""
        self.prepare_build()
        packages = [f"--package={crate}" for crate in LIBRARY_CRATES]
        run("cargo", "package", "--locked", "--no-verify", "--target-dir", home, *packages, cwd=self.source)
        patches = ""
        for crate in LIBRARY_CRATES:
            [archive] = home.glob(f"package/{crate}-*.crate")
            expect(archive.stat().st_size < CRATES_IO_LIMIT, f"{archive.name} is too large to publish")
            with tarfile.open(archive) as files:
                names = {name.partition("/")[2] for name in files.getnames()}
            expect({"LICENSE-APACHE", "LICENSE-MIT"} <= names, f"{archive.name} lacks a licence")
            expect(crate != "metainfer-core" or "README.md" in names, f"{archive.name} lacks the README")
            run("tar", "-xzf", archive, cwd=home)
            patches += f'{crate} = {{ path = "../{archive.stem}" }}\n'

        program = home / "program"
        (program / "src/bin").mkdir(parents=True)
        shutil.copy(self.source / "examples/stream.rs", program / "src/bin")
        shutil.copy(self.source / "metainfer-core/src/main.rs", program / "src/bin/metainfer.rs")
        # With the same versions and profile, the dependencies that are built already serve here too.
        shutil.copy(self.source / "Cargo.lock", program)
        (program / "Cargo.toml").write_text(
            'package = { name = "program", edition = "2024" }\ndependencies = { metainfer-core = "*" }\n'
            f'profile.release.strip = "debuginfo"\n[patch.crates-io]\n{patches}'
        )
        run("cargo", "build", "--release", cwd=program)
        built = Path(os.environ["CARGO_TARGET_DIR"], "release")
        expect(
            run(built / "stream", MODEL, cwd=home, env=self.create_bare_environment(home)).strip(),
            "the example streamed nothing",
        )
        return Installation(Path(shutil.copy(built / "metainfer", home)))

    def smoke_test(self, installed: Installation, home: Path) -> None:
        env = self.create_bare_environment(home)
        served = request_completion(installed.command, home, env)
        if installed.binding_command:
            embedded = json.loads(run(*installed.binding_command, MODEL, cwd=home, env=env))
            expect(embedded == served, f"the binding returned {embedded!r}, and the server {served!r}")

        run(installed.command, "init", home / "remote.git", cwd=home, env=env)
        run("git", "clone", "--quiet", "remote.git", "fleet", cwd=home)
        for shipped, directory in (("notebooks-cn", "notebooks-cn"), ("metainfer-core/roles", "roles")):
            for file in (self.source / shipped).rglob("*.*"):
                copy = home / "fleet" / directory / file.relative_to(self.source / shipped)
                expect(
                    file.is_dir() or (copy.exists() and filecmp.cmp(file, copy, False)),
                    f"{copy} differs from the shipped file",
                )

        # Each learner is this command started again.
        race: Command = [MODEL, "--again", "--reference", FIXTURES / "recordings/llama.json", "--learners", "2"]
        result = json.loads(run(installed.command, "learn", *race, "--json", cwd=home, env=env))
        expect(
            sorted(learner.get("outcome", "") for learner in result["learners"])[1:] == ["won"],
            f"expected exactly one winner: {result}",
        )


def request_completion(command: Path, home: Path, env: dict[str, str]) -> Any:
    serve: Command = [command, "serve", MODEL, "--port", "0", "--json"]
    with subprocess.Popen(serve, cwd=home, env=env, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"] + "/v1/chat/completions"
            body = json.dumps({"messages": MESSAGES, "max_tokens": 8, "temperature": 0}).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                text = json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.terminate()
    expect(text, "the completion is empty")
    expect(server.returncode == 0, f"SIGTERM ended the server with {server.returncode}")
    return text


METHODS: dict[str, Callable[[Check, Path], Installation]] = {
    "wheel": Check.wheel,
    "tarball": Check.tarball,
    "sdist": Check.sdist,
    "pip-git": Check.pip_git,
    "npm-git": Check.npm_git,
    "cargo-git": Check.cargo_git,
    "crate": Check.crate,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"any of {', '.join(METHODS)}; by default all")
    parser.add_argument("--dist", type=Path, help="keep the packages here; a wheel or tarball that it has is used")
    parser.add_argument("--target", type=Path, help="cargo's target directory, kept for the next run")
    parser.add_argument("--quick", action="store_true", help="optimise our own crates only in the wheel and tarball")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(METHODS):
        parser.error(f"unknown installation method: {', '.join(unknown)}")

    failed = []
    with tempfile.TemporaryDirectory(prefix="metainfer-") as directory:
        work = Path(directory).resolve()
        os.environ["CARGO_TARGET_DIR"] = str((arguments.target or work / "target").resolve())
        check = Check(work, (arguments.dist or work / "dist").resolve(), arguments.quick)
        for method in dict.fromkeys(arguments.methods or METHODS):
            home, start = work / method, time.monotonic()
            home.mkdir()
            try:
                check.smoke_test(METHODS[method](check, home), home)
            except Exception:
                traceback.print_exc()
                failed.append(method)
            print(
                f"{method}: {'FAILED' if method in failed else 'ok'} after {time.monotonic() - start:.0f} s", flush=True
            )
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
