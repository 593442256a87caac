/* turn-driver MODEL: answers each line of JSON on stdin with one on stdout, for the Python tests. A job is
 *   {"request": REQUEST, "template": SOURCE?, "time": N?}
 * with perhaps a reply to parse, "reply": [ids], or one to sample from random logits,
 *   "sample": {"seed": N, "max_tokens": N, "favour": [ids]?, "script": [ids]?, "phrases": [[ids]]?}
 * in which favoured tokens are likelier, and those of the script are taken as long as they are allowed. After
 * the script, phrases are tried at random, so that a reply comes to the marks that end its values.
 * The answer is {"prompt": [ids], "unenforced", "reply": [ids], "events": [[kind, text, name]]}, with the
 * "seconds" that sampling each token took, "cut_short" if a stop string split a constraint, and "unfit" if
 * the reply breaks its schema; or {"error": ...}. With "draft": N in "sample", "forced" lists the draft of at
 * most N tokens that the sampler offered before each token. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/json.h"
#include "io/base/basics.h"
#include "runtime/sampling/sampler.h"
#include "runtime/text/vocab.h"

static json_int_t number(const json_t *object, const char *name) {
    return json_integer_value(json_object_get(object, name));
}

static int32_t id_at(const json_t *ids, size_t index) {
    return (int32_t)json_integer_value(json_array_get(ids, index));
}

/* True once the reply is over. */
static bool collect_events(offload_turn *turn, json_t *answer) {
    static const char *const kinds[] = {"text", "reasoning", "call", "end", "stop"};
    offload_event event = {.size = sizeof event};
    bool over = false;
    while (offload_turn_next_event(turn, &event)) {
        json_array_append_new(
            json_object_get(answer, "events"),
            json_pack("[s, o, s?]", kinds[event.kind], json_stringn(event.text, event.length), event.name));
        if (event.cuts_short)
            json_object_set_new(answer, "cut_short", json_true());
        over |= event.kind >= OFFLOAD_EVENT_END;
    }
    return over;
}

static bool push(offload_turn *turn, int32_t token, json_t *answer) {
    json_array_append_new(json_object_get(answer, "reply"), json_integer(token));
    if (offload_turn_push(turn, token) == OFFLOAD_OK)
        return collect_events(turn, answer);
    json_object_set_new(answer, "unfit", json_string(offload_last_error()));
    return true;
}

/* The phrase that the model is in the middle of. */
typedef struct {
    const json_t *ids;
    size_t next;
} Phrase;

static void invent_logits(const json_t *how, size_t position, Phrase phrase, uint64_t *random, float *logits,
                          uint32_t size) {
    const json_t *favoured = json_object_get(how, "favour");
    const json_t *script = json_object_get(how, "script");
    const json_t *phrases = json_object_get(how, "phrases");
    for (uint32_t i = 0; i < size; i++)
        logits[i] = (float)random_below(random, 1 << 16) / (1 << 14);
    for (size_t i = 0; i < json_array_size(favoured); i++)
        logits[id_at(favoured, i)] += 2;
    for (size_t i = 0; i < json_array_size(phrases); i++)
        logits[id_at(json_array_get(phrases, i), 0)] = 6;
    if (phrase.next < json_array_size(phrase.ids))
        logits[id_at(phrase.ids, phrase.next)] = 50;
    if (position < json_array_size(script))
        logits[id_at(script, position)] = 100;
}

static Phrase follow_phrase(const json_t *phrases, Phrase phrase, int32_t token, uint64_t *random) {
    if (phrase.next < json_array_size(phrase.ids) && id_at(phrase.ids, phrase.next) == token)
        return (Phrase){phrase.ids, phrase.next + 1};
    size_t count = json_array_size(phrases);
    size_t first = count > 0 ? random_below(random, (uint32_t)count) : 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *ids = json_array_get(phrases, (first + i) % count);
        if (id_at(ids, 0) == token)
            return (Phrase){ids, 1};
    }
    return (Phrase){0};
}

static void record_forced(const offload_sampler *sampler, uint32_t capacity, json_t *answer) {
    int32_t *tokens = malloc(capacity * sizeof *tokens);
    uint32_t count = tokens ? sampler_forced_tokens(sampler, tokens, capacity) : 0;
    json_t *ids = json_array();
    for (uint32_t i = 0; i < count; i++)
        json_array_append_new(ids, json_integer(tokens[i]));
    json_array_append_new(json_object_get(answer, "forced"), ids);
    free(tokens);
}

static offload_status sample(const offload_vocab *vocab, offload_turn *turn, const json_t *how,
                             json_t *answer) {
    uint32_t size = (uint32_t)tokenizer_size(vocab->tokenizer) + 3,
             limit = (uint32_t)number(how, "max_tokens");
    uint64_t random = (uint64_t)number(how, "seed");
    offload_sampling settings = {
        .temperature = 1, .top_k = 40, .top_p = 1, .repeat_penalty = 1, .seed = random};
    Generation generation = {0};
    offload_sampler *sampler = NULL;
    float *logits = malloc(size * sizeof *logits);
    offload_status status =
        (offload_status)(logits ? sampler_create(size, &generation, &settings, &sampler) : FAIL_NO_MEMORY());
    status = status ? status : offload_sampler_constrain(sampler, turn, limit);
    Phrase phrase = {0};
    for (uint32_t i = 0; status == OFFLOAD_OK && i < limit; i++) {
        invent_logits(how, i, phrase, &random, logits, size);
        if (number(how, "draft") > 0)
            record_forced(sampler, (uint32_t)number(how, "draft"), answer);
        double start = clock_seconds();
        int32_t token = offload_sampler_sample(sampler, logits);
        json_array_append_new(json_object_get(answer, "seconds"), json_real(clock_seconds() - start));
        phrase = follow_phrase(json_object_get(how, "phrases"), phrase, token, &random);
        if (push(turn, token, answer))
            break;
    }
    offload_sampler_destroy(sampler);
    free(logits);
    return status;
}

static offload_status converse(const offload_vocab *vocab, offload_turn *turn, const json_t *job,
                               json_t *answer) {
    size_t count;
    const int32_t *prompt = offload_turn_prompt(turn, &count);
    const json_t *reply = json_object_get(job, "reply"), *how = json_object_get(job, "sample");
    json_object_update_new(answer,
                           json_pack("{s:[], s:[], s:[], s:[], s:[], s:s?}", "forced", "prompt", "reply",
                                     "events", "seconds", "unenforced", offload_turn_unenforced(turn)));
    for (size_t i = 0; i < count; i++)
        json_array_append_new(json_object_get(answer, "prompt"), json_integer(prompt[i]));
    for (size_t i = 0; i < json_array_size(reply); i++)
        push(turn, id_at(reply, i), answer);
    offload_status status = how ? sample(vocab, turn, how, answer) : OFFLOAD_OK;
    status = status ? status : offload_turn_flush(turn);
    collect_events(turn, answer);
    return status;
}

static void respond(const offload_vocab *vocab, const json_t *job, json_t *answer) {
    char *request = json_dumps(json_object_get(job, "request"), JSON_ENCODE_ANY);
    offload_turn_options options = {sizeof options, request,
                                    json_string_value(json_object_get(job, "template")), number(job, "time")};
    offload_turn *turn;
    if (offload_turn_create(vocab, &options, &turn) != OFFLOAD_OK ||
        converse(vocab, turn, job, answer) != OFFLOAD_OK)
        json_object_set_new(answer, "error", json_string(offload_last_error()));
    offload_turn_destroy(turn);
    free(request);
}

int main(int argc, char **argv) {
    offload_vocab *vocab;
    char *line = NULL;
    size_t capacity = 0;
    if (argc != 2 || offload_vocab_open(argv[1], &vocab) != OFFLOAD_OK) {
        fprintf(stderr, "%s\n", argc == 2 ? offload_last_error() : "usage: turn-driver MODEL");
        return 1;
    }
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_t *job = json_parse_exactly(line, (size_t)length), *answer = json_object();
        respond(vocab, job, answer);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(job);
        json_decref(answer);
    }
    free(line);
    offload_vocab_close(vocab);
    return 0;
}
