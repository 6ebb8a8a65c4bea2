// How blocks and threads divide a (samples, channels, positions) tensor. tiling.py chooses the numbers.
//
// The channels of all samples are numbered in a row, and cut into tiles. A tile is several whole groups, or an equal
// share of one. Its positions are cut into parts, and a block takes one part of one tile. The block's threads form a
// grid, `across` by `down`. Each stays in its column, and so with its channels, and steps down by `down` rows.
//
// PLANES: a column is one channel, and a row is one vector of its positions. With RAGGED a plane need not start or end
// on a vector's boundary: the aligned vectors that cover it are read, and only its own lanes count.
// Otherwise a column is one vector of channels, and a row is one position. Where a sample's channels do not fill whole
// vectors, a row is `folds` positions side by side, and a tile is one sample.

// The channels that one thread has.
#define OWN (PLANES ? 1 : VEC)

// The kernels' arguments. tiling.py describes their fields.
typedef struct {
    i64 samples, channels, positions, group_channels;
} Shape;

typedef struct {
    i64 channels, folds, down, parts, steps, cached_steps, neighbours, pieces;
} Division;

typedef struct {
    i64 sample, channel, position;
} Strides;

// A block's share of the work.
typedef struct {
    Index first_channel, part, parts;
    int channels, folds, across, down;
    int cached_steps;  // The second pass finds this many of each thread's vectors in shared memory.
} Tile;

// A thread's share of its tile.
typedef struct {
    int column, row;
    Index sample, sample_column, first_row;
    int steps;
    int lead;         // RAGGED: how far the plane starts past a vector's boundary.
    int first, stop;  // RAGGED: the plane's bounds, in lanes from the start of the thread's first vector.
} Coordinates;

// Between the passes, each of a tile's first threads looks after one channel.
typedef struct {
    bool exists;
    Index index, in_sample, group;  // `index` and `group` count through all samples.
} Channel;

INLINE Tile tile_of_block(const Division division)
{
    // APPLY runs backwards, to find what REDUCE read last still in L2. Where all of REDUCE's blocks ran at once, that
    // is the end of each of its parts: APPLY then cuts those into `pieces`, and takes all the last ones first.
    const uint order = PHASE == APPLY ? block_count() - 1 - block_id() : block_id();
    const uint pieces = PHASE == APPLY ? division.pieces : 1, blocks_of_piece = (uint)block_count() / pieces;
    const uint block = order % blocks_of_piece, piece = order / blocks_of_piece;
    // Tiles that interleave in memory are neighbours: the same part of each is read at the same time.
    const uint neighbours = division.neighbours, long_parts = (uint)division.parts / pieces, run = block / neighbours;
    Tile tile;
    tile.channels = division.channels, tile.folds = division.folds;
    tile.first_channel = (Index)(run / long_parts * neighbours + block % neighbours) * tile.channels;
    tile.part = run % long_parts * pieces + piece, tile.parts = division.parts;
    tile.across = tile.channels * tile.folds / OWN, tile.down = division.down;
    tile.cached_steps = PHASE == BOTH ? division.cached_steps : 0;
    return tile;
}

INLINE Coordinates coordinates_of_thread(const Tile tile, const Division division, const Shape shape)
{
    const uint thread = thread_id(), fastest = PLANES ? tile.down : tile.across;
    Coordinates at = {PLANES ? thread / fastest : thread % fastest, PLANES ? thread % fastest : thread / fastest};
    const Index column = tile.first_channel * tile.folds + at.column * OWN;
    const Index width = (Index)shape.channels * tile.folds, positions = shape.positions;
    const int part_rows = (int)division.steps * tile.down;
    at.sample = column / width, at.sample_column = column % width;
    at.first_row = tile.part * part_rows + at.row;

    if (RAGGED) {
        at.lead = (uint)column * (uint)positions % VEC;
        at.first = at.first_row == 0 ? at.lead : 0;
        at.stop = min(at.lead + positions - at.first_row * VEC, (Index)part_rows * VEC);
    }
    // `folds` is a power of two.
    const Index rows = PLANES ? (at.lead + positions + VEC - 1) / VEC : positions >> popcount(tile.folds - 1);
    const bool has_work = at.column < tile.across && at.row < tile.down && at.sample < shape.samples;
    if (has_work && at.first_row < rows)
        at.steps = ((uint)min(rows - at.first_row, (Index)part_rows) + tile.down - 1) / tile.down;
    return at;
}

INLINE Channel channel_of_thread(const Tile tile, const Shape shape)
{
    const Index index = tile.first_channel + thread_id(), sample_channels = shape.channels;
    const bool exists = thread_id() < tile.channels && index < (Index)shape.samples * sample_channels;
    const Channel channel = {exists, index, index % sample_channels, index / (Index)shape.group_channels};
    return channel;
}

// Where a thread's vectors lie in one tensor, in elements.
typedef struct {
    i64 start, step;
} Offsets;

INLINE Offsets offsets_in(const Strides strides, const Tile tile, const Coordinates at)
{
    const i64 row_stride = PLANES ? VEC : strides.position * tile.folds;
    const i64 column = PLANES ? at.sample_column * strides.channel - at.lead : at.sample_column;
    const Offsets offsets = {at.sample * strides.sample + column + at.first_row * row_stride,
                             tile.down * row_stride};
    return offsets;
}

INLINE i64 offset_at(const Offsets offsets, int step) { return offsets.start + step * offsets.step; }

// APPLY reads each vector for the last time.
#define fetch_at(p, offsets, step) \
    (PHASE == APPLY ? fetch_last(p + offset_at(offsets, step)) : fetch(p + offset_at(offsets, step)))

// A fused launch has few blocks in their first pass at a time, so each keeps this many more steps on their way to L2.
#define AHEAD 8

// Call this once the `items` steps from `first` are being loaded.
#define prefetch_ahead(p, offsets, at, first, items)                                                         \
    if (PHASE == BOTH)                                                                                       \
        for (int step = first + (first ? AHEAD : items); step < min(first + items + AHEAD, at.steps); step++) \
            prefetch_to_l2(p + offset_at(offsets, step))

// The lanes [first, stop) of one step's vector belong to the thread's channels.
typedef struct {
    int first, stop;
} Lanes;

INLINE Lanes lanes_at(const Tile tile, const Coordinates at, int step)
{
    Lanes lanes = {0, VEC};
    if (RAGGED) lanes.first = step == 0 ? at.first : 0, lanes.stop = min(at.stop - step * tile.down * VEC, VEC);
    return lanes;
}

INLINE uint bits_of(const Lanes lanes) { return lane_bits(lanes.first, lanes.stop); }

#define store_lanes(p, lanes, vec) \
    write_own_lanes(TYPE_OF(p), p, pack(p, vec), (lanes).first, (lanes).stop, PHASE == APPLY ? STREAMING : UNSPLIT)

// The offset of a step's vector in a shared-memory cache.
INLINE int cache_offset(int step) { return (step * BLOCK_SIZE + thread_id()) * VEC; }

// The second pass takes ITEMS steps at a time, from the last to the first: what was read last is still in L2.
// Off NVIDIA all of a block's threads start at the same one, since PoCL 3 runs them for the same number of turns.
INLINE int last_batch(const Coordinates at, const Division division, const int items)
{
    return max((ARCH ? at.steps : (int)division.steps) - 1, 0) / items * items;
}
