"""Writes chats.jsonl and held-out.jsonl: questions about Python's functions, which their docstrings answer.

    python scripts/examples/docstring_chats.py

The answers are from the standard library (Python Software Foundation), so they vary with its version.
"""

import inspect
import itertools
import json
import math
import operator
import os.path
import random
from collections.abc import Iterator

HELD_OUT = 16


def chats() -> Iterator[dict[str, list[dict[str, str]]]]:
    for module in (math, operator, os.path, itertools):
        for name, function in sorted(vars(module).items()):
            if not callable(function) or name.startswith("_") or not function.__doc__:
                continue
            answer = inspect.cleandoc(function.__doc__).split("\n\n")[0]
            if len(answer) < 90 and "\n" not in answer:
                turns = {"system": "Be brief.", "user": f"What does {module.__name__}.{name} do?", "assistant": answer}
                yield {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


if __name__ == "__main__":
    records = list(chats())
    random.Random(0).shuffle(records)
    for path, part in (("held-out.jsonl", records[:HELD_OUT]), ("chats.jsonl", records[HELD_OUT:])):
        with open(path, "x", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in part)
