#include "tiling.cl"

// For kernels whose neighbouring threads take neighbouring channels, VEC each, and walk down the rows in blocks.

INLINE void add_product(Vec *sum, const Vec a, const Vec b)
{
    EACH_LANE(lane) sum->at[lane] = fma(a.at[lane], b.at[lane], sum->at[lane]);
}

// The rows at the `count` times from `first`. Those outside [low, high) are not read, and count as zeros.
INLINE void read_rows(Vec *rows, const int count, Track track, int first, int low, int high)
{
    const uint mask = mask_of(count, first, low, high);
    track = moved(track, first);
    EACH(i, count) rows[i] = unpack_as(track.type, take(track, mask & 1u << i)), advance(&track);
}

// Start the ROWS rows from `first` on their way to the cache. Each thread of a line of the cache asks for another row.
INLINE void prefetch_rows(const Track track, int first, int high)
{
#if ARCH
    const int t = first + thread_id() % ROWS;
    if (t >= 0 && t < high) asm volatile("prefetch.global.L2 [%0];" : : "l"((u64)moved(track, t).origin));
#endif
}

// Takes the rows at the `count` times from `first`, in turn. Those outside [low, high) are dropped.
typedef struct {
    Track track;
    uint mask;
} Writer;

// With BLENDS, `old` gets what the rows hold now.
INLINE Writer writer_of(Vec *old, const int count, const Track track, int first, int low, int high)
{
    if (BLENDS) read_rows(old, count, track, first, low, high);
    const Writer writer = {moved(track, first), mask_of(count, first, low, high)};
    return writer;
}

INLINE void write_row(Writer *writer, const int i, Vec row, const Vec *old, real accumulate)
{
    if (BLENDS) add_product(&row, splat(accumulate), old[i]);
    give(writer->track, pack_as(writer->track.type, row), writer->mask & 1u << i);
    advance(&writer->track);
}

INLINE void write_rows(const Vec *rows, const int count, const Track track, int first, int low, int high,
                       real accumulate)
{
    Vec old[ROWS];
    Writer writer = writer_of(old, count, track, first, low, high);
    EACH(i, count) write_row(&writer, i, rows[i], old, accumulate);
}

INLINE void write_padding(const Segment segment, const Track track, real accumulate)
{
    const Vec zeros = splat(0);
    ROLLED for (int t = segment.live; t < segment.rows; t++) write_rows(&zeros, 1, track, t, t, t + 1, accumulate);
}

// A sequence's rows at the times [low, high), with `depth` rows of state before them.
typedef struct {
    Track rows, state;
    int low, high, earliest, depth;
} Signal;

// All that the segment's results need, when they reach `before` rows back and `after` rows ahead.
INLINE Signal signal_of(const Segment segment, const Track rows, const Track state, int depth, int before, int after)
{
    const int low = max(segment.earliest, -before), high = min(segment.end, segment.live + after);
    const Signal signal = {rows, state, low, high, segment.earliest, STATE ? depth : 0};
    return signal;
}

INLINE void read_signal(Vec *rows, const int count, const Signal signal, int first)
{
    read_rows(rows, count, signal.rows, first, signal.low, signal.high);
    if (!STATE || first >= signal.earliest) return;
    EACH(i, count) {
        const int t = first + i;
        if (t < signal.earliest) read_rows(rows + i, 1, signal.state, t, signal.earliest - signal.depth, t + 1);
    }
}

// Parameters are read once for a whole tile, so they may have any strides. A missing one is zero.
#define read_parameter(vec, p, tap, channel) \
    EACH_LANE(lane) (vec).at[lane] = p ? load(parameter_at(p, tap, channel + lane)) : 0
