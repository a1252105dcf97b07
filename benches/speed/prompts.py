"""Prompts whose completions mostly copy the prompt, and prompts whose completions have little repetition."""

FILE = """\
import json


class Inventory:
    def __init__(self, path):
        self.path = path
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("the count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name} in stock")
        self.items[name] -= count

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)

    def save(self):
        with open(self.path, "w", encoding="utf-8") as file:
            json.dump(self.items, file, indent=2)
"""

REWRITES = [f"```python\n{FILE}```\n\nRewrite this file with the class renamed to Warehouse."]
# Stop string: text after the file is not part of the rewrite.
END_OF_FILE = "\n```"

PROSE = [
    "Describe a walk along the coast on a winter morning.",
    "Explain why bread rises.",
    "Tell a short story about a lighthouse keeper.",
    "How did the printing press change Europe?",
]


def find_repeated_trigrams(prompt: str, completion: str) -> list[bool]:
    """For each word trigram of `completion`, whether it occurs earlier in `prompt` or `completion`."""
    words = prompt.split() + completion.split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return [trigrams.index(trigrams[index]) < index for index in range(len(prompt.split()), len(trigrams))]
