/* Parses tags. Block assignments, filter blocks and call blocks become expressions around a captured body. */
#include "runtime/text/jinja/syntax.h"

static Node *parse_body(TemplateParser *parser);

static void expect_close(TemplateParser *parser) {
    if (parser->at->kind != LEX_CLOSE)
        parser_fail(parser, "the end of the tag");
    parser_advance(parser);
}

/* Parses the end of the opening tag, the body, and the closing tag up to its name. */
static Node *parse_block(TemplateParser *parser, const char *closer) {
    expect_close(parser);
    Node *body = parse_body(parser);
    parser_expect(parser, closer);
    return body;
}

/* Parses a block whose output becomes a value, and which "break" therefore cannot leave. */
static Node *parse_closed_block(TemplateParser *parser, const char *closer) {
    int loops = parser->loops;
    parser->loops = 0;
    Node *body = parse_block(parser, closer);
    parser->loops = loops;
    return body;
}

static Node *parse_target(TemplateParser *parser) {
    Node *node;
    if (parser_accept(parser, "(")) {
        run_enter(parser->run);
        node = parse_tuple(parser, parse_target);
        run_leave(parser->run);
        parser_expect(parser, ")");
        return node;
    }
    node = parser_node(parser, NODE_NAME, NULL);
    node->name = parser_name(parser);
    if (parser_accept(parser, ".")) {
        node = parser_node(parser, NODE_ATTRIBUTE, node);
        node->name = parser_name(parser);
    }
    return node;
}

static void parse_if(TemplateParser *parser, Node *node) {
    for (;;) {
        node->first = parse_tuple(parser, parse_expression);
        expect_close(parser);
        node->body = parse_body(parser);
        if (!parser_accept(parser, "elif"))
            break;
        node->third = parser_node(parser, NODE_IF, NULL);
        node = node->third;
    }
    if (parser_accept(parser, "else"))
        node->third = parse_block(parser, "endif");
    else
        parser_expect(parser, "endif");
}

static void parse_for(TemplateParser *parser, Node *node) {
    node->items = parse_tuple(parser, parse_target);
    parser_expect(parser, "in");
    node->first = parse_tuple(parser, parse_disjunction);
    if (parser_accept(parser, "if"))
        node->second = parse_expression(parser);
    if (parser_sees(parser, "recursive"))
        run_fail(parser->run, STATUS_UNSUPPORTED, "recursive loops are not supported");
    expect_close(parser);
    parser->loops++;
    node->body = parse_body(parser);
    parser->loops--;
    if (parser_accept(parser, "else"))
        node->third = parse_block(parser, "endfor");
    else
        parser_expect(parser, "endfor");
}

/* Parses a body whose output goes through any filters that its opening tag names. */
static Node *parse_capture(TemplateParser *parser, bool starts_with_filter, const char *closer) {
    Node *capture = parser_node(parser, NODE_CAPTURE, NULL);
    Node *node = starts_with_filter ? parse_filter(parser, capture) : capture;
    while (parser_accept(parser, "|"))
        node = parse_filter(parser, node);
    capture->body = parse_closed_block(parser, closer);
    return node;
}

static void parse_set(TemplateParser *parser, Node *node) {
    node->items = parse_tuple(parser, parse_target);
    node->first = parser_accept(parser, "=") ? parse_tuple(parser, parse_expression)
                                             : parse_capture(parser, false, "endset");
}

static void parse_filter_block(TemplateParser *parser, Node *node) {
    node->first = parse_capture(parser, true, "endfilter");
}

/* Parses a macro's parameters and their defaults, after the "(". */
static Node *parse_parameters(TemplateParser *parser) {
    Node *first = NULL;
    for (Node **tail = &first; !parser_sees(parser, ")"); tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_NAME, NULL);
        (*tail)->name = parser_name(parser);
        if (parser_accept(parser, "="))
            (*tail)->first = parse_expression(parser);
        if (!parser_accept(parser, ","))
            break;
    }
    parser_expect(parser, ")");
    return first;
}

static void parse_macro(TemplateParser *parser, Node *node) {
    node->name = parser_name(parser);
    parser_expect(parser, "(");
    node->items = parse_parameters(parser);
    node->body = parse_closed_block(parser, "endmacro");
}

static void parse_call_block(TemplateParser *parser, Node *node) {
    Node *caller = parser_node(parser, NODE_MACRO, NULL);
    Node *argument = parser_node(parser, NODE_ARGUMENT, caller);
    if (parser_accept(parser, "("))
        caller->items = parse_parameters(parser);
    node->first = parse_expression(parser);
    if (node->first->kind != NODE_CALL)
        parser_fail(parser, "a call");
    caller->body = parse_closed_block(parser, "endcall");
    argument->name = text_of("caller");
    argument->next = node->first->items;
    node->first->items = argument;
}

static void parse_with(TemplateParser *parser, Node *node) {
    Node **tail = &node->body;
    for (; parser->at->kind != LEX_CLOSE; tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_SET, NULL);
        (*tail)->items = parse_target(parser);
        parser_expect(parser, "=");
        (*tail)->first = parse_expression(parser);
        parser_accept(parser, ",");
    }
    *tail = parse_block(parser, "endwith");
}

/* transformers marks the assistant's text with this tag, which matters only in training. */
static void parse_generation(TemplateParser *parser, Node *node) {
    node->body = parse_block(parser, "endgeneration");
}

static void parse_jump(TemplateParser *parser, Node *node) {
    if (!parser->loops)
        run_fail(parser->run, STATUS_DAMAGED, "%s outside a loop",
                 node->kind == NODE_BREAK ? "break" : "continue");
}

static Node *parse_tag(TemplateParser *parser) {
    static const struct {
        const char *name;
        SyntaxKind kind;
        void (*parse)(TemplateParser *, Node *);
    } tags[] = {
        {"if", NODE_IF, parse_if},
        {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},
        {"macro", NODE_MACRO, parse_macro},
        {"call", NODE_PRINT, parse_call_block},
        {"filter", NODE_PRINT, parse_filter_block},
        {"with", NODE_SCOPE, parse_with},
        {"generation", NODE_SCOPE, parse_generation},
        {"break", NODE_BREAK, parse_jump},
        {"continue", NODE_CONTINUE, parse_jump},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (parser_accept(parser, tags[i].name)) {
            Node *node = parser_node(parser, tags[i].kind, NULL);
            tags[i].parse(parser, node);
            return node;
        }
    }
    run_fail(parser->run, STATUS_UNSUPPORTED, "the tag '%.*s' is not supported", TEXT_ARGS(parser->at->text));
}

static bool closes_body(const TemplateParser *parser) {
    return parser_sees(parser, "else") || parser_sees(parser, "elif") ||
           text_has_at(parser->at->text, 0, text_of("end"));
}

/* Parses statements up to the end of the template, or to a tag such as "else" or "endif" that belongs to the
 * enclosing one. */
static Node *parse_body(TemplateParser *parser) {
    Node *first = NULL;
    run_enter(parser->run);
    for (Node **tail = &first; parser->at->kind != LEX_END; tail = &(*tail)->next) {
        const Lexeme *opener = parser->at;
        parser_advance(parser);
        if (opener->kind == LEX_DATA) {
            *tail = parser_node(parser, NODE_PRINT, parser_node(parser, NODE_LITERAL, NULL));
            (*tail)->first->value = text_value(opener->text);
            continue;
        }
        if (opener->kind == LEX_OPEN_PRINT)
            *tail = parser_node(parser, NODE_PRINT, parse_tuple(parser, parse_expression));
        else if (closes_body(parser))
            break;
        else
            *tail = parse_tag(parser);
        expect_close(parser);
    }
    run_leave(parser->run);
    return first;
}

const Node *parse_template(JinjaRun *run, const Lexeme *lexemes) {
    TemplateParser parser = {.run = run, .at = lexemes};
    const Node *body = parse_body(&parser);
    if (parser.at->kind != LEX_END)
        run_fail(run, STATUS_DAMAGED, "'%.*s' has no opening tag", TEXT_ARGS(parser.at->text));
    return body;
}
