"""Small chat templates, each with a habit that real ones have."""

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"

# Writes any role as it is, and knows nothing of tools.
PASS_THROUGH = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}{% endfor %}"
PASS_THROUGH += PROMPT

# A branch for each role that it knows, and nothing for the others.
BRANCHES = """
{%- for m in messages %}
    {%- if m['role'] == 'system' %}[SYS {{ m['content'] }}]
    {%- elif m['role'] == 'user' %}[ASK {{ m['content'] }}]
    {%- elif m['role'] == 'assistant' %}{{ '[SAY ' + m['content'] + ']' }}
    {%- endif %}
{%- endfor %}"""

# Takes its instruction from the first message only.
FIRST_INSTRUCTION = """
{%- if messages[0].role in ('system', 'developer') %}[{{ messages[0].role }} {{ messages[0].content }}]{% endif %}
{%- for m in messages if m.role in ('user', 'assistant') %}<{{ m.content }}>{% endfor %}"""

# Refuses anything but an instruction and then turns that alternate.
ALTERNATING = """
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- if messages[0].role == 'system' %}[{{ messages[0].content }}]{% endif %}
{%- for m in turns %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}
    {{- '<' + m.content + '>' }}
{%- endfor %}"""

# Tests for the key `tool_calls`, and encodes arguments itself.
TOOLS = """
{%- if tools is not none %}TOOLS {{ tools | tojson(indent=1) }}{% endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {%- if not m.tool_calls %}{{ raise_exception('a call is needed') }}{% endif %}
        {%- for call in m.tool_calls %}
            {%- set f = call.function if call.function is defined else call %}
            {{- '<call ' + f.name }} {{ f.arguments | tojson }}>
        {%- endfor %}
    {%- else %}<{{ m.role }}>{{ m.content }}
    {%- endif %}
{%- endfor %}"""

# Wants arguments as JSON text, and shows calls only in a turn whose content is null.
TEXT_ARGUMENTS = """
{%- for m in messages %}
    {%- if m.content is none %}
        {%- for call in m.tool_calls %}{{ '<call ' + call.function.name + ' ' + call.function.arguments + '>' }}
        {%- endfor %}
    {%- else %}<{{ m.role }}>{{ m.content }}
    {%- endif %}
{%- endfor %}"""

# Prints arguments as it gets them, and opens a block for any content that is a string.
PRINTED_ARGUMENTS = """
{%- for m in messages %}
    {%- if m.content is string %}<text>{{ m.content }}{% endif %}
    {%- for call in m.tool_calls %}<call {{ call.function.name }} {{ call.function.arguments }}>{% endfor %}
{%- endfor %}"""

# Writes arguments that are text as they are, and knows a result only by the role `tool`.
EITHER_ARGUMENTS = """
{%- for m in messages if m.role in ('user', 'assistant', 'tool') %}<{{ m.role }}>{{ m.content }}
    {%- for call in m.tool_calls %}
        {%- set given = call.function.arguments %}
        {{- '<call ' + call.function.name }} {{ given if given is string else given | tojson }}>
    {%- endfor %}
{%- endfor %}"""

# Knows only the older form of a call.
FUNCTION_CALL = """
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
    {%- if m.function_call %}<call {{ m.function_call.name }} {{ m.function_call.arguments | tojson }}>{% endif %}
{%- endfor %}"""

# Renders only a conversation that opens with a call.
FIRST_CALL = "{% set f = messages[0].tool_calls[0].function %}<call {{ f.name }} {{ f.arguments | tojson }}>"

PARTS_ONLY = """
{%- for m in messages %}<{{ m.role }}>
    {%- for part in m.content %}{% if part.type == 'text' %}({{ part.text }}){% endif %}{% endfor %}
{%- endfor %}"""

# Takes a string or parts, but only the first part of an instruction.
STRING_OR_PARTS = """
{%- for m in messages %}<{{ m.role }}>
    {%- if m.content is string %}{{ m.content }}
    {%- elif m.role == 'system' %}{{ m.content[0].text }}
    {%- else %}{% for part in m.content %}({{ part.text }}){% endfor %}
    {%- endif %}
{%- endfor %}"""

# Shows the reasoning of the last turn only.
REASONING = """
{%- for m in messages %}<{{ m.role }}>
    {%- if loop.last and m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}
{%- endfor %}
{%- if enable_thinking is false %}[]{% endif %}"""
THINKING = REASONING.replace("reasoning_content", "thinking")


def replying(calls, before="", prompt=""):
    """A template whose replies are `before`, the content and `calls`, and whose generation prompt ends in `prompt`."""
    return (
        "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
        "{% for m in messages %}<s>{{ m.role + '\\n' }}"
        f"{{% if m.role == 'assistant' %}}{before}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>{{{{ 'assistant\\n' }}}}{prompt}{{% endif %}}"
    )


def _each(call, between=""):
    return f"{{% for c in m.tool_calls %}}{call}{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"


_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_FIELDS = '"name": "{{ c.function.name }}", "arguments": ' + _ARGUMENTS
_TAGGED = _each("<tool_call>\n{" + _FIELDS + " }\n</tool_call>", "\\n").replace(" }\n", "{{ '}' }}\n")
_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
CALLS = {
    "tags": replying(_TAGGED),
    "bare": replying(_ONE + _each("{" + _FIELDS.replace('"arguments"', '"parameters"') + "{{ '}' }}")),
    "list": replying("[TOOL_CALLS][" + _each("{" + _FIELDS + ', "id": "{{ c.id }}"}', ", ") + "]"),
    "headed": replying(_each("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS)),
}
PYTHON_CALLS = replying("<calls>" + _each("{{ c.function.name }}(word='{{ c.function.arguments.word }}')") + "</calls>")

_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}OPEN{% endif %}"
MAY_THINK = replying(_TAGGED, _THOUGHT, _SWITCH.replace("OPEN", ""))
OPENS_THINKING = replying(_TAGGED, _THOUGHT, _SWITCH.replace("OPEN", "<think>\n"))
