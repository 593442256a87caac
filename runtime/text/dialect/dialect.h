/* A dialect is how a family of models writes a reply: its thinking, its text and its tool calls. It is
 * described by marks, which are the fixed texts around those parts. One description serves to parse a reply,
 * to write an earlier one into a prompt, and to constrain a new one. */
#ifndef RUNTIME_TEXT_DIALECT_DIALECT_H
#define RUNTIME_TEXT_DIALECT_DIALECT_H

#include "io/base/bytes.h"
#include "runtime/text/jinja/chat_template.h"

/* A reply is   [THINK_OPEN reasoning THINK_CLOSE] [TEXT_OPEN text TEXT_CLOSE] [LEAD calls] REPLY_CLOSE
 * a call is    ADDRESS OPENER SECTION_OPEN HEAD arguments TAIL SECTION_CLOSE
 * and a tagged argument is   KEY value VALUE_CLOSE.
 * In a mark, $ stands for the name of the tool or the argument, # for the call's number in the conversation,
 * ^ for its number in the reply, counted from 1, @ for its id, ? for whether the value is a string, and % for
 * the name of the value's type. */
typedef enum {
    MARK_THINK_OPEN,
    MARK_THINK_CLOSE,
    MARK_TEXT_OPEN,
    MARK_TEXT_CLOSE,  /* where there is one, every reply has both marks, even around no text */
    MARK_ANSWER_OPEN, /* these two go around text that follows thinking */
    MARK_ANSWER_CLOSE,
    MARK_LEAD,
    MARK_ADDRESS,
    MARK_OPENER,
    MARK_OTHER_OPENER, /* a variant of OPENER that models also write */
    MARK_SECTION_OPEN,
    MARK_HEAD,
    MARK_KEY,
    MARK_VALUE_CLOSE,
    MARK_QUOTE,
    MARK_TAIL,
    MARK_BETWEEN, /* from a TAIL to the next HEAD, where calls share a section */
    MARK_SECTION_CLOSE,
    MARK_JOIN,        /* between sections, where each call has its own */
    MARK_REPLY_CLOSE, /* what the model writes before the token that ends its turn */
    /* The next five are for replies that are a series of messages, each with a header. */
    MARK_MESSAGE_START,
    MARK_MESSAGE_BODY,
    MARK_MESSAGE_END,
    MARK_CHANNEL,
    MARK_CONSTRAIN,     /* before the type of a message's body */
    MARK_TURN_END,      /* where the template never writes the token that the model ends with */
    MARK_PREAMBLE_OPEN, /* takes the place of TEXT_OPEN when calls follow */
    MARK_COUNT,
} Mark;

typedef enum {
    ARGUMENTS_JSON,
    ARGUMENTS_IN_OBJECT, /* HEAD to TAIL is one JSON object, whose members may come in any order */
    ARGUMENTS_TAGGED,
    ARGUMENTS_BARE_KEYS, /* like JSON, but with keys unquoted and strings between QUOTEs */
    /* Tagged, and so are an object's members and a list's items. No text holds the start of a KEY. */
    ARGUMENTS_ELEMENTS,
} ArgumentStyle;

/* In ARGUMENTS_ELEMENTS, this is the name of each item of a list. */
#define ITEM_ELEMENT "item"

typedef enum { EFFORT_LOW, EFFORT_MEDIUM, EFFORT_HIGH, EFFORT_MAX, EFFORT_COUNT } Effort;

enum { MAX_RELATIVES = 2 };

typedef struct {
    const char *name;
    const char *clues[2];          /* texts in a chat template's source that identify the dialect */
    const char *marks[MARK_COUNT]; /* NULL is empty, but a BETWEEN that is NULL means unshared sections */
    ArgumentStyle arguments;
    bool always_leads;                 /* LEAD comes even after no text */
    bool single_call;                  /* a turn makes one call at most */
    bool python_scalars;               /* values may be written True, False and None */
    bool cdata;                        /* a tagged string with markup in it goes into <![CDATA[ ]]> */
    bool compact_json;                 /* arguments have no space after a comma or a colon */
    bool always_closes_thinking;       /* a reply without reasoning begins with THINK_CLOSE */
    bool has_thinking_mode;            /* the template's switch is thinking_mode, "enabled" or "disabled" */
    const char *no_effort;             /* the level of effort that turns thinking off, if there is one */
    const char *efforts[EFFORT_COUNT]; /* the template's words, where they are not the usual ones */
    /* The names of dialects in which these models also write calls, such as their family's earlier one. */
    const char *relatives[MAX_RELATIVES];
} Dialect;

/* Returns the dialect of a chat template. For an unknown format it is "hermes": JSON in <tool_call> tags. */
const Dialect *dialect_detect(const ChatTemplate *chat);

/* Returns NULL if no dialect has this name. */
const Dialect *dialect_named(const char *name);

static inline bool is_placeholder(char byte) {
    return byte == '$' || byte == '#' || byte == '^' || byte == '@' || byte == '?' || byte == '%';
}

static inline Span dialect_mark(const Dialect *dialect, Mark mark) {
    return span_of(dialect->marks[mark] ? dialect->marks[mark] : "");
}

static inline bool dialect_has(const Dialect *dialect, Mark mark) {
    return dialect_mark(dialect, mark).length > 0;
}

static inline bool dialect_tags_arguments(const Dialect *dialect) {
    return dialect->arguments == ARGUMENTS_TAGGED || dialect->arguments == ARGUMENTS_ELEMENTS;
}

static inline bool dialect_numbers_calls(const Dialect *dialect) {
    return strstr(dialect_mark(dialect, MARK_HEAD).data, "$:#");
}

/* Returns the part of a mark before its first blank or placeholder. */
Span mark_literal_start(Span mark);
/* Returns the marker that ends thinking, without the white space around it. */
Span dialect_think_end(const Dialect *dialect);

/* Parsers and grammars see a control token as its spelling between these bytes, which UTF-8 never has, so
 * that ordinary text cannot pass for one. */
#define CONTROL_OPEN '\xFF'
#define CONTROL_CLOSE '\xFE'

/* A dialect and then its relatives, with each control token of one vocabulary in their marks put between
 * CONTROL_OPEN and CONTROL_CLOSE. The marks point into `text`. */
typedef struct {
    Dialect each[1 + MAX_RELATIVES];
    size_t count;
    Bytes text;
} SpelledDialect;

Status dialect_spell(const Dialect *dialect, const Tokenizer *tokenizer, SpelledDialect *spelled);
void spelled_dialect_release(SpelledDialect *spelled);
Status append_control_token(Bytes *out, Span spelling);
/* Appends text with its control tokens spelled out, or with them left out. */
Status append_plain(Bytes *out, Span text, bool spell_control);

/* The part of its reply that the model is in when the prompt ends. */
typedef enum {
    OPENING_FREE,     /* it may think */
    OPENING_THINKING, /* inside a thinking block */
    OPENING_ANSWER,   /* after one */
    OPENING_TEXT,     /* just after TEXT_OPEN */
    OPENING_MIDWAY,   /* in the middle of its text */
} Opening;

#endif
