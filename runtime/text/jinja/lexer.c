/* Turns a template's source into lexemes. All of Jinja's white space control happens here. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "runtime/text/jinja/syntax.h"

typedef struct {
    JinjaRun *run;
    Text source; /* followed by a NUL, so looking one byte ahead is safe */
    size_t at;
    Lexeme **tail;
} Lexer;

static const char *here(const Lexer *lexer) {
    return lexer->source.data + lexer->at;
}

static Text rest(const Lexer *lexer) {
    return text_slice(lexer->source, lexer->at, lexer->source.length);
}

static void advance(Lexer *lexer, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (here(lexer)[i] == '\n')
            lexer->run->line++;
    lexer->at += count;
}

static bool accept(Lexer *lexer, const char *word) {
    bool found = text_has_at(lexer->source, lexer->at, text_of(word));
    advance(lexer, found ? strlen(word) : 0);
    return found;
}

static void skip_space(Lexer *lexer) {
    advance(lexer, rest(lexer).length - text_strip(lexer->run, rest(lexer), NULL, STRIP_LEFT).length);
}

static Lexeme *emit(Lexer *lexer, LexemeKind kind, Text text) {
    Lexeme *lexeme = run_allocate(lexer->run, sizeof *lexeme);
    *lexer->tail = lexeme;
    *lexeme = (Lexeme){.kind = kind, .line = lexer->run->line, .text = text};
    lexer->tail = &lexeme->next;
    return lexeme;
}

static Lexeme *take(Lexer *lexer, LexemeKind kind, size_t length) {
    Lexeme *lexeme = emit(lexer, kind, text_slice(rest(lexer), 0, length));
    advance(lexer, length);
    return lexeme;
}

/* Emits the text up to `end`, where a tag opens or the source ends, less what that tag strips. */
static void lex_data(Lexer *lexer, size_t end) {
    const char *source = lexer->source.data;
    Text data = text_slice(lexer->source, lexer->at, end);
    if (end < lexer->source.length && source[end + 2] == '-') {
        data = text_strip(lexer->run, data, NULL, STRIP_RIGHT);
    } else if (end < lexer->source.length && source[end + 1] != '{' && source[end + 2] != '+') {
        /* This is lstrip_blocks: the indent before a tag or a comment is dropped. */
        size_t line = end;
        while (line > lexer->at && source[line - 1] != '\n')
            line--;
        if ((line == 0 || source[line - 1] == '\n') &&
            !text_strip(lexer->run, text_slice(lexer->source, line, end), NULL, STRIP_LEFT).length)
            data = text_slice(lexer->source, lexer->at, line);
    }
    if (data.length)
        emit(lexer, LEX_DATA, data);
    advance(lexer, end - lexer->at);
}

/* Consumes "%}", "#}" or "}}" with its sign, and the white space that it strips. Without a sign, a tag or a
 * comment strips one line break (trim_blocks). */
static bool accept_close(Lexer *lexer, const char *close) {
    char sign = *here(lexer);
    bool prints = close[0] == '}';
    bool has_sign = sign == '-' || (sign == '+' && !prints);
    size_t sign_length = has_sign ? 1 : 0;
    if (!text_has_at(lexer->source, lexer->at + sign_length, text_of(close)))
        return false;
    advance(lexer, sign_length + 2);
    if (sign == '-')
        skip_space(lexer);
    else if (!has_sign && !prints)
        accept(lexer, "\n");
    return true;
}

/* Reads up to `most` digits as one character, and says how many there were. */
static size_t read_code(const char *digits, size_t most, int base, int32_t *code) {
    char text[9] = {0};
    size_t count = min_u64(strspn(digits, base == 8 ? "01234567" : "0123456789abcdefABCDEF"), most);
    memcpy(text, digits, count);
    *code = (int32_t)min_u64(strtoul(text, NULL, base), INT32_MAX);
    return count;
}

/* Returns how many hexadecimal digits follow this letter in an escape, or 0 if it takes none. */
static size_t escape_digits(char letter) {
    switch (letter) {
    case 'x': return 2;
    case 'u': return 4;
    case 'U': return 8;
    default: return 0;
    }
}

/* Appends the character for an escape, which starts after its backslash. Returns the number of bytes read. */
static size_t lex_escape(StringBuilder *out, const char *escape) {
    static const char names[] = "ntrabfv\\'\"";
    static const char meanings[] = "\n\t\r\a\b\f\v\\'\"";
    const char *name = *escape ? strchr(names, *escape) : NULL;
    size_t digits = escape_digits(*escape);
    size_t used = 1;
    int32_t code;
    if (*escape == '\n')
        return 1;
    if (name) {
        code = (uint8_t)meanings[name - names];
    } else if (digits) {
        size_t count = read_code(escape + 1, digits, 16, &code);
        bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
        if (count != digits || code > 0x10FFFF || is_surrogate)
            run_fail(out->run, STATUS_DAMAGED, "a string has a bad \\%c escape", *escape);
        used += digits;
    } else {
        used = read_code(escape, 3, 8, &code);
        if (used == 0) /* As in Python, an unknown escape keeps its backslash. */
            code = '\\';
    }
    builder_add_code(out, code, false);
    return used;
}

static void lex_string(Lexer *lexer) {
    Text text = rest(lexer);
    StringBuilder out = {.run = lexer->run};
    size_t at = 1;
    for (; at < text.length && text.data[at] != text.data[0]; at++) {
        if (text.data[at] == '\\')
            at += lex_escape(&out, text.data + at + 1);
        else
            builder_add(&out, text_slice(text, at, at + 1));
    }
    if (at >= text.length)
        run_fail(lexer->run, STATUS_DAMAGED, "a string is not closed");
    take(lexer, LEX_LITERAL, at + 1)->value = text_value(builder_text(&out));
}

static void lex_number(Lexer *lexer) {
    static const char digits[] = "0123456789_";
    const char *start = here(lexer);
    const char *end = start + strspn(start, digits);
    bool hex = start[0] == '0' && tolower((uint8_t)start[1]) == 'x';
    bool real = false;
    if (hex) {
        end = start + 2 + strspn(start + 2, "0123456789abcdefABCDEF_");
    } else if (start[-1] != '.') { /* a.0.1 is two subscripts */
        real = end[0] == '.' && isdigit((uint8_t)end[1]);
        if (real)
            end += 1 + strspn(end + 1, digits);
        size_t marker = 0; /* the length of "e", "e-" or "e+" */
        if (tolower((uint8_t)end[0]) == 'e')
            marker = end[1] == '-' || end[1] == '+' ? 2 : 1;
        if (marker && isdigit((uint8_t)end[marker])) {
            end += marker + strspn(end + marker, digits);
            real = true;
        }
    }
    Lexeme *lexeme = take(lexer, LEX_LITERAL, (size_t)(end - start));
    Text plain = text_copy(lexer->run, text_replace(lexer->run, lexeme->text, text_of("_"), text_of(""), -1));
    errno = 0;
    lexeme->value = real ? float_value(strtod(plain.data, NULL))
                         : integer_value(strtoll(plain.data, NULL, hex ? 16 : 10));
    if (errno && !real)
        run_fail(lexer->run, STATUS_UNSUPPORTED, "%.*s does not fit in 64 bits", TEXT_ARGS(plain));
}

static size_t name_length(Text text) {
    for (size_t at = 0, next; at < text.length; at = next) {
        int32_t code;
        next = text_next(text, at, &code);
        if (code < 0x80 ? !isalnum(code) && code != '_' : is_python_space(code))
            return at;
    }
    return text.length;
}

static void lex_symbol(Lexer *lexer, int *brackets) {
    static const char *const pairs[] = {"**", "//", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        if (text_has_at(lexer->source, lexer->at, text_of(pairs[i]))) {
            take(lexer, LEX_SYMBOL, 2);
            return;
        }
    }
    char symbol = *here(lexer);
    if (!symbol || !strchr("+-*/%~<>=.:|,()[]{}", symbol))
        run_fail(lexer->run, STATUS_DAMAGED, "unexpected character '%c'",
                 isprint((uint8_t)symbol) ? symbol : '?');
    if (strchr("([{", symbol))
        (*brackets)++;
    else if (strchr(")]}", symbol))
        (*brackets)--;
    take(lexer, LEX_SYMBOL, 1);
}

/* Emits the lexemes of one tag. Inside brackets, "}}" closes two dicts and not the tag. */
static void lex_tag(Lexer *lexer, LexemeKind kind, const char *close) {
    int line = emit(lexer, kind, text_of(kind == LEX_OPEN_TAG ? "{%" : "{{"))->line;
    int brackets = 0;
    for (skip_space(lexer); brackets > 0 || !accept_close(lexer, close); skip_space(lexer)) {
        const char *start = here(lexer);
        size_t length = name_length(rest(lexer));
        if (lexer->at == lexer->source.length) {
            lexer->run->line = line;
            run_fail(lexer->run, STATUS_DAMAGED, "a tag or a bracket in it is not closed");
        }
        if (*start == '"' || *start == '\'')
            lex_string(lexer);
        else if (isdigit((uint8_t)*start))
            lex_number(lexer);
        else if (length)
            take(lexer, LEX_NAME, length);
        else
            lex_symbol(lexer, &brackets);
    }
    emit(lexer, LEX_CLOSE, text_of(close));
}

/* Returns 1 if the text starts with a sign of white space control, and otherwise 0. */
static size_t control_sign_length(const char *text) {
    return *text == '-' || *text == '+' ? 1 : 0;
}

static void skip_opener(Lexer *lexer) {
    advance(lexer, 2);
    advance(lexer, control_sign_length(here(lexer)));
}

/* Returns whether the tag that opens at `at` holds only this word. */
static bool is_bare_tag(const Lexer *lexer, size_t at, const char *word) {
    const char *text = lexer->source.data + at + 2;
    text += control_sign_length(text);
    text += strspn(text, " \t\n");
    if (strncmp(text, word, strlen(word)) != 0)
        return false;
    text += strlen(word);
    text += strspn(text, " \t\n");
    return strncmp(text + control_sign_length(text), "%}", 2) == 0;
}

/* Moves past the next `close`. */
static void skip_tag(Lexer *lexer, const char *close) {
    int64_t end = text_find(lexer->run, lexer->source, text_of(close), lexer->at);
    if (end < 0)
        run_fail(lexer->run, STATUS_DAMAGED, "%s is missing", close);
    /* It stops one byte short, because that byte may be a sign. */
    advance(lexer, subtract((size_t)end - lexer->at, 1));
    while (!accept_close(lexer, close))
        advance(lexer, 1);
}

/* Emits the text between {% raw %} and {% endraw %} as data. */
static void lex_raw(Lexer *lexer) {
    advance(lexer, (size_t)(strstr(here(lexer) + 2, "%}") + 2 - here(lexer)));
    if (here(lexer)[-3] == '-')
        skip_space(lexer);
    int64_t end = (int64_t)lexer->at - 1;
    do
        end = text_find(lexer->run, lexer->source, text_of("{%"), (size_t)(end + 1));
    while (end >= 0 && !is_bare_tag(lexer, (size_t)end, "endraw"));
    if (end < 0)
        run_fail(lexer->run, STATUS_DAMAGED, "endraw is missing");
    lex_data(lexer, (size_t)end);
    skip_opener(lexer);
    skip_tag(lexer, "%}");
}

static size_t find_opener(const Lexer *lexer) {
    const char *source = lexer->source.data;
    size_t at = lexer->at;
    while (at < lexer->source.length &&
           !(source[at] == '{' && source[at + 1] && strchr("{%#", source[at + 1])))
        at++;
    return at;
}

/* Jinja reads every kind of line end as "\n", and drops the last. */
static Text prepare_source(JinjaRun *run, Text source) {
    source = text_replace(run, source, text_of("\r\n"), text_of("\n"), -1);
    source = text_replace(run, source, text_of("\r"), text_of("\n"), -1);
    if (source.length > 0 && source.data[source.length - 1] == '\n')
        source.length--;
    return text_copy(run, source);
}

const Lexeme *lex(JinjaRun *run, Text source) {
    Lexeme *first = NULL;
    Lexer lexer = {.run = run, .source = prepare_source(run, source), .tail = &first};
    run->line = 1;
    for (;;) {
        lex_data(&lexer, find_opener(&lexer));
        if (lexer.at >= lexer.source.length)
            break;
        char kind = here(&lexer)[1];
        if (kind == '%' && is_bare_tag(&lexer, lexer.at, "raw")) {
            lex_raw(&lexer);
            continue;
        }
        skip_opener(&lexer);
        if (kind == '#')
            skip_tag(&lexer, "#}");
        else if (kind == '%')
            lex_tag(&lexer, LEX_OPEN_TAG, "%}");
        else
            lex_tag(&lexer, LEX_OPEN_PRINT, "}}");
    }
    Lexeme *end = emit(&lexer, LEX_END, text_of("the end of the template"));
    end->next = end;
    return first;
}
