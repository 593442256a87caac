/* The methods of lists, dicts and loops. transformers refuses those that change their object, but the
 * templates in some GGUF files rely on them, and here they can only change the run's own copy. */
#include "runtime/text/jinja/value.h"

/* Removes `count` items from `index` on, and returns the last of them. */
static Value remove_items(List *list, size_t index, size_t count) {
    Value last = list->items[index + count - 1];
    list->count -= count;
    memmove(&list->items[index], &list->items[index + count], (list->count - index) * sizeof(Value));
    return last;
}

static Value copy(JinjaRun *run, const JinjaCall *call) {
    return list_copy(run, call->self.list, call->self.kind);
}

static Value append(JinjaRun *run, const JinjaCall *call) {
    list_add(run, call->self.list, call_argument(run, call, 0, NULL, NONE));
    return NONE;
}

static Value extend(JinjaRun *run, const JinjaCall *call) {
    list_extend(run, call->self.list, value_items(run, call_argument(run, call, 0, NULL, NONE)));
    return NONE;
}

static Value pop_item(JinjaRun *run, const JinjaCall *call) {
    int64_t count = (int64_t)call->self.list->count;
    int64_t index = expect_integer(run, call_argument(run, call, 0, NULL, integer_value(-1)));
    if (index < -count || index >= count)
        run_fail(run, STATUS_INVALID, "the list has no item %lld to pop", (long long)index);
    run_charge(run, (uint64_t)count / MOVED_ITEMS_PER_STEP);
    return remove_items(call->self.list, (size_t)(index < 0 ? index + count : index), 1);
}

enum { SEARCH_INDEX, SEARCH_COUNT };

static Value search(JinjaRun *run, const JinjaCall *call) {
    Value wanted = call_argument(run, call, 0, NULL, NONE);
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++) {
        if (!value_equal(run, call->self.list->items[i], wanted))
            continue;
        if (call->variant == SEARCH_INDEX)
            return integer_value((int64_t)i);
        count++;
    }
    if (call->variant == SEARCH_INDEX)
        run_fail(run, STATUS_INVALID, "the item is not in the list");
    return integer_value(count);
}

enum { KEY_GET, KEY_POP };

static Value get(JinjaRun *run, const JinjaCall *call) {
    List *dict = call->self.list;
    const Value *found = dict_find(run, dict, call_argument(run, call, 0, NULL, NONE));
    if (!found)
        return call_argument(run, call, 1, NULL, NONE);
    return call->variant == KEY_POP ? remove_items(dict, (size_t)(found - dict->items) - 1, 2) : *found;
}

static Value view(JinjaRun *run, const JinjaCall *call) {
    return dict_list(run, call->self.list, call->variant);
}

static Value update(JinjaRun *run, const JinjaCall *call) {
    Value source = call_argument(run, call, 0, NULL, UNDEFINED);
    const List *pairs =
        source.kind == VALUE_DICT ? dict_list(run, source.list, DICT_ITEMS).list : value_items(run, source);
    for (size_t i = 0; i < pairs->count; i++) {
        const List *pair = value_items(run, pairs->items[i]);
        if (pair->count != 2)
            fail_type(run, "a key and a value", pairs->items[i]);
        dict_set(run, call->self.list, pair->items[0], pair->items[1]);
    }
    for (size_t i = 0; i < call->named.count; i += 2)
        dict_set(run, call->self.list, call->named.items[i], call->named.items[i + 1]);
    return NONE;
}

static Value cycle(JinjaRun *run, const JinjaCall *call) {
    if (!call->positional.count)
        run_fail(run, STATUS_INVALID, "loop.cycle has nothing to cycle through");
    return call->positional.items[call->self.loop->index % call->positional.count];
}

static const Builtin TUPLE_METHODS[] = {
    {"index", search, SEARCH_INDEX}, {"count", search, SEARCH_COUNT}, {0}};
static const Builtin LIST_METHODS[] = {
    {"append", append, 0}, {"extend", extend, 0}, {"pop", pop_item, 0}, {"copy", copy, 0}, {0}};
static const Builtin LOOP_METHODS[] = {{"cycle", cycle, 0}, {0}};
static const Builtin DICT_METHODS[] = {
    {"get", get, KEY_GET},     {"items", view, DICT_ITEMS},
    {"keys", view, DICT_KEYS}, {"values", view, DICT_VALUES},
    {"pop", get, KEY_POP},     {"update", update, 0},
    {"copy", copy, 0},         {0},
};

const Builtin *method_find(ValueKind kind, Text name) {
    const Builtin *method;
    switch (kind) {
    case VALUE_STRING: return builtin_find(STRING_METHODS, name);
    case VALUE_LIST:
        method = builtin_find(LIST_METHODS, name);
        return method ? method : builtin_find(TUPLE_METHODS, name);
    case VALUE_TUPLE: return builtin_find(TUPLE_METHODS, name);
    case VALUE_DICT: return builtin_find(DICT_METHODS, name);
    case VALUE_LOOP: return builtin_find(LOOP_METHODS, name);
    default: return NULL;
    }
}
