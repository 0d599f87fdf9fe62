"""The same as `megarl export`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
