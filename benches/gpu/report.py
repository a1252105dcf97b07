"""Collects figures, failures and logs, prints them within a size limit, and saves them as they come."""

import contextlib
import json
import threading
import traceback
import urllib.error
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OUTPUT_CHARACTER_LIMIT = 9000
FAILURE_CHARACTER_LIMIT = 2400


def describe_error(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        with contextlib.suppress(OSError):
            return f"HTTP {error.code}: {error.read().decode(errors='replace')}"
    return str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"


class Report:
    def __init__(self, output_directory: Path | None, is_verbose: bool) -> None:
        self.output_directory = output_directory
        self.is_verbose = is_verbose
        self.figures: dict[str, dict[str, Any]] = {}
        self.failed_labels: list[str] = []
        self.character_count = 0
        self._failure_character_count = 0
        self._lock = threading.RLock()
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
            for file_name in ("servers.log", "profiles.tsv"):
                (output_directory / file_name).write_text("")

    def print_line(self, text: str) -> None:
        with self._lock:
            self.character_count += len(text) + 1
            print(text, flush=True)

    def record_figure(self, group: str, name: str, value: object) -> None:
        with self._lock:
            self.figures.setdefault(group, {})[name] = value
            if self.output_directory:
                (self.output_directory / "figures.json").write_text(json.dumps(self.figures, indent=1) + "\n")

    def append_text(self, file_name: str, text: str) -> None:
        if self.output_directory:
            with self._lock, (self.output_directory / file_name).open("a") as file:
                file.write(text)

    def record_failure(self, label: str, message: str) -> None:
        with self._lock:
            is_repeated = message in self.figures.get("failures", {}).values()
            if label not in self.failed_labels:
                self.failed_labels.append(label)
            earlier_message = self.figures.get("failures", {}).get(label)
            self.record_figure("failures", label, f"{earlier_message}\n{message}" if earlier_message else message)
            if not self.is_verbose:
                # One defect can fail every model, and the last line of the output lists the labels anyway.
                if is_repeated or self._failure_character_count > FAILURE_CHARACTER_LIMIT:
                    return
                message = message if len(message) <= 700 else f"{message[:300]} ... {message[-400:]}"
            line = f"FAILED {label}: {message}"
            self._failure_character_count += len(line)
            self.print_line(line)

    @contextlib.contextmanager
    def catch_failure(self, label: str) -> Iterator[None]:
        """Records an exception as a failure, so that the next measurement still runs."""
        try:
            yield
        except Exception as error:
            self.append_text("servers.log", f"=== {label}\n{traceback.format_exc()}\n")
            self.record_failure(label, describe_error(error))
