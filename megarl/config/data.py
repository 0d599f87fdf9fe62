"""Settings of the prompts."""

from typing import Any, Literal

from megarl.config.fields import Count, Section, setting


class DataSettings(Section):
    """Data"""

    # A resume compares the training data by its content, so its paths may change.
    data: list[str] = setting(
        [], "JSONL, JSON, Parquet or CSV files, data set folders, or hub ids. Required.", resume="free"
    )
    eval_data: list[str] = setting([], "Held-out prompts, in the same forms.", resume="free")
    data_split: str = setting("train", "The split to read when --data is a folder or a hub id.", resume="free")
    eval_split: str = setting("test", "The split to read when --eval-data is a folder or a hub id.", resume="free")
    prompt_column: str = setting("", "Default: the first of prompt, messages, question, problem, input.")
    answer_column: str = setting(
        "", "Default: the first of reward_model.ground_truth, answer, solution, label, ground_truth."
    )
    system_prompt: str = setting("", "Text, or a file holding it, for chats that have no system message.")
    chat_template: str = setting("auto", "auto for the model's own, none for plain text, or a Jinja file.")
    chat_template_kwargs: dict[str, Any] = setting({}, "Template variables, such as '{\"enable_thinking\": false}'.")
    max_prompt_tokens: Count = setting(1024, "The longest prompt, measured after the template.")
    overlong_prompts: Literal["drop", "truncate", "refuse"] = setting(
        "drop", "What to do with longer prompts. truncate keeps their end."
    )
    shuffle: bool = setting(True, "Go through the data in a new seeded order in each epoch.")
