// Gives each worker, which is a thread or a whole block, its tile of rows and its VEC channels.

#include "pointers.cl"

typedef struct {
    i64 first_row, stop_row, tile_rows, width;
    i64 across;  // This many neighbouring workers take neighbouring channels.
    i64 stack;   // This many such lines of workers follow one another over the same channels, as the levels of a stack.
} Tiling;

typedef struct {
    i64 channel, tile;
    int level;
} Coordinates;

INLINE Coordinates coordinates_of(u64 worker, const Tiling tiling, const bool is_stacked)
{
    const u64 across = tiling.across, line = worker / across;
    Coordinates at = {(i64)(worker - line * across) * VEC, (i64)line, 0};
    if (is_stacked) {
        const u64 stacks_per_tile = (tiling.width / VEC + across - 1) / across, stack = line / (u64)tiling.stack;
        at.level = line - stack * tiling.stack, at.tile = stack / stacks_per_tile;
        at.channel += (stack - at.tile * stacks_per_tile) * across * VEC;
    }
    return at;
}

// There is a first tile even if there are no rows.
INLINE bool has_work(const Tiling tiling, i64 tile, i64 channel)
{
    const i64 start = tiling.first_row + tile * tiling.tile_rows;
    return channel < tiling.width && (tile == 0 || start < tiling.stop_row);
}

// What one place of a stack takes: a level, and a tiling in which the stack's tile is only that place's part of it.
typedef struct {
    Tiling tiling;
    int level;
} Assignment;

INLINE Assignment assignment_of(const Tiling tiling, i64 tile, int place, GLOBAL const int *live_levels)
{
    Assignment own = {tiling, place};
    if (!live_levels) return own;
    const Levels levels = levels_of(live_levels, tiling.stack);
    const i64 start = tiling.first_row + tile * tiling.tile_rows, rows = (tiling.tile_rows - 1) / levels.parts + 1;
    const i64 stop = min_i64(start + tiling.tile_rows, tiling.stop_row);
    own.tiling.first_row = min_i64(start + place / levels.count * rows, stop) - tile * rows;
    own.tiling.stop_row = stop, own.tiling.tile_rows = rows;
    own.level = levels.first + place % levels.count;
    return own;
}

INLINE Cursor segments_of(GLOBAL const char *bounds, const Sequences sequences, const Tiling tiling, i64 tile)
{
    const i64 start = tiling.first_row + tile * tiling.tile_rows;
    return seek(cursor_of(bounds, sequences), start, min_i64(start + tiling.tile_rows, tiling.stop_row));
}
