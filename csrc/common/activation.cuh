// The maths of kernels/activations.py, on one value. Every function maps 0 to 0, and NaN to a NaN value and slope.
#pragma once
#include "common/floats.cuh"

enum class Function { SILU, GELU, GELU_TANH, RELU, RELU2 };
enum class Gating { NONE, HALVES, INTERLEAVED };

struct Point { float value, slope; };

DEVICE float fast_exp(float x, float factor) { return fast_exp2(x * (factor * 1.4426950408889634f)); }
DEVICE float sigmoid(float x, float factor) { return fast_reciprocal(1.0f + fast_exp(x, -factor)); }

template <Function FUNCTION>
DEVICE Point curve(float x, float alpha) {
  if constexpr (FUNCTION == Function::SILU) {
    const float s = sigmoid(x, alpha), value = x * s;
    return {value, fmaf(alpha * value, 1.0f - s, s)};
  } else if constexpr (FUNCTION == Function::GELU) {
    const float below = fmaf(0.5f, erff(x * 0.7071067811865476f), 0.5f);
    return {x * below, fmaf(x * 0.3989422804014327f, fast_exp(x * x, -0.5f), below)};
  } else if constexpr (FUNCTION == Function::GELU_TANH) {
    constexpr float FACTOR = 1.5957691216057308f, CUBIC = 0.044715f;  // (1 + tanh(z)) / 2 is sigmoid(2 z)
    const float square = x * x, s = sigmoid(x * fmaf(CUBIC, square, 1.0f), FACTOR), value = x * s;
    return {value, fmaf(value * (1.0f - s), fmaf(3 * CUBIC * FACTOR, square, FACTOR), s)};
  } else {
    const float positive = x < 0 ? 0.0f : x;
    if constexpr (FUNCTION == Function::RELU) return {positive, x > 0 ? 1.0f : positive};
    else return {positive * positive, 2 * positive};
  }
}

// One value of the weighted result, and what a gradient of it gives gate, up and the weight.
struct Terms { float result, dgate, dup, dweight; };

struct Shape { float alpha, limit, offset; };

// Unless SHAPED, alpha is 1 and there is no limit or offset.
template <Function FUNCTION, Gating GATING, bool SHAPED>
struct Activation : Shape {
  DEVICE Terms operator()(float gate, float up, float weight, float grad) const {
    const bool gate_held = SHAPED && gate > limit, up_held = SHAPED && fabsf(up) > limit;
    const Point f = curve<FUNCTION>(gate_held ? limit : gate, SHAPED ? alpha : 1.0f);
    if constexpr (GATING == Gating::NONE) up = 1.0f;
    else if constexpr (SHAPED) up = (up_held ? copysignf(limit, up) : up) + offset;
    const float weighted = f.value * weight, grad_up = grad * up;
    return {up * weighted, grad_up * weight * (gate_held ? 0.0f : f.slope), grad * (up_held ? 0.0f : weighted),
            f.value * grad_up};
  }
};
