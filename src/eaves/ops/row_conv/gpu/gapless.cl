// Short filters over samples without gaps, at any length and alignment. They hold time fastest, or else a few channels:
// ROW_STEP of them.
//
// Each channel is cut into runs of STEP times, one for a thread. The runs of a block then cover one range of memory,
// which it moves through shared memory. It does so for each sample of its tile. So a thread stays with its channel, and
// keeps the weights and the sums for their gradients in registers.

// Round a barrier in a loop, PoCL 7 can give all threads one copy of a private array. Unrolled code has no arrays.
#undef UNROLL
#define UNROLL _Pragma("unroll")

#include "../../common/activations.cl"
#include "ranges.cl"

#define INTERLEAVED (ROW_STEP > 1)
#define LOOKAHEAD (TAPS - 1 - LOOKBACK)
#define WINDOW (STEP + TAPS - 1)

// gapless.py describes these fields.
typedef struct {
    i64 width, runs, blocks, tile_samples, halo, owners, lead, trail, places;
} Sizes;

typedef struct {
    int channel, t;
    int offset;  // That of its first element in the sample.
} Run;

// Runs are numbered in the order of memory.
INLINE Run nth_run(uint index, int time, const Sizes sizes)
{
    const uint divisor = INTERLEAVED ? ROW_STEP : sizes.runs, slow = index / divisor, fast = index - slow * divisor;
    Run run = {(int)(INTERLEAVED ? fast : slow), (int)(INTERLEAVED ? slow : fast) * STEP, 0};
    run.offset = INTERLEAVED ? run.t * ROW_STEP + run.channel : run.channel * time + run.t;
    return run;
}

typedef struct {
    int block, tile;  // The block counts within a sample.
    i64 first_sample;
    int samples;
    Range read, written;
    Run run;
    bool has_run, is_owner;
} Work;

INLINE Work own_work(const Sequences sequences, const Sizes sizes)
{
    Work work;
    work.tile = (uint)block_id() / (uint)sizes.blocks, work.block = block_id() - work.tile * sizes.blocks;
    work.first_sample = work.tile * sizes.tile_samples;
    work.samples = min_i64(sizes.tile_samples, sequences.count - work.first_sample);

    const int time = sequences.time, size = time * sizes.width, runs = sizes.runs * sizes.width, halo = sizes.halo;
    const int first = work.block * sizes.owners, stop = min(first + (int)sizes.owners, runs);
    const int low = max(first - (int)sizes.lead, 0), high = min(stop + (int)sizes.trail, runs);
    work.written = range_of(nth_run(first, time, sizes).offset, min(nth_run(stop, time, sizes).offset, size), time);
    work.read = range_of(max(nth_run(low, time, sizes).offset - halo, 0),
                         min(nth_run(high, time, sizes).offset + halo, size), time);

    const int index = first - sizes.lead + thread_id();
    work.run = nth_run(min(max(index, low), high - 1), time, sizes);
    work.has_run = index >= low && index < high, work.is_owner = index >= first && index < stop;
    return work;
}

// How many times the sequence has from the start of the thread's run on. It may be negative.
INLINE int live_times(const Work work, GLOBAL const char *bounds, const Sequences sequences, i64 sample)
{
    const Cursor cursor = {bounds, sequences, 0, 0, 0, 0};
    const int length = PADDED ? bound_at(&cursor, sample, sequences.time) : sequences.time;
    return work.has_run ? length - work.run.t : -WINDOW;
}

// Reads the `count` times from `before` the first of a run, which lies at `own`. Those outside the sequence are zeros.
#define read_window(window, count, before, own, live)                                                          \
    do {                                                                                                       \
        const int low = (before) - work.run.t, high = (before) + (live);                                       \
        const uint masks[] = {mask_of(32, 0, low, high), mask_of(32, 32, low, high)};                          \
        EACH(i, count) window[i] = masks[i / 32] & 1u << i % 32 ? load((own) + (i - (before)) * ROW_STEP) : 0; \
    } while (0)

INLINE void filter(real *results, const real *window, const real *weights, const bool mirrored, real initial)
{
    EACH(i, STEP) results[i] = initial;
    EACH(at, WINDOW) EACH(i, STEP) {
        const int tap = mirrored ? TAPS - 1 - (at - i) : at - i;
        if (tap >= 0 && tap < TAPS) results[i] = fma(weights[tap], window[at], results[i]);
    }
}

// Stores the block's results, and zeros for padding. All its threads must call this.
INLINE void write_runs(GLOBAL x_t *sample, LOCAL x_t *staged, real *results, const Work work, int live, int time)
{
    const Layout layout = layout_of(sample, work.written);
    LOCAL x_t *own = staged + place_in(layout, work.run.offset);
    const uint mask = mask_of(STEP, work.run.t, 0, work.is_owner ? time : 0);
    if (PADDED) EACH(i, STEP) results[i] = i < live ? results[i] : 0;
    EACH(i, STEP) {
        const uint bits = sizeof(x_t) == 2 ? to_pair(TYPE_OF(own), results[i & ~1], results[i | 1]) >> i % 2 * 16
                                           : as_uint(results[i]);
        if (mask & 1u << i) own[i * ROW_STEP].bits = bits;
    }
    sync_block();
    store_range(staged, layout);
}

#define sample_of(p, sample) (p + (sample) * p##_strides.sequence)

KERNEL gapless(GLOBAL const x_t *x, GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL x_t *out,
               GLOBAL const char *bounds, Strides x_strides, Strides weight_strides, Strides bias_strides,
               Strides out_strides, Sequences sequences, Sizes sizes, real slope)
{
    SHARED ALIGNED(16) x_t staged_x[STAGED_SIZE];
    SHARED ALIGNED(16) x_t staged_out[STAGED_SIZE];
    const Work work = own_work(sequences, sizes);
    prefetch_range(sample_of(x, work.first_sample), work.read);
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, work.run.channel));
    const real initial = bias ? load(parameter_at(bias, 0, work.run.channel)) : 0;

    ROLLED for (int turn = 0; turn < work.samples; turn++) {
        const i64 sample = work.first_sample + turn;
        const Layout layout = layout_of(sample_of(x, sample), work.read);
        Fetched xs;
        fetch_range(&xs, layout);
        if (turn + 1 < work.samples) prefetch_range(sample_of(x, sample + 1), work.read);
        const int live = live_times(work, bounds, sequences, sample);
        stage_range(staged_x, &xs, layout);
        sync_block();

        real window[WINDOW], results[STEP];
        read_window(window, WINDOW, LOOKBACK, staged_x + place_in(layout, work.run.offset), live);
        filter(results, window, weights, false, initial);
        EACH(i, STEP) results[i] = activate(results[i], slope);
        write_runs(sample_of(out, sample), staged_out, results, work, live, sequences.time);
    }
}

// The odd pitch avoids bank conflicts.
#define SUM_PITCH (BLOCK_SIZE + 1)

// Adds up the threads' sums for each of the block's channels. Each block that has runs of a channel fills one of its
// places in `partials`, which is (tiles, places, TAPS + 1, width), with the bias after the taps.
INLINE void write_sums(GLOBAL real *partials, bool resumes, const real *sums, LOCAL real *scratch, const Work work,
                       const Sizes sizes)
{
    EACH(tap, TAPS + 1) scratch[tap * SUM_PITCH + thread_id()] = sums[tap];
    sync_block();
    const int runs = sizes.runs, owners = sizes.owners, first = work.block * owners;
    const int stop = min(first + owners, runs * (int)sizes.width), lowest = INTERLEAVED ? 0 : first / runs;
    const int channels = INTERLEAVED ? ROW_STEP : (stop - 1) / runs + 1 - lowest;
    // A thread stays with one channel, since finding its place takes divisions.
    const int teams = BLOCK_SIZE / channels, channel = lowest + thread_id() % channels, team = thread_id() / channels;
    const int low = INTERLEAVED ? first + channel : channel * runs, high = INTERLEAVED ? stop : low + runs;
    const int place = INTERLEAVED ? work.block : work.block - low / owners;
    // A channel may need fewer places than there are, and its last block clears the others.
    const int unused = !INTERLEAVED && high <= stop && !resumes ? sizes.places - 1 - place : 0;
    partials += (work.tile * sizes.places + place) * (TAPS + 1) * sizes.width + channel;
    ROLLED for (int tap = team; team < teams && tap <= TAPS; tap += teams) {
        LOCAL const real *terms = scratch + (tap * SUM_PITCH + sizes.lead);
        real sum = 0;
        for (int run = max(low, first); run < min(high, stop); run += ROW_STEP) sum += terms[run - first];
        partials[tap * sizes.width] = resumes ? partials[tap * sizes.width] + sum : sum;
        ROLLED for (int i = 1; i <= unused; i++) partials[(i * (TAPS + 1) + tap) * sizes.width] = 0;
    }
}

#define READS_X (ACTIVATED || SUMS)
#define DZ_SIZE ((BLOCK_SIZE + ROW_STEP) * STEP)
#define SUMS_SIZE ((TAPS + 1) * SUM_PITCH)

// One pass gives all the gradients, from a window of dz. With an activation, each thread computes the dz of its own
// run, and they exchange those through shared memory. The threads at a block's ends then only supply the others.
KERNEL gapless_backward(GLOBAL const x_t *x, GLOBAL const x_t *dy, GLOBAL const weight_t *weight,
                        GLOBAL const bias_t *bias, GLOBAL x_t *dx, GLOBAL real *partials, GLOBAL const char *bounds,
                        Strides x_strides, Strides dy_strides, Strides weight_strides, Strides bias_strides,
                        Strides dx_strides, Sequences sequences, Sizes sizes, real slope)
{
    SHARED ALIGNED(16) x_t staged_x[STAGED_SIZE];
    SHARED ALIGNED(16) x_t staged_dy[STAGED_SIZE];
    SHARED ALIGNED(16) x_t staged_dx[STAGED_SIZE];
    SHARED ALIGNED(16) real scratch[ACTIVATED && DZ_SIZE > SUMS_SIZE ? DZ_SIZE : SUMS_SIZE];
    const Work work = own_work(sequences, sizes);
    if (READS_X) prefetch_range(sample_of(x, work.first_sample), work.read);
    prefetch_range(sample_of(dy, work.first_sample), work.read);
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, work.run.channel));
    const real initial = bias ? load(parameter_at(bias, 0, work.run.channel)) : 0;

    // The sums start afresh every SUMMED_SAMPLES, so that their roundings cannot add up.
    ROLLED for (int start = 0; start < work.samples; start += SUMMED_SAMPLES) {
        real sums[TAPS + 1];
        EACH(tap, TAPS + 1) sums[tap] = 0;
        ROLLED for (int turn = start; turn < min(start + SUMMED_SAMPLES, work.samples); turn++) {
            const i64 sample = work.first_sample + turn;
            const Layout x_layout = layout_of(sample_of(x, sample), work.read);
            const Layout dy_layout = layout_of(sample_of(dy, sample), work.read);
            Fetched xs, dys;
            if (READS_X) fetch_range(&xs, x_layout);
            fetch_range(&dys, dy_layout);
            if (turn + 1 < work.samples && READS_X) prefetch_range(sample_of(x, sample + 1), work.read);
            if (turn + 1 < work.samples) prefetch_range(sample_of(dy, sample + 1), work.read);
            const int live = live_times(work, bounds, sequences, sample);
            if (READS_X) stage_range(staged_x, &xs, x_layout);
            stage_range(staged_dy, &dys, dy_layout);
            sync_block();

            LOCAL const x_t *own_x = staged_x + place_in(x_layout, work.run.offset);
            LOCAL const x_t *own_dy = staged_dy + place_in(dy_layout, work.run.offset);
            real window[WINDOW], run[STEP], results[STEP];
            if (ACTIVATED) {
                // Here each run has all its STEP places, even at the end of a row.
                const int channel = thread_id() % ROW_STEP;
                LOCAL f32 *own_dz = (LOCAL f32 *)scratch + ((thread_id() - channel) * STEP + channel);
                read_window(window, WINDOW, LOOKBACK, own_x, live);
                filter(results, window, weights, false, initial);
                read_window(run, STEP, 0, own_dy, live);
                EACH(i, STEP) store(own_dz + i * ROW_STEP, activate_backward(run[i], results[i], slope));
                EACH(i, STEP) run[i] = window[LOOKBACK + i];
                sync_block();
                read_window(window, WINDOW, LOOKAHEAD, own_dz, work.is_owner ? live : -WINDOW);
            } else {
                if (SUMS) read_window(run, STEP, 0, own_x, live);
                read_window(window, WINDOW, LOOKAHEAD, own_dy, live);
            }
            if (SUMS) EACH(i, STEP) {
                EACH(tap, TAPS) sums[tap] = fma(run[i], window[i + TAPS - 1 - tap], sums[tap]);
                sums[TAPS] += window[i + LOOKAHEAD];
            }
            if (ROW_GRADIENTS) {
                filter(results, window, weights, true, 0);
                write_runs(sample_of(dx, sample), staged_dx, results, work, live, sequences.time);
            } else {
                sync_block();
            }
        }
        if (SUMS) write_sums(partials, start > 0, sums, scratch, work, sizes);
    }
}
