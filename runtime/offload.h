/* offload runs Mixture-of-Experts language models that are larger than memory.
 *
 * Errors     A call that can fail returns an offload_status, and offload_last_error() says why.
 *            Nothing in the library exits or aborts on bad input.
 * Structs    Every struct starts with its own size, so that it can grow. Declare one as
 *            `offload_model_options options = {.size = sizeof options};`. Zero means the default.
 * Threads    One thread at a time may use a model and its sessions. A vocabulary never changes,
 *            so any number may use one at once.
 * Ownership  What a call returns through a pointer-to-pointer is the caller's, to be given to the
 *            matching close, destroy or offload_free. Those accept NULL. */
#ifndef OFFLOAD_H
#define OFFLOAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFFLOAD_API __attribute__((visibility("default")))

typedef struct offload_model offload_model;     /* weights, expert cache and threads */
typedef struct offload_session offload_session; /* one sequence of tokens */
typedef struct offload_vocab offload_vocab;     /* tokenizer and chat template */
typedef struct offload_text_stream offload_text_stream;
typedef struct offload_turn offload_turn; /* a prompt, and the reader of the reply to it */
typedef struct offload_sampler offload_sampler;

typedef enum {
    OFFLOAD_OK,
    OFFLOAD_INVALID,      /* an argument breaks a rule */
    OFFLOAD_NOT_FOUND,    /* no such file, model, vocabulary or template */
    OFFLOAD_DAMAGED,      /* a file breaks its format, or its weights give no finite result */
    OFFLOAD_UNSUPPORTED,  /* well formed, but not implemented or not available on this machine */
    OFFLOAD_IO_ERROR,     /* the disk, the network or the GPU failed */
    OFFLOAD_NO_MEMORY,    /* the budget is too small, or an allocation failed */
    OFFLOAD_CONTEXT_FULL, /* the tokens do not fit in the context */
    OFFLOAD_CANCELLED,    /* a cancel callback returned true */
} offload_status;

OFFLOAD_API const char *offload_version(void);
/* Returns the message of the calling thread's last failed call. It lasts until that thread's next call. */
OFFLOAD_API const char *offload_last_error(void);
/* Notes, such as fallbacks, are single lines that go to stderr unless a handler is set. Set it before
 * opening a model. It may be called from the library's own threads. */
OFFLOAD_API void offload_set_note_handler(void (*handler)(void *user, const char *line), void *user);
OFFLOAD_API void offload_free(void *memory);

/* ---- Models ---- */

typedef enum { OFFLOAD_POLICY_LFU, OFFLOAD_POLICY_LRU } offload_policy;
typedef enum { OFFLOAD_PREFETCH_AUTO, OFFLOAD_PREFETCH_ON, OFFLOAD_PREFETCH_OFF } offload_prefetch;
typedef enum { OFFLOAD_PREFILL_AUTO, OFFLOAD_PREFILL_CHUNKS, OFFLOAD_PREFILL_LAYERS } offload_prefill_order;
typedef enum { OFFLOAD_GRAPHS_AUTO, OFFLOAD_GRAPHS_ON, OFFLOAD_GRAPHS_OFF } offload_graphs;
typedef enum { OFFLOAD_IO_AUTO, OFFLOAD_IO_URING, OFFLOAD_IO_THREADS } offload_io;
typedef enum {
    OFFLOAD_KV_F16,
    OFFLOAD_KV_F32,
    OFFLOAD_KV_Q8_0, /* needs a head size that is a multiple of 32 */
    /* These need a head size that is a power of two from 32 to 512. */
    OFFLOAD_KV_BITS_2,
    OFFLOAD_KV_BITS_3,
    OFFLOAD_KV_BITS_3_5, /* 3-bit keys, 4-bit values */
    OFFLOAD_KV_BITS_4,
} offload_kv_type;

typedef enum {
    OFFLOAD_STAGE_DOWNLOAD, /* counted in bytes */
    OFFLOAD_STAGE_LOAD,     /* bytes */
    OFFLOAD_STAGE_PRELOAD,  /* experts */
    OFFLOAD_STAGE_PREFILL,  /* tokens, a part of a chunk counting as its layers are done */
    OFFLOAD_STAGE_PACK,     /* bytes, before compression */
    OFFLOAD_STAGE_VERIFY,   /* bytes */
} offload_stage;

typedef void offload_progress_fn(void *user, offload_stage stage, uint64_t done, uint64_t total);
/* Is polled often: between experts, and every 20 ms of arithmetic on the CPU. Returning true stops the call
 * with OFFLOAD_CANCELLED. */
typedef bool offload_cancel_fn(void *user);

enum { OFFLOAD_MAX_DEFAULT_CONTEXT = 65536 };

typedef struct {
    size_t size;
    /* The budget for the whole process, with what it holds already. Default: what the machine and its
     * cgroups can spare. */
    uint64_t memory_bytes;
    uint32_t cache_slots; /* the most experts to hold. Default: what the budget leaves */
    uint32_t context;     /* tokens, shared by all sessions. Default: the model's, lowered to fit */
    uint32_t chunk;       /* prompt tokens computed together. Default: what fits, up to 4,096 */
    uint32_t threads;     /* Default: the physical cores that the process may use */
    offload_policy policy;
    offload_prefetch prefetch;
    offload_io io;
    offload_kv_type kv_type;
    const char *device;    /* "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back */
    const char *cpu_level; /* "auto", "reference", "avx2", "avx512" or "neon"; refused likewise */
    bool preload;          /* fill the slots before returning */
    bool no_profile;       /* neither read nor save which experts are used most */
    /* Called only while the model is being opened. */
    offload_progress_fn *progress;
    offload_cancel_fn *cancel;
    void *user;
    /* Paths of copies of a pack on other disks, ending with NULL. Reads are shared by measured speed, and
     * any one copy is enough. */
    const char *const *mirrors;
    uint32_t sessions;     /* that the budget covers at once, each with a sampler. Default: 1 */
    bool cpu_moe;          /* with a GPU, keep every routed expert on the CPU */
    uint64_t caller_bytes; /* of the budget, left for what the caller will allocate later */
    uint64_t vram_bytes;   /* the most to take of the GPU's memory. Default: what is free, less 512 MiB */
    bool no_draft;         /* an offload_reply takes one pass for each token, and drafts nothing */
    /* These replace the model's own RoPE settings, usually for a longer context. They change the answers, and
     * the model's state_id. */
    const char *rope_scaling; /* "none", "linear" or "yarn" */
    float rope_scale;         /* the factor by which the context grows */
    float rope_base;
    uint32_t yarn_original_context; /* the context that the model was trained with */
    float yarn_beta_fast, yarn_beta_slow;
    /* From 0 to 1. Above 0, decoding may use a cached expert in place of a missing one that scored only a
     * little higher. That changes the answers, and the model's state_id. */
    float prefer_cached;
    /* An mtp-*.gguf with the model's head for multi-token prediction, to draft with. NULL takes the head that
     * is in the model or was downloaded with it, if any. */
    const char *draft_head;
    /* A prompt of several chunks goes through the model a chunk at a time, or a layer at a time, which reads
     * each expert once. The default goes by layers where the disk is the limit. */
    offload_prefill_order prefill_order;
    /* Whether a GPU decodes a token as graphs, without waiting for the host in each layer. The default does,
     * unless so many experts miss VRAM that uploading some of them is faster. */
    offload_graphs graphs;
} offload_model_options;

/* `name` is a GGUF (any part of a split one), a pack, a Hugging Face folder, or hf:OWNER/NAME[:QUANT], which
 * is downloaded first. `options` may be NULL. */
OFFLOAD_API offload_status offload_model_open(const char *name, const offload_model_options *options,
                                              offload_model **model);
/* Saves the usage profile. Destroy the model's sessions and samplers first. */
OFFLOAD_API void offload_model_close(offload_model *model);

/* The model's shape, and what was chosen for it. The strings are static. */
typedef struct {
    size_t size;
    const char *family;
    uint32_t vocab_size; /* logits in a row */
    uint32_t layers, moe_layers;
    uint32_t experts, top_k; /* of one MoE layer */
    uint32_t context, chunk, cache_slots, threads;
    bool direct_io;
    const char *io, *device, *cpu_level;

    /* Where the budget goes. Slots also borrow whatever KV memory and scratch are not in use. */
    uint64_t memory_bytes;
    uint64_t program_bytes; /* code, vocabulary, threads and bookkeeping */
    uint64_t dense_bytes;
    uint64_t kv_bytes;      /* of a full context */
    uint64_t scratch_bytes; /* of a full chunk */
    uint64_t slot_bytes;    /* that remain when both are full */
    uint64_t expert_bytes;  /* of all experts, on disk */

    uint64_t state_id; /* equal for open models that can restore each other's saved sessions */
    bool forgets;      /* some layer cannot be truncated at will, so checkpoints are worth taking */

    /* The GPU's part, which the figures above leave out. All are zero without one. */
    uint32_t gpu_layers;         /* the others run on the CPU */
    uint32_t unsupported_layers; /* of the others, those that need something which the GPU lacks */
    const char *unsupported;     /* the first such operation or type, or NULL */
    uint32_t vram_slots;
    bool gpu_head;      /* the output head is on the GPU */
    bool pinned_memory; /* experts reach the GPU without a copy on the way */
    uint64_t vram_bytes, vram_dense_bytes, vram_kv_bytes, vram_scratch_bytes, vram_slot_bytes;
    bool unified_memory;    /* the GPU's memory is RAM, so vram_bytes is a part of memory_bytes */
    uint32_t failed_layers; /* on the CPU because they need a kernel that failed the self-test */

    /* With the device "auto", a GPU that fails leaves its work to the CPU, and the figures above change:
     * `context` and `chunk` may shrink. This is then the cause: "self-test", "crash", "error", "mismatch" or
     * "not finite". */
    const char *gpu_fallback;  /* otherwise NULL */
    const char *failed_kernel; /* the first that failed the self-test, or NULL */

    /* What `state_id` was for saved sessions of version 1. Those still restore, but this value is the same
     * for close relatives, such as one model with and without YaRN. */
    uint64_t version_1_state_id;

    /* What the expert cache has given back to the system because memory became short: now, and at most. */
    uint64_t returned_bytes, most_returned_bytes;

    /* `moe_layers` counts each run of a looped layer. This many of them use the experts of an earlier run. */
    uint32_t repeated_moe_layers;
} offload_model_info;

OFFLOAD_API offload_status offload_model_get_info(const offload_model *model, offload_model_info *info);
/* Returns the bytes on disk of one expert of an MoE layer, or 0 if `moe_layer` is not below moe_layers. */
OFFLOAD_API uint64_t offload_model_expert_bytes(const offload_model *model, uint32_t moe_layer);
/* Returns the vocabulary, which the model owns. It is NULL if the model has none, and the calls that take a
 * vocabulary then fail. */
OFFLOAD_API const offload_vocab *offload_model_vocab(const offload_model *model);
/* Tells whether an open file is one of the model's own, such as its config, so that a caller can avoid
 * writing to it. */
OFFLOAD_API bool offload_model_has_file(const offload_model *model, int descriptor);
/* Tells whether the token ends a text or a turn. */
OFFLOAD_API bool offload_model_is_end(const offload_model *model, int32_t token);

/* The speeds to expect of a model. The strings are static, except for `quant`, which the plan owns. */
typedef struct {
    size_t size;
    double disk_bytes_per_second;
    double hit_rate; /* the share of expert uses that need no read from disk */
    uint64_t active_bytes_per_token, read_bytes_per_token;
    double decode_tokens_per_second;                  /* 0 for an alternative that cannot run */
    double short_prompt_seconds, long_prompt_seconds; /* for 500 and 20,000 tokens, from a cold cache */
    bool disk_measured;                               /* otherwise its rate is given or assumed */

    const char *hit_rate_source; /* "trace", "profile", "measured" or "shape"; NULL for a dense model */
    const char *hit_rate_model;  /* the model of the same shape whose curve was used, or NULL */
    double vram_hit_rate;        /* the share of expert uses that find the expert in VRAM */
    /* The range of an estimated hit rate, and the tokens a second at its ends. */
    double hit_rate_low, hit_rate_high, decode_low, decode_high;

    /* The time that a decoded token takes of each part. They overlap a little. */
    double disk_seconds, cpu_seconds, gpu_seconds;
    const char *bottleneck; /* the longest of them: "disk", "cpu" or "gpu" */

    /* The machine. Each origin is "given", "measured", "assumed" or "modelled"; NULL without a GPU. */
    uint64_t memory_bytes, vram_bytes;
    double ram_bytes_per_second, gpu_bytes_per_second;
    const char *disk_origin, *ram_origin, *gpu_origin;

    /* What an alternative changes: "ram", "vram", "disk", "type" (of a config), "expert_type" or
     * "repository_quant". An alternative has no times for prompts. */
    const char *change;  /* NULL for the model and the machine as they were asked for */
    const char *quant;   /* the name of the quantisation, or of the experts' type */
    uint64_t file_bytes; /* of the model; 0 where only the machine changes */
} offload_forecast;

/* Reports what offload_model_open would choose, from the model's headers alone: nothing is loaded or
 * downloaded. `forecast` may be NULL, which skips the short probe of this machine's disk and CPU. */
OFFLOAD_API offload_status offload_model_plan(const char *name, const offload_model_options *options,
                                              offload_model_info *info, offload_forecast *forecast);

typedef struct offload_plan offload_plan; /* a planned model, its forecast, and those of alternatives */

typedef struct {
    size_t size;
    const char *type;  /* a GGUF quantisation, such as "Q4_K_M", for a model that is only a config */
    const char *trace; /* the path of a routing trace of this model, to take the hit rate from */
    /* The speeds of another machine. Default: this one's. The GPU's is the bandwidth of its VRAM. */
    double disk_bytes_per_second, ram_bytes_per_second, gpu_bytes_per_second;
} offload_plan_options;

/* As offload_model_plan, but for any machine: `vram_bytes` is for a modelled GPU if there is none, or if its
 * speed is given. Either options may be NULL. */
OFFLOAD_API offload_status offload_plan_create(const char *name, const offload_model_options *model_options,
                                               const offload_plan_options *options, offload_plan **plan);
OFFLOAD_API void offload_plan_destroy(offload_plan *plan);
/* The plan owns the model. It is not loaded, and serves only offload_model_get_info and _has_file. */
OFFLOAD_API const offload_model *offload_plan_model(const offload_plan *plan);
/* Forecast 0 is for what was asked. Each of the others changes one thing that might help. An hf: repository
 * that is named without a quant has one for each of its quants. */
OFFLOAD_API size_t offload_plan_forecast_count(const offload_plan *plan);
OFFLOAD_API offload_status offload_plan_get_forecast(const offload_plan *plan, size_t index,
                                                     offload_forecast *forecast);

typedef enum { OFFLOAD_PHASE_PREFILL, OFFLOAD_PHASE_DECODE } offload_phase;

/* Totals over all sessions. Each use of an expert (in prefill, once per chunk) is exactly one of a hit,
 * prefetched or a miss. */
typedef struct {
    size_t size;
    uint64_t tokens;
    uint64_t hits, prefetched, misses;
    uint64_t guessed_misses; /* of the prefetched and the misses, those that the look-ahead named */
    uint64_t prefetch_wasted, prefetch_wasted_bytes;
    uint64_t bytes_read; /* of experts */
    double seconds;
    /* Parts of `seconds`. */
    double disk_wait_seconds, attention_seconds, dense_seconds, expert_seconds, head_seconds, routing_seconds;
    double check_seconds; /* checking and decompressing a pack, which takes the place of waiting */
    uint64_t vram_hits;   /* of the hits, those in the GPU's memory; the rest were in RAM */
    /* Of the other uses in layers on the GPU: those copied over to run there, and those run by the CPU. */
    uint64_t uploaded_uses, cpu_uses;
    uint64_t promotions, demotions; /* experts that moved from RAM to VRAM, and back */
    uint64_t bytes_to_gpu, bytes_from_gpu;
    double check_in_use_seconds; /* of check_seconds: for experts that a layer was waiting for */
    uint64_t spot_checks;        /* experts of the GPU's that the CPU repeated, and agreed with */
    /* The tokens that replies drafted, and those of them that the model then chose. */
    uint64_t drafted_tokens, accepted_tokens;
    uint64_t passes; /* through the whole model */
    /* The tokens that the GPU decoded from a recording, waiting for the host only where an expert was
     * missing. */
    uint64_t graph_tokens;
} offload_stats;

OFFLOAD_API offload_status offload_model_get_stats(const offload_model *model, offload_phase phase,
                                                   offload_stats *stats);

typedef enum { OFFLOAD_TIER_DISK, OFFLOAD_TIER_RAM, OFFLOAD_TIER_VRAM } offload_tier;

/* Writes the fastest offload_tier that holds each expert. `count` must be moe_layers x experts. It may be
 * called from a session's callbacks too. */
OFFLOAD_API offload_status offload_model_get_tiers(offload_model *model, uint8_t *tiers, size_t count);
/* Returns the most memory that this process has held. */
OFFLOAD_API uint64_t offload_peak_memory_bytes(void);

/* Reads the experts that a chunk with this routing would need, through the same cache, and computes nothing.
 * That measures the disk's part of a token's time. `routes` has tokens x moe_layers x top_k expert numbers.
 * The reads count in the phase's statistics. */
OFFLOAD_API offload_status offload_model_replay_reads(offload_model *model, offload_phase phase,
                                                      const uint16_t *routes, uint32_t tokens);

/* ---- Downloads ---- */

/* Calls `visit` for each download in the Hugging Face cache. `name` lasts until `visit` returns. */
OFFLOAD_API offload_status offload_download_list(void (*visit)(void *user, const char *name, uint64_t bytes),
                                                 void *user);
/* Deletes the download that offload_download_list gives this name, and nothing that another one uses. If the
 * name does not stand for exactly one, it deletes nothing and returns OFFLOAD_NOT_FOUND. */
OFFLOAD_API offload_status offload_download_remove(const char *name, uint64_t *freed_bytes);

/* ---- The GPU ---- */

typedef struct {
    size_t size;
    const char *device; /* "cuda" or "cuda:N". Default: GPU 0 */
    uint32_t seconds;   /* after which no more kernels are timed. Default: 40 */
    offload_cancel_fn *cancel;
    void *user;
} offload_self_test_options;

/* Compares every kernel of a GPU with the CPU's, and measures the GPU; it needs no model. It fails unless all
 * agree. Whenever the GPU was found, `report` receives a JSON object, and otherwise NULL. `options` may be
 * NULL. */
OFFLOAD_API offload_status offload_self_test(const offload_self_test_options *options, char **report);

/* ---- Packs ---- */

enum { OFFLOAD_MAX_MIRRORS = 7 };

typedef struct {
    size_t size;
    /* A mix such as "Q4_K_M" or "Q5_K_M" gives that K type to the routed experts and Q8_0 to the dense
     * weights. "Q8_0", "Q6_K", "Q5_K", "Q4_K" or "Q4_0" is for every matrix but the routers. Default: as they
     * are */
    const char *type;
    const char *expert_type;    /* one of the plain types, for the routed experts. Default: as `type` says */
    const char *const *mirrors; /* paths of further copies to write, ending with NULL */
    uint32_t threads;           /* Default: the physical cores that the process may use */
    bool zstd;                  /* compress the segments that shrink */
    offload_progress_fn *progress;
    offload_cancel_fn *cancel;
    void *user;
} offload_pack_options;

typedef struct {
    size_t size;
    uint64_t file_bytes;
    uint64_t content_bytes; /* of its tensors and attached files, uncompressed */
    uint64_t segments, compressed_segments;
} offload_pack_info;

/* Packs what offload_model_open takes; an hf: model is packed as it downloads. `path` appears only when it
 * is whole, and replaces nothing but a pack. After a failure or a cancel, the same call resumes from
 * `path`.partial. `options` and `info` may be NULL. */
OFFLOAD_API offload_status offload_pack_create(const char *source, const char *path,
                                               const offload_pack_options *options, offload_pack_info *info);
/* Checks every byte; damaged places become notes. Of the options, only the threads and callbacks count. */
OFFLOAD_API offload_status offload_pack_verify(const char *path, const offload_pack_options *options,
                                               offload_pack_info *info);

/* Totals since a model was opened. All are zero unless it is a pack. */
typedef struct {
    size_t size;
    uint64_t checked_bytes;
    double check_seconds;           /* checking and decompressing; it counts as waiting for the disk */
    double check_idle_disk_seconds; /* the part of that which no read in flight was hiding */
    uint64_t rereads;
    uint32_t copies;        /* that could be opened */
    uint32_t failed_copies; /* that could not, or on which a read has failed since */
    uint64_t copy_bytes_read[OFFLOAD_MAX_MIRRORS + 1];
    /* The parts of checked_bytes and check_seconds that were being waited for, and not read ahead. */
    uint64_t checked_in_use_bytes;
    double check_in_use_seconds;
} offload_pack_stats;

OFFLOAD_API offload_status offload_model_get_pack_stats(const offload_model *model,
                                                        offload_pack_stats *stats);

/* ---- Sessions ---- */

enum { OFFLOAD_MAX_RANKED = 32 };

/* How one MoE layer came to choose a token's experts. */
typedef struct {
    /* The chosen experts and then the runners-up, best first, with each one's score as a multiple of the last
     * chosen one's. The count is 0 for a layer that routes by a table. */
    uint32_t ranked_count;
    uint16_t ranked[OFFLOAD_MAX_RANKED];
    float scores[OFFLOAD_MAX_RANKED];
    /* What prefetching expected the layer to choose, best first. The count is 0 if it made no guess. */
    uint32_t guess_count;
    uint16_t guesses[OFFLOAD_MAX_RANKED];
} offload_routing_detail;

typedef struct {
    size_t size;
    offload_progress_fn *progress;
    offload_cancel_fn *cancel;
    /* If set, gets the logits after every token, in order. Otherwise they are computed only after the
     * last token of a call. A chunk that fails half way may have delivered some. */
    void (*logits)(void *user, const float *logits);
    /* If set, gets each token's experts once its chunk is done: moe_layers x top_k, best first. */
    void (*routing)(void *user, offload_phase phase, const uint16_t *experts);
    void *user;
    /* If set, the caller's array of moe_layers entries, which describes the token whenever `routing` is
     * called. Its counts are 0 unless the token was decoded in a pass of its own. */
    offload_routing_detail *routing_details;
} offload_session_options;

OFFLOAD_API offload_status offload_session_create(offload_model *model,
                                                  const offload_session_options *options,
                                                  offload_session **session);
OFFLOAD_API void offload_session_destroy(offload_session *session);

/* Appends a prompt, in passes of one chunk or several. After an error or a cancel the session stands at the
 * end of its last whole pass, and can go on from offload_session_length(). A call of at most a chunk's tokens
 * is one pass. */
OFFLOAD_API offload_status offload_session_prefill(offload_session *session, const int32_t *tokens,
                                                   size_t count);
/* Returns how many of `count` further tokens offload_session_prefill would take in its first pass. */
OFFLOAD_API size_t offload_session_next_pass(const offload_session *session, size_t count);
/* Appends one generated token. */
OFFLOAD_API offload_status offload_session_decode(offload_session *session, int32_t token);

enum { OFFLOAD_MAX_BATCH = 64 };

/* Appends tokens[i] to sessions[i], all in one pass, so that an expert is read once for all of them. They
 * are different sessions of one model, no more than its `sessions` option or its chunk, whichever is more.
 * A failure, or a cancel by any of them, leaves each at its old length. On the CPU, the logits are those of
 * decoding them one by one. */
OFFLOAD_API offload_status offload_session_decode_batch(offload_session *const *sessions,
                                                        const int32_t *tokens, size_t count);
/* Returns the logits for the next token. They are valid until the session changes. The result is NULL unless
 * its last change was a prefill or a decode that succeeded. */
OFFLOAD_API const float *offload_session_logits(const offload_session *session);
OFFLOAD_API size_t offload_session_length(const offload_session *session);
/* Keeps the first `length` tokens. If some layer cannot go back to there, it returns OFFLOAD_UNSUPPORTED and
 * changes nothing. */
OFFLOAD_API offload_status offload_session_truncate(offload_session *session, size_t length);
/* Returns the greatest length, at most `length`, that the session can be truncated to. */
OFFLOAD_API size_t offload_session_can_keep(const offload_session *session, size_t length);

/* A saved state restores into any session of the same model with the same KV type. One that is damaged
 * or foreign is refused with the session unchanged. It holds no logits. */
OFFLOAD_API size_t offload_session_state_size(const offload_session *session);
OFFLOAD_API offload_status offload_session_save(const offload_session *session, void *state, size_t size);
OFFLOAD_API offload_status offload_session_restore(offload_session *session, const void *state, size_t size);

/* Tells a restored session which tokens it holds; `count` is its length. If its GPU fails, the CPU computes a
 * session again from its tokens. Without them, a restored one fails with OFFLOAD_IO_ERROR from then on, until
 * it is restored again or given them. */
OFFLOAD_API offload_status offload_session_set_tokens(offload_session *session, const int32_t *tokens,
                                                      size_t count);

/* Each moves all `size` bytes, or returns false, which fails the call with OFFLOAD_IO_ERROR. They must not
 * use the model. */
typedef bool offload_write_fn(void *user, const void *bytes, size_t size);
typedef bool offload_read_fn(void *user, void *bytes, size_t size);

/* These save and restore the same bytes as a stream, a layer at a time, through memory that is part of the
 * budget. Reading refuses a foreign state with the session unchanged; any later failure leaves the session
 * empty. */
OFFLOAD_API offload_status offload_session_write(const offload_session *session, offload_write_fn *write,
                                                 void *user);
OFFLOAD_API offload_status offload_session_read(offload_session *session, offload_read_fn *read, void *user);

/* A writer does the work of offload_session_write or offload_session_write_checkpoint in short steps, between
 * which other sessions may use the model. Repeat the step until it sets *done, or fails.
 *
 * A state holds the session's first `length` tokens. If the model `forgets`, that must be all of them, and
 * the session must stay as it is until the writer is destroyed. Otherwise it may take more tokens meanwhile.
 */
typedef struct offload_state_writer offload_state_writer;
OFFLOAD_API offload_status offload_state_writer_create(const offload_session *session, size_t length,
                                                       offload_state_writer **writer);
OFFLOAD_API offload_status offload_state_writer_create_checkpoint(const offload_session *session,
                                                                  offload_state_writer **writer);
/* Returns the bytes that all the steps together will write. */
OFFLOAD_API size_t offload_state_writer_size(const offload_state_writer *writer);
OFFLOAD_API offload_status offload_state_writer_step(offload_state_writer *writer, offload_write_fn *write,
                                                     void *user, bool *done);
OFFLOAD_API void offload_state_writer_destroy(offload_state_writer *writer);

/* A checkpoint holds only the layers that cannot be truncated at will. Reading it takes any session that
 * begins with the checkpoint's tokens, which the caller must ensure, back to its length. Failures leave the
 * session as those of offload_session_read do. */
OFFLOAD_API size_t offload_session_checkpoint_size(const offload_session *session);
OFFLOAD_API offload_status offload_session_write_checkpoint(const offload_session *session,
                                                            offload_write_fn *write, void *user);
OFFLOAD_API offload_status offload_session_read_checkpoint(offload_session *session, offload_read_fn *read,
                                                           void *user);

/* ---- Text ---- */

/* Reads only the vocabulary of what offload_model_open takes. */
OFFLOAD_API offload_status offload_vocab_open(const char *name, offload_vocab **vocab);
OFFLOAD_API void offload_vocab_close(offload_vocab *vocab);

enum {
    OFFLOAD_TOKENIZE_ADD_ENDS = 1,      /* add BOS and EOS where the model asks for them */
    OFFLOAD_TOKENIZE_PARSE_CONTROL = 2, /* the spelling of a control token becomes that token */
};

OFFLOAD_API offload_status offload_tokenize(const offload_vocab *vocab, const char *text, size_t length,
                                            unsigned flags, int32_t **tokens, size_t *count);

/* Returns the bytes that a token stands for. They are not NUL-terminated, may be part of a character, and are
 * empty for an unknown id. */
OFFLOAD_API const char *offload_token_bytes(const offload_vocab *vocab, int32_t token, size_t *length);

typedef struct {
    size_t size;
    /* A JSON object of the template's variables: "messages", and any of "add_generation_prompt",
     * "tools", "enable_thinking" and so on. Nothing in a message becomes a control token. */
    const char *request;
    const char *chat_template; /* Jinja source. Default: the model's own */
} offload_chat;

OFFLOAD_API bool offload_vocab_has_chat_template(const offload_vocab *vocab);
/* Returns the Jinja source of the model's own template, or NULL. It lasts as long as the vocabulary. */
OFFLOAD_API const char *offload_vocab_chat_template(const offload_vocab *vocab);
/* These return the model's BOS and EOS tokens, or -1 where it has none. */
OFFLOAD_API int32_t offload_vocab_bos(const offload_vocab *vocab);
OFFLOAD_API int32_t offload_vocab_eos(const offload_vocab *vocab);
/* Renders and tokenizes a chat exactly as transformers does. offload_turn_create, by contrast, also repairs
 * messages that a template would refuse or drop. */
OFFLOAD_API offload_status offload_tokenize_chat(const offload_vocab *vocab, const offload_chat *chat,
                                                 int32_t **tokens, size_t *count);

enum {
    OFFLOAD_TEXT_SHOW_CONTROL = 1, /* spell control tokens out */
    OFFLOAD_TEXT_START = 2,        /* the tokens begin a text or a reply, and do not continue a prompt */
};

/* Turns tokens into text, never splitting a UTF-8 character. The vocabulary must outlive it. */
OFFLOAD_API offload_status offload_text_stream_create(const offload_vocab *vocab, unsigned flags,
                                                      offload_text_stream **stream);
OFFLOAD_API void offload_text_stream_destroy(offload_text_stream *stream);
/* Returns the text that the token completes, which is often empty. It lasts until the stream's next call. */
OFFLOAD_API const char *offload_text_stream_push(offload_text_stream *stream, int32_t token, size_t *length);
/* Ends the text. Returns U+FFFD if the stream stopped inside a character, and otherwise an empty string. */
OFFLOAD_API const char *offload_text_stream_flush(offload_text_stream *stream, size_t *length);

/* ---- Turns ---- */

typedef struct {
    size_t size;
    /* A JSON object shaped like an OpenAI chat request. These members count: "messages", "tools",
     * "tool_choice", "parallel_tool_calls", "response_format", "grammar", "regex", "stop",
     * "reasoning_effort", "enable_thinking", "thinking_budget" and "chat_template_kwargs". An assistant
     * message may carry the "tokens" that were generated for it, which then stand in for its text. Without
     * "messages" there is no prompt, and the reply is plain text that continues the caller's own. */
    const char *request;
    const char *chat_template; /* Jinja source. Default: the model's own */
    int64_t time;              /* that the template takes for the present, in Unix seconds. Default: now */
} offload_turn_options;

/* The vocabulary must outlive the turn. A request that is wrong is OFFLOAD_INVALID. */
OFFLOAD_API offload_status offload_turn_create(const offload_vocab *vocab,
                                               const offload_turn_options *options, offload_turn **turn);
OFFLOAD_API void offload_turn_destroy(offload_turn *turn);
/* Returns the prompt's tokens, which the turn owns. They extend the prompt and the reply of the
 * conversation's previous turn, unless the template drops earlier reasoning here. */
OFFLOAD_API const int32_t *offload_turn_prompt(const offload_turn *turn, size_t *count);
/* Returns how many of the prompt's tokens will also begin later prompts, even if the template then drops this
 * reply's reasoning. That is the place to take a checkpoint. */
OFFLOAD_API size_t offload_turn_lasting_tokens(const offload_turn *turn);
/* Returns roughly the bytes that the turn holds, for a caller that keeps many. */
OFFLOAD_API size_t offload_turn_memory(const offload_turn *turn);
/* Returns the keywords of the request's schemas that sampling does not enforce, as "uniqueItems, not", or
 * NULL. They are checked once the value is finished. */
OFFLOAD_API const char *offload_turn_unenforced(const offload_turn *turn);

typedef enum {
    OFFLOAD_EVENT_TEXT,
    OFFLOAD_EVENT_REASONING,
    OFFLOAD_EVENT_TOOL_CALL, /* always whole; one that is malformed or cut short comes as text */
    OFFLOAD_EVENT_END,       /* the model ended its turn, and no event follows */
    OFFLOAD_EVENT_STOP,      /* the text reached a stop string, and no event follows */
} offload_event_kind;

/* Its strings are NUL-terminated UTF-8, and last until the turn's next call. */
typedef struct {
    size_t size;
    offload_event_kind kind;
    const char *text; /* a piece of text or reasoning, a call's arguments as a JSON object, the stop string */
    size_t length;
    const char *name; /* of the tool */
    bool cuts_short;  /* a stop string has fallen inside a constrained answer, which is therefore not whole */
} offload_event;

/* Takes every sampled token, one that ends the turn too. Call it before sampling the next. A finished answer
 * or call that breaks its schema is OFFLOAD_INVALID, and ends the turn. */
OFFLOAD_API offload_status offload_turn_push(offload_turn *turn, int32_t token);
/* Ends a reply that is cut short. Text that was held back, in case it began a marker or a stop string,
 * becomes events. */
OFFLOAD_API offload_status offload_turn_flush(offload_turn *turn);
/* Takes the next event. Call it after each push or flush until it returns false. */
OFFLOAD_API bool offload_turn_next_event(offload_turn *turn, offload_event *event);

/* ---- Sampling ---- */

/* Applied in this order: penalties, top-k, top-p, min-p, temperature. Zero is not the default here:
 * start from offload_model_get_sampling. */
typedef struct {
    size_t size;
    float temperature;                                         /* 0 takes the likeliest token */
    uint32_t top_k;                                            /* 0 keeps all */
    float top_p;                                               /* 1 keeps all */
    float min_p;                                               /* 0 keeps all */
    float repeat_penalty, presence_penalty, frequency_penalty; /* 1, 0 and 0 do nothing */
    uint32_t penalty_window;                                   /* the recent tokens that they count */
    bool ignore_end;                                           /* never choose a token that ends the text */
    uint64_t seed;
} offload_sampling;

/* Fills in the model's own defaults, or llama.cpp's where it has none, with a random seed. */
OFFLOAD_API offload_status offload_model_get_sampling(const offload_model *model, offload_sampling *sampling);
OFFLOAD_API offload_status offload_sampler_create(const offload_model *model,
                                                  const offload_sampling *sampling,
                                                  offload_sampler **sampler);
OFFLOAD_API void offload_sampler_destroy(offload_sampler *sampler);
/* Holds the tokens sampled from now on to the turn's response format, grammar, tools and thinking budget.
 * Before an answer that is constrained, thinking gets at most three quarters of `max_tokens` (0: no limit).
 * The turn must outlive this use. NULL lifts the constraint. */
OFFLOAD_API offload_status offload_sampler_constrain(offload_sampler *sampler, const offload_turn *turn,
                                                     uint32_t max_tokens);
/* Counts a token that was not sampled, such as one of the prompt, towards the penalties. */
OFFLOAD_API void offload_sampler_accept(offload_sampler *sampler, int32_t token);
/* Chooses a token and counts it. */
OFFLOAD_API int32_t offload_sampler_sample(offload_sampler *sampler, const float *logits);

/* ---- Replies ---- */

/* The generation loop: it samples, parses the tokens with a turn, and feeds them back to a session. Where the
 * text seems to repeat something earlier, it drafts the next tokens and checks them all in one pass. On the
 * CPU that changes no token and no logit. */
typedef struct offload_reply offload_reply;

typedef struct {
    int32_t token;
    float value;
} offload_logit_bias;

/* Everything that these options point to must outlive the reply. */
typedef struct {
    size_t size;
    offload_session *session;
    offload_sampler *sampler; /* is constrained by the turn */
    offload_turn *turn;       /* may be NULL; the reply then ends only at the model's end tokens */
    /* The prompt, which the session must hold before the first advance. The reply's tokens are added to it,
     * so it needs room for max_tokens more, or for one more than the context in all. */
    int32_t *tokens;
    size_t prompt_count;
    size_t max_tokens;                /* Default: as many as the context holds */
    const offload_logit_bias *biases; /* are added to the logits before anything else */
    size_t bias_count;
    /* Both are optional, and must not use the model. The first gets each token with the logits that it was
     * chosen from, and the second then gets the turn's events. */
    void (*on_token)(void *user, int32_t token, const float *logits);
    void (*on_event)(void *user, const offload_event *event);
    void *user;
} offload_reply_options;

typedef enum {
    OFFLOAD_REPLY_RUNNING,
    OFFLOAD_REPLY_ENDED,       /* by the model */
    OFFLOAD_REPLY_STOP_STRING, /* one of the turn's has appeared */
    OFFLOAD_REPLY_CUT,         /* by max_tokens or offload_reply_cut */
    OFFLOAD_REPLY_FAILED,      /* offload_reply_status says why */
} offload_reply_state;

OFFLOAD_API offload_status offload_reply_create(const offload_reply_options *options, offload_reply **reply);
OFFLOAD_API void offload_reply_destroy(offload_reply *reply);
/* Takes each reply that is running further, by at most one pass for all of them. They belong to different
 * sessions of one model, as in offload_session_decode_batch. A failure is that of the pass, and the replies
 * can go on after it; some may have gained tokens, or ended. A reply's last token is not fed to its session.
 */
OFFLOAD_API offload_status offload_reply_advance(offload_reply *const *replies, size_t count);
OFFLOAD_API offload_reply_state offload_reply_get_state(const offload_reply *reply);
/* Ends a reply that is running, and delivers the text that its turn was holding back. */
OFFLOAD_API void offload_reply_cut(offload_reply *reply);
/* Returns OFFLOAD_OK, or the error with which the turn rejected a failed reply. It then sets
 * offload_last_error again. */
OFFLOAD_API offload_status offload_reply_status(const offload_reply *reply);

#ifdef __cplusplus
}
#endif

#endif
