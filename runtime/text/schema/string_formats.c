/* The patterns follow RFC 3339, 3986, 5321 and 9562, less what common validators refuse: the year 0, leap
 * seconds, and e-mail addresses with quotes or with no dot in the domain. */
#include "runtime/text/schema/string_formats.h"

#include "io/base/basics.h"

#define MULTIPLE_OF_FOUR "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(\\d\\d" MULTIPLE_OF_FOUR "|" MULTIPLE_OF_FOUR "00)-02-29"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "((?!0000)\\d{4}-" MONTH_AND_DAY "|" LEAP_DAY ")"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"

#define SOME(unit) "\\d{1,6}" unit
#define UNITS(large, middle, small)                                                                          \
    "(" SOME(large) "(" SOME(middle) "(" SOME(small) ")?)?|" SOME(middle) "(" SOME(small) ")?|" SOME(        \
        small) ")"
#define DURATION                                                                                             \
    "P(" SOME("W") "|" UNITS("Y", "M", "D") "(T" UNITS("H", "M", "S") ")?|T" UNITS("H", "M", "S") ")"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
/* This matches from 1 to `most` + 1 groups. */
#define GROUPS(most) GROUP "(:" GROUP "){0," #most "}"
/* "::" stands for the groups that are left out, so fewer may follow it the more come before. */
// clang-format off
#define IPV6                                 \
    "(" GROUP "(:" GROUP "){7}"              \
    "|::(" GROUPS(6) ")?"                    \
    "|" GROUPS(6) "::"                       \
    "|" GROUP "::" GROUPS(5)                 \
    "|" GROUPS(1) "::" GROUPS(4)             \
    "|" GROUPS(2) "::" GROUPS(3)             \
    "|" GROUPS(3) "::" GROUPS(2)             \
    "|" GROUPS(4) "::" GROUPS(1)             \
    "|" GROUPS(5) "::" GROUP                 \
    "|::(ffff:)?" IPV4 ")"
// clang-format on

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define ATOM "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[a-zA-Z]{2,}"

#define URI_CHARACTER(more) "([a-zA-Z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define HOST "(" URI_CHARACTER("") "*|\\[" IPV6 "\\])"
#define AUTHORITY "(" URI_CHARACTER(":") "*@)?" HOST "(:\\d{1,5})?"
#define PATH URI_CHARACTER(":@/")
#define QUERY URI_CHARACTER(":@/?") "*"
#define URI                                                                                                  \
    "[a-zA-Z][a-zA-Z0-9+.-]*:(//" AUTHORITY "(/" PATH "*)?|(?!//)" PATH "+)(\\?" QUERY ")?(#" QUERY ")?"

#define WHOLE(pattern) ("^" pattern "$")

Span schema_format_pattern(const json_t *schema) {
    /* pydantic names the versions of a UUID. */
    static const char *const formats[][2] = {
        {"date", WHOLE(DATE)},
        {"time", WHOLE(TIME)},
        {"date-time", WHOLE(DATE "T" TIME)},
        {"duration", WHOLE(DURATION)},
        {"uuid", WHOLE(UUID(HEX, HEX))},
        {"uuid1", WHOLE(UUID("1", "[89abAB]"))},
        {"uuid3", WHOLE(UUID("3", "[89abAB]"))},
        {"uuid4", WHOLE(UUID("4", "[89abAB]"))},
        {"uuid5", WHOLE(UUID("5", "[89abAB]"))},
        {"uuid7", WHOLE(UUID("7", "[89abAB]"))},
        {"email", WHOLE(EMAIL)},
        {"hostname", WHOLE(LABEL "(\\." LABEL ")*")},
        {"ipv4", WHOLE(IPV4)},
        {"ipv6", WHOLE(IPV6)},
        {"uri", WHOLE(URI)},
    };
    Span name = span_of_json(json_object_get(schema, "format"));
    /* zod names a time format beside a pattern that has no time zone. No text fits both, so the pattern
     * wins. */
    bool has_own_pattern = json_object_get(schema, "pattern") && span_ends(name, span_of("time"));
    for (size_t i = 0; !has_own_pattern && i < COUNT_OF(formats); i++)
        if (span_equal(name, span_of(formats[i][0])))
            return span_of(formats[i][1]);
    return span_of("");
}
