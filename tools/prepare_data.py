"""The same as `megarl prepare`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
