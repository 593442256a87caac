/* The inner loop of XXH3, which a CPU level may provide. */
#ifndef IO_XXH3_BLOCKS_H
#define IO_XXH3_BLOCKS_H

#include <stddef.h>
#include <stdint.h>

enum { XXH3_BLOCK_BYTES = 1024 };

/* Accumulates and scrambles whole blocks, none of them the input's last, under a secret of 192 bytes. */
typedef void HashBlocks(uint64_t accumulators[8], const uint8_t *secret, const uint8_t *data, size_t blocks);

#endif
