/* How built-ins are called, and the global functions. */
#include <time.h>

#include "runtime/text/jinja/value.h"

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

Value call_argument(JinjaRun *run, const JinjaCall *call, size_t index, const char *name, Value fallback) {
    if (index < call->positional.count)
        return call->positional.items[index];
    const Value *found = name ? dict_find(run, &call->named, string_value(name)) : NULL;
    return found ? *found : fallback;
}

Value builtin_call(JinjaRun *run, const Builtin *builtin, JinjaCall call) {
    call.variant = builtin->variant;
    run_enter(run);
    Value result = builtin->function(run, &call);
    run_leave(run);
    return result;
}

const Builtin *builtin_find(const Builtin *table, Text name) {
    for (; table->name && name.length; table++)
        if (table->name[0] == name.data[0] && text_is(name, table->name))
            return table;
    return NULL;
}

static Value make_range(JinjaRun *run, const JinjaCall *call) {
    bool has_start = call->positional.count > 1;
    int64_t at = has_start ? expect_integer(run, call->positional.items[0]) : 0;
    int64_t stop = expect_integer(run, call_argument(run, call, has_start ? 1 : 0, NULL, NONE));
    int64_t step = expect_integer(run, call_argument(run, call, 2, NULL, integer_value(1)));
    if (!step)
        run_fail(run, STATUS_INVALID, "a range cannot have the step 0");
    Value range = container_value(run, VALUE_LIST);
    while (step > 0 ? at < stop : at > stop) {
        if (range.list->count == MAX_RANGE)
            run_fail(run, STATUS_INVALID, "a range has more than %d items", MAX_RANGE);
        list_add(run, range.list, integer_value(at));
        bool overflow = __builtin_add_overflow(at, step, &at);
        if (overflow)
            break;
    }
    return range;
}

/* Implements dict() and namespace(). The variant is the kind of value to make. */
static Value make_dict(JinjaRun *run, const JinjaCall *call) {
    Value dict = container_value(run, VALUE_DICT);
    JinjaCall update = *call;
    update.self = dict;
    builtin_call(run, method_find(VALUE_DICT, text_of("update")), update);
    dict.kind = (ValueKind)call->variant;
    return dict;
}

static Value raise_exception(JinjaRun *run, const JinjaCall *call) {
    Text message = value_text(run, call_argument(run, call, 0, "message", UNDEFINED));
    run_fail(run, STATUS_INVALID, "%.*s", TEXT_ARGS(message));
}

static Value strftime_now(JinjaRun *run, const JinjaCall *call) {
    Text format = expect_text(run, call_argument(run, call, 0, "format", NONE));
    time_t now = run->now ? (time_t)run->now : time(NULL);
    struct tm local;
    char date[256];
    if (!localtime_r(&now, &local))
        run_fail(run, STATUS_IO, "cannot read the local time");
/* The format is the template's, which is safe: strftime has no arguments that it could misread. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t length = strftime(date, sizeof date, text_copy(run, format).data, &local);
#pragma GCC diagnostic pop
    if (!length && format.length)
        run_fail(run, STATUS_UNSUPPORTED, "a date is longer than %zu bytes", sizeof date - 1);
    return text_value(text_copy(
        run, (Text){.data = date, .length = (uint32_t)length, .all_foreign = text_any_foreign(format)}));
}

const Builtin GLOBALS[] = {
    {"range", make_range, 0},
    {"dict", make_dict, VALUE_DICT},
    {"namespace", make_dict, VALUE_NAMESPACE},
    {"raise_exception", raise_exception, 0},
    {"strftime_now", strftime_now, 0},
    {0},
};
