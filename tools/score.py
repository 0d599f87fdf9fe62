"""The same as `megarl score`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
