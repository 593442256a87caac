/* jansson has no integers beyond 64 bits, but identifiers and the bounds of schemas do. Inside a tree, such
 * an integer is a string of a fixed tag and its digits: it is quoted before a text is parsed, and unquoted
 * once one is printed. */
#ifndef IO_BASE_BIG_INTEGER_H
#define IO_BASE_BIG_INTEGER_H

#include <jansson.h>

/* Copies JSON text, and returns the copy's length. With `to` NULL it only measures. */
size_t big_integers_quote(char *to, const char *text, size_t length);
/* Works in place, and returns the new length. `flags`, unless NULL, has a byte for each of the text's, and
 * loses the same ones. */
size_t big_integers_unquote(char *text, char *flags, size_t length);
/* The sign and digits of a quoted integer. NULL for any other value. */
const char *big_integer_digits(const json_t *value);

#endif
