"""Tokenize a job's data into its run folder, and say which rows were left out."""

from megarl import console
from megarl.checkpoint.run_folder import RunFolder
from megarl.config.root_config import Config
from megarl.config.tasks import UNNAMED, naming_task
from megarl.data.example_set import Examples
from megarl.data.prompts import Prompts
from megarl.data.row_checks import DatasetStats
from megarl.roles import POLICY
from megarl.runtime.ranks import RankGroup
from megarl.startup.preflight import Inputs
from megarl.weights.assets import REWARD_FORMAT


def tokenized(config: Config, inputs: Inputs, folder: RunFolder, ranks: RankGroup) -> dict[str, dict[str, Prompts]]:
    """Collective. Returns the tokenized prompts of --data and --eval-data, by flag and then by task."""
    found: dict[str, dict[str, Prompts]] = {}
    vocab = inputs.models.architectures[POLICY].vocab
    for name, task in inputs.tasks.items():
        cache = folder.path / "cache" / "tasks" / name if name else folder.path / "cache"
        for setting, (dataset, stats) in task.data.items():
            with naming_task(name):
                prompts = dataset.tokenized(stats, task.template, vocab, cache, ranks)
            found.setdefault(setting, {})[name] = prompts
            _warn_of_overlong(
                config.by_task[name], prompts, stats, f"{setting} of the task {name}" if name else setting
            )
    return found


def _warn_of_overlong(config: Config, prompts: Prompts, stats: DatasetStats, place: str) -> None:
    action = "dropped" if config.overlong_prompts == "drop" else "cut to their end"
    if count := prompts.overlong:
        console.warn(f"{count:,} of {stats.rows:,} prompts in {place} exceed --max-prompt-tokens and were {action}.")
    if count := prompts.overlong_for_teacher:
        console.warn(
            f"{count:,} of {stats.teacher_prompts:,} prompts of the teacher in {place} exceed "
            f"--max-teacher-prompt-tokens {config.teacher_prompt_limit} and were {action}"
            f"{', with their rows' if config.overlong_prompts == 'drop' else ''}."
        )


def tokenized_examples(config: Config, inputs: Inputs, folder: RunFolder, ranks: RankGroup) -> dict[str, Examples]:
    """Collective. Returns the tokenized examples of --data and --eval-data, by flag."""
    examples = {}
    vocab = inputs.models.architectures[POLICY].vocab
    tokenizer = inputs.template.tokenizer
    declared = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    pad_token = next((token for token in declared if token is not None and token < vocab), None)
    for setting, (dataset, stats) in inputs.tasks[UNNAMED].data.items():
        examples[setting] = dataset.tokenized(
            stats,
            inputs.template,
            vocab,
            folder.path / "cache",
            ranks,
            end_tokens=inputs.end_tokens,
            pad_token=pad_token,
        )
        for reason, count in examples[setting].dropped.items():
            console.warn(f"{count:,} of {stats.rows:,} rows in {setting} were left out: {reason}.")
    if config.method == "rm":
        if inputs.image_processor:
            console.warn("This reward model is trained with images, and --reward model: will show it only the text.")
        inputs.score_config = {"pad_token_id": pad_token, REWARD_FORMAT: examples["--data"].reward_format}
    return examples
