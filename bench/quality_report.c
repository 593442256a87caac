/* The table, the JSON and the chart of `offload-bench quality`. */
#include <math.h>

#include "bench/chart.h"
#include "bench/quality.h"

/* The horizontal axis of the chart has this many steps. */
enum { DIVERGENCE_STEPS = 5 };

static const char *const kv_names[] = {
    [OFFLOAD_KV_F16] = "f16",       [OFFLOAD_KV_F32] = "f32",       [OFFLOAD_KV_Q8_0] = "q8_0",
    [OFFLOAD_KV_BITS_2] = "2 bits", [OFFLOAD_KV_BITS_3] = "3 bits", [OFFLOAD_KV_BITS_3_5] = "3.5 bits",
    [OFFLOAD_KV_BITS_4] = "4 bits"};

/* Returns a run's misses as a share of the exact model's. */
static double share_of_misses(const QualityReport *report, const QualityRun *run) {
    return report->runs[0].misses > 0 ? run->misses / report->runs[0].misses : 1;
}

void quality_print_table(const QualityReport *report) {
    printf("%u tokens, with %u of %u experts cached. The first row is the exact model.\n\n", report->tokens,
           report->cache_slots, report->experts);
    printf("%8s %9s %13s %8s %7s %11s %10s %11s\n", "strength", "KV cache", "misses/token", "of exact",
           "tok/s", "divergence", "same best", "perplexity");
    for (const QualityRun *run = report->runs; run < report->runs + report->run_count; run++)
        printf("%8g %9s %13.1f %7.0f%% %7.1f %11.4f %9.1f%% %11.3f\n", run->strength, kv_names[run->kv_type],
               run->misses, 100 * share_of_misses(report, run), run->tokens_per_second, run->divergence,
               100 * run->agreement, run->perplexity);
}

int quality_print_json(const QualityReport *report) {
    json_t *runs = json_array();
    for (const QualityRun *run = report->runs; run < report->runs + report->run_count; run++)
        json_array_append_new(runs,
                              json_pack("{s:f,s:s,s:f,s:f,s:f,s:f,s:f,s:f}", "strength", run->strength,
                                        "kv_cache", kv_names[run->kv_type], "misses_per_token", run->misses,
                                        "bytes_per_token", run->bytes_read, "tok_s", run->tokens_per_second,
                                        "kl_divergence", run->divergence, "top_token_agreement",
                                        run->agreement, "perplexity", run->perplexity));
    return output_json(json_pack("{s:I,s:I,s:I,s:o}", "tokens", (json_int_t)report->tokens, "cache_slots",
                                 (json_int_t)report->cache_slots, "experts", (json_int_t)report->experts,
                                 "runs", runs));
}

/* Returns the least of 0.001, 0.002, 0.005, 0.01 and so on whose steps reach every run's divergence. */
static double divergence_step(const QualityReport *report) {
    static const double multiples[] = {1, 2, 5};
    double largest = 0;
    for (size_t i = 0; i < report->run_count; i++)
        largest = fmax(largest, report->runs[i].divergence);
    for (int i = 0;; i++) {
        int exponent = i / 3 - 3;
        double step = multiples[i % 3] * pow(10, exponent);
        if (DIVERGENCE_STEPS * step >= largest)
            return step;
    }
}

void quality_draw_svg(const QualityReport *report, FILE *out) {
    static const char *const labels[] = {"misses, of exact", "same best token"};
    chart_begin(out, LEGEND_TEXT + 17 * LETTER_WIDTH, PANEL_HEIGHT, "Misses against divergence");
    fputs(
        "<text x='20' y='28' font-size='17' font-weight='bold' fill='#1f2328'>Misses against divergence, by "
        "strength</text>\n<text x='20' y='47'>",
        out);
    chart_write_text(out, report->model);
    fprintf(out, ": %u tokens, %u of %u experts cached</text>\n", report->tokens, report->cache_slots,
            report->experts);
    chart_draw_axes(out, "KL divergence from the exact model");
    double step = divergence_step(report);
    for (int i = 0; i <= DIVERGENCE_STEPS; i++)
        chart_draw_tick(out, (double)i / DIVERGENCE_STEPS, i * step, "");

    ChartPoint curves[2][MAX_STRENGTHS + 2];
    for (size_t i = 0; i < report->run_count; i++) {
        const QualityRun *run = &report->runs[i];
        double x = run->divergence / (DIVERGENCE_STEPS * step);
        curves[0][i] = (ChartPoint){x, fmin(share_of_misses(report, run), 1)};
        curves[1][i] = (ChartPoint){x, run->agreement};
        fprintf(out, "<text x='%.1f' y='%.1f' text-anchor='end'>%g</text>\n", chart_x(x) - 4,
                chart_y(curves[0][i].y) + 16, run->strength);
    }
    for (size_t i = 0; i < 2; i++) {
        chart_draw_curve(out, curves[i], report->run_count, chart_style(i));
        chart_draw_legend_row(out, i, 2, labels[i], chart_style(i));
    }
    fputs("</svg>\n", out);
}
