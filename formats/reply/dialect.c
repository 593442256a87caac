#include "formats/reply/dialect.h"

#include <stdlib.h>

#include "io/basics.h"

#define THINK_TAGS [MARK_THINK_OPEN] = "<think>", [MARK_THINK_CLOSE] = "</think>"
#define THINK_LINES [MARK_THINK_OPEN] = "<think>\n", [MARK_THINK_CLOSE] = "\n</think>\n\n"
#define NAME_AND(member) [MARK_HEAD] = ("{\"name\": \"$\", \"" member "\": "), [MARK_TAIL] = "}"
#define DSML(section)                                                                                        \
    {                                                                                                        \
        THINK_TAGS, [MARK_LEAD] = "\n\n", [MARK_OPENER] = ("<｜DSML｜" section ">"),                         \
                    [MARK_SECTION_OPEN] = "\n", [MARK_HEAD] = "<｜DSML｜invoke name=\"$\">\n",               \
                    [MARK_KEY] = "<｜DSML｜parameter name=\"$\" string=\"?\">",                              \
                    [MARK_VALUE_CLOSE] = "</｜DSML｜parameter>\n", [MARK_TAIL] = "</｜DSML｜invoke>",        \
                    [MARK_BETWEEN] = "\n", [MARK_SECTION_CLOSE] = ("\n</｜DSML｜" section ">")               \
    }

/* The first whose clues all appear is taken. */
static const Dialect DIALECTS[] = {
    /* gpt-oss */
    {.clues = {"<|channel|>", "<|message|>"},
     .marks = {[MARK_THINK_OPEN] = "<|channel|>analysis<|message|>",
               [MARK_THINK_CLOSE] = "<|end|><|start|>assistant",
               [MARK_TEXT_OPEN] = "<|channel|>final<|message|>",
               [MARK_PREAMBLE_OPEN] = "<|channel|>commentary<|message|>",
               [MARK_LEAD] = "<|end|><|start|>assistant",
               [MARK_ADDRESS] = " to=functions.$<|channel|>commentary json<|message|>",
               [MARK_MESSAGE_START] = "<|start|>",
               [MARK_MESSAGE_BODY] = "<|message|>",
               [MARK_MESSAGE_END] = "<|end|>",
               [MARK_CHANNEL] = "<|channel|>"},
     .single_call = true},
    /* Muse Glimmer */
    {.clues = {"<atem:function_calls>"},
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
    /* DeepSeek-V3.2 */
    {.clues = {"｜DSML｜", "function_calls>"},
     .marks = DSML("function_calls"),
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true},
    /* DeepSeek-V4 */
    {.clues = {"｜DSML｜"},
     .marks = DSML("tool_calls"),
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true,
     .efforts = {[EFFORT_MAX] = "max"}},
    /* DeepSeek-V3 and R1 */
    {.clues = {"<｜tool▁sep｜>", "```json"},
     .marks = {THINK_LINES, [MARK_OPENER] = "<｜tool▁calls▁begin｜>",
               [MARK_HEAD] = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$\n```json\n",
               [MARK_TAIL] = "\n```<｜tool▁call▁end｜>", [MARK_BETWEEN] = "\n",
               [MARK_SECTION_CLOSE] = "<｜tool▁calls▁end｜>"}},
    /* DeepSeek-V3.1 */
    {.clues = {"<｜tool▁sep｜>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<｜tool▁calls▁begin｜>",
               [MARK_HEAD] = "<｜tool▁call▁begin｜>$<｜tool▁sep｜>", [MARK_TAIL] = "<｜tool▁call▁end｜>",
               [MARK_BETWEEN] = "", [MARK_SECTION_CLOSE] = "<｜tool▁calls▁end｜>"}},
    /* Kimi K2 */
    {.clues = {"<|tool_calls_section_begin|>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<|tool_calls_section_begin|>",
               [MARK_HEAD] = "<|tool_call_begin|>functions.$:#<|tool_call_argument_begin|>",
               [MARK_TAIL] = "<|tool_call_end|>", [MARK_BETWEEN] = "",
               [MARK_SECTION_CLOSE] = "<|tool_calls_section_end|>"}},
    /* MiniMax-M2 */
    {.clues = {"<minimax:tool_call>"},
     .marks =
         {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<minimax:tool_call>", [MARK_SECTION_OPEN] = "\n",
          [MARK_HEAD] = "<invoke name=\"$\">\n", [MARK_KEY] = "<parameter name=\"$\">",
          [MARK_VALUE_CLOSE] = "</parameter>\n", [MARK_TAIL] = "</invoke>", [MARK_BETWEEN] = "\n",
          [MARK_SECTION_CLOSE] = "\n</minimax:tool_call>"},
     .arguments = ARGUMENTS_TAGGED,
     .always_leads = true},
    /* Gemma 4 */
    {.clues = {"<|tool_call>"},
     .marks = {[MARK_THINK_OPEN] = "<|channel>thought\n",
               [MARK_THINK_CLOSE] = "\n<channel|>",
               [MARK_OPENER] = "<|tool_call>",
               [MARK_HEAD] = "call:$",
               [MARK_QUOTE] = "<|\"|>",
               [MARK_SECTION_CLOSE] = "<tool_call|>"},
     .arguments = ARGUMENTS_BARE_KEYS,
     .python_scalars = true},
    /* GLM-4.7, GLM-5 and Spark */
    {.clues = {"</arg_key><arg_value>"},
     .marks = {THINK_TAGS, [MARK_OPENER] = "<tool_call>", [MARK_HEAD] = "$",
               [MARK_KEY] = "<arg_key>$</arg_key><arg_value>", [MARK_VALUE_CLOSE] = "</arg_value>",
               [MARK_SECTION_CLOSE] = "</tool_call>"},
     .arguments = ARGUMENTS_TAGGED,
     .efforts = {"high", "high", "high", "max"}},
    /* GLM-4.5 and 4.6 */
    {.clues = {"<arg_key>"},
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
    /* Qwen3-Coder and Qwen3.5 */
    {.clues = {"<tool_call>", "<function="},
     .marks = {THINK_LINES, [MARK_LEAD] = "\n\n", [MARK_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "\n",
               [MARK_HEAD] = "<function=$>\n", [MARK_KEY] = "<parameter=$>\n",
               [MARK_VALUE_CLOSE] = "\n</parameter>\n", [MARK_TAIL] = "</function>",
               [MARK_SECTION_CLOSE] = "\n</tool_call>", [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_TAGGED,
     .python_scalars = true},
    /* Granite 3 */
    {.clues = {"<|tool_call|>"},
     .marks =
         {THINK_TAGS, [MARK_ANSWER_OPEN] = "<response>", [MARK_ANSWER_CLOSE] = "</response>",
          [MARK_OPENER] = "<|tool_call|>", [MARK_OTHER_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "[",
          NAME_AND("arguments"), [MARK_BETWEEN] = ", ", [MARK_SECTION_CLOSE] = "]"},
     .arguments = ARGUMENTS_IN_OBJECT},
    /* Llama 3: a reply that is a call has no opener. */
    {.clues = {"<|start_header_id|>", "\"parameters\""},
     .marks = {THINK_LINES, [MARK_LEAD] = "<|python_tag|>", [MARK_OTHER_OPENER] = "<|python_tag|>",
               NAME_AND("parameters"), [MARK_BETWEEN] = "; "},
     .arguments = ARGUMENTS_IN_OBJECT,
     .single_call = true},
    /* Qwen2.5, Qwen3, and the rest */
    {.marks = {THINK_LINES, [MARK_LEAD] = "\n", [MARK_OPENER] = "<tool_call>", [MARK_SECTION_OPEN] = "\n",
               NAME_AND("arguments"), [MARK_SECTION_CLOSE] = "\n</tool_call>", [MARK_JOIN] = "\n"},
     .arguments = ARGUMENTS_IN_OBJECT},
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

Span dialect_think_end(const Dialect *dialect) {
    Mark mark = dialect_has(dialect, MARK_MESSAGE_END) ? MARK_MESSAGE_END : MARK_THINK_CLOSE;
    return span_trim(dialect_mark(dialect, mark));
}

Status append_control_token(Bytes *out, Span spelling) {
    TRY(bytes_append(out, (Span){&(char){CONTROL_OPEN}, 1}));
    TRY(bytes_append(out, spelling));
    return bytes_append(out, (Span){&(char){CONTROL_CLOSE}, 1});
}

Status append_plain(Bytes *out, Span text, bool spell_control) {
    TRY(bytes_reserve(out, text.length));
    bool hidden = false;
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.data[i];
        if (byte == CONTROL_OPEN || byte == CONTROL_CLOSE)
            hidden = byte == CONTROL_OPEN && !spell_control;
        else if (!hidden)
            out->data[out->length++] = byte;
    }
    return STATUS_OK;
}

static Status spell_mark(Span mark, const Tokenizer *tokenizer, Bytes *out) {
    for (size_t length; mark.length; mark = span_from(mark, length)) {
        int32_t token = tokenizer_match_added(tokenizer, mark.data, mark.length, &length);
        length = max_u64(length, 1);
        Span piece = span_slice(mark, 0, length);
        TRY(tokenizer_is_control(tokenizer, token) ? append_control_token(out, piece)
                                                   : bytes_append(out, piece));
    }
    return bytes_append(out, (Span){"", 1});
}

Status dialect_spell(const Dialect *dialect, const Tokenizer *tokenizer, SpelledDialect *spelled) {
    size_t offsets[MARK_COUNT];
    *spelled = (SpelledDialect){.dialect = *dialect};
    for (int mark = 0; mark < MARK_COUNT; mark++) {
        offsets[mark] = spelled->text.length;
        TRY(spell_mark(dialect_mark(dialect, (Mark)mark), tokenizer, &spelled->text));
    }
    for (int mark = 0; mark < MARK_COUNT; mark++)
        if (dialect->marks[mark])
            spelled->dialect.marks[mark] = spelled->text.data + offsets[mark];
    return STATUS_OK;
}

void spelled_dialect_release(SpelledDialect *spelled) {
    free(spelled->text.data);
}
