#!/usr/bin/env python3
"""Checks that includes point one way: a folder may use only itself and those before it in ORDER."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    "include",
    "support",
    "templates",
    "cache",
    "formats",
    "compress",
    "reference",
    "layouts",
    "models",
    "generator",
    "runtime",
    "tuner",
    "tools/cli",
    "python",
]


def folder_of(header: str) -> str | None:
    """Templates and public headers are named from within their folders, and the rest from the root."""
    if header.endswith(".cuh"):
        return "templates"
    if header.startswith("nmgen/"):
        return "include"
    return next((folder for folder in ORDER if header.startswith(f"{folder}/")), None)


faults = []
for place, folder in enumerate(ORDER):
    allowed = [folder] if folder == "templates" else ORDER[: place + 1]
    for file in sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".cpp", ".hpp", ".h", ".cuh")):
        for mark, header in re.findall(r'^\s*#\s*include\s*(["<])(.*?)[">]', file.read_text("utf-8"), re.M):
            used = folder_of(header)
            is_third_party = mark == "<" and used is None and folder != "templates"
            if not is_third_party and (used not in allowed or ".." in header):
                faults.append(f"{file.relative_to(ROOT)} includes {header}, but may use only {', '.join(allowed)}")
sys.exit("\n".join(faults) or None)
