/* Gives the line editor its keys, and handles the signals that come while the user types.
 *
 * libedit can do both, but it notices a signal only if that interrupts a read. It misses a Ctrl-C or SIGTERM
 * that comes while it echoes a key, and it passes every signal on to the whole process group. */
#ifndef RUNTIME_PROGRAMS_RUN_KEYBOARD_H
#define RUNTIME_PROGRAMS_RUN_KEYBOARD_H

#include <histedit.h>
#include <stdbool.h>

/* Makes `line` take its keys from here. There is one keyboard. Returns false, and sets errno, on failure. */
bool keyboard_open(EditLine *line);
void keyboard_close(void);

/* Call these around the reading of an entry. Between them, Ctrl-C and any signal that ends the program make
 * el_gets return. keyboard_end_entry returns false if one came, and hands SIGTERM and SIGHUP to the console.
 */
void keyboard_begin_entry(void);
bool keyboard_end_entry(EditLine *line);

#endif
