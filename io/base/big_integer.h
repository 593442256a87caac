/* jansson has no integers beyond 64 bits, but identifiers and the bounds of schemas do. Inside a tree, such
 * an integer is a string of a fixed tag and its digits: it is quoted before a text is parsed, and unquoted
 * once one is printed. */
#ifndef IO_BASE_BIG_INTEGER_H
#define IO_BASE_BIG_INTEGER_H

#include <jansson.h>

#include "io/base/bytes.h"

#define BIG_INTEGER_TAG "big-integer-5d1c7e93b0a4:"

/* Tells whether the text is a JSON integer that does not fit in 64 bits. */
bool is_big_integer(Span number);
/* Turns quoted integers in printed text back into bare ones, in place, and returns the new length. `flags`,
 * unless NULL, has a byte for each of the text's, and loses the same ones. */
size_t big_integers_unquote(char *text, char *flags, size_t length);
/* Returns the sign and digits of a quoted integer, or NULL for any other value. */
const char *big_integer_digits(const json_t *value);

#endif
