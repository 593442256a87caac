#include "formats/grammar/schema.h"

#include <math.h>
#include <stdlib.h>

#include "formats/conversation/draft.h"
#include "formats/grammar/conjunction.h"
#include "formats/grammar/scalars.h"
#include "io/basics.h"

enum { MAX_DEPTH = 128, MAX_VALUES = 20000, MAX_CHOICES = 4096, MAX_BARE_KEY = 64 };

typedef enum {
    NOTATION_JSON,
    NOTATION_BARE_KEYS,
    NOTATION_TAGGED, /* an object whose members are tags */
    NOTATION_RAW,    /* a string in such a tag */
} Notation;

typedef struct {
    Grammar *grammar;
    const Dialect *dialect;
    SchemaDocument document;
    json_t *known; /* rules by what they were made from, which is how a schema can refer to itself */
    int depth;
    Rule space, character;
} Compiler;

static Rule compile_value(Compiler *compiler, Conjunction all, Notation notation);

static bool check(const Compiler *compiler, Status status) {
    if (compiler->grammar->status == STATUS_OK)
        compiler->grammar->status = status;
    return compiler->grammar->status == STATUS_OK;
}

static void require(const Compiler *compiler, Conjunction *all, const json_t *schema) {
    if (check(compiler, STATUS_OK))
        check(compiler, conjunction_add(all, schema, &compiler->document));
}

static bool check_choices(const Compiler *compiler, size_t count) {
    return check(
        compiler,
        count <= MAX_CHOICES
            ? STATUS_OK
            : FAIL(STATUS_INVALID, "a schema lists more than %d values, choices or properties", MAX_CHOICES));
}

static uint32_t count_of(double bound) {
    return (uint32_t)fmin(fmax(bound, 0), REPEAT_UNBOUNDED);
}

static Rule punctuation(const Compiler *compiler, Notation notation, const char *text) {
    Rule space = notation == NOTATION_JSON ? compiler->space : RULE_EMPTY,
         rule = rule_word(compiler->grammar, text);
    return strchr("]}", text[0]) ? SEQUENCE(compiler->grammar, space, rule)
                                 : SEQUENCE(compiler->grammar, rule, space);
}

static void spell(const Compiler *compiler, const json_t *value, Notation notation, Draft *draft) {
    if (notation == NOTATION_RAW)
        draft_add_foreign(draft, span_of_json(value));
    else if (notation == NOTATION_BARE_KEYS)
        draft_add_bare_value(draft, compiler->dialect, value);
    else
        draft_add_json(draft, value);
}

static Rule literal(const Compiler *compiler, const json_t *value, Notation notation) {
    Draft draft = {0};
    spell(compiler, value, notation, &draft);
    Rule rule =
        check(compiler, draft.status) ? rule_text(compiler->grammar, bytes_span(&draft.text)) : RULE_NEVER;
    draft_release(&draft);
    return rule;
}

static Rule compile_string(const Compiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    Bounds length = conjunction_count_bounds(all, "minLength", "maxLength");
    uint32_t least = count_of(length.low), most = count_of(length.high);
    if (notation == NOTATION_JSON) {
        Rule quote = rule_word(grammar, "\"");
        return SEQUENCE(grammar, quote, rule_repeat(grammar, compiler->character, least, most), quote);
    }
    Span close =
        span_trim(dialect_mark(compiler->dialect, notation == NOTATION_RAW ? MARK_VALUE_CLOSE : MARK_QUOTE));
    Rule quote = notation == NOTATION_RAW ? RULE_EMPTY : rule_text(grammar, close);
    /* Every closing mark starts with '<', so a string that is counted simply has none. */
    Rule text = least == 0 && most == REPEAT_UNBOUNDED
                    ? rule_until(grammar, close)
                    : rule_repeat(grammar, rule_character(grammar, '\t', "<"), least, most);
    return SEQUENCE(grammar, quote, text, quote);
}

static Rule compile_item(Compiler *compiler, const Conjunction *all, size_t index, Notation notation) {
    Conjunction item = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < all->count; i++)
        require(compiler, &item, schema_item(all->schemas[i], index));
    return compile_value(compiler, item, notation);
}

static Rule compile_array(Compiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    Bounds count = conjunction_count_bounds(all, "minItems", "maxItems");
    uint32_t least = count_of(count.low), most = count_of(count.high), listed = 1;
    for (uint32_t i = 0; i < all->count; i++)
        listed = (uint32_t)max_u64(listed, json_array_size(schema_leading_items(all->schemas[i])));
    listed = (uint32_t)min_u64(listed, most);
    if (least > most || !check_choices(compiler, listed))
        return RULE_NEVER;
    Rule comma = punctuation(compiler, notation, ",");
    Rule further = SEQUENCE(grammar, comma, compile_item(compiler, all, listed, notation));
    Rule rest = rule_repeat(grammar, further, least > listed ? least - listed : 0,
                            most == REPEAT_UNBOUNDED ? most : most - listed);
    for (uint32_t index = listed; index-- > 0;) {
        rest =
            SEQUENCE(grammar, index ? comma : RULE_EMPTY, compile_item(compiler, all, index, notation), rest);
        rest = index >= least ? rule_optional(grammar, rest) : rest;
    }
    return SEQUENCE(grammar, punctuation(compiler, notation, "["), rest,
                    punctuation(compiler, notation, "]"));
}

static Rule compile_tag(Compiler *compiler, Conjunction property, const char *name, bool is_string) {
    Grammar *grammar = compiler->grammar;
    property.types &= is_string ? TYPE_STRING : TYPE_ANY - TYPE_STRING;
    if (!property.types)
        return RULE_NEVER;
    return SEQUENCE(grammar,
                    rule_mark(grammar, dialect_mark(compiler->dialect, MARK_KEY), span_of(name), is_string),
                    compile_value(compiler, property, is_string ? NOTATION_RAW : NOTATION_JSON),
                    rule_text(grammar, dialect_mark(compiler->dialect, MARK_VALUE_CLOSE)));
}

static Rule compile_key(const Compiler *compiler, const char *name, Notation notation) {
    Grammar *grammar = compiler->grammar;
    if (!name && notation == NOTATION_BARE_KEYS) {
        Rule letter = rule_either(grammar, rule_range(grammar, 'a', 'z'), rule_range(grammar, 'A', 'Z'));
        return rule_repeat(grammar, rule_either(grammar, letter, rule_any_of(grammar, "0123456789_-")), 1,
                           MAX_BARE_KEY);
    }
    if (!name) {
        Rule quote = rule_word(grammar, "\"");
        return SEQUENCE(grammar, quote,
                        rule_repeat(grammar, rule_json_character(grammar, false), 0, REPEAT_UNBOUNDED),
                        quote);
    }
    json_t *key = json_string(name);
    Rule rule =
        key ? literal(compiler, key, notation == NOTATION_JSON ? NOTATION_JSON : NOTATION_RAW) : RULE_NEVER;
    json_decref(key);
    return rule;
}

/* A NULL name stands for any property that is not named. */
static Rule compile_member(Compiler *compiler, const Conjunction *all, const char *name, Notation notation) {
    Conjunction property = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < all->count; i++)
        require(compiler, &property, schema_property(all->schemas[i], name));
    if (notation == NOTATION_TAGGED)
        return name ? rule_either(compiler->grammar, compile_tag(compiler, property, name, true),
                                  compile_tag(compiler, property, name, false))
                    : RULE_NEVER;
    return SEQUENCE(compiler->grammar, compile_key(compiler, name, notation),
                    punctuation(compiler, notation, ":"), compile_value(compiler, property, notation));
}

/* An object of the names in order, each true if it is required. */
static json_t *property_names(const Conjunction *all) {
    json_t *names = json_object(), *schema;
    const char *name;
    for (uint32_t i = 0; i < all->count; i++) {
        json_t *properties = json_object_get(all->schemas[i], "properties");
        json_object_foreach(properties, name, schema) {
            json_object_set_new(names, name, json_false());
        }
    }
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *required = json_object_get(all->schemas[i], "required");
        for (size_t j = 0; j < json_array_size(required); j++)
            json_object_set_new(names, json_string_value(json_array_get(required, j)), json_true());
    }
    return names;
}

/* Two chains are built from the last property back: one for before any member has been written, and one for
 * after, when a comma is due. */
static Rule compile_members(Compiler *compiler, const Conjunction *all, json_t *names, Rule comma,
                            Notation notation) {
    Grammar *grammar = compiler->grammar;
    size_t count = 0;
    const char *name, **ordered = malloc(json_object_size(names) * sizeof *ordered);
    json_t *required;
    if (!ordered) {
        check(compiler, FAIL_NO_MEMORY());
        return RULE_NEVER;
    }
    json_object_foreach(names, name, required) {
        ordered[count++] = name;
    }
    Rule before = RULE_EMPTY, after = RULE_EMPTY;
    while (count-- > 0) {
        Rule onward = SEQUENCE(grammar, compile_member(compiler, all, ordered[count], notation), after);
        bool optional = json_is_false(json_object_get(names, ordered[count]));
        before = rule_either(grammar, onward, optional ? before : RULE_NEVER);
        after = rule_either(grammar, SEQUENCE(grammar, comma, onward), optional ? after : RULE_NEVER);
    }
    free(ordered);
    return before;
}

static Rule compile_object(Compiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    json_t *names = property_names(all);
    Rule comma = notation == NOTATION_TAGGED ? RULE_EMPTY : punctuation(compiler, notation, ","),
         members = RULE_NEVER;
    if (json_object_size(names) && check_choices(compiler, json_object_size(names))) {
        members = compile_members(compiler, all, names, comma, notation);
    } else if (check(compiler, names ? STATUS_OK : FAIL_NO_MEMORY())) {
        Rule member = compile_member(compiler, all, NULL, notation);
        members = rule_optional(
            grammar, SEQUENCE(grammar, member,
                              rule_repeat(grammar, SEQUENCE(grammar, comma, member), 0, REPEAT_UNBOUNDED)));
    }
    json_decref(names);
    if (notation == NOTATION_TAGGED)
        return members;
    return SEQUENCE(grammar, punctuation(compiler, notation, "{"), members,
                    punctuation(compiler, notation, "}"));
}

static Rule compile_types(Compiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    Bounds bounds = conjunction_number_bounds(all);
    unsigned types = all->types;
    Rule rules[] = {
        types & TYPE_NULL ? rule_word(grammar, "null") : RULE_NEVER,
        types & TYPE_BOOLEAN ? rule_either(grammar, rule_word(grammar, "true"), rule_word(grammar, "false"))
                             : RULE_NEVER,
        types & TYPE_INTEGER ? rule_number(grammar, bounds.low, bounds.high, types & TYPE_FRACTION)
                             : RULE_NEVER,
        types & TYPE_STRING ? compile_string(compiler, all, notation) : RULE_NEVER,
        types & TYPE_ARRAY ? compile_array(compiler, all, notation) : RULE_NEVER,
        types & TYPE_OBJECT ? compile_object(compiler, all, notation) : RULE_NEVER,
    };
    Rule rule = RULE_NEVER;
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        rule = rule_either(grammar, rules[i], rule);
    return rule;
}

static bool admits(const Compiler *compiler, const Conjunction *all, const json_t *value,
                   const json_t *from) {
    return conjunction_admits(all, value, from) &&
           check(compiler, conjunction_note_unchecked(all, value, &compiler->document));
}

static Rule compile_enum(const Compiler *compiler, const Conjunction *all, const json_t *values,
                         Notation notation) {
    size_t count = 0;
    Draft draft = {0};
    Span *texts = calloc(json_array_size(values) + 1, sizeof *texts);
    bool usable = check(compiler, texts ? STATUS_OK : FAIL_NO_MEMORY()) &&
                  check_choices(compiler, json_array_size(values));
    for (size_t i = 0; texts && usable && i < json_array_size(values); i++) {
        size_t start = draft.text.length;
        if (!admits(compiler, all, json_array_get(values, i), values))
            continue;
        spell(compiler, json_array_get(values, i), notation, &draft);
        texts[count++].length = draft.text.length - start;
    }
    for (size_t i = 0, at = 0; i < count; at += texts[i++].length)
        texts[i].data = bytes_span(&draft.text).data + at;
    Rule rule = check(compiler, draft.status) ? rule_any_text(compiler->grammar, texts, count) : RULE_NEVER;
    draft_release(&draft);
    free(texts);
    return rule;
}

static Rule compile_new(Compiler *compiler, Conjunction *all, Notation notation) {
    Rule rule = RULE_NEVER;
    const json_t *branches = conjunction_take_choice(all);
    for (size_t i = 0; i < json_array_size(branches) && check_choices(compiler, json_array_size(branches));
         i++) {
        Conjunction branch = *all;
        require(compiler, &branch, json_array_get(branches, i));
        rule = rule_either(compiler->grammar, compile_value(compiler, branch, notation), rule);
    }
    if (branches)
        return rule;
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *constant = json_object_get(all->schemas[i], "const"),
                     *values = json_object_get(all->schemas[i], "enum");
        if ((constant || values) && notation == NOTATION_TAGGED)
            return RULE_NEVER;
        if (constant)
            return admits(compiler, all, constant, NULL) ? literal(compiler, constant, notation) : RULE_NEVER;
        if (values)
            return compile_enum(compiler, all, values, notation);
    }
    return compile_types(compiler, all, notation);
}

static Rule compile_value(Compiler *compiler, Conjunction all, Notation notation) {
    if (!all.types || !check(compiler, STATUS_OK))
        return RULE_NEVER;
    char key[(MAX_CONJUNCTS + 2) * 20];
    int length = sprintf(key, "%d %x %llx", (int)notation, all.types, (unsigned long long)all.chosen);
    for (uint32_t i = 0; i < all.count; i++)
        length += sprintf(key + length, "%p", (const void *)all.schemas[i]);
    if (json_object_get(compiler->known, key))
        return (Rule)json_integer_value(json_object_get(compiler->known, key));
    if (compiler->depth == MAX_DEPTH || json_object_size(compiler->known) == MAX_VALUES)
        check(compiler, FAIL(STATUS_INVALID, "the schema is too deep or too large to enforce"));
    Rule rule = rule_declare(compiler->grammar);
    if (!check(compiler, json_object_set_new(compiler->known, key, json_integer(rule)) == 0
                             ? STATUS_OK
                             : FAIL_NO_MEMORY()))
        return RULE_NEVER;
    compiler->depth++;
    rule_define(compiler->grammar, rule, compile_new(compiler, &all, notation));
    compiler->depth--;
    return rule;
}

Rule schema_rule(Grammar *grammar, const json_t *schema, const Dialect *dialect, json_t *unenforced) {
    Compiler compiler = {.grammar = grammar,
                         .dialect = dialect,
                         .document = {schema, unenforced},
                         .known = json_object(),
                         .space = rule_json_space(grammar),
                         .character = rule_json_character(grammar, true)};
    Conjunction all = {.types = dialect ? TYPE_OBJECT : TYPE_ANY};
    ArgumentStyle style = dialect ? dialect->arguments : ARGUMENTS_JSON;
    require(&compiler, &all, schema);
    Rule rule = compile_value(&compiler, all,
                              style == ARGUMENTS_TAGGED      ? NOTATION_TAGGED
                              : style == ARGUMENTS_BARE_KEYS ? NOTATION_BARE_KEYS
                                                             : NOTATION_JSON);
    json_decref(compiler.known);
    return rule;
}
