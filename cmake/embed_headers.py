"""Writes the C++ function `embedded_headers`, which gives the run-time compilers their headers.

Usage: embed_headers.py NATIVE_FOLDER OUTPUT
"""

import re
import sys
from pathlib import Path


def collect(native: Path) -> dict[str, str]:
    """Every .cuh under gpu/, and what those include, by the name that includes them."""
    wanted = [path.relative_to(native).as_posix() for path in native.glob("gpu/**/*.cuh")]
    headers: dict[str, str] = {}
    while wanted:
        name = wanted.pop()
        if name not in headers and (native / name).is_file():  # the emulator's are elsewhere
            headers[name] = (native / name).read_text(encoding="utf-8")
            wanted += re.findall(r'^#include "(.+?)"', headers[name], re.MULTILINE)
    return headers


def main(native: str, output: str) -> None:
    headers = sorted(collect(Path(native)).items())
    entries = "".join(f'{{"{name}", R"header({text})header"}},\n' for name, text in headers)
    Path(output).write_text(
        '#include "gpu/compile/compiler.h"\n'
        f"jaxrnn::gpu::Headers jaxrnn::gpu::embedded_headers() {{\nreturn {{\n{entries}}};\n}}\n",
        encoding="utf-8",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
