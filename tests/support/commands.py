"""`megarl` commands, in a process that has the libraries loaded."""

from tests.support.ranks import Ranks


def command(*words, before=None):
    """The exit code and the output."""

    def run():
        from megarl.cli import main

        if before:
            before()
        return main([str(word) for word in words])

    ranks = Ranks(1, run)
    return ranks.results()[0], ranks.output
