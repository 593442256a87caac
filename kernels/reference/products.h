/* The plain C kernels that know the weight types. */
#ifndef KERNELS_REFERENCE_PRODUCTS_H
#define KERNELS_REFERENCE_PRODUCTS_H

#include "kernels/cpu/table.h"

void reference_encode(Strip *out, const float *in, size_t count, Encoding encoding);
void reference_product(const Tile *tile);

#endif
