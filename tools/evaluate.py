"""The same as `megarl eval`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
