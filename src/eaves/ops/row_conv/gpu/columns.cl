// What slide.cl and long_filter.cl share. Neighbouring threads take neighbouring channels, VEC each, and each thread
// goes down the rows of its tile, ROWS at a time.

#include "../../common/activations.cl"
#include "phases.cl"

INLINE void add_product(Vec *sum, const Vec a, const Vec b)
{
    EACH_LANE(lane) sum->at[lane] = fma(a.at[lane], b.at[lane], sum->at[lane]);
}

// Reads the rows at the `count` times from `first`. Those outside [low, high) are not read, and count as zeros.
INLINE void read_rows(Vec *rows, const int count, Pointer pointer, int first, int low, int high)
{
    const uint mask = mask_of(count, first, low, high);
    pointer = moved(pointer, first);
    EACH(i, count) rows[i] = unpack_as(pointer.type, load_if(pointer, mask & 1u << i)), advance(&pointer);
}

// Stores the rows at the `count` times from `first`, one after another. Those outside [low, high) are dropped.
typedef struct {
    Pointer pointer;
    uint mask;
} Writer;

// With ACCUMULATES, `old` gets what the rows hold now.
INLINE Writer writer_of(Vec *old, const int count, const Pointer pointer, int first, int low, int high)
{
    if (ACCUMULATES) read_rows(old, count, pointer, first, low, high);
    const Writer writer = {moved(pointer, first), mask_of(count, first, low, high)};
    return writer;
}

INLINE void write_row(Writer *writer, const int i, Vec row, const Vec *old, real accumulate)
{
    if (ACCUMULATES) add_product(&row, splat(accumulate), old[i]);
    store_if(writer->pointer, pack_as(writer->pointer.type, row), writer->mask & 1u << i);
    advance(&writer->pointer);
}

INLINE void write_rows(const Vec *rows, const int count, const Pointer pointer, int first, int low, int high,
                       real accumulate)
{
    Vec old[ROWS];
    Writer writer = writer_of(old, count, pointer, first, low, high);
    EACH(i, count) write_row(&writer, i, rows[i], old, accumulate);
}

INLINE void write_padding(const Segment segment, const Pointer pointer, real accumulate)
{
    const Vec zeros = splat(0);
    ROLLED for (int t = segment.live; t < segment.rows; t++) write_rows(&zeros, 1, pointer, t, t, t + 1, accumulate);
}

// The input: a sequence's rows at the times [low, high), with `depth` rows of state before them.
typedef struct {
    Pointer rows, state;
    int low, high, earliest, depth;
} Signal;

// Covers all that the segment's results need, when they reach `before` rows back and `after` rows ahead.
INLINE Signal signal_of(const Segment segment, const Pointer rows, const Pointer state, int depth, int before,
                        int after)
{
    const int low = max(segment.earliest, -before), high = min(segment.end, segment.live + after);
    const Signal signal = {rows, state, low, high, segment.earliest, STATE ? depth : 0};
    return signal;
}

// Lays the state over those of the `count` times from `first` that come before the sequence.
INLINE void read_state(Vec *rows, const int count, const Signal signal, int first)
{
    if (!STATE || first >= signal.earliest) return;
    EACH(i, count) {
        const int t = first + i;
        if (t < signal.earliest) read_rows(rows + i, 1, signal.state, t, signal.earliest - signal.depth, t + 1);
    }
}

INLINE void read_signal(Vec *rows, const int count, const Signal signal, int first)
{
    read_rows(rows, count, signal.rows, first, signal.low, signal.high);
    read_state(rows, count, signal, first);
}

// Parameters are read once for a whole tile, so they may have any strides. A missing one is zero.
#define read_parameter(vec, p, tap, channel) \
    EACH_LANE(lane) (vec).at[lane] = p ? load(parameter_at(p, tap, channel + lane)) : 0
