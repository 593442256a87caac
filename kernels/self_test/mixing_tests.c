/* Tests of the operations in mixing.h. */
#include <math.h>

#include "kernels/mixing.h"
#include "kernels/self_test/kernel_tests.h"

void blocks_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const MixingOps *ops = device->ops->mixing;
    const RowsCase *test = setting;
    ops->clear(device, harness_buffer_of(harness, NULL, test->tokens, test->size));
    Buffer x = harness_buffer(harness, test->tokens, test->size);
    Buffer message = harness_buffer(harness, test->tokens, test->size);
    ops->add_message(device, x, message, harness_buffer(harness, test->tokens, 2 * test->size));

    Buffer blocks = harness_buffer(harness, test->tokens, test->runs * test->size);
    BlockQuery query = {.query = harness_buffer(harness, 1, test->size),
                        .epsilon = 0.01f,
                        .scale = 0.1f,
                        .normalises_values = true};
    ops->attend_blocks(device, harness_buffer_of(harness, NULL, test->tokens, test->size), blocks, &query);
    query.key_weight = harness_buffer(harness, 1, test->size);
    query.normalises_values = false;
    Buffer out = harness_buffer_of(harness, NULL, test->tokens, test->size);
    harness_start_clock(harness);
    ops->attend_blocks(device, out, blocks, &query);
}

void clip_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *test = setting;
    uint32_t columns = test->runs * test->size;
    /* Random values have a mean square of a third, so about half of the heads exceed this limit. */
    HeadClip clip = {.size = test->size, .limit = sqrtf((float)test->size / 3), .growth_start = 1};
    device->ops->mixing->clip_heads(device, harness_buffer(harness, test->tokens, columns), &clip);
    clip.weight = harness_buffer(harness, 1, columns);
    clip.limit /= 2;
    clip.growth = 0.5f;
    clip.growth_start = 6;
    clip.position = 4;
    Buffer x = harness_buffer(harness, test->tokens, columns);
    harness_start_clock(harness);
    device->ops->mixing->clip_heads(device, x, &clip);
}

void bypass_test(Harness *harness, const void *setting) {
    enum { TAPS = 4 };
    Device *device = harness_device(harness);
    const MixingOps *ops = device->ops->mixing;
    const RowsCase *test = setting;
    Buffer in = harness_buffer(harness, test->tokens, test->runs * test->size);
    ConvolutionBypass bypass = {.scale = 0.4f, .before = {.rows = TAPS - 1}};
    ops->bypass_convolution(device, harness_buffer(harness, in.rows, in.columns), in, &bypass);
    bypass.token_taps = harness_buffer(harness, in.rows, test->runs * TAPS);
    ops->bypass_convolution(device, harness_buffer(harness, in.rows, in.columns), in, &bypass);
    bypass.before = harness_buffer(harness, TAPS - 1, in.columns);
    ops->bypass_convolution(device, harness_buffer(harness, in.rows, in.columns), in, &bypass);
}
