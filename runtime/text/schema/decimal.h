/* JSON numbers as decimal digits, so that bounds of any size are exact. */
#ifndef RUNTIME_TEXT_SCHEMA_DECIMAL_H
#define RUNTIME_TEXT_SCHEMA_DECIMAL_H

#include <jansson.h>
#include <stdbool.h>

/* This is enough for any double, on either side of the point. */
enum { MAX_DECIMAL_DIGITS = 400 };

typedef struct {
    bool negative;                         /* never for zero */
    char whole[MAX_DECIMAL_DIGITS + 1];    /* "0", or with no leading zero */
    char fraction[MAX_DECIMAL_DIGITS + 1]; /* with no trailing zero */
} Decimal;

/* A fraction gets the fewest digits that read back as the same double. `value` must be finite. */
void decimal_of_double(double value, Decimal *decimal);
/* Returns false if the value is not a number, or has too many digits. */
bool decimal_of_json(const json_t *value, Decimal *decimal);
/* Returns a negative number, zero or a positive number, as strcmp does. */
int decimal_compare(const Decimal *a, const Decimal *b);
/* Returns whether `value` is a whole multiple of `step`, which must be positive. */
bool decimal_is_multiple(const Decimal *value, const Decimal *step);

#endif
