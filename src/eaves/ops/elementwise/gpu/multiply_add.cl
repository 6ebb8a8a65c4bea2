// y = activation(x + bias) * factor + skip. Each array is (samples, rows, channels), with no gaps between its channels.
// An operand that is broadcast has strides of 0, and its repeated reads come from the cache.
//
// A block takes a tile of one sample. ACROSS neighbouring threads take neighbouring vectors of a row, and each thread
// takes ROUNDS batches of BATCH rows, which lie DOWN rows apart.

#include "../../common/activations.cl"

enum { SAMPLE, ROW, CHANNEL };

#define DOWN (BLOCK_SIZE / ACROSS)

// The thread's first element, in the tile at these coordinates.
INLINE Dims first_point(const Dims tile)
{
    Dims point = tile;
    point.at[ROW] = tile.at[ROW] * (ROUNDS * BATCH * DOWN) + thread_id() / ACROSS;
    point.at[CHANNEL] = (tile.at[CHANNEL] * ACROSS + thread_id() % ACROSS) * VEC;
    return point;
}

INLINE i64 offset_below(const Dims point, int step, const Dims strides)
{
    return point.at[SAMPLE] * strides.at[SAMPLE] + (point.at[ROW] + step * DOWN) * strides.at[ROW] + point.at[CHANNEL];
}

INLINE bool is_inside(const Dims point, int step, const Dims shape)
{
    return point.at[ROW] + step * DOWN < shape.at[ROW] && point.at[CHANNEL] < shape.at[CHANNEL];
}

// The address of the thread's vector in its row number `step`.
#define AT(array, step) (array + offset_below(point, step, array##_strides))

KERNEL multiply_add(GLOBAL const x_t *RESTRICT x, GLOBAL const bias_t *RESTRICT bias,
                    GLOBAL const factor_t *RESTRICT factor, GLOBAL const skip_t *RESTRICT skip, GLOBAL y_t *RESTRICT y,
                    Dims x_strides, Dims bias_strides, Dims factor_strides, Dims skip_strides, Dims y_strides,
                    Dims tiles, Dims shape, real slope)
{
    const Dims point = first_point(unravel(block_id(), tiles, 3));
    Raw xs[BATCH] = {{{0}}}, biases[BATCH] = {{{0}}}, factors[BATCH] = {{{0}}}, skips[BATCH] = {{{0}}};
    EACH(i, BATCH) if (is_inside(point, i, shape)) {
        xs[i] = fetch(AT(x, i));
        if (HAS_BIAS) biases[i] = fetch(AT(bias, i));
        if (HAS_FACTOR) factors[i] = fetch(AT(factor, i));
        if (HAS_SKIP) skips[i] = fetch(AT(skip, i));
    }
    EACH(i, BATCH) if (is_inside(point, i, shape)) {
        const Vec shift = unpack(bias, biases[i]), scale = unpack(factor, factors[i]), term = unpack(skip, skips[i]);
        Vec values = unpack(x, xs[i]);
        EACH_LANE(lane) {
            real value = activate(HAS_BIAS ? values.at[lane] + shift.at[lane] : values.at[lane], slope);
            if (HAS_FACTOR) value *= scale.at[lane];
            values.at[lane] = HAS_SKIP ? value + term.at[lane] : value;
        }
        store_vec(AT(y, i), values);
    }
}

INLINE Vec plus(Vec sums, const Vec terms)
{
    EACH_LANE(lane) sums.at[lane] += terms.at[lane];
    return sums;
}

// With SUMS_DBIAS, `dbias` has one row for each tile, which gets the sum over that tile's rows. So do the other two.
#define TAKE(gradient, NAME, step, terms)                                                         \
    if (SUMS_##NAME) gradient##_sums = plus(gradient##_sums, terms);                              \
    else if (HAS_##NAME) store_vec(AT(gradient, step), terms)

#define FINISH(gradient, NAME)                                                                    \
    if (SUMS_##NAME) {                                                                            \
        const Vec sums = column_reduce(SUM, gradient##_sums, ACROSS, scratch);                    \
        if (is_writer) store_vec(gradient + offset_below(own_row, 0, gradient##_strides), sums);  \
    }

KERNEL multiply_add_backward(GLOBAL const dy_t *RESTRICT dy, GLOBAL const x_t *RESTRICT x,
                             GLOBAL const bias_t *RESTRICT bias, GLOBAL const factor_t *RESTRICT factor,
                             GLOBAL dx_t *RESTRICT dx, GLOBAL dbias_t *RESTRICT dbias,
                             GLOBAL dfactor_t *RESTRICT dfactor, GLOBAL dskip_t *RESTRICT dskip, Dims dy_strides,
                             Dims x_strides, Dims bias_strides, Dims factor_strides, Dims dx_strides,
                             Dims dbias_strides, Dims dfactor_strides, Dims dskip_strides, Dims tiles, Dims shape,
                             real slope)
{
    SHARED real scratch[SUMS_DBIAS || SUMS_DFACTOR || SUMS_DSKIP ? BLOCK_SIZE * VEC : 1];
    const Dims tile = unravel(block_id(), tiles, 3), point = first_point(tile);
    Vec dbias_sums = splat(0), dfactor_sums = splat(0), dskip_sums = splat(0);
    for (int top = 0; top < ROUNDS * BATCH; top += BATCH) {
        Raw dys[BATCH] = {{{0}}}, xs[BATCH] = {{{0}}}, biases[BATCH] = {{{0}}}, factors[BATCH] = {{{0}}};
        EACH(i, BATCH) if (is_inside(point, top + i, shape)) {
            dys[i] = fetch(AT(dy, top + i));
            if (HAS_X) xs[i] = fetch(AT(x, top + i));
            if (HAS_BIAS) biases[i] = fetch(AT(bias, top + i));
            if (HAS_FACTOR) factors[i] = fetch(AT(factor, top + i));
        }
        EACH(i, BATCH) if (is_inside(point, top + i, shape)) {
            const Vec gradient = unpack(dy, dys[i]), scale = unpack(factor, factors[i]);
            const Vec z = HAS_BIAS ? plus(unpack(x, xs[i]), unpack(bias, biases[i])) : unpack(x, xs[i]);
            Vec dz, dscale;
            EACH_LANE(lane) {
                const real scaled = HAS_FACTOR ? gradient.at[lane] * scale.at[lane] : gradient.at[lane];
                dz.at[lane] = activate_backward(scaled, z.at[lane], slope);
                dscale.at[lane] = gradient.at[lane] * activate(z.at[lane], slope);
            }
            if (HAS_DX) store_vec(AT(dx, top + i), dz);
            TAKE(dbias, DBIAS, top + i, dz);
            TAKE(dfactor, DFACTOR, top + i, dscale);
            TAKE(dskip, DSKIP, top + i, gradient);
        }
    }
    const bool is_writer = thread_id() < ACROSS && point.at[CHANNEL] < shape.at[CHANNEL];
    Dims own_row = point;
    own_row.at[ROW] = tile.at[ROW];
    FINISH(dbias, DBIAS)
    FINISH(dfactor, DFACTOR)
    FINISH(dskip, DSKIP)
}
