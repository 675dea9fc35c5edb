"""Runs the `python` code blocks of Markdown pages: each page is one program, in an empty folder.

The text of each `output` block must be among the lines that its page prints.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def program(page: Path) -> str:
    """The page's code, with blank lines for its prose, so that tracebacks give the page's lines."""
    lines, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        if fence := re.match(r"( *)```(\w*)", line):
            indent = len(fence[1]) if fence[2] == "python" else None
        lines.append("" if fence or indent is None else line[indent:])
    return "\n".join(lines)


def passes(page: Path) -> bool:
    print(f"{page}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, f"{page.stem}_md.py")
        script.write_text(program(page), encoding="utf-8")
        command = [sys.executable, "-X", "utf8", script]
        run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, encoding="utf-8")
    shown = re.findall(r"^```output(\n.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    for text in (stale := [text for text in shown if text not in f"\n{run.stdout}"]):
        print(f"{page} shows:{text}")
    if stale:
        print(f"but it prints:\n{run.stdout}")
    return run.returncode == 0 and not stale


if __name__ == "__main__":
    pages = [page for page in map(Path, sys.argv[1:]) if program(page).strip()]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
        verdicts = zip(pages, pool.map(passes, pages), strict=True)
        failed = [str(page) for page, passed in verdicts if not passed]
    print(f"docs: {len(pages) - len(failed)} passed, {len(failed)} failed", *failed, sep="\n")
    sys.exit(bool(failed))
