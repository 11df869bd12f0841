import copy
import pickle
from dataclasses import dataclass
from functools import reduce

import pytest

from accel.errors import RequestError
from accel.package.source import locate_tokenizer
from accel.text import chat, load_tokenizer
from tests.conftest import SMOL
from tests.peers import require
from tests.text import templates


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, content=None):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return message("assistant", content, tool_calls=[call])


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASK, SAY = message("user", "When?"), message("assistant", "Soon. ")
SYSTEM, DEVELOPER = message("system", "Be brief."), message("developer", "Be brief.")
RESULT = message("tool", "High", tool_call_id="1", name="tide")
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}


@pytest.fixture
def render(pieces):
    def render(template, *messages, **options):
        before = copy.deepcopy(messages)
        prompt = pieces.apply_chat_template(list(messages), chat_template=template, tokenize=False, **options)
        assert messages == before
        return prompt

    return render


@pytest.mark.parametrize("template", [templates.BRANCHES, templates.PASS_THROUGH, templates.ALTERNATING], ids=len)
def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role(render, caplog, template):
    assert render(template, DEVELOPER, ASK) == render(template, SYSTEM, ASK)
    assert "Be brief." in render(template, DEVELOPER, ASK)
    assert render(templates.FIRST_INSTRUCTION, DEVELOPER, ASK) == "[developer Be brief.]<When?>"
    assert not caplog.text


def test_instructions_that_a_template_would_drop_or_refuse_are_merged_into_the_first(render, caplog):
    late = message("developer", "In Gaelic.")
    assert render(templates.BRANCHES, SYSTEM, ASK, late) == "[SYS Be brief.][ASK When?][SYS In Gaelic.]"
    assert not caplog.text
    assert render(templates.FIRST_INSTRUCTION, SYSTEM, late, ASK) == "[system Be brief.\n\nIn Gaelic.]<When?>"
    assert render(templates.ALTERNATING, ASK, SAY, late, ASK) == "[In Gaelic.]<When?><Soon. ><When?>"
    assert caplog.text.count("are merged") == 2


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        (templates.TOOLS, '{"port": "Oban"}', '<call tide {"port": "Oban"}>'),
        (templates.TOOLS, {"port": "Oban", "day": None}, '<call tide {"port": "Oban", "day": null}>'),
        (templates.FIRST_CALL, '{"a":1}', '<call tide {"a": 1}>'),
        (templates.TOOLS, "", "<call tide {}>"),
        (templates.TOOLS, None, "<call tide {}>"),
        (templates.TEXT_ARGUMENTS, '{"port":"Oban"}', '<call tide {"port":"Oban"}>'),
        (templates.TEXT_ARGUMENTS, {"port": "Cóbh"}, '<call tide {"port": "Cóbh"}>'),
        (templates.EITHER_ARGUMENTS, '{"port":"Oban"}', '<assistant><call tide {"port": "Oban"}>'),
        (templates.EITHER_ARGUMENTS, '{"port": "Ob', '<assistant><call tide {"port": "Ob>'),
        (templates.FUNCTION_CALL, '{"port": "Oban"}', '<assistant><call tide {"port": "Oban"}>'),
        (templates.PRINTED_ARGUMENTS, '{"port": "Oban"}', '<call tide {"port": "Oban"}>'),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_arguments_are_encoded_once(render, caplog, template, arguments, expected):
    assert render(template, calling(arguments)) == expected
    assert not caplog.text


def test_other_spellings_of_a_tool_call(render):
    function = {"name": "tide", "arguments": '{"port": "Oban"}'}
    expected = render(templates.TOOLS, calling(function["arguments"]))
    assert render(templates.TOOLS, {"role": "assistant", "tool_calls": [function]}) == expected
    assert render(templates.TOOLS, {"role": "assistant", "function_call": function}) == expected
    assert render(templates.TEXT_ARGUMENTS, calling(function["arguments"], content="")) == expected


def test_the_older_form_of_a_call_and_its_result_reaches_the_prompt(render, caplog):
    call = message("assistant", "", function_call={"name": "tide", "arguments": {}})
    result = message("function", "High", name="tide")
    assert render(templates.FUNCTION_CALL, call, result) == "<assistant><call tide {}><function>High"
    assert render(templates.EITHER_ARGUMENTS, call, result) == "<assistant><call tide {}><tool>High"
    assert not caplog.text


@pytest.mark.parametrize("nothing", [[], None, float("nan")], ids=repr)
def test_empty_tool_calls_and_tools_are_as_none(pieces, nothing):
    messages = [ASK, {**SAY, "tool_calls": nothing}]
    prompt = pieces.apply_chat_template(messages, chat_template=templates.TOOLS, tokenize=False, tools=nothing)
    assert prompt == "<user>When?<assistant>Soon. "


def test_an_assistant_turn_without_content_is_empty_or_its_refusal(render):
    assert render(templates.PASS_THROUGH, message("assistant", None)) == "<s><assistant></s>"
    assert render(templates.BRANCHES, {"role": "assistant"}, message("user", [])) == "[SAY ][ASK ]"
    assert render(templates.BRANCHES, message("assistant", None, refusal="No.")) == "[SAY No.]"


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (templates.PARTS_ONLY, [SYSTEM, ASK], "<system>(Be brief.)<user>(When?)"),
        (templates.PARTS_ONLY, [message("user", parts("a", "b"))], "<user>(a)(b)"),
        (templates.PASS_THROUGH, [message("user", ["a", {"type": "input_text", "text": "b"}])], "<s><user>a\nb</s>"),
        (templates.STRING_OR_PARTS, [ASK, message("user", parts("a", "b"))], "<user>When?<user>(a)(b)"),
        (templates.STRING_OR_PARTS, [message("system", parts("a", "b")), ASK], "<system>a\nb<user>When?"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_content_takes_the_form_that_the_template_shows(render, caplog, template, messages, expected):
    assert render(template, *messages) == expected
    assert not caplog.text


def test_a_message_of_parts_can_be_continued(render):
    assert render(templates.PARTS_ONLY, ASK, SAY, continue_final_message=True) == "<user>(When?)<assistant>(Soon. "


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("template", [templates.REASONING, templates.THINKING], ids=len)
def test_reasoning_goes_under_the_name_that_the_template_reads(render, caplog, template, field):
    turn = {**SAY, field: "Hm."}
    assert render(template, turn, turn) == "<assistant>Soon. <assistant>[Hm.]Soon. "
    assert not caplog.text


@pytest.mark.parametrize(
    ("template", "messages", "options", "warning"),
    [
        (templates.BRANCHES, [ASK], {"tools": [TIDE]}, "leaves out tools"),
        ("{{ messages[0].content }}{% if tools %}{% endif %}", [ASK], {"tools": [TIDE]}, "leaves out tools"),
        (templates.BRANCHES, [ASK], {"documents": [{"text": "a"}]}, "leaves out documents"),
        (templates.BRANCHES, [ASK, calling({})], {}, "the tool calls of some or all assistant"),
        (templates.BRANCHES, [ASK, RESULT], {}, "the content of some or all tool"),
        (templates.TOOLS, [ASK, calling({}, "One moment.")], {}, "the content of some or all assistant"),
        (templates.TOOLS.replace("in m.tool_calls", "in m.tool_calls[:0]"), [calling({})], {}, "the tool calls"),
        ("{{ messages[-1].content }}", [DEVELOPER, ASK], {}, "the content of some or all system"),
        ("{{ messages[-1].content }}", [ASK, ASK], {}, "the content of some or all user"),
        (templates.BRANCHES, [{**SAY, "reasoning": "Hm."}], {}, "the reasoning of"),
        (templates.BRANCHES, [{**ASK, "name": "Morag"}], {}, "the name of"),
        (templates.REASONING, [ASK], {"enable_thinkng": False}, "has no variable enable_thinkng"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_what_a_template_leaves_out_is_reported_once(render, caplog, template, messages, options, warning):
    render(template, ASK)
    assert not caplog.text
    for turns in range(3):
        render(template, *messages, *[ASK] * turns * (template == templates.BRANCHES), **options)
    assert len(caplog.records) == 1
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([message("human", "When?")], {}, "drops messages with the role 'human'"),
        ([message("user", [{"type": "image_url", "text": "a cat"}])], {}, "message 0: .* not text: .*image_url"),
        ([message("user", b"When?")], {}, "message 0: content must be text"),
        ([ASK, message("assistant", "", tool_calls="tide")], {}, "message 1: tool_calls must be a list"),
        ([ASK, message("assistant", "", tool_calls=[{"id": "1"}])], {}, "message 1: a tool call needs a function"),
        ([ASK, calling('{"port": ')], {"chat_template": templates.TOOLS}, "message 1: the arguments of tide are not"),
        ([ASK], {"chat_template": "tool_use"}, "no chat template named 'tool_use'"),
        ([ASK, calling(reduce(lambda inner, _: {"a": inner}, range(2000), {}))], {}, "nested too deeply"),
        ([ASK], {"tools": TIDE}, "tools is a list of dicts"),
    ],
)
def test_what_cannot_be_shown_is_refused_every_time(pieces, messages, options, error):
    for _ in range(2):
        with pytest.raises(RequestError, match=error):
            pieces.apply_chat_template(messages, **{"chat_template": templates.BRANCHES, **options})


def test_rows_of_a_table_give_the_prompts_of_the_rows_as_written(pieces, tmp_path, caplog):
    pyarrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    other = {
        "type": "function",
        "function": {"name": "wind", "parameters": {"properties": {"day": {"type": "integer"}}}},
    }
    rows = [
        {"messages": [ASK, SAY], "tools": [TIDE]},
        {"messages": [ASK, calling({"port": "Oban"}), RESULT], "tools": [TIDE, other]},
        {"messages": [ASK, calling({"day": "Monday"}), RESULT], "tools": None},
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    table = parquet.read_table(tmp_path / "rows.parquet")

    def prompts(rows):
        options = {"chat_template": templates.TOOLS, "tokenize": False}
        return [pieces.apply_chat_template(row["messages"], tools=row["tools"], **options) for row in rows]

    assert table.to_pylist() != rows
    assert prompts(table.to_pylist()) == prompts(table.to_pandas().to_dict("records")) == prompts(rows)
    assert not caplog.text


def test_message_objects_are_read_as_their_fields(render):
    @dataclass
    class Turn:
        role: str
        content: str

    reply = require("openai.types.chat").ChatCompletionMessage(**calling('{"port": "Oban"}'))
    assert render(templates.TOOLS, Turn(**ASK), reply) == '<user>When?<call tide {"port": "Oban"}>'


def test_a_row_of_a_known_shape_is_rendered_once(render, monkeypatch):
    render(templates.TOOLS, ASK, calling({}), RESULT, tools=[TIDE])
    renderings, plain = [], chat.ChatTemplate._render
    monkeypatch.setattr(chat.ChatTemplate, "_render", lambda *given: renderings.append(given) or plain(*given))
    render(templates.TOOLS, message("user", "Where?"), calling({"port": "Oban"}), RESULT, tools=[TIDE])
    assert len(renderings) == 1


def test_a_used_tokenizer_can_go_to_another_process(pieces):
    expected = pieces.apply_chat_template([ASK], chat_template=templates.BRANCHES)
    assert pickle.loads(pickle.dumps(pieces)).apply_chat_template([ASK], chat_template=templates.BRANCHES) == expected


def test_a_byte_order_mark_is_no_part_of_a_template(render):
    assert render("\ufeff" + templates.BRANCHES, ASK) == "[ASK When?]"


TURNS = [SYSTEM, ASK, SAY, message("user", " <b>Où?</b>\n")]


@pytest.mark.parametrize(
    ("template", "messages", "options"),
    [
        (templates.PASS_THROUGH, TURNS, {"add_generation_prompt": True}),
        (templates.PASS_THROUGH, TURNS[:3], {"continue_final_message": True}),
        (templates.BRANCHES, TURNS[:3], {"continue_final_message": True}),
        (templates.BRANCHES, [*TURNS, SYSTEM], {}),
        (templates.FIRST_INSTRUCTION, [DEVELOPER, ASK], {}),
        (templates.ALTERNATING, TURNS, {}),
        (templates.TOOLS, [ASK, calling({"port": "Cóbh", "day": None}), RESULT], {"tools": [TIDE]}),
        (templates.TOOLS, [ASK, {**SAY, "tool_calls": None}, message("tool", {"height": 3})], {}),
        (templates.PRINTED_ARGUMENTS, [ASK, calling('{"a":1}'), calling({"a": 1}, content="")], {}),
        (templates.PARTS_ONLY, [message("user", parts("a", "b "))], {"continue_final_message": True}),
        (templates.STRING_OR_PARTS, [SYSTEM, message("user", parts("a", "b"))], {}),
        (templates.REASONING, [ASK, {**SAY, "reasoning": "Hm."}], {"enable_thinking": False}),
        (templates.THINKING, [ASK, {**SAY, "reasoning_content": "Hm."}], {}),
        ("{{ messages[0].items is callable }} {{ messages[0]['items'] }}", [{**ASK, "items": "a"}], {}),
    ],
    ids=lambda value: "",
)
def test_rendering_matches_transformers(piece_folder, render, template, messages, options):
    theirs = require("transformers").PreTrainedTokenizerFast.from_pretrained(piece_folder)
    expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    assert render(template, *messages, **options) == expected


@pytest.mark.hub
def test_a_real_template_matches_transformers():
    folder = locate_tokenizer(SMOL)
    ours, theirs = load_tokenizer(folder), require("transformers").AutoTokenizer.from_pretrained(folder)
    for messages in ([ASK], TURNS, [ASK, SAY, RESULT]):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.apply_chat_template(messages, add_generation_prompt=True) == expected
    assert ours.apply_chat_template([DEVELOPER, ASK]) == theirs.apply_chat_template([SYSTEM, ASK])["input_ids"]
