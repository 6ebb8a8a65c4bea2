// What tiles.cl and slide.cl do with one row of a strip, once they have the sums over its windows.

#include "formula.cl"
#include "tiling.cl"
#include "window_sums.cl"

// Backward's first half. `direct` comes in as dy.
INLINE void split_gradient(const Formula formula, const Vec x, const Vec squares, bool exists, Vec *direct, Vec *term)
{
    EACH_LANE(lane) {
        const Power power = power_of(formula, scale_of(formula, squares.at[lane]));
        direct->at[lane] *= power.value;
        // Outside the array the scale may be zero or NaN, and PoCL 7 loses the zeros that slide.cl's x starts with.
        term->at[lane] = exists ? term_of(x.at[lane], direct->at[lane], power) : 0;
    }
}

// `sums` are those of the squares in forward, and of the terms in backward.
INLINE void write_row(const Formula formula, const Vec x, const Vec sums, const Vec direct, bool writes,
                      GLOBAL out_t *out, GLOBAL scale_t *scale)
{
    Vec results, scales;
    EACH_LANE(lane) {
        scales.at[lane] = scale_of(formula, sums.at[lane]);
        results.at[lane] = BACKWARD ? gradient_of(formula, x.at[lane], direct.at[lane], sums.at[lane])
                                    : x.at[lane] * power_of(formula, scales.at[lane]).value;
    }
    const Raw packed = pack(out, results);
    if (writes) put(out, packed);
    if (writes && KEEPS_SCALE) store_vec(scale, scales);
}
