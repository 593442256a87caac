/* SHA-256, by which the hub names its large files. Nettle computes it. */
#ifndef FORMATS_HUB_SHA256_H
#define FORMATS_HUB_SHA256_H

#include <nettle/sha2.h>
#include <stddef.h>
#include <stdint.h>

enum { SHA256_HEX_DIGITS = 2 * SHA256_DIGEST_SIZE };

typedef struct {
    struct sha256_ctx context;
    uint64_t length; /* the bytes added so far */
} Sha256;

void sha256_start(Sha256 *hash);
void sha256_add(Sha256 *hash, const void *data, size_t size);
/* Writes the digest in lower-case hexadecimal, with a NUL. */
void sha256_finish(Sha256 *hash, char hex[SHA256_HEX_DIGITS + 1]);

#endif
