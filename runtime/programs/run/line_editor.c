#include "runtime/programs/run/line_editor.h"

#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

enum { HISTORY_ENTRIES = 1000 };

struct LineEditor {
    EditLine *line;
    History *history;
    char *entry;
    size_t length;
};

static const char *prompt(EditLine *line) {
    LineEditor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->length ? ". " : "> ";
}

LineEditor *line_editor_create(const char *program) {
    /* libedit drops what its locale cannot spell, and models read UTF-8. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1)
        setlocale(LC_CTYPE, "C.UTF-8");
    LineEditor *editor = calloc(1, sizeof *editor);
    if (!editor || !(editor->line = el_init(program, stdin, stderr, stderr)) ||
        !(editor->history = history_init())) {
        line_editor_destroy(editor);
        return NULL;
    }
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_ENTRIES);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_SIGNAL, 1);
    return editor;
}

void line_editor_destroy(LineEditor *editor) {
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    free(editor->entry);
    free(editor);
}

/* Adds a line to the entry. False if there was none. */
static bool read_line(LineEditor *editor, bool *continued) {
    int count;
    const char *line = el_gets(editor->line, &count);
    size_t length = line ? strlen(line) : 0;
    char *entry = length ? realloc(editor->entry, editor->length + length + 1) : NULL;
    if (!entry)
        return false;
    length -= line[length - 1] == '\n';
    *continued = length && line[length - 1] == '\\';
    editor->entry = entry;
    memcpy(entry + editor->length, line, length);
    editor->length += length;
    if (*continued)
        entry[editor->length - 1] = '\n';
    entry[editor->length] = '\0';
    return true;
}

const char *line_editor_read(LineEditor *editor) {
    bool continued = true, read = true;
    if (!console_forgive_interrupt())
        return NULL;
    for (editor->length = 0; read && continued;)
        read = read_line(editor, &continued);
    if (!read) {
        fputc('\n', stderr);
        return console_interrupted(NULL) ? "" : NULL;
    }
    if (editor->length)
        history(editor->history, &(HistEvent){0}, H_ENTER, editor->entry);
    return console_forgive_interrupt() ? editor->entry : NULL;
}
