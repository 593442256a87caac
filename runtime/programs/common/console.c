#include "runtime/programs/common/console.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/base/report.h"

/* The seconds between two reports of progress. */
#define TERMINAL_INTERVAL 0.2
#define LOG_INTERVAL 5.0

static const char *program_name = "offload";
static atomic_int caught_signal; /* any thread may run the handler */

static struct {
    bool running, on_screen;
    offload_stage stage;
    uint64_t first_done;
    double started, shown;
} progress;

ConsoleText console_duration(double seconds) {
    ConsoleText duration;
    if (seconds < 120)
        snprintf(duration.text, sizeof duration.text, "%.*f s", seconds < 10 ? 1 : 0, seconds);
    else if (seconds < 7200)
        snprintf(duration.text, sizeof duration.text, "%.1f min", seconds / 60);
    else
        snprintf(duration.text, sizeof duration.text, "%.1f h", seconds / 3600);
    return duration;
}

static void clear_progress_line(void) {
    if (progress.on_screen)
        fputs("\r\033[K", stderr);
    progress.on_screen = false;
}

void console_end_progress(void) {
    flockfile(stderr);
    clear_progress_line();
    funlockfile(stderr);
    progress.running = false;
}

void console_say(const char *format, ...) {
    va_list args;
    va_start(args, format);
    flockfile(stderr);
    clear_progress_line();
    fprintf(stderr, "%s: ", program_name);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    funlockfile(stderr);
    va_end(args);
}

static void say_note(void *user, const char *line) {
    (void)user;
    console_say("%s", line);
}

/* Opens /dev/null in place of any standard stream that is closed. Otherwise the next file to be opened would
 * take its number, and get the text that was meant for it. Each is opened the wrong way round, so that using
 * it still fails. */
static void occupy_closed_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

void console_start(const char *program) {
    program_name = program;
    offload_set_note_handler(say_note, NULL);
    occupy_closed_streams();
    /* A closed pipe and a limit on file sizes then give errors, like a full disk. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

int console_check(offload_status status) {
    return status == OFFLOAD_OK ? EXIT_DONE : CONSOLE_FAIL("%s", offload_last_error());
}

int console_finish(int status) {
    errno = 0;
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    return CONSOLE_FAIL("cannot write to stdout: %s", errno ? strerror(errno) : "it is closed or full");
}

static void show_progress(uint64_t done, uint64_t total, double seconds_left, bool terminal) {
    static const char *const names[] = {"downloading",        "loading", "preloading",
                                        "reading the prompt", "packing", "verifying"};
    char amount[48];
    if (progress.stage != OFFLOAD_STAGE_PRELOAD && progress.stage != OFFLOAD_STAGE_PREFILL)
        snprintf(amount, sizeof amount, "%s", size_text(total).text);
    else
        snprintf(amount, sizeof amount, "%llu %s", (unsigned long long)total,
                 progress.stage == OFFLOAD_STAGE_PRELOAD ? "experts" : "tokens");
    flockfile(stderr);
    clear_progress_line();
    fprintf(stderr, "%s: %s: %.0f%% of %s, %s left%s", program_name, names[progress.stage],
            100.0 * (double)done / (double)total, amount, console_duration(seconds_left).text,
            terminal ? "" : "\n");
    progress.on_screen = terminal;
    funlockfile(stderr);
}

void console_progress(void *user, offload_stage stage, uint64_t done, uint64_t total) {
    (void)user;
    double now = clock_seconds();
    if (done >= total) {
        console_end_progress();
    } else if (!progress.running || stage != progress.stage || done < progress.first_done) {
        progress.running = true;
        progress.stage = stage;
        progress.first_done = done; /* a resumed download does not start from 0 */
        progress.started = now;
        progress.shown = now;
    } else if (done > progress.first_done && now - progress.shown >= TERMINAL_INTERVAL) {
        bool terminal = isatty(STDERR_FILENO);
        if (!terminal && now - progress.shown < LOG_INTERVAL)
            return;
        progress.shown = now;
        show_progress(done, total,
                      (now - progress.started) * (double)(total - done) /
                          (double)(done - progress.first_done),
                      terminal);
    }
}

static void note_signal(int number) {
    /* A chat goes on after Ctrl-C, so that must not hide an earlier SIGTERM or SIGHUP, which ends it. */
    if (number == SIGINT)
        atomic_compare_exchange_strong(&caught_signal, &(int){0}, SIGINT);
    else
        caught_signal = number;
}

void console_catch_interrupts(void) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    /* A closing terminal may send this twice, and nohup has asked for it to be ignored. */
    struct sigaction hang_up;
    action.sa_flags = SA_RESTART;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &action, NULL);
}

bool console_interrupted(void *user) {
    (void)user;
    return caught_signal != 0;
}

bool console_forgive_interrupt(void) {
    atomic_compare_exchange_strong(&caught_signal, &(int){SIGINT}, 0);
    if (caught_signal != 0)
        return false;
    console_catch_interrupts();
    return true;
}

void console_honour_interrupt(void) {
    if (caught_signal == 0)
        return;
    signal(caught_signal, SIG_DFL);
    raise(caught_signal);
}
