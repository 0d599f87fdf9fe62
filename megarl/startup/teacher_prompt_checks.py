"""Whether the data has the teacher's prompts. Every training row needs one, and a held-out row may lack it."""

from megarl import console
from megarl.config.root_config import Config
from megarl.data.columns import plain_name
from megarl.data.row_checks import DatasetStats
from megarl.errors import UsageError, suggest


def check_teacher_prompts(config: Config, stats: DatasetStats, setting: str) -> None:
    """Raises or warns if rows of `setting`, which is --data or --eval-data, lack the teacher's own prompt."""
    column = config.teacher_prompt_column
    missing = stats.rows - stats.teacher_prompts
    if column and stats.equal_teacher_prompts == stats.rows:
        console.warn(
            f"In every row of {setting}, --teacher-prompt-column {column} is the same as the policy's prompt. "
            "If the policy is to read another column, name that as --prompt-column."
        )
    if not column or not missing:
        return
    if setting == "--data" and not config.data:
        raise UsageError("--teacher-prompt-column needs --data with that column, also beside an --environment.")
    near = "" if plain_name(column) in stats.columns else suggest(column, stats.columns)
    found = (
        f"{stats.first_without_teacher_prompt} has nothing in --teacher-prompt-column {column} "
        f"({missing:,} of {stats.rows:,} rows of {setting}).{near}"
    )
    if setting == "--data":
        raise UsageError(f"{found} Fill it in or remove the row.")
    if not stats.teacher_prompts and "eval/teacher/" in config.keep_best:
        raise UsageError(f"{found} Fill it in, since --keep-best {config.keep_best} needs it.")
    if not stats.teacher_prompts and config.only_distils:
        raise UsageError(f"{found} Fill it in or give a --reward, or an evaluation has nothing to measure.")
    console.warn(f"{found} Such rows are evaluated, but left out of eval/teacher/kl.")
