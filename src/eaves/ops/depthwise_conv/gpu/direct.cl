// The kernels for any window. A thread makes one element, and finds in the cache what overlapping windows share.

#include "points.cl"

// The thread's element in an image of these lengths, counted in memory order.
INLINE Point own_point(i64 planes, i64 rows, i64 columns, i64 channels)
{
    const i64 index = block_id() * BLOCK_SIZE + thread_id();
    const Dims last = {{0, planes, rows, columns, channels}}, first = {{0, channels, planes, rows, columns}};
    const Dims found = unravel(index, CHANNELS_LAST ? last : first, 5);
    const int plane = CHANNELS_LAST ? 1 : 2;
    const Point point = {found.at[0], found.at[plane], found.at[plane + 1], found.at[plane + 2],
                         found.at[CHANNELS_LAST ? 4 : 1]};
    return point;
}

KERNEL direct(GLOBAL const x_t *x, GLOBAL const real *table, GLOBAL const dy_t *dy, GLOBAL y_t *y, Strides x_strides,
              Strides dy_strides, Strides y_strides, Axis depth, Axis height, Axis width, i64 samples, i64 channels,
              real slope)
{
    const Point point = own_point(depth.result_length, height.result_length, width.result_length, channels);
    const Shape shape = {depth, height, width, samples, channels};
    wait_for_previous_kernel();
    if (point.sample >= samples) return;
    const real z = convolved(TYPE_OF(x), x, x_strides, table, shape, point);
    store(y + offset_at(point, y_strides), finish(z, GATES ? load(dy + offset_at(point, dy_strides)) : 0, slope));
}

KERNEL direct_backward(GLOBAL const dy_t *dy, GLOBAL const real *table, GLOBAL dx_t *dx, Strides dy_strides,
                       Strides dx_strides, Axis depth, Axis height, Axis width, i64 samples, i64 channels)
{
    const Point point = own_point(depth.length, height.length, width.length, channels);
    const Shape shape = {depth, height, width, samples, channels};
    wait_for_previous_kernel();
    if (point.sample >= samples) return;
    store(dx + offset_at(point, dx_strides), input_gradient(TYPE_OF(dy), dy, dy_strides, table, shape, point));
}

// `partials` is (taps + 1, outer, channels, inner). The outer threads share the rows, and the inner ones each row.
KERNEL direct_partials(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL real *partials, Strides x_strides,
                       Strides dy_strides, Axis depth, Axis height, Axis width, i64 samples, i64 channels, i64 outer,
                       i64 inner)
{
    // Blocks that run together take different taps of the same rows, which they then find in the cache.
    const i64 taps = depth.size * height.size * width.size;
    const Dims lengths = {{outer, taps + 1, channels, inner}};
    const Dims found = unravel(block_id() * BLOCK_SIZE + thread_id(), lengths, 4);
    const Share of_rows = {found.at[0], outer}, of_columns = {found.at[3], inner};
    const i64 tap = found.at[1], channel = found.at[2];
    const Shape shape = {depth, height, width, samples, channels};
    wait_for_previous_kernel();
    if (of_rows.index >= outer) return;
    partials[((tap * outer + of_rows.index) * channels + channel) * inner + of_columns.index] =
        tap_gradient(TYPE_OF(x), x, x_strides, TYPE_OF(dy), dy, dy_strides, shape, tap, channel, of_rows, of_columns);
}
