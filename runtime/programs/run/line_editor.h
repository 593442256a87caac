/* Reads what the user types, with editing and history. It prompts and echoes on stderr. */
#ifndef RUNTIME_PROGRAMS_RUN_LINE_EDITOR_H
#define RUNTIME_PROGRAMS_RUN_LINE_EDITOR_H

typedef struct LineEditor LineEditor;

/* Returns NULL on failure, and sets errno. */
LineEditor *line_editor_create(const char *program);
void line_editor_destroy(LineEditor *editor);
/* Returns one entry, without its final newline. It may have several lines, which were pasted or joined by a
 * backslash at the end of a line. It lasts until the next call. It is empty if a signal cut it short.
 * It is NULL at the end of the input, and in every call that starts after a SIGTERM or SIGHUP. */
const char *line_editor_read(LineEditor *editor);

#endif
