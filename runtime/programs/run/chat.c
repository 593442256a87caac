/* A conversation on a terminal. Each reply goes back into it as the very tokens that were generated, so the
 * next prompt only adds to what the session holds. */
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/run/line_editor.h"
#include "runtime/programs/run/run.h"

typedef struct {
    Run *run;
    json_t *messages;
    size_t opening; /* messages that /clear keeps */
    int32_t *fed;   /* [context + 1] the session's tokens */
} Chat;

/* Goes back to the longest start of the prompt that the session can keep, and reads the rest. */
static offload_status read_prompt(Chat *chat, const int32_t *prompt, size_t count) {
    offload_session *session = chat->run->session;
    size_t kept = 0, length = offload_session_length(session);
    while (kept < length && kept + 1 < count && chat->fed[kept] == prompt[kept])
        kept++;
    kept = offload_session_can_keep(session, kept);
    offload_status status = offload_session_truncate(session, kept);
    if (status != OFFLOAD_OK)
        return status;
    memcpy(chat->fed, prompt, count * sizeof *prompt);
    return run_prefill(chat->run, prompt + kept, count - kept);
}

static bool remember_reply(Chat *chat, const int32_t *tokens, size_t count) {
    json_t *ids = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(ids, json_integer(tokens[i]));
    return json_array_append_new(chat->messages,
                                 json_pack("{s:s, s:o}", "role", "assistant", "tokens", ids)) == 0;
}

/* A question that gets no reply is forgotten. */
static int answer(Chat *chat, offload_turn *turn) {
    size_t count, generated = 0;
    const int32_t *prompt = offload_turn_prompt(turn, &count);
    uint32_t context = chat->run->outputs.info.context;
    offload_status status = count > context ? OFFLOAD_CONTEXT_FULL : read_prompt(chat, prompt, count);
    if (status == OFFLOAD_OK) {
        status = run_reply(chat->run, turn, chat->fed, &generated);
        if (!remember_reply(chat, chat->fed + count, generated))
            return CONSOLE_FAIL("out of memory");
    } else {
        json_array_remove(chat->messages, json_array_size(chat->messages) - 1);
    }
    if (status == OFFLOAD_CONTEXT_FULL)
        console_say("the conversation would take %zu tokens of a context of %u; /clear starts a new one",
                    count, context);
    return status == OFFLOAD_CANCELLED || status == OFFLOAD_CONTEXT_FULL ? EXIT_DONE : console_check(status);
}

static int take_line(Chat *chat, const char *line) {
    if (strcmp(line, "/clear") == 0) {
        while (json_array_size(chat->messages) > chat->opening)
            json_array_remove(chat->messages, chat->opening);
        return EXIT_DONE;
    }
    offload_turn *turn = NULL;
    if (!*line || prompt_add_message(chat->messages, "user", line, strlen(line)) != EXIT_DONE)
        return EXIT_DONE;
    int status =
        prompt_start_turn(&chat->run->prompt, offload_model_vocab(chat->run->model), chat->messages, &turn);
    status = status ? status : answer(chat, turn);
    offload_sampler_constrain(chat->run->sampler, NULL, 0);
    offload_turn_destroy(turn);
    return status;
}

static int converse(Chat *chat, LineEditor *editor) {
    int status = EXIT_DONE;
    console_say("Ctrl-C stops a reply, \\ continues a line, /clear starts anew, and /exit or Ctrl-D leaves");
    while (status == EXIT_DONE && !ferror(stdout) && !outputs_failed(&chat->run->outputs)) {
        const char *line = line_editor_read(editor);
        if (!line || strcmp(line, "/exit") == 0)
            break;
        status = take_line(chat, line);
    }
    return status;
}

int run_chat(Run *run) {
    const char *system = run->prompt.system;
    Chat chat = {run, json_array(), system != NULL, calloc(run->outputs.info.context + 1, sizeof(int32_t))};
    LineEditor *editor = line_editor_create("offload-run");
    int status = editor && chat.messages && chat.fed ? EXIT_DONE : CONSOLE_FAIL("out of memory");
    if (status == EXIT_DONE && system)
        status = prompt_add_message(chat.messages, "system", system, strlen(system));
    status = status ? status : converse(&chat, editor);
    line_editor_destroy(editor);
    json_decref(chat.messages);
    free(chat.fed);
    return status;
}
