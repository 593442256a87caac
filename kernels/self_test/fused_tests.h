/* Tests that run operations in the order of a layer, with nothing in between, so that a GPU fuses them. */
#ifndef KERNELS_SELF_TEST_FUSED_TESTS_H
#define KERNELS_SELF_TEST_FUSED_TESTS_H

#include "kernels/self_test/kernel_tests.h"

/* From the experts' outputs to the next layer's first product. Takes a RowsCase. */
KernelTest fused_stream_test;
/* From a recurrent layer's answers to its output. Takes a RowsCase. */
KernelTest fused_gated_norm_test;
/* From the norms of queries and keys to the output product. Takes an AttentionCase. */
KernelTest fused_attention_test;
/* From the router's product to the downloads of its choice and its input. Takes a RoutingCase. */
KernelTest fused_routing_test;
/* Both products of a few experts. Takes the ProductCase of the first. */
KernelTest fused_experts_test;

#endif
