#include "runtime/programs/run/line_editor.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/run/keyboard.h"

enum { HISTORY_ENTRIES = 1000 };

/* With bracketed paste on, a terminal sends these two marks around whatever is pasted. */
#define PASTE_START "\033[200~"
#define PASTE_END L"\033[201~"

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

static void insert_character(EditLine *line, wchar_t character) {
    const wchar_t text[] = {character, L'\0'};
    el_winsertstr(line, text);
}

/* libedit calls this at PASTE_START. It inserts all up to PASTE_END as text, so that a newline sends nothing
 * and no character acts as an editing key. */
static unsigned char insert_paste(EditLine *line, wint_t key) {
    (void)key;
    size_t matched = 0; /* characters of PASTE_END that have just been read */
    bool after_line_feed = false;
    while (matched < wcslen(PASTE_END)) {
        wchar_t character;
        if (el_wgetc(line, &character) != 1)
            return CC_EOF;
        if (character != PASTE_END[matched]) {
            for (size_t i = 0; i < matched; i++)
                insert_character(line, PASTE_END[i]);
            matched = 0;
        }
        /* libedit has the terminal swap CR and LF, so a pasted CR LF arrives as LF CR. */
        if (character == PASTE_END[matched])
            matched++;
        else if (character != L'\r')
            insert_character(line, character);
        else if (!after_line_feed)
            insert_character(line, L'\n');
        after_line_feed = character == L'\n';
    }
    return CC_REFRESH;
}

LineEditor *line_editor_create(const char *program) {
    /* libedit drops what its locale cannot spell, and models read UTF-8. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1)
        setlocale(LC_CTYPE, "C.UTF-8");
    LineEditor *editor = calloc(1, sizeof *editor);
    if (!editor)
        return NULL;
    editor->line = el_init(program, stdin, stderr, stderr);
    editor->history = history_init();
    if (!editor->line || !editor->history || !keyboard_open(editor->line)) {
        int cause = errno;
        line_editor_destroy(editor);
        errno = cause;
        return NULL;
    }
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_ENTRIES);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_HIST, history, editor->history);
    el_wset(editor->line, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
    el_set(editor->line, EL_BIND, PASTE_START, "insert-paste", NULL);
    el_set(editor->line, EL_BIND, "^I", "ed-insert", NULL);
    return editor;
}

void line_editor_destroy(LineEditor *editor) {
    if (!editor)
        return;
    keyboard_close();
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    free(editor->entry);
    free(editor);
}

/* Adds a line to the entry. Returns false if there was none. */
static bool read_line(LineEditor *editor, bool *continued) {
    int count;
    const char *line = el_gets(editor->line, &count);
    size_t length = line ? strlen(line) : 0;
    char *entry = length ? realloc(editor->entry, editor->length + length + 1) : NULL;
    if (!entry)
        return false;
    if (line[length - 1] == '\n')
        length--;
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
    bool continued = true;
    bool read = true;
    if (!console_forgive_interrupt())
        return NULL;
    keyboard_begin_entry();
    editor->length = 0;
    while (read && continued)
        read = read_line(editor, &continued);
    bool interrupted = !keyboard_end_entry(editor->line);
    if (interrupted || !read) {
        fputc('\n', stderr);
        return interrupted ? "" : NULL;
    }
    if (editor->length)
        history(editor->history, &(HistEvent){0}, H_ENTER, editor->entry);
    return editor->entry;
}
