/* Python's values, as far as templates see them, and the run that owns them.
 *
 * Everything that compiling or rendering allocates lies in the run's arena. So an error has nothing to
 * clean up on its way out, and run_fail jumps straight back to run_guarded. */
#ifndef RUNTIME_TEXT_JINJA_VALUE_H
#define RUNTIME_TEXT_JINJA_VALUE_H

#include <setjmp.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/text/jinja/jinja.h"

/* run.c */

typedef struct ArenaBlock ArenaBlock;

typedef struct {
    ArenaBlock *blocks;
    char *spare;
    size_t spare_size, memory;
    uint64_t steps;
    int depth, line;
    json_t *parsed; /* held while it is being converted */
    Status status;
    jmp_buf exit;
    int64_t now; /* for strftime_now; 0 asks the clock */
} JinjaRun;

/* Calls `work`, and returns the status that it gave to run_fail, or else STATUS_OK. */
Status run_guarded(JinjaRun *run, void (*work)(JinjaRun *run, void *job), void *job);
void run_release(JinjaRun *run);
_Noreturn void run_fail(JinjaRun *run, Status status, const char *format, ...) PRINTF_LIKE(3);
/* Returns zeroed memory that lasts until run_release. */
void *run_allocate(JinjaRun *run, size_t size);
/* A step is about the work of evaluating one node. These say roughly how much other work counts as one. They
 * decide only how soon a runaway template is stopped. */
enum {
    STEP_BYTES = 4, /* decoded as UTF-8 */
    SEARCHED_BYTES_PER_STEP = 16,
    COMPARED_BYTES_PER_STEP = 64,
    MOVED_ITEMS_PER_STEP = 4,
    SEARCHED_ITEMS_PER_STEP = 8,
};
/* Counts work, and fails the run once it exceeds JINJA_MAX_STEPS. */
void run_charge(JinjaRun *run, uint64_t steps);
/* Every recursive function calls these two, so that deep nesting is an error and not a stack overflow. */
void run_enter(JinjaRun *run);
void run_leave(JinjaRun *run);

/* text.c */

/* A view of a string. A byte is foreign if it came from untrusted input, such as a message. The tokenizer
 * forms no control token from such bytes, so every operation on strings must carry the flags along. */
typedef struct {
    const char *data;
    const uint8_t *foreign; /* a flag for each byte; if NULL, all_foreign applies to every byte */
    uint32_t length;
    bool all_foreign;
    bool markup; /* marked by |safe: a plain string that is added to it gets HTML escapes */
} Text;

/* The arguments for "%.*s". A long text is cut so that the message fits in run_fail's buffer. */
#define TEXT_ARGS(text) (int)min_u64((text).length, 600), (text).data

typedef struct {
    JinjaRun *run;
    char *data;
    uint8_t *foreign;
    size_t length, capacity;
} StringBuilder;

static inline Text text_of(const char *string) {
    return (Text){.data = string, .length = (uint32_t)strlen(string)};
}

static inline bool text_equal(Text a, Text b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

static inline bool text_is(Text text, const char *string) {
    return text_equal(text, text_of(string));
}

static inline bool text_is_foreign(Text text, size_t at) {
    return text.foreign ? text.foreign[at] : text.all_foreign;
}

static inline bool text_any_foreign(Text text) {
    return text.foreign ? memchr(text.foreign, 1, text.length) != NULL : text.all_foreign;
}

enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };
typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITAL, CASE_TITLE, CASE_TITLE_WORDS } LetterCase;

Text text_slice(Text text, size_t start, size_t end);
/* Returns a NUL-terminated copy that belongs to the run. */
Text text_copy(JinjaRun *run, Text text);
bool text_has_at(Text text, size_t at, Text part);
/* Returns the offset of the first `part` from `from` on, or -1. */
int64_t text_find(JinjaRun *run, Text text, Text part, size_t from);
/* Decodes the character at `at` and gives the offset of the next. A stray byte counts as U+FFFD. */
size_t text_next(Text text, size_t at, int32_t *code);
size_t text_characters(JinjaRun *run, Text text);
/* Returns the offset of the character with this index, or the length. */
size_t text_offset(JinjaRun *run, Text text, size_t index);
bool is_python_space(int32_t code);
/* Strips white space if `set` is NULL. */
Text text_strip(JinjaRun *run, Text text, const Text *set, int sides);
Text text_recase(JinjaRun *run, Text text, LetterCase style);
/* Replaces the first `count` occurrences of `old`, or all of them if `count` is negative. */
Text text_replace(JinjaRun *run, Text text, Text old, Text replacement, int64_t count);
Text text_escape_html(JinjaRun *run, Text text);

void builder_reserve(StringBuilder *builder, size_t extra);
void builder_add(StringBuilder *builder, Text text);
void builder_add_string(StringBuilder *builder, const char *string, bool foreign);
void builder_add_code(StringBuilder *builder, int32_t code, bool foreign);
void builder_repeat(StringBuilder *builder, Text text, int64_t count);
Text builder_text(const StringBuilder *builder);

/* value.c */

typedef enum {
    VALUE_UNDEFINED, /* text is the name that was not found */
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_GENERATOR, /* a list that, as in Python, is true even when empty */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} ValueKind;

typedef struct Value Value;
typedef struct JinjaCall JinjaCall;
typedef Value Function(JinjaRun *run, const JinjaCall *call);

typedef struct {
    const char *name;
    Function *function;
    int variant; /* tells apart the names that share a function */
} Builtin;

/* A dict or namespace is a list of keys and values in turn. */
typedef struct {
    Value *items;
    size_t count, capacity;
} List;

/* The state behind the `loop` variable of a for loop. */
typedef struct {
    const List *items;
    size_t index;
} Loop;

struct Value {
    ValueKind kind;
    union {
        Text text;
        int64_t integer; /* a boolean too */
        double real;
        List *list;
        const Loop *loop;
        struct {
            const struct Node *node;
            struct Scope *scope;
        } macro;
        struct {
            const Builtin *builtin;
            const Value *self; /* NULL unless it is a method */
        } function;
    };
};

#define NONE ((Value){.kind = VALUE_NONE})
#define UNDEFINED undefined_value(text_of("the value"))

static inline Value undefined_value(Text name) {
    return (Value){.kind = VALUE_UNDEFINED, .text = name};
}

static inline Value boolean_value(bool truth) {
    return (Value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline Value integer_value(int64_t integer) {
    return (Value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline Value float_value(double real) {
    return (Value){.kind = VALUE_FLOAT, .real = real};
}

static inline Value text_value(Text text) {
    return (Value){.kind = VALUE_STRING, .text = text};
}

static inline Value string_value(const char *string) {
    return text_value(text_of(string));
}

static inline bool is_integral(Value value) {
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}

static inline bool is_number(Value value) {
    return is_integral(value) || value.kind == VALUE_FLOAT;
}

static inline bool is_list(Value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_GENERATOR;
}

static inline bool is_nothing(Value value) {
    return value.kind <= VALUE_NONE;
}

/* Returns an empty list, tuple, generator, dict or namespace. */
Value container_value(JinjaRun *run, ValueKind kind);
Value pair_value(JinjaRun *run, Value first, Value second);
Value list_copy(JinjaRun *run, const List *list, ValueKind kind);
void list_add(JinjaRun *run, List *list, Value item);
void list_extend(JinjaRun *run, List *list, const List *more);
/* Sorts a list of (key, item) pairs stably by key, and replaces each pair with its item. */
void list_sort_keyed(JinjaRun *run, List *pairs, bool reverse);
/* Returns the value under this key, or NULL. */
Value *dict_find(JinjaRun *run, const List *dict, Value key);
void dict_set(JinjaRun *run, List *dict, Value key, Value value);
enum { DICT_KEYS, DICT_VALUES, DICT_ITEMS };
Value dict_list(JinjaRun *run, const List *dict, int part);

/* Fails with "expected <needed>, not <kind>", or for an undefined value with "<name> is undefined". */
_Noreturn void fail_type(JinjaRun *run, const char *needed, Value value);
Text expect_text(JinjaRun *run, Value value);
int64_t expect_integer(JinjaRun *run, Value value);
double expect_number(JinjaRun *run, Value value);

bool value_truth(Value value);
bool value_equal(JinjaRun *run, Value a, Value b);
int value_compare(JinjaRun *run, Value a, Value b);
size_t value_length(JinjaRun *run, Value value);
/* Returns the items that a for loop over the value would see. The result may be the value's own list. */
const List *value_items(JinjaRun *run, Value value);

/* access.c */

Value value_attribute(JinjaRun *run, Value object, Text name);
Value value_subscript(JinjaRun *run, Value object, Value key);
Value value_slice(JinjaRun *run, Value object, Value start, Value stop, Value step);
bool value_contains(JinjaRun *run, Value container, Value item);

/* operators.c */

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCAT,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} Operator;

Value value_operate(JinjaRun *run, Operator op, Value a, Value b);

/* print.c */

/* Python's str() and repr(). */
Text value_text(JinjaRun *run, Value value);
void print_repr(StringBuilder *out, Value value);

/* The arguments of Python's json.dumps. */
typedef struct {
    bool ascii, sort_keys, multiline;
    Text indent, item_separator, key_separator;
} JsonStyle;
void print_json(StringBuilder *out, Value value, const JsonStyle *style, int level);

/* convert.c */

/* Where a JSON value lies among the variables. With no `trust`, every string is foreign. */
typedef struct {
    JinjaTrust *trust;
    const char *variable, *key;
    int depth;
    bool copy; /* the JSON will not outlive the run */
} JsonPlace;
Value value_from_json(JinjaRun *run, const json_t *json, JsonPlace place);
Value value_parse_json(JinjaRun *run, Text text);

/* Built-in functions, methods, filters and tests */

struct JinjaCall {
    Value self; /* what a method, filter or test is applied to */
    int variant;
    List positional, named;
};

/* Returns the argument at this position or with this name (which may be NULL), or else `fallback`. */
Value call_argument(JinjaRun *run, const JinjaCall *call, size_t index, const char *name, Value fallback);
Value builtin_call(JinjaRun *run, const Builtin *builtin, JinjaCall call);
/* Returns the entry with this name, or NULL. A table ends with an entry that has no name. */
const Builtin *builtin_find(const Builtin *table, Text name);
const Builtin *method_find(ValueKind kind, Text name);
const Builtin *filter_find(Text name);
/* These fail if there is no such filter or test. */
Value filter_apply(JinjaRun *run, Text name, JinjaCall call);
bool test_apply(JinjaRun *run, Text name, JinjaCall call);

extern const Builtin GLOBALS[], STRING_METHODS[], SEQUENCE_FILTERS[];

/* format.c */

/* Python's % operator and str.format. */
Text format_percent(JinjaRun *run, Text format, Value arguments);
Value format_braces(JinjaRun *run, const JinjaCall *call);

#endif
