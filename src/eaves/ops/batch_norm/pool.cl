#include "tally.cl"

// Merge each channel's tallies into one. A group takes `columns` channels.
KERNEL pool(GLOBAL const real *tallies, GLOBAL const i64 *counts, Dims table,
            GLOBAL real *pooled, GLOBAL i64 *pooled_counts, Dims pooled_table, int columns,
            GLOBAL i64 *batches, GLOBAL const real *saved, GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias)
{
    SHARED Tally board[GROUP];
    const i64 channels = table.at[CHANNELS], channel = group_id() * columns + thread_id() % columns;
    const Desk desk = {columns, GROUP / columns, thread_id() / columns, channel < channels ? channel : -1};
    admit_next_kernel();
    await_previous_kernel();
    const Tally tally = collect(tallies, counts, table, desk, board);
    if (desk.slot > 0 || desk.channel < 0) return;
    if (pooled) write_tally(pooled, pooled_counts, pooled_table, 0, channel, tally);
#if BACKWARD
    write_parameter_gradients(dweight, dbias, channel, tally, saved[INVERSE_DEVIATION * channels + channel]);
#else
    if (batches && channel == 0) *batches += 1;
#endif
}
