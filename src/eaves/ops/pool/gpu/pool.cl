// Max or average pooling of channels-last images. Neighbouring threads take neighbouring vectors of channels, and find
// in the cache what overlapping windows share. `whole` is x or dx, and `pooled` is y or dy.
//
// For backward, a maximum keeps one byte: its place in the window, counted row by row. `places` has no gaps.
//
// Two options serve a batch norm before a maximum: see nn/fusion/pooled_norm.py. With SIGNED, forward takes the minimum
// of each channel whose factor is negative, and the first value where it is 0. With ADDS_LINE, backward adds
// `slope * (x - centre) + offset`.

enum { SAMPLE, H, W, CHANNEL };
enum { CENTRE, SLOPE, OFFSET, LINE_ROWS };

// The thread's coordinates, with its first channel last.
INLINE Dims own_point(const Dims work)
{
    Dims point = unravel(block_id() * BLOCK_SIZE + thread_id(), work, 4);
    point.at[CHANNEL] *= VEC;
    return point;
}

INLINE bool is_inside(int h, int w, const Dims shape)
{
    return (uint)h < (uint)shape.at[H] && (uint)w < (uint)shape.at[W];
}

INLINE i64 offset_at(const Dims point, int h, int w, const Dims strides)
{
    return point.at[SAMPLE] * strides.at[SAMPLE] + point.at[CHANNEL] + h * strides.at[H] + w * strides.at[W];
}

INLINE i64 gapless_offset_at(const Dims point, int h, int w, const Dims shape)
{
    return ((point.at[SAMPLE] * shape.at[H] + h) * shape.at[W] + w) * shape.at[CHANNEL] + point.at[CHANNEL];
}

INLINE int counted(int start, const int size, const int padding, int length)
{
    return COUNTS_PADDING ? min(start + size, length + padding) - start : min(start + size, length) - max(start, 0);
}

// What the average of the window at (h, w) of `pooled` multiplies its sum by.
INLINE real share_of(int h, int w, const Dims shape)
{
    const int rows = counted(h * STRIDE_H - PADDING_H, SIZE_H, PADDING_H, shape.at[H]);
    return 1 / (real)(rows * counted(w * STRIDE_W - PADDING_W, SIZE_W, PADDING_W, shape.at[W]));
}

KERNEL pool(GLOBAL const x_t *RESTRICT whole, GLOBAL x_t *RESTRICT pooled, GLOBAL s8 *RESTRICT places,
            GLOBAL const real *RESTRICT factors, Dims whole_strides, Dims pooled_strides, Dims work, Dims shape,
            Dims pooled_shape)
{
    const Dims point = own_point(work);
    if (point.at[SAMPLE] >= work.at[SAMPLE]) return;
    const int h = point.at[H], w = point.at[W], top = h * STRIDE_H - PADDING_H, left = w * STRIDE_W - PADDING_W;
    Vec signs = splat(1), outside = splat(IS_MAX ? -INFINITY : 0);
    if (SIGNED) EACH_LANE(lane) {
        signs.at[lane] = factors[point.at[CHANNEL] + lane] < 0 ? -1 : 1;
        outside.at[lane] *= signs.at[lane];
    }
    Raw window[SIZE_H][SIZE_W];
    whole += offset_at(point, top, left, whole_strides);
    EACH(i, SIZE_H) EACH(j, SIZE_W) {
        window[i][j] = pack(whole, outside);
        if (is_inside(top + i, left + j, shape))
            window[i][j] = fetch(whole + i * whole_strides.at[H] + j * whole_strides.at[W]);
    }

    Vec result = splat(IS_MAX ? -INFINITY : 0);
    const int first_row = max(-top, 0), first_column = max(-left, 0), first_place = first_row * SIZE_W + first_column;
    int place[VEC];
    EACH_LANE(lane) place[lane] = first_place;
    EACH(i, SIZE_H) EACH(j, SIZE_W) {
        const Vec values = unpack(whole, window[i][j]);
        EACH_LANE(lane) {
            // As in PyTorch, the first of equal maxima wins, and the last NaN.
            const real value = values.at[lane] * signs.at[lane];
            if (!IS_MAX) result.at[lane] += value;
            else if ((value > result.at[lane]) | (value != value))
                result.at[lane] = value, place[lane] = i * SIZE_W + j;
        }
    }
    EACH_LANE(lane) result.at[lane] *= IS_MAX ? signs.at[lane] : share_of(h, w, shape);
    EACH_LANE(lane) if (SIGNED && factors[point.at[CHANNEL] + lane] == 0) {
        result.at[lane] = load(whole + first_row * whole_strides.at[H] + first_column * whole_strides.at[W] + lane);
        place[lane] = first_place;
    }
    store_vec(pooled + offset_at(point, h, w, pooled_strides), result);
    Raw packed = {{0}};
    EACH_LANE(lane) insert_bits(S8, &packed, lane, place[lane]);
    if (SAVES) put(places + gapless_offset_at(point, h, w, pooled_shape), packed);
}

// A thread takes a cell: the elements from the start of one window to the start of the next. Every cell has the same
// places in the same few windows, its own and those before it.
#define WINDOWS_H ((SIZE_H + STRIDE_H - 1) / STRIDE_H)
#define WINDOWS_W ((SIZE_W + STRIDE_W - 1) / STRIDE_W)
#define EACH_WINDOW(up, back) EACH(up, WINDOWS_H) EACH(back, WINDOWS_W)

KERNEL pool_backward(GLOBAL x_t *RESTRICT whole, GLOBAL const x_t *RESTRICT pooled, GLOBAL const s8 *RESTRICT places,
                     GLOBAL const x_t *RESTRICT x, GLOBAL const line_t *RESTRICT line, Dims x_strides,
                     Dims whole_strides, Dims pooled_strides, Dims work, Dims shape, Dims pooled_shape)
{
    const Dims point = own_point(work);
    if (point.at[SAMPLE] >= work.at[SAMPLE]) return;
    const int h = point.at[H], w = point.at[W], top = h * STRIDE_H - PADDING_H, left = w * STRIDE_W - PADDING_W;
    Raw dys[WINDOWS_H][WINDOWS_W] = {{{{0}}}}, chosen[WINDOWS_H][WINDOWS_W] = {{{{0}}}};
    real shares[WINDOWS_H][WINDOWS_W] = {{0}};
    EACH_WINDOW(up, back) if (is_inside(h - up, w - back, pooled_shape)) {
        dys[up][back] = fetch(pooled + offset_at(point, h - up, w - back, pooled_strides));
        if (IS_MAX) chosen[up][back] = fetch(places + gapless_offset_at(point, h - up, w - back, pooled_shape));
        else shares[up][back] = share_of(h - up, w - back, shape);
    }
    Raw xs[STRIDE_H][STRIDE_W] = {{{{0}}}};
    Vec terms[LINE_ROWS];
    if (ADDS_LINE) {
        EACH(i, STRIDE_H) EACH(j, STRIDE_W)
            if (is_inside(top + i, left + j, shape))
                xs[i][j] = fetch(x + offset_at(point, top + i, left + j, x_strides));
        EACH(row, LINE_ROWS) terms[row] = load_vec(line + row * shape.at[CHANNEL] + point.at[CHANNEL]);
    }

    EACH(i, STRIDE_H) EACH(j, STRIDE_W) {
        Vec dx = splat(0);
        if (ADDS_LINE) EACH_LANE(lane) {
            const real centred = unpack(x, xs[i][j]).at[lane] - terms[CENTRE].at[lane];
            dx.at[lane] = fma(centred, terms[SLOPE].at[lane], terms[OFFSET].at[lane]);
        }
        EACH_WINDOW(up, back) {
            const int row = i + up * STRIDE_H, column = j + back * STRIDE_W;
            const Vec dy = unpack(pooled, dys[up][back]);
            if (row < SIZE_H && column < SIZE_W) EACH_LANE(lane) {
                const int place = chosen[up][back].word[lane / 4] >> lane % 4 * 8 & 0xff;
                if (!IS_MAX) dx.at[lane] = fma(dy.at[lane], shares[up][back], dx.at[lane]);
                else if (place == row * SIZE_W + column) dx.at[lane] += dy.at[lane];
            }
        }
        if (is_inside(top + i, left + j, shape))
            store_vec(whole + offset_at(point, top + i, left + j, whole_strides), dx);
    }
}
