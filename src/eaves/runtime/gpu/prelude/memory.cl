// Loads and stores of any element type, one element or VEC at a time.
//
// OpenCL C has no overloading. So each element type is a union whose two sizes tell it from the others,
// the macros read those sizes off the pointer, and the branches on them fold away.

typedef union { uchar bits; char tag[1]; } s8;
typedef union { ushort bits; char tag[1]; } f16;
typedef union { ushort bits; char tag[2]; } bf16;
typedef union { uint bits; char tag[1]; } f32;
typedef union { uint bits; char tag[2]; } s32;
typedef union { u64 bits; char tag[1]; } f64;
typedef union { u64 bits; char tag[2]; } s64;

enum { S8 = 0x11, F16 = 0x21, BF16 = 0x22, F32 = 0x41, S32 = 0x42, F64 = 0x81, S64 = 0x82 };
#define TYPE_OF(p) ((int)(sizeof(*(p)) << 4 | sizeof((p)->tag)))
#define BYTES_OF(type) ((type) >> 4)

INLINE float from_f16(ushort bits)
{
#if ARCH
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return vload_half(0, (const half *)&bits);
#endif
}

INLINE uint to_f16(float value)
{
    ushort bits;
#if ARCH
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    vstore_half_rte(value, 0, (half *)&bits);
#endif
    return bits;
}

INLINE uint to_bf16(float value)
{
#if ARCH >= 80
    ushort bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const uint bits = as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE real from_bits(const int type, u64 bits)
{
#if HAS_FP64
    if (type == F64) return as_double(bits);
#endif
    if (type == F16) return from_f16(bits);
    if (type == BF16) return as_float((uint)bits << 16);
    if (type == S8) return (signed char)bits;
    return as_float((uint)bits);
}

// This rounds half to even. S8 then saturates, and takes NaN to 0.
INLINE u64 to_bits(const int type, real value)
{
#if HAS_FP64
    if (type == F64) return as_ulong((double)value);
#endif
    if (type == F16) return to_f16(value);
    if (type == BF16) return to_bf16(value);
    if (type == S8) return value != value ? 0 : (int)fmin(fmax(rint(value), REAL(-128)), REAL(127)) & 0xff;
    return as_uint((float)value);
}

// Two values of a half type in one word.
INLINE uint to_pair(const int type, float low, float high)
{
#if ARCH >= 80
    uint pair;
    if (type == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return (uint)to_bits(type, low) | (uint)to_bits(type, high) << 16;
#endif
}

// These three take GLOBAL and LOCAL pointers.
#define load(p) from_bits(TYPE_OF(p), (p)->bits)
#define store(p, value) ((p)->bits = to_bits(TYPE_OF(p), value))
#define load_integer(p) (TYPE_OF(p) == S32 ? (i64)(int)(p)->bits : (i64)(p)->bits)

// VEC values, ready for arithmetic.
typedef struct {
    real at[VEC];
} Vec;

// VEC elements as they lie in memory: halves take half the registers. Unused words cost nothing.
typedef struct {
    uint word[VEC * 2 < 4 ? 4 : VEC * 2];
} Raw;

#define EACH_LANE(lane) EACH(lane, VEC)
#define WORDS_OF(type) ((VEC * BYTES_OF(type) + 3) / 4)

INLINE Vec splat(real value)
{
    Vec vec;
    EACH_LANE(lane) vec.at[lane] = value;
    return vec;
}

INLINE Vec unpack_as(const int type, const Raw raw)
{
    Vec vec;
    EACH_LANE(lane) {
        const int byte = lane * BYTES_OF(type);
        const uint word = raw.word[byte / 4];
        if (type == F64) vec.at[lane] = from_bits(type, (u64)raw.word[byte / 4 + 1] << 32 | word);
        else if (type == BF16 && lane % 2) vec.at[lane] = as_float(word & 0xffff0000);
        else vec.at[lane] = from_bits(type, word >> byte % 4 * 8);
    }
    return vec;
}

// Put one element's bits in a lane that holds zeros.
INLINE void insert_bits(const int type, Raw *raw, const int lane, u64 bits)
{
    const int byte = lane * BYTES_OF(type);
    raw->word[byte / 4] |= (uint)bits << byte % 4 * 8;
    if (BYTES_OF(type) == 8) raw->word[byte / 4 + 1] = bits >> 32;
}

// One element's bits are the lowest of the result.
INLINE u64 bits_at(const int type, const Raw raw, const int lane)
{
    const int byte = lane * BYTES_OF(type);
    const uint low = raw.word[byte / 4] >> byte % 4 * 8;
    return BYTES_OF(type) == 8 ? (u64)raw.word[byte / 4 + 1] << 32 | low : low;
}

INLINE Raw pack_as(const int type, const Vec vec)
{
    Raw raw = {{0}};
    EACH_LANE(lane) {
        if (VEC == 1 || BYTES_OF(type) != 2) insert_bits(type, &raw, lane, to_bits(type, vec.at[lane]));
        else if (lane % 2) raw.word[lane / 2] = to_pair(type, vec.at[lane - 1], vec.at[lane]);
    }
    return raw;
}

// Store policies. UNSPLIT forces one 16-byte store, where the compiler would otherwise store four words.
// STREAMING also marks it as the first for L2 to evict.
enum { PLAIN, UNSPLIT, STREAMING };

INLINE void write_global_16(GLOBAL uint4 *p, const uint4 chunk, const int policy)
{
#if ARCH
    const uint x = chunk.x, y = chunk.y, z = chunk.z, w = chunk.w;
    if (policy == UNSPLIT)
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
    if (policy == STREAMING)
        asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
    if (policy != PLAIN) return;
#endif
    *p = chunk;
}

INLINE void write_local_16(LOCAL uint4 *p, const uint4 chunk, const int policy) { *p = chunk; }

// A vector whose length is no power of two must be whole words, and needs only their alignment.
#define BY_WORDS (VEC & (VEC - 1))

#define DEFINE_ACCESS(space, SPACE)                                                                     \
    INLINE Raw read_##space(const int type, SPACE const void *p)                                        \
    {                                                                                                   \
        const int bytes = VEC * BYTES_OF(type);                                                         \
        Raw raw = {{0}};                                                                                \
        if (BY_WORDS) EACH(i, bytes / 4) raw.word[i] = ((SPACE const uint *)p)[i];                      \
        if (BY_WORDS) return raw;                                                                       \
        if (bytes == 1) raw.word[0] = *(SPACE const uchar *)p;                                          \
        if (bytes == 2) raw.word[0] = *(SPACE const ushort *)p;                                         \
        if (bytes == 4) raw.word[0] = *(SPACE const uint *)p;                                           \
        if (bytes == 8) {                                                                               \
            const uint2 pair = *(SPACE const uint2 *)p;                                                 \
            raw.word[0] = pair.x, raw.word[1] = pair.y;                                                 \
        }                                                                                               \
        UNROLL for (int i = 0; i < bytes / 16; i++) {                                                   \
            const uint4 chunk = ((SPACE const uint4 *)p)[i];                                            \
            raw.word[4 * i] = chunk.x, raw.word[4 * i + 1] = chunk.y;                                   \
            raw.word[4 * i + 2] = chunk.z, raw.word[4 * i + 3] = chunk.w;                               \
        }                                                                                               \
        return raw;                                                                                     \
    }                                                                                                   \
    INLINE void write_##space(const int type, SPACE void *p, const Raw raw, const int policy)           \
    {                                                                                                   \
        const int bytes = VEC * BYTES_OF(type);                                                         \
        if (BY_WORDS) EACH(i, bytes / 4) ((SPACE uint *)p)[i] = raw.word[i];                            \
        if (BY_WORDS) return;                                                                           \
        if (bytes == 1) *(SPACE uchar *)p = raw.word[0];                                                \
        if (bytes == 2) *(SPACE ushort *)p = raw.word[0];                                               \
        if (bytes == 4) *(SPACE uint *)p = raw.word[0];                                                 \
        if (bytes == 8) {                                                                               \
            uint2 pair;                                                                                 \
            pair.x = raw.word[0], pair.y = raw.word[1];                                                 \
            *(SPACE uint2 *)p = pair;                                                                   \
        }                                                                                               \
        UNROLL for (int i = 0; i < bytes / 16; i++) {                                                   \
            uint4 chunk;                                                                                \
            chunk.x = raw.word[4 * i], chunk.y = raw.word[4 * i + 1];                                   \
            chunk.z = raw.word[4 * i + 2], chunk.w = raw.word[4 * i + 3];                               \
            write_##space##_16((SPACE uint4 *)p + i, chunk, policy);                                    \
        }                                                                                               \
    }
DEFINE_ACCESS(global, GLOBAL)
DEFINE_ACCESS(local, LOCAL)

// Whole vectors, at an address aligned to their size (or to 16 bytes, if they are larger).
// In `unpack` and `pack`, the pointer only gives the type.
#define unpack(p, raw) unpack_as(TYPE_OF(p), raw)
#define pack(p, vec) pack_as(TYPE_OF(p), vec)
#define fetch(p) read_global(TYPE_OF(p), p)
#define fetch_local(p) read_local(TYPE_OF(p), p)
#define put(p, raw) write_global(TYPE_OF(p), p, raw, PLAIN)
#define put_local(p, raw) write_local(TYPE_OF(p), p, raw, PLAIN)
#define load_vec(p) unpack(p, fetch(p))
#define store_vec(p, vec) put(p, pack(p, vec))

// `fetch`, for data that will not be read again. L2 then keeps what is still to be read in its place.
#define fetch_last(p) read_streaming(TYPE_OF(p), p)

INLINE Raw read_streaming(const int type, GLOBAL const void *p)
{
#if ARCH
    if (VEC * BYTES_OF(type) == 16) {
        Raw raw = {{0}};
        asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(raw.word[0]), "=r"(raw.word[1]), "=r"(raw.word[2]), "=r"(raw.word[3])
                     : "l"(p));
        return raw;
    }
#endif
    return read_global(type, p);
}

// Step a pointer `p` to `p_t`.
// The sum is hidden from the compiler, which would otherwise rebuild each address from its parts at thrice the cost.
INLINE GLOBAL void *advanced(GLOBAL const void *p, i64 bytes)
{
    GLOBAL char *next = (GLOBAL char *)p + bytes;
#if ARCH
    asm volatile("" : "+l"(next));
#endif
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(next));
#endif
    return next;
}

#define ADVANCE(p, elements) p = (GLOBAL p##_t *)advanced(p, (elements) * (i64)sizeof(*p))

// Start to bring an address into L2. Unlike a load, this holds no register while it waits.
INLINE void prefetch_to_l2(GLOBAL const void *p)
{
#if ARCH
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
#endif
}

// Parts of vectors, at any address: only the lanes in [first, stop) are touched, and the others read as `fill`.
// They are adjacent, except that the two functions with a `step` take them so many elements apart.
#define fetch_lanes(p, first, stop, fill) read_lanes(TYPE_OF(p), p, first, stop, fill)
#define read_lanes(...) read_spaced(__VA_ARGS__, 1)
#define write_lanes(...) write_spaced(__VA_ARGS__, 1)

INLINE Raw read_spaced(const int type, GLOBAL const void *p, int first, int stop, real fill, const int step)
{
    Raw raw = {{0}};
    EACH_LANE(lane) {
        u64 bits = to_bits(type, fill);
        if (lane >= first && lane < stop) {
            if (BYTES_OF(type) == 1) bits = ((GLOBAL const uchar *)p)[lane * step];
            if (BYTES_OF(type) == 2) bits = ((GLOBAL const ushort *)p)[lane * step];
            if (BYTES_OF(type) == 4) bits = ((GLOBAL const uint *)p)[lane * step];
            if (BYTES_OF(type) == 8) bits = ((GLOBAL const u64 *)p)[lane * step];
        }
        insert_bits(type, &raw, lane, bits);
    }
    return raw;
}

INLINE void write_spaced(const int type, GLOBAL void *p, const Raw raw, int first, int stop, const int step)
{
    EACH_LANE(lane) {
        const u64 bits = bits_at(type, raw, lane);
        if (lane >= first && lane < stop) {
            if (BYTES_OF(type) == 1) ((GLOBAL uchar *)p)[lane * step] = bits;
            if (BYTES_OF(type) == 2) ((GLOBAL ushort *)p)[lane * step] = bits;
            if (BYTES_OF(type) == 4) ((GLOBAL uint *)p)[lane * step] = bits;
            if (BYTES_OF(type) == 8) ((GLOBAL u64 *)p)[lane * step] = bits;
        }
    }
}

// After this the compiler unpacks `raw` again, rather than keep the unpacked values in twice the registers.
#define keep_packed(p, raw) hide_words(TYPE_OF(p), &(raw))

INLINE void hide_words(const int type, Raw *raw)
{
#if ARCH
    // The assembler sees through an empty asm statement, but cannot know that our grids have one dimension.
    uint zero;
    asm("mov.u32 %0, %%ctaid.y;" : "=r"(zero));
    if (BYTES_OF(type) == 2) EACH(i, WORDS_OF(type)) raw->word[i] += zero;
#endif
}
