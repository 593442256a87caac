/* A conversation on a terminal. Each reply goes back into it as the very tokens that were generated, so the
 * next prompt only adds to what the session holds. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/text_file.h"
#include "runtime/programs/run/line_editor.h"
#include "runtime/programs/run/run.h"

typedef struct {
    Run *run;
    json_t *system;   /* the system message's text, or NULL */
    json_t *messages; /* questions and replies, in turn */
    json_t *attached; /* the text of the files that go with the next question, or NULL */
    int32_t *fed;     /* the session's tokens, with room for one more than the context */
    bool wants_to_leave;
} Chat;

/* ---- Questions and replies ---- */

/* Goes back to the longest start of the prompt that the session can keep, and reads the rest. */
static offload_status read_prompt(Chat *chat, const int32_t *prompt, size_t count) {
    offload_session *session = chat->run->session;
    size_t length = offload_session_length(session);
    size_t kept = 0;
    while (kept < length && kept + 1 < count && chat->fed[kept] == prompt[kept])
        kept++;
    kept = offload_session_can_keep(session, kept);
    offload_status status = offload_session_truncate(session, kept);
    if (status != OFFLOAD_OK)
        return status;
    /* The penalties look at the latest tokens, which must be the prompt's and not those of a dropped reply.
     */
    for (size_t i = 0; kept < length && i < kept; i++)
        offload_sampler_accept(chat->run->sampler, prompt[i]);
    memcpy(chat->fed, prompt, count * sizeof *prompt);
    return run_prefill(chat->run, prompt + kept, count - kept);
}

static int remember_reply(Chat *chat, const int32_t *tokens, size_t count) {
    json_t *ids = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(ids, json_integer(tokens[i]));
    json_t *message = json_pack("{s:s, s:o}", "role", "assistant", "tokens", ids);
    return json_array_append_new(chat->messages, message) == 0 ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

static offload_stats decode_stats(const Chat *chat) {
    offload_stats stats = {.size = sizeof stats};
    offload_model_get_stats(chat->run->model, OFFLOAD_PHASE_DECODE, &stats);
    return stats;
}

/* The model's statistics are totals, so a reply's own are the difference from `before`. */
static void report_reply(const Chat *chat, const offload_stats *before, size_t generated,
                         size_t context_used) {
    offload_stats now = decode_stats(chat);
    uint64_t hits = now.hits - before->hits;
    uint64_t uses = hits + (now.prefetched - before->prefetched) + (now.misses - before->misses);
    double seconds = now.seconds - before->seconds;
    char speed[48] = "";
    char hit_rate[48] = "";
    if (now.tokens > before->tokens && seconds > 0)
        snprintf(speed, sizeof speed, " at %.1f tok/s", (double)(now.tokens - before->tokens) / seconds);
    if (uses > 0)
        snprintf(hit_rate, sizeof hit_rate, ", %.0f%% cache hits", 100.0 * (double)hits / (double)uses);
    uint32_t context = chat->run->outputs.info.context;
    const char *cause = chat->run->cut_by;
    fprintf(stderr, "[%s%s%s%zu tokens%s%s, context %zu of %u]\n", cause ? "cut short by " : "",
            cause ? cause : "", cause ? ": " : "", generated, speed, hit_rate,
            (size_t)min_u64(context_used, context), context);
}

static int generate_reply(Chat *chat, offload_turn *turn) {
    size_t count;
    const int32_t *prompt = offload_turn_prompt(turn, &count);
    uint32_t context = chat->run->outputs.info.context;
    offload_status status = count > context ? OFFLOAD_CONTEXT_FULL : read_prompt(chat, prompt, count);
    if (status == OFFLOAD_CONTEXT_FULL) {
        console_say("the conversation would take %zu tokens of a context of %u; /clear starts a new one",
                    count, context);
        return EXIT_DONE;
    }
    if (status != OFFLOAD_OK)
        return status == OFFLOAD_CANCELLED ? EXIT_DONE : console_check(status);

    offload_stats before = decode_stats(chat);
    size_t generated = 0;
    status = run_reply(chat->run, turn, chat->fed, &generated);
    if (status != OFFLOAD_OK && status != OFFLOAD_CANCELLED)
        return console_check(status);
    report_reply(chat, &before, generated, count + generated);
    return remember_reply(chat, chat->fed + count, generated);
}

/* Adds a reply to the messages, which end with a question. It adds none if the question does not fit or the
 * user interrupts its reading, and the chat then goes on. */
static int answer(Chat *chat) {
    json_t *messages =
        chat->system ? json_pack("[{s:s, s:O}]", "role", "system", "content", chat->system) : json_array();
    offload_turn *turn = NULL;
    int status = json_array_extend(messages, chat->messages) == 0 ? EXIT_DONE : CONSOLE_FAIL("out of memory");
    /* If the template refuses the conversation, the user has been told why, and can change it. */
    if (status == EXIT_DONE && prompt_start_turn(&chat->run->prompt, offload_model_vocab(chat->run->model),
                                                 messages, &turn) == EXIT_DONE)
        status = generate_reply(chat, turn);
    offload_sampler_constrain(chat->run->sampler, NULL, 0);
    offload_turn_destroy(turn);
    json_decref(messages);
    return status;
}

static void set_text(json_t **member, json_t *text) {
    json_decref(*member);
    *member = text;
}

/* A question that gets no reply is forgotten. Its files stay attached for the next one. */
static int ask(Chat *chat, const char *text) {
    json_t *content =
        chat->attached ? json_pack("s+", json_string_value(chat->attached), text) : json_string(text);
    size_t position = json_array_size(chat->messages);
    if (json_array_append_new(chat->messages, json_pack("{s:s, s:o}", "role", "user", "content", content)) !=
        0) {
        console_say("the message is not valid UTF-8");
        return EXIT_DONE;
    }
    int status = answer(chat);
    if (json_array_size(chat->messages) == position + 1)
        json_array_remove(chat->messages, position);
    else
        set_text(&chat->attached, NULL);
    return status;
}

/* ---- Commands ---- */

static int regenerate(Chat *chat, const char *argument) {
    (void)argument;
    size_t count = json_array_size(chat->messages);
    if (count == 0) {
        console_say("there is no reply to generate again");
        return EXIT_DONE;
    }
    json_t *old_reply = json_incref(json_array_get(chat->messages, count - 1));
    json_array_remove(chat->messages, count - 1);
    int status = answer(chat);
    if (json_array_size(chat->messages) < count)
        json_array_append(chat->messages, old_reply);
    json_decref(old_reply);
    return status;
}

typedef struct {
    const Run *run;
    const char *path;
    size_t least_tokens; /* of the part that has been read */
} AttachmentCheck;

/* Stops the reading of a file that cannot fit, before it has taken much memory. */
static int check_attachment(void *user, const char *piece, size_t length) {
    AttachmentCheck *check = user;
    uint32_t context = check->run->outputs.info.context;
    if (prompt_count_piece(offload_model_vocab(check->run->model), piece, length, &check->least_tokens) !=
        EXIT_DONE)
        return EXIT_FAILED;
    if (check->least_tokens > context)
        return CONSOLE_FAIL("%s: it does not fit in the context of %u tokens", check->path, context);
    return EXIT_DONE;
}

static int attach_file(Chat *chat, const char *path) {
    if (*path == '\0' || strcmp(path, "-") == 0) {
        console_say("/read needs the name of a file");
        return EXIT_DONE;
    }
    AttachmentCheck check = {.run = chat->run, .path = path};
    char *text;
    size_t length;
    if (text_file_read_checked(path, check_attachment, &check, &text, &length) == EXIT_DONE) {
        const char *earlier = chat->attached ? json_string_value(chat->attached) : "";
        json_t *joined = strlen(text) == length ? json_sprintf("%s%s:\n%s\n\n", earlier, path, text) : NULL;
        if (joined) {
            set_text(&chat->attached, joined);
            console_say("%s will go with your next message", path);
        } else {
            console_say("%s: this is not text in UTF-8 or UTF-16", path);
        }
    }
    free(text);
    return EXIT_DONE;
}

static int set_system_message(Chat *chat, const char *text) {
    if (*text == '\0') {
        console_say("%s", chat->system ? json_string_value(chat->system) : "there is no system message");
    } else if (strcmp(text, "\"\"") == 0) {
        set_text(&chat->system, NULL);
    } else {
        set_text(&chat->system, json_string(text));
        if (!chat->system)
            return CONSOLE_FAIL("the system message is not valid UTF-8");
    }
    return EXIT_DONE;
}

static int clear(Chat *chat, const char *argument) {
    (void)argument;
    json_array_clear(chat->messages);
    set_text(&chat->attached, NULL);
    return EXIT_DONE;
}

static int leave(Chat *chat, const char *argument) {
    (void)argument;
    chat->wants_to_leave = true;
    return EXIT_DONE;
}

static int print_help(Chat *chat, const char *argument);

typedef struct {
    const char *name;
    const char *argument; /* its name in the help, or NULL if the command takes none */
    int (*run)(Chat *chat, const char *argument);
    const char *help;
} ChatCommand;

static const ChatCommand commands[] = {
    {"/regen", NULL, regenerate, "generate the last reply again"},
    {"/read", "FILE", attach_file, "send a text file with your next message"},
    {"/system", "TEXT", set_system_message, "set the system message; \"\" removes it, and no TEXT shows it"},
    {"/clear", NULL, clear, "start a new conversation, with the same system message"},
    {"/bye", NULL, leave, "leave"},
    {"/exit", NULL, leave, "leave, as Ctrl-D does too"},
    {"/help", NULL, print_help, "print this list"},
};

static int print_help(Chat *chat, const char *argument) {
    (void)chat;
    (void)argument;
    for (const ChatCommand *command = commands; command < commands + COUNT_OF(commands); command++)
        fprintf(stderr, "  %-7s %-5s %s\n", command->name, command->argument ? command->argument : "",
                command->help);
    fputs("Ctrl-C stops a reply. A \\ at the end of a line continues the message.\n"
          "To send a message that looks like a command, start it with a space.\n",
          stderr);
    return EXIT_DONE;
}

static int run_chat_command(Chat *chat, const char *line, size_t name_length) {
    const char *argument = line + name_length + strspn(line + name_length, " \t\n");
    size_t length = strlen(argument);
    while (length > 0 && isspace((unsigned char)argument[length - 1]))
        length--;
    for (const ChatCommand *command = commands; command < commands + COUNT_OF(commands); command++) {
        if (strlen(command->name) != name_length || strncmp(command->name, line, name_length) != 0)
            continue;
        if (length > 0 && !command->argument) {
            console_say("%s takes nothing after it", command->name);
            return EXIT_DONE;
        }
        char *trimmed = strndup(argument, length);
        int status = trimmed ? command->run(chat, trimmed) : CONSOLE_FAIL("out of memory");
        free(trimmed);
        return status;
    }
    console_say("there is no command %.*s; see /help, or start with a space to send it", (int)name_length,
                line);
    return EXIT_DONE;
}

/* A command is a slash and one word, so that a message may start with a path or with a comment in C. */
static int take_line(Chat *chat, const char *line) {
    size_t word_length = strcspn(line, " \t\n");
    bool is_command = line[0] == '/' && line[1] != '*' && !memchr(line + 1, '/', word_length - 1);
    if (is_command)
        return run_chat_command(chat, line, word_length);
    return *line ? ask(chat, line) : EXIT_DONE;
}

static int converse(Chat *chat, LineEditor *editor) {
    const Prompt *prompt = &chat->run->prompt;
    console_say("/help lists the commands, Ctrl-C stops a reply, and /bye or Ctrl-D leaves");
    int status = EXIT_DONE;
    if (prompt->system && *prompt->system) {
        chat->system = json_string(prompt->system);
        if (!chat->system)
            status = CONSOLE_FAIL("the system message is not valid UTF-8");
    }
    if (status == EXIT_DONE && prompt->text)
        status = ask(chat, prompt->text);
    while (status == EXIT_DONE && !chat->wants_to_leave && !ferror(stdout) &&
           !outputs_failed(&chat->run->outputs)) {
        const char *line = line_editor_read(editor);
        if (!line)
            break;
        status = take_line(chat, line);
    }
    return status;
}

int run_chat(Run *run) {
    Chat chat = {.run = run,
                 .messages = json_array(),
                 .fed = calloc(run->outputs.info.context + (size_t)1, sizeof(int32_t))};
    LineEditor *editor = chat.messages && chat.fed ? line_editor_create("offload-run") : NULL;
    int status =
        editor ? converse(&chat, editor) : CONSOLE_FAIL("cannot start the chat: %s", strerror(errno));
    line_editor_destroy(editor);
    json_decref(chat.system);
    json_decref(chat.messages);
    json_decref(chat.attached);
    free(chat.fed);
    return status;
}
