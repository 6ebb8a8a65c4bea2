// How the threads of a small window's kernel cover the array.
//
// A block's threads form a box over all the array's axes, and each block takes one tile. A thread holds a strip of ROWS
// vectors along STRIP_AXIS in registers. The window runs along the axes whose bits are set in WINDOWED. Where a tile
// does not span such an axis, the threads at its ends are a halo: they supply their neighbours and write nothing.

#define SIZE (BEFORE + 1 + AFTER)
#define HAS_WINDOW(axis) (WINDOWED >> (axis) & 1)
// Along these axes, the neighbours in a window belong to other threads.
#define EXCHANGES (WINDOWED & ~(1 << STRIP_AXIS))

// How far the window reaches along a strip.
#define UP (HAS_WINDOW(STRIP_AXIS) ? BEFORE : 0)
#define DOWN (HAS_WINDOW(STRIP_AXIS) ? AFTER : 0)

// Backward needs the scale of the rows round a thread's own too, and so x from twice as far.
#define SCALED_ABOVE (BACKWARD ? DOWN : 0)
#define SCALED_ROWS (ROWS + (BACKWARD ? UP + DOWN : 0))
#define LOADED_ABOVE (SCALED_ABOVE + UP)
#define LOADED_ROWS (SCALED_ROWS + UP + DOWN)

// geometry.py describes these fields, as those of `TileAxis`. The inverses are for `pop_digit`.
typedef struct {
    Dims tiles, tile_inverses, threads, thread_inverses, steps, halos;
} Tiling;

typedef struct {
    Dims first;             // The position of the thread's first element in the array.
    int thread[AXES];       // The position of the thread in its block.
    int block_shape[AXES];  // It is all zeros for a spare thread, which therefore has no neighbours.
    int spacing;            // The distance from one of the thread's rows to the next.
    int above, below;       // How far the array goes on from `first`, up to a cap. They are 0 for a thread outside it.
    int owned;              // As `below`, but 0 in the halo too.
} Coordinates;

// Take the last digit off a number below 2^31. `inverse` holds a multiplier and a shift that divide by `base`.
INLINE int pop_digit(uint *number, i64 base, i64 inverse)
{
    const uint rest = (u64)*number * (uint)inverse >> (uint)(inverse >> 32), digit = *number - rest * (uint)base;
    *number = rest;
    return digit;
}

INLINE Coordinates coordinates_of(const Dims shape, const Tiling tiling)
{
    Coordinates at;
    uint block = block_id(), thread = thread_id();
    bool is_inside = true, is_owner = true;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
        const uint tile = axis ? pop_digit(&block, tiling.tiles.at[axis], tiling.tile_inverses.at[axis]) : block;
        at.thread[axis] = axis ? pop_digit(&thread, tiling.threads.at[axis], tiling.thread_inverses.at[axis]) : thread;
        at.block_shape[axis] = tiling.threads.at[axis];
        const int past_halo = at.thread[axis] - (EXCHANGES >> axis & 1 ? (int)tiling.halos.at[axis] : 0);
        const int per_thread = axis == AXES - 1 ? VEC : axis == STRIP_AXIS && HAS_WINDOW(STRIP_AXIS) ? ROWS : 1;
        at.first.at[axis] = (i64)((u64)tile * (uint)(tiling.steps.at[axis] * per_thread)) + past_halo * per_thread;
        is_inside &= (u64)at.first.at[axis] < (u64)shape.at[axis];
        if (EXCHANGES >> axis & 1) is_owner &= (uint)past_halo < (uint)tiling.steps.at[axis];
    }
    // A block is rounded up to whole warps, so it may have spare threads beyond the box.
    const bool is_in_box = at.thread[0] < at.block_shape[0];
    EACH(axis, AXES) at.block_shape[axis] = is_in_box ? at.block_shape[axis] : 0;
    is_inside &= is_in_box;

    // Without a window to keep their rows together, threads take rows in turn, so that their loads are contiguous.
    at.spacing = HAS_WINDOW(STRIP_AXIS) ? 1 : tiling.threads.at[STRIP_AXIS];
    at.above = is_inside ? min_i64(at.first.at[STRIP_AXIS], LOADED_ABOVE) : 0;
    at.below = is_inside ? min_i64(shape.at[STRIP_AXIS] - at.first.at[STRIP_AXIS], LOADED_ROWS * BLOCK_SIZE) : 0;
    at.owned = is_owner ? at.below : 0;
    return at;
}

// Whether a row, counted from the thread's first, lies in the array.
INLINE bool has_row(const Coordinates at, const int row)
{
    return row < 0 ? -row <= at.above : row * at.spacing < at.below;
}

#define PITCH(p) (p##_strides.at[STRIP_AXIS] * at.spacing)
#define SEEK(p, row) ADVANCE(p, offset_of(at.first, p##_strides, AXES) + (row) * PITCH(p))
#define NEXT_ROW(p) ADVANCE(p, PITCH(p))
