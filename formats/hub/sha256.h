/* SHA-256 (FIPS 180-4), by which the hub names its large files. */
#ifndef FORMATS_HUB_SHA256_H
#define FORMATS_HUB_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { SHA256_BLOCK_BYTES = 64, SHA256_HEX_DIGITS = 64 };

typedef struct {
    void (*compress)(uint32_t state[8], const uint8_t *blocks, size_t count);
    uint32_t state[8];
    uint64_t length;
    uint8_t pending[SHA256_BLOCK_BYTES];
} Sha256;

/* The first uses the processor's SHA instructions where it has them; the second never does. */
void sha256_start(Sha256 *hash);
void sha256_start_portable(Sha256 *hash);
void sha256_add(Sha256 *hash, const void *data, size_t size);
void sha256_finish(Sha256 *hash, char hex[SHA256_HEX_DIGITS + 1]);

#endif
