#pragma once

__device__ inline float soft_shrink(float x, float threshold) { return copysignf(fmaxf(fabsf(x) - threshold, 0), x); }
