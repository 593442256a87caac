/* The bytes of a pack, as docs/reference/file-formats.md specifies them. Numbers are little-endian, like
 * every supported CPU.
 */
#ifndef FORMATS_PACK_FORMAT_H
#define FORMATS_PACK_FORMAT_H

#include "formats/source.h"
#include "io/segments.h"

#define PACK_MAGIC "OFFLPACK"
/* Stands in place of the magic until the last byte is on disk. */
#define PACK_UNFINISHED_MAGIC "OFFLPART"
/* The attached file that holds a GGUF's metadata. */
#define PACK_GGUF_HEADER_NAME "header.gguf"

enum {
    PACK_VERSION = 1,
    PACK_MAGIC_BYTES = 8,
    PACK_BLOCK = 4096, /* the header has the first, and the index starts at the second */
    PACK_MAX_SEGMENT_BYTES = 16 << 20,
    PACK_MAX_INDEX_BYTES = 1 << 30,
    PACK_NO_EXPERT = 0xFFFF, /* the layer and expert of a segment outside the records */
};

enum { PACK_NAMING_GGUF, PACK_NAMING_TRANSFORMERS };
enum { PACK_TENSOR, PACK_FILE };

typedef struct {
    char magic[PACK_MAGIC_BYTES];
    uint32_t version, naming;
    uint64_t file_bytes, index_bytes, index_checksum, fingerprint;
    uint32_t entry_count, segment_count;
    uint64_t checksum; /* of the members above */
} PackHeader;

/* An entry of the index. It is followed by its shape, its name and its segments. */
typedef struct {
    uint8_t kind, rank;
    uint16_t name_bytes;
    uint32_t segment_count;
    char type[16];
} PackEntry;

typedef struct {
    uint64_t offset, checksum;
    uint32_t length, stored_length;
    uint16_t layer, expert;
    uint32_t codec;
} PackSegment;

_Static_assert(sizeof(PackHeader) == 64 && sizeof(PackEntry) == 24 && sizeof(PackSegment) == 32,
               "the structs have no padding");
_Static_assert(PACK_BLOCK % DIRECT_ALIGNMENT == 0, "segments can be read directly");
_Static_assert(CODEC_NONE == 0 && CODEC_ZSTD == 1, "codecs are stored by number");

static inline uint64_t pack_header_checksum(const PackHeader *header) {
    return segment_checksum(header, offsetof(PackHeader, checksum));
}

static inline uint64_t pack_data_start(uint64_t index_bytes) {
    return PACK_BLOCK + round_up(index_bytes, PACK_BLOCK);
}

#endif
