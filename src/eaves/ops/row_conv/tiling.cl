#include "tracks.cl"

// Which tile of rows, and which VEC channels, a worker takes. A worker is a thread, or a whole group.

// What `Dims tiling` holds. ACROSS workers lie side by side, and STACK such lines over the same channels follow them.
enum { FIRST_ROW, STOP_ROW, TILE_ROWS, WIDTH, ACROSS, STACK };

typedef struct {
    i64 channel, band;
    int level;  // In the stack.
} Place;

INLINE Place place_of(u64 index, const Dims tiling, const bool is_stacked)
{
    const u64 across = tiling.at[ACROSS], stack = tiling.at[STACK], line = index / across;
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
