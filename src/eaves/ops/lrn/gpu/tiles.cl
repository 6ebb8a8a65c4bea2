// LRN with a small window, forward or BACKWARD, in one kernel.
//
// Each thread loads its strip and the rows round it all at once, sums the windows, and writes the strip. tiling.cl says
// which strip that is.

#include "rows.cl"

// No pointer is RESTRICT, which would let the compiler put loads off until after the barrier.
KERNEL tiles(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, GLOBAL scale_t *scale, Dims x_strides,
             Dims dy_strides, Dims out_strides, Dims scale_strides, Dims shape, Dims tiles, Dims tile_inverses,
             Dims threads, Dims thread_inverses, Dims steps, Dims halos, real weight, real k, real beta_high,
             real beta_low, real negative_sign)
{
    SHARED real shared[EXCHANGES ? SLOT(SCALED_ROWS, 0) : 1];
    const Formula formula = {weight, k, beta_high, beta_low, negative_sign};
    const Tiling tiling = {tiles, tile_inverses, threads, thread_inverses, steps, halos};
    const Coordinates at = coordinates_of(shape, tiling);

    Raw raw_xs[LOADED_ROWS] = {{{0}}}, raw_dys[SCALED_ROWS] = {{{0}}};
    SEEK(x, -LOADED_ABOVE);
    EACH(row, LOADED_ROWS) {
        if (has_row(at, row - LOADED_ABOVE)) raw_xs[row] = fetch(x);
        NEXT_ROW(x);
    }
    if (BACKWARD) {
        SEEK(dy, -SCALED_ABOVE);
        EACH(row, SCALED_ROWS) {
            if (has_row(at, row - SCALED_ABOVE)) raw_dys[row] = fetch(dy);
            NEXT_ROW(dy);
        }
    }
#if ARCH
    // A barrier and a way out keep the compiler from starting on the arithmetic until all the loads are under way.
    sync_block();
    if (EXCHANGES ? shape.at[0] == 0 : at.below == 0) return;
#endif

    Vec xs[LOADED_ROWS], sums[LOADED_ROWS], directs[SCALED_ROWS];
    EACH(row, LOADED_ROWS) {
        xs[row] = unpack(x, raw_xs[row]);
        EACH_LANE(lane) sums[row].at[lane] = xs[row].at[lane] * xs[row].at[lane];
    }
    sum_windows(sums, SCALED_ROWS, BEFORE, at, shared);

    if (BACKWARD) {
        EACH(row, SCALED_ROWS) {
            directs[row] = unpack(dy, raw_dys[row]);
            split_gradient(formula, xs[UP + row], sums[row], has_row(at, row - SCALED_ABOVE),
                           directs + row, sums + row);
        }
        sum_windows(sums, ROWS, AFTER, at, shared);
    }

    SEEK(out, 0);
    if (KEEPS_SCALE) SEEK(scale, 0);
    EACH(row, ROWS) {
        const bool writes = row * at.spacing < at.owned;
        write_row(formula, xs[LOADED_ABOVE + row], sums[row], directs[SCALED_ABOVE + row], writes, out, scale);
        NEXT_ROW(out);
        if (KEEPS_SCALE) NEXT_ROW(scale);
    }
}
