// How slide.cl divides an image among threads, and how a thread reads and writes its part of a row.
//
// A thread owns a *tile* of COLUMNS columns, in LANES channels, and walks down a *strip* of rows. Under a dilation,
// which comes only with a stride of 1, its columns and its rows lie that far apart, so that its window has no gaps.
//
// A vector holds VEC channels of one column if CHANNELS_LAST, and otherwise VEC columns of one channel. Either way
// the values of a row are numbered `column * LANES + lane`.

#include "points.cl"

#define LANES (CHANNELS_LAST ? VEC : 1)
#define VECTOR_COLUMNS (VEC / LANES)
#define ROUNDED_UP(count, unit) (((count) + (unit) - 1) / (unit) * (unit))
#define VECTORS_IN(columns) (((columns) + VECTOR_COLUMNS - 1) / VECTOR_COLUMNS)
#define REAL_TYPE (REAL_IS_DOUBLE ? F64 : F32)
#define TAPS (SIZE_D * SIZE_H * SIZE_W)
#define TAP_AT(plane, row, column) (((plane) * SIZE_H + (row)) * SIZE_W + (column))

// strips.py explains these fields.
typedef struct {
    i64 tiles, rows, strips, planes, slots;
} Division;

// What a thread owns across the image, and the first of its strips.
typedef struct {
    int channel, column;
    uint slot;
} Tile;

// Where a run of `count` columns or rows starts, if `dilation` runs are interleaved.
INLINE int start_of(uint run, int count, uint dilation) { return run / dilation * (count * dilation) + run % dilation; }

// ACROSS threads of a block take consecutive vectors in memory. The others take the same tiles in other strips.
INLINE Tile own_tile(const Division division, uint channels, int dilation)
{
    const uint index = block_id() * ACROSS + thread_id() % ACROSS, vectors = channels / LANES, tiles = division.tiles;
    const uint group = index / (vectors * tiles), place = index - group * (vectors * tiles);
    const uint fastest = CHANNELS_LAST ? vectors : tiles, slow = place / fastest, fast = place - slow * fastest;
    Tile tile;
    tile.channel = CHANNELS_LAST ? fast * LANES : slow;
    tile.column = start_of(CHANNELS_LAST ? slow : fast, COLUMNS, dilation);
    tile.slot = group * (BLOCK_SIZE / ACROSS) + thread_id() / ACROSS;
    return tile;
}

typedef struct {
    int sample, plane, row, rows;
} Strip;

// The planes come fastest, since a window in three dimensions reads each of them several times.
INLINE Strip strip_at(uint index, const Division division, int height, int dilation)
{
    const uint planes = division.planes, strips = division.strips, rest = index / planes;
    const int row = start_of(rest % strips, division.rows, dilation);
    const int rows = min((int)division.rows, (int)((uint)max(height - row + dilation - 1, 0) / dilation));
    const Strip strip = {(int)(rest / strips), (int)(index % planes), row, rows};
    return strip;
}

// The element of this number among those that a thread owns, which are `columns` wide from the corner on.
INLINE Point element_at(int index, Point corner, const int columns, int down, int right)
{
    corner.row += index / LANES / columns * down;
    corner.column += index / LANES % columns * right;
    corner.channel += index % LANES;
    return corner;
}

// A thread's way down one plane of an image.
typedef struct {
    GLOBAL char *first;  // The first vector of the current row. It may lie outside the image.
    int row_bytes, vector_bytes;
    uint mask;  // Which of the vectors lie within the width.
} Cursor;

#define cursor_at(image, ...) cursor_in(TYPE_OF(image), image, __VA_ARGS__)

INLINE Cursor cursor_in(const int type, GLOBAL const void *image, const Strides strides, const Point first,
                        const int columns, int length, int row_step, int column_step)
{
    Cursor cursor = {(GLOBAL char *)image + offset_at(first, strides) * BYTES_OF(type),
                     row_step * (int)strides.row * BYTES_OF(type),
                     (VECTOR_COLUMNS > 1 ? VEC : column_step * (int)strides.column) * BYTES_OF(type), 0};
    EACH(i, VECTORS_IN(columns)) {
        const uint column = (int)first.column + i * (VECTOR_COLUMNS > 1 ? VEC : column_step);
        cursor.mask |= (uint)(column < (uint)length) << i;
    }
    return cursor;
}

// One instruction. Left to itself, the compiler keeps every such product in two registers, and adds it with two.
INLINE GLOBAL char *moved(GLOBAL char *p, int count, int bytes)
{
#if ARCH
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(p) : "r"(count), "r"(bytes));
    return (GLOBAL char *)advanced(p, 0);
#else
    return p + (i64)count * bytes;
#endif
}

INLINE void move_down(Cursor *cursor) { cursor->first = moved(cursor->first, 1, cursor->row_bytes); }

INLINE GLOBAL char *vector_at(const Cursor cursor, int index)
{
    if (VECTOR_COLUMNS > 1) return (GLOBAL char *)advanced(cursor.first, index * cursor.vector_bytes);
    return moved(cursor.first, index, cursor.vector_bytes);
}

// The compiler cannot move what follows from this value out of a loop, where it would hold registers.
INLINE uint opaque(uint value)
{
#if ARCH
    asm volatile("" : "+r"(value));
#endif
    return value;
}

// Start to load the current row. What lies outside the image becomes zeros.
INLINE void fetch_row(const int type, const Cursor cursor, bool is_inside, Raw *row, const int columns)
{
    const Raw zeros = {{0}};
    const uint mask = opaque(is_inside ? cursor.mask : 0);
    EACH(i, VECTORS_IN(columns)) {
        row[i] = zeros;
        GLOBAL const void *vector = vector_at(cursor, i);
        if (mask >> i & 1) row[i] = read_global(type, vector);
    }
}

INLINE void unpack_row(const int type, const Raw *row, real *values, const int columns)
{
    EACH(i, VECTORS_IN(columns)) {
        const Vec vec = unpack_as(type, row[i]);
        EACH_LANE(lane) values[i * VEC + lane] = vec.at[lane];
    }
}

INLINE void store_row(const int type, const Cursor cursor, const real *values, const int columns)
{
    const uint mask = opaque(cursor.mask);
    EACH(i, VECTORS_IN(columns)) {
        Vec vec;
        EACH_LANE(lane) vec.at[lane] = values[i * VEC + lane];
        const Raw packed = pack_as(type, vec);
        GLOBAL void *vector = vector_at(cursor, i);
        if (mask >> i & 1) write_global(type, vector, packed, PLAIN);
    }
}

// Bring some columns of a later row into L2. The threads whose vectors share a sector each ask for another column.
INLINE void prefetch_row(const int type, const Cursor cursor, int rows_ahead, const int skipped, const int columns)
{
    const int bytes = VEC * BYTES_OF(type), sharers = bytes < 32 ? 32 / bytes : 1, count = VECTORS_IN(columns);
    EACH(i, (count + sharers - 1) / sharers) {
        const int own = i * sharers + (CHANNELS_LAST ? thread_id() % sharers : 0), index = VECTORS_IN(skipped) + own;
        if (own < count && cursor.mask >> index & 1)
            prefetch_to_l2(moved(vector_at(cursor, index), rows_ahead, cursor.row_bytes));
    }
}

// Load the thread's part of `count` rows of the table, and return whether all of it is finite.
INLINE bool load_table(GLOBAL const real *table, i64 channels, real (*weights)[LANES], const int count)
{
    real zero = 0;
    EACH(tap, count) {
        const Vec vec = CHANNELS_LAST ? unpack_as(REAL_TYPE, read_global(REAL_TYPE, table)) : splat(*table);
        EACH(lane, LANES) weights[tap][lane] = vec.at[lane], zero = fma(vec.at[lane], REAL(0), zero);
        table += channels;
    }
    return zero == 0;
}
