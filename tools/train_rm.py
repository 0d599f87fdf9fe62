"""The same as `megarl rm`."""

import sys

from megarl.cli import main

if __name__ == "__main__":
    sys.exit(main(["rm", *sys.argv[1:]]))
