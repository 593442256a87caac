#include "runtime/text/schema/decimal.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/big_integer.h"

static bool set_integer(const char *text, Decimal *decimal) {
    const char *digits = text[0] == '-' ? text + 1 : text;
    if (strlen(digits) > MAX_DECIMAL_DIGITS)
        return false;
    decimal->negative = digits != text && strcmp(digits, "0") != 0;
    memcpy(decimal->whole, digits, strlen(digits) + 1);
    decimal->fraction[0] = '\0';
    return true;
}

void decimal_of_double(double value, Decimal *decimal) {
    char text[2 * MAX_DECIMAL_DIGITS];
    snprintf(text, sizeof text, "%.0f", trunc(value));
    set_integer(text, decimal);
    if (value == trunc(value))
        return;
    int places = (int)fmax(-log10(fabs(value)), 1);
    for (;; places++) {
        snprintf(text, sizeof text, "%.*f", places, fabs(value));
        if (strtod(text, NULL) == fabs(value))
            break;
    }
    /* The decimal point depends on the locale, so the digits are counted from the end. */
    size_t length = (size_t)places;
    memcpy(decimal->fraction, text + strlen(text) - length, length + 1);
    decimal->negative = value < 0;
}

bool decimal_of_json(const json_t *value, Decimal *decimal) {
    if (json_is_real(value)) {
        decimal_of_double(json_real_value(value), decimal);
        return true;
    }
    if (!json_is_integer(value))
        return big_integer_digits(value) && set_integer(big_integer_digits(value), decimal);
    char text[24];
    snprintf(text, sizeof text, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    return set_integer(text, decimal);
}

static int compare_integers(const char *a, const char *b) {
    if (strlen(a) != strlen(b))
        return strlen(a) < strlen(b) ? -1 : 1;
    return strcmp(a, b);
}

int decimal_compare(const Decimal *a, const Decimal *b) {
    if (a->negative != b->negative)
        return a->negative ? -1 : 1;
    int order = compare_integers(a->whole, b->whole);
    if (order == 0)
        order = strcmp(a->fraction, b->fraction);
    return a->negative ? -order : order;
}

enum { SCALED_BYTES = 2 * MAX_DECIMAL_DIGITS + 2 };

static void drop_leading_zeros(char *digits) {
    size_t zeros = strspn(digits, "0");
    memmove(digits, digits + zeros, strlen(digits + zeros) + 1);
}

/* Writes the digits of the magnitude times 10^places, without leading zeros. Zero gives an empty string. */
static void scale(const Decimal *decimal, size_t places, char digits[SCALED_BYTES]) {
    char *end = stpcpy(stpcpy(digits, decimal->whole), decimal->fraction);
    size_t padding = places - strlen(decimal->fraction);
    memset(end, '0', padding);
    end[padding] = '\0';
    drop_leading_zeros(digits);
}

static void subtract_integer(char *from, const char *amount) {
    size_t left = strlen(amount);
    int borrowed = 0;
    for (size_t i = strlen(from); i-- > 0;) {
        int digit = from[i] - '0' - borrowed;
        if (left > 0) {
            left--;
            digit -= amount[left] - '0';
        }
        borrowed = digit < 0 ? 1 : 0;
        from[i] = (char)('0' + digit + 10 * borrowed);
    }
    drop_leading_zeros(from);
}

/* This uses long division on the digits, because as doubles 19.99 is not a multiple of 0.01. */
bool decimal_is_multiple(const Decimal *value, const Decimal *step) {
    size_t places = strlen(step->fraction);
    if (strlen(value->fraction) > places)
        return false;
    char dividend[SCALED_BYTES];
    char divisor[SCALED_BYTES];
    char rest[SCALED_BYTES + 1] = "";
    scale(value, places, dividend);
    scale(step, places, divisor);
    for (const char *digit = dividend; *digit; digit++) {
        memcpy(rest + strlen(rest), (char[]){*digit, '\0'}, 2);
        drop_leading_zeros(rest);
        while (compare_integers(rest, divisor) >= 0)
            subtract_integer(rest, divisor);
    }
    return rest[0] == '\0';
}
