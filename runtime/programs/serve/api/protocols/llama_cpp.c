/* llama.cpp's own /completion. */
#include <string.h>

#include "runtime/programs/serve/api/logprobs.h"
#include "runtime/programs/serve/api/request_sampling.h"
#include "runtime/programs/serve/api/tokenizing.h"

static void read_request(Request *request) {
    const json_t *body = request->body;
    request_read_prompts(request);
    request_read_choices(request);
    request_read_progress(request);
    request_read_max_tokens(request, "max_tokens");
    request_read_stop(request, "stop");
    request->return_tokens =
        flag_field(request, body, "return_tokens") || flag_field(request, body, "stream");
    request->top_logprobs = (uint32_t)number_field(request, body, "n_probs", 0, MAX_TOP_LOGPROBS, 0);
    request->logprobs = request->top_logprobs > 0;
}

static const char *error_type(ProblemKind kind) {
    switch (kind) {
    case PROBLEM_TOO_LONG: return "exceed_context_size_error";
    case PROBLEM_UNAUTHORIZED: return "authentication_error";
    case PROBLEM_FORBIDDEN: return "permission_error";
    case PROBLEM_NO_SUCH_MODEL:
    case PROBLEM_NOT_FOUND: return "not_found_error";
    case PROBLEM_FAILED: return "server_error";
    case PROBLEM_BUSY:
    case PROBLEM_UNAVAILABLE: return "unavailable_error";
    default: return "invalid_request_error";
    }
}

static json_t *error(const Problem *problem) {
    return json_pack("{s:{s:i,s:o,s:s}}", "error", "code", (int)problem_names(problem)->status, "message",
                     lossy_string(problem->text, strlen(problem->text)), "type", error_type(problem->kind));
}

/* Writes the members that every result has, and leaves the object open. It takes over `content`. */
static void open_result(Reply *reply, json_t *content, bool last) {
    blob_add_open_object(&reply->out, json_pack("{s:i,s:o,s:b,s:I}", "index", (int)reply->choice, "content",
                                                content, "stop", last, "tokens_evaluated",
                                                (json_int_t)reply->outcome.prompt_tokens));
    blob_add_text(&reply->out, ",\"tokens\":[");
    for (size_t i = 0; i < blob_token_count(&reply->tokens); i++)
        blob_printf(&reply->out, "%s%d", i == 0 ? "" : ",", blob_tokens(&reply->tokens)[i]);
    blob_add_text(&reply->out, "]");
    reply->tokens.length = 0;
    if (reply->logprobs[0].length > 0) {
        blob_add_text(&reply->out, ",\"completion_probabilities\":");
        logprobs_write_column(reply, 0);
    }
    if (last || reply->request->timings_per_token)
        blob_add_member(&reply->out, "timings", outcome_timings(&reply->outcome));
}

static const char *stop_type(Finish finish) {
    if (finish_cuts_short(finish))
        return "limit";
    return finish == FINISH_STOP_STRING ? "word" : "eos";
}

static json_t *generation_settings(const Reply *reply) {
    const Request *request = reply->request;
    offload_sampling sampling = request_choice_sampling(request, reply->choice);
    json_t *settings = sampling_settings(&sampling, request->max_tokens);
    json_object_set_new(settings, "seed", json_integer((json_int_t)sampling.seed));
    return settings;
}

static void write_final_result(Reply *reply, json_t *content) {
    const Outcome *outcome = &reply->outcome;
    Blob *out = &reply->out;
    bool has_new_line = reply->text.length > 0 && memchr(reply->text.data, '\n', reply->text.length);
    open_result(reply, content, true);
    blob_add_member(out, "model", json_string(reply->model));
    blob_add_member(out, "prompt",
                    tokenizing_prompt_string(reply->vocab, reply->prompt, outcome->prompt_tokens));
    blob_add_member(out, "generation_settings", generation_settings(reply));
    blob_add_member(out, "tokens_predicted", json_integer((json_int_t)outcome->generated_tokens));
    blob_add_member(out, "tokens_cached", json_integer((json_int_t)outcome->cached_tokens));
    blob_add_member(out, "has_new_line", json_boolean(has_new_line));
    blob_add_member(out, "truncated", json_boolean(outcome->finish == FINISH_CONTEXT_FULL));
    blob_add_member(out, "stop_type", json_string(stop_type(outcome->finish)));
    blob_add_member(out, "stopping_word", lossy_string(reply->stop_string.data, reply->stop_string.length));
    blob_add_text(out, "}");
}

/* Several results form an array, and a single one stands alone. */
static void write_whole(Reply *reply) {
    bool several = reply->choice > 0 || !reply_is_last_choice(reply);
    if (several)
        blob_add_text(&reply->out, reply->choice == 0 ? "[" : ",");
    write_final_result(reply, reply_joined_text(reply, PIECE_TEXT));
    if (several && reply_is_last_choice(reply))
        blob_add_text(&reply->out, "]");
}

static void send_partial_result(Reply *reply, json_t *content, bool with_progress) {
    blob_add_text(&reply->out, "data: ");
    open_result(reply, content, false);
    if (with_progress)
        blob_add_member(&reply->out, "prompt_progress", outcome_progress(&reply->outcome));
    blob_add_text(&reply->out, "}\n\n");
}

static void add_to_block(Reply *reply, size_t index, const char *text, size_t length) {
    (void)index;
    send_partial_result(reply, lossy_string(text, length), false);
}

static void progress(Reply *reply) {
    send_partial_result(reply, json_string(""), true);
}

static void heartbeat(Reply *reply) {
    send_partial_result(reply, json_string(""), false);
}

static void end(Reply *reply) {
    blob_add_text(&reply->out, "data: ");
    write_final_result(reply, json_string(""));
    blob_add_text(&reply->out, "\n\n");
}

static void fail(Reply *reply, const Problem *problem) {
    blob_add_text(&reply->out, "data: ");
    blob_add_json(&reply->out, error(problem));
    blob_add_text(&reply->out, "\n\n");
}

const Api llama_cpp_api = {.read = read_request,
                           .error = error,
                           .add_logprobs = logprobs_add_llama_cpp,
                           .write_whole = write_whole,
                           .add_to_block = add_to_block,
                           .progress = progress,
                           .heartbeat = heartbeat,
                           .end = end,
                           .fail = fail};
