"""Try rewards on a data set, with no policy. Each row's reference answer, or a column, stands in for the response."""

import math
import statistics
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from typing import Any, NamedTuple

from megarl import console
from megarl.config.credentials import hiding_credentials
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.root_config import Config
from megarl.config.tasks import naming_task
from megarl.data.chat_template import Template
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError, collecting, suggest
from megarl.reporting import records
from megarl.reporting.errors import by_kind
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, Score
from megarl.rewards import validation
from megarl.rewards.decoding import ResponseDecoder
from megarl.rewards.monitoring import MAX_SHOWN_KINDS
from megarl.rewards.pool import RewardPool, weighted_sum
from megarl.startup.reward_kwargs_checks import reward_kwargs_problems

SHOWN_ROWS = 3


class _Checked(NamedTuple):
    data: RawDataset
    rewards: list[RewardInfo]
    context: RewardContext


def main(argv: list[str]) -> int:
    parser = Parser("score", __doc__)
    parser.add_argument("--response-column", default="", metavar="NAME", help="Default: the reference answer.")
    parser.add_argument("--json", action="store_true", help="Print an object for each row.")
    parser.add_argument("--task", default="", metavar="NAME", help="Of a recipe's tasks. Default: each in turn.")
    given = parse_settings(parser, argv)
    column = given.pop("response_column")
    as_json = given.pop("json")
    only = given.pop("task")
    config, problems = load_config(given, required=("data", "reward"))
    if config.is_offline:
        raise UsageError(
            f"megarl score tries the rewards of megarl train, and the method {config.method} has none. "
            "To try a trained reward model, leave out the recipe and give --data and --reward model:FOLDER."
        )
    with (
        hiding_credentials(dict(config)),
        console.diverted(to_stderr=True),
    ):  # what a reward prints is no part of the result
        problems += reward_kwargs_problems(config)
        tasks = _scorable_tasks(config, only, problems)
        checked = {}
        for name, task in tasks.items():
            with collecting(problems), naming_task(name):
                checked[name] = _check(task, column)
        if problems:
            if len(checked) < len(tasks) and checked:
                problems.append(f"--task scores one task alone, such as --task {next(iter(checked))}.")
            raise UsageError(*problems)
        return max([_score_task(name, task, checked[name], column, as_json) for name, task in tasks.items()])


def _scorable_tasks(config: Config, only: str, problems: list[str]) -> dict[str, Config]:
    """Returns the tasks to score. Those whose rewards or rows come from episodes alone cannot be."""
    tasks = config.by_task
    if only and only not in tasks:
        problems.append(f"--task {only} is not among the recipe's tasks.{suggest(only, tasks)}")
    elif only:
        tasks = {only: tasks[only]}
    skipped = [name for name, task in tasks.items() if name and not (task.data and task.reward)]
    if len(skipped) == len(tasks):
        problems.append(f"There is nothing to score in {', '.join(skipped)}. A task needs data and a reward for that.")
    elif skipped:
        console.warn(f"Left out, for want of data or a reward: {', '.join(skipped)}.")
    return {name: task for name, task in tasks.items() if name not in skipped}


def _score_task(name: str, config: Config, checked: _Checked, column: str, as_json: bool) -> int:
    specs = dict(enumerate(validation.reward_specs(config)))
    with naming_task(name), closing(RewardPool(config, checked.rewards, specs)) as pool:
        scored = _scored(config, pool, _items(config, checked.data, column), checked.context)
        return _report(scored, checked.rewards, as_json, name)


def _check(config: Config, column: str) -> _Checked:
    data = RawDataset(config.data, config.data_split, "--data", config)
    problems = []
    rewards = []
    columns = set()
    if "length" in config.reward and not config.model:
        problems.append("--reward length counts tokens. Give --model, for its tokenizer.")
    with collecting(problems):
        rewards = validation.inspect_rewards(validation.reward_specs(config))
    with collecting(problems):
        if config.data:
            stats = data.validate()
            columns = stats.columns
            problems += validation.missing_columns(rewards, stats, "--data")
            if column and column not in columns:
                problems.append(f"--data has no column {column} for --response-column.{suggest(column, columns)}")
            if not column and stats.first_without_answer:
                problems.append(f"{stats.first_without_answer} has no answer to score. Give --response-column.")
    if problems:
        raise UsageError(*problems)
    return _Checked(data, rewards, RewardContext(max_new_tokens=config.max_new_tokens, columns=tuple(sorted(columns))))


def _items(config: Config, data: RawDataset, column: str) -> Iterator[tuple[str, RewardInput]]:
    """Yields each row's location and reward input.

    With --model the texts go through its template and tokenizer, as in training.
    """
    tokenizer = None
    if config.model:
        from megarl.weights.model_files import ModelFiles

        tokenizer = ModelFiles.find(config.model).tokenizer
    template = Template(config, tokenizer)
    texts = tokenizer and ResponseDecoder(config, tokenizer)
    template.plain |= tokenizer is None
    for place, row in data.rows():
        response = _as_response(row.columns.get(column) if column else row.answer)
        content = template.with_system(row.content)
        try:
            prompt = template.render(content, row.columns)
        except UsageError as error:
            raise UsageError(f"{place} {error}") from None
        text = prompt + response if config.reward_text == "full" else response
        item = RewardInput(text, [], True, content, row.answer, row.source, row.columns, prompt, response, response)
        item.images = row.images
        if tokenizer and texts:
            item.ids = tokenizer.encode(response, add_special_tokens=False, verbose=False)
            item.plain_response = None
            texts.fill(item, template.encode([content], [prompt])[0])
        yield str(place), item


def _as_response(value: Any) -> str:
    if isinstance(value, list) and value:  # messages, or references of which any will do
        value = value[-1].get("content") if isinstance(value[-1], dict) else value[0]
    return "" if value is None else str(value)


def _scored(
    config: Config, pool: RewardPool, items: Iterator[tuple[str, RewardInput]], context: RewardContext
) -> Iterator[tuple[str, RewardInput, tuple[Score, ...], float, dict[str, float]]]:
    for batch in batched(items, config.samples_per_step):
        parts = [[[item for _, item in batch]] if r.batched else [[item] for _, item in batch] for r in pool.rewards]
        pending = [[pool.submit(index, part, context) for part in own] for index, own in enumerate(parts)]
        table = [[score for wait in own for score in wait()] for own in pending]
        for (place, item), scores in zip(batch, zip(*table, strict=True), strict=True):
            yield place, item, scores, *weighted_sum(pool.rewards, config.reward_weights, scores)


def _report(scored: Iterator[Any], rewards: list[RewardInfo], as_json: bool, task: str) -> int:
    """Prints the scores. Returns the exit code, which is 1 if a reward failed on any row."""
    values: dict[str, list[float]] = {reward.name: [] for reward in rewards}
    errors: dict[str, list[tuple[str, str]]] = {reward.name: [] for reward in rewards}
    totals = []
    lowest = list[tuple[float, int, str]]()
    failed_rows = 0
    for row, (place, item, scores, total, figures) in enumerate(scored):
        for name, score in zip(values, scores, strict=True):
            if score.error:
                errors[name].append((score.error, place))
            elif score.value is not None:
                values[name].append(score.value)
        failed_rows += any(score.error for score in scores)
        if not math.isnan(total):
            totals.append(total)
            lowest = sorted([*lowest, (total, row, f"{place}: {item.response[-120:]!r}")])[:SHOWN_ROWS]
        if as_json:
            record = {
                "task": task,
                "row": row,
                "reward": total,
                "scores": records.by_reward(figures),
                "response": item.response,
            }
            console.say(records.to_lines([record | {"answer": item.answer, "source": item.source}]).rstrip())
    if not as_json:
        console.say(
            f"{f'Task {task}' if task else '':24}{'rows':>8}{'failed':>8}{'mean':>9}{'lowest':>9}{'highest':>9}"
        )
        for name, own in [*values.items(), ("weighted sum", totals)]:
            spread = "".join(f"{value:9.3f}" for value in (statistics.fmean(own), min(own), max(own))) if own else ""
            failed = len(errors[name]) if name in errors else failed_rows
            console.say(f"{name:24}{len(own):8,}{failed:8,}{spread}")
        for total, _, text in lowest:
            if total < max(totals):
                console.say(f"Only {total:g} for {text}")
    for name, own_errors in errors.items():
        if own_errors:
            kinds = [alike[0] for alike in by_kind([error for error, _ in own_errors]).values()]
            places = dict(reversed(own_errors))
            first, *others = (f"{places[error]}: {error}" for error in kinds[:MAX_SHOWN_KINDS])
            other_kinds = "".join(f"\nAnother kind is {other}" for other in others)
            name += f" of the task {task}" if task else ""
            console.warn(f"The reward {name} failed on {len(own_errors):,} rows. The first is {first}{other_kinds}")
    return int(any(errors.values()))
