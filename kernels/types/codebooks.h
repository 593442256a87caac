/* The values that the codes of the non-linear types stand for. */
#ifndef KERNELS_TYPES_CODEBOOKS_H
#define KERNELS_TYPES_CODEBOOKS_H

#include <stdint.h>

/* Twice each E2M1 number. */
#define FP4_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
#define IQ4_LEVELS (-127), -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* An entry holds a magnitude in each byte, the first lowest. */
extern const uint64_t codebook_iq2_xxs[256], codebook_iq2_xs[512], codebook_iq2_s[1024];
extern const uint32_t codebook_iq3_xxs[256], codebook_iq3_s[512];
/* Each byte is its value (-1, 0 or 1) plus one. */
extern const uint64_t codebook_iq1[2048];

/* The small codebooks again, in a form that fits in vector registers. An entry holds the number of each
 * value's level, the first lowest: in four bits for IQ3, and in two for IQ2. */
typedef struct {
    uint16_t entries[512];
    uint8_t levels[16];
} __attribute__((aligned(64))) PackedCodebook;

extern const PackedCodebook packed_iq2_xxs, packed_iq3_xxs, packed_iq3_s;

#endif
