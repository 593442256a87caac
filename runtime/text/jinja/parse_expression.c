/* Parses expressions by recursive descent. Each function calls the one above it, whose operators bind
 * tighter. */
#include "runtime/text/jinja/syntax.h"

Node *parser_node(TemplateParser *parser, SyntaxKind kind, Node *first) {
    Node *node = run_allocate(parser->run, sizeof *node);
    *node = (Node){.kind = kind, .line = parser->at->line, .first = first};
    return node;
}

void parser_advance(TemplateParser *parser) {
    parser->at = parser->at->next;
    parser->run->line = parser->at->line;
}

static bool is_word(const Lexeme *lexeme, const char *word) {
    return (lexeme->kind == LEX_NAME || lexeme->kind == LEX_SYMBOL) && text_is(lexeme->text, word);
}

bool parser_sees(const TemplateParser *parser, const char *word) {
    return is_word(parser->at, word);
}

bool parser_accept(TemplateParser *parser, const char *word) {
    bool found = parser_sees(parser, word);
    if (found)
        parser_advance(parser);
    return found;
}

void parser_fail(TemplateParser *parser, const char *expected) {
    run_fail(parser->run, STATUS_DAMAGED, "expected %s, found %.*s", expected, TEXT_ARGS(parser->at->text));
}

void parser_expect(TemplateParser *parser, const char *word) {
    if (!parser_accept(parser, word))
        parser_fail(parser, word);
}

Text parser_name(TemplateParser *parser) {
    Text name = parser->at->text;
    if (parser->at->kind != LEX_NAME)
        parser_fail(parser, "a name");
    parser_advance(parser);
    return name;
}

static Node *literal_node(TemplateParser *parser, Value value) {
    Node *node = parser_node(parser, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static Node *container_node(TemplateParser *parser, ValueKind kind, Node *items) {
    Node *node = parser_node(parser, NODE_CONTAINER, NULL);
    node->variant = kind;
    node->items = items;
    return node;
}

/* Members with commas between them, up to `close`. A member may be a chain of nodes. */
static Node *parse_members(TemplateParser *parser, Node *(*member)(TemplateParser *), const char *close) {
    Node *first = NULL;
    Node **tail = &first;
    while (!parser_sees(parser, close)) {
        *tail = member(parser);
        while (*tail)
            tail = &(*tail)->next;
        if (!parser_accept(parser, ","))
            break;
    }
    parser_expect(parser, close);
    return first;
}

Node *parse_tuple(TemplateParser *parser, Node *(*member)(TemplateParser *)) {
    Node *first = member(parser);
    if (!parser_sees(parser, ","))
        return first;
    Node *last = first;
    while (parser_accept(parser, ",") && parser->at->kind != LEX_CLOSE && !parser_sees(parser, ")")) {
        last->next = member(parser);
        last = last->next;
    }
    return container_node(parser, VALUE_TUPLE, first);
}

static Node *parse_entry(TemplateParser *parser) {
    Node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static Node *parse_argument(TemplateParser *parser) {
    Node *node = parser_node(parser, NODE_ARGUMENT, NULL);
    if (parser->at->kind == LEX_NAME && is_word(parser->at->next, "=")) {
        node->name = parser_name(parser);
        parser_advance(parser);
    } else if (parser_accept(parser, "*")) {
        node->variant = 1;
    } else if (parser_accept(parser, "**")) {
        node->variant = 2;
    }
    node->first = parse_expression(parser);
    return node;
}

static Node *parse_literal(TemplateParser *parser) {
    Node *node = literal_node(parser, parser->at->value);
    parser_advance(parser);
    /* As in Python, adjacent strings are one string. */
    while (node->value.kind == VALUE_STRING && parser->at->value.kind == VALUE_STRING) {
        node->value = value_operate(parser->run, OP_CONCAT, node->value, parser->at->value);
        parser_advance(parser);
    }
    return node;
}

static Node *parse_primary(TemplateParser *parser) {
    if (parser->at->kind == LEX_LITERAL)
        return parse_literal(parser);
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return literal_node(parser, boolean_value(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return literal_node(parser, boolean_value(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return literal_node(parser, NONE);
    if (parser_accept(parser, "["))
        return container_node(parser, VALUE_LIST, parse_members(parser, parse_expression, "]"));
    if (parser_accept(parser, "{"))
        return container_node(parser, VALUE_DICT, parse_members(parser, parse_entry, "}"));
    if (parser_accept(parser, "(")) {
        Node *node = parser_sees(parser, ")") ? container_node(parser, VALUE_TUPLE, NULL)
                                              : parse_tuple(parser, parse_expression);
        parser_expect(parser, ")");
        return node;
    }
    if (parser->at->kind != LEX_NAME)
        parser_fail(parser, "an expression");
    Node *node = parser_node(parser, NODE_NAME, NULL);
    node->name = parser_name(parser);
    return node;
}

static Node *parse_slice_bound(TemplateParser *parser) {
    return parser_sees(parser, ":") || parser_sees(parser, "]") ? literal_node(parser, NONE)
                                                                : parse_expression(parser);
}

static Node *parse_subscript(TemplateParser *parser, Node *subject) {
    Node *node = parser_node(parser, NODE_SUBSCRIPT, subject);
    Node *start = parse_slice_bound(parser);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = start;
        start->next = parse_slice_bound(parser);
        start->next->next =
            parser_accept(parser, ":") ? parse_slice_bound(parser) : literal_node(parser, NONE);
    } else {
        node->second = start;
    }
    parser_expect(parser, "]");
    return node;
}

static Node *parse_postfix(TemplateParser *parser, Node *node) {
    for (;;) {
        if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parser_node(parser, NODE_CALL, node);
            node->items = parse_members(parser, parse_argument, ")");
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->at->value.kind == VALUE_INTEGER) {
            node = parser_node(parser, NODE_SUBSCRIPT, node);
            node->second = parse_literal(parser);
        } else {
            node = parser_node(parser, NODE_ATTRIBUTE, node);
            node->name = parser_name(parser);
        }
    }
}

Node *parse_filter(TemplateParser *parser, Node *subject) {
    Node *node = parser_node(parser, NODE_FILTER, subject);
    node->name = parser_name(parser);
    if (parser_accept(parser, "("))
        node->items = parse_members(parser, parse_argument, ")");
    return node;
}

/* A test takes one argument without brackets: x is divisibleby 3. */
static Node *parse_test(TemplateParser *parser, Node *subject) {
    bool negated = parser_accept(parser, "not");
    bool bracketed = is_word(parser->at->next, "(");
    Node *node = parse_filter(parser, subject);
    node->kind = NODE_TEST;
    bool is_name = parser->at->kind == LEX_NAME && !parser_sees(parser, "else") &&
                   !parser_sees(parser, "or") && !parser_sees(parser, "and") && !parser_sees(parser, "if");
    if (!bracketed &&
        (is_name || parser->at->kind == LEX_LITERAL || parser_sees(parser, "[") || parser_sees(parser, "{")))
        node->items = parser_node(parser, NODE_ARGUMENT, parse_postfix(parser, parse_primary(parser)));
    return negated ? parser_node(parser, NODE_NOT, node) : node;
}

static Node *parse_signed(TemplateParser *parser) {
    int sign;
    if (parser_accept(parser, "-"))
        sign = -1;
    else if (parser_accept(parser, "+"))
        sign = 1;
    else
        return parse_postfix(parser, parse_primary(parser));
    run_enter(parser->run);
    Node *node = parser_node(parser, NODE_BINARY, parse_signed(parser));
    node->variant = OP_MULTIPLY;
    node->second = literal_node(parser, integer_value(sign));
    run_leave(parser->run);
    return node;
}

static Node *parse_filtered(TemplateParser *parser) {
    for (Node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

enum { LEVEL_COMPARE, LEVEL_SUM, LEVEL_CONCAT, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_COUNT };

static bool accept_operator(TemplateParser *parser, int level, Operator *op) {
    static const struct {
        const char *word;
        int level;
    } operators[] = {
        [OP_ADD] = {"+", LEVEL_SUM},
        [OP_SUBTRACT] = {"-", LEVEL_SUM},
        [OP_MULTIPLY] = {"*", LEVEL_PRODUCT},
        [OP_DIVIDE] = {"/", LEVEL_PRODUCT},
        [OP_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
        [OP_MODULO] = {"%", LEVEL_PRODUCT},
        [OP_POWER] = {"**", LEVEL_POWER},
        [OP_CONCAT] = {"~", LEVEL_CONCAT},
        [OP_EQUAL] = {"==", LEVEL_COMPARE},
        [OP_NOT_EQUAL] = {"!=", LEVEL_COMPARE},
        [OP_LESS] = {"<", LEVEL_COMPARE},
        [OP_LESS_EQUAL] = {"<=", LEVEL_COMPARE},
        [OP_GREATER] = {">", LEVEL_COMPARE},
        [OP_GREATER_EQUAL] = {">=", LEVEL_COMPARE},
        [OP_IN] = {"in", LEVEL_COMPARE},
        [OP_NOT_IN] = {"not", LEVEL_COMPARE},
    };
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level == level && parser_accept(parser, operators[i].word)) {
            *op = (Operator)i;
            if (*op == OP_NOT_IN)
                parser_expect(parser, "in");
            return true;
        }
    }
    return false;
}

static Node *parse_arithmetic(TemplateParser *parser, int level) {
    if (level == LEVEL_COUNT)
        return parse_filtered(parser);
    Node *node = parse_arithmetic(parser, level + 1);
    for (Operator op; accept_operator(parser, level, &op);) {
        node = parser_node(parser, NODE_BINARY, node);
        node->variant = op;
        node->second = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static Node *parse_comparison(TemplateParser *parser) {
    Node *left = parse_arithmetic(parser, LEVEL_SUM);
    Node *links = NULL;
    Node **tail = &links;
    for (Operator op; accept_operator(parser, LEVEL_COMPARE, &op); tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_ARGUMENT, parse_arithmetic(parser, LEVEL_SUM));
        (*tail)->variant = op;
    }
    if (!links)
        return left;
    Node *node = parser_node(parser, NODE_COMPARE, left);
    node->items = links;
    return node;
}

static Node *parse_negation(TemplateParser *parser) {
    run_enter(parser->run);
    Node *node = parser_accept(parser, "not") ? parser_node(parser, NODE_NOT, parse_negation(parser))
                                              : parse_comparison(parser);
    run_leave(parser->run);
    return node;
}

static Node *parse_logic(TemplateParser *parser, const char *word, SyntaxKind kind,
                         Node *(*operand)(TemplateParser *)) {
    Node *node = operand(parser);
    while (parser_accept(parser, word)) {
        node = parser_node(parser, kind, node);
        node->second = operand(parser);
    }
    return node;
}

static Node *parse_conjunction(TemplateParser *parser) {
    return parse_logic(parser, "and", NODE_AND, parse_negation);
}

Node *parse_disjunction(TemplateParser *parser) {
    return parse_logic(parser, "or", NODE_OR, parse_conjunction);
}

Node *parse_expression(TemplateParser *parser) {
    run_enter(parser->run);
    Node *node = parse_disjunction(parser);
    while (parser_accept(parser, "if")) {
        Node *choice = parser_node(parser, NODE_CHOICE, parse_disjunction(parser));
        choice->second = node;
        choice->third =
            parser_accept(parser, "else") ? parse_expression(parser) : literal_node(parser, UNDEFINED);
        node = choice;
    }
    run_leave(parser->run);
    return node;
}
