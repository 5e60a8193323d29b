"""The process of a rank other than a machine's first. Its arguments are the kind of device and the parent's id."""

import sys

from retort.cli.command import exit_code_of
from retort.distributed import signals
from retort.distributed.launch import serve_as_worker

if __name__ == "__main__":
    signals.exit_with(int(sys.argv[2]))
    sys.exit(exit_code_of(lambda: serve_as_worker(sys.argv[1])))
