"""The same as `megarl doctor`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
