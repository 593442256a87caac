#include "runtime/text/grammar/terms.h"

#include <stdlib.h>
#include <xxhash.h>

#include "io/base/basics.h"

/* These keep one language within about 3 MB and 50 ms. */
enum { MAX_TERMS = 1 << 16, MAX_WORK = 1 << 22, FIRST_INDEX_SIZE = 256 };

TermNode term_node(const Terms *terms, Term term) {
    return term < terms_count(terms) ? ((const TermNode *)terms->nodes.data)[term] : (TermNode){0};
}

/* Returns the slot of the hash table that holds this shape, or the free slot where it belongs. */
static uint32_t *find_place(const Terms *terms, TermShape shape) {
    const TermNode *nodes = (const TermNode *)terms->nodes.data;
    for (uint64_t slot = XXH3_64bits(&shape, sizeof shape);; slot++) {
        uint32_t *place = &terms->index[slot % terms->index_size];
        if (*place == 0 || memcmp(&nodes[*place].shape, &shape, sizeof shape) == 0)
            return place;
    }
}

static bool grow_index(Terms *terms) {
    size_t size = max_u64(2 * terms->index_size, FIRST_INDEX_SIZE);
    uint32_t *index = calloc(size, sizeof *index);
    if (!index) {
        (void)FAIL_NO_MEMORY();
        return false;
    }
    free(terms->index);
    terms->index = index;
    terms->index_size = size;
    for (Term term = 1; term < terms_count(terms); term++)
        *find_place(terms, term_node(terms, term).shape) = term;
    return true;
}

static bool is_nullable(TermShape shape, bool first, bool second) {
    switch (shape.kind) {
    case KIND_EMPTY: return true;
    case KIND_NOT: return !first;
    case KIND_THEN:
    case KIND_AND: return first && second;
    case KIND_OR: return first || second;
    case KIND_REPEAT: return shape.low == 0;
    case KIND_MULTIPLE: return shape.first == TERM_EMPTY;
    default: return false;
    }
}

static bool spend_work(Terms *terms) {
    terms->work++;
    if (terms->work > MAX_WORK)
        terms->overflowed = true;
    return !terms->overflowed;
}

/* Returns the term with this shape, which is added if it is new. */
static Term make(Terms *terms, TermShape shape) {
    Term term = terms_count(terms);
    if (!spend_work(terms))
        return TERM_NOTHING;
    if (term == MAX_TERMS || (2 * (size_t)term >= terms->index_size && !grow_index(terms))) {
        terms->overflowed = true;
        return TERM_NOTHING;
    }
    uint32_t *place = find_place(terms, shape);
    if (*place != 0)
        return *place;
    TermNode first = term_node(terms, shape.first);
    TermNode second = term_node(terms, shape.second);
    TermNode node = {.shape = shape,
                     .nullable = is_nullable(shape, first.nullable, second.nullable),
                     .asserts = shape.kind >= KIND_AT_START || first.asserts || second.asserts};
    if (bytes_append(&terms->nodes, (Span){(const char *)&node, sizeof node}) != STATUS_OK) {
        terms->overflowed = true;
        return TERM_NOTHING;
    }
    *place = term;
    return term;
}

void terms_start(Terms *terms) {
    *terms = (Terms){0};
    make(terms, (TermShape){.kind = KIND_NOTHING});
    make(terms, (TermShape){.kind = KIND_EMPTY});
    make(terms, (TermShape){.kind = KIND_NOT, .first = TERM_NOTHING});
}

void terms_release(Terms *terms) {
    free(terms->nodes.data);
    free(terms->index);
}

static Term range_before(Terms *terms, uint32_t low, uint32_t high, Term rest) {
    return make(terms, (TermShape){.kind = KIND_SET, .second = rest, .low = low, .high = high});
}

Term term_range(Terms *terms, uint32_t low, uint32_t high) {
    return low > high ? TERM_NOTHING : range_before(terms, low, high, TERM_NOTHING);
}

/* Returns the set with a range added. A set's ranges are in order and do not touch, so those that would are
 * merged. */
static Term add_range(Terms *terms, uint32_t low, uint32_t high, Term set) {
    TermShape next = term_node(terms, set).shape;
    if (set == TERM_NOTHING || high + 1 < next.low)
        return range_before(terms, low, high, set);
    if (next.high + 1 < low)
        return range_before(terms, next.low, next.high, add_range(terms, low, high, next.second));
    return add_range(terms, min_u64(low, next.low), max_u64(high, next.high), next.second);
}

Term term_set_union(Terms *terms, Term a, Term b) {
    while (a != TERM_NOTHING) {
        TermShape range = term_node(terms, a).shape;
        b = add_range(terms, range.low, range.high, b);
        a = range.second;
    }
    return b;
}

static Term gaps_from(Terms *terms, uint32_t start, Term set) {
    if (set == TERM_NOTHING)
        return term_range(terms, start, LAST_CHARACTER);
    TermShape range = term_node(terms, set).shape;
    Term later = gaps_from(terms, range.high + 1, range.second);
    return start < range.low ? range_before(terms, start, range.low - 1, later) : later;
}

Term term_set_complement(Terms *terms, Term set) {
    return gaps_from(terms, 0, set);
}

Term term_text(Terms *terms, Span text) {
    Term rest = TERM_EMPTY;
    for (size_t at = text.length; at-- > 0;) {
        int32_t character;
        if (utf8_first(span_from(text, at), &character) > 0)
            rest = term_then(terms, term_range(terms, (uint32_t)character, (uint32_t)character), rest);
    }
    return rest;
}

Term term_then(Terms *terms, Term first, Term second) {
    if (first == TERM_NOTHING || second == TERM_NOTHING)
        return TERM_NOTHING;
    if (first == TERM_EMPTY)
        return second;
    if (second == TERM_EMPTY || (first == TERM_ANYTHING && second == TERM_ANYTHING))
        return first;
    return make(terms, (TermShape){.kind = KIND_THEN, .first = first, .second = second});
}

/* Merges two sorted lists of the kind OR or AND. A term of another kind is a list of one. */
static Term merge(Terms *terms, TermKind kind, Term a, Term b) {
    Term neutral = kind == KIND_OR ? TERM_NOTHING : TERM_ANYTHING;
    Term absorbing = kind == KIND_OR ? TERM_ANYTHING : TERM_NOTHING;
    if (a == absorbing || b == absorbing || !spend_work(terms))
        return absorbing;
    if (a == neutral || a == b)
        return b;
    if (b == neutral)
        return a;
    TermShape left = term_node(terms, a).shape;
    TermShape right = term_node(terms, b).shape;
    if (left.kind != kind)
        left = (TermShape){.first = a, .second = neutral};
    if (right.kind != kind)
        right = (TermShape){.first = b, .second = neutral};
    /* The newest term comes first, so that adding one to a list takes one step. */
    Term head = max_u64(left.first, right.first);
    Term rest =
        merge(terms, kind, left.first == head ? left.second : a, right.first == head ? right.second : b);
    return rest == neutral ? head : make(terms, (TermShape){.kind = kind, .first = head, .second = rest});
}

Term term_or(Terms *terms, Term a, Term b) {
    return merge(terms, KIND_OR, a, b);
}

Term term_and(Terms *terms, Term a, Term b) {
    return merge(terms, KIND_AND, a, b);
}

Term term_not(Terms *terms, Term term) {
    TermShape shape = term_node(terms, term).shape;
    return shape.kind == KIND_NOT ? shape.first : make(terms, (TermShape){.kind = KIND_NOT, .first = term});
}

Term term_repeat(Terms *terms, Term term, uint32_t least, uint32_t most) {
    if (most == 0 || term == TERM_EMPTY || (term == TERM_NOTHING && least == 0))
        return TERM_EMPTY;
    if (term == TERM_NOTHING || (least == 1 && most == 1))
        return term;
    if (term_node(terms, term).nullable)
        least = 0;
    return make(terms, (TermShape){.kind = KIND_REPEAT, .first = term, .low = least, .high = most});
}

/* Returns the term for the digits that may follow a number with this remainder. Remainders that are equal
 * once multiplied by ten accept the same digits, so only that product is kept. */
static Term multiple_with(Terms *terms, uint32_t step, uint64_t remainder) {
    return make(terms, (TermShape){.kind = KIND_MULTIPLE,
                                   .first = remainder == 0 ? TERM_EMPTY : TERM_NOTHING,
                                   .low = (uint32_t)(remainder * 10 % step),
                                   .high = step});
}

Term term_multiple_of(Terms *terms, uint32_t step) {
    return multiple_with(terms, step, 0);
}

Term term_assertion(Terms *terms, TermKind kind, Term term) {
    return make(terms, (TermShape){.kind = kind, .first = term});
}

static bool set_has(const Terms *terms, TermShape range, uint32_t character) {
    while (character > range.high && range.second != TERM_NOTHING)
        range = term_node(terms, range.second).shape;
    return character >= range.low && character <= range.high;
}

static Term derive(Terms *terms, TermShape shape, uint32_t character) {
    if (shape.kind == KIND_SET)
        return set_has(terms, shape, character) ? TERM_EMPTY : TERM_NOTHING;
    if (shape.kind == KIND_MULTIPLE)
        return character >= '0' && character <= '9'
                   ? multiple_with(terms, shape.high, ((uint64_t)shape.low + character - '0') % shape.high)
                   : TERM_NOTHING;
    Term first = term_derivative(terms, shape.first, character);
    switch (shape.kind) {
    case KIND_NOT: return term_not(terms, first);
    case KIND_OR:
    case KIND_AND: return merge(terms, shape.kind, first, term_derivative(terms, shape.second, character));
    case KIND_THEN:
        if (!term_node(terms, shape.first).nullable)
            return term_then(terms, first, shape.second);
        first = term_then(terms, first, shape.second);
        return term_or(terms, first, term_derivative(terms, shape.second, character));
    case KIND_REPEAT:
        return term_then(terms, first,
                         term_repeat(terms, shape.first, subtract(shape.low, 1),
                                     shape.high == TERM_UNBOUNDED ? shape.high : shape.high - 1));
    default: return TERM_NOTHING;
    }
}

Term term_derivative(Terms *terms, Term term, uint32_t character) {
    if (term == TERM_NOTHING || term == TERM_EMPTY || !spend_work(terms))
        return TERM_NOTHING;
    TermNode node = term_node(terms, term);
    if (node.derived_by == character + 1)
        return node.derivative;
    Term derivative = derive(terms, node.shape, character);
    TermNode *stored = (TermNode *)terms->nodes.data + term;
    stored->derived_by = character + 1;
    stored->derivative = derivative;
    return derivative;
}
