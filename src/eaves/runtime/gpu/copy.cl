// Strided copies and fills over AXES axes. Equal types are moved bit for bit, and others are converted.

INLINE Raw converted(const int to, const int from, const Raw raw)
{
    return to == from ? raw : pack_as(to, unpack_as(from, raw));
}

// Each block copies ITEMS * BLOCK_SIZE neighbouring vectors. The last axis of `shape` counts vectors.
KERNEL copy(GLOBAL destination_t *RESTRICT destination, GLOBAL const source_t *RESTRICT source,
            Dims destination_strides, Dims source_strides, Dims shape)
{
    Raw held[ITEMS];
    i64 offsets[ITEMS];
    bool is_inside[ITEMS];
    EACH(item, ITEMS) {
        Dims position = unravel((block_id() * ITEMS + item) * BLOCK_SIZE + thread_id(), shape, AXES);
        is_inside[item] = position.at[0] < shape.at[0];
        position.at[AXES - 1] *= VEC;
        offsets[item] = offset_of(position, destination_strides, AXES);
        if (is_inside[item]) held[item] = fetch(source + offset_of(position, source_strides, AXES));
    }
    EACH(item, ITEMS) if (is_inside[item])
        put(destination + offsets[item], converted(TYPE_OF(destination), TYPE_OF(source), held[item]));
}

// The source runs fastest along the last axis but one, and the destination along the last. Each block transposes one
// tile through shared memory, so that both its loads and its stores are coalesced vectors.
#define ACROSS (TILE / VEC)
#define STEPS (TILE * ACROSS / BLOCK_SIZE)

KERNEL copy_tiles(GLOBAL destination_t *RESTRICT destination, GLOBAL const source_t *RESTRICT source,
                  Dims destination_strides, Dims source_strides, Dims shape)
{
    // The padding moves each column to the next bank.
    SHARED source_t columns[TILE][TILE + (sizeof(source_t) == 2 ? 2 : 1)];
    const int row_axis = AXES - 2, column_axis = AXES - 1;
    Dims tiles = shape;
    tiles.at[row_axis] = (shape.at[row_axis] + TILE - 1) / TILE;
    tiles.at[column_axis] = (shape.at[column_axis] + TILE - 1) / TILE;
    Dims corner = unravel(block_id(), tiles, AXES);
    corner.at[row_axis] *= TILE, corner.at[column_axis] *= TILE;
    source += offset_of(corner, source_strides, AXES);
    destination += offset_of(corner, destination_strides, AXES);
    const int height = min_i64(shape.at[row_axis] - corner.at[row_axis], TILE);
    const int width = min_i64(shape.at[column_axis] - corner.at[column_axis], TILE);
    const int fast = thread_id() % ACROSS * VEC, slow = thread_id() / ACROSS;

    Raw held[STEPS] = {{{0}}};
    EACH(step, STEPS) {
        const int row = fast, column = slow + step * (BLOCK_SIZE / ACROSS);
        if (row < height && column < width)
            held[step] = fetch(source + row * source_strides.at[row_axis] + column * source_strides.at[column_axis]);
    }
    EACH(step, STEPS) EACH_LANE(lane)
        columns[slow + step * (BLOCK_SIZE / ACROSS)][fast + lane].bits = bits_at(TYPE_OF(source), held[step], lane);
    sync_block();
    EACH(step, STEPS) {
        const int row = slow + step * (BLOCK_SIZE / ACROSS), column = fast;
        Raw raw = {{0}};
        EACH_LANE(lane) insert_bits(TYPE_OF(source), &raw, lane, columns[column + lane][row].bits);
        if (row < height && column < width)
            put(destination + row * destination_strides.at[row_axis] + column * destination_strides.at[column_axis],
                converted(TYPE_OF(destination), TYPE_OF(source), raw));
    }
}

// Each thread writes one element.
KERNEL fill(GLOBAL destination_t *destination, Dims destination_strides, Dims shape, i64 count, real value)
{
    const i64 index = block_id() * BLOCK_SIZE + thread_id();
    if (index < count) store(destination + offset_of(unravel(index, shape, AXES), destination_strides, AXES), value);
}
