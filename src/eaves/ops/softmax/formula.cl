// The arithmetic of softmax, apart from any order of walking memory. cpu_formula.py is its twin.
// In backward, x is the forward result.

// A row too long to stay on chip is cut into parts, and read twice: to summarise each part, and to finish it.
enum { WHOLE, SUMMARISE, FINISH };

#define EACH_ITEM(item) EACH(item, ITEMS)

// A value that adds nothing to a total.
#define NOTHING (BACKWARD ? 0 : -INFINITY)

// Log-softmax leaves the maximum's own term of 1 out of the total, so that log1p keeps the digits of the others.
// A tally is then two numbers: the sum of the other terms, and how many tie for the maximum.
#define COUNTS_TIES (LOG && !BACKWARD)
#define TALLY (COUNTS_TIES ? 2 : 1)

typedef struct {
    real peak, total;
} Summary;

// Subtracting -inf from itself would make NaN of a part that holds nothing else.
INLINE real shift_of(real peak) { return SUBTRACTS_PEAK && peak != -INFINITY ? peak : 0; }

INLINE void add_term(real *sum, real *ties, real x, real dy, real shift)
{
    if (BACKWARD) *sum += LOG ? dy : dy * x;
    else if (!COUNTS_TIES) *sum += quick_exp(x - shift);
    else {
        // As a square inside the addition, a term below the normal range still counts.
        const real gap = x - shift, root = quick_exp_of_half(gap);
        if (gap == 0) *ties += 1;
        else *sum = fma(root, root, *sum);
    }
}

INLINE void add_summary(real *sum, real *ties, const Summary part, real shift)
{
    const real gap = part.peak - shift, root = quick_exp_of_half(gap);
    if (!SUBTRACTS_PEAK || gap == 0) *sum += part.total, *ties += 1;
    else *sum = fma(root, root * (part.total + COUNTS_TIES), *sum);
}

INLINE real total_of(real sum, real ties) { return COUNTS_TIES ? sum + (ties - 1) : sum; }

INLINE real normaliser_of(real total, real empty_scale)
{
    if (BACKWARD) return total;
    if (LOG) return log1p(total);
    // An infinite total, which only the fast algorithm meets, must spoil the whole row.
    return total == 0 ? empty_scale : SUBTRACTS_PEAK ? quick_reciprocal(total) : 1 / total + (total - total);
}

INLINE real result_of(real x, real dy, real shift, real normaliser)
{
    if (BACKWARD) return LOG ? dy - quick_exp(x) * normaliser : x * (dy - normaliser);
    return LOG ? x - shift - normaliser : quick_exp(x - shift) * normaliser;
}

// `old` is not read unless it counts.
#define blend(result, old) (BLENDS ? out_scale * (result) + (accumulate == 0 ? 0 : accumulate * (old)) : (result))

INLINE void write_results(GLOBAL out_t *out, const Vec x, const Vec dy, const Vec shifts, const Vec normalisers,
                          real out_scale, real accumulate)
{
    const Vec old = BLENDS && accumulate != 0 ? load_vec(out) : splat(0);
    Vec results;
    EACH_LANE(lane)
        results.at[lane] = blend(result_of(x.at[lane], dy.at[lane], shifts.at[lane], normalisers.at[lane]),
                                 old.at[lane]);
    store_vec(out, results);
}

// A team merges the summaries of one row's parts.
INLINE Summary merge_summaries(GLOBAL const Summary *parts, int count, const int team, LOCAL real *scratch)
{
    const int member = thread_id() % team;
    Summary whole = {-INFINITY, 0};
    if (SUBTRACTS_PEAK) {
        for (int i = member; i < count; i += team) whole.peak = fmax(whole.peak, parts[i].peak);
        team_reduce(MAX, &whole.peak, 1, team, scratch);
    }
    real tally[2] = {0, 0};
    for (int i = member; i < count; i += team) add_summary(tally, tally + 1, parts[i], shift_of(whole.peak));
    team_reduce(SUM, tally, TALLY, team, scratch);
    whole.total = total_of(tally[0], tally[1]);
    return whole;
}
