#include "formats/hub/sha256.h"

#include <nettle/base16.h>
#include <nettle/version.h>

void sha256_start(Sha256 *hash) {
    sha256_init(&hash->context);
    hash->length = 0;
}

void sha256_add(Sha256 *hash, const void *data, size_t size) {
    sha256_update(&hash->context, size, data);
    hash->length += size;
}

void sha256_finish(Sha256 *hash, char hex[SHA256_HEX_DIGITS + 1]) {
    uint8_t digest[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(&hash->context, digest);
#else
    sha256_digest(&hash->context, sizeof digest, digest);
#endif
    base16_encode_update(hex, sizeof digest, digest);
    hex[SHA256_HEX_DIGITS] = '\0';
}
