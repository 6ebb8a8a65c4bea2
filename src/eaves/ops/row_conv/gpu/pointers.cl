// Strided pointers into arrays of rows, and loads and stores under a predicate.

#include "sequences.cl"

// The element type is a compile-time value, so one function serves arrays of every type.
typedef struct {
    GLOBAL char *address;
    i64 step;  // The bytes from one row to the next.
    int type;
    i64 channel_step;
} Pointer;

INLINE Pointer pointer_at(const int type, GLOBAL const void *p, const Strides strides, i64 sequence, i64 row,
                          i64 channel)
{
    const i64 offset = sequence * strides.sequence + row * strides.row + channel * strides.channel;
    const Pointer pointer = {(GLOBAL char *)p + offset * BYTES_OF(type), strides.row * BYTES_OF(type), type,
                             strides.channel * BYTES_OF(type)};
    return pointer;
}

#if ARCH
// These accesses are PTX, since the compiler would split vectors, branch round each and keep every address live.
#define IF_WANTED(access) "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " access "; }"
#endif

// Gives zeros if the vector is not wanted.
INLINE Raw load_if(const Pointer pointer, uint is_wanted)
{
    Raw raw = {{0}};
#if ARCH
    const int bytes = VEC * BYTES_OF(pointer.type);
    const u64 at = (u64)pointer.address;
    uint a = 0, b = 0, c = 0, d = 0;
#define LOAD(access) asm volatile(IF_WANTED(access) : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "l"(at), "r"(is_wanted))
    if (bytes == 2) LOAD("ld.global.u16 %0, [%4]");
    if (bytes == 4) LOAD("ld.global.u32 %0, [%4]");
    if (bytes == 8) LOAD("ld.global.v2.u32 {%0, %1}, [%4]");
    if (bytes == 16) LOAD("ld.global.v4.u32 {%0, %1, %2, %3}, [%4]");
    raw.word[0] = a, raw.word[1] = b, raw.word[2] = c, raw.word[3] = d;
    if (bytes <= 16) return raw;
#endif
    if (is_wanted) raw = read_global(pointer.type, pointer.address);
    return raw;
}

INLINE void store_if(const Pointer pointer, const Raw raw, uint is_wanted)
{
#if ARCH
    const int bytes = VEC * BYTES_OF(pointer.type);
    const u64 at = (u64)pointer.address;
    const uint a = raw.word[0], b = raw.word[1], c = raw.word[2], d = raw.word[3];
#define STORE(access) asm volatile(IF_WANTED(access) : : "r"(a), "r"(b), "r"(c), "r"(d), "l"(at), "r"(is_wanted))
    if (bytes == 2) STORE("st.global.u16 [%4], %0");
    if (bytes == 4) STORE("st.global.u32 [%4], %0");
    if (bytes == 8) STORE("st.global.v2.u32 [%4], {%0, %1}");
    if (bytes == 16) STORE("st.global.v4.u32 [%4], {%0, %1, %2, %3}");
    if (bytes <= 16) return;
#endif
    if (is_wanted) write_global(pointer.type, pointer.address, raw, PLAIN);
}

INLINE Pointer moved(Pointer pointer, int steps)
{
    pointer.address += steps * pointer.step;
    return pointer;
}

INLINE void advance(Pointer *pointer)
{
#if ARCH
    u64 at = (u64)pointer->address;
    asm volatile("add.u64 %0, %0, %1;" : "+l"(at) : "l"(pointer->step));
    pointer->address = (GLOBAL char *)at;
#else
    pointer->address += pointer->step;
#endif
}

// Sets a bit for each of the `count` times from `first` that lies in [low, high).
INLINE uint mask_of(const int count, int first, int low, int high)
{
    const int from = min(max(low - first, 0), count), to = min(max(high - first, from), count);
    return (uint)(((u64)1 << to) - ((u64)1 << from));
}

INLINE Pointer every(int rows, Pointer pointer)
{
    pointer.step *= rows;
    return pointer;
}

// These macros take an array `p` whose strides are `p_strides`. The first points at one channel at a segment's time 0.
#define rows_of(p, segment, channel) rows_from(p, segment, segment.row, channel)
#define rows_from(p, segment, row, channel) \
    every(segment.dilation, pointer_at(TYPE_OF(p), p, p##_strides, segment.sequence, row, channel))

// A state's `depth` rows lie just before the sequence, so they have negative times.
#define state_rows_of(p, segment, depth, channel) \
    rows_from(p, segment, (i64)((depth) - segment.earliest) * segment.dilation + segment.phase, channel)

#define element_at(p, s, r, c) (p + (s) * p##_strides.sequence + (r) * p##_strides.row + (c) * p##_strides.channel)

// A parameter has the shape (context, width) or (width), and so no sequence axis.
#define parameter_at(p, tap, c) (p + (tap) * p##_strides.row + (c) * p##_strides.channel)

// Whether a tap counts in a result. Only with LINKED may one not, and the result's link then has a bit for each.
#define counts(link, tap) (!LINKED || (link) >> (tap) & 1)

// Whether a result is no padding. Its own tap's bit says the same, but ptxas 12.9 to 13.3 can mix up the bits of
// several links where one bit both guards a multiply-add and joins another condition.
#define is_linked(link) (!LINKED || (link) != 0)

// This does not read `p` when `accumulate` is 0, since it may hold NaN.
#define store_accumulated(p, value) store(p, accumulate == 0 ? (value) : (value) + accumulate * load(p))
