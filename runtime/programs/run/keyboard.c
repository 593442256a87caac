#include "runtime/programs/run/keyboard.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <wchar.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

/* These ask the terminal to start or stop marking pasted text. line_editor.c reads the marks. */
#define BRACKETED_PASTE_ON "\033[?2004h"
#define BRACKETED_PASTE_OFF "\033[?2004l"

static const int watched_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};
static struct sigaction previous_actions[NSIG];
static atomic_bool pending[NSIG];
/* The handler writes to this eventfd, so a signal ends the wait for a key even if it came just before that
 * wait, or to another thread. */
static int wakeup = -1;

/* ---- Signals ---- */

static void note_signal(int number) {
    int saved_errno = errno;
    pending[number] = true;
    eventfd_write(wakeup, 1);
    errno = saved_errno;
}

static void watch_signal(int number) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigaction(number, NULL, &previous_actions[number]);
    /* What is ignored, as SIGHUP is under nohup, stays ignored. */
    if (previous_actions[number].sa_handler != SIG_IGN)
        sigaction(number, &action, NULL);
}

static void unwatch_signal(int number) {
    sigaction(number, &previous_actions[number], NULL);
}

static bool take_signal(int number) {
    return atomic_exchange(&pending[number], false);
}

static bool entry_is_interrupted(void) {
    return pending[SIGINT] || pending[SIGTERM] || pending[SIGHUP] || pending[SIGQUIT] ||
           console_interrupted(NULL);
}

/* ---- The terminal ---- */

/* The next two functions do nothing if stderr is redirected, since libedit then reads plain lines. */
static void set_bracketed_paste(bool on) {
    if (isatty(STDERR_FILENO))
        fputs(on ? BRACKETED_PASTE_ON : BRACKETED_PASTE_OFF, stderr);
}

static void set_editing_mode(EditLine *line, bool on) {
    if (isatty(STDERR_FILENO))
        el_set(line, EL_PREP_TERM, on);
}

/* Stops the program for Ctrl-Z, with the terminal as the shell expects it. Returns when it is continued. */
static void suspend(EditLine *line) {
    set_editing_mode(line, false);
    set_bracketed_paste(false);
    unwatch_signal(SIGTSTP);
    raise(SIGTSTP);
    watch_signal(SIGTSTP);
    /* With no shell to continue it, the program is not stopped and gets no SIGCONT, but must still resume. */
    pending[SIGCONT] = true;
}

static void resume(EditLine *line) {
    /* After SIGSTOP libedit believes that the mode is still set, though a shell has changed it. */
    set_editing_mode(line, false);
    set_editing_mode(line, true);
    set_bracketed_paste(true);
    el_resize(line);
    fputc('\r', stderr);
    el_set(line, EL_REFRESH);
}

/* ---- Keys ---- */

/* Returns true when stdin has a byte or has ended, and false if the entry is interrupted first. */
static bool wait_for_input(EditLine *line) {
    struct pollfd sources[] = {{.fd = wakeup, .events = POLLIN}, {.fd = STDIN_FILENO, .events = POLLIN}};
    while (!entry_is_interrupted()) {
        if (take_signal(SIGTSTP)) {
            suspend(line);
        } else if (take_signal(SIGCONT)) {
            resume(line);
        } else if (take_signal(SIGWINCH)) {
            el_resize(line);
        } else if (poll(sources, COUNT_OF(sources), -1) < 0) {
            if (errno != EINTR)
                return false;
        } else if (sources[0].revents) {
            eventfd_read(wakeup, &(eventfd_t){0});
        } else {
            return true;
        }
    }
    return false;
}

/* libedit calls this for each character. It returns 1 for a character, 0 at the end, and -1 on failure. */
static int read_character(EditLine *line, wchar_t *character) {
    mbstate_t state = {0};
    while (wait_for_input(line)) {
        char byte;
        ssize_t count = read(STDIN_FILENO, &byte, 1);
        if (count < 0 && errno == EAGAIN)
            continue;
        if (count <= 0)
            return (int)count;
        size_t result = mbrtowc(character, &byte, 1, &state);
        /* A broken sequence is dropped, but the byte that broke it may start a character of its own. */
        if (result == (size_t)-1) {
            state = (mbstate_t){0};
            result = mbrtowc(character, &byte, 1, &state);
        }
        if (result <= 1)
            return 1;
    }
    return -1;
}

bool keyboard_open(EditLine *line) {
    wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    el_wset(line, EL_GETCFN, read_character);
    return wakeup >= 0;
}

void keyboard_close(void) {
    set_bracketed_paste(false);
    if (wakeup >= 0)
        close(wakeup);
    wakeup = -1;
}

void keyboard_begin_entry(void) {
    for (size_t i = 0; i < COUNT_OF(watched_signals); i++)
        watch_signal(watched_signals[i]);
    /* The window may have changed during the reply. */
    pending[SIGWINCH] = true;
    /* It stays on during a reply, for text that is pasted early. A shell turns it off after Ctrl-Z. */
    set_bracketed_paste(true);
}

bool keyboard_end_entry(EditLine *line) {
    set_editing_mode(line, false);
    for (size_t i = 0; i < COUNT_OF(watched_signals); i++)
        unwatch_signal(watched_signals[i]);
    bool interrupted = entry_is_interrupted();
    /* Ctrl-C has done its work by ending the entry. */
    take_signal(SIGINT);
    if (pending[SIGQUIT])
        set_bracketed_paste(false);
    for (size_t i = 0; i < COUNT_OF(watched_signals); i++)
        if (take_signal(watched_signals[i]))
            raise(watched_signals[i]);
    return !interrupted;
}
