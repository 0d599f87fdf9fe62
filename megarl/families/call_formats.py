"""The formats in which chat templates write tool calls. Harmony's is in harmony_calls.py."""

from megarl.families import python_calls
from megarl.families.gemma_calls import GEMMA
from megarl.families.tool_call_parsers import BareJsonFormat, JsonFormat, TaggedFormat

QWEN_JSON = JsonFormat(opener="<tool_call>", closer="</tool_call>")
QWEN_XML = TaggedFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    name=r"<function=(?P<name>[^<>\n]+)>",
    argument_opener=r"<parameter=(?P<key>[^<>\n]+)>",
    argument_closer="</parameter>",
    padding=r"\n?",
    footer=r"\s*</function>",
    before_next_argument=r"(?:\n[ \t]*|\A.*?)",  # it begins a line, unless the value has no lines of its own
    before_next_call=r"(?:</function>|</tool_call>[^<]*<tool_call>)",
)
GLM = TaggedFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    name=r"(?P<name>[^<\s]+)(?=\s*(?:<arg_|</tool_call>))",
    argument_opener=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
    argument_closer="</arg_value>",
    before_next_call=r"</tool_call>[^<]*<tool_call>",
)
LLAMA = BareJsonFormat(opener=r'(?P<tag><\|python_tag\|>\s*)?(?=\{\s*")')
MISTRAL = JsonFormat(
    opener=r"\[TOOL_CALLS\]",
    name=r"(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*",
    thinking=("<think>", "[THINK]"),
)
MISTRAL_LIST = JsonFormat(opener=r"\[TOOL_CALLS\]", is_list=True, thinking=MISTRAL.thinking)
NEMOTRON_LIST = JsonFormat(opener="<TOOLCALL>", closer="</TOOLCALL>", is_list=True)
MINIMAX = TaggedFormat(
    opener="<minimax:tool_call>",
    closer="</minimax:tool_call>",
    name=r'<invoke name="(?P<name>[^"<>\n]+)">',
    argument_opener=r'<parameter name="(?P<key>[^"<>\n]+)">',
    argument_closer="</parameter>",
    footer=r"\s*</invoke>",
    further_call="<invoke ",
    before_next_argument=r"(?:\n[ \t]*|\A.*?)",
    before_next_call=r"</invoke>(?:\s*</minimax:tool_call>[^<]*<minimax:tool_call>)?",
)
OLMO = JsonFormat(
    opener="<function_calls>",
    closer="</function_calls>",
    name=r"(?P<name>[\w.\-]+)\(",
    decode=python_calls.decode_arguments,
    further_call=r"[\w.\-]+\(",
)
FORMATS = (QWEN_JSON, QWEN_XML, GLM, LLAMA, MISTRAL, MISTRAL_LIST, NEMOTRON_LIST, GEMMA, MINIMAX, OLMO)
USUAL = QWEN_JSON
NAMES = "Qwen, Llama, Mistral, GLM, Nemotron, Gemma 4, MiniMax, Olmo 3 and gpt-oss"
