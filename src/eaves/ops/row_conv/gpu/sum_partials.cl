// Adds the tiles' sums, in a fixed order, to give the gradients of weight and bias. A block takes ACROSS neighbouring
// results, and its threads divide the tiles among them.

#include "pointers.cl"

// `partials` is (tiles, stack, taps + 1, width).
// The first `skipped` of the `context` taps reach no row, nor do those after the next `kept`.
KERNEL sum_partials(GLOBAL const real *partials, GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias,
                    GLOBAL const int *levels, Strides dweight_strides, Strides dbias_strides, int tiles, int stack,
                    int taps, i64 width, i64 context, i64 skipped, i64 kept, real accumulate)
{
    SHARED real scratch[BLOCK_SIZE];
    const i64 index = block_id() * ACROSS + thread_id() % ACROSS, tap = index / width, channel = index - tap * width;
    wait_for_previous_kernel();
    const Levels live = levels_of(levels, stack);
    const i64 first = (i64)live.first * taps, used = tap - skipped - first;
    const i64 row = tap == context ? taps : used + (uint)used / taps;
    const bool has_terms = tap == context || (used >= 0 && used < min_i64(kept - first, (i64)live.count * taps));

    real sum = 0, lost = 0;
    for (int part = thread_id() / ACROSS; has_terms && part < tiles * live.parts; part += BLOCK_SIZE / ACROSS) {
        const i64 place = levels ? part / live.parts * stack + part % live.parts * live.count : (i64)part * stack;
        // There may be very many tiles, so this keeps what each addition rounds away.
        const real term = partials[(place * (taps + 1) + row) * width + channel];
        const real total = sum + term, taken = total - sum;
        lost += (sum - (total - taken)) + (term - taken);
        sum = total;
    }
    sum = column_reduce(SUM, splat(lost == lost ? sum + lost : sum), ACROSS, scratch).at[0];
    if (thread_id() >= ACROSS) return;
    if (dweight && tap < context) store_accumulated(parameter_at(dweight, tap, channel), sum);
    if (dbias && tap == context) store_accumulated(parameter_at(dbias, 0, channel), sum);
}
