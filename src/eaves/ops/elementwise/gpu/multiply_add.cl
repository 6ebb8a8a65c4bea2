// y = activation(x + bias) * factor + skip. Each array is (samples, rows, channels), with no gaps between its channels.
// An operand that is the same in all rows has a row stride of 0, and the flag REPEATS_NAME. A thread loads it once.
//
// A block takes a tile of one sample. ACROSS neighbouring threads take neighbouring vectors of a row, and each thread
// takes ROUNDS batches of BATCH rows, which lie DOWN rows apart.

#include "../../common/activations.cl"

enum { SAMPLE, ROW, CHANNEL };

#define DOWN (BLOCK_SIZE / ACROSS)
#define STEPS (ROUNDS * BATCH)

// The thread's first element, in the tile at these coordinates.
INLINE Dims first_point(const Dims tile)
{
    Dims point = tile;
    point.at[ROW] = tile.at[ROW] * (STEPS * DOWN) + thread_id() / ACROSS;
    point.at[CHANNEL] = (tile.at[CHANNEL] * ACROSS + thread_id() % ACROSS) * VEC;
    return point;
}

// How many of the thread's rows lie inside the array.
INLINE int steps_from(const Dims point, const Dims shape)
{
    const int rows = clamp_i64(shape.at[ROW] - point.at[ROW], 0, STEPS * DOWN);
    return point.at[CHANNEL] < shape.at[CHANNEL] ? (rows + DOWN - 1) / DOWN : 0;
}

#define GO_TO(array, point) array += offset_of(point, array##_strides, 2) + (point).at[CHANNEL]
#define BELOW(array, rows) (array + (rows) * DOWN * array##_strides.at[ROW])
#define EACH_ROW_OF_BATCH(i) EACH(i, BATCH) if (done + i < steps)

// These three declare, load and give the vectors of one operand. The next batch is brought into L2 meanwhile.
#define OPEN(array, NAME)                                                                         \
    GO_TO(array, point);                                                                          \
    const Vec array##_repeated = REPEATS_##NAME && steps ? load_vec(array) : splat(0)

#define FETCH(array, NAME)                                                                        \
    Raw array##_batch[BATCH] = {{{0}}};                                                           \
    if (HAS_##NAME && !REPEATS_##NAME) {                                                          \
        EACH_ROW_OF_BATCH(i) array##_batch[i] = fetch(BELOW(array, i));                           \
        array = BELOW(array, BATCH);                                                              \
        if (ROUNDS > 1) EACH(i, BATCH) if (done + BATCH + i < steps) prefetch_to_l2(BELOW(array, i)); \
    }

#define VALUES(array, NAME, i) (REPEATS_##NAME ? array##_repeated : unpack(array, array##_batch[i]))

INLINE Vec plus(Vec sums, const Vec terms)
{
    EACH_LANE(lane) sums.at[lane] += terms.at[lane];
    return sums;
}

KERNEL multiply_add(GLOBAL const x_t *RESTRICT x, GLOBAL const bias_t *RESTRICT bias,
                    GLOBAL const factor_t *RESTRICT factor, GLOBAL const skip_t *RESTRICT skip, GLOBAL y_t *RESTRICT y,
                    Dims x_strides, Dims bias_strides, Dims factor_strides, Dims skip_strides, Dims y_strides,
                    Dims tiles, Dims shape, real slope)
{
    const Dims point = first_point(unravel(block_id(), tiles, 3));
    const int steps = steps_from(point, shape);
    OPEN(x, X); OPEN(bias, BIAS); OPEN(factor, FACTOR); OPEN(skip, SKIP);
    GO_TO(y, point);
    ROLLED for (int done = 0; done < steps; done += BATCH, y = BELOW(y, BATCH)) {
        FETCH(x, X) FETCH(bias, BIAS) FETCH(factor, FACTOR) FETCH(skip, SKIP)
        EACH_ROW_OF_BATCH(i) {
            const Vec scale = VALUES(factor, FACTOR, i), term = VALUES(skip, SKIP, i);
            Vec values = HAS_BIAS ? plus(VALUES(x, X, i), VALUES(bias, BIAS, i)) : VALUES(x, X, i);
            EACH_LANE(lane) {
                real value = activate(values.at[lane], slope);
                if (HAS_FACTOR) value *= scale.at[lane];
                values.at[lane] = HAS_SKIP ? value + term.at[lane] : value;
            }
            store_vec(BELOW(y, i), values);
        }
    }
}

// A gradient that REPEATS is a sum. Its array has one row for each tile, which gets the sum over that tile's rows.
#define OPEN_GRADIENT(gradient, NAME)                                                             \
    Vec gradient##_sums = splat(0);                                                               \
    GO_TO(gradient, REPEATS_##NAME ? own_row : point)

#define TAKE(gradient, NAME, terms)                                                               \
    if (REPEATS_##NAME) gradient##_sums = plus(gradient##_sums, terms);                           \
    else if (HAS_##NAME) store_vec(BELOW(gradient, done + i), terms)

#define FINISH(gradient, NAME)                                                                    \
    if (REPEATS_##NAME) {                                                                         \
        const Vec sums = column_reduce(SUM, gradient##_sums, ACROSS, scratch);                    \
        if (thread_id() < ACROSS && steps) store_vec(gradient, sums);                             \
    }

KERNEL multiply_add_backward(GLOBAL const dy_t *RESTRICT dy, GLOBAL const x_t *RESTRICT x,
                             GLOBAL const bias_t *RESTRICT bias, GLOBAL const factor_t *RESTRICT factor,
                             GLOBAL dx_t *RESTRICT dx, GLOBAL dbias_t *RESTRICT dbias,
                             GLOBAL dfactor_t *RESTRICT dfactor, GLOBAL dskip_t *RESTRICT dskip, Dims dy_strides,
                             Dims x_strides, Dims bias_strides, Dims factor_strides, Dims dx_strides,
                             Dims dbias_strides, Dims dfactor_strides, Dims dskip_strides, Dims tiles, Dims shape,
                             real slope)
{
    SHARED real scratch[REPEATS_DBIAS || REPEATS_DFACTOR || REPEATS_DSKIP ? BLOCK_SIZE * VEC : 1];
    const Dims tile = unravel(block_id(), tiles, 3), point = first_point(tile);
    const int steps = steps_from(point, shape);
    Dims own_row = point;
    own_row.at[ROW] = tile.at[ROW];
    OPEN(dy, DY); OPEN(x, X); OPEN(bias, BIAS); OPEN(factor, FACTOR);
    GO_TO(dx, point);
    OPEN_GRADIENT(dbias, DBIAS); OPEN_GRADIENT(dfactor, DFACTOR); OPEN_GRADIENT(dskip, DSKIP);
    ROLLED for (int done = 0; done < steps; done += BATCH, dx = BELOW(dx, BATCH)) {
        FETCH(dy, DY) FETCH(x, X) FETCH(bias, BIAS) FETCH(factor, FACTOR)
        EACH_ROW_OF_BATCH(i) {
            const Vec gradient = VALUES(dy, DY, i), scale = VALUES(factor, FACTOR, i);
            const Vec z = HAS_BIAS ? plus(VALUES(x, X, i), VALUES(bias, BIAS, i)) : VALUES(x, X, i);
            Vec dz, dscale;
            EACH_LANE(lane) {
                const real scaled = HAS_FACTOR ? gradient.at[lane] * scale.at[lane] : gradient.at[lane];
                dz.at[lane] = activate_backward(scaled, z.at[lane], slope);
                dscale.at[lane] = gradient.at[lane] * activate(z.at[lane], slope);
            }
            if (HAS_DX) store_vec(BELOW(dx, i), dz);
            TAKE(dbias, DBIAS, dz);
            TAKE(dfactor, DFACTOR, dscale);
            TAKE(dskip, DSKIP, gradient);
        }
    }
    FINISH(dbias, DBIAS)
    FINISH(dfactor, DFACTOR)
    FINISH(dskip, DSKIP)
}
