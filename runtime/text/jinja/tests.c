/* Jinja's tests, which are the names that may follow "is". */
#include "runtime/text/jinja/value.h"

#define KIND(name) (1 << VALUE_##name)

/* Jinja's undefined value has a length and can be iterated. */
enum { SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT) };

static Value has_kind(JinjaRun *run, const JinjaCall *call) {
    (void)run;
    return boolean_value(call->variant & (1 << call->self.kind));
}

static Value is_boolean(JinjaRun *run, const JinjaCall *call) {
    (void)run;
    return boolean_value(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->variant);
}

static Value compares(JinjaRun *run, const JinjaCall *call) {
    return value_operate(run, (Operator)call->variant, call->self,
                         call_argument(run, call, 0, NULL, UNDEFINED));
}

static Value is_same(JinjaRun *run, const JinjaCall *call) {
    Value a = call->self;
    Value b = call_argument(run, call, 0, NULL, UNDEFINED);
    bool has_identity = is_list(a) || a.kind == VALUE_DICT;
    return boolean_value(a.kind == b.kind && (has_identity ? a.list == b.list : value_equal(run, a, b)));
}

static Value has_remainder(JinjaRun *run, const JinjaCall *call) {
    Value divisor = call_argument(run, call, 0, "num", integer_value(2));
    return boolean_value(
        value_equal(run, value_operate(run, OP_MODULO, call->self, divisor), integer_value(call->variant)));
}

static Value has_case(JinjaRun *run, const JinjaCall *call) {
    const Builtin *method =
        method_find(VALUE_STRING, text_of(call->variant == CASE_LOWER ? "islower" : "isupper"));
    return builtin_call(run, method, (JinjaCall){.self = text_value(value_text(run, call->self))});
}

static Value is_filter(JinjaRun *run, const JinjaCall *call) {
    return boolean_value(filter_find(expect_text(run, call->self)) != NULL);
}

static const Builtin TESTS[] = {
    {"defined", has_kind, ~KIND(UNDEFINED)},
    {"undefined", has_kind, KIND(UNDEFINED)},
    {"none", has_kind, KIND(NONE)},
    {"string", has_kind, KIND(STRING)},
    {"mapping", has_kind, KIND(DICT)},
    {"sequence", has_kind, SEQUENCES},
    {"iterable", has_kind, SEQUENCES | KIND(GENERATOR) | KIND(LOOP)},
    {"boolean", has_kind, KIND(BOOLEAN)},
    {"integer", has_kind, KIND(INTEGER)},
    {"float", has_kind, KIND(FLOAT)},
    {"number", has_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT)},
    {"callable", has_kind, KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)},
    {"true", is_boolean, true},
    {"false", is_boolean, false},
    {"sameas", is_same, 0},
    {"even", has_remainder, 0},
    {"odd", has_remainder, 1},
    {"divisibleby", has_remainder, 0},
    {"lower", has_case, CASE_LOWER},
    {"upper", has_case, CASE_UPPER},
    {"filter", is_filter, 0},
    {"in", compares, OP_IN},
    {"==", compares, OP_EQUAL},
    {"eq", compares, OP_EQUAL},
    {"equalto", compares, OP_EQUAL},
    {"!=", compares, OP_NOT_EQUAL},
    {"ne", compares, OP_NOT_EQUAL},
    {"<", compares, OP_LESS},
    {"lt", compares, OP_LESS},
    {"lessthan", compares, OP_LESS},
    {"<=", compares, OP_LESS_EQUAL},
    {"le", compares, OP_LESS_EQUAL},
    {">", compares, OP_GREATER},
    {"gt", compares, OP_GREATER},
    {"greaterthan", compares, OP_GREATER},
    {">=", compares, OP_GREATER_EQUAL},
    {"ge", compares, OP_GREATER_EQUAL},
    {0},
};

bool test_apply(JinjaRun *run, Text name, JinjaCall call) {
    const Builtin *test = builtin_find(TESTS, name);
    if (!test)
        run_fail(run, STATUS_UNSUPPORTED, "the test '%.*s' is not supported", TEXT_ARGS(name));
    return value_truth(builtin_call(run, test, call));
}
