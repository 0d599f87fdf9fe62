"""TRL's environments and verl's tools, with no model."""

import pickle
from contextlib import closing

import pytest

from megarl.compat.tool_descriptions import schema_of
from megarl.config.episodes import EpisodeSettings
from megarl.environments.env_classes import has_step, tools_of
from megarl.environments.process_messages import MethodCall, Seeds
from megarl.environments.process_pool import EnvironmentPool, EnvironmentProcess, tool_schemas
from megarl.errors import UsageError


def environment(signature, doc, get_reward):
    names = {}
    exec(f"def step{signature}: ...", names)
    names["step"].__doc__ = doc
    return type("Game", (), {"step": names["step"]} | ({"get_reward": lambda self: 0} if get_reward else {}))()


@pytest.mark.parametrize("doc", [None, "Move.\n\nArgs:\n    move: Where to."])
@pytest.mark.parametrize(
    ("signature", "get_reward", "is_gym_style"),
    [
        ("(self, move)", True, True),
        ("(self, move: str)", False, True),
        ("(self, move: str) -> tuple[str, float, bool]", True, True),
        ("(self, move: str)", True, False),
        ("(self, move: str) -> str", False, False),
        ("(self, move: str) -> 'str'", False, False),
    ],
)
def test_the_docstring_does_not_decide(signature, get_reward, is_gym_style, doc):
    assert has_step(environment(signature, doc, get_reward)) is is_gym_style


def test_a_step_that_is_taken_for_a_tool_is_told_the_fix():
    (tool,) = tools_of(environment("(self, move: str)", None, True))
    with pytest.raises(UsageError, match="-> tuple"):
        schema_of(tool.schema())


CODE = """
from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

class Look(BaseTool):
    async def create(self, create_kwargs):
        return create_kwargs["place"], ToolResponse()

    async def execute(self, instance_id, parameters):
        return ToolResponse(text=instance_id), 0.5, {}

@function_tool("twice")
def double(n: int):
    'Double.\\n\\nArgs:\\n    n: A number.'
    return {"result": 2 * n}, 0.25

class Counter:
    def reset(self, start):
        self.total = start

    def step(self, n: int):
        'Add.\\n\\nArgs:\\n    n: A number.'
        self.total += n
        return self.total

    def get_reward(self):
        return self.total
"""
YAML = "tools: [{class_name: kit.Look, tool_schema: {type: function, function: {name: look}}}]"


def test_verls_tools_beside_a_trl_environment(tmp_path):
    (tmp_path / "kit.py").write_text(CODE)
    (tmp_path / "tools.yaml").write_text(YAML)
    tools = [f"{tmp_path}/tools.yaml", f"{tmp_path}/kit.py"]
    settings = EpisodeSettings(tools=tools, environment=f"{tmp_path}/kit.py:Counter")
    assert [schema["function"]["name"] for schema in tool_schemas(settings)[None]] == ["look", "twice", "step"]
    row = {"start": 1, "tools_kwargs": {"look": {"create_kwargs": {"place": "here"}}}}
    with closing(EnvironmentPool(settings)) as pool:
        process = EnvironmentProcess(pool, row, Seeds(0, 1))
        assert not process.send(process.reset_call).result().has_step
        calls = [("look", {}), ("twice", {"n": 2}), ("step", {"n": 2})]
        results = [process.send(MethodCall("call", call)).result()[:2] for call in calls]
        assert results == [("here", 0.5), ('{"result": 4}', 0.25), ("3", None)]
        end = process.send(MethodCall("finish", (True,))).result()
    assert end.reward == pickle.loads(end.environment).total == 3
