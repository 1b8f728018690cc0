"""A chat template for DeepSeek V3.2, whose checkpoints come with a Python encoder and no template.

`conversation/template.py` uses it for such a model. It writes the same layout as DeepSeek's encoder, but
the instructions around the tool definitions are worded differently. It refuses the histories for which that
layout has no place, such as a late system message, so that `roles.py` rewrites them.
"""

DSML_TOKEN = "｜DSML｜"

TEMPLATE = r"""
{%- set thinks = thinking if thinking is defined else enable_thinking | default(false) -%}
{%- set dsml = '｜DSML｜' -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set history = messages[1:] if has_system else messages -%}
{%- if not history or history[0].role != 'user' -%}
  {{- raise_exception('The first message after the system message must be from the user.') -}}
{%- endif -%}
{%- set state = namespace(last_question=0, expects_results=false) -%}
{%- for message in history -%}
  {%- if message.role == 'user' -%}{%- set state.last_question = loop.index0 -%}{%- endif -%}
{%- endfor -%}

{{- '<｜begin▁of▁sentence｜>' ~ (messages[0].content if has_system else '') -}}
{%- if tools -%}
  {{- '\n\n## Tools\nYou can use tools to answer. To call them, put such a block into your reply:\n' -}}
  {{- '<' ~ dsml ~ 'function_calls>\n<' ~ dsml ~ 'invoke name="$FUNCTION_NAME">\n' -}}
  {{- '<' ~ dsml ~ 'parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE' -}}
  {{- '</' ~ dsml ~ 'parameter>\n...\n</' ~ dsml ~ 'invoke>\n...\n</' ~ dsml ~ 'function_calls>\n' -}}
  {{- 'Write a string value as it is, without quotes or escapes, and set string="true". ' -}}
  {{- 'Write any other value as JSON, and set string="false".\n' -}}
  {{- 'The results come back in a <function_results> block. ' -}}
  {{- 'In thinking mode, think about them between <think> and </think> before you go on.\n' -}}
  {{- 'These are the functions, each with its JSON Schema:\n<functions>\n' -}}
  {%- for tool in tools -%}{{- tool.function | tojson ~ '\n' -}}{%- endfor -%}
  {{- '</functions>\n' -}}
{%- endif -%}

{%- for message in history -%}
  {%- set is_thinking = thinks and loop.index0 >= state.last_question -%}
  {%- set reply_start = '<think>' if is_thinking else '</think>' -%}
  {%- if message.role == 'user' -%}
    {{- '<｜User｜>' ~ message.content ~ '<｜Assistant｜>' ~ reply_start -}}
    {%- set state.expects_results = false -%}
  {%- elif message.role == 'assistant' -%}
    {%- if is_thinking -%}{{- message.reasoning_content | default('') ~ '</think>' -}}{%- endif -%}
    {%- set content = message.content -%}
    {%- set keeps_all = is_thinking or '</think>' not in content -%}
    {{- content if keeps_all else content.split('</think>', 1)[1] -}}
    {%- for call in message.tool_calls -%}
      {%- if loop.first -%}{{- '\n\n<' ~ dsml ~ 'function_calls>' -}}{%- endif -%}
      {{- '\n<' ~ dsml ~ 'invoke name="' ~ call.function.name ~ '">\n' -}}
      {%- for key, value in call.function.arguments | items -%}
        {{- '<' ~ dsml ~ 'parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' -}}
        {{- value if value is string else value | tojson -}}
        {{- '</' ~ dsml ~ 'parameter>' ~ ('' if loop.last else '\n') -}}
      {%- endfor -%}
      {{- '\n</' ~ dsml ~ 'invoke>' -}}
      {%- if loop.last -%}{{- '\n</' ~ dsml ~ 'function_calls>' -}}{%- endif -%}
    {%- endfor -%}
    {{- '<｜end▁of▁sentence｜>' -}}
    {%- if loop.last and add_generation_prompt -%}{{- '<｜Assistant｜>' ~ reply_start -}}{%- endif -%}
    {%- set state.expects_results = message.tool_calls is defined -%}
  {%- elif message.role == 'tool' and state.expects_results -%}
    {%- if loop.previtem.role != 'tool' -%}{{- '\n\n<function_results>' -}}{%- endif -%}
    {{- '\n<result>' ~ message.content ~ '</result>' -}}
    {%- if loop.last or loop.nextitem.role != 'tool' -%}
      {{- '\n</function_results>\n\n' ~ reply_start -}}
    {%- endif -%}
  {%- else -%}
    {{- raise_exception('A ' ~ message.role ~ ' message cannot stand at this place.') -}}
  {%- endif -%}
{%- endfor -%}
"""
