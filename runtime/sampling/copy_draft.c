#include "runtime/sampling/copy_draft.h"

#include "io/base/basics.h"

static uint32_t match_length(const int32_t *tokens, size_t count, size_t next) {
    uint32_t length = 0;
    while (length < LONGEST_MATCH && length < next && tokens[next - 1 - length] == tokens[count - 1 - length])
        length++;
    return length;
}

CopySource copy_source_find(const int32_t *tokens, size_t count) {
    CopySource best = {0};
    for (size_t next = subtract(count, 1); next > 0 && best.length < LONGEST_MATCH; next--) {
        uint32_t length = match_length(tokens, count, next);
        if (length > best.length)
            best = (CopySource){.next = next, .length = length};
    }
    return best;
}

/* A source that was right stays a longest match, since any longer one would have been longer before too. */
CopySource copy_source_follow(CopySource source, const int32_t *tokens, size_t count) {
    if (source.length == 0 || tokens[source.next] != tokens[count - 1])
        return copy_source_find(tokens, count);
    return (CopySource){.next = source.next + 1, .length = min_u64(source.length + 1, LONGEST_MATCH)};
}

void copy_source_draft(CopySource source, const int32_t *tokens, size_t count, int32_t *draft,
                       uint32_t length) {
    for (uint32_t i = 0; i < length; i++) {
        size_t from = source.next + i;
        draft[i] = from < count ? tokens[from] : draft[from - count];
    }
}
