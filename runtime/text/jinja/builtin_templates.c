#include "runtime/text/jinja/builtin_templates.h"

#include "io/base/bytes.h"

/* The two DeepSeek templates differ in the names of their tags, and in what comes before the first message.
 */
#define DEEPSEEK_CALLS                                                                                       \
    "{%- set thinks = enable_thinking | default(thinking | default(false)) -%}\n"                            \
    "{%- set at = namespace(role='') -%}\n"                                                                  \
    "{%- set opening = messages[0].content if messages[0].role == 'system' else '' -%}\n"                    \
    "{%- macro write_calls(calls) -%}\n"                                                                     \
    "<{{ section }}\n"                                                                                       \
    "{% for call in calls %}\n"                                                                              \
    "<{{ prefix }}invoke name=\"{{ call.function.name }}\">\n"                                               \
    "{% for key, value in call.function.arguments | items %}\n"                                              \
    "<{{ prefix }}parameter name=\"{{ key }}\" string=\"{{ (value is string) | tojson }}\">\n"               \
    "{{- value if value is string else value | tojson }}</{{ prefix }}parameter>\n"                          \
    "{% endfor %}\n"                                                                                         \
    "</{{ prefix }}invoke>\n"                                                                                \
    "{% endfor %}\n"                                                                                         \
    "</{{ section }}\n"                                                                                      \
    "{%- endmacro -%}\n"                                                                                     \
    "{{ bos_token }}\n"

#define DEEPSEEK_MESSAGES                                                                                    \
    "{{ opening }}\n"                                                                                        \
    "{%- if tools %}\n"                                                                                      \
    "{{ '\\n\\n' if opening }}## Tools\n"                                                                    \
    "\n"                                                                                                     \
    "To use tools, end your reply with a block of this form, with one invoke for each call:\n"               \
    "\n"                                                                                                     \
    "{{ write_calls([{'function': {'name': 'tool_name',\n"                                                   \
    "                              'arguments': {'some_text': 'value', 'a_list': [1, 2]}}}]) }}\n"           \
    "\n"                                                                                                     \
    "A string goes in as it is, marked string=\"true\". Any other value is JSON, marked string=\"false\".\n" \
    "If you are thinking, finish with </think> first. Use only the names and parameters below.\n"            \
    "\n"                                                                                                     \
    "{% for tool in tools %}\n"                                                                              \
    "{{ tool.function | tojson }}\n"                                                                         \
    "{% endfor %}\n"                                                                                         \
    "{% endif %}\n"                                                                                          \
    "{% for message in messages %}\n"                                                                        \
    "{% if message.role == 'assistant' %}\n"                                                                 \
    "<｜Assistant｜>{{ '<think>' ~ (message.reasoning_content or '') if thinks }}</think>\n"               \
    "{{- message.content or '' }}\n"                                                                         \
    "{{- '\\n\\n' ~ write_calls(message.tool_calls) if message.tool_calls }}<｜end▁of▁sentence｜>\n"   \
    "{%- set at.role = 'assistant' %}\n"                                                                     \
    "{% elif message.role in ['user', 'tool'] %}\n"                                                          \
    "{{ '\\n\\n' if at.role == 'user' else '<｜User｜>' }}\n"                                              \
    "{{- '<tool_result>' ~ message.content ~ '</tool_result>' if message.role == 'tool'\n"                   \
    "    else message.content }}\n"                                                                          \
    "{%- set at.role = 'user' %}\n"                                                                          \
    "{% elif message.role != 'system' or not (loop.first or system_mark) %}\n"                               \
    "{{ raise_exception('a ' ~ message.role ~ ' message cannot come here') }}\n"                             \
    "{% elif not loop.first %}\n"                                                                            \
    "{{ system_mark ~ message.content }}\n"                                                                  \
    "{%- set at.role = 'system' %}\n"                                                                        \
    "{% endif %}\n"                                                                                          \
    "{% endfor %}\n"                                                                                         \
    "{% if add_generation_prompt %}\n"                                                                       \
    "<｜Assistant｜>{{ '<think>' if thinks else '</think>' }}\n"                                           \
    "{%- endif %}\n"

static const char DEEPSEEK_V4[] =
    "{%- set prefix, section, system_mark = '｜DSML｜', '｜DSML｜tool_calls>', '' -%}\n" DEEPSEEK_CALLS
    "{%- if thinks and reasoning_effort == 'max' %}\n"
    "Reasoning Effort: maximum. Work the problem through completely, and check every step.\n"
    "\n"
    "{% endif %}\n" DEEPSEEK_MESSAGES;

static const char DEEPSEEK_V41[] =
    "{%- set prefix, section, system_mark = '｜DSML｜ ', '｜DSML｜ calls>', '<｜System｜>' "
    "-%}\n" DEEPSEEK_CALLS "{{- system_mark if thinks or opening or tools }}\n"
    "{%- if thinks %}\n"
    "{% set levels = {'low': 50, 'high': 75, 'max': 100} %}\n"
    "Reasoning Effort: {{ reasoning_effort if reasoning_effort is number\n"
    "                     else levels.get(reasoning_effort | default('high'), 75) }} (out of 100)\n"
    "\n"
    "{% endif %}\n" DEEPSEEK_MESSAGES;

static bool is_family(const json_t *config, const char *model_type, const char *architecture) {
    return span_equal(span_of_json(json_object_get(config, "model_type")), span_of(model_type)) ||
           span_equal(span_of_json(json_object_get(config, "general.architecture")), span_of(architecture));
}

const char *builtin_template(const json_t *config) {
    if (is_family(config, "deepseek_v41", "deepseek41"))
        return DEEPSEEK_V41;
    return is_family(config, "deepseek_v4", "deepseek4") ? DEEPSEEK_V4 : NULL;
}
