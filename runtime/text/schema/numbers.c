/* Compiles a number's schema. Its bounds and its "multipleOf" become a regular language over its digits. */
#include <math.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/automaton.h"
#include "runtime/text/schema/compiler.h"
#include "runtime/text/schema/decimal.h"

/* A double has at most 17 significant digits. The usual length leaves room for a 256-bit integer. */
enum { SIGNIFICANT_DIGITS = 17, USUAL_LENGTH = 80, MAX_EXPONENT = 30 };

/* This is enough to make a whole number of any "multipleOf" with up to three decimals. */
enum { MAX_STEP_FACTOR = 1000 };

static const char *const KEYWORDS[] = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum",
                                       "multipleOf"};

typedef struct {
    Terms terms;
    Term integers, fractions; /* the texts of each kind that are within the bounds */
    double low, high;         /* inclusive, and rounded */
    uint32_t decimals, length;
} NumberLanguage;

static Term character(Terms *terms, char byte) {
    return term_range(terms, (uint32_t)byte, (uint32_t)byte);
}

static Term digits(Terms *terms, size_t least, size_t most) {
    return term_repeat(terms, term_range(terms, '0', '9'), (uint32_t)least, (uint32_t)most);
}

/* Returns the texts that start with the digits of `text` and go on with `rest`, or whose first differing
 * digit is higher. In the whole part of a number, at least as many digits must follow as do in `text`. */
static Term matching_or_higher(Terms *terms, const char *text, bool whole, Term rest) {
    size_t length = strlen(text);
    for (size_t i = length; i-- > 0;) {
        size_t following = whole ? length - 1 - i : 0;
        Term higher = term_then(terms, term_range(terms, (uint32_t)text[i] + 1, '9'),
                                term_then(terms, digits(terms, following, following), TERM_ANYTHING));
        rest = term_or(terms, higher, term_then(terms, character(terms, text[i]), rest));
    }
    return rest;
}

/* Returns a term that matches a well-formed unsigned number if it is at least the bound's magnitude, or with
 * `exclusive`, above it. */
static Term magnitudes_from(Terms *terms, const Decimal *bound, bool exclusive) {
    Term rest = TERM_ANYTHING;
    if (exclusive)
        rest = term_then(terms, term_repeat(terms, character(terms, '0'), 0, TERM_UNBOUNDED),
                         term_then(terms, term_range(terms, '1', '9'), TERM_ANYTHING));
    if (exclusive || bound->fraction[0])
        rest =
            term_then(terms, character(terms, '.'), matching_or_higher(terms, bound->fraction, false, rest));
    size_t longer = strlen(bound->whole) + 1;
    return term_or(terms, term_then(terms, digits(terms, longer, longer), TERM_ANYTHING),
                   matching_or_higher(terms, bound->whole, true, rest));
}

static Term numbers_from(Terms *terms, const Decimal *bound, bool exclusive) {
    if (!bound->negative)
        return magnitudes_from(terms, bound, exclusive);
    Term negative =
        term_then(terms, character(terms, '-'), term_not(terms, magnitudes_from(terms, bound, !exclusive)));
    return term_or(terms, negative, term_then(terms, digits(terms, 1, 1), TERM_ANYTHING));
}

static Term within(Terms *terms, const Decimal *bound, bool upper, bool exclusive) {
    return upper ? term_not(terms, numbers_from(terms, bound, !exclusive))
                 : numbers_from(terms, bound, exclusive);
}

static void add_bound(NumberLanguage *language, const json_t *stated, bool upper, bool exclusive) {
    Terms *terms = &language->terms;
    Decimal bound;
    if (!decimal_of_json(stated, &bound))
        return;
    language->integers = term_and(terms, language->integers, within(terms, &bound, upper, exclusive));
    language->length = max_u64(language->length, strlen(bound.whole) + USUAL_LENGTH / 2);
    language->decimals = max_u64(language->decimals, strspn(bound.fraction, "0") + SIGNIFICANT_DIGITS);
    /* A reader rounds a fraction to a double, which must not land on an exclusive bound. */
    double rounded = json_number_value(stated);
    if (!json_is_number(stated))
        rounded = copysign(strtod(bound.whole, NULL), bound.negative ? -1 : 1);
    if (exclusive)
        rounded = nextafter(rounded, upper ? -INFINITY : INFINITY);
    if (isfinite(rounded))
        decimal_of_double(rounded, &bound);
    language->fractions = term_and(terms, language->fractions, within(terms, &bound, upper, false));
    if (upper)
        language->high = fmin(language->high, rounded);
    else
        language->low = fmax(language->low, rounded);
}

/* Returns the numbers of one sign in the form 2.5e-7. An exponent is allowed only if every number that has it
 * is within the bounds. */
static Term with_exponent(NumberLanguage *language, int sign) {
    Terms *terms = &language->terms;
    Term exponents = TERM_NOTHING;
    for (int exponent = -MAX_EXPONENT; exponent <= MAX_EXPONENT; exponent++) {
        double near = sign * pow(10, exponent);
        if (fmin(near, 10 * near) < language->low || fmax(near, 10 * near) > language->high)
            continue;
        char text[8];
        snprintf(text, sizeof text, "%d", abs(exponent));
        Term lead = exponent < 0 ? character(terms, '-') : term_optional(terms, character(terms, '+'));
        lead = term_then(terms, lead, term_optional(terms, character(terms, '0')));
        exponents = term_or(terms, term_then(terms, lead, term_text(terms, span_of(text))), exponents);
    }
    Term fraction = term_then(terms, character(terms, '.'), digits(terms, 1, SIGNIFICANT_DIGITS));
    Term mantissa = term_then(terms, term_range(terms, '1', '9'), term_optional(terms, fraction));
    Term letter = term_or(terms, character(terms, 'e'), character(terms, 'E'));
    return term_then(terms, sign < 0 ? character(terms, '-') : TERM_EMPTY,
                     term_then(terms, mantissa, term_then(terms, letter, exponents)));
}

static Term all_numbers(NumberLanguage *language, bool fractions) {
    Terms *terms = &language->terms;
    Term zero = character(terms, '0');
    Term minus = character(terms, '-');
    Term whole =
        term_or(terms, zero, term_then(terms, term_range(terms, '1', '9'), digits(terms, 0, TERM_UNBOUNDED)));
    whole = term_then(terms, term_optional(terms, minus), whole);
    Term numbers = term_and(terms, whole, language->integers);
    if (fractions) {
        Term decimals = term_then(terms, character(terms, '.'), digits(terms, 1, language->decimals));
        numbers =
            term_or(terms, numbers, term_and(terms, term_then(terms, whole, decimals), language->fractions));
        numbers =
            term_or(terms, numbers, term_or(terms, with_exponent(language, 1), with_exponent(language, -1)));
    }
    /* Zero with a minus would be taken for less than zero. */
    Term only_zeros = term_repeat(terms, term_or(terms, zero, character(terms, '.')), 1, TERM_UNBOUNDED);
    return term_and(terms, numbers, term_not(terms, term_then(terms, minus, only_zeros)));
}

/* Returns the least whole number that is a multiple of `step`, such as 3 for 1.5, or 0 if that is too
 * large. */
static uint32_t whole_step(double step) {
    Decimal given;
    Decimal whole;
    decimal_of_double(step, &given);
    for (uint32_t factor = 1; factor <= MAX_STEP_FACTOR; factor++) {
        double candidate = round(step * factor);
        if (candidate < 1 || candidate > UINT32_MAX)
            continue;
        decimal_of_double(candidate, &whole);
        if (decimal_is_multiple(&whole, &given))
            return (uint32_t)candidate;
    }
    return 0;
}

/* Builds the automaton for a number, and returns false if it is too large. Without `with_steps`, "multipleOf"
 * is left to the final validation. */
static bool try_number(SchemaCompiler *compiler, const Conjunction *all, bool with_steps, Rule *rule) {
    NumberLanguage language = {.integers = TERM_ANYTHING,
                               .fractions = TERM_ANYTHING,
                               .low = -INFINITY,
                               .high = INFINITY,
                               .decimals = SIGNIFICANT_DIGITS,
                               .length = USUAL_LENGTH};
    Terms *terms = &language.terms;
    terms_start(terms);
    bool fractions = all->types & TYPE_FRACTION;
    for (uint32_t i = 0; i < all->count; i++) {
        for (int upper = 0; upper < 2; upper++)
            for (int exclusive = 0; exclusive < 2; exclusive++)
                add_bound(&language, schema_bound(all->schemas[i], upper, exclusive), upper, exclusive);
        double step = schema_count(all->schemas[i], "multipleOf", 0);
        if (step <= 0)
            continue;
        fractions &= step != floor(step);
        uint32_t whole = with_steps && isfinite(step) ? whole_step(step) : 0;
        if (whole > 1)
            language.integers = term_and(terms, language.integers,
                                         term_then(terms, term_optional(terms, character(terms, '-')),
                                                   term_multiple_of(terms, whole)));
        if (whole == 0 || fractions)
            compiler_leave_to_check(compiler, "multipleOf");
    }
    TextRules text = {.most = language.length + language.decimals - SIGNIFICANT_DIGITS};
    bool fits = automaton_rule(compiler->grammar, terms, all_numbers(&language, fractions), text, rule);
    terms_release(terms);
    return fits;
}

/* Returns a key that is equal for numbers with the same bounds, so that they can share a rule. That is
 * common: zod gives every integer the bounds of JavaScript's safe range. The caller frees the key. */
static char *describe(const Conjunction *all) {
    json_t *parts = json_pack("[b]", all->types & TYPE_FRACTION);
    for (uint32_t i = 0; i < all->count; i++) {
        for (size_t k = 0; k < COUNT_OF(KEYWORDS); k++) {
            json_t *stated = json_object_get(all->schemas[i], KEYWORDS[k]);
            if (stated)
                json_array_append_new(parts, json_pack("[i, i, O]", (int)i, (int)k, stated));
        }
    }
    char *description = json_dumps(parts, JSON_COMPACT);
    json_decref(parts);
    return description;
}

Rule compile_number(SchemaCompiler *compiler, const Conjunction *all) {
    char *description = describe(all);
    const json_t *known = json_object_get(compiler->rules->shared, description);
    Rule rule = (Rule)json_integer_value(known);
    if (!known && !try_number(compiler, all, true, &rule) && !try_number(compiler, all, false, &rule))
        grammar_fail(
            compiler->grammar,
            FAIL(STATUS_INVALID,
                 "the schema is too large: the bounds of a number may take %d states, and all numbers and "
                 "patterns together half a second",
                 MAX_AUTOMATON_STATES));
    json_object_set_new(compiler->rules->shared, description, json_integer(rule));
    free(description);
    return rule;
}
