/* bench/scripts/fit_hit_rates.py writes this file from recorded traces. Run it again to change it. */
#include "runtime/plan/hit_curves.h"

const double CURVE_SHARES[CURVE_POINTS] = {0.01, 0.02, 0.05, 0.10, 0.15, 0.25, 0.35, 0.50, 0.75};

const MeasuredCurve MEASURED_CURVES[] = {
    {.model = "DeepSeek-V2-Lite",
     .shape = {.layers = 26, .experts = 64, .top_k = 6},
     .hit_rates = {0.040, 0.092, 0.200, 0.311, 0.390, 0.515, 0.616, 0.744, 0.902}},
    {.model = "Gemma-4-26B-A4B-it",
     .shape = {.layers = 30, .experts = 128, .top_k = 6},
     .hit_rates = {0.127, 0.229, 0.425, 0.603, 0.702, 0.824, 0.904, 0.959, 0.979}},
    {.model = "Kimi-Linear-48B-A3B",
     .shape = {.layers = 26, .experts = 256, .top_k = 8},
     .hit_rates = {0.189, 0.308, 0.468, 0.588, 0.652, 0.742, 0.805, 0.874, 0.937}},
    {.model = "Mixtral-8x7B",
     .shape = {.layers = 32, .experts = 8, .top_k = 2},
     .hit_rates = {0.000, 0.038, 0.122, 0.252, 0.351, 0.495, 0.600, 0.729, 0.889}},
    {.model = "OLMoE-1B-7B",
     .shape = {.layers = 16, .experts = 64, .top_k = 8},
     .hit_rates = {0.015, 0.084, 0.256, 0.421, 0.522, 0.660, 0.756, 0.862, 0.959}},
    {.model = "Qwen1.5-MoE-A2.7B",
     .shape = {.layers = 24, .experts = 60, .top_k = 4},
     .hit_rates = {0.053, 0.104, 0.198, 0.294, 0.361, 0.466, 0.557, 0.682, 0.863}},
    {.model = "Qwen3-30B-A3B",
     .shape = {.layers = 48, .experts = 128, .top_k = 8},
     .hit_rates = {0.121, 0.238, 0.464, 0.635, 0.729, 0.843, 0.910, 0.963, 0.992}},
    {.model = "gpt-oss-120b",
     .shape = {.layers = 36, .experts = 128, .top_k = 4},
     .hit_rates = {0.144, 0.238, 0.401, 0.555, 0.653, 0.774, 0.847, 0.912, 0.956}},
    {.model = "gpt-oss-20b",
     .shape = {.layers = 24, .experts = 32, .top_k = 4},
     .hit_rates = {0.026, 0.092, 0.251, 0.429, 0.548, 0.703, 0.809, 0.907, 0.975}},
    {.model = "granite-3.0-3b-a800m-instruct",
     .shape = {.layers = 32, .experts = 40, .top_k = 8},
     .hit_rates = {0.015, 0.060, 0.173, 0.317, 0.429, 0.595, 0.715, 0.842, 0.957}},
    {0},
};

const HitRateFit SHAPE_FIT = {
    .constant = -0.017,
    .share = 0.986,
    .sparsity = 0.878,
    .shared_experts = -0.868,
    .margin = 0.972,
};

const HitRateFit PROFILE_FIT = {
    .constant = 0.181,
    .share = 0.741,
    .sparsity = 0.640,
    .shared_experts = -0.726,
    .popularity = 0.242,
    .margin = 0.943,
};
