"""Virtual environments for the scripts beside this file. It needs only Python."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent


def prepare(group: str) -> Path:
    """The `bin` folder of an environment with this checkout and one of its dependency groups."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("numbacoll needs Python 3.11 or later")
    import tomllib

    project = (ROOT / "pyproject.toml").read_text()
    folder = ROOT / f".venv-{group}"
    stamp, wanted = (
        folder / "installed",
        hashlib.sha256(f"{project} {ROOT} {sys.version}".encode()).hexdigest(),
    )
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder.name}; this happens once.", file=sys.stderr, flush=True)
        packages = tomllib.loads(project)["dependency-groups"][group]
        for command in (
            [sys.executable, "-m", "venv", str(folder)],
            [
                str(folder / "bin" / "python"),
                "-m",
                "pip",
                "install",
                "--quiet",
                "--editable",
                str(ROOT),
                *packages,
            ],
        ):
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if result.returncode:
                sys.exit(f"{result.stdout}\nfailed: {' '.join(command)}")
        stamp.write_text(wanted)
    return folder / "bin"


def run(group: str, *arguments: str) -> NoReturn:
    """Become that environment's Python."""
    programs = prepare(group)
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', '')}"}
    os.execve(programs / "python", [str(programs / "python"), *arguments], env)


if __name__ == "__main__":
    run(*sys.argv[1:])
