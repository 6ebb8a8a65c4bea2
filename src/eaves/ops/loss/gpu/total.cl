// Sum the blocks' pairs of a loss and a weight, ITEMS for each thread, into one pair for each block. The LAST launch
// has one block, and writes the reduced loss and its divisor.

KERNEL total(GLOBAL const real *pairs, GLOBAL real *y, GLOBAL real *divisor, i64 count, int is_mean, int saves)
{
    SHARED real scratch[2 * TEAM_SCRATCH];
    wait_for_previous_kernel();
    real sums[2] = {0, 0};
    EACH(item, ITEMS) {
        const i64 pair = (block_id() * ITEMS + item) * BLOCK_SIZE + thread_id();
        if (pair < count) EACH(i, 2) sums[i] += pairs[2 * pair + i];
    }
    team_reduce(SUM, sums, 2, BLOCK_SIZE, scratch);
    if (thread_id() != 0) return;
    const real loss = sums[0], weight = is_mean ? sums[1] : 1;
    if (LAST) *y = loss / weight;
    if (LAST && saves) *divisor = weight;
    if (!LAST) EACH(i, 2) y[2 * block_id() + i] = sums[i];
}
