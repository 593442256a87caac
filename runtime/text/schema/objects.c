/* Compiles an object's schema, for members that are written in braces or as a series of tags. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/automaton.h"
#include "runtime/text/grammar/regex.h"
#include "runtime/text/schema/compiler.h"

enum { MAX_BARE_KEY = 64 };

typedef struct {
    SchemaCompiler *compiler;
    const Conjunction *all;
    Notation notation;
    json_t *names; /* the properties' names in order, each mapped to whether it is required */
    Rule comma;
} ObjectRules;

static Rule string_tag(SchemaCompiler *compiler, Conjunction value, Rule key) {
    Grammar *grammar = compiler->grammar;
    Span open = dialect_mark(compiler->dialect, MARK_KEY);
    Span close = dialect_mark(compiler->dialect, MARK_VALUE_CLOSE);
    value.types &= TYPE_STRING;
    Conjunction undecided = value;
    bool is_free = string_is_free(&value) && !conjunction_take_choice(&undecided);
    /* Where a value is on lines of its own, the parser removes one line break from each end. A restricted
     * string must have both, or the parser could remove one that belongs to the value. */
    Rule line = span_ends(open, span_of("\n")) && !is_free ? rule_word(grammar, "\n") : RULE_EMPTY;
    Rule closing = SEQUENCE(grammar, line, rule_text(grammar, span_trim(close)), rule_blanks(grammar));
    if (is_free && compiler->lenient)
        closing = rule_optional(grammar, closing);
    return SEQUENCE(grammar, rule_mark(grammar, span_trim(open), key, true), line,
                    compile_value(compiler, value, NOTATION_RAW), closing);
}

static Rule other_tag(SchemaCompiler *compiler, Conjunction value, Rule key) {
    Grammar *grammar = compiler->grammar;
    value.types &= TYPE_ANY - TYPE_STRING;
    Rule blanks = rule_blanks(grammar);
    return SEQUENCE(grammar,
                    rule_mark(grammar, span_trim(dialect_mark(compiler->dialect, MARK_KEY)), key, false),
                    blanks, compile_value(compiler, value, NOTATION_IN_TAG), blanks,
                    rule_text(grammar, span_trim(dialect_mark(compiler->dialect, MARK_VALUE_CLOSE))), blanks);
}

Rule compile_element(SchemaCompiler *compiler, Rule name, Conjunction value) {
    Grammar *grammar = compiler->grammar;
    return SEQUENCE(grammar, rule_mark(grammar, dialect_mark(compiler->dialect, MARK_KEY), name, false),
                    compile_value(compiler, value, NOTATION_ELEMENT),
                    rule_mark(grammar, dialect_mark(compiler->dialect, MARK_VALUE_CLOSE), name, false),
                    rule_blanks(grammar));
}

static bool has_elements(const SchemaCompiler *compiler) {
    return compiler->dialect && compiler->dialect->arguments == ARGUMENTS_ELEMENTS;
}

static Rule member_rule(const ObjectRules *object, Rule key, Conjunction value) {
    SchemaCompiler *compiler = object->compiler;
    Grammar *grammar = compiler->grammar;
    if (has_elements(compiler))
        return compile_element(compiler, key, value);
    if (object->notation != NOTATION_TAGGED)
        return SEQUENCE(grammar, key, compiler_punctuation(compiler, ":"),
                        compile_value(compiler, value, object->notation));
    return rule_either(grammar, value.types & TYPE_STRING ? string_tag(compiler, value, key) : RULE_NEVER,
                       value.types & ~TYPE_STRING ? other_tag(compiler, value, key) : RULE_NEVER);
}

static Rule named_member(const ObjectRules *object, const char *name) {
    SchemaCompiler *compiler = object->compiler;
    Conjunction value = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < object->all->count; i++) {
        const json_t *schemas[MAX_PROPERTY_SCHEMAS];
        size_t count = schema_for_property(object->all->schemas[i], name, schemas);
        for (size_t k = 0; k < count; k++)
            compiler_require(compiler, &value, schemas[k]);
    }
    json_t *text = json_string(name);
    Notation spelling = object->notation == NOTATION_JSON ? NOTATION_JSON : NOTATION_RAW;
    Rule key = text ? compiler_literal(compiler, text, spelling) : RULE_NEVER;
    json_decref(text);
    return member_rule(object, key, value);
}

/* Returns the term for the keys that "propertyNames" allows, and sets the range of their lengths. */
static Term allowed_names(const ObjectRules *object, Terms *terms, Counts *length) {
    Conjunction names = {.types = TYPE_STRING};
    for (uint32_t i = 0; i < object->all->count; i++)
        compiler_require(object->compiler, &names, json_object_get(object->all->schemas[i], "propertyNames"));
    *length = conjunction_counts(&names, "minLength", "maxLength");
    Term allowed = names.types ? string_term(object->compiler, terms, &names) : TERM_NOTHING;
    for (uint32_t i = 0; i < names.count; i++) {
        const json_t *listed = json_object_get(names.schemas[i], "enum");
        Term any = listed ? TERM_NOTHING : TERM_ANYTHING;
        for (size_t k = 0; k < json_array_size(listed); k++)
            any = term_or(terms, term_text(terms, span_of_json(json_array_get(listed, k))), any);
        allowed = term_and(terms, allowed, any);
    }
    return allowed;
}

/* Returns the rule for a key that the schema does not list. The key matches `pattern` and no other of the
 * "patternProperties", or none of them if `pattern` is NULL. */
static Rule other_key(const ObjectRules *object, const char *pattern) {
    /* Outside JSON, a key cannot hold what would end it, or what a parser would trim from it. */
    static const char bare[] = "(?! )[^\\x00-\\x1f\"':=,<>{}\\[\\]]*[^\\x00- \"':=,<>{}\\[\\]]";
    Grammar *grammar = object->compiler->grammar;
    bool in_json = object->notation == NOTATION_JSON;
    Terms terms;
    terms_start(&terms);
    Counts length;
    Term shape = TERM_NOTHING;
    regex_term(&terms, span_of(in_json ? "[^\\x00]*" : bare), true, &shape);
    Term key = term_and(&terms, shape, allowed_names(object, &terms, &length));
    /* An element whose name began with a slash would look like a closing tag. */
    if (has_elements(object->compiler))
        key = term_and(&terms, key,
                       term_not(&terms, term_then(&terms, term_text(&terms, span_of("/")), TERM_ANYTHING)));
    const char *name;
    json_t *value;
    Term listed = TERM_NOTHING;
    json_object_foreach(object->names, name, value) {
        listed = term_or(&terms, term_text(&terms, span_of(name)), listed);
    }
    key = term_and(&terms, key, term_not(&terms, listed));
    for (uint32_t i = 0; i < object->all->count; i++) {
        json_object_foreach(json_object_get(object->all->schemas[i], "patternProperties"), name, value) {
            Term found;
            if (regex_term(&terms, span_of(name), false, &found))
                key = term_and(&terms, key,
                               pattern && strcmp(name, pattern) == 0 ? found : term_not(&terms, found));
        }
    }
    TextRules text = {.least = length.least,
                      .most = min_u64(length.most, in_json ? REPEAT_UNBOUNDED : MAX_BARE_KEY),
                      .in_json = in_json};
    Rule rule = RULE_NEVER;
    automaton_rule(grammar, &terms, key, text, &rule);
    terms_release(&terms);
    Rule quote = in_json ? rule_word(grammar, "\"") : RULE_EMPTY;
    return SEQUENCE(grammar, quote, rule, quote);
}

static Rule other_member(const ObjectRules *object, const char *pattern) {
    Conjunction value = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < object->all->count; i++) {
        const json_t *schema = object->all->schemas[i];
        const json_t *own = json_object_get(json_object_get(schema, "patternProperties"), pattern);
        compiler_require(object->compiler, &value,
                         own ? own : json_object_get(schema, "additionalProperties"));
    }
    return value.types ? member_rule(object, other_key(object, pattern), value) : RULE_NEVER;
}

/* Returns the rule for a member that the schema does not list. Small models invent properties where they may,
 * so a schema that lists some gets others only if it says so. */
static Rule other_members(const ObjectRules *object) {
    bool is_open = json_object_size(object->names) == 0;
    Rule rule = RULE_NEVER;
    for (uint32_t i = 0; i < object->all->count; i++) {
        is_open |= json_object_get(object->all->schemas[i], "additionalProperties") != NULL;
        const char *pattern;
        json_t *value;
        json_object_foreach(json_object_get(object->all->schemas[i], "patternProperties"), pattern, value) {
            rule = rule_either(object->compiler->grammar, other_member(object, pattern), rule);
        }
    }
    return rule_either(object->compiler->grammar, is_open ? other_member(object, NULL) : RULE_NEVER, rule);
}

static json_t *property_names(const Conjunction *all) {
    json_t *names = json_object();
    json_t *schema;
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

/* Returns the rule for members in the schema's order, with unlisted ones last. Two chains of rules are built
 * from the last property back: `before` applies while no member has been written, and `after` once a comma is
 * due. */
static Rule in_order(const ObjectRules *object, const Transition *members, size_t count, Rule other) {
    Grammar *grammar = object->compiler->grammar;
    Counts others = {.least = 0, .most = REPEAT_UNBOUNDED};
    if (count == 0)
        others = conjunction_counts(object->all, "minProperties", "maxProperties");
    uint32_t most_further = others.most == REPEAT_UNBOUNDED ? others.most : subtract(others.most, 1);
    Rule after = rule_repeat(grammar, SEQUENCE(grammar, object->comma, other), subtract(others.least, 1),
                             most_further);
    Rule before = rule_either(grammar, others.most > 0 ? SEQUENCE(grammar, other, after) : RULE_NEVER,
                              others.least == 0 ? RULE_EMPTY : RULE_NEVER);
    while (count-- > 0) {
        Rule onward = SEQUENCE(grammar, members[count].rule, after);
        before = rule_either(grammar, onward, members[count].required ? RULE_NEVER : before);
        after = rule_either(grammar, SEQUENCE(grammar, object->comma, onward),
                            members[count].required ? RULE_NEVER : after);
    }
    return before;
}

/* Returns the rule for members in any order. The matcher can track only MAX_UNORDERED_MEMBERS of them, so the
 * required ones are tracked first, and optional ones that are left over may repeat. With too many required
 * members, the order is fixed instead. */
static Rule in_any_order(const ObjectRules *object, const Transition *members, size_t count, Rule other) {
    Grammar *grammar = object->compiler->grammar;
    Transition tracked[MAX_UNORDERED_MEMBERS];
    uint32_t tracked_count = 0;
    for (int pass = 0; pass < 2; pass++) {
        bool required = pass == 0;
        for (size_t i = 0; i < count; i++) {
            if (members[i].required != required)
                continue;
            if (tracked_count < MAX_UNORDERED_MEMBERS)
                tracked[tracked_count++] = members[i];
            else if (required)
                return in_order(object, members, count, other);
            else
                other = rule_either(grammar, members[i].rule, other);
        }
    }
    return rule_members(grammar, tracked, tracked_count, object->comma, other);
}

static Rule all_members(const ObjectRules *object) {
    Transition *members = calloc(json_object_size(object->names) + 1, sizeof *members);
    if (!members || !object->names) {
        free(members);
        grammar_fail(object->compiler->grammar, FAIL_NO_MEMORY());
        return RULE_NEVER;
    }
    size_t count = 0;
    const char *name;
    json_t *required;
    json_object_foreach(object->names, name, required) {
        members[count++] =
            (Transition){.rule = named_member(object, name), .required = json_is_true(required)};
    }
    /* A model that had to keep the schema's order would lose the arguments that it meant to write later. */
    bool any_order = object->compiler->dialect && count > 0;
    Rule other = other_members(object);
    Rule rule =
        any_order ? in_any_order(object, members, count, other) : in_order(object, members, count, other);
    free(members);
    return rule;
}

Rule compile_object(SchemaCompiler *compiler, const Conjunction *all, Notation notation) {
    bool tagged = notation == NOTATION_TAGGED || notation == NOTATION_ELEMENT;
    ObjectRules object = {.compiler = compiler,
                          .all = all,
                          .notation = notation,
                          .names = property_names(all),
                          .comma = tagged ? RULE_EMPTY : compiler_punctuation(compiler, ",")};
    Rule members =
        compiler_allows_choices(compiler, json_object_size(object.names)) ? all_members(&object) : RULE_NEVER;
    json_decref(object.names);
    if (tagged)
        return members;
    return SEQUENCE(compiler->grammar, compiler_punctuation(compiler, "{"), members,
                    compiler_punctuation(compiler, "}"));
}
