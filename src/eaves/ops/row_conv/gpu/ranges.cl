// How the blocks of gapless.cl move a range of a sample through shared memory: in aligned vectors, wherever it begins.
//
// Rows whose length is a multiple of a large power of two would all begin on one bank. With SKEWED, a spare vector
// therefore follows each. Their vectors are then aligned in every array, so none holds parts of two rows.

#include "pointers.cl"

#define MOVE_SIZE (BLOCK_SIZE * VEC)
#define MOVES ((RANGE_SIZE + MOVE_SIZE - 1) / MOVE_SIZE)

// The elements [first, stop) of a sample, of which there are at most RANGE_SIZE.
typedef struct {
    int first, stop;
    uint column, inverse;  // Where its first vector begins in a row, and 2^22 over the length of one.
} Range;

INLINE Range range_of(int first, int stop, uint row_length)
{
    const Range range = {first, stop, SKEWED ? (first & -VEC) % row_length : 0,
                         SKEWED ? ((1 << 22) + row_length - 1) / row_length : 0};
    return range;
}

// A range in one array, counted from the start of its first vector. The whole vectors are [low, high).
typedef struct {
    Range range;
    GLOBAL x_t *origin;
    int first, low, high, stop;
} Layout;

INLINE Layout layout_of(GLOBAL const x_t *sample, const Range range)
{
    Layout layout;
    layout.range = range, layout.first = SKEWED ? range.first % VEC : (u64)(sample + range.first) / sizeof(x_t) % VEC;
    layout.origin = (GLOBAL x_t *)sample + (range.first - layout.first);
    layout.stop = layout.first + range.stop - range.first;
    layout.low = min((layout.first + VEC - 1) & -VEC, layout.stop), layout.high = max(layout.stop & -VEC, layout.low);
    return layout;
}

// An element's place in shared memory.
INLINE int place_of(const Layout layout, int at)
{
    return at + (SKEWED ? VEC * ((at + layout.range.column) * layout.range.inverse >> 22) : 0);
}

// The same for the element at this offset in the sample.
INLINE int place_in(const Layout layout, int offset)
{
    return place_of(layout, offset - layout.range.first + layout.first);
}

// The first threads each take one of the elements before and after the whole vectors.
INLINE int loose_element(const Layout layout)
{
    const int at = layout.first + thread_id();
    return at < layout.low ? at : at - layout.low + layout.high;
}

#define EACH_MOVE(move, at, layout) \
    UNROLL for (int move = 0, at = layout.low + thread_id() * VEC; move < MOVES; move++, at += MOVE_SIZE)

INLINE GLOBAL x_t *own_vectors(const Layout layout)
{
    return (GLOBAL x_t *)advanced(layout.origin, (layout.low + thread_id() * VEC) * (int)sizeof(x_t));
}

typedef struct {
    Raw vectors[MOVES];
    x_t loose;
} Fetched;

INLINE void fetch_range(Fetched *fetched, const Layout layout)
{
    const Raw zeros = {{0}};
    GLOBAL const x_t *own = own_vectors(layout);
    EACH_MOVE(move, at, layout) fetched->vectors[move] = at < layout.high ? fetch(own + move * MOVE_SIZE) : zeros;
    const int loose = loose_element(layout);
    fetched->loose.bits = loose < layout.stop ? layout.origin[loose].bits : 0;
}

INLINE void stage_range(LOCAL x_t *staged, const Fetched *fetched, const Layout layout)
{
    EACH_MOVE(move, at, layout) if (at < layout.high) put_local(staged + place_of(layout, at), fetched->vectors[move]);
    const int loose = loose_element(layout);
    if (loose < layout.stop) staged[place_of(layout, loose)].bits = fetched->loose.bits;
}

INLINE void store_range(LOCAL const x_t *staged, const Layout layout)
{
    const Pointer own = {(GLOBAL char *)own_vectors(layout), MOVE_SIZE * sizeof(x_t), TYPE_OF(staged)};
    EACH_MOVE(move, at, layout) {
        const Raw vector = fetch_local(staged + min(place_of(layout, at), STAGED_SIZE - VEC));
        store_if(moved(own, move), vector, at < layout.high);
    }
    const int loose = loose_element(layout);
    if (loose < layout.stop) layout.origin[loose].bits = staged[place_of(layout, loose)].bits;
}

// One thread asks for each cache line.
INLINE void prefetch_range(GLOBAL const x_t *sample, const Range range)
{
    const int at = range.first + thread_id() * (128 / sizeof(x_t));
    if (at < range.stop) prefetch_to_l2(sample + at);
}
