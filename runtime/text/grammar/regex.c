/* Parses regular expressions into terms for grammars, and searches text with PCRE2 for validation. */
#include "runtime/text/grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "io/base/basics.h"

/* The first two bound the recursion over a pattern and its terms. The last bounds PCRE2's time. */
enum { MAX_PATTERN_BYTES = 2048, MAX_GROUP_DEPTH = 64, MAX_COUNT = 65535, MAX_BACKTRACKING = 1 << 20 };

typedef struct {
    Terms *terms;
    Span rest;
    int depth;
    bool failed;
} RegexReader;

static Term fail(RegexReader *reader) {
    reader->failed = true;
    reader->rest.length = 0;
    return TERM_NOTHING;
}

static bool sees(const RegexReader *reader, const char *text) {
    return span_starts(reader->rest, span_of(text));
}

static bool take(RegexReader *reader, const char *text) {
    if (!sees(reader, text))
        return false;
    reader->rest = span_from(reader->rest, strlen(text));
    return true;
}

static uint32_t take_character(RegexReader *reader) {
    int32_t character = 0;
    size_t length = reader->rest.length > 0 ? utf8_first(reader->rest, &character) : 0;
    if (length == 0)
        return fail(reader);
    reader->rest = span_from(reader->rest, length);
    return (uint32_t)character;
}

static uint32_t take_hex(RegexReader *reader, int digits) {
    uint32_t value = 0;
    while (digits-- > 0) {
        uint32_t digit = take_character(reader);
        if (digit > 'f' || !isxdigit((int)digit))
            return fail(reader);
        value = value * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return value;
}

/* `ends` holds the first and the last character of each range. */
static Term set_of(Terms *terms, const uint32_t *ends, size_t count) {
    Term set = TERM_NOTHING;
    for (size_t i = 0; i < count; i += 2)
        set = term_set_union(terms, term_range(terms, ends[i], ends[i + 1]), set);
    return set;
}

/* Returns the set for an escape such as \d, or TERM_NOTHING for another letter. Validators disagree on the
 * spaces beyond ASCII, so neither \s nor \S gets those. */
static Term named_set(Terms *terms, uint32_t letter) {
    static const uint32_t word[] = {'0', '9', 'A', 'Z', '_', '_', 'a', 'z'};
    static const uint32_t space[] = {'\t', '\r', ' ', ' '};
    static const uint32_t any_space[] = {'\t',   '\r',   0x1C,   ' ',    0x85,   0x85,   0xA0,   0xA0,
                                         0x1680, 0x1680, 0x2000, 0x200A, 0x2028, 0x2029, 0x202F, 0x202F,
                                         0x205F, 0x205F, 0x3000, 0x3000, 0xFEFF, 0xFEFF};
    switch (letter) {
    case 'd': return term_range(terms, '0', '9');
    case 'w': return set_of(terms, word, COUNT_OF(word));
    case 's': return set_of(terms, space, COUNT_OF(space));
    case 'D': return term_set_complement(terms, term_range(terms, '0', '9'));
    case 'W': return term_set_complement(terms, set_of(terms, word, COUNT_OF(word)));
    case 'S': return term_set_complement(terms, set_of(terms, any_space, COUNT_OF(any_space)));
    default: return TERM_NOTHING;
    }
}

static uint32_t escaped_character(RegexReader *reader, uint32_t letter) {
    switch (letter) {
    case 't': return '\t';
    case 'n': return '\n';
    case 'v': return '\v';
    case 'f': return '\f';
    case 'r': return '\r';
    case 'x': return take_hex(reader, 2);
    case 'u': return take_hex(reader, 4);
    default: return letter <= 'z' && isalnum((int)letter) ? fail(reader) : letter;
    }
}

/* One character, or an escape that stands for a set of them. */
static Term read_set_member(RegexReader *reader) {
    bool escaped = take(reader, "\\");
    uint32_t character = take_character(reader);
    Term set = escaped ? named_set(reader->terms, character) : TERM_NOTHING;
    if (set != TERM_NOTHING)
        return set;
    if (escaped)
        character = escaped_character(reader, character);
    return term_range(reader->terms, character, character);
}

static bool is_one_character(TermShape set) {
    return set.low == set.high && set.second == TERM_NOTHING;
}

static Term read_class(RegexReader *reader) {
    Terms *terms = reader->terms;
    bool negated = take(reader, "^");
    Term set = TERM_NOTHING;
    /* Dialects read "[]a]" and "[[:alpha:]]" differently, so those are left to PCRE2. */
    if (sees(reader, "]"))
        return fail(reader);
    while (!reader->failed && !take(reader, "]")) {
        Term member = sees(reader, "[:") ? fail(reader) : read_set_member(reader);
        TermShape first = term_node(terms, member).shape;
        if (is_one_character(first) && !sees(reader, "-]") && take(reader, "-")) {
            TermShape last = term_node(terms, read_set_member(reader)).shape;
            bool valid = is_one_character(last) && first.low <= last.low;
            member = valid ? term_range(terms, first.low, last.low) : fail(reader);
        }
        set = term_set_union(terms, member, set);
    }
    return negated ? term_set_complement(terms, set) : set;
}

static Term read_choices(RegexReader *reader);

static Term read_group(RegexReader *reader) {
    Terms *terms = reader->terms;
    bool ahead = take(reader, "?=");
    bool not_ahead = !ahead && take(reader, "?!");
    bool plain = !ahead && !not_ahead && !take(reader, "?:");
    if (plain && !sees(reader, "?<=") && !sees(reader, "?<!") && (take(reader, "?<") || take(reader, "?P<")))
        while (!reader->failed && take_character(reader) != '>')
            continue;
    reader->depth++;
    if (reader->depth > MAX_GROUP_DEPTH)
        return fail(reader);
    Term inner = read_choices(reader);
    reader->depth--;
    if (!take(reader, ")"))
        return fail(reader);
    if (!ahead && !not_ahead)
        return inner;
    Term assertion = term_assertion(terms, KIND_AHEAD, inner);
    return ahead ? assertion : term_not(terms, assertion);
}

static Term read_atom(RegexReader *reader) {
    static const uint32_t line_ends[] = {'\n', '\n', '\r', '\r', 0x2028, 0x2029};
    Terms *terms = reader->terms;
    if (take(reader, "("))
        return read_group(reader);
    if (take(reader, "["))
        return read_class(reader);
    if (take(reader, "."))
        return term_set_complement(terms, set_of(terms, line_ends, COUNT_OF(line_ends)));
    if (take(reader, "^") || take(reader, "\\A"))
        return term_assertion(terms, KIND_AT_START, TERM_NOTHING);
    if (take(reader, "$") || take(reader, "\\Z") || take(reader, "\\z"))
        return term_assertion(terms, KIND_AT_END, TERM_NOTHING);
    if (sees(reader, "*") || sees(reader, "+") || sees(reader, "?") || sees(reader, "{,"))
        return fail(reader);
    return read_set_member(reader);
}

static bool take_count(RegexReader *reader, uint32_t *count) {
    if (reader->rest.length == 0 || !isdigit((unsigned char)reader->rest.data[0]))
        return false;
    *count = 0;
    while (reader->rest.length > 0 && isdigit((unsigned char)reader->rest.data[0])) {
        *count = *count * 10 + take_character(reader) - '0';
        if (*count > MAX_COUNT)
            fail(reader);
    }
    return true;
}

/* Reads {n}, {n,} or {n,m}. Otherwise it consumes nothing, since any other brace is an ordinary character. */
static bool take_counts(RegexReader *reader, uint32_t *least, uint32_t *most) {
    Span before = reader->rest;
    if (take(reader, "{") && take_count(reader, least)) {
        *most = *least;
        if (take(reader, ",") && !take_count(reader, most))
            *most = TERM_UNBOUNDED;
        if (take(reader, "}"))
            return true;
    }
    if (!reader->failed)
        reader->rest = before;
    return false;
}

static Term read_repetition(RegexReader *reader) {
    Term atom = read_atom(reader);
    uint32_t least = 0;
    uint32_t most = TERM_UNBOUNDED;
    if (take(reader, "+"))
        least = 1;
    else if (take(reader, "?"))
        most = 1;
    else if (!take(reader, "*") && !take_counts(reader, &least, &most))
        return atom;
    take(reader, "?"); /* A lazy repetition matches the same texts. */
    if (least == 0 && most == 1)
        return term_optional(reader->terms, atom);
    if (least > most || term_node(reader->terms, atom).asserts)
        return fail(reader);
    return term_repeat(reader->terms, atom, least, most);
}

static Term read_sequence(RegexReader *reader) {
    if (reader->rest.length == 0 || sees(reader, "|") || sees(reader, ")"))
        return TERM_EMPTY;
    Term first = read_repetition(reader);
    return term_then(reader->terms, first, read_sequence(reader));
}

static Term read_choices(RegexReader *reader) {
    Term choices = read_sequence(reader);
    while (take(reader, "|"))
        choices = term_or(reader->terms, read_sequence(reader), choices);
    return choices;
}

/* Returns the term followed by `rest`, with each assertion (^, $ or a look-ahead) turned into a condition on
 * what follows it. `at_start` says whether the term is at the start of the text. */
static Term resolve(Terms *terms, Term term, Term rest, bool at_start) {
    TermNode node = term_node(terms, term);
    TermShape shape = node.shape;
    if (!node.asserts || terms->overflowed)
        return term_then(terms, term, rest);
    switch (shape.kind) {
    case KIND_AT_START: return at_start ? rest : TERM_NOTHING;
    case KIND_AT_END: return term_node(terms, rest).nullable ? TERM_EMPTY : TERM_NOTHING;
    case KIND_AHEAD: return term_and(terms, resolve(terms, shape.first, TERM_ANYTHING, at_start), rest);
    case KIND_NOT:
        return term_and(terms, term_not(terms, resolve(terms, shape.first, TERM_ANYTHING, at_start)), rest);
    case KIND_OR:
        term = resolve(terms, shape.first, rest, at_start);
        return term_or(terms, term, resolve(terms, shape.second, rest, at_start));
    default: break;
    }
    TermKind first_kind = term_node(terms, shape.first).shape.kind;
    bool takes_nothing = first_kind >= KIND_AT_START || first_kind == KIND_NOT;
    return resolve(terms, shape.first, resolve(terms, shape.second, rest, at_start && takes_nothing),
                   at_start);
}

bool regex_term(Terms *terms, Span pattern, bool whole, Term *term) {
    if (pattern.length > MAX_PATTERN_BYTES)
        return false;
    RegexReader reader = {.terms = terms, .rest = pattern};
    Term parsed = read_choices(&reader);
    if (reader.failed || reader.rest.length > 0)
        return false;
    *term = resolve(terms, parsed, whole ? TERM_EMPTY : TERM_ANYTHING, true);
    if (!whole)
        *term = term_or(terms, *term,
                        term_then(terms, TERM_ANYTHING, resolve(terms, parsed, TERM_ANYTHING, false)));
    return true;
}

static pcre2_code *compile(Span pattern, int *error) {
    PCRE2_SIZE offset;
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    /* This gives \u its meaning in ECMAScript. */
    if (context)
        pcre2_set_compile_extra_options(context, PCRE2_EXTRA_ALT_BSUX);
    uint32_t options = PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_NEVER_BACKSLASH_C;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options, error, &offset, context);
    pcre2_compile_context_free(context);
    if (!context || (!code && *error == PCRE2_ERROR_HEAP_FAILED))
        (void)FAIL_NO_MEMORY();
    return code;
}

/* Sets *found to whether the pattern is in the text. Returns false if regex_term does not support the
 * pattern, or the search takes too much work. */
static bool search_by_derivatives(Span pattern, Span text, bool *found) {
    Terms terms;
    Term term = TERM_NOTHING;
    terms_start(&terms);
    bool known = regex_term(&terms, pattern, false, &term);
    for (size_t length; known && text.length > 0; text = span_from(text, max_u64(length, 1))) {
        int32_t character = 0;
        length = utf8_first(text, &character);
        term = term_derivative(&terms, term, (uint32_t)character);
    }
    *found = term_node(&terms, term).nullable;
    known &= !terms.overflowed;
    terms_release(&terms);
    return known;
}

Status regex_check(Span pattern) {
    int error;
    bool found;
    pcre2_code *code = compile(pattern, &error);
    pcre2_code_free(code);
    if (code || search_by_derivatives(pattern, span_of(""), &found))
        return STATUS_OK;
    PCRE2_UCHAR why[128];
    pcre2_get_error_message(error, why, sizeof why);
    return FAIL(STATUS_INVALID, "the \"pattern\" \"%.100s\" is not a regular expression: %s", pattern.data,
                why);
}

bool regex_finds(Span pattern, Span text) {
    int error;
    pcre2_code *code = compile(pattern, &error);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    int result = PCRE2_ERROR_NOMEMORY;
    if (code && data && context) {
        pcre2_set_match_limit(context, MAX_BACKTRACKING);
        pcre2_set_heap_limit(context, 1024); /* KiB */
        result = pcre2_match(code, (PCRE2_SPTR)text.data, text.length, 0, 0, data, context);
    }
    bool malformed = !code;
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
    pcre2_code_free(code);
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH)
        return result >= 0;
    /* Derivatives never backtrack, so they answer where PCRE2 gives up. */
    bool found;
    return search_by_derivatives(pattern, text, &found) ? found : malformed;
}
