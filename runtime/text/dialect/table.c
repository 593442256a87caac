/* The table of known dialects, and the detection of a chat template's dialect. */
#include "io/base/basics.h"
#include "runtime/text/dialect/dialect.h"

#define THINK_TAGS [MARK_THINK_OPEN] = "<think>", [MARK_THINK_CLOSE] = "</think>"
#define THINK_LINES [MARK_THINK_OPEN] = "<think>\n", [MARK_THINK_CLOSE] = "\n</think>\n\n"
#define NAME_AND(member) [MARK_HEAD] = ("{\"name\": \"$\", \"" member "\": "), [MARK_TAIL] = "}"
#define LIST_OF_CALLS [MARK_SECTION_OPEN] = "[", NAME_AND("arguments"), [MARK_BETWEEN] = ", "
#define LIST_WITH_IDS                                                                                        \
    [MARK_SECTION_OPEN] = "[", [MARK_HEAD] = "{\"name\": \"$\", \"arguments\": ",                            \
    [MARK_TAIL] = ", \"id\": \"@\"}", [MARK_BETWEEN] = ", "
#define MISTRAL_MARKS                                                                                        \
    [MARK_THINK_OPEN] = "[THINK]", [MARK_THINK_CLOSE] = "[/THINK]", [MARK_OPENER] = "[TOOL_CALLS]"
#define DSML(prefix, section)                                                                                \
    {                                                                                                        \
        THINK_TAGS, [MARK_LEAD] = "\n\n", [MARK_OPENER] = ("<" prefix section ">"),                          \
                    [MARK_SECTION_OPEN] = "\n", [MARK_HEAD] = ("<" prefix "invoke name=\"$\">\n"),           \
                    [MARK_KEY] = ("<" prefix "parameter name=\"$\" string=\"?\">"),                          \
                    [MARK_VALUE_CLOSE] = ("</" prefix "parameter>\n"),                                       \
                    [MARK_TAIL] = ("</" prefix "invoke>"), [MARK_BETWEEN] = "\n",                            \
                    [MARK_SECTION_CLOSE] = ("\n</" prefix section ">")                                       \
    }
#define GLM_MARKS                                                                                            \
    THINK_TAGS, [MARK_OPENER] = "<tool_call>", [MARK_HEAD] = "$",                                            \
                [MARK_KEY] = "<arg_key>$</arg_key><arg_value>", [MARK_VALUE_CLOSE] = "</arg_value>",         \
                [MARK_SECTION_CLOSE] = "</tool_call>"
#define QWEN_TAGS                                                                                            \
    [MARK_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "\n", [MARK_HEAD] = "<function=$>\n",               \
    [MARK_KEY] = "<parameter=$>\n", [MARK_VALUE_CLOSE] = "\n</parameter>\n", [MARK_TAIL] = "</function>",    \
    [MARK_SECTION_CLOSE] = "\n</tool_call>", [MARK_JOIN] = "\n"
#define KIMI_OPEN(tag) "<|open|>" tag "<|sep|>"
#define KIMI_CLOSE(tag) "<|close|>" tag "<|sep|>"
#define KIMI_CALL KIMI_OPEN("call tool=\"$\" index=\"^\"")
#define KIMI_TOOLS                                                                                           \
    [MARK_OPENER] = (KIMI_OPEN("tools")), [MARK_BETWEEN] = "", [MARK_SECTION_CLOSE] = (KIMI_CLOSE("tools"))
#define MINIMAX_TAG(tag) ("]<]minimax[>[<" tag ">")

/* Order matters: a template gets the first dialect whose clues all appear in it. "hermes" has no clues, so it
 * takes every template that is left. tests/fuzz/seeds.py reads the clues from this file. */
static const Dialect DIALECTS[] = {
    /* gpt-oss */
    {.name = "harmony",
     .clues = {"<|channel|>", "<|message|>"},
     .marks = {[MARK_THINK_OPEN] = "<|channel|>analysis<|message|>",
               [MARK_THINK_CLOSE] = "<|end|><|start|>assistant",
               [MARK_TEXT_OPEN] = "<|channel|>final<|message|>",
               [MARK_PREAMBLE_OPEN] = "<|channel|>commentary<|message|>",
               [MARK_LEAD] = "<|end|><|start|>assistant",
               [MARK_ADDRESS] = " to=functions.$<|channel|>commentary json<|message|>",
               [MARK_MESSAGE_START] = "<|start|>",
               [MARK_MESSAGE_BODY] = "<|message|>",
               [MARK_MESSAGE_END] = "<|end|>",
               [MARK_CHANNEL] = "<|channel|>",
               [MARK_CONSTRAIN] = "<|constrain|>"},
     .single_call = true},
    /* Muse Glimmer */
    {.name = "muse",
     .clues = {"<atem:function_calls>"},
     .marks = {[MARK_THINK_OPEN] = " to=self<|message|>",
               [MARK_THINK_CLOSE] = "<|eom|><|start|>assistant",
               [MARK_TEXT_OPEN] = " to=user<|message|>",
               [MARK_LEAD] = "<|eom|><|start|>assistant",
               [MARK_ADDRESS] = " to=$<|message|>",
               [MARK_OPENER] = "<atem:function_calls>",
               [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = "<atem:invoke name=\"$\">\n",
               [MARK_KEY] = "<atem:parameter name=\"$\">",
               [MARK_VALUE_CLOSE] = "</atem:parameter>\n",
               [MARK_TAIL] = "</atem:invoke>",
               [MARK_SECTION_CLOSE] = "\n</atem:function_calls>",
               [MARK_JOIN] = "<|eom|><|start|>assistant",
               [MARK_MESSAGE_START] = "<|start|>",
               [MARK_MESSAGE_BODY] = "<|message|>",
               [MARK_MESSAGE_END] = "<|eom|>"},
     .arguments = ARGUMENTS_TAGGED},
    /* Inkling */
    {.name = "inkling",
     .clues = {"<|content_invoke_tool_json|>"},
     .marks = {[MARK_THINK_OPEN] = "<|message_model|><|content_thinking|>",
               [MARK_THINK_CLOSE] = "<|end_message|>",
               [MARK_TEXT_OPEN] = "<|message_model|><|content_text|>",
               [MARK_LEAD] = "<|end_message|>",
               [MARK_ADDRESS] = "<|message_model|>$",
               [MARK_OPENER] = "<|content_invoke_tool_json|>",
               [MARK_HEAD] = "{\"name\":\"$\",\"args\":",
               [MARK_TAIL] = "}",
               [MARK_JOIN] = "<|end_message|>",
               [MARK_REPLY_CLOSE] = "<|end_message|>",
               [MARK_MESSAGE_START] = "<|message_model|>",
               [MARK_MESSAGE_BODY] = "<|content_text|>",
               [MARK_MESSAGE_END] = "<|end_message|>"},
     .compact_json = true,
     .no_effort = "none",
     .efforts = {[EFFORT_MAX] = "max"}},
    /* DeepSeek-V4.1 */
    {.name = "deepseek-v4.1",
     .relatives = {"deepseek-v4"},
     .clues = {"｜DSML｜ calls>"},
     .marks = DSML("｜DSML｜ ", "calls"),
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true,
     .efforts = {[EFFORT_MAX] = "max"}},
    /* DeepSeek-V3.2 */
    {.name = "deepseek-v3.2",
     .relatives = {"deepseek-v4", "deepseek-v3.1"},
     .clues = {"｜DSML｜", "function_calls>"},
     .marks = DSML("｜DSML｜", "function_calls"),
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true},
    /* DeepSeek-V4 */
    {.name = "deepseek-v4",
     .relatives = {"deepseek-v3.2", "deepseek-v3.1"},
     .clues = {"｜DSML｜"},
     .marks = DSML("｜DSML｜", "tool_calls"),
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true,
     .efforts = {[EFFORT_MAX] = "max"}},
    /* DeepSeek-V3 and R1 */
    {.name = "deepseek-v3",
     .relatives = {"deepseek-v3.1"},
     .clues = {"<｜tool▁sep｜>", "```json"},
     .marks = {THINK_LINES, [MARK_OPENER] = "<｜tool▁calls▁begin｜>",
               [MARK_HEAD] = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$\n```json\n",
               [MARK_TAIL] = "\n```<｜tool▁call▁end｜>", [MARK_BETWEEN] = "\n",
               [MARK_SECTION_CLOSE] = "<｜tool▁calls▁end｜>"}},
    /* DeepSeek-V3.1 */
    {.name = "deepseek-v3.1",
     .relatives = {"deepseek-v3"},
     .clues = {"<｜tool▁sep｜>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<｜tool▁calls▁begin｜>",
               [MARK_HEAD] = "<｜tool▁call▁begin｜>$<｜tool▁sep｜>", [MARK_TAIL] = "<｜tool▁call▁end｜>",
               [MARK_BETWEEN] = "", [MARK_SECTION_CLOSE] = "<｜tool▁calls▁end｜>"}},
    /* Kimi K3 */
    {.name = "kimi-k3",
     .relatives = {"kimi-k3-json"},
     .clues = {"<|open|>", "<|end_of_msg|>"},
     .marks = {[MARK_THINK_OPEN] = (KIMI_OPEN("think")),
               [MARK_THINK_CLOSE] = (KIMI_CLOSE("think")),
               [MARK_TEXT_OPEN] = (KIMI_OPEN("response")),
               [MARK_TEXT_CLOSE] = (KIMI_CLOSE("response")),
               KIMI_TOOLS,
               [MARK_HEAD] = (KIMI_CALL),
               [MARK_KEY] = (KIMI_OPEN("argument key=\"$\" type=\"%\"")),
               [MARK_VALUE_CLOSE] = (KIMI_CLOSE("argument")),
               [MARK_TAIL] = (KIMI_CLOSE("call")),
               [MARK_REPLY_CLOSE] = (KIMI_CLOSE("message"))},
     .arguments = ARGUMENTS_TAGGED,
     .efforts = {[EFFORT_MAX] = "max"}},
    /* Kimi K2 */
    {.name = "kimi",
     .relatives = {"kimi-unprefixed"},
     .clues = {"<|tool_calls_section_begin|>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<|tool_calls_section_begin|>",
               [MARK_OTHER_OPENER] = "<|tool_call_section_begin|>",
               [MARK_HEAD] = "<|tool_call_begin|>functions.$:#<|tool_call_argument_begin|>",
               [MARK_TAIL] = "<|tool_call_end|>", [MARK_BETWEEN] = "",
               [MARK_SECTION_CLOSE] = "<|tool_calls_section_end|>"}},
    /* MiniMax-M3 */
    {.name = "minimax-m3",
     .clues = {"]<]minimax[>["},
     .marks = {[MARK_THINK_OPEN] = "<mm:think>",
               [MARK_THINK_CLOSE] = "</mm:think>",
               [MARK_OPENER] = MINIMAX_TAG("tool_call"),
               [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = MINIMAX_TAG("invoke name=\"$\""),
               [MARK_KEY] = MINIMAX_TAG("$"),
               [MARK_VALUE_CLOSE] = MINIMAX_TAG("/$"),
               [MARK_TAIL] = MINIMAX_TAG("/invoke"),
               [MARK_BETWEEN] = "\n",
               [MARK_SECTION_CLOSE] = "\n]<]minimax[>[</tool_call>"},
     .arguments = ARGUMENTS_ELEMENTS,
     .always_closes_thinking = true,
     .has_thinking_mode = true},
    /* MiniMax-M2 */
    {.name = "minimax-m2",
     .relatives = {"minimax-m1"},
     .clues = {"<minimax:tool_call>"},
     .marks =
         {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<minimax:tool_call>", [MARK_SECTION_OPEN] = "\n",
          [MARK_HEAD] = "<invoke name=\"$\">\n", [MARK_KEY] = "<parameter name=\"$\">",
          [MARK_VALUE_CLOSE] = "</parameter>\n", [MARK_TAIL] = "</invoke>", [MARK_BETWEEN] = "\n",
          [MARK_SECTION_CLOSE] = "\n</minimax:tool_call>"},
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true},
    /* MiniMax-M1 */
    {.name = "minimax-m1",
     .clues = {"<tool_calls>", "<beginning_of_sentence>"},
     .marks = {THINK_LINES, [MARK_OPENER] = "<tool_calls>", [MARK_SECTION_OPEN] = "\n",
               NAME_AND("arguments"), [MARK_BETWEEN] = "\n", [MARK_SECTION_CLOSE] = "\n</tool_calls>"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* Mistral Small 3.2 */
    {.name = "mistral-11",
     .relatives = {"mistral-13", "mistral-3"},
     .clues = {"[TOOL_CALLS]", "[CALL_ID]"},
     .marks = {MISTRAL_MARKS, [MARK_HEAD] = "$[CALL_ID]@[ARGS]"}},
    /* Devstral, Ministral 3 and Magistral */
    {.name = "mistral-13",
     .relatives = {"mistral-11", "mistral-3"},
     .clues = {"[TOOL_CALLS]", "[ARGS]"},
     .marks = {MISTRAL_MARKS, [MARK_HEAD] = "$[ARGS]"}},
    /* Mistral Nemo, Mistral 7B v0.3 and Mixtral 8x22B */
    {.name = "mistral-3",
     .relatives = {"mistral-13"},
     .clues = {"[TOOL_CALLS]"},
     .marks = {MISTRAL_MARKS, LIST_WITH_IDS, [MARK_SECTION_CLOSE] = "]"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* Solar Open */
    {.name = "solar",
     .clues = {"<|tool_call:begin|>"},
     .marks = {[MARK_THINK_OPEN] = "<|think|>",
               [MARK_THINK_CLOSE] = "<|end|><|begin|>assistant",
               [MARK_TEXT_OPEN] = "<|content|>",
               [MARK_LEAD] = "<|end|><|begin|>assistant",
               [MARK_OPENER] = "<|tool_calls|>",
               [MARK_HEAD] = "<|tool_call:begin|>@<|tool_call:name|>$<|tool_call:args|>",
               [MARK_TAIL] = "<|tool_call:end|>",
               [MARK_BETWEEN] = "",
               [MARK_MESSAGE_START] = "<|begin|>",
               [MARK_MESSAGE_BODY] = "<|content|>",
               [MARK_MESSAGE_END] = "<|end|>",
               [MARK_TURN_END] = "<|flush|>"}},
    /* GigaChat 3.1 */
    {.name = "gigachat-3.1",
     .clues = {"<|function_call|>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<|function_call|>", NAME_AND("arguments")},
     .arguments = ARGUMENTS_IN_OBJECT,
     .single_call = true},
    /* GigaChat 3, whose call is a message of its own */
    {.name = "gigachat-3",
     .clues = {"<|role_sep|>", "function call"},
     .marks = {THINK_TAGS, [MARK_LEAD] = "<|message_sep|>\n\n", [MARK_OPENER] = "function call<|role_sep|>",
               [MARK_SECTION_OPEN] = "\n", NAME_AND("arguments"), [MARK_MESSAGE_END] = "<|message_sep|>"},
     .arguments = ARGUMENTS_IN_OBJECT,
     .always_leads = true,
     .single_call = true},
    /* Seed-OSS */
    {.name = "seed",
     .clues = {"<seed:tool_call>"},
     .marks = {[MARK_THINK_OPEN] = "<seed:think>",
               [MARK_THINK_CLOSE] = "</seed:think>",
               [MARK_LEAD] = "\n\n",
               [MARK_OPENER] = "<seed:tool_call>",
               [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = "<function=$>\n",
               [MARK_KEY] = "<parameter=$>",
               [MARK_VALUE_CLOSE] = "</parameter>\n",
               [MARK_TAIL] = "</function>",
               [MARK_SECTION_CLOSE] = "\n</seed:tool_call>",
               [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* MiniCPM 5 */
    {.name = "minicpm",
     .clues = {"<param name="},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<function name=", [MARK_HEAD] = "\"$\">",
               [MARK_KEY] = "<param name=\"$\">", [MARK_VALUE_CLOSE] = "</param>",
               [MARK_SECTION_CLOSE] = "</function>", [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true,
     .cdata = true},
    /* K2 Horizon */
    {.name = "k2-horizon",
     .clues = {"<ifm|tool_calls>"},
     .marks = {[MARK_THINK_OPEN] = "<ifm|think>\n",
               [MARK_THINK_CLOSE] = "</ifm|think>",
               [MARK_OPENER] = "<ifm|tool_calls>",
               [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = "<ifm|tool_call>$\n",
               [MARK_KEY] = "<ifm|arg_key>$</ifm|arg_key>\n<ifm|arg_value>",
               [MARK_VALUE_CLOSE] = "</ifm|arg_value>\n",
               [MARK_TAIL] = "</ifm|tool_call>",
               [MARK_BETWEEN] = "\n",
               [MARK_SECTION_CLOSE] = "\n</ifm|tool_calls>"},
     .arguments = ARGUMENTS_TAGGED},
    /* Hunyuan 3 */
    {.name = "hunyuan",
     .clues = {"<tool_sep{}>", ":opensource"},
     .marks = {[MARK_THINK_OPEN] = "<think:opensource>",
               [MARK_THINK_CLOSE] = "</think:opensource>",
               [MARK_OPENER] = "<tool_calls:opensource>",
               [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = "<tool_call:opensource>$<tool_sep:opensource>\n",
               [MARK_KEY] = "<arg_key:opensource>$</arg_key:opensource>\n<arg_value:opensource>",
               [MARK_VALUE_CLOSE] = "</arg_value:opensource>\n",
               [MARK_TAIL] = "</tool_call:opensource>",
               [MARK_BETWEEN] = "\n",
               [MARK_SECTION_CLOSE] = "\n</tool_calls:opensource>"},
     .arguments = ARGUMENTS_TAGGED},
    /* Command R7B, Command A and their successors */
    {.name = "command",
     .clues = {"<|START_ACTION|>"},
     .marks = {[MARK_THINK_OPEN] = "<|START_THINKING|>",
               [MARK_THINK_CLOSE] = "<|END_THINKING|>",
               [MARK_OPENER] = "<|START_ACTION|>",
               [MARK_SECTION_OPEN] = "[\n    ",
               [MARK_HEAD] = "{\"tool_call_id\": \"#\", \"tool_name\": \"$\", \"parameters\": ",
               [MARK_TAIL] = "}",
               [MARK_BETWEEN] = ",\n    ",
               [MARK_SECTION_CLOSE] = "\n]<|END_ACTION|>"}},
    /* Apertus */
    {.name = "apertus",
     .clues = {"<|tools_prefix|>"},
     .marks = {[MARK_THINK_OPEN] = "<|inner_prefix|>",
               [MARK_THINK_CLOSE] = "<|inner_suffix|>",
               [MARK_OPENER] = "<|tools_prefix|>",
               [MARK_SECTION_OPEN] = "[",
               [MARK_HEAD] = "{\"$\": ",
               [MARK_TAIL] = "}",
               [MARK_BETWEEN] = ", ",
               [MARK_SECTION_CLOSE] = "]<|tools_suffix|>"}},
    /* Nemotron Nano 2 */
    {.name = "nemotron-2",
     .clues = {"<TOOLCALL>"},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<TOOLCALL>",
               LIST_OF_CALLS, [MARK_SECTION_CLOSE] = "]</TOOLCALL>"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* Apriel */
    {.name = "apriel",
     .clues = {"<tool_calls>["},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<tool_calls>",
               LIST_WITH_IDS, [MARK_SECTION_CLOSE] = "]</tool_calls>"},
     .arguments = ARGUMENTS_IN_OBJECT,
     .always_leads = true},
    /* Functionary 3.2: the prompt ends with the mark that parts one recipient from the next. */
    {.name = "functionary-3.2",
     .clues = {">>>all"},
     .marks = {THINK_LINES, [MARK_TEXT_OPEN] = "all\n", [MARK_LEAD] = ">>>", [MARK_OTHER_OPENER] = ">>>",
               [MARK_HEAD] = "$\n", [MARK_BETWEEN] = ">>>"}},
    /* Functionary 3.1, and Llama 3.1's other form */
    {.name = "functionary-3.1",
     .clues = {"<|start_header_id|>", "<function="},
     .marks = {THINK_LINES, [MARK_OPENER] = "<function=", [MARK_HEAD] = "$>",
               [MARK_SECTION_CLOSE] = "</function>"}},
    /* Gemma 4 */
    {.name = "gemma-4",
     .relatives = {"function-gemma"},
     .clues = {"<|tool_call>"},
     .marks = {[MARK_THINK_OPEN] = "<|channel>thought\n",
               [MARK_THINK_CLOSE] = "\n<channel|>",
               [MARK_OPENER] = "<|tool_call>",
               [MARK_HEAD] = "call:$",
               [MARK_QUOTE] = "<|\"|>",
               [MARK_SECTION_CLOSE] = "<tool_call|>"},
     .arguments = ARGUMENTS_BARE_KEYS,
     .python_scalars = true},
    /* GLM-5.3, which has a low effort as well */
    {.name = "glm-5.3",
     .relatives = {"hermes"},
     .clues = {"</arg_key><arg_value>", "'low'"},
     .marks = {GLM_MARKS},
     .arguments = ARGUMENTS_TAGGED,
     .efforts = {[EFFORT_MEDIUM] = "high", [EFFORT_MAX] = "max"}},
    /* GLM-4.7, GLM-5 and Spark */
    {.name = "glm-4.7",
     .relatives = {"hermes"},
     .clues = {"</arg_key><arg_value>"},
     .marks = {GLM_MARKS},
     .arguments = ARGUMENTS_TAGGED,
     .efforts =
         {[EFFORT_LOW] = "high", [EFFORT_MEDIUM] = "high", [EFFORT_HIGH] = "high", [EFFORT_MAX] = "max"}},
    /* GLM-4.5 and 4.6 */
    {.name = "glm-4.5",
     .relatives = {"hermes"},
     .clues = {"<arg_key>"},
     .marks = {[MARK_THINK_OPEN] = "\n<think>",
               [MARK_THINK_CLOSE] = "</think>",
               [MARK_TEXT_OPEN] = "\n",
               [MARK_LEAD] = "\n",
               [MARK_OPENER] = "<tool_call>",
               [MARK_HEAD] = "$\n",
               [MARK_KEY] = "<arg_key>$</arg_key>\n<arg_value>",
               [MARK_VALUE_CLOSE] = "</arg_value>\n",
               [MARK_SECTION_CLOSE] = "</tool_call>",
               [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true},
    /* MiMo-V2 has Qwen's tags, but a line break at either end of a value belongs to the value. */
    {.name = "mimo",
     .relatives = {"hermes"},
     .clues = {"<tool_call>", "<parameter=example_parameter_1>value_1"},
     .marks =
         {THINK_TAGS, [MARK_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "\n",
          [MARK_HEAD] = "<function=$>\n", [MARK_KEY] = "<parameter=$>", [MARK_VALUE_CLOSE] = "</parameter>\n",
          [MARK_TAIL] = "</function>", [MARK_SECTION_CLOSE] = "\n</tool_call>"},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* MiMo-V2.6 has no line breaks between those tags either. */
    {.name = "mimo-2.6",
     .relatives = {"hermes"},
     .clues = {"<tool_call><function="},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<tool_call>", [MARK_HEAD] = "<function=$>",
               [MARK_KEY] = "<parameter=$>", [MARK_VALUE_CLOSE] = "</parameter>", [MARK_TAIL] = "</function>",
               [MARK_SECTION_CLOSE] = "</tool_call>"},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* Nemotron-3 has Qwen's tags too, with fewer empty lines. */
    {.name = "nemotron-3",
     .relatives = {"hermes"},
     .clues = {"<function=", "truncate_history_thinking"},
     .marks = {[MARK_THINK_OPEN] = "<think>\n",
               [MARK_THINK_CLOSE] = "\n</think>\n",
               [MARK_LEAD] = "\n",
               QWEN_TAGS},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* Qwen3-Coder and Qwen3.5 */
    {.name = "qwen-xml",
     .relatives = {"hermes"},
     .clues = {"<tool_call>", "<function="},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n\n", QWEN_TAGS},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* Granite 3 */
    {.name = "granite-3",
     .relatives = {"hermes"},
     .clues = {"<|tool_call|>"},
     .marks = {THINK_TAGS, [MARK_ANSWER_OPEN] = "<response>", [MARK_ANSWER_CLOSE] = "</response>",
               [MARK_OPENER] = "<|tool_call|>", [MARK_OTHER_OPENER] = "<tool_call>",
               LIST_OF_CALLS, [MARK_SECTION_CLOSE] = "]"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* Llama 3: a reply that is a call has no opener. */
    {.name = "llama-3",
     .relatives = {"functionary-3.1"},
     .clues = {"<|start_header_id|>", "\"parameters\""},
     .marks = {THINK_LINES, [MARK_LEAD] = "<|python_tag|>", [MARK_OTHER_OPENER] = "<|python_tag|>",
               NAME_AND("parameters"), [MARK_BETWEEN] = "; "},
     .arguments = ARGUMENTS_IN_OBJECT,
     .single_call = true},
    /* Qwen2.5, Qwen3, Granite 4, and the rest */
    {.name = "hermes",
     .relatives = {"qwen-xml"},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "\n",
               NAME_AND("arguments"), [MARK_SECTION_CLOSE] = "\n</tool_call>", [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* The remaining dialects are never detected. They serve only as relatives of others. */
    {.name = "kimi-unprefixed",
     .marks = {[MARK_OPENER] = "<|tool_calls_section_begin|>",
               [MARK_OTHER_OPENER] = "<|tool_call_section_begin|>",
               [MARK_HEAD] = "<|tool_call_begin|>$:#<|tool_call_argument_begin|>",
               [MARK_TAIL] = "<|tool_call_end|>",
               [MARK_BETWEEN] = "",
               [MARK_SECTION_CLOSE] = "<|tool_call_section_end|>"}},
    {.name = "kimi-k3-json",
     .marks = {KIMI_TOOLS, [MARK_HEAD] = (KIMI_CALL KIMI_OPEN("json type=\"object\"")),
               [MARK_TAIL] = (KIMI_CLOSE("json") KIMI_CLOSE("call"))}},
    {.name = "function-gemma",
     .marks = {[MARK_OPENER] = "<start_function_call>",
               [MARK_HEAD] = "call:$",
               [MARK_QUOTE] = "<escape>",
               [MARK_SECTION_CLOSE] = "<end_function_call>"},
     .arguments = ARGUMENTS_BARE_KEYS,
     .python_scalars = true},
};

static bool fits(const Dialect *dialect, const ChatTemplate *chat) {
    for (size_t i = 0; i < COUNT_OF(dialect->clues); i++)
        if (dialect->clues[i] && !chat_template_mentions(chat, dialect->clues[i]))
            return false;
    return true;
}

const Dialect *dialect_detect(const ChatTemplate *chat) {
    const Dialect *dialect = DIALECTS;
    while (!fits(dialect, chat))
        dialect++;
    return dialect;
}

const Dialect *dialect_named(const char *name) {
    for (size_t i = 0; name && i < COUNT_OF(DIALECTS); i++)
        if (strcmp(DIALECTS[i].name, name) == 0)
            return &DIALECTS[i];
    return NULL;
}
