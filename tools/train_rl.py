"""The same as `megarl train`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
