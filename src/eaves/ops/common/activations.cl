// The C forms of the records in activations.py, each a function of one element and its `_backward`.
// The constant ACTIVATION names one of them, so a name without its functions does not compile.

INLINE real identity(real z, real slope) { return z; }
INLINE real identity_backward(real dy, real z, real slope) { return dy; }

// NaN passes through these two.
#if ARCH >= 80 && !REAL_IS_DOUBLE
INLINE real at_least(real z, real low)
{
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(low));
    return z;
}

INLINE real at_most(real z, real high)
{
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(high));
    return z;
}
#else
INLINE real at_least(real z, real low) { return z <= low ? low : z; }
INLINE real at_most(real z, real high) { return z >= high ? high : z; }
#endif

// Each test is false for NaN, whose gradient therefore passes through.
INLINE real relu(real z, real slope) { return at_least(z, 0); }
INLINE real relu_backward(real dy, real z, real slope) { return z <= 0 ? 0 : dy; }

INLINE real relu6(real z, real slope) { return at_most(at_least(z, 0), 6); }
INLINE real relu6_backward(real dy, real z, real slope) { return z <= 0 || z >= 6 ? 0 : dy; }

INLINE real leaky_relu(real z, real slope) { return z > 0 ? z : z * slope; }
INLINE real leaky_relu_backward(real dy, real z, real slope) { return z > 0 ? dy : dy * slope; }

INLINE real hardswish(real z, real slope) { return z * fmin(fmax((z + 3) * (REAL(1) / 6), REAL(0)), REAL(1)); }

INLINE real hardswish_backward(real dy, real z, real slope)
{
    // Two selects, where a nested test would become a branch.
    const real ramp = fma(z, REAL(1) / 3, REAL(0.5f)), scaled = dy * (z < 3 ? ramp : 1);
    return z <= -3 ? 0 : scaled;
}

INLINE real sigmoid(real z) { return quick_reciprocal(1 + quick_exp(-z)); }
INLINE real silu(real z, real slope) { return z * sigmoid(z); }

INLINE real silu_backward(real dy, real z, real slope)
{
    const real gate = sigmoid(z);
    return dy * (gate * (1 + z * (1 - gate)));
}

#if REAL_IS_DOUBLE
#define DENSITY_AT_ZERO 0.39894228040143267794
INLINE real bell_curve(real z) { return exp(-0.5 * z * z); }
INLINE real normal_cdf(real z) { return 0.5 * erfc(z * -0.70710678118654752440); }
#else
#define DENSITY_AT_ZERO 0.39894228f
INLINE real bell_curve(real z) { return quick_exp_of_half(-z * z); }

// normal.py explains this formula and derives its coefficients. It takes a third of the instructions of `erfc`.
INLINE real normal_cdf(real z)
{
    const real coefficients[] = {0.120425116f, 0.110339056f, 0.15674932f, -0.0390082162f, 0.234568208f, -0.0830743094f};
    const real t = quick_reciprocal(fma(fabs(z), 0.3f, 1.0f));
    real polynomial = coefficients[5];
    EACH(i, 5) polynomial = fma(polynomial, t, coefficients[4 - i]);
    const real tail = polynomial * t * bell_curve(z);
    return z < 0 ? tail : 1 - tail;
}
#endif

INLINE real gelu(real z, real slope) { return z * normal_cdf(z); }

INLINE real gelu_backward(real dy, real z, real slope)
{
    return dy * fma(z * DENSITY_AT_ZERO, bell_curve(z), normal_cdf(z));
}

// activations.py explains why GELU's tanh form is written with a sigmoid, and why the square has a cap.
#if REAL_IS_DOUBLE
#define LOGIT_LINEAR 1.5957691216057307118
#define LOGIT_CUBIC 0.071354816272600248776
#else
#define LOGIT_LINEAR 1.59576912f
#define LOGIT_CUBIC 0.0713548163f
#endif

INLINE real gelu_tanh(real z, real slope) { return z * sigmoid(z * fma(z * z, LOGIT_CUBIC, LOGIT_LINEAR)); }

INLINE real gelu_tanh_backward(real dy, real z, real slope)
{
    const real square = fmin(z * z, REAL(10000)), gate = sigmoid(z * fma(square, LOGIT_CUBIC, LOGIT_LINEAR));
    return dy * fma(gate * (1 - gate) * z, fma(square, 3 * LOGIT_CUBIC, LOGIT_LINEAR), gate);
}

#define STEEPNESS (REAL(1702) / 1000)
INLINE real quick_gelu(real z, real slope) { return z * sigmoid(STEEPNESS * z); }

INLINE real quick_gelu_backward(real dy, real z, real slope)
{
    const real gate = sigmoid(STEEPNESS * z);
    return dy * fma(gate * (1 - gate) * z, STEEPNESS, gate);
}

#define PASTE(a, b) a##b
#define WITH_SUFFIX(name, suffix) PASTE(name, suffix)

INLINE real activate(real z, real slope) { return ACTIVATION(z, slope); }
INLINE real activate_backward(real dy, real z, real slope) { return WITH_SUFFIX(ACTIVATION, _backward)(dy, z, slope); }

// An activation that keeps a mask has two gradients: dy, as at z = 1, and the one at z = -1.
INLINE bool mask_bit(real z) { return activate_backward(1, z, 0) != 0; }
INLINE real masked_backward(real dy, bool bit, real slope) { return bit ? dy : activate_backward(dy, -1, slope); }
