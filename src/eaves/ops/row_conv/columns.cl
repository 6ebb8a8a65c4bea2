#include "tracks.cl"

// For kernels whose neighbouring threads take neighbouring channels, VEC each, and walk down the rows in blocks.

// What `Dims tiling` holds. ACROSS threads lie side by side, and STACK such lines over the same channels follow them.
enum { FIRST_ROW, STOP_ROW, TILE_ROWS, WIDTH, ACROSS, STACK };

typedef struct {
    i64 channel, band;
    int level;  // In the stack.
} Place;

INLINE Place place_of(const Dims tiling, const bool is_stacked)
{
    const u64 index = group_id() * GROUP + thread_id(), across = tiling.at[ACROSS], stack = tiling.at[STACK];
    const u64 line = index / across;
    Place place = {(i64)(index - line * across) * VEC, (i64)line, 0};
    if (is_stacked) {
        const u64 blocks = (tiling.at[WIDTH] / VEC + across - 1) / across, pile = line / stack;
        place.level = line - pile * stack, place.band = pile / blocks;
        place.channel += (pile - place.band * blocks) * across * VEC;
    }
    return place;
}

// There is a first tile even if there are no rows.
INLINE bool has_work(const Dims tiling, i64 tile, i64 channel)
{
    const i64 start = tiling.at[FIRST_ROW] + tile * tiling.at[TILE_ROWS];
    return channel < tiling.at[WIDTH] && (tile == 0 || start < tiling.at[STOP_ROW]);
}

INLINE Walk walk_tile(GLOBAL const char *bounds, const Dims cut, const Dims tiling, i64 tile)
{
    const i64 start = tiling.at[FIRST_ROW] + tile * tiling.at[TILE_ROWS];
    return walk_from(walk_of(bounds, cut), start, min_i64(start + tiling.at[TILE_ROWS], tiling.at[STOP_ROW]));
}

INLINE void add_product(Vec *sum, const Vec a, const Vec b)
{
    EACH_LANE(lane) sum->at[lane] = fma(a.at[lane], b.at[lane], sum->at[lane]);
}

// A bit for each of the `count` times from `first` that lies in [low, high).
INLINE uint mask_of(const int count, int first, int low, int high)
{
    const int from = min(max(low - first, 0), count), to = min(max(high - first, from), count);
    return (uint)(((u64)1 << to) - ((u64)1 << from));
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
