"""The same as `megarl sft`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
