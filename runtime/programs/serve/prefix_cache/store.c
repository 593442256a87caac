#include "runtime/programs/serve/prefix_cache/store.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/prefix_cache/store_files.h"

#define MAGIC "OFLSERVE"

enum { VERSION = 1, BLOCK_TOKENS = 1024 };

typedef struct {
    char magic[8];
    uint32_t version, count;
    uint64_t model, key, detail;
    uint64_t checksum; /* of what precedes it, and of the tokens. A session's bytes have their own */
} Header;

_Static_assert(sizeof(Header) == 48, "the header has no padding");

struct Store {
    StoreFiles *files;
    uint64_t limit, model, version_1_model;
    bool forgets;
    pthread_mutex_t lock; /* held while making room */
    unsigned notes_written;
};

Store *store_open(const char *path, uint64_t limit) {
    Store *store = malloc(sizeof *store);
    StoreFiles *files = NULL;
    if (store)
        files = path ? store_files_in_folder(path) : store_files_unnamed();
    if (!files) {
        console_say("out of memory");
        free(store);
        return NULL;
    }
    *store = (Store){.files = files, .limit = limit, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (files->folder >= 0 && access(files->path, W_OK) == 0)
        return store;
    console_say("%s: cannot keep conversations there: %s; name a writable folder with --state-dir",
                files->path, strerror(errno));
    store_close(store);
    return NULL;
}

void store_set_model(Store *store, const offload_model_info *model) {
    if (!store)
        return;
    store->model = model->state_id;
    store->version_1_model = model->version_1_state_id;
    store->forgets = model->forgets;
}

void store_close(Store *store) {
    if (!store)
        return;
    if (store->files->folder >= 0)
        close(store->files->folder);
    store->files->ops->release(store->files);
    free(store);
}

static size_t block_length(size_t count, size_t done) {
    return count - done < BLOCK_TOKENS ? count - done : BLOCK_TOKENS;
}

static uint64_t header_checksum(const Header *header) {
    return XXH3_64bits(header, offsetof(Header, checksum));
}

static uint64_t extend_checksum(uint64_t checksum, const int32_t *block, size_t length) {
    return XXH3_64bits_withSeed(block, length * sizeof *block, checksum);
}

static FILE *stream_of(int descriptor, const char *mode) {
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, mode);
    if (!file && descriptor >= 0)
        close(descriptor);
    return file;
}

static bool write_bytes(void *file, const void *bytes, size_t size) {
    return size == 0 || fwrite(bytes, size, 1, file) == 1;
}

static bool read_bytes(void *file, void *bytes, size_t size) {
    return size == 0 || fread(bytes, size, 1, file) == 1;
}

static bool write_tokens(const Store *store, const StateRecord *record, FILE *file) {
    Header header = {.version = VERSION,
                     .count = (uint32_t)record->count,
                     .model = store->model,
                     .key = record->key,
                     .detail = record->detail};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    header.checksum = header_checksum(&header);
    for (size_t done = 0; done < record->count; done += BLOCK_TOKENS)
        header.checksum =
            extend_checksum(header.checksum, record->tokens + done, block_length(record->count, done));
    return write_bytes(file, &header, sizeof header) &&
           write_bytes(file, record->tokens, record->count * sizeof *record->tokens);
}

static bool make_room(Store *store, StoredKind kind, uint64_t bytes) {
    pthread_mutex_lock(&store->lock);
    /* Notes are tiny and frequent, so the files are not listed for each of them. */
    bool skip = kind == STORED_NOTE && store->notes_written % NOTES_BETWEEN_COUNTS != 0;
    if (kind == STORED_NOTE)
        store->notes_written++;
    bool room = skip || store_files_make_room(store->files, store->limit, kind, bytes);
    pthread_mutex_unlock(&store->lock);
    return room;
}

/* Closes a file. It gets its own name only if it is whole, and is removed otherwise. */
static bool end_file(StateWriting *writing, bool whole) {
    StoreFiles *files = writing->store->files;
    offload_state_writer_destroy(writing->writer);
    whole = writing->file && fclose(writing->file) == 0 && whole;
    if (whole && files->ops->rename(files, writing->partial, writing->id))
        return true;
    console_say("%s/%s: cannot write it: %s", files->path, stored_name(writing->id).text, strerror(errno));
    files->ops->remove(files, writing->partial);
    return false;
}

/* Writes all but the session's bytes. */
static bool begin_file(Store *store, const StateRecord *record, size_t session_bytes, StateWriting *writing) {
    if (!store || !make_room(store, record->kind,
                             sizeof(Header) + record->count * sizeof *record->tokens + session_bytes))
        return false;
    uint64_t unique = record->key ^ (uint64_t)gettid() ^ (uint64_t)record->kind << 32;
    *writing = (StateWriting){.store = store,
                              .id = {.kind = record->kind, .model = store->model, .key = record->key},
                              .partial = {.kind = STORED_PARTIAL, .model = store->model, .key = unique}};
    writing->file = stream_of(store->files->ops->create(store->files, writing->partial), "wb");
    return (writing->file && write_tokens(store, record, writing->file)) || end_file(writing, false);
}

bool store_write_note(Store *store, const StateRecord *record) {
    StateWriting writing;
    return begin_file(store, record, 0, &writing) && end_file(&writing, true);
}

bool store_begin_state(Store *store, const StateRecord *record, const offload_session *session,
                       StateWriting *writing) {
    offload_state_writer *writer;
    offload_status status = record->kind == STORED_CHECKPOINT
                                ? offload_state_writer_create_checkpoint(session, &writer)
                                : offload_state_writer_create(session, record->count, &writer);
    if (status != OFFLOAD_OK) {
        console_say("cannot save a conversation: %s", offload_last_error());
        return false;
    }
    if (!begin_file(store, record, offload_state_writer_size(writer), writing)) {
        offload_state_writer_destroy(writer);
        return false;
    }
    writing->writer = writer;
    return true;
}

WritingProgress store_continue_state(StateWriting *writing) {
    bool done;
    bool sound = offload_state_writer_step(writing->writer, write_bytes, writing->file, &done) == OFFLOAD_OK;
    if (sound && !done)
        return WRITING_GOES_ON;
    return end_file(writing, sound) ? WRITING_DONE : WRITING_FAILED;
}

void store_abandon_state(StateWriting *writing) {
    offload_state_writer_destroy(writing->writer);
    fclose(writing->file);
    store_remove(writing->store, writing->partial);
}

void store_remove(Store *store, StoredId id) {
    store->files->ops->remove(store->files, id);
}

static void discard(Store *store, StoredId id, const char *cause) {
    console_say("%s/%s: %s; removing it", store->files->path, stored_name(id).text, cause);
    store_remove(store, id);
}

/* A file of another version is left for the server that can read it. */
static FILE *open_record(Store *store, StoredId id, Header *header) {
    FILE *file = stream_of(store->files->ops->open(store->files, id), "rb");
    if (!file)
        return NULL;
    bool ours =
        read_bytes(file, header, sizeof *header) && memcmp(header->magic, MAGIC, sizeof header->magic) == 0;
    if (ours && header->version == VERSION && header->model == id.model && header->key == id.key)
        return file;
    if (!ours || header->version == VERSION)
        discard(store, id, "its header is damaged");
    fclose(file);
    return NULL;
}

static void compare(FILE *file, const int32_t *tokens, size_t count, PrefixMatch *match) {
    size_t most = count < match->count ? count : match->count;
    for (bool same = true; same && match->common < most;) {
        int32_t block[BLOCK_TOKENS];
        size_t length = fread(block, sizeof *block, block_length(most, match->common), file);
        size_t i = 0;
        while (i < length && block[i] == tokens[match->common + i])
            i++;
        match->common += i;
        same = i == length && length > 0;
    }
    if (fseek(file, (long)(sizeof(Header) + match->common * sizeof *tokens), SEEK_SET) != 0 ||
        fread(match->after, 1, sizeof match->after, file) == 0)
        memset(match->after, 0, sizeof match->after);
}

size_t store_match(Store *store, StoredKind kind, const int32_t *tokens, size_t count,
                   PrefixMatch matches[STORE_MAX_STATES]) {
    Listed listed[2 * STORE_MAX_STATES];
    size_t files = store ? store->files->ops->list(store->files, kind, listed, COUNT_OF(listed)) : 0;
    size_t found = 0;
    for (size_t i = 0; i < files && found < STORE_MAX_STATES; i++) {
        StoredId id = listed[i].id;
        /* To check whose a version 1 state is, a session must be able to go back a few tokens. */
        bool doubtful = id.model == store->version_1_model && !store->forgets;
        Header header;
        FILE *file = id.model == store->model || doubtful ? open_record(store, id, &header) : NULL;
        if (!file)
            continue;
        matches[found] =
            (PrefixMatch){.id = id, .doubtful = doubtful, .detail = header.detail, .count = header.count};
        compare(file, tokens, count, &matches[found]);
        found++;
        fclose(file);
    }
    return found;
}

static bool read_tokens(FILE *file, const Header *header, Blob *tokens) {
    uint64_t checksum = header_checksum(header);
    for (size_t done = 0; done < header->count; done += BLOCK_TOKENS) {
        int32_t block[BLOCK_TOKENS];
        size_t length = block_length(header->count, done);
        if (!read_bytes(file, block, length * sizeof *block))
            return false;
        checksum = extend_checksum(checksum, block, length);
        if (tokens)
            blob_add(tokens, block, length * sizeof *block);
    }
    return checksum == header->checksum;
}

static FILE *read_record(Store *store, StoredId id, Header *header, Blob *tokens) {
    FILE *file = open_record(store, id, header);
    if (!file)
        return NULL;
    if (!read_tokens(file, header, tokens)) {
        discard(store, id, "its tokens are damaged");
        fclose(file);
        return NULL;
    }
    futimens(fileno(file), NULL);
    return file;
}

FILE *store_read(Store *store, StoredId id) {
    return read_record(store, id, &(Header){0}, NULL);
}

bool store_read_note(Store *store, uint64_t key, uint64_t *detail, Blob *tokens) {
    if (!store)
        return false;
    Header header;
    StoredId id = {.kind = STORED_NOTE, .model = store->model, .key = key};
    FILE *file = read_record(store, id, &header, tokens);
    if (!file && tokens->length == 0) {
        id.model = store->version_1_model;
        file = read_record(store, id, &header, tokens);
    }
    if (!file)
        return false;
    fclose(file);
    *detail = header.detail;
    return !tokens->failed;
}

bool store_load(Store *store, StoredId id, FILE *file, offload_session *session) {
    if (!file)
        return false;
    offload_status status = id.kind == STORED_STATE
                                ? offload_session_read(session, read_bytes, file)
                                : offload_session_read_checkpoint(session, read_bytes, file);
    /* A GPU that fails gives the same status as a file that cannot be read, and the file is then sound. */
    bool unreadable = ferror(file) || feof(file);
    fclose(file);
    if (status == OFFLOAD_DAMAGED || (status == OFFLOAD_IO_ERROR && unreadable))
        discard(store, id, offload_last_error());
    else if (status != OFFLOAD_OK)
        console_say("%s/%s: %s", store->files->path, stored_name(id).text, offload_last_error());
    return status == OFFLOAD_OK;
}
