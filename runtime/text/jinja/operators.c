/* The binary operators, with Python's meaning except that integers have 64 bits. */
#include <math.h>

#include "runtime/text/jinja/value.h"

static Value join_texts(JinjaRun *run, Text a, Text b, bool markup) {
    StringBuilder out = {.run = run};
    builder_reserve(&out, (size_t)a.length + b.length);
    builder_add(&out, markup ? text_escape_html(run, a) : a);
    builder_add(&out, markup ? text_escape_html(run, b) : b);
    Value joined = text_value(builder_text(&out));
    joined.text.markup = markup;
    return joined;
}

static Value repeat(JinjaRun *run, Value sequence, int64_t count) {
    if (sequence.kind == VALUE_STRING) {
        StringBuilder out = {.run = run};
        builder_repeat(&out, sequence.text, count);
        return text_value(builder_text(&out));
    }
    Value result = container_value(run, sequence.kind);
    for (; count > 0 && sequence.list->count; count--)
        list_extend(run, result.list, sequence.list);
    return result;
}

/* Raises to a power by repeated squaring, and returns true if the result does not fit. */
static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static int64_t operate_on_integers(JinjaRun *run, Operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow;
    switch (op) {
    case OP_ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case OP_SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case OP_MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case OP_POWER: overflow = power_overflows(a, b, &result); break;
    default:
        overflow = b == 0 || (a == INT64_MIN && b == -1);
        if (!overflow) {
            /* Python rounds a quotient down, where C rounds it towards zero. */
            int64_t quotient = a / b;
            int64_t remainder = a % b;
            if (remainder != 0 && (a < 0) != (b < 0)) {
                quotient--;
                remainder += b;
            }
            result = op == OP_MODULO ? remainder : quotient;
        }
    }
    if (overflow)
        run_fail(run, STATUS_UNSUPPORTED, "an integer does not fit in 64 bits");
    return result;
}

static double operate_on_floats(Operator op, double a, double b) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_POWER: return pow(a, b);
    default: break;
    }
    double rest = fmod(a, b);
    rest += rest != 0 && (rest < 0) != (b < 0) ? b : 0;
    return op == OP_MODULO ? rest : round((a - rest) / b);
}

static Value calculate(JinjaRun *run, Operator op, Value a, Value b) {
    if (op == OP_ADD && a.kind == VALUE_STRING) {
        Text right = expect_text(run, b);
        return join_texts(run, a.text, right, a.text.markup || right.markup);
    }
    if (op == OP_ADD && is_list(a)) {
        if (!is_list(b))
            fail_type(run, "a list to add to a list", b);
        Value joined = list_copy(run, a.list, a.kind);
        list_extend(run, joined.list, b.list);
        return joined;
    }
    if (op == OP_MULTIPLY && (a.kind == VALUE_STRING || is_list(a)))
        return repeat(run, a, expect_integer(run, b));
    if (op == OP_MULTIPLY && (b.kind == VALUE_STRING || is_list(b)))
        return repeat(run, b, expect_integer(run, a));
    if (op == OP_MODULO && a.kind == VALUE_STRING)
        return text_value(format_percent(run, a.text, b));

    double x = expect_number(run, a);
    double y = expect_number(run, b);
    if (y == 0 && (op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO))
        run_fail(run, STATUS_INVALID, "division by zero");
    if (is_integral(a) && is_integral(b) && op != OP_DIVIDE && (op != OP_POWER || y >= 0))
        return integer_value(operate_on_integers(run, op, a.integer, b.integer));
    return float_value(operate_on_floats(op, x, y));
}

Value value_operate(JinjaRun *run, Operator op, Value a, Value b) {
    switch (op) {
    case OP_CONCAT: return join_texts(run, value_text(run, a), value_text(run, b), false);
    case OP_EQUAL: return boolean_value(value_equal(run, a, b));
    case OP_NOT_EQUAL: return boolean_value(!value_equal(run, a, b));
    case OP_LESS: return boolean_value(value_compare(run, a, b) < 0);
    case OP_LESS_EQUAL: return boolean_value(value_compare(run, a, b) <= 0);
    case OP_GREATER: return boolean_value(value_compare(run, a, b) > 0);
    case OP_GREATER_EQUAL: return boolean_value(value_compare(run, a, b) >= 0);
    case OP_IN: return boolean_value(value_contains(run, b, a));
    case OP_NOT_IN: return boolean_value(!value_contains(run, b, a));
    default: return calculate(run, op, a, b);
    }
}
