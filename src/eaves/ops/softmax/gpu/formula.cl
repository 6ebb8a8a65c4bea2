// The arithmetic of softmax, log-softmax and their gradients, which every kernel here shares. cpu/formula.py is its
// counterpart. In backward, x is the forward result.
//
// Each formula reduces a row to a Summary, and then maps the row's elements with it.
#include "../../common/exp_sum.cl"

// A row too long to stay on the chip is cut into parts and read twice: to summarise each part, and to finish it.
enum { WHOLE, SUMMARISE, FINISH };

#define EACH_ITEM(item) EACH(item, ITEMS)

// Lanes beyond the row hold this value, which adds nothing to a total.
#define PADDING (BACKWARD ? 0 : -INFINITY)

// Only log-softmax needs to count ties. The other formulas use the first of an ExpSum's fields alone.
#define COUNTS_TIES (LOG && !BACKWARD)
#define SUM_FIELDS (COUNTS_TIES ? 2 : 1)

typedef struct {
    real maximum;
    real total;  // For log-softmax, this is the sum's excess over 1.
} Summary;

INLINE real shift_of(real maximum) { return SUBTRACTS_MAX ? shift_below(maximum) : 0; }

// Forward scales after it has subtracted the maximum, so that large logits keep their digits.
INLINE real scaled(real value, real scale) { return SCALES ? value * scale : value; }

INLINE void add_term(ExpSum *terms, real x, real dy, real shift, real scale)
{
    const real gap = scaled(x - shift, scale);
    if (BACKWARD) terms->sum += LOG ? dy : dy * x;
    else if (LOG) add_exp(terms, gap, quick_exp_of_half(gap));
    else terms->sum += quick_exp(gap);
}

INLINE void add_summary(ExpSum *terms, const Summary part, real shift, real scale)
{
    const real gap = scaled(part.maximum - shift, scale), root = quick_exp_of_half(gap);
    if (COUNTS_TIES) add_exp_part(terms, gap, root, part.total);
    else if (!SUBTRACTS_MAX || gap == 0) terms->sum += part.total;
    else terms->sum = fma(root, root * part.total, terms->sum);
}

INLINE real total_of(const ExpSum terms) { return COUNTS_TIES ? excess_of(terms) : terms.sum; }

// The total of the terms of a whole team. `scratch` holds SUM_FIELDS * TEAM_SCRATCH reals.
INLINE real team_total(ExpSum terms, const int team, LOCAL real *scratch)
{
    team_reduce(SUM, (real *)&terms, SUM_FIELDS, team, scratch);
    return total_of(terms);
}

INLINE real normaliser_of(real total, real empty_scale)
{
    if (BACKWARD) return total;
    if (LOG) return log1p(total);
    // An infinite total, which only the fast algorithm meets, must spoil the whole row.
    return total == 0 ? empty_scale : SUBTRACTS_MAX ? quick_reciprocal(total) : 1 / total + (total - total);
}

INLINE real result_of(real x, real dy, real shift, real normaliser, real scale)
{
    if (BACKWARD) return scaled(LOG ? dy - quick_exp(x) * normaliser : x * (dy - normaliser), scale);
    const real gap = scaled(x - shift, scale);
    return LOG ? gap - normaliser : quick_exp(gap) * normaliser;
}

// This is a macro so that `old` is not read unless it counts.
#define blend(result, old) (BLENDS ? out_scale * (result) + (accumulate == 0 ? 0 : accumulate * (old)) : (result))

INLINE Vec results_of(GLOBAL const out_t *out, const Vec x, const Vec dy, const Vec shifts, const Vec normalisers,
                      real scale, real out_scale, real accumulate)
{
    const Vec old = BLENDS && accumulate != 0 ? load_vec(out) : splat(0);
    Vec results;
    EACH_LANE(lane)
        results.at[lane] = blend(result_of(x.at[lane], dy.at[lane], shifts.at[lane], normalisers.at[lane], scale),
                                 old.at[lane]);
    return results;
}

// A team merges the summaries of one row's parts.
INLINE Summary merge_summaries(GLOBAL const Summary *parts, int count, const int team, real scale, LOCAL real *scratch)
{
    const int member = thread_id() % team;
    Summary whole = {-INFINITY, 0};
    if (SUBTRACTS_MAX) {
        for (int i = member; i < count; i += team) whole.maximum = fmax(whole.maximum, parts[i].maximum);
        team_reduce(MAX, &whole.maximum, 1, team, scratch);
    }
    ExpSum terms = {0, 0};
    for (int i = member; i < count; i += team) add_summary(&terms, parts[i], shift_of(whole.maximum), scale);
    whole.total = team_total(terms, team, scratch);
    return whole;
}
