#include "runtime/server/store.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "runtime/cli/console.h"
#include "runtime/server/store_folder.h"

#define MAGIC "OFLSERVE"

enum { VERSION = 1, BLOCK_TOKENS = 1024 };

typedef struct {
    char magic[8];
    uint32_t version, count;
    uint64_t model, key, detail;
    uint64_t checksum; /* of what precedes it, and of the tokens. A session's bytes have their own */
} Header;

_Static_assert(sizeof(Header) == 48, "the header has no padding");

static StoredName name_of(const Store *store, StoredKind kind, uint64_t key) {
    return stored_name((StoredId){kind, store->model, key});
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

static FILE *open_file(const Store *store, const char *name, int flags) {
    int descriptor = openat(store->folder, name, flags | O_CLOEXEC | O_NOFOLLOW, 0600);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, flags == O_RDONLY ? "rb" : "wb");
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

static bool write_record(const Store *store, const Record *record, const offload_session *session,
                         FILE *file) {
    Header header = {MAGIC, VERSION, (uint32_t)record->count, store->model, record->key, record->detail, 0};
    header.checksum = header_checksum(&header);
    for (size_t done = 0; done < record->count; done += BLOCK_TOKENS)
        header.checksum =
            extend_checksum(header.checksum, record->tokens + done, block_length(record->count, done));
    return write_bytes(file, &header, sizeof header) &&
           write_bytes(file, record->tokens, record->count * sizeof *record->tokens) &&
           (!session || (record->kind == STORED_STATE
                             ? offload_session_write
                             : offload_session_write_checkpoint)(session, write_bytes, file) == OFFLOAD_OK);
}

bool store_write(Store *store, const Record *record, const offload_session *session) {
    uint64_t bytes = sizeof(Header) + record->count * sizeof *record->tokens;
    if (session)
        bytes += record->kind == STORED_STATE ? offload_session_state_size(session)
                                              : offload_session_checkpoint_size(session);
    if (!store || !store_make_room(store, record->kind, bytes))
        return false;
    StoredName partial = name_of(store, STORED_PARTIAL, record->key ^ (uint64_t)gettid());
    StoredName name = name_of(store, record->kind, record->key);
    FILE *file = open_file(store, partial.text, O_WRONLY | O_CREAT | O_EXCL);
    bool written = file && write_record(store, record, session, file);
    written = file && fclose(file) == 0 && written;
    if (written && renameat(store->folder, partial.text, store->folder, name.text) == 0)
        return true;
    console_say("%s/%s: cannot write it: %s", store->path, name.text, strerror(errno));
    unlinkat(store->folder, partial.text, 0);
    return false;
}

void store_remove(Store *store, StoredKind kind, uint64_t key) {
    if (store)
        unlinkat(store->folder, name_of(store, kind, key).text, 0);
}

static void discard(Store *store, StoredKind kind, uint64_t key, const char *cause) {
    console_say("%s/%s: %s; removing it", store->path, name_of(store, kind, key).text, cause);
    store_remove(store, kind, key);
}

/* A file of another version is left for the server that can read it. */
static FILE *open_record(Store *store, StoredKind kind, uint64_t key, Header *header) {
    FILE *file = store ? open_file(store, name_of(store, kind, key).text, O_RDONLY) : NULL;
    if (!file)
        return NULL;
    bool ours =
        read_bytes(file, header, sizeof *header) && memcmp(header->magic, MAGIC, sizeof header->magic) == 0;
    if (ours && header->version == VERSION && header->model == store->model && header->key == key)
        return file;
    if (!ours || header->version == VERSION)
        discard(store, kind, key, "its header is damaged");
    fclose(file);
    return NULL;
}

static void compare(FILE *file, const int32_t *tokens, size_t count, Match *match) {
    size_t most = count < match->count ? count : match->count;
    for (bool same = true; same && match->common < most;) {
        int32_t block[BLOCK_TOKENS];
        size_t length = fread(block, sizeof *block, block_length(most, match->common), file), i = 0;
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
                   Match matches[STORE_MAX_STATES]) {
    DIR *list = store ? store_list(store->folder) : NULL;
    if (!list)
        return 0;
    size_t found = 0;
    for (StoredId id; found < STORE_MAX_STATES && store_list_next(list, &id);) {
        Header header;
        FILE *file =
            id.kind == kind && id.model == store->model ? open_record(store, kind, id.key, &header) : NULL;
        if (!file)
            continue;
        matches[found] = (Match){id.key, header.detail, .count = header.count};
        compare(file, tokens, count, &matches[found++]);
        fclose(file);
    }
    closedir(list);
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

FILE *store_read(Store *store, StoredKind kind, uint64_t key, uint64_t *detail, Blob *tokens) {
    Header header;
    FILE *file = open_record(store, kind, key, &header);
    if (!file)
        return NULL;
    if (!read_tokens(file, &header, tokens)) {
        discard(store, kind, key, "its tokens are damaged");
        fclose(file);
        return NULL;
    }
    if (detail)
        *detail = header.detail;
    futimens(fileno(file), NULL);
    return file;
}

bool store_load(Store *store, StoredKind kind, uint64_t key, FILE *file, offload_session *session) {
    if (!file)
        return false;
    offload_status status = (kind == STORED_STATE ? offload_session_read : offload_session_read_checkpoint)(
        session, read_bytes, file);
    /* A GPU that fails gives the same status as a file that cannot be read, and the file is then sound. */
    bool unreadable = ferror(file) || feof(file);
    fclose(file);
    if (status == OFFLOAD_DAMAGED || (status == OFFLOAD_IO_ERROR && unreadable))
        discard(store, kind, key, offload_last_error());
    else if (status != OFFLOAD_OK)
        console_say("%s/%s: %s", store->path, name_of(store, kind, key).text, offload_last_error());
    return status == OFFLOAD_OK;
}
