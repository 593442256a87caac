/* The checks of a GPU's fast paths (see FastPath). They borrow their shapes from the checks of the plain
 * kernels.
 */
#ifndef KERNELS_SELF_TEST_FAST_PATHS_H
#define KERNELS_SELF_TEST_FAST_PATHS_H

#include "kernels/self_test/checks.h"

/* Such as "fused operations". */
const char *fast_path_name(FastPath path);
/* Tells whether the path changes what a check of this kind and shape covers. */
bool fast_path_concerns(FastPath path, const KernelCheck *check);
/* Finds the path that has a kernel of its own for the check with this many tokens, on this card. Returns
 * false if none has. */
bool fast_path_replaces(const Gpu *gpu, const KernelCheck *check, uint32_t tokens, FastPath *path);
/* Tells whether the paths that this one is built on are on. Otherwise it is neither checked nor used. */
bool fast_path_has_its_base(const Gpu *gpu, FastPath path);
/* As check_run, for a check that the path concerns. The path is on meanwhile, and as it was afterwards. */
Status fast_path_check(DevicePair devices, FastPath path, const KernelCheck *check, Difference *difference);
/* Gives check number `index` of those that need no model and that the path concerns. Returns false after the
 * last. */
bool check_of_fast_path(FastPath path, size_t index, KernelCheck *check);

#endif
