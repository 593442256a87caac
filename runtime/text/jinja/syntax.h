/* The stages of a template: the lexer turns its source into lexemes, the parser turns those into a tree, and
 * the evaluator runs the tree. */
#ifndef RUNTIME_TEXT_JINJA_SYNTAX_H
#define RUNTIME_TEXT_JINJA_SYNTAX_H

#include "runtime/text/jinja/value.h"

/* lexer.c */

typedef enum {
    LEX_END,
    LEX_DATA,
    LEX_OPEN_PRINT,
    LEX_OPEN_TAG,
    LEX_CLOSE,
    LEX_NAME,
    LEX_SYMBOL,
    LEX_LITERAL,
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    int line;
    Text text;   /* as written */
    Value value; /* of a literal */
    struct Lexeme *next;
} Lexeme;

/* Returns the list of lexemes. The last is LEX_END, and is its own successor, so looking ahead is always
 * safe. */
const Lexeme *lex(JinjaRun *run, Text source);

/* The tree. A list is a chain through `next`. */

typedef enum {
    NODE_LITERAL,   /* value */
    NODE_NAME,      /* name */
    NODE_CONTAINER, /* items, of the ValueKind `variant`; a dict's are keys and values in turn */
    NODE_ATTRIBUTE, /* first.name */
    NODE_SUBSCRIPT, /* first[second] */
    NODE_SLICE,     /* first[three items] */
    NODE_CALL,      /* first(items) */
    NODE_FILTER,    /* first | name(items) */
    NODE_TEST,      /* first is name(items) */
    NODE_ARGUMENT,  /* name=first, or *first or **first with `variant` stars */
    NODE_NOT,       /* not first */
    NODE_AND,       /* first and second */
    NODE_OR,        /* first or second */
    NODE_BINARY,    /* first <the Operator `variant`> second */
    NODE_COMPARE,   /* first, then items: each an Operator and its right side in `first` */
    NODE_CHOICE,    /* second if first else third */
    NODE_CAPTURE,   /* the output of the statements in body */

    NODE_PRINT, /* {{ first }}, and plain text */
    NODE_IF,    /* if first: body, else: third */
    NODE_FOR,   /* for items in first if second: body, else: third */
    NODE_SET,   /* set items = first */
    NODE_MACRO, /* macro name(items, each with its default in `first`): body; as an argument, a caller */
    NODE_SCOPE, /* body, with variables of its own */
    NODE_BREAK,
    NODE_CONTINUE,
} SyntaxKind;

typedef struct Node Node;
struct Node {
    SyntaxKind kind;
    int line, variant;
    Text name;
    Value value;
    Node *first, *second, *third, *items, *body, *next;
};

/* parse_expression.c */

typedef struct {
    JinjaRun *run;
    const Lexeme *at;
    int loops; /* the enclosing loops that a "break" here could leave */
} TemplateParser;

Node *parser_node(TemplateParser *parser, SyntaxKind kind, Node *first);
void parser_advance(TemplateParser *parser);
/* Returns whether the next lexeme is this name or symbol. */
bool parser_sees(const TemplateParser *parser, const char *word);
bool parser_accept(TemplateParser *parser, const char *word);
void parser_expect(TemplateParser *parser, const char *word);
Text parser_name(TemplateParser *parser);
_Noreturn void parser_fail(TemplateParser *parser, const char *expected);

Node *parse_expression(TemplateParser *parser);
/* Parses an expression that is not a conditional, for places where a following "if" means something else. */
Node *parse_disjunction(TemplateParser *parser);
/* Parses one member, or several with commas between them as a tuple. */
Node *parse_tuple(TemplateParser *parser, Node *(*member)(TemplateParser *));
/* Parses a filter's name and arguments, after the "|". */
Node *parse_filter(TemplateParser *parser, Node *subject);

/* parse_statement.c */

const Node *parse_template(JinjaRun *run, const Lexeme *lexemes);

/* evaluate.c and execute.c */

typedef struct Scope {
    struct Scope *parent;
    List variables;
} Scope;

Scope *scope_create(JinjaRun *run, Scope *parent);
Value evaluate(JinjaRun *run, Scope *scope, const Node *node);
/* Runs statements and gives their output. */
Text execute(JinjaRun *run, Scope *scope, const Node *statements);

#endif
