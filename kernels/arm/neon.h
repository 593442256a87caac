/* kernels/simd/vector.h for AArch64 NEON with the dot-product extension. */
#ifndef KERNELS_ARM_NEON_H
#define KERNELS_ARM_NEON_H

#include <arm_neon.h>

enum { CODE_TOKENS = 6, CODE_GEMM_TOKENS = 3, FLOAT_TOKENS = 8, ATTENTION_VECTORS = 4 };
enum { BYTE_CODE_OFFSET = 0, PARTIALS_ARE_SUMS = 1 };

INLINE Ints lane_numbers(void) {
    return (Ints){0, 1, 2, 3};
}

INLINE Floats floats_splat(float value) {
    return vdupq_n_f32(value);
}

INLINE Words words_splat(uint32_t value) {
    return vdupq_n_u32(value);
}

INLINE Floats floats_fma(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE Floats floats_max(Floats a, Floats b) {
    return vmaxq_f32(a, b);
}

INLINE Floats floats_min(Floats a, Floats b) {
    return vminq_f32(a, b);
}

INLINE Ints ints_max(Ints a, Ints b) {
    return vmaxq_s32(a, b);
}

INLINE float floats_sum(Floats v) {
    return vaddvq_f32(v);
}

INLINE int32_t ints_largest(Ints v) {
    return vmaxvq_s32(v);
}

INLINE float floats_largest(Floats v) {
    return vmaxvq_f32(v);
}

INLINE Floats floats_spread(Floats v, Ints index) {
    return vdupq_n_f32(v[index[0]]);
}

INLINE Floats floats_pick(Floats v, Ints index) {
    return (Floats)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)(index * 0x04040404 + 0x03020100));
}

INLINE void words_transpose(Words v[LANES]) {
    Words a = vzip1q_u32(v[0], v[2]);
    Words b = vzip2q_u32(v[0], v[2]);
    Words c = vzip1q_u32(v[1], v[3]);
    Words d = vzip2q_u32(v[1], v[3]);
    v[0] = vzip1q_u32(a, c);
    v[1] = vzip2q_u32(a, c);
    v[2] = vzip1q_u32(b, d);
    v[3] = vzip2q_u32(b, d);
}

INLINE Floats floats_load_f16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE Floats floats_load_bf16(const void *from) {
    return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE Floats floats_load_i8(const void *from) {
    int16x8_t wide = vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load_u32(from))));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)));
}

INLINE void floats_store_f16(void *to, Floats v) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(v)));
}

INLINE Floats floats_repeat_f16_pair(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(load_u32(from))));
}

INLINE Floats floats_double_f16(EightHalves halves, int part) {
    float16x8_t doubled =
        vreinterpretq_f16_u16(part < 2 ? vzip1q_u16(halves, halves) : vzip2q_u16(halves, halves));
    return part % 2 ? vcvt_high_f32_f16(doubled) : vcvt_f32_f16(vget_low_f16(doubled));
}

INLINE Words codes_round(const Floats v[4]) {
    int16x8_t low = vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(v[0])), vcvtnq_s32_f32(v[1]));
    int16x8_t high = vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(v[2])), vcvtnq_s32_f32(v[3]));
    return (Words)vmovn_high_s16(vmovn_s16(low), high);
}

INLINE Words bytes_of_runs(const uint8_t *from, size_t stride, int at) {
    return (Words)vld1q_u8(from + at / 32 * stride + at % 32);
}

INLINE Words bytes_of_doubled_runs(const uint8_t *from, size_t stride, int at) {
    return (Words)vld1q_u8(from + at / 32 * stride);
}

INLINE Words bytes_of_bits(const uint8_t *from, size_t stride, int at, uint8_t value) {
    from += at / 32 * stride + at % 32 / 8;
    uint8x16_t bytes = vcombine_u8(vdup_n_u8(from[0]), vdup_n_u8(from[1]));
    return (Words)(vtstq_u8(bytes, (uint8x16_t)vdupq_n_u64(0x8040201008040201)) & vdupq_n_u8(value));
}

INLINE Words bytes_negate(Words v, const uint8_t *bits, int at) {
    Bytes negative = (Bytes)bytes_of_bits(bits, 4, at, 0xff);
    return (Words)(((Bytes)v ^ negative) - negative);
}

INLINE Words bytes_pick(const void *sixteen, Words index) {
    return (Words)vqtbl1q_u8(vld1q_u8(sixteen), (uint8x16_t)index);
}

INLINE Words bytes_shuffle(Words v, Words index) {
    return (Words)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)index);
}

INLINE Words bytes_widen(const void *from) {
    return (Words)vmovl_u8(vld1_u8(from));
}

INLINE Words bytes_gather(const void *const *pieces, int size) {
    if (size == 8)
        return (Words)vcombine_u8(vld1_u8(pieces[0]), vld1_u8(pieces[1]));
    return (Words){load_u32(pieces[0]), load_u32(pieces[1]), load_u32(pieces[2]), load_u32(pieces[3])};
}

INLINE Ints dot_step(Ints partial, Words weights, Words inputs, int bits) {
    (void)bits;
    return vdotq_s32(partial, (int8x16_t)weights, (int8x16_t)inputs);
}

INLINE int dot_run(int bits) {
    (void)bits;
    return 8;
}

INLINE Ints dot_finish(Ints partial) {
    return partial;
}

#endif
