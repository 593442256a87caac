#include "runtime/text/grammar/automaton.h"

#include <stdlib.h>
#include <xxhash.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/characters.h"

/* These bound the memory of one automaton, and keep the work on all of a grammar's automata to about half a
 * second. */
enum { MAX_CLASSES = 1024, MAX_TRANSITIONS = 1 << 19, MAX_GRAMMAR_WORK = 1 << 25 };
/* The dead state is that of TERM_NOTHING: no text leads from it to a match. */
enum { DEAD_STATE, START_STATE };

typedef struct {
    Term term;
    uint32_t shortest, longest; /* the lengths of the paths to an accepting state, in characters */
    uint32_t listed_by;         /* the last state that made a link to this one */
} AutomatonState;

typedef struct {
    Grammar *grammar;
    Terms *terms;
    TextRules text;
    /* A class is a run of characters that no term tells apart. */
    uint32_t class_starts[MAX_CLASSES + 1];
    uint32_t class_count;
    AutomatonState states[MAX_AUTOMATON_STATES];
    uint32_t state_count;
    uint16_t state_index[2 * MAX_AUTOMATON_STATES]; /* a hash table by term; 0 is free */
    Bytes next;                                     /* uint16_t: states x classes */
    json_t *character_rules; /* rules, keyed by a hash of the classes that they match */
} Automaton;

/* Adds a boundary between classes before this character. Returns false if there are too many classes. */
static bool start_class_at(Automaton *automaton, uint32_t character) {
    uint32_t *starts = automaton->class_starts;
    uint32_t at = automaton->class_count;
    while (at > 0 && starts[at - 1] > character)
        at--;
    if (character > LAST_CHARACTER || (at > 0 && starts[at - 1] == character))
        return true;
    if (automaton->class_count == MAX_CLASSES)
        return false;
    memmove(starts + at + 1, starts + at, (automaton->class_count - at) * sizeof *starts);
    automaton->class_count++;
    starts[at] = character;
    return true;
}

static bool find_classes(Automaton *automaton) {
    bool fits = start_class_at(automaton, 0) && start_class_at(automaton, FIRST_SURROGATE) &&
                start_class_at(automaton, LAST_SURROGATE + 1);
    for (Term term = 0; fits && term < terms_count(automaton->terms); term++) {
        TermShape shape = term_node(automaton->terms, term).shape;
        if (shape.kind == KIND_SET)
            fits = start_class_at(automaton, shape.low) && start_class_at(automaton, shape.high + 1);
        for (uint32_t digit = '0'; shape.kind == KIND_MULTIPLE && digit <= '9' + 1; digit++)
            fits &= start_class_at(automaton, digit);
    }
    automaton->class_starts[automaton->class_count] = LAST_CHARACTER + 1;
    return fits;
}

/* Sets *state to the state of this term, which is added if it is new. Returns false if there is no room. */
static bool find_or_add_state(Automaton *automaton, Term term, uint16_t *state) {
    *state = DEAD_STATE;
    if (term == TERM_NOTHING)
        return true;
    size_t slot =
        (size_t)term * 2654435761u % COUNT_OF(automaton->state_index); /* Knuth's multiplicative hash */
    while (automaton->state_index[slot] != 0) {
        *state = automaton->state_index[slot];
        if (automaton->states[*state].term == term)
            return true;
        slot = (slot + 1) % COUNT_OF(automaton->state_index);
    }
    if (automaton->state_count == MAX_AUTOMATON_STATES ||
        automaton->state_count * automaton->class_count > MAX_TRANSITIONS)
        return false;
    *state = (uint16_t)automaton->state_count++;
    automaton->state_index[slot] = *state;
    automaton->states[*state].term = term;
    return true;
}

/* Finds every state that can be reached from the start, and fills in the table of transitions. */
static bool find_states(Automaton *automaton, Term start) {
    uint16_t target;
    automaton->state_count = START_STATE;
    find_or_add_state(automaton, start, &target);
    for (uint32_t state = 0; state < automaton->state_count; state++) {
        for (uint32_t i = 0; i < automaton->class_count; i++) {
            uint32_t character = automaton->class_starts[i];
            bool is_surrogate = character >= FIRST_SURROGATE && character <= LAST_SURROGATE;
            Term rest = is_surrogate
                            ? TERM_NOTHING
                            : term_derivative(automaton->terms, automaton->states[state].term, character);
            if (automaton->terms->overflowed || !find_or_add_state(automaton, rest, &target) ||
                bytes_append(&automaton->next, (Span){(const char *)&target, sizeof target}) != STATUS_OK)
                return false;
        }
    }
    return true;
}

static const uint16_t *targets_of(const Automaton *automaton, uint32_t state) {
    return (const uint16_t *)automaton->next.data + (size_t)state * automaton->class_count;
}

static bool accepts(const Automaton *automaton, uint32_t state) {
    return term_node(automaton->terms, automaton->states[state].term).nullable;
}

static uint32_t shortest_path(const Automaton *automaton, uint32_t state) {
    uint32_t shortest = accepts(automaton, state) ? 0 : COST_INFINITE;
    for (uint32_t i = 0; i < automaton->class_count; i++)
        shortest = min_u64(shortest, automaton->states[targets_of(automaton, state)[i]].shortest + 1);
    return shortest;
}

static uint32_t longest_path(const Automaton *automaton, uint32_t state) {
    uint32_t longest = 0;
    for (uint32_t i = 0; i < automaton->class_count; i++) {
        const AutomatonState *target = &automaton->states[targets_of(automaton, state)[i]];
        if (target->shortest < COST_INFINITE)
            longest = max_u64(longest, target->longest + 1);
    }
    return min_u64(longest, COST_INFINITE);
}

/* Computes each state's shortest and then its longest path to an accepting state, by repeating until nothing
 * changes. Both stay COST_INFINITE if there is no such path, and the longest does if a path has a loop.
 * Returns false if that takes too much work. */
static bool measure_paths(Automaton *automaton) {
    for (uint32_t i = 0; i < automaton->state_count; i++)
        automaton->states[i].shortest = automaton->states[i].longest = COST_INFINITE;
    for (int longest = 0; longest < 2; longest++) {
        for (bool changed = true; changed;) {
            changed = false;
            for (uint32_t i = automaton->state_count; i-- > START_STATE;) {
                uint32_t *length = longest ? &automaton->states[i].longest : &automaton->states[i].shortest;
                uint32_t found = longest ? longest_path(automaton, i) : shortest_path(automaton, i);
                changed |= found != *length;
                *length = found;
            }
            automaton->grammar->work += (size_t)automaton->state_count * automaton->class_count / 8;
            if (automaton->grammar->work > MAX_GRAMMAR_WORK)
                return false;
        }
    }
    return true;
}

/* Returns the rule for the characters that lead from `state` to `target`. Transitions that take the same
 * characters share one rule. */
static Rule characters_to(Automaton *automaton, uint32_t state, uint16_t target) {
    bool taken[MAX_CLASSES + 1];
    for (uint32_t i = 0; i < automaton->class_count; i++)
        taken[i] = targets_of(automaton, state)[i] == target;
    taken[automaton->class_count] = false;
    char key[24];
    snprintf(key, sizeof key, "%llx", (unsigned long long)XXH3_64bits(taken, automaton->class_count));
    const json_t *known = json_object_get(automaton->character_rules, key);
    if (known)
        return (Rule)json_integer_value(known);
    Rule rule = RULE_NEVER;
    for (uint32_t first = 0, end; first < automaton->class_count; first = end + 1) {
        for (end = first; taken[end];)
            end++;
        if (end == first)
            continue;
        uint32_t low = automaton->class_starts[first];
        uint32_t high = automaton->class_starts[end] - 1;
        Rule range = automaton->text.in_json ? rule_json_range(automaton->grammar, low, high)
                                             : rule_utf8_range(automaton->grammar, low, high);
        rule = rule_either(automaton->grammar, range, rule);
    }
    json_object_set_new(automaton->character_rules, key, json_integer(rule));
    return rule;
}

/* Adds a rule for each state to the grammar, and returns that of the start. */
static Rule add_states(Automaton *automaton) {
    Grammar *grammar = automaton->grammar;
    const AutomatonState *start = &automaton->states[START_STATE];
    TextRules text = automaton->text;
    if (automaton->state_count == START_STATE || start->shortest == COST_INFINITE ||
        start->shortest > text.most || start->longest < text.least || text.least > text.most)
        return RULE_NEVER;
    Rule first = grammar_size(grammar);
    for (uint32_t i = START_STATE; i < automaton->state_count; i++)
        rule_declare(grammar);
    for (uint32_t i = START_STATE; i < automaton->state_count; i++) {
        Transition links[MAX_CLASSES];
        uint32_t count = 0;
        for (uint32_t k = 0; k < automaton->class_count; k++) {
            uint16_t target = targets_of(automaton, i)[k];
            if (automaton->states[target].shortest == COST_INFINITE ||
                automaton->states[target].listed_by == i)
                continue;
            automaton->states[target].listed_by = i;
            links[count++] = (Transition){.rule = characters_to(automaton, i, target),
                                          .target = first + target - START_STATE};
        }
        StateLengths lengths = {.least = text.least,
                                .most = text.most,
                                .shortest = automaton->states[i].shortest,
                                .longest = automaton->states[i].longest};
        rule_define_state(grammar, first + i - START_STATE, lengths, links, count);
    }
    return first;
}

bool automaton_rule(Grammar *grammar, Terms *terms, Term term, TextRules text, Rule *rule) {
    Automaton *automaton = calloc(1, sizeof *automaton);
    if (!automaton) {
        grammar_fail(grammar, FAIL_NO_MEMORY());
        return false;
    }
    automaton->grammar = grammar;
    automaton->terms = terms;
    automaton->text = text;
    automaton->character_rules = json_object();
    bool fits = grammar->work <= MAX_GRAMMAR_WORK && !terms->overflowed && find_classes(automaton) &&
                find_states(automaton, term) && measure_paths(automaton);
    grammar->work += terms->work;
    if (fits)
        *rule = add_states(automaton);
    json_decref(automaton->character_rules);
    free(automaton->next.data);
    free(automaton);
    return fits;
}
