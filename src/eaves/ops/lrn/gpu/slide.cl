// LRN in one kernel, forward or BACKWARD, where the halo of a strip in tiles.cl would outweigh the strip.
//
// A thread slides down a long strip, ROWS rows at a step, and carries in registers what its next windows share with the
// last. So it reads each row once. The results lag behind the loads by the window's reach, or in backward by two.

// Round a barrier in a loop, PoCL 7 can give all threads one copy of a private array. Unrolled code has no arrays.
#undef UNROLL
#define UNROLL _Pragma("unroll")

#include "rows.cl"

#define LEAD (BACKWARD ? SIZE - 1 : BEFORE)
#define LAG (BACKWARD ? SIZE - 1 : AFTER)

// A queue holds `kept` rows of earlier steps, and then the ROWS of this one.
#define SHIFT(queue, kept) EACH(row, kept) queue[row] = queue[row + ROWS]

// Loads the next ROWS rows of `p`, of which the first is `first`. Those outside [0, stop) are zeros.
#define FETCH_ROWS(raws, p, first, stop)                             \
    EACH(row, ROWS) {                                                \
        const Raw zeros = {{0}};                                     \
        raws[row] = (uint)((first) + row) < (stop) ? fetch(p) : zeros; \
        NEXT_ROW(p);                                                 \
    }

// Sums the newest rows of a queue across the threads, unless all are zeros, and then gives the sums that they complete.
INLINE void slide_windows(Vec *sums, Vec *queue, const int before, bool are_zeros, const Coordinates at,
                          LOCAL real *shared)
{
    // PoCL miscompiles a barrier under a condition in a loop.
    if (!(ARCH && are_zeros)) sum_across(queue + SIZE - 1, ROWS, before, at, shared);
    EACH(row, SIZE - 1 + ROWS) sums[row] = queue[row];
    sum_down_rows(sums, ROWS);
    SHIFT(queue, SIZE - 1);
}

KERNEL slide(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, GLOBAL scale_t *scale, Dims x_strides,
             Dims dy_strides, Dims out_strides, Dims scale_strides, Dims shape, Dims tiles, Dims tile_inverses,
             Dims threads, Dims thread_inverses, Dims steps, Dims halos, real weight, real k, real beta_high,
             real beta_low, real negative_sign)
{
    SHARED real shared[EXCHANGES ? SLOT(ROWS, 0) : 1];
    const Formula formula = {weight, k, beta_high, beta_low, negative_sign};
    const Tiling tiling = {tiles, tile_inverses, threads, thread_inverses, steps, halos};
    const Coordinates at = coordinates_of(shape, tiling);

    // Rows count from the first that the block reads. All its threads take the same steps, for the barriers' sake.
    const int rows = steps.at[STRIP_AXIS] * ROWS, first = min_i64(at.first.at[STRIP_AXIS], LEAD);
    const int length = first + min_i64(shape.at[STRIP_AXIS] - at.first.at[STRIP_AXIS], rows + LAG);
    const int stop = min(first + rows, length);
    const uint readable = at.below ? length : 0, owned = at.owned ? stop - first : 0;
    SEEK(x, -first), SEEK(out, -first - LAG);
    if (BACKWARD) SEEK(dy, -first - AFTER);
    if (KEEPS_SCALE) SEEK(scale, -first - LAG);

    Raw xs[LAG + ROWS] = {{{0}}}, next_xs[ROWS], next_dys[ROWS];
    Vec squares[SIZE - 1 + ROWS] = {{{0}}}, terms[SIZE - 1 + ROWS] = {{{0}}}, directs[BEFORE + ROWS] = {{{0}}};
    FETCH_ROWS(next_xs, x, 0, readable);
    if (BACKWARD) FETCH_ROWS(next_dys, dy, -AFTER, readable);

    ROLLED for (int loaded = 0; loaded < stop + LAG; loaded += ROWS) {
        const int scaled = loaded - AFTER, written = loaded - LAG;
        EACH(row, ROWS) {
            const Vec values = unpack(x, next_xs[row]);
            xs[LAG + row] = next_xs[row];
            EACH_LANE(lane) squares[SIZE - 1 + row].at[lane] = values.at[lane] * values.at[lane];
            if (BACKWARD) directs[BEFORE + row] = unpack(dy, next_dys[row]);
        }
        FETCH_ROWS(next_xs, x, loaded + ROWS, readable);
        if (BACKWARD) FETCH_ROWS(next_dys, dy, scaled + ROWS, readable);

        Vec sums[SIZE - 1 + ROWS];
        slide_windows(sums, squares, BEFORE, loaded >= length, at, shared);
        if (BACKWARD) {
            EACH(row, ROWS)
                split_gradient(formula, unpack(x, xs[BEFORE + row]), sums[row], (uint)(scaled + row) < readable,
                               directs + BEFORE + row, terms + SIZE - 1 + row);
            slide_windows(sums, terms, AFTER, scaled + ROWS <= 0 || scaled >= length, at, shared);
        }
        EACH(row, ROWS) {
            const bool writes = (uint)(written + row - first) < owned;
            write_row(formula, unpack(x, xs[row]), sums[row], directs[row], writes, out, scale);
            NEXT_ROW(out);
            if (KEEPS_SCALE) NEXT_ROW(scale);
        }
        SHIFT(xs, LAG);
        SHIFT(directs, BEFORE);
    }
}
