#include "runtime/text/schema/document.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/regex.h"
#include "runtime/text/schema/decimal.h"

enum { MAX_SEGMENT = 512, MAX_URI = 1024, MAX_DEPTH = 256 };

typedef struct {
    char text[MAX_URI];
} Uri;

/* The schema is walked twice: first for what "$id" and "$anchor" name, and then for the references. */
typedef struct {
    SchemaDocument *document;
    json_t *named; /* by URI */
    bool resolving;
    int depth;
    Status status; /* the first failure; the walk goes on */
} DocumentWalk;

/* What the value of a keyword contains. */
typedef enum { HOLDS_DATA, HOLDS_SCHEMAS, HOLDS_NAMED_SCHEMAS, HOLDS_UNKNOWN } Holding;

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(*words, word) != 0)
        words++;
    return *words;
}

static Holding holding_of(const char *keyword) {
    static const char *const data[] = {"const", "enum", "default", "examples", NULL};
    static const char *const named[] = {
        "properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions", NULL};
    static const char *const schemas[] = {"allOf",
                                          "anyOf",
                                          "oneOf",
                                          "not",
                                          "if",
                                          "then",
                                          "else",
                                          "items",
                                          "prefixItems",
                                          "additionalItems",
                                          "contains",
                                          "additionalProperties",
                                          "propertyNames",
                                          "unevaluatedItems",
                                          "unevaluatedProperties",
                                          NULL};
    if (is_among(keyword, data))
        return HOLDS_DATA;
    if (is_among(keyword, named))
        return HOLDS_NAMED_SCHEMAS;
    return is_among(keyword, schemas) ? HOLDS_SCHEMAS : HOLDS_UNKNOWN;
}

/* Returns the length of the URI's "scheme://host" or "scheme:", or 0 if it has neither. */
static size_t origin_length(const char *uri) {
    size_t scheme = strcspn(uri, ":/#");
    if (uri[scheme] != ':')
        return 0;
    return strncmp(uri + scheme, "://", 3) == 0 ? scheme + 3 + strcspn(uri + scheme + 3, "/#") : scheme + 1;
}

static size_t folder_length(const char *uri, size_t length) {
    size_t origin = origin_length(uri);
    while (length > origin && uri[length - 1] != '/')
        length--;
    return length;
}

/* Resolves a reference against a base URI, which must have no fragment. */
static Uri resolve_uri(const char *base, const char *reference) {
    size_t kept = folder_length(base, strlen(base));
    if (origin_length(reference) > 0)
        kept = 0;
    else if (reference[0] == '#' || reference[0] == '\0')
        kept = strlen(base);
    else if (reference[0] == '/')
        kept = origin_length(base);
    while (strncmp(reference, "./", 2) == 0 || strncmp(reference, "../", 3) == 0) {
        if (reference[1] == '.' && kept > origin_length(base) + 1)
            kept = folder_length(base, kept - 1);
        reference = strchr(reference, '/') + 1;
    }
    Uri uri;
    snprintf(uri.text, sizeof uri.text, "%.*s%s", (int)kept, base, reference);
    return uri;
}

/* Undoes the escapes of a URI and of a JSON Pointer. */
static bool decode_segment(Span segment, char *key) {
    if (segment.length >= MAX_SEGMENT)
        return false;
    for (size_t at = 0; at < segment.length; at++) {
        const char *text = segment.data + at;
        if (text[0] == '~' && at + 1 < segment.length) {
            *key++ = text[1] == '1' ? '/' : '~';
            at++;
        } else if (text[0] == '%' && at + 2 < segment.length && isxdigit((unsigned char)text[1])) {
            *key++ = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            at += 2;
        } else {
            *key++ = text[0];
        }
    }
    *key = '\0';
    return true;
}

static json_t *follow_pointer(json_t *schema, Span pointer) {
    Span slash = span_of("/");
    while (schema && pointer.length > 0) {
        char key[MAX_SEGMENT];
        size_t end = 1 + span_find(span_from(pointer, 1), slash);
        if (!span_starts(pointer, slash) || !decode_segment(span_slice(pointer, 1, end), key))
            return NULL;
        schema = json_is_array(schema) ? json_array_get(schema, strtoul(key, NULL, 10))
                                       : json_object_get(schema, key);
        pointer = span_from(pointer, end);
    }
    return schema;
}

static json_t *find_target(const DocumentWalk *walk, const char *base, const char *reference) {
    Uri uri = resolve_uri(base, reference);
    char *mark = strchr(uri.text, '#');
    if (mark && mark[1] != '/' && mark[1] != '\0')
        return json_object_get(walk->named, uri.text);
    Span pointer = span_of(mark ? mark + 1 : "");
    if (mark)
        *mark = '\0';
    json_t *target = follow_pointer(json_object_get(walk->named, uri.text), pointer);
    /* Some generators give each definition an "$id", and still point from the root. */
    return target || reference[0] != '#' ? target : follow_pointer((json_t *)walk->document->root, pointer);
}

typedef struct {
    char text[24];
} SchemaAddress;

static SchemaAddress address_of(const json_t *schema) {
    SchemaAddress address;
    snprintf(address.text, sizeof address.text, "%p", (const void *)schema);
    return address;
}

static Status check_types_of_keywords(const json_t *schema) {
    static const char *const lists[] = {"allOf", "anyOf", "oneOf", "enum", "prefixItems"};
    static const char *const numbers[] = {"minimum",     "maximum",       "multipleOf",   "minLength",
                                          "maxLength",   "minItems",      "maxItems",     "minContains",
                                          "maxContains", "minProperties", "maxProperties"};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (json_object_get(schema, lists[i]) && !json_is_array(json_object_get(schema, lists[i])))
            return FAIL(STATUS_INVALID, "a schema's \"%s\" must be a list", lists[i]);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        Decimal number;
        const json_t *stated = json_object_get(schema, numbers[i]);
        if (stated && !decimal_of_json(stated, &number))
            return FAIL(STATUS_INVALID, "a schema's \"%s\" must be a number of at most %d digits", numbers[i],
                        MAX_DECIMAL_DIGITS);
    }
    if (json_object_get(schema, "properties") && !json_is_object(json_object_get(schema, "properties")))
        return FAIL(STATUS_INVALID, "a schema's \"properties\" must be an object");
    if (!schema_stated_types(schema))
        return FAIL(STATUS_INVALID,
                    "a schema's \"type\" must be null, boolean, integer, number, string, array or object");
    return STATUS_OK;
}

static Status check_keywords(const DocumentWalk *walk, const json_t *schema) {
    if (!json_is_object(schema))
        return json_is_boolean(schema) ? STATUS_OK
                                       : FAIL(STATUS_INVALID, "a schema must be an object, true or false");
    TRY(check_types_of_keywords(schema));
    if (json_object_get(schema, "$dynamicRef") || json_object_get(schema, "$recursiveRef"))
        return FAIL(STATUS_INVALID, "\"$dynamicRef\" and \"$recursiveRef\" are not supported; use \"$ref\"");
    const json_t *reference = json_object_get(schema, "$ref");
    if (reference && !schema_target(walk->document, schema))
        return FAIL(STATUS_INVALID, "the \"$ref\" \"%.200s\" points to nothing in the schema",
                    span_of_json(reference).data);
    const json_t *pattern = json_object_get(schema, "pattern");
    if (pattern)
        TRY(json_is_string(pattern) ? regex_check(span_of_json(pattern))
                                    : FAIL(STATUS_INVALID, "a schema's \"pattern\" must be a string"));
    if (json_object_size(json_object_get(schema, "patternProperties")) >= MAX_PROPERTY_SCHEMAS)
        return FAIL(STATUS_INVALID, "\"patternProperties\" must have fewer than %d patterns",
                    MAX_PROPERTY_SCHEMAS);
    const char *key;
    json_t *member;
    json_object_foreach(json_object_get(schema, "patternProperties"), key, member) {
        TRY(regex_check(span_of(key)));
    }
    return STATUS_OK;
}

static void set_entry(DocumentWalk *walk, json_t *table, const char *key, json_t *schema) {
    if (schema && !json_object_get(table, key) && json_object_set_nocheck(table, key, schema) != 0)
        walk->status = FAIL_NO_MEMORY();
}

/* Records the schema under the URIs that its "$id" and anchors give it, and returns the base for the URIs
 * inside it. Older drafts write an anchor as an "$id" of "#name". */
static Uri note_names(DocumentWalk *walk, json_t *schema, const char *outer_base) {
    Span id = span_of_json(json_object_get(schema, "$id"));
    Uri base = resolve_uri(outer_base, id.data);
    if (id.length > 0 && id.data[0] == '#')
        set_entry(walk, walk->named, base.text, schema);
    base.text[strcspn(base.text, "#")] = '\0';
    if ((id.length > 0 && id.data[0] != '#') || schema == walk->document->root)
        set_entry(walk, walk->named, base.text, schema);
    static const char *const anchors[] = {"$anchor", "$dynamicAnchor"};
    for (size_t i = 0; i < COUNT_OF(anchors); i++) {
        const char *name = json_string_value(json_object_get(schema, anchors[i]));
        Uri uri;
        if (name && snprintf(uri.text, sizeof uri.text, "%s#%s", base.text, name) < MAX_URI)
            set_entry(walk, walk->named, uri.text, schema);
    }
    return base;
}

/* Under a keyword that we do not know, an object may or may not be a schema, so it is indexed but not
 * checked. */
static void visit(DocumentWalk *walk, json_t *schema, const char *outer_base, bool certain);

static void visit_keyword(DocumentWalk *walk, const char *keyword, json_t *value, const char *base,
                          bool certain) {
    Holding holding = holding_of(keyword);
    const char *name;
    json_t *inner;
    certain &= holding != HOLDS_UNKNOWN;
    if (holding == HOLDS_NAMED_SCHEMAS) {
        json_object_foreach(value, name, inner) {
            if (!json_is_array(inner) || strcmp(keyword, "dependencies") != 0)
                visit(walk, inner, base, certain);
        }
    } else if (holding != HOLDS_DATA && json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            visit(walk, json_array_get(value, i), base, certain);
    } else if (holding != HOLDS_DATA) {
        visit(walk, value, base, certain);
    }
}

static void visit(DocumentWalk *walk, json_t *schema, const char *outer_base, bool certain) {
    if (walk->depth == MAX_DEPTH) {
        walk->status = FAIL(STATUS_INVALID, "the schema is too deep: the limit is %d levels", MAX_DEPTH);
        return;
    }
    Uri base = note_names(walk, schema, outer_base);
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (walk->resolving && reference)
        set_entry(walk, walk->document->targets, address_of(schema).text,
                  find_target(walk, base.text, reference));
    if (walk->resolving && certain && walk->status == STATUS_OK)
        walk->status = check_keywords(walk, schema);
    const char *keyword;
    json_t *value;
    walk->depth++;
    json_object_foreach(schema, keyword, value) {
        visit_keyword(walk, keyword, value, base.text, certain);
    }
    walk->depth--;
}

Status schema_document_open(const json_t *root, SchemaDocument *document) {
    *document = (SchemaDocument){.root = root, .targets = json_object()};
    if (!root)
        return STATUS_OK;
    DocumentWalk walk = {.document = document, .named = json_object()};
    visit(&walk, (json_t *)root, "", true);
    walk.resolving = true;
    visit(&walk, (json_t *)root, "", true);
    json_decref(walk.named);
    return walk.status;
}

void schema_document_release(SchemaDocument *document) {
    json_decref(document->targets);
}

const json_t *schema_target(const SchemaDocument *document, const json_t *schema) {
    return json_object_get(schema, "$ref") ? json_object_get(document->targets, address_of(schema).text)
                                           : NULL;
}
