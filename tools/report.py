"""The same as `megarl report`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
