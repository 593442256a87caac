/* Attributes, subscripts, slices and the "in" operator: a.b, a[b], a[b:c:d] and a in b. */
#include "runtime/text/jinja/value.h"

static Value loop_attribute(const Loop *loop, Text name) {
    int64_t index = (int64_t)loop->index;
    int64_t count = (int64_t)loop->items->count;
    const struct {
        const char *name;
        int64_t value;
    } counters[] = {{"index0", index},
                    {"index", index + 1},
                    {"length", count},
                    {"revindex", count - index},
                    {"revindex0", count - index - 1},
                    {"depth", 1},
                    {"depth0", 0}};
    for (size_t i = 0; i < COUNT_OF(counters); i++)
        if (text_is(name, counters[i].name))
            return integer_value(counters[i].value);
    if (text_is(name, "first"))
        return boolean_value(index == 0);
    if (text_is(name, "last"))
        return boolean_value(index == count - 1);
    if (text_is(name, "previtem") && index > 0 && index <= count)
        return loop->items->items[index - 1];
    if (text_is(name, "nextitem") && index + 1 < count)
        return loop->items->items[index + 1];
    return undefined_value(name);
}

static Value find_member(JinjaRun *run, Value object, Value key) {
    if (object.kind == VALUE_UNDEFINED)
        fail_type(run, "", object);
    if (object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE) {
        const Value *found = dict_find(run, object.list, key);
        if (found)
            return *found;
    }
    if (key.kind != VALUE_STRING)
        return undefined_value(text_of("the item"));
    return object.kind == VALUE_LOOP ? loop_attribute(object.loop, key.text) : undefined_value(key.text);
}

static Value bind_method(JinjaRun *run, Value object, const Builtin *method) {
    Value *self = run_allocate(run, sizeof *self);
    *self = object;
    return (Value){.kind = VALUE_FUNCTION, .function = {method, self}};
}

/* As in Jinja, a.b prefers a method to a key, and a['b'] a key to a method. */
Value value_attribute(JinjaRun *run, Value object, Text name) {
    const Builtin *method = method_find(object.kind, name);
    return method ? bind_method(run, object, method) : find_member(run, object, text_value(name));
}

Value value_subscript(JinjaRun *run, Value object, Value key) {
    if (is_integral(key) && (is_list(object) || object.kind == VALUE_STRING)) {
        int64_t index = key.integer < 0 ? key.integer + (int64_t)value_length(run, object) : key.integer;
        if (index >= 0 && is_list(object) && (size_t)index < object.list->count)
            return object.list->items[index];
        if (index >= 0 && !is_list(object)) {
            size_t at = text_offset(run, object.text, (size_t)index);
            int32_t code;
            if (at < object.text.length)
                return text_value(text_slice(object.text, at, text_next(object.text, at, &code)));
        }
    }
    Value found = find_member(run, object, key);
    if (found.kind != VALUE_UNDEFINED || key.kind != VALUE_STRING)
        return found;
    const Builtin *method = method_find(object.kind, key.text);
    return method ? bind_method(run, object, method) : found;
}

/* Returns the start or the stop of a slice as Python does: a negative index counts from the end, and the
 * result is clamped to the sequence. */
static int64_t slice_bound(JinjaRun *run, Value bound, int64_t length, int64_t stride, bool is_start) {
    int64_t low = stride > 0 ? 0 : -1;
    int64_t high = length + low;
    if (bound.kind == VALUE_NONE)
        return (stride > 0) == is_start ? low : high;
    int64_t index = expect_integer(run, bound);
    if (index < 0)
        index += length;
    if (index < low)
        return low;
    return index > high ? high : index;
}

Value value_slice(JinjaRun *run, Value object, Value start, Value stop, Value step) {
    if (!is_list(object) && object.kind != VALUE_STRING)
        fail_type(run, "a list or string to slice", object);
    int64_t length = (int64_t)value_length(run, object);
    int64_t stride = step.kind == VALUE_NONE ? 1 : expect_integer(run, step);
    if (stride == 0 || stride > INT32_MAX || stride < INT32_MIN)
        run_fail(run, STATUS_INVALID, "a slice cannot have the step %lld", (long long)stride);
    int64_t from = slice_bound(run, start, length, stride, true);
    int64_t to = slice_bound(run, stop, length, stride, false);
    if (object.kind == VALUE_STRING && stride == 1)
        return text_value(text_slice(object.text, text_offset(run, object.text, (size_t)from),
                                     text_offset(run, object.text, (size_t)(to > from ? to : from))));

    const List *items = value_items(run, object);
    Value picked = container_value(run, object.kind == VALUE_TUPLE ? VALUE_TUPLE : VALUE_LIST);
    StringBuilder characters = {.run = run};
    for (int64_t i = from; stride > 0 ? i < to : i > to; i += stride) {
        if (object.kind == VALUE_STRING)
            builder_add(&characters, items->items[i].text);
        else
            list_add(run, picked.list, items->items[i]);
    }
    return object.kind == VALUE_STRING ? text_value(builder_text(&characters)) : picked;
}

bool value_contains(JinjaRun *run, Value container, Value item) {
    if (container.kind == VALUE_STRING)
        return text_find(run, container.text, expect_text(run, item), 0) >= 0;
    if (container.kind == VALUE_DICT)
        return dict_find(run, container.list, item) != NULL;
    const List *items = value_items(run, container);
    for (size_t i = 0; i < items->count; i++)
        if (value_equal(run, items->items[i], item))
            return true;
    return false;
}
