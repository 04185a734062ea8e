"""Small chat templates, each with one family's way of starting and ending turns, and that family's own tokens."""

LAST_USER = (
    "{% set ns = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)
SPLIT = (
    "{% set said = m.content.split('</think>')[-1] %}"
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') %}"
)

# Reasoning is kept since the last user's turn. The last answer always has a block for it, even an empty one.
QWEN3 = LAST_USER + (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}" + SPLIT +
    "{% if loop.index0 > ns.user and (loop.last or thought) %}<think>{{ thought }}</think>{% endif %}{{ said }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)  # fmt: skip
# No token ends a turn.
GLM = LAST_USER + (
    "<sop>{% for m in messages %}{% if m.role == 'assistant' %}" + SPLIT +
    "<|assistant|><think>{{ thought if loop.index0 > ns.user }}</think>{{ said }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}</tool_call>{% endfor %}"
    "{% else %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)  # fmt: skip
# It cuts all reasoning, though its prompt opens a block. It writes a call's arguments as they come.
DEEPSEEK = (
    "<s>{% for m in messages %}{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}"
    "{% elif m.tool_calls %}<|assistant|>"
    "{% for c in m.tool_calls %}<|call|>{{ c.function.name }} {{ c.function.arguments }}{% endfor %}</s>"
    "{% else %}<|assistant|>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>' if messages[-1].content.endswith('?') }}{% endif %}"
)
# An answer ends in one token when it is written, and in another once it is past. Only one call of a message shows.
GPT_OSS = (
    "{% for m in messages %}{% if m.tool_calls %}<|start|>assistant to={{ m.tool_calls[0].function.name }}<|call|>"
    "{% elif m.role == 'assistant' and loop.last and not add_generation_prompt %}"
    "{% if m.thinking %}<|start|>assistant analysis:{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant:{{ m.content }}<|return|>"
    "{% else %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# A call ends in a token of its own.
LLAMA4 = (
    "<s>{% for m in messages %}<|header|>{{ 'ipython' if m.role == 'tool' else m.role }}:{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<|python|>{{ c.function.name }}<|/python|>{% endfor %}"
    "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant:{% endif %}"
)
# It has no prompt for generation, shows the system message only within a last user's turn, and insists on ids.
MISTRAL = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}{{ raise_exception('no id') if c.id | length != 9 }}"
    "[CALLS]{{ c.function.name }} {{ c.id }}{% endfor %}</s>{% endif %}{% endfor %}"
)
# Unless reasoning is asked for, its prompt ends in an empty block of it, which no written answer has.
GEMMA4 = (
    "{% for m in messages %}<|start|>{{ m.role }}:"
    "{% if m.reasoning and loop.last %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}"
    "{{ m.content.split('<channel|>')[-1] }}<|end|>{% endfor %}{% if add_generation_prompt %}"
    "<|start|>assistant:{{ '<|channel>thought <channel|>' if not enable_thinking }}{% endif %}"
)
# Each answer has a block of reasoning, which is filled from a key alone.
DEEPSEEK4 = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{{ m.content }}</s>{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}{{ 'assistant:' if add_generation_prompt }}"

NAMES = "im_start im_end system user assistant observation tool call start end return header python /python eom eot"
TOKENS = [
    *(f"<|{name}|>" for name in NAMES.split()),
    *("<sop>", "<tool_call>", "</tool_call>", "[INST]", "[/INST]", "[CALLS]", "[RESULT]", "[/RESULT]"),
]
