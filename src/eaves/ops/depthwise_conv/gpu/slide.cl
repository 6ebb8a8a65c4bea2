// The kernels for small windows. A thread keeps its weights in registers, and reads each row of its strip once, while
// the next is already loading. strips.cl says what a thread owns. The paddings are counted in taps here.
//
// Every value comes through `unpack_row`, and every result leaves through `store_row`. Padding is loaded as zeros,
// which is exact as long as the weights are finite. A thread that has any other weight makes its results one by one,
// with the functions of points.cl. Behind a norm it multiplies by padding, as the layers that it stands for do.

#include "strips.cl"
#include "input_norm.cl"

// Forward. A step reads STRIDE_H rows, adds them to the sums of every result that they reach, and completes one row.
#define OPEN_ROWS ((SIZE_H + STRIDE_H - 1) / STRIDE_H)
#define X_LEFT ROUNDED_UP(PADDING_W, VECTOR_COLUMNS)
#define X_COLUMNS ROUNDED_UP(X_LEFT - PADDING_W + (COLUMNS - 1) * STRIDE_W + SIZE_W, VECTOR_COLUMNS)
#define EACH_ROW_OF_STEP(plane, i) EACH(i, STRIDE_H) EACH(plane, SIZE_D)

// The oldest row of sums comes first. Moving them up costs nothing, since it becomes part of the next multiply-add.
INLINE void open_row(real (*sums)[COLUMNS * LANES], const real *bias)
{
    EACH(open, OPEN_ROWS) EACH(i, COLUMNS * LANES)
        sums[open][i] = open + 1 < OPEN_ROWS ? sums[open + 1][i] : bias[i % LANES];
}

INLINE void finish_row(const int type, Cursor *target, const int dy_type, Cursor *gate, const real *sums, real slope)
{
    real results[COLUMNS * LANES];
    if (GATES) {
        Raw dy[VECTORS_IN(COLUMNS)];
        fetch_row(dy_type, *gate, true, dy, COLUMNS);
        unpack_row(dy_type, dy, results, COLUMNS);
        move_down(gate);
    }
    EACH(i, COLUMNS * LANES) results[i] = finish(sums[i], GATES ? results[i] : 0, slope);
    store_row(type, *target, results, COLUMNS);
    move_down(target);
}

KERNEL slide(GLOBAL const x_t *x, GLOBAL const real *table, GLOBAL const dy_t *dy, GLOBAL y_t *y, Strides x_strides,
             Strides dy_strides, Strides y_strides, Axis depth, Axis height, Axis width, i64 samples, i64 channels,
             Division division, real slope, real input_slope)
{
    const Shape shape = {depth, height, width, samples, channels};
    const int down = height.dilation, right = width.dilation;
    const Tile tile = own_tile(division, channels, right);
    const Strip strip = strip_at(tile.slot, division, height.result_length, down);
    if (strip.sample >= samples || strip.rows == 0) return;

    // The walk leaves out the first steps if they would read only padding.
    const uint above = max(PADDING_H * down - strip.row * STRIDE_H + down - 1, 0);
    int step = min((int)(above / (down * STRIDE_H)), OPEN_ROWS - 1);
    int row = strip.row * STRIDE_H + (step * STRIDE_H - PADDING_H) * down;
    const int last_row = strip.row * STRIDE_H + ((strip.rows - 1) * STRIDE_H + SIZE_H - 1 - PADDING_H) * down;
    const uint bottom = max(min((int)height.length, last_row + 1), 0);
    Cursor sources[SIZE_D];
    EACH(plane, SIZE_D) {
        const Point first = {strip.sample, source_of(depth, strip.plane, plane), row,
                             tile.column * STRIDE_W - X_LEFT * right, tile.channel};
        const int length = (u64)first.plane < (u64)depth.length ? width.length : 0;
        sources[plane] = cursor_at(x, x_strides, first, X_COLUMNS, length, down, right);
    }
    ROLLED for (int i = 0; i < AHEAD * STRIDE_H; i++)
        if ((uint)(row + i * down) < bottom)
            prefetch_row(TYPE_OF(x), sources[SIZE_D - 1], i, X_LEFT, COLUMNS * STRIDE_W);
    const Point corner = {strip.sample, strip.plane, strip.row, tile.column, tile.channel};
    Cursor target = cursor_at(y, y_strides, corner, COLUMNS, width.result_length, down, right);
    Cursor gate = cursor_at(dy, dy_strides, corner, COLUMNS, width.result_length, down, right);

    wait_for_previous_kernel();
    real weights[TAPS + 1][LANES];
    const InputNorm norm = load_input_norm(table + tile.channel, channels, input_slope);
    if (!load_table(table + tile.channel, channels, weights, TAPS + 1) && !NORMALIZES) {
        ROLLED for (int i = 0; i < strip.rows * COLUMNS * LANES; i++) {
            const Point point = element_at(i, corner, COLUMNS, down, right);
            if (point.column >= width.result_length) continue;
            const real z = convolved(TYPE_OF(x), x, x_strides, table, shape, point);
            const real gradient = GATES ? load(dy + offset_at(point, dy_strides)) : 0;
            store(y + offset_at(point, y_strides), finish(z, gradient, slope));
        }
        return;
    }

    real sums[OPEN_ROWS][COLUMNS * LANES];
    EACH(open, OPEN_ROWS) EACH(i, COLUMNS * LANES) sums[open][i] = weights[TAPS][i % LANES];
    Raw next[STRIDE_H][SIZE_D][VECTORS_IN(X_COLUMNS)];
    EACH_ROW_OF_STEP(plane, i) {
        fetch_row(TYPE_OF(x), sources[plane], (uint)(row + i * down) < bottom, next[i][plane], X_COLUMNS);
        move_down(&sources[plane]);
    }
    const int steps = strip.rows + OPEN_ROWS - 1;
    ROLLED for (; step < steps && row < (int)bottom; step++) {
        open_row(sums, weights[TAPS]);
        row += STRIDE_H * down;
        EACH_ROW_OF_STEP(plane, i) {
            real values[X_COLUMNS * LANES], centred[X_COLUMNS * LANES];
            unpack_row(TYPE_OF(x), next[i][plane], values, X_COLUMNS);
            const bool is_inside = (uint)(row + (i - STRIDE_H) * down) < bottom;
            normalize_row(norm, is_inside ? sources[plane].mask : 0, values, centred, X_COLUMNS);
            fetch_row(TYPE_OF(x), sources[plane], (uint)(row + i * down) < bottom, next[i][plane], X_COLUMNS);
            if (AHEAD && plane == SIZE_D - 1 && (uint)(row + (i + (AHEAD - 1) * STRIDE_H) * down) < bottom)
                prefetch_row(TYPE_OF(x), sources[plane], (AHEAD - 1) * STRIDE_H, X_LEFT, COLUMNS * STRIDE_W);
            move_down(&sources[plane]);
            EACH(tap_column, SIZE_W) EACH(open, OPEN_ROWS) EACH(column, COLUMNS) EACH(lane, LANES) {
                const int tap_row = i + (OPEN_ROWS - 1 - open) * STRIDE_H;
                const int source = X_LEFT - PADDING_W + column * STRIDE_W + tap_column;
                real *sum = &sums[open][column * LANES + lane];
                if (tap_row < SIZE_H)
                    *sum = fma(weights[TAP_AT(plane, tap_row, tap_column)][lane], values[source * LANES + lane], *sum);
            }
        }
        if (step >= OPEN_ROWS - 1) finish_row(TYPE_OF(y), &target, TYPE_OF(dy), &gate, sums[0], slope);
    }
    // The last steps would read only padding too.
    ROLLED for (; step < steps; step++) {
        open_row(sums, weights[TAPS]);
        if (step >= OPEN_ROWS - 1) finish_row(TYPE_OF(y), &target, TYPE_OF(dy), &gate, sums[0], slope);
    }
}

// Backward. A thread owns the inputs that lie under its columns of dy, and keeps the rows of dy that reach them. Each
// value of dy then serves two products: with a weight for dx, and with an input for that weight's gradient.
#define ABOVE ((SIZE_H - 1 - PADDING_H) / STRIDE_H)
#define BELOW ((STRIDE_H - 1 + PADDING_H) / STRIDE_H)
#define KEPT_ROWS (ABOVE + 1 + BELOW)
#define DY_LEFT ROUNDED_UP((SIZE_W - 1 - PADDING_W) / STRIDE_W, VECTOR_COLUMNS)
#define DY_COLUMNS ROUNDED_UP(DY_LEFT + COLUMNS + (STRIDE_W - 1 + PADDING_W) / STRIDE_W, VECTOR_COLUMNS)
#define OWN_COLUMNS (COLUMNS * STRIDE_W)

// `partials` is (SUMS, groups of slots, the tiles and channels in memory order).
KERNEL slide_backward(GLOBAL const x_t *x, GLOBAL const real *table, GLOBAL const dy_t *dy, GLOBAL x_t *dx,
                      GLOBAL real *partials, Strides x_strides, Strides dy_strides, Strides dx_strides, Axis depth,
                      Axis height, Axis width, i64 samples, i64 channels, Division division, real input_slope)
{
    SHARED real exchange[MAKES_PARTIALS ? SUMS * LANES : 1][BLOCK_SIZE];
    const Shape shape = {depth, height, width, samples, channels};
    const int down = height.dilation, right = width.dilation;
    const Tile own = own_tile(division, channels, right);
    wait_for_previous_kernel();
    real weights[TAPS][LANES], sums[SUMS][LANES];
    const bool is_finite = !MAKES_DX || load_table(table + own.channel, channels, weights, TAPS) || NORMALIZES;
    const InputNorm norm = load_input_norm(table + own.channel, channels, input_slope);
    EACH(tap, SUMS) EACH(lane, LANES) sums[tap][lane] = 0;

    const int cells = max(((int)height.length + STRIDE_H - 1) / STRIDE_H, (int)height.result_length);
    const uint strips = own.slot < division.slots ? samples * division.planes * division.strips : 0;
    ROLLED for (uint index = own.slot; index < strips; index += division.slots) {
        // The offsets of the tile are made again for each strip, since keeping them would spill registers.
        const Tile tile = {(int)opaque(own.channel), (int)opaque(own.column), 0};
        const Strip strip = strip_at(index, division, cells, down);
        const uint dy_bottom = max(min((int)height.result_length, strip.row + (strip.rows - 1 + BELOW) * down + 1), 0);
        const int rows = strip.plane < depth.length ? height.length : 0;
        const uint bottom = min(rows, (strip.row + strip.rows * down) * STRIDE_H);
        // The steps before 0 only fill the rows that are kept. Those above the image are left out.
        int step = -BELOW - min((int)((uint)strip.row / down), ABOVE);
        int dy_row = strip.row + (step + BELOW) * down, row = strip.row * STRIDE_H;

        Cursor sources[SIZE_D];
        EACH(plane, SIZE_D) {
            const Point first = {strip.sample, reader_of(depth, strip.plane, plane), dy_row,
                                 tile.column - DY_LEFT * right, tile.channel};
            const int length = (u64)first.plane < (u64)depth.result_length ? width.result_length : 0;
            sources[plane] = cursor_at(dy, dy_strides, first, DY_COLUMNS, length, down, right);
        }
        const Point corner = {strip.sample, strip.plane, row, tile.column * STRIDE_W, tile.channel};
        Cursor input = cursor_at(x, x_strides, corner, OWN_COLUMNS, width.length, down, right);
        Cursor target = cursor_at(dx, dx_strides, corner, OWN_COLUMNS, width.length, down, right);

        real kept[SIZE_D][KEPT_ROWS][DY_COLUMNS * LANES];
        Raw next_dy[SIZE_D][VECTORS_IN(DY_COLUMNS)], next_x[STRIDE_H][VECTORS_IN(OWN_COLUMNS)];
        EACH(plane, SIZE_D) {
            EACH(i, KEPT_ROWS) EACH(j, DY_COLUMNS * LANES) kept[plane][i][j] = 0;
            fetch_row(TYPE_OF(dy), sources[plane], (uint)dy_row < dy_bottom, next_dy[plane], DY_COLUMNS);
            move_down(&sources[plane]);
        }
        if (MAKES_PARTIALS) EACH(i, STRIDE_H) {
            fetch_row(TYPE_OF(x), input, (uint)(row + i) < bottom, next_x[i], OWN_COLUMNS);
            move_down(&input);
        }
        ROLLED for (int i = 1; i < AHEAD; i++) {
            if ((uint)(dy_row + i * down) < dy_bottom) prefetch_row(TYPE_OF(dy), sources[0], i - 1, DY_LEFT, COLUMNS);
            if (MAKES_PARTIALS) EACH(j, STRIDE_H)
                if ((uint)(row + (i * STRIDE_H + j) * down) < bottom)
                    prefetch_row(TYPE_OF(x), input, (i - 1) * STRIDE_H + j, 0, OWN_COLUMNS);
        }

        ROLLED for (; step < strip.rows; step++) {
            dy_row += down;
            EACH(plane, SIZE_D) {
                EACH(i, KEPT_ROWS - 1) EACH(j, DY_COLUMNS * LANES) kept[plane][i][j] = kept[plane][i + 1][j];
                unpack_row(TYPE_OF(dy), next_dy[plane], kept[plane][KEPT_ROWS - 1], DY_COLUMNS);
                fetch_row(TYPE_OF(dy), sources[plane], (uint)dy_row < dy_bottom, next_dy[plane], DY_COLUMNS);
                if (AHEAD && plane == 0 && (uint)(dy_row + (AHEAD - 1) * down) < dy_bottom)
                    prefetch_row(TYPE_OF(dy), sources[plane], AHEAD - 1, DY_LEFT, COLUMNS);
                move_down(&sources[plane]);
            }
            if (step < 0) continue;

            EACH(i, STRIDE_H) {
                real inputs[OWN_COLUMNS * LANES], centred[OWN_COLUMNS * LANES], results[OWN_COLUMNS * LANES];
                const uint inside = (uint)row < bottom ? input.mask : 0;
                if (MAKES_PARTIALS) {
                    unpack_row(TYPE_OF(x), next_x[i], inputs, OWN_COLUMNS);
                    normalize_row(norm, inside, inputs, centred, OWN_COLUMNS);
                    fetch_row(TYPE_OF(x), input, (uint)(row + STRIDE_H * down) < bottom, next_x[i], OWN_COLUMNS);
                    if (AHEAD && (uint)(row + AHEAD * STRIDE_H * down) < bottom)
                        prefetch_row(TYPE_OF(x), input, (AHEAD - 1) * STRIDE_H, 0, OWN_COLUMNS);
                    move_down(&input);
                }
                EACH(j, OWN_COLUMNS * LANES) results[j] = 0;
                EACH(plane, SIZE_D) EACH(tap_row, SIZE_H) EACH(tap_column, SIZE_W) EACH(column, OWN_COLUMNS) {
                    // The window in which this tap lies on this input begins here, if a window does.
                    const int top = ABOVE * STRIDE_H + i + PADDING_H - tap_row;
                    const int left = DY_LEFT * STRIDE_W + column + PADDING_W - tap_column;
                    if (top % STRIDE_H == 0 && left % STRIDE_W == 0) EACH(lane, LANES) {
                        const int tap = TAP_AT(plane, tap_row, tap_column), own = column * LANES + lane;
                        const real gradient = kept[plane][top / STRIDE_H][left / STRIDE_W * LANES + lane];
                        if (MAKES_DX) results[own] = fma(gradient, weights[tap][lane], results[own]);
                        if (MAKES_PARTIALS) sums[tap][lane] = fma(gradient, inputs[own], sums[tap][lane]);
                    }
                }
                gate_row(norm, inside, results, centred, sums, OWN_COLUMNS);
                if (MAKES_DX && (uint)row < bottom) store_row(TYPE_OF(dx), target, results, OWN_COLUMNS);
                move_down(&target);
                row += down;
            }
            if (MAKES_PARTIALS) EACH(column, COLUMNS) EACH(lane, LANES)
                sums[TAPS][lane] += kept[PADDING_D][ABOVE][(DY_LEFT + column) * LANES + lane];
        }
    }

    if (MAKES_PARTIALS) {
        EACH(tap, SUMS) EACH(lane, LANES) exchange[tap * LANES + lane][thread_id()] = sums[tap][lane];
        sync_block();
        const i64 index = block_id() * ACROSS + thread_id() % ACROSS;
        const i64 count = division.slots / (BLOCK_SIZE / ACROSS) * division.tiles * channels;
        for (int tap = thread_id() / ACROSS; tap < SUMS && index * LANES < count; tap += BLOCK_SIZE / ACROSS) {
            Vec sum = splat(0);
            EACH(lane, LANES) EACH(i, BLOCK_SIZE / ACROSS)
                sum.at[lane] += exchange[tap * LANES + lane][i * ACROSS + thread_id() % ACROSS];
            GLOBAL real *partial = partials + tap * count + index * LANES;
            if (CHANNELS_LAST) write_global(REAL_TYPE, partial, pack_as(REAL_TYPE, sum), PLAIN);
            else *partial = sum.at[0];
        }
    }

    ROLLED for (uint index = own.slot; !is_finite && index < strips; index += division.slots) {
        const Strip strip = strip_at(index, division, cells, down);
        const Point corner = {strip.sample, strip.plane, strip.row * STRIDE_H, own.column * STRIDE_W, own.channel};
        ROLLED for (int i = 0; i < strip.rows * STRIDE_H * OWN_COLUMNS * LANES; i++) {
            const Point point = element_at(i, corner, OWN_COLUMNS, down, right);
            if (point.plane >= depth.length || point.row >= height.length || point.column >= width.length) continue;
            store(dx + offset_at(point, dx_strides), input_gradient(TYPE_OF(dy), dy, dy_strides, table, shape, point));
        }
    }
}
