// Add up the first axis of one or two arrays of terms, (sources, width), in a fixed order. A block takes ACROSS adjacent
// results of one array, and its threads divide the sources among them.

#define MEMBERS (BLOCK_SIZE / ACROSS)
#define BATCH 8

KERNEL sum_terms(GLOBAL const real *first_terms, GLOBAL const real *second_terms, GLOBAL first_t *first,
                 GLOBAL second_t *second, int sources, i64 width, int blocks_each)
{
    SHARED real scratch[BLOCK_SIZE];
    const bool is_first = block_id() < blocks_each;
    const i64 index = (block_id() - (is_first ? 0 : blocks_each)) * ACROSS + thread_id() % ACROSS;
    GLOBAL const real *terms = is_first ? first_terms : second_terms;
    wait_for_previous_kernel();

    // Batches keep several loads in flight, and the chain of additions short.
    real total = 0;
    for (int top = thread_id() / ACROSS; index < width && top < sources; top += BATCH * MEMBERS) {
        real batch[BATCH], sum = 0;
        EACH(i, BATCH) batch[i] = top + i * MEMBERS < sources ? terms[(top + i * MEMBERS) * width + index] : 0;
        EACH(i, BATCH) sum += batch[i];
        total += sum;
    }
    total = column_reduce(SUM, splat(total), ACROSS, scratch).at[0];
    if (index >= width || thread_id() >= ACROSS) return;
    if (is_first) store(first + index, total);
    else store(second + index, total);
}
