"""Check the installation, and under torchrun the collectives. With --train, prove a whole tiny run in the given layout.

Of the training flags it takes the model's family, the layout and the features in use, so a recipe serves as it is.
"""

from megarl import console
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.errors import UsageError


def main(argv: list[str]) -> int:
    parser = Parser("doctor", __doc__)
    parser.add_argument("--train", action="store_true", help="Writes doctor.json in --out. Default: runs/doctor.")
    given = parse_settings(parser, argv)
    if not given.pop("train"):
        if given.keys() - {"sandbox"}:
            raise UsageError("Training flags are for `megarl doctor --train`. Add --train, or leave them out.")
        return _check_installation({given["sandbox"]} if given else set())
    config, problems = load_config(given)
    if problems:
        raise UsageError(*problems)
    from megarl.commands.doctor.trial import run_trial

    return run_trial(config, out=config.out if "out" in given else "runs/doctor")


def _check_installation(sandboxes: set[str]) -> int:
    from megarl.commands.doctor.installation import examine
    from megarl.runtime import world

    try:
        ranks = world.start(timeout_minutes=2, save_timeout_minutes=2)
        rows, problems = examine(ranks.size, sandboxes)
        console.say("\n".join(f"{name:20}{text}" for name, text in rows.items()))
        ranks.raise_problems(problems)
    except UsageError as error:
        console.say(str(error))
        return 1
    finally:
        world.stop()
    console.say("No problems found.")
    return 0
