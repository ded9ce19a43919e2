"""The command line: argument parsing and printing, nothing else."""

import io
import logging
import os
import sys

from phenocourse.errors import InputError
from phenocourse.files.disk import NO_SPACE_ERRNOS
from phenocourse.running.cores import limit_library_threads


def main() -> None:
    limit_library_threads()
    # They add their commands.
    from phenocourse.cli import commands, data, describing, fitting, sequences, tensor  # noqa: F401
    from phenocourse.cli.arguments import app

    # The commands print a fuller summary than the library's log lines.
    logging.getLogger("phenocourse").setLevel(logging.ERROR)
    logging.getLogger("phenocourse.notices").setLevel(logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack the letters of a name.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        try:
            app(prog_name="phenocourse")
        finally:
            sys.stdout.flush()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print(
            "Error: The job ran out of memory. Give it more, use fewer records or features, or "
            "convert the data and set --max-memory below the limit.",
            file=sys.stderr,
        )
        sys.exit(2)
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS and error.filename is None:
            # Every other writer names its file. Python would flush, and fail, again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            print(
                f"Error: Can't write standard output ({error.strerror}), so it is incomplete. "
                "Free some space, or redirect it to another disk.",
                file=sys.stderr,
            )
            sys.exit(2)
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
