"""Run the demo or the tests from a checkout, setting up a virtual environment first.

python3 run.py demo
python3 run.py test [pytest's arguments]
python3 run.py lint
python3 run.py docs
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The oldest supported Python, and the newest for which every test dependency has a wheel.
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()

# Each job's extras, and the programs that it runs.
JOBS = {
    "demo": ("", ["phenocourse demo"]),
    "test": ("[test]", ["pytest -q -n 2 --dist worksteal"]),
    "lint": ("[lint]", ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
    "docs": ("[docs]", ["zensical build --clean --strict"]),
}


def run_command(*command: object) -> None:
    if code := subprocess.call(list(map(str, command)), cwd=ROOT):
        sys.exit(code)


def is_supported(interpreter: object) -> bool:
    """Return whether `interpreter` starts, and is at least PYTHON_VERSION."""
    check = f"import sys; sys.exit(sys.version_info < ({PYTHON_VERSION.replace('.', ', ')}))"
    path = shutil.which(str(interpreter))
    return bool(path) and not subprocess.run([path, "-c", check], capture_output=True).returncode


def create_environment() -> None:
    """Prefer PYTHON_VERSION. On a later Python, tests skip where a library has no wheel."""
    for interpreter in (f"python{PYTHON_VERSION}", sys.executable):
        if is_supported(interpreter):
            return run_command(interpreter, "-m", "venv", "--clear", ENVIRONMENT)
    sys.exit(f"phenocourse needs Python {PYTHON_VERSION} or newer.")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    extras, commands = JOBS[sys.argv[1]]
    if not (PYTHON.with_stem("pip").exists() and is_supported(PYTHON)):
        create_environment()
    print(f"Installing into {ENVIRONMENT.name} (a minute or so, the first time)", file=sys.stderr)
    run_command(PYTHON, "-m", "pip", "install", "-q", "--prefer-binary", "--editable", f".{extras}")
    for command in commands:
        program, *arguments = command.split()
        run_command(PYTHON.with_stem(program), *arguments, *sys.argv[2:])


if __name__ == "__main__":
    main()
