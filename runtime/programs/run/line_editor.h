/* Reads what the user types, with editing and history. It prompts and echoes on stderr. */
#ifndef RUNTIME_PROGRAMS_RUN_LINE_EDITOR_H
#define RUNTIME_PROGRAMS_RUN_LINE_EDITOR_H

typedef struct LineEditor LineEditor;

/* NULL if there is no memory. */
LineEditor *line_editor_create(const char *program);
void line_editor_destroy(LineEditor *editor);
/* One entry, without its final newline; a backslash at the end of a line continues it. It is empty after
 * Ctrl-C, NULL at the end of the input or after SIGTERM, and lasts until the next call. */
const char *line_editor_read(LineEditor *editor);

#endif
