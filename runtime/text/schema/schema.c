/* The top of the schema compiler: choices, listed values and arrays, and the dispatch to the other types. */
#include "runtime/text/schema/schema.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/dialect/draft.h"
#include "runtime/text/grammar/characters.h"
#include "runtime/text/schema/compiler.h"

/* These bound the stack, memory and time that a request's schema can take to compile. */
enum { MAX_DEPTH = 128, MAX_VALUES = 20000, MAX_CHOICES = 4096 };

void compiler_require(const SchemaCompiler *compiler, Conjunction *all, const json_t *schema) {
    if (compiler->grammar->status == STATUS_OK)
        grammar_fail(compiler->grammar, conjunction_add(all, schema, &compiler->document));
}

void compiler_leave_to_check(const SchemaCompiler *compiler, const char *keyword) {
    if (json_object_set_new(compiler->rules->unenforced, keyword, json_true()) != 0)
        grammar_fail(compiler->grammar, FAIL_NO_MEMORY());
}

bool compiler_allows_choices(const SchemaCompiler *compiler, size_t count) {
    if (count > MAX_CHOICES && compiler->grammar->status == STATUS_OK)
        compiler->grammar->status =
            FAIL(STATUS_INVALID, "a schema lists more than %d values, choices or properties", MAX_CHOICES);
    return compiler->grammar->status == STATUS_OK;
}

Rule compiler_punctuation(const SchemaCompiler *compiler, const char *text) {
    Rule space = compiler->rules->space;
    Rule rule = rule_word(compiler->grammar, text);
    return strchr("]}", text[0]) ? SEQUENCE(compiler->grammar, space, rule)
                                 : SEQUENCE(compiler->grammar, rule, space);
}

static void spell(const SchemaCompiler *compiler, const json_t *value, Notation notation, Draft *draft) {
    bool is_bare_text = notation == NOTATION_ELEMENT && schema_type_of(value) == TYPE_STRING;
    if (notation == NOTATION_RAW || is_bare_text)
        draft_add_foreign(draft, span_of_json(value));
    else if (notation == NOTATION_BARE_KEYS)
        draft_add_bare_value(draft, compiler->dialect, value);
    else
        draft_add_json(draft, value);
}

Rule compiler_literal(const SchemaCompiler *compiler, const json_t *value, Notation notation) {
    Draft draft = {0};
    spell(compiler, value, notation, &draft);
    Rule rule = grammar_fail(compiler->grammar, draft.status)
                    ? rule_text(compiler->grammar, bytes_span(&draft.text))
                    : RULE_NEVER;
    draft_release(&draft);
    return rule;
}

static Rule compile_item(SchemaCompiler *compiler, const Conjunction *all, size_t index, Notation notation) {
    Conjunction item = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < all->count; i++)
        compiler_require(compiler, &item, schema_item(all->schemas[i], index));
    if (notation == NOTATION_ELEMENT)
        return compile_element(compiler, rule_word(compiler->grammar, ITEM_ELEMENT), item);
    return compile_value(compiler, item, notation);
}

static Rule compile_array(SchemaCompiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    Counts counts = conjunction_counts(all, "minItems", "maxItems");
    uint32_t least = counts.least;
    uint32_t most = counts.most;
    uint32_t listed = 1;
    for (uint32_t i = 0; i < all->count; i++)
        listed = (uint32_t)max_u64(listed, json_array_size(schema_leading_items(all->schemas[i])));
    listed = (uint32_t)min_u64(listed, most);
    if (least > most || !compiler_allows_choices(compiler, listed))
        return RULE_NEVER;
    bool tagged = notation == NOTATION_ELEMENT;
    Rule comma = tagged ? RULE_EMPTY : compiler_punctuation(compiler, ",");
    Rule further = SEQUENCE(grammar, comma, compile_item(compiler, all, listed, notation));
    Rule rest = rule_repeat(grammar, further, least > listed ? least - listed : 0,
                            most == REPEAT_UNBOUNDED ? most : most - listed);
    for (uint32_t index = listed; index-- > 0;) {
        rest =
            SEQUENCE(grammar, index ? comma : RULE_EMPTY, compile_item(compiler, all, index, notation), rest);
        rest = index >= least ? rule_optional(grammar, rest) : rest;
    }
    if (tagged)
        return rest;
    return SEQUENCE(grammar, compiler_punctuation(compiler, "["), rest, compiler_punctuation(compiler, "]"));
}

/* Returns the rule for true, false or null. Python's spelling is allowed too where the template prints values
 * that way, since the model has learnt it. */
static Rule scalar_word(const SchemaCompiler *compiler, const json_t *value, Notation notation) {
    static const char *const words[][2] = {
        [JSON_TRUE] = {"true", "True"}, [JSON_FALSE] = {"false", "False"}, [JSON_NULL] = {"null", "None"}};
    Grammar *grammar = compiler->grammar;
    bool python = notation != NOTATION_JSON && compiler->dialect->python_scalars;
    const char *const *word = words[json_typeof(value)];
    return rule_either(grammar, rule_word(grammar, word[0]),
                       python ? rule_word(grammar, word[1]) : RULE_NEVER);
}

static Rule compile_types(SchemaCompiler *compiler, const Conjunction *all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    unsigned types = all->types;
    Notation inner = notation == NOTATION_IN_TAG ? NOTATION_JSON : notation;
    Rule rules[] = {
        types & TYPE_NULL ? scalar_word(compiler, json_null(), notation) : RULE_NEVER,
        types & TYPE_BOOLEAN ? scalar_word(compiler, json_true(), notation) : RULE_NEVER,
        types & TYPE_BOOLEAN ? scalar_word(compiler, json_false(), notation) : RULE_NEVER,
        types & TYPE_INTEGER ? compile_number(compiler, all) : RULE_NEVER,
        types & TYPE_STRING ? compile_string(compiler, all, notation) : RULE_NEVER,
        types & TYPE_ARRAY ? compile_array(compiler, all, inner) : RULE_NEVER,
        types & TYPE_OBJECT ? compile_object(compiler, all, inner) : RULE_NEVER,
    };
    Rule rule = RULE_NEVER;
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        rule = rule_either(grammar, rules[i], rule);
    return rule;
}

/* Returns whether a value from an "enum" or "const" also fits the other keywords, which can all be checked
 * now because the value is known in full. */
static bool admits(SchemaCompiler *compiler, const Conjunction *all, const json_t *value,
                   const json_t *list) {
    bool admitted = all->types & schema_type_of(value);
    compiler->checker.known_enum = list;
    for (uint32_t i = 0; admitted && i < all->count; i++)
        admitted = schema_accepts(&compiler->checker, all->schemas[i], value);
    /* If the checker ran out of steps, the value is allowed here and left to the final validation. */
    return admitted || (compiler->checker.exhausted && (all->types & schema_type_of(value)));
}

static Rule compile_listed(SchemaCompiler *compiler, const Conjunction *all, const json_t *values,
                           Notation notation) {
    Grammar *grammar = compiler->grammar;
    if (!compiler_allows_choices(compiler, json_array_size(values)))
        return RULE_NEVER;
    Span *texts = calloc(json_array_size(values) + 1, sizeof *texts);
    if (!texts) {
        grammar_fail(grammar, FAIL_NO_MEMORY());
        return RULE_NEVER;
    }
    size_t count = 0;
    Draft draft = {0};
    Rule words = RULE_NEVER;
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        size_t start = draft.text.length;
        if (!admits(compiler, all, value, values))
            continue;
        if (json_is_boolean(value) || json_is_null(value)) {
            words = rule_either(grammar, scalar_word(compiler, value, notation), words);
            continue;
        }
        spell(compiler, value, notation, &draft);
        texts[count++].length = draft.text.length - start;
    }
    /* The draft may move as it grows, so pointers into it are taken only now. */
    size_t at = 0;
    for (size_t i = 0; i < count; i++) {
        texts[i].data = bytes_span(&draft.text).data + at;
        at += texts[i].length;
    }
    Rule rule = grammar_fail(grammar, draft.status) ? rule_any_text(grammar, texts, count) : RULE_NEVER;
    draft_release(&draft);
    free(texts);
    return rule_either(grammar, rule, words);
}

/* Records the keywords that the grammar does not fully enforce. "oneOf" is one, because it is compiled as
 * "anyOf" is. */
static void note_what_is_left(const SchemaCompiler *compiler, const Conjunction *all) {
    static const char *const keywords[] = {"uniqueItems",
                                           "contains",
                                           "minProperties",
                                           "maxProperties",
                                           "patternProperties",
                                           "propertyNames",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "dependencies",
                                           "unevaluatedItems",
                                           "unevaluatedProperties",
                                           "oneOf",
                                           "not",
                                           "if"};
    for (uint32_t i = 0; i < all->count; i++)
        for (size_t k = 0; k < COUNT_OF(keywords); k++)
            if (json_object_get(all->schemas[i], keywords[k]))
                compiler_leave_to_check(compiler, keywords[k]);
}

/* Compiles a conjunction that has no rule yet. */
static Rule compile_new(SchemaCompiler *compiler, Conjunction *all, Notation notation) {
    Rule rule = RULE_NEVER;
    const json_t *branches = conjunction_take_choice(all);
    for (size_t i = 0;
         i < json_array_size(branches) && compiler_allows_choices(compiler, json_array_size(branches)); i++) {
        Conjunction branch = *all;
        compiler_require(compiler, &branch, json_array_get(branches, i));
        rule = rule_either(compiler->grammar, compile_value(compiler, branch, notation), rule);
    }
    if (branches)
        return rule;
    for (uint32_t i = 0; i < all->count; i++) {
        json_t *constant = json_object_get(all->schemas[i], "const");
        json_t *values =
            constant ? json_pack("[O]", constant) : json_incref(json_object_get(all->schemas[i], "enum"));
        if (!values)
            continue;
        rule = notation == NOTATION_TAGGED ? RULE_NEVER : compile_listed(compiler, all, values, notation);
        json_decref(values);
        return rule;
    }
    note_what_is_left(compiler, all);
    return compile_types(compiler, all, notation);
}

Rule compile_value(SchemaCompiler *compiler, Conjunction all, Notation notation) {
    Grammar *grammar = compiler->grammar;
    if (!all.types || grammar->status != STATUS_OK)
        return RULE_NEVER;
    char key[(MAX_CONJUNCTS + 2) * 20];
    int length = sprintf(key, "%d %x %llx", (int)notation, all.types, (unsigned long long)all.chosen);
    for (uint32_t i = 0; i < all.count; i++)
        length += sprintf(key + length, "%p", (const void *)all.schemas[i]);
    if (json_object_get(compiler->known, key))
        return (Rule)json_integer_value(json_object_get(compiler->known, key));
    if (compiler->depth == MAX_DEPTH)
        grammar_fail(grammar,
                     FAIL(STATUS_INVALID, "the schema is too deep: the limit is %d levels", MAX_DEPTH));
    if (json_object_size(compiler->known) == MAX_VALUES)
        grammar_fail(grammar,
                     FAIL(STATUS_INVALID,
                          "the schema is too large: the limit is %d values, with each combination of choices "
                          "counted",
                          MAX_VALUES));
    Rule rule = rule_declare(grammar);
    if (json_object_set_new(compiler->known, key, json_integer(rule)) != 0)
        grammar_fail(grammar, FAIL_NO_MEMORY());
    if (grammar->status != STATUS_OK)
        return RULE_NEVER;
    compiler->depth++;
    rule_define(grammar, rule, compile_new(compiler, &all, notation));
    compiler->depth--;
    return rule;
}

void schema_rules_start(SchemaRules *rules, Grammar *grammar, json_t *unenforced) {
    *rules = (SchemaRules){.grammar = grammar,
                           .unenforced = unenforced,
                           .shared = json_object(),
                           .space = rule_json_space(grammar),
                           .character = rule_json_character(grammar, true)};
}

void schema_rules_release(SchemaRules *rules) {
    json_decref(rules->shared);
}

static Rule compile_document(SchemaCompiler *compiler, const json_t *schema, unsigned types,
                             Notation notation) {
    compiler->grammar = compiler->rules->grammar;
    if (compiler->grammar->status != STATUS_OK)
        return RULE_NEVER;
    compiler->known = json_object();
    compiler->checker.document = &compiler->document;
    grammar_fail(compiler->grammar, schema_document_open(schema, &compiler->document));
    Conjunction all = {.types = types};
    compiler_require(compiler, &all, schema);
    Rule rule = compile_value(compiler, all, notation);
    schema_document_release(&compiler->document);
    json_decref(compiler->known);
    /* After a failure the caller may remove the new rules with grammar_go_back, so none may stay shared. */
    if (compiler->grammar->status != STATUS_OK)
        json_object_clear(compiler->rules->shared);
    return rule;
}

Rule schema_answer_rule(SchemaRules *rules, const json_t *schema) {
    return compile_document(&(SchemaCompiler){.rules = rules}, schema, TYPE_ANY, NOTATION_JSON);
}

Rule schema_arguments_rule(SchemaRules *rules, const json_t *schema, const Dialect *dialect, bool lenient) {
    static const Notation notations[] = {[ARGUMENTS_JSON] = NOTATION_JSON,
                                         [ARGUMENTS_IN_OBJECT] = NOTATION_JSON,
                                         [ARGUMENTS_TAGGED] = NOTATION_TAGGED,
                                         [ARGUMENTS_BARE_KEYS] = NOTATION_BARE_KEYS,
                                         [ARGUMENTS_ELEMENTS] = NOTATION_TAGGED};
    SchemaCompiler compiler = {.rules = rules, .dialect = dialect, .lenient = lenient};
    return compile_document(&compiler, schema, TYPE_OBJECT, notations[dialect->arguments]);
}
