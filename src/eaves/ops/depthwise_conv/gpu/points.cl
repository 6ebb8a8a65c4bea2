// The definition, one result at a time: for any window, and without a product with padding.
//
// `table` is (taps + 1, channels): the window row by row, and then the bias. See table.cl.

// Only the forward kernels have these constants.
#ifndef ACTIVATION
#define ACTIVATION identity
#define GATES 0
#endif

#include "../../common/activations.cl"

// problem.py explains these fields.
typedef struct {
    i64 length, result_length, size, stride, padding, dilation;
} Axis;

typedef struct {
    i64 sample, plane, row, column, channel;
} Strides;

typedef Strides Point;

// A launch can pass only flat structs, so each kernel puts this together.
typedef struct {
    Axis depth, height, width;
    i64 samples, channels;
} Shape;

INLINE i64 offset_at(const Point point, const Strides strides)
{
    return point.sample * strides.sample + point.plane * strides.plane + point.row * strides.row +
           point.column * strides.column + point.channel * strides.channel;
}

// A sum that keeps what its additions round away.
typedef struct {
    real rounded, lost;
} Sum;

INLINE void add(Sum *sum, real term)
{
    const real total = sum->rounded + term, taken = total - sum->rounded;
    sum->lost += (sum->rounded - (total - taken)) + (term - taken);
    sum->rounded = total;
}

// An infinite term makes `lost` NaN.
INLINE real total_of(const Sum sum) { return sum.lost == sum.lost ? sum.rounded + sum.lost : sum.rounded; }

// So many terms are added plainly before they join a `Sum`.
#define PLAIN_TERMS 64

typedef struct {
    i64 first, stop;
} Range;

// The indices below `count` for which `origin + index * step` lies in [0, length).
INLINE Range inside(i64 origin, i64 step, i64 count, i64 length)
{
    Range range = {0, count};
    if (origin < 0) range.first = (u64)(step - 1 - origin) / (u64)step;
    if (origin + (count - 1) * step >= length) range.stop = (u64)max_i64(length - origin + step - 1, 0) / (u64)step;
    return range;
}

#define EACH_IN(index, range) ROLLED for (i64 index = (range).first; index < (range).stop; index++)

INLINE i64 source_of(const Axis axis, i64 result, i64 tap)
{
    return result * axis.stride + tap * axis.dilation - axis.padding;
}

INLINE Range taps_of(const Axis axis, i64 result)
{
    return inside(source_of(axis, result, 0), axis.dilation, axis.size, axis.length);
}

INLINE real read_at(const int type, GLOBAL const void *image, i64 offset)
{
    if (BYTES_OF(type) == 2) return from_bits(type, ((GLOBAL const ushort *)image)[offset]);
    if (BYTES_OF(type) == 4) return from_bits(type, ((GLOBAL const uint *)image)[offset]);
    return from_bits(type, ((GLOBAL const u64 *)image)[offset]);
}

// The result at a point, before the activation.
INLINE real convolved(const int type, GLOBAL const void *x, const Strides strides, GLOBAL const real *table,
                      const Shape shape, const Point point)
{
    const Range planes = taps_of(shape.depth, point.plane), rows = taps_of(shape.height, point.row);
    const Range columns = taps_of(shape.width, point.column);
    table += point.channel;
    Sum sum = {table[shape.depth.size * shape.height.size * shape.width.size * shape.channels], 0};
    EACH_IN(plane, planes) EACH_IN(row, rows) {
        const Point first = {point.sample, source_of(shape.depth, point.plane, plane),
                             source_of(shape.height, point.row, row),
                             source_of(shape.width, point.column, columns.first), point.channel};
        i64 source = offset_at(first, strides);
        i64 tap = ((plane * shape.height.size + row) * shape.width.size + columns.first) * shape.channels;
        ROLLED for (i64 left = columns.stop - columns.first; left > 0; left -= PLAIN_TERMS) {
            real terms = 0;
            for (int count = min_i64(left, PLAIN_TERMS); count > 0; count--) {
                terms = fma(table[tap], read_at(type, x, source), terms);
                tap += shape.channels, source += shape.width.dilation * strides.column;
            }
            add(&sum, terms);
        }
    }
    return total_of(sum);
}

// With GATES, a forward kernel writes the gradient before the activation, for which backward has to make `z` again.
INLINE real finish(real z, real dy, real slope) { return GATES ? activate_backward(dy, z, slope) : activate(z, slope); }

// The taps that may have read an input. With a stride, only some of them did: see `reader_of`.
INLINE Range readers_of(const Axis axis, i64 source)
{
    const i64 last = (axis.result_length - 1) * axis.stride;
    return inside(last - source - axis.padding, axis.dilation, axis.size, last + 1);
}

// The result for which a tap reads an input, or a negative number if there is none.
INLINE i64 reader_of(const Axis axis, i64 source, i64 tap)
{
    const i64 origin = source + axis.padding - tap * axis.dilation;
    if (axis.stride == 1 || origin < 0) return origin;
    const i64 result = (u64)origin / (u64)axis.stride;
    return result * axis.stride == origin ? result : -1;
}

INLINE real input_gradient(const int type, GLOBAL const void *dy, const Strides strides, GLOBAL const real *table,
                           const Shape shape, const Point point)
{
    const Range planes = readers_of(shape.depth, point.plane), rows = readers_of(shape.height, point.row);
    const Range columns = readers_of(shape.width, point.column);
    Sum sum = {0, 0};
    Point reader = point;
    EACH_IN(plane, planes) EACH_IN(row, rows) {
        reader.plane = reader_of(shape.depth, point.plane, plane), reader.row = reader_of(shape.height, point.row, row);
        if (reader.plane < 0 || reader.row < 0) continue;
        const i64 first_tap = (plane * shape.height.size + row) * shape.width.size;
        EACH_IN(column, columns) {
            reader.column = reader_of(shape.width, point.column, column);
            if (reader.column < 0) continue;
            const real weight = table[(first_tap + column) * shape.channels + point.channel];
            add(&sum, weight * read_at(type, dy, offset_at(reader, strides)));
        }
    }
    return total_of(sum);
}

// One of `count` threads that take indices in turn.
typedef struct {
    i64 index, count;
} Share;

// One thread's part of the gradient of a tap. The tap after the last is the bias.
INLINE real tap_gradient(const int x_type, GLOBAL const void *x, const Strides x_strides, const int dy_type,
                         GLOBAL const void *dy, const Strides dy_strides, const Shape shape, i64 tap, i64 channel,
                         const Share of_rows, const Share of_columns)
{
    const Axis depth = shape.depth, height = shape.height, width = shape.width;
    const i64 tap_column = tap % width.size, tap_row = tap / width.size % height.size;
    const i64 tap_plane = tap / width.size / height.size;
    const bool is_bias = tap_plane == depth.size;
    Range columns = {0, width.result_length};
    if (!is_bias) columns = inside(source_of(width, 0, tap_column), width.stride, width.result_length, width.length);

    Sum sum = {0, 0};
    const i64 rows = shape.samples * depth.result_length * height.result_length;
    // No later term can change a NaN.
    ROLLED for (i64 row = of_rows.index; row < rows && sum.rounded == sum.rounded; row += of_rows.count) {
        const i64 plane = (u64)row / (u64)height.result_length, sample = (u64)plane / (u64)depth.result_length;
        const Point result = {sample, plane - sample * depth.result_length, row - plane * height.result_length, 0,
                              channel};
        const Point source = {sample, source_of(depth, result.plane, tap_plane), source_of(height, result.row, tap_row),
                              source_of(width, 0, tap_column), channel};
        if (!is_bias && ((u64)source.plane >= (u64)depth.length || (u64)source.row >= (u64)height.length)) continue;
        const i64 x_row = offset_at(source, x_strides), dy_row = offset_at(result, dy_strides);
        for (i64 column = columns.first + of_columns.index; column < columns.stop; column += of_columns.count) {
            const real input = is_bias ? 1 : read_at(x_type, x, x_row + column * width.stride * x_strides.column);
            add(&sum, input * read_at(dy_type, dy, dy_row + column * dy_strides.column));
        }
    }
    return total_of(sum);
}
