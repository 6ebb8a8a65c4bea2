#include "sequences.cl"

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

// A bit for each of the `count` times from `first` that lies in [low, high). One instruction tests several bits.
INLINE uint mask_of(const int count, int first, int low, int high)
{
    const int from = min(max(low - first, 0), count), to = min(max(high - first, from), count);
    return (uint)(((u64)1 << to) - ((u64)1 << from));
}

// The rows at the `count` times from `first`. Those outside [low, high) are not read, and count as zeros.
INLINE void read_rows(Vec *rows, const int count, const Track track, int first, int low, int high)
{
    const uint mask = mask_of(count, first, low, high);
    GLOBAL const char *at = track.origin + first * track.step;
    EACH(i, count) {
        Raw raw = {{0}};
        if (mask >> i & 1) raw = read_global(track.type, at, CACHED);
        rows[i] = unpack_as(track.type, raw);
        at += track.step;
    }
}

INLINE void write_rows(const Vec *rows, const int count, const Track track, int first, int low, int high,
                       real accumulate)
{
    const uint mask = mask_of(count, first, low, high);
    GLOBAL char *at = track.origin + first * track.step;
    EACH(i, count) {
        Vec row = rows[i];
        if (BLENDS && mask >> i & 1) {
            const Vec old = unpack_as(track.type, read_global(track.type, at, CACHED));
            EACH_LANE(lane) row.at[lane] += accumulate * old.at[lane];
        }
        const Raw raw = pack_as(track.type, row);
        if (mask >> i & 1) write_global(track.type, at, raw, CACHED);
        at += track.step;
    }
}

INLINE void write_padding(const Segment segment, const Track track, real accumulate)
{
    const Vec zeros = splat(0);
    ONE_BY_ONE for (int t = segment.live; t < segment.rows; t++) write_rows(&zeros, 1, track, t, t, t + 1, accumulate);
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

INLINE void add_product(Vec *sum, const Vec a, const Vec b)
{
    EACH_LANE(lane) sum->at[lane] = fma(a.at[lane], b.at[lane], sum->at[lane]);
}

// Parameters are read once for a whole tile, so they may have any strides. A missing one is zero.
#define read_parameter(vec, p, tap, channel) \
    EACH_LANE(lane) (vec).at[lane] = p ? load(parameter_at(p, tap, channel + lane)) : 0
