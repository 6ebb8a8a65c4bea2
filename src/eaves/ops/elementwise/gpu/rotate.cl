// Rotary embedding, which pairs each channel of the first half of a row with its counterpart in the second half:
//
//     y_low = x_low * cos_low - x_high * sin_low        y_high = x_high * cos_high + x_low * sin_high
//
// The halves of a table are usually equal, but nothing promises that. Backward applies the transposed matrix to dy.
// A thread takes one vector of each half. The tables are broadcast by strides of 0.

KERNEL rotate(GLOBAL const x_t *RESTRICT x, GLOBAL const cosines_t *RESTRICT cosines,
              GLOBAL const sines_t *RESTRICT sines, GLOBAL y_t *RESTRICT y, Dims x_strides, Dims cosines_strides,
              Dims sines_strides, Dims y_strides, Dims work)
{
    Dims point = unravel(block_id() * BLOCK_SIZE + thread_id(), work, AXES);
    if (point.at[0] >= work.at[0]) return;
    point.at[AXES - 1] *= VEC;
    const i64 pairs = work.at[AXES - 1] * VEC;
    x += offset_of(point, x_strides, AXES), y += offset_of(point, y_strides, AXES);
    cosines += offset_of(point, cosines_strides, AXES), sines += offset_of(point, sines_strides, AXES);

    const Vec low = load_vec(x), high = load_vec(x + pairs);
    const Vec cos_low = load_vec(cosines), cos_high = load_vec(cosines + pairs);
    const Vec sin_low = load_vec(sines), sin_high = load_vec(sines + pairs);
    Vec new_low, new_high;
    EACH_LANE(lane) {
        const real high_to_low = IS_BACKWARD ? sin_high.at[lane] : -sin_low.at[lane];
        const real low_to_high = IS_BACKWARD ? -sin_low.at[lane] : sin_high.at[lane];
        new_low.at[lane] = fma(low.at[lane], cos_low.at[lane], high.at[lane] * high_to_low);
        new_high.at[lane] = fma(high.at[lane], cos_high.at[lane], low.at[lane] * low_to_high);
    }
    store_vec(y, new_low);
    store_vec(y + pairs, new_high);
}
