/* Lists and dicts, and what Python does with any value: truth, equality, order and iteration. */
#include "runtime/text/jinja/value.h"

Value container_value(JinjaRun *run, ValueKind kind) {
    return (Value){.kind = kind, .list = run_allocate(run, sizeof(List))};
}

static void list_reserve(JinjaRun *run, List *list, size_t extra) {
    if (list->items && extra <= list->capacity - list->count)
        return;
    list->capacity = max_u64(list->count + extra, max_u64(2 * list->capacity, 2));
    Value *items = run_allocate(run, list->capacity * sizeof *items);
    if (list->items)
        memcpy(items, list->items, list->count * sizeof *items);
    list->items = items;
}

void list_add(JinjaRun *run, List *list, Value item) {
    list_reserve(run, list, 1);
    list->items[list->count++] = item;
}

void list_extend(JinjaRun *run, List *list, const List *more) {
    size_t count = more->count;
    list_reserve(run, list, count);
    for (size_t i = 0; i < count; i++)
        list->items[list->count++] = more->items[i];
}

Value list_copy(JinjaRun *run, const List *list, ValueKind kind) {
    Value copy = container_value(run, kind);
    list_extend(run, copy.list, list);
    return copy;
}

Value pair_value(JinjaRun *run, Value first, Value second) {
    return list_copy(run, &(List){.items = (Value[]){first, second}, .count = 2}, VALUE_TUPLE);
}

/* This is a bottom-up merge sort, since qsort is not stable and a comparison may leave through run_fail. */
void list_sort_keyed(JinjaRun *run, List *pairs, bool reverse) {
    size_t count = pairs->count;
    Value *from = pairs->items;
    Value *to = run_allocate(run, count * sizeof *to);
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = min_u64(start + width, count);
            size_t end = min_u64(middle + width, count);
            for (size_t out = start, left = start, right = middle; out < end; out++) {
                bool take_right = left == middle;
                if (left < middle && right < end) {
                    int order = value_compare(run, from[right].list->items[0], from[left].list->items[0]);
                    take_right = reverse ? order > 0 : order < 0;
                }
                size_t *taken = take_right ? &right : &left;
                to[out] = from[*taken];
                (*taken)++;
            }
        }
        Value *sorted = to;
        to = from;
        from = sorted;
    }
    for (size_t i = 0; i < count; i++)
        pairs->items[i] = from[i].list->items[1];
}

Value *dict_find(JinjaRun *run, const List *dict, Value key) {
    run_charge(run, dict->count / SEARCHED_ITEMS_PER_STEP);
    for (size_t i = 0; i < dict->count; i += 2) {
        const Value *candidate = &dict->items[i];
        if (key.kind == VALUE_STRING
                ? candidate->kind == VALUE_STRING && text_equal(candidate->text, key.text)
                : value_equal(run, *candidate, key))
            return &dict->items[i + 1];
    }
    return NULL;
}

void dict_set(JinjaRun *run, List *dict, Value key, Value value) {
    Value *slot = dict_find(run, dict, key);
    if (slot) {
        *slot = value;
        return;
    }
    list_add(run, dict, key);
    list_add(run, dict, value);
}

Value dict_list(JinjaRun *run, const List *dict, int part) {
    Value result = container_value(run, VALUE_LIST);
    for (size_t i = 0; i < dict->count; i += 2)
        list_add(run, result.list,
                 part == DICT_ITEMS ? pair_value(run, dict->items[i], dict->items[i + 1])
                                    : dict->items[i + part]);
    return result;
}

void fail_type(JinjaRun *run, const char *needed, Value value) {
    static const char *const kinds[] = {"undefined",   "none",   "a boolean", "an integer",  "a float",
                                        "a string",    "a list", "a tuple",   "a generator", "a dict",
                                        "a namespace", "a loop", "a macro",   "a function"};
    if (value.kind == VALUE_UNDEFINED)
        run_fail(run, STATUS_INVALID, "'%.*s' is undefined", TEXT_ARGS(value.text));
    run_fail(run, STATUS_INVALID, "expected %s, not %s", needed, kinds[value.kind]);
}

Text expect_text(JinjaRun *run, Value value) {
    if (value.kind != VALUE_STRING)
        fail_type(run, "a string", value);
    return value.text;
}

int64_t expect_integer(JinjaRun *run, Value value) {
    if (!is_integral(value))
        fail_type(run, "an integer", value);
    return value.integer;
}

double expect_number(JinjaRun *run, Value value) {
    if (!is_number(value))
        fail_type(run, "a number", value);
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

bool value_truth(Value value) {
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER: return value.integer != 0;
    case VALUE_FLOAT: return value.real != 0;
    case VALUE_STRING: return value.text.length != 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: return value.list->count != 0;
    default: return true;
    }
}

static bool containers_equal(JinjaRun *run, const List *a, const List *b, bool keyed) {
    bool equal = a->count == b->count;
    run_enter(run);
    size_t stride = keyed ? 2 : 1;
    for (size_t i = 0; equal && a != b && i < a->count; i += stride) {
        const Value *own = keyed ? &a->items[i + 1] : &a->items[i];
        const Value *other = keyed ? dict_find(run, b, a->items[i]) : &b->items[i];
        equal = other && value_equal(run, *own, *other);
    }
    run_leave(run);
    return equal;
}

bool value_equal(JinjaRun *run, Value a, Value b) {
    run_charge(run, 1);
    if (is_number(a) && is_number(b))
        return is_integral(a) && is_integral(b) ? a.integer == b.integer
                                                : expect_number(run, a) == expect_number(run, b);
    if (a.kind != b.kind)
        return false;
    switch (a.kind) {
    case VALUE_STRING:
        run_charge(run, a.text.length == b.text.length ? a.text.length / COMPARED_BYTES_PER_STEP : 0);
        return text_equal(a.text, b.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: return containers_equal(run, a.list, b.list, a.kind == VALUE_DICT);
    case VALUE_GENERATOR:
    case VALUE_NAMESPACE: return a.list == b.list;
    default: return is_nothing(a);
    }
}

static int compare_integers(int64_t a, int64_t b) {
    if (a < b)
        return -1;
    return a > b ? 1 : 0;
}

/* A NaN is neither below nor above anything, so it gives 0. */
static int compare_reals(double a, double b) {
    if (a < b)
        return -1;
    return a > b ? 1 : 0;
}

int value_compare(JinjaRun *run, Value a, Value b) {
    int order = 0;
    run_enter(run);
    if (is_integral(a) && is_integral(b)) {
        order = compare_integers(a.integer, b.integer);
    } else if (a.kind == VALUE_STRING) {
        size_t shared = min_u64(a.text.length, expect_text(run, b).length);
        run_charge(run, shared / COMPARED_BYTES_PER_STEP);
        order = memcmp(a.text.data, b.text.data, shared);
        if (order == 0)
            order = compare_integers(a.text.length, b.text.length);
    } else if (is_list(a) && a.kind == b.kind) {
        size_t i = 0;
        size_t shared = min_u64(a.list->count, b.list->count);
        while (i < shared && value_equal(run, a.list->items[i], b.list->items[i]))
            i++;
        order = i < shared ? value_compare(run, a.list->items[i], b.list->items[i])
                           : compare_integers((int64_t)a.list->count, (int64_t)b.list->count);
    } else {
        double x = expect_number(run, a);
        double y = expect_number(run, b);
        order = compare_reals(x, y);
    }
    run_leave(run);
    return order;
}

size_t value_length(JinjaRun *run, Value value) {
    switch (value.kind) {
    case VALUE_STRING: return text_characters(run, value.text);
    case VALUE_DICT: return value.list->count / 2;
    case VALUE_LOOP: return value.loop->items->count;
    default: return value_items(run, value)->count;
    }
}

const List *value_items(JinjaRun *run, Value value) {
    if (is_list(value))
        return value.list;
    if (value.kind == VALUE_DICT)
        return dict_list(run, value.list, DICT_KEYS).list;
    List *characters = container_value(run, VALUE_LIST).list;
    if (value.kind == VALUE_UNDEFINED)
        return characters;
    if (value.kind != VALUE_STRING)
        fail_type(run, "a list, dict or string", value);
    list_reserve(run, characters, text_characters(run, value.text));
    for (size_t at = 0, next; at < value.text.length; at = next) {
        int32_t code;
        next = text_next(value.text, at, &code);
        list_add(run, characters, text_value(text_slice(value.text, at, next)));
    }
    return characters;
}
