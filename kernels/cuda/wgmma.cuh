// Warpgroup tensor-core products: d[64][N] (+)= a[64][16] . b[N][16], in bf16 with float sums.
#pragma once

#include "kernels/cuda/ptx.cuh"

constexpr int WARPGROUP = 128;

DEVICE_INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE_INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of an accumulator across a fence or a wait.
template <int COUNT>
DEVICE_INLINE void pin_registers(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        asm volatile("" : "+f"(values[i])::"memory");
    }
}

template <int REGISTERS>
DEVICE_INLINE void registers_raise() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE_INLINE void registers_lower() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Describes a 1024-byte aligned tile of 128-byte lines with the 128-byte swizzle, as the copy
// engine writes it. Where a line runs along the depth, the next 16 of depth are 32 bytes on. Where
// it runs along M or N (a transposed operand), they are 2048 bytes on, and `panel_bytes` leads
// to the next 64 of M or N.
DEVICE_INLINE uint64_t swizzled_operand(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint64_t EIGHT_LINES = uint64_t(1024 >> 4) << 32;
    constexpr uint64_t SWIZZLE_128 = uint64_t(1) << 62;
    return ((address & 0x3ffff) >> 4) | (uint64_t(panel_bytes >> 4) << 16) | EIGHT_LINES |
           SWIZZLE_128;
}

// Inline assembly needs each register spelled out, so the overloads below come from a table.
// clang-format off
#define WGMMA_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define WGMMA_EIGHT(i) WGMMA_FOUR(i), WGMMA_FOUR((i) + 4)
#define WGMMA_NAMES_8 "%0, %1, %2, %3"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ", %4, %5, %6, %7"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_48 WGMMA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_NAMES_64 WGMMA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_80 WGMMA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_NAMES_96 WGMMA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES_112 WGMMA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_NAMES_128 WGMMA_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_144 WGMMA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_NAMES_160 WGMMA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_NAMES_176 WGMMA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WGMMA_NAMES_192 WGMMA_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_NAMES_208 WGMMA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WGMMA_NAMES_224 WGMMA_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_NAMES_240 WGMMA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WGMMA_NAMES_256 WGMMA_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_SUMS_8 WGMMA_FOUR(0)
#define WGMMA_SUMS_16 WGMMA_SUMS_8, WGMMA_FOUR(4)
#define WGMMA_SUMS_32 WGMMA_SUMS_16, WGMMA_EIGHT(8)
#define WGMMA_SUMS_48 WGMMA_SUMS_32, WGMMA_EIGHT(16)
#define WGMMA_SUMS_64 WGMMA_SUMS_48, WGMMA_EIGHT(24)
#define WGMMA_SUMS_80 WGMMA_SUMS_64, WGMMA_EIGHT(32)
#define WGMMA_SUMS_96 WGMMA_SUMS_80, WGMMA_EIGHT(40)
#define WGMMA_SUMS_112 WGMMA_SUMS_96, WGMMA_EIGHT(48)
#define WGMMA_SUMS_128 WGMMA_SUMS_112, WGMMA_EIGHT(56)
#define WGMMA_SUMS_144 WGMMA_SUMS_128, WGMMA_EIGHT(64)
#define WGMMA_SUMS_160 WGMMA_SUMS_144, WGMMA_EIGHT(72)
#define WGMMA_SUMS_176 WGMMA_SUMS_160, WGMMA_EIGHT(80)
#define WGMMA_SUMS_192 WGMMA_SUMS_176, WGMMA_EIGHT(88)
#define WGMMA_SUMS_208 WGMMA_SUMS_192, WGMMA_EIGHT(96)
#define WGMMA_SUMS_224 WGMMA_SUMS_208, WGMMA_EIGHT(104)
#define WGMMA_SUMS_240 WGMMA_SUMS_224, WGMMA_EIGHT(112)
#define WGMMA_SUMS_256 WGMMA_SUMS_240, WGMMA_EIGHT(120)

// wgmma(d, a, b, add): N follows from the size of d; `a` is a descriptor or four registers.
#define WGMMA_DEFINE(N, I0, I1, I2, I3, I4, I5, I6)                                                \
    template <int TRANSPOSE_B = 0, int TRANSPOSE_A = 0>                                            \
    DEVICE_INLINE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool add) {                \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #I2 ", 0;\n"                         \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" WGMMA_NAMES_##N  \
                     "}, %" #I0 ", %" #I1 ", add, 1, 1, %" #I3 ", %" #I4 ";\n}"                    \
                     : WGMMA_SUMS_##N                                                              \
                     : "l"(a), "l"(b), "r"(int(add)), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B));         \
    }                                                                                              \
    template <int TRANSPOSE_B = 0>                                                                 \
    DEVICE_INLINE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool add) {    \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #I5 ", 0;\n"                         \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" WGMMA_NAMES_##N  \
                     "}, {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4                          \
                     ", add, 1, 1, %" #I6 ";\n}"                                                   \
                     : WGMMA_SUMS_##N                                                              \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)),          \
                       "n"(TRANSPOSE_B));                                                          \
    }

WGMMA_DEFINE(8, 4, 5, 6, 7, 8, 9, 10)
WGMMA_DEFINE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_DEFINE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_DEFINE(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_DEFINE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_DEFINE(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_DEFINE(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_DEFINE(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_DEFINE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_DEFINE(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_DEFINE(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_DEFINE(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_DEFINE(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_DEFINE(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_DEFINE(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_DEFINE(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_DEFINE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
