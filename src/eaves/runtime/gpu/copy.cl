// Strided copies over AXES axes. Like types are moved bit for bit; others are converted.

#define assign(to, from) ((to)->bits = TYPE_OF(to) == TYPE_OF(from) ? (from)->bits : to_bits(TYPE_OF(to), load(from)))

KERNEL copy(GLOBAL destination_t *RESTRICT destination, GLOBAL const source_t *RESTRICT source,
            Dims destination_strides, Dims source_strides, Dims shape)
{
    i64 count = 1;
    EACH(axis, AXES) count *= shape.at[axis];
    EACH(item, ITEMS) {
        const i64 index = (group_id() * ITEMS + item) * GROUP + thread_id();
        const Dims position = unravel(index, shape, AXES);
        if (index < count)
            assign(destination + offset_of(position, destination_strides, AXES),
                   source + offset_of(position, source_strides, AXES));
    }
}

// The source runs fastest along the last axis but one, and the destination along the last: turn tiles on chip.
KERNEL copy_tiles(GLOBAL destination_t *RESTRICT destination, GLOBAL const source_t *RESTRICT source,
                  Dims destination_strides, Dims source_strides, Dims shape)
{
    SHARED source_t tile[TILE][TILE + 1];
    const int down = AXES - 2, along = AXES - 1;
    Dims tiles = shape;
    tiles.at[down] = (shape.at[down] + TILE - 1) / TILE, tiles.at[along] = (shape.at[along] + TILE - 1) / TILE;
    Dims corner = unravel(group_id(), tiles, AXES);
    corner.at[down] *= TILE, corner.at[along] *= TILE;
    source += offset_of(corner, source_strides, AXES);
    destination += offset_of(corner, destination_strides, AXES);
    const i64 rows = shape.at[down] - corner.at[down], columns = shape.at[along] - corner.at[along];

    UNROLL for (int start = 0; start < TILE * TILE; start += GROUP) {
        const int row = (start + thread_id()) % TILE, column = (start + thread_id()) / TILE;
        if (row < rows && column < columns)
            tile[row][column].bits = source[row * source_strides.at[down] + column * source_strides.at[along]].bits;
    }
    sync_group();
    UNROLL for (int start = 0; start < TILE * TILE; start += GROUP) {
        const int row = (start + thread_id()) / TILE, column = (start + thread_id()) % TILE;
        if (row < rows && column < columns)
            assign(destination + row * destination_strides.at[down] + column * destination_strides.at[along],
                   &tile[row][column]);
    }
}

KERNEL fill(GLOBAL destination_t *destination, Dims destination_strides, Dims shape, i64 count, real value)
{
    const i64 index = group_id() * GROUP + thread_id();
    if (index < count) store(destination + offset_of(unravel(index, shape, AXES), destination_strides, AXES), value);
}
