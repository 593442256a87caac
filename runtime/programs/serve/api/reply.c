#include "runtime/programs/serve/api/reply.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/api/body.h"

void reply_begin(Reply *reply) {
    snprintf(reply->id, sizeof reply->id, "%016" PRIx64, request_random_number());
    reply->created = time(NULL);
    if (reply->request->stream && reply->api->begin)
        reply->api->begin(reply);
}

size_t reply_block_count(const Reply *reply) {
    return reply->blocks.length / sizeof(ReplyBlock);
}

static ReplyBlock *block_at(const Reply *reply, size_t index) {
    return (ReplyBlock *)(void *)reply->blocks.data + index;
}

const ReplyBlock *reply_block(const Reply *reply, size_t index) {
    return block_at(reply, index);
}

bool reply_is_sound(const Reply *reply) {
    bool failed = reply->text.failed || reply->blocks.failed || reply->stop_string.failed ||
                  reply->tokens.failed || reply->out.failed;
    for (size_t i = 0; i < LOGPROB_COLUMNS; i++)
        failed = failed || reply->logprobs[i].failed;
    return !failed;
}

static void close_block(Reply *reply) {
    if (reply->block_open && reply->request->stream && reply->api->close_block)
        reply->api->close_block(reply, reply_block_count(reply) - 1);
    reply->block_open = false;
}

static void open_block(Reply *reply, const ReplyPiece *piece) {
    close_block(reply);
    ReplyBlock block = {.kind = piece->kind, .name_at = reply->text.length};
    const char *name = piece->name ? piece->name : "";
    blob_add(&reply->text, name, strlen(name) + 1);
    block.at = reply->text.length;
    blob_add(&reply->blocks, &block, sizeof block);
    if (!reply_is_sound(reply))
        return;
    reply->block_open = true;
    if (piece->kind == PIECE_CALL)
        reply->calls++;
    if (reply->request->stream && reply->api->open_block)
        reply->api->open_block(reply, reply_block_count(reply) - 1);
}

static void add_to_blocks(Reply *reply, const ReplyPiece *piece) {
    if (!reply->block_open || reply_block(reply, reply_block_count(reply) - 1)->kind != piece->kind)
        open_block(reply, piece);
    blob_add(&reply->text, piece->data, piece->length);
    if (!reply_is_sound(reply))
        return;
    size_t index = reply_block_count(reply) - 1;
    block_at(reply, index)->length += piece->length;
    if (reply->request->stream)
        reply->api->add_to_block(reply, index, piece->data, piece->length);
    if (piece->kind == PIECE_CALL)
        close_block(reply);
}

void reply_add(Reply *reply, const ReplyPiece *piece) {
    switch (piece->kind) {
    case PIECE_STOP_STRING: blob_add(&reply->stop_string, piece->data, piece->length); break;
    case PIECE_TOKEN: blob_add(&reply->tokens, piece->data, piece->length); break;
    case PIECE_LOGPROBS:
        reply->api->add_logprobs(reply, piece);
        reply->logprob_count++;
        break;
    case PIECE_TIMINGS: memcpy(&reply->outcome, piece->data, sizeof reply->outcome); break;
    case PIECE_PROGRESS:
        memcpy(&reply->outcome, piece->data, sizeof reply->outcome);
        reply->api->progress(reply);
        break;
    default: add_to_blocks(reply, piece);
    }
}

void reply_echo(Reply *reply, const char *text, size_t length) {
    reply_add(reply, &(ReplyPiece){.kind = PIECE_TEXT, .data = text, .length = length});
    reply->echo_bytes = reply_is_sound(reply) ? length : 0;
}

bool reply_is_last_choice(const Reply *reply) {
    return reply->choice + 1 == reply->request->prompt_count * reply->request->choices_per_prompt;
}

void reply_spill_if_long(Reply *reply) {
    if (!reply->request->stream && reply->out.length > SPILL_BYTES)
        spill(&reply->out, &reply->earlier_out);
}

static void add_to_totals(Reply *reply) {
    const Outcome *outcome = &reply->outcome;
    if (reply->choice == 0)
        reply->first = *outcome;
    if (reply->choice % reply->request->choices_per_prompt == 0) {
        reply->totals.prompt_tokens += outcome->prompt_tokens;
        reply->totals.cached_tokens += outcome->cached_tokens;
    }
    reply->totals.generated_tokens += outcome->generated_tokens;
    reply->totals.reasoning_tokens += outcome->reasoning_tokens;
}

void reply_end(Reply *reply) {
    close_block(reply);
    add_to_totals(reply);
    if (reply->request->stream)
        reply->api->end(reply);
    else
        reply->api->write_whole(reply);
}

void reply_fail(Reply *reply, const Problem *problem) {
    if (!reply_is_sound(reply))
        reply_release(reply); /* which makes room for the error */
    reply->api->fail(reply, problem);
}

static void close_spilled(FILE **file) {
    if (*file)
        fclose(*file);
    *file = NULL;
}

static void clear_choice(Reply *reply) {
    blob_free(&reply->text);
    blob_free(&reply->blocks);
    blob_free(&reply->stop_string);
    blob_free(&reply->tokens);
    for (size_t i = 0; i < LOGPROB_COLUMNS; i++) {
        blob_free(&reply->logprobs[i]);
        close_spilled(&reply->earlier_logprobs[i]);
    }
    reply->block_open = false;
    reply->calls = 0;
    reply->logprob_count = reply->logprob_offset = 0;
    reply->echo_bytes = reply->echo_offset = 0;
}

void reply_next_choice(Reply *reply, const int32_t *prompt, size_t count) {
    clear_choice(reply);
    reply_spill_if_long(reply);
    reply->choice++;
    reply->prompt = prompt;
    reply->outcome = (Outcome){.prompt_tokens = count};
    if (reply->request->stream && reply->api->begin)
        reply->api->begin(reply);
}

void reply_release(Reply *reply) {
    clear_choice(reply);
    blob_free(&reply->out);
    close_spilled(&reply->earlier_out);
}

const char *reply_block_name(const Reply *reply, size_t index) {
    return reply->text.data + reply_block(reply, index)->name_at;
}

json_t *reply_block_text(const Reply *reply, size_t index) {
    const ReplyBlock *block = reply_block(reply, index);
    return lossy_string(reply->text.data + block->at, block->length);
}

json_t *reply_block_arguments(const Reply *reply, size_t index) {
    const ReplyBlock *block = reply_block(reply, index);
    json_t *arguments = body_load(reply->text.data + block->at, block->length);
    return arguments ? arguments : json_object();
}

json_t *reply_block_origin(const Reply *reply, size_t index) {
    return json_object_get(reply->request->tool_origins, reply_block_name(reply, index));
}

bool reply_block_is_custom(const Reply *reply, size_t index) {
    const char *type = json_string_value(json_object_get(reply_block_origin(reply, index), "type"));
    return type && strcmp(type, "custom_tool_call") == 0;
}

json_t *reply_block_input(const Reply *reply, size_t index) {
    json_t *arguments = reply_block_is_custom(reply, index) ? reply_block_arguments(reply, index) : NULL;
    json_t *input = json_object_get(arguments, "input");
    json_t *text = json_is_string(input) ? json_incref(input) : reply_block_text(reply, index);
    json_decref(arguments);
    return text;
}

json_t *reply_block_id(const Reply *reply, size_t index, const char *prefix) {
    return json_sprintf("%s%s%zu", prefix, reply->id, index);
}

json_t *reply_joined_text(const Reply *reply, PieceKind kind) {
    Blob joined = {0};
    for (size_t i = 0; i < reply_block_count(reply); i++)
        if (reply_block(reply, i)->kind == kind)
            blob_add(&joined, reply->text.data + reply_block(reply, i)->at, reply_block(reply, i)->length);
    json_t *text = joined.failed ? NULL : lossy_string(joined.data, joined.length);
    blob_free(&joined);
    return text;
}

static double ratio(double amount, double per) {
    return per > 0 ? amount / per : 0;
}

json_t *outcome_timings(const Outcome *outcome) {
    size_t computed = subtract(outcome->processed_tokens, outcome->cached_tokens);
    /* The first token comes from the prompt's pass, so it does not count towards the reply's speed. */
    size_t steps = subtract(outcome->generated_tokens, 1);
    double prompt_ms = 1000 * outcome->prompt_seconds;
    double reply_ms = 1000 * outcome->reply_seconds;
    return json_pack("{s:I,s:I,s:f,s:f,s:f,s:I,s:f,s:f,s:f}", "cache_n", (json_int_t)outcome->cached_tokens,
                     "prompt_n", (json_int_t)computed, "prompt_ms", prompt_ms, "prompt_per_token_ms",
                     ratio(prompt_ms, (double)computed), "prompt_per_second",
                     ratio((double)computed, outcome->prompt_seconds), "predicted_n",
                     (json_int_t)outcome->generated_tokens, "predicted_ms", reply_ms,
                     "predicted_per_token_ms", ratio(reply_ms, (double)steps), "predicted_per_second",
                     ratio((double)steps, outcome->reply_seconds));
}

json_t *outcome_progress(const Outcome *outcome) {
    return json_pack("{s:I,s:I,s:I,s:I}", "total", (json_int_t)outcome->prompt_tokens, "cache",
                     (json_int_t)outcome->cached_tokens, "processed", (json_int_t)outcome->processed_tokens,
                     "time_ms", (json_int_t)(1000 * outcome->prompt_seconds));
}

void reply_send_event(Reply *reply, json_t *event) {
    const char *type = json_string_value(json_object_get(event, "type"));
    blob_printf(&reply->out, "event: %s\ndata: ", type ? type : "error");
    blob_add_json(&reply->out, event);
    blob_add_text(&reply->out, "\n\n");
    reply->events++;
}
