#include "sequences.cl"

// A track is a strided run of elements, of any type: here, the rows of some channels of one sequence.
typedef struct {
    GLOBAL char *origin;
    i64 step;  // In bytes.
    int type;
} Track;

INLINE Track track_at(const int type, GLOBAL const void *p, const Dims strides, i64 sequence, i64 row, i64 channel)
{
    const i64 offset = sequence * strides.at[BY_SEQUENCE] + row * strides.at[BY_ROW] + channel * strides.at[BY_CHANNEL];
    const Track track = {(GLOBAL char *)p + offset * BYTES_OF(type), strides.at[BY_ROW] * BYTES_OF(type), type};
    return track;
}

#if ARCH
// Spelt out, because the compiler would split these vectors, branch round each, and hold every address in registers.
#define IF_WANTED(access) "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " access "; }"
#endif

// The vector at the track's origin if it is wanted, else zeros.
INLINE Raw take(const Track track, uint is_wanted)
{
    Raw raw = {{0}};
#if ARCH
    const int bytes = VEC * BYTES_OF(track.type);
    const u64 at = (u64)track.origin;
    uint a = 0, b = 0, c = 0, d = 0;
#define LOAD(access) asm volatile(IF_WANTED(access) : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "l"(at), "r"(is_wanted))
    if (bytes == 2) LOAD("ld.global.u16 %0, [%4]");
    if (bytes == 4) LOAD("ld.global.u32 %0, [%4]");
    if (bytes == 8) LOAD("ld.global.v2.u32 {%0, %1}, [%4]");
    if (bytes == 16) LOAD("ld.global.v4.u32 {%0, %1, %2, %3}, [%4]");
    raw.word[0] = a, raw.word[1] = b, raw.word[2] = c, raw.word[3] = d;
    if (bytes <= 16) return raw;
#endif
    if (is_wanted) raw = read_global(track.type, track.origin);
    return raw;
}

INLINE void give(const Track track, const Raw raw, uint is_wanted)
{
#if ARCH
    const int bytes = VEC * BYTES_OF(track.type);
    const u64 at = (u64)track.origin;
    const uint a = raw.word[0], b = raw.word[1], c = raw.word[2], d = raw.word[3];
#define STORE(access) asm volatile(IF_WANTED(access) : : "r"(a), "r"(b), "r"(c), "r"(d), "l"(at), "r"(is_wanted))
    if (bytes == 2) STORE("st.global.u16 [%4], %0");
    if (bytes == 4) STORE("st.global.u32 [%4], %0");
    if (bytes == 8) STORE("st.global.v2.u32 [%4], {%0, %1}");
    if (bytes == 16) STORE("st.global.v4.u32 [%4], {%0, %1, %2, %3}");
    if (bytes <= 16) return;
#endif
    if (is_wanted) write_global(track.type, track.origin, raw, PLAIN);
}

INLINE Track moved(Track track, int steps)
{
    track.origin += steps * track.step;
    return track;
}

INLINE void advance(Track *track)
{
#if ARCH
    u64 at = (u64)track->origin;
    asm volatile("add.u64 %0, %0, %1;" : "+l"(at) : "l"(track->step));
    track->origin = (GLOBAL char *)at;
#else
    track->origin += track->step;
#endif
}

// A bit for each of the `count` times from `first` that lies in [low, high).
INLINE uint mask_of(const int count, int first, int low, int high)
{
    const int from = min(max(low - first, 0), count), to = min(max(high - first, from), count);
    return (uint)(((u64)1 << to) - ((u64)1 << from));
}

// One channel of the array `p`, whose strides are `p_strides`, indexed by the segment's times.
#define track_of(p, segment, channel) track_at(TYPE_OF(p), p, p##_strides, segment.sequence, segment.row, channel)

// The same for a state, whose `depth` rows lie just before the sequence.
#define state_track_of(p, segment, depth, channel) \
    track_at(TYPE_OF(p), p, p##_strides, segment.sequence, (depth) - segment.earliest, channel)

// A parameter of shape (context, width) or (width), given the strides of an array of rows.
#define parameter_at(p, tap, channel) (p + (tap) * p##_strides.at[BY_ROW] + (channel) * p##_strides.at[BY_CHANNEL])

// `p` is not read unless it counts.
#define store_blended(p, value) store(p, accumulate == 0 ? (value) : (value) + accumulate * load(p))
