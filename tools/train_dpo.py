"""The same as `megarl dpo`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["dpo", *sys.argv[1:]]))
