/* The filters on lists and dicts. */
#include <stdlib.h>

#include "runtime/text/jinja/value.h"

/* Returns the part of an item at a path such as "function.name" or "0". A path of None gives the item
 * itself. */
static Value follow(JinjaRun *run, Value item, Value path) {
    run_charge(run, 1);
    if (path.kind != VALUE_STRING)
        return path.kind == VALUE_NONE ? item : value_subscript(run, item, path);
    for (size_t start = 0, end; start <= path.text.length; start = end + 1) {
        int64_t dot = text_find(run, path.text, text_of("."), start);
        end = dot < 0 ? path.text.length : (size_t)dot;
        Text part = text_slice(path.text, start, end);
        bool numeric = part.length && part.data[0] >= '0' && part.data[0] <= '9';
        item = value_subscript(run, item,
                               numeric ? integer_value(strtoll(text_copy(run, part).data, NULL, 10))
                                       : text_value(part));
    }
    return item;
}

/* Returns the key by which an item is compared. The call's arguments case_sensitive and attribute are at
 * `index` and after it. */
static Value key_of(JinjaRun *run, const JinjaCall *call, size_t index, Value item) {
    Value key = follow(run, item, call_argument(run, call, index + 1, "attribute", NONE));
    bool exact = value_truth(call_argument(run, call, index, "case_sensitive", NONE));
    return key.kind == VALUE_STRING && !exact ? text_value(text_recase(run, key.text, CASE_LOWER)) : key;
}

/* Returns the same call for another subject, without its first `count` arguments. */
static JinjaCall pass_on(const JinjaCall *call, size_t count, Value subject) {
    size_t left = call->positional.count - count;
    return (JinjaCall){
        .self = subject,
        .positional = {.items = call->positional.items + count, .count = left, .capacity = left},
        .named = call->named};
}

static Value length(JinjaRun *run, const JinjaCall *call) {
    return integer_value((int64_t)value_length(run, call->self));
}

static Value to_list(JinjaRun *run, const JinjaCall *call) {
    return list_copy(run, value_items(run, call->self), VALUE_LIST);
}

static Value end_item(JinjaRun *run, const JinjaCall *call) {
    Value items = call->self.kind == VALUE_STRING || is_list(call->self) ? call->self : to_list(run, call);
    return value_subscript(run, items, integer_value(call->variant));
}

static Value reverse(JinjaRun *run, const JinjaCall *call) {
    Value items = call->self.kind == VALUE_STRING ? call->self : to_list(run, call);
    return value_slice(run, items, NONE, NONE, integer_value(-1));
}

static Value join(JinjaRun *run, const JinjaCall *call) {
    Text separator = value_text(run, call_argument(run, call, 0, "d", UNDEFINED));
    Value path = call_argument(run, call, 1, "attribute", NONE);
    const List *items = value_items(run, call->self);
    StringBuilder out = {.run = run};
    for (size_t i = 0; i < items->count; i++) {
        if (i > 0)
            builder_add(&out, separator);
        builder_add(&out, value_text(run, follow(run, items->items[i], path)));
    }
    return text_value(builder_text(&out));
}

static Value dict_items(JinjaRun *run, const JinjaCall *call) {
    if (call->self.kind == VALUE_UNDEFINED)
        return container_value(run, VALUE_GENERATOR);
    if (call->self.kind != VALUE_DICT)
        fail_type(run, "a dict", call->self);
    return (Value){.kind = VALUE_GENERATOR, .list = dict_list(run, call->self.list, DICT_ITEMS).list};
}

/* Returns the value's items. Unlike a loop, map and select treat None as an empty list. */
static const List *items_if_any(JinjaRun *run, Value value) {
    return value_items(run, value_truth(value) ? value : UNDEFINED);
}

static Value map(JinjaRun *run, const JinjaCall *call) {
    const List *items = items_if_any(run, call->self);
    Value result = container_value(run, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        Value item = items->items[i];
        if (call->positional.count) {
            item = filter_apply(run, expect_text(run, call->positional.items[0]), pass_on(call, 1, item));
        } else {
            Value fallback = call_argument(run, call, 0, "default", NONE);
            item = follow(run, item, call_argument(run, call, 0, "attribute", NONE));
            if (item.kind == VALUE_UNDEFINED && fallback.kind != VALUE_NONE)
                item = fallback;
        }
        list_add(run, result.list, item);
    }
    return result;
}

enum { BY_ATTRIBUTE = 1, REJECT = 2 };

static Value select_items(JinjaRun *run, const JinjaCall *call) {
    const List *items = items_if_any(run, call->self);
    size_t test_index = call->variant & BY_ATTRIBUTE ? 1 : 0;
    Value path = test_index ? call_argument(run, call, 0, NULL, NONE) : NONE;
    Value result = container_value(run, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        Value subject = follow(run, items->items[i], path);
        bool passes = test_index < call->positional.count
                          ? test_apply(run, expect_text(run, call->positional.items[test_index]),
                                       pass_on(call, test_index + 1, subject))
                          : value_truth(subject);
        if (passes != ((call->variant & REJECT) != 0))
            list_add(run, result.list, items->items[i]);
    }
    return result;
}

static Value unique(JinjaRun *run, const JinjaCall *call) {
    const List *items = value_items(run, call->self);
    Value seen = container_value(run, VALUE_LIST);
    Value result = container_value(run, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        Value key = key_of(run, call, 0, items->items[i]);
        if (!value_contains(run, seen, key)) {
            list_add(run, seen.list, key);
            list_add(run, result.list, items->items[i]);
        }
    }
    return result;
}

static Value sort(JinjaRun *run, const JinjaCall *call) {
    Value sorted = to_list(run, call);
    for (size_t i = 0; i < sorted.list->count; i++)
        sorted.list->items[i] =
            pair_value(run, key_of(run, call, 1, sorted.list->items[i]), sorted.list->items[i]);
    list_sort_keyed(run, sorted.list, value_truth(call_argument(run, call, 0, "reverse", NONE)));
    return sorted;
}

/* Implements dictsort as a sort of (key, value) pairs by their attribute 0 or 1. */
static Value sort_dict(JinjaRun *run, const JinjaCall *call) {
    bool by_value =
        text_is(expect_text(run, call_argument(run, call, 1, "by", string_value("key"))), "value");
    Value arguments[] = {call_argument(run, call, 2, "reverse", NONE),
                         call_argument(run, call, 0, "case_sensitive", NONE),
                         integer_value(by_value ? 1 : 0)};
    if (call->self.kind != VALUE_DICT)
        fail_type(run, "a dict", call->self);
    return sort(run, &(JinjaCall){.self = dict_items(run, call),
                                  .positional = {.items = arguments, .count = 3, .capacity = 3}});
}

static Value extreme(JinjaRun *run, const JinjaCall *call) {
    const List *items = value_items(run, call->self);
    Value best = UNDEFINED;
    Value best_key = NONE;
    for (size_t i = 0; i < items->count; i++) {
        Value key = key_of(run, call, 0, items->items[i]);
        if (i == 0 || value_operate(run, (Operator)call->variant, key, best_key).integer) {
            best = items->items[i];
            best_key = key;
        }
    }
    return best;
}

static Value sum(JinjaRun *run, const JinjaCall *call) {
    const List *items = value_items(run, call->self);
    Value path = call_argument(run, call, 0, "attribute", NONE);
    Value total = call_argument(run, call, 1, "start", integer_value(0));
    for (size_t i = 0; i < items->count; i++)
        total = value_operate(run, OP_ADD, total, follow(run, items->items[i], path));
    return total;
}

static Value batch(JinjaRun *run, const JinjaCall *call) {
    const List *items = value_items(run, call->self);
    size_t size = (size_t)expect_integer(run, call_argument(run, call, 0, "linecount", NONE));
    Value filler = call_argument(run, call, 1, "fill_with", NONE);
    Value rows = container_value(run, VALUE_GENERATOR);
    if (!size)
        run_fail(run, STATUS_INVALID, "a batch cannot be empty");
    for (size_t at = 0; at < items->count;) {
        Value row = container_value(run, VALUE_LIST);
        for (; row.list->count < size && at < items->count; at++)
            list_add(run, row.list, items->items[at]);
        while (row.list->count < size && filler.kind != VALUE_NONE)
            list_add(run, row.list, filler);
        list_add(run, rows.list, row);
    }
    return rows;
}

const Builtin SEQUENCE_FILTERS[] = {
    {"length", length, 0},
    {"count", length, 0},
    {"list", to_list, 0},
    {"first", end_item, 0},
    {"last", end_item, -1},
    {"reverse", reverse, 0},
    {"join", join, 0},
    {"items", dict_items, 0},
    {"map", map, 0},
    {"select", select_items, 0},
    {"reject", select_items, REJECT},
    {"selectattr", select_items, BY_ATTRIBUTE},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECT},
    {"unique", unique, 0},
    {"sort", sort, 0},
    {"dictsort", sort_dict, 0},
    {"min", extreme, OP_LESS},
    {"max", extreme, OP_GREATER},
    {"sum", sum, 0},
    {"batch", batch, 0},
    {0},
};
