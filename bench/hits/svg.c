/* Draws the charts of `offload-bench hits`. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/chart.h"
#include "bench/hits/hits.h"
#include "io/base/basics.h"

static const CurveStyle BOUND_STYLE = {.colour = "#57606a", .dashes = "7 5", .width = 1.75};

static CurveStyle variant_style(const HitReport *report, size_t index) {
    return &report->variants[index] == report->belady ? BOUND_STYLE : chart_style(index);
}

typedef struct {
    FILE *out;
    const HitReport *report;
    const Sweep *sweep;
    size_t size;        /* which of the sweep's sizes the panel shows, if it shows only one */
    ChartPoint *points; /* room for the longest curve */
} ChartPanel;

/* Returns where a value lies on an axis from 0 to `last`. An axis with only one value has it in the middle.
 */
static double along(double value, double last) {
    return last > 0 ? value / last : 0.5;
}

static void draw_frame(const ChartPanel *panel, const char *title, const char *axis_title) {
    FILE *out = panel->out;
    const Sweep *sweep = panel->sweep;
    const TraceHeader *header = &sweep->header;
    fprintf(out, "<text x='20' y='28' font-size='17' font-weight='bold' fill='#1f2328'>%s: ", title);
    chart_write_text(out, header->model);
    fputs("</text>\n<text x='20' y='47'>", out);
    chart_write_text(out, sweep->name);
    fprintf(out, ": %" PRIu64 " tokens, %u layers choosing %u of %u experts", sweep->decoded, header->layers,
            header->top_k, header->experts);
    if (sweep->counts[0].vram_slots > 0)
        fprintf(out, ", %u more slots in VRAM", sweep->counts[0].vram_slots);
    if (panel->report->prefer_cached)
        fputs("; +prefer is simulated", out);
    fputs("</text>\n", out);
    chart_draw_axes(out, axis_title);
}

/* Marks an axis from 0 to `last` in round steps. */
static void draw_round_ticks(FILE *out, uint64_t last, const char *unit) {
    enum { MOST_STEPS = 8 };
    uint64_t power = 1;
    while (last > 5 * power * MOST_STEPS)
        power *= 10;
    uint64_t step = 5 * power;
    if (last <= power * MOST_STEPS)
        step = power;
    else if (last <= 2 * power * MOST_STEPS)
        step = 2 * power;
    for (uint64_t value = 0; value <= last; value += step)
        chart_draw_tick(out, along((double)value, (double)last), (double)value, unit);
}

/* Draws a curve for each variant, the first on top. `plot` fills in the panel's points, and returns how many.
 */
static void draw_variants(const ChartPanel *panel, size_t (*plot)(const ChartPanel *, size_t variant)) {
    const HitReport *report = panel->report;
    for (size_t left = report->shown_count; left > 0; left--) {
        size_t index = left - 1;
        CurveStyle style = variant_style(report, index);
        chart_draw_curve(panel->out, panel->points, plot(panel, index), style);
        chart_draw_legend_row(panel->out, index, report->shown_count, report->variants[index].label, style);
    }
}

/* ---- Hit rate against cache size ---- */

/* The axis is logarithmic, since small caches are where policies differ. */
static double size_position(const Sweep *sweep, size_t size) {
    double first = sweep_share(sweep, 0);
    return along(log(sweep_share(sweep, size) / first),
                 log(sweep_share(sweep, sweep->size_count - 1) / first));
}

static size_t plot_sizes(const ChartPanel *panel, size_t variant) {
    const Sweep *sweep = panel->sweep;
    for (size_t size = 0; size < sweep->size_count; size++)
        panel->points[size] = (ChartPoint){size_position(sweep, size),
                                           counts_hit_rate(&sweep_counts(sweep, variant, size)->total)};
    return sweep->size_count;
}

static void draw_sizes(const ChartPanel *panel) {
    const Sweep *sweep = panel->sweep;
    draw_frame(panel, "Expert cache hit rate", "Cache size: share of all experts, and slots");
    double free_from = 0;
    for (size_t size = 0; size < sweep->size_count; size++) {
        double x = size_position(sweep, size);
        if (chart_x(x) < free_from)
            continue;
        free_from = chart_x(x) + TICK_WIDTH;
        chart_draw_tick(panel->out, x, round(1000 * sweep_share(sweep, size)) / 10, "%");
        fprintf(panel->out, "<text x='%.1f' y='%d' text-anchor='middle' font-size='11'>%u</text>\n",
                chart_x(x), BOTTOM + 34, sweep_counts(sweep, 0, size)->slots);
    }
    draw_variants(panel, plot_sizes);
}

/* ---- Hit rate by layer, and over time ---- */

static void draw_frame_of_size(const ChartPanel *panel, const char *subject, const char *axis_title) {
    char title[96];
    snprintf(title, sizeof title, "Hit rate %s with %u slots (%.3g%%)", subject,
             sweep_counts(panel->sweep, 0, panel->size)->slots, 100 * sweep_share(panel->sweep, panel->size));
    draw_frame(panel, title, axis_title);
}

static size_t plot_layers(const ChartPanel *panel, size_t variant) {
    const HitCounts *counts = sweep_counts(panel->sweep, variant, panel->size);
    uint32_t layers = panel->sweep->header.layers;
    for (uint32_t layer = 0; layer < layers; layer++)
        panel->points[layer] =
            (ChartPoint){along(layer, layers - 1), counts_hit_rate(&counts->layers[layer])};
    return layers;
}

static void draw_layers(const ChartPanel *panel) {
    draw_frame_of_size(panel, "by layer", "MoE layer");
    draw_round_ticks(panel->out, panel->sweep->header.layers - 1, "");
    draw_variants(panel, plot_layers);
}

/* Each point stands at the middle of its period. */
static size_t plot_time(const ChartPanel *panel, size_t variant) {
    const HitCounts *counts = sweep_counts(panel->sweep, variant, panel->size);
    uint64_t decoded = panel->sweep->decoded;
    size_t periods = divide_up(decoded, counts->period_tokens);
    for (size_t period = 0; period < periods; period++) {
        uint64_t start = period * counts->period_tokens;
        uint64_t end = min_u64(start + counts->period_tokens, decoded);
        panel->points[period] = (ChartPoint){along((double)(start + end) / 2, (double)decoded),
                                             counts_hit_rate(&counts->periods[period])};
    }
    return periods;
}

static void draw_time(const ChartPanel *panel) {
    char axis_title[64];
    snprintf(axis_title, sizeof axis_title, "Decoded tokens, %" PRIu64 " to a point",
             panel->sweep->counts[0].period_tokens);
    draw_frame_of_size(panel, "over time", axis_title);
    draw_round_ticks(panel->out, panel->sweep->decoded, "");
    draw_variants(panel, plot_time);
}

/* ---- Popularity ---- */

enum { POPULARITY_STEPS = 100 };
static const char LONGEST_POPULARITY_LABEL[] = "most skewed: layer 1023";

static int compare_descending(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first;
    uint64_t b = *(const uint64_t *)second;
    if (a == b)
        return 0;
    return a > b ? -1 : 1;
}

/* Plots the share of all uses that goes to the most used experts, against their share of the experts.
 * `sorted` is scratch for `count` values. Returns the area under the curve, which is larger the more skewed
 * the use is. */
static double plot_popularity(const ChartPanel *panel, const uint64_t *uses, size_t count, uint64_t *sorted) {
    memcpy(sorted, uses, count * sizeof *uses);
    qsort(sorted, count, sizeof *sorted, compare_descending);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += sorted[i];
    double area = 0;
    uint64_t covered = 0;
    size_t taken = 0;
    for (size_t step = 0; step <= POPULARITY_STEPS; step++) {
        for (; taken < count * step / POPULARITY_STEPS; taken++)
            covered += sorted[taken];
        panel->points[step] = (ChartPoint){(double)taken / (double)count, (double)covered / (double)total};
        area += panel->points[step].y / POPULARITY_STEPS;
    }
    return area;
}

static Status draw_popularity(const ChartPanel *panel) {
    const Sweep *sweep = panel->sweep;
    size_t experts = sweep->header.experts;
    size_t keys = sweep->header.layers * experts;
    uint64_t *sorted = calloc(keys, sizeof *sorted);
    if (!sorted)
        return FAIL_NO_MEMORY();
    draw_frame(panel, "Share of uses that go to the most popular experts",
               "Share of the experts, most used first");
    draw_round_ticks(panel->out, 100, "%");

    uint32_t most_skewed = 0;
    uint32_t most_even = 0;
    double largest_area = 0;
    double smallest_area = INFINITY;
    for (uint32_t layer = 0; layer < sweep->header.layers; layer++) {
        double area = plot_popularity(panel, sweep->popularity + layer * experts, experts, sorted);
        if (area > largest_area)
            most_skewed = layer;
        if (area < smallest_area)
            most_even = layer;
        largest_area = fmax(largest_area, area);
        smallest_area = fmin(smallest_area, area);
    }

    struct {
        const uint64_t *uses;
        size_t count;
        char label[32];
    } curves[] = {{.uses = sweep->popularity, .count = keys, .label = "whole model"},
                  {.uses = sweep->popularity + most_skewed * experts, .count = experts},
                  {.uses = sweep->popularity + most_even * experts, .count = experts}};
    snprintf(curves[1].label, sizeof curves[1].label, "most skewed: layer %u", most_skewed);
    snprintf(curves[2].label, sizeof curves[2].label, "most even: layer %u", most_even);
    size_t rows = COUNT_OF(curves) + 1;
    for (size_t i = 0; i < COUNT_OF(curves); i++) {
        plot_popularity(panel, curves[i].uses, curves[i].count, sorted);
        chart_draw_curve(panel->out, panel->points, POPULARITY_STEPS + 1, chart_style(i));
        chart_draw_legend_row(panel->out, i, rows, curves[i].label, chart_style(i));
    }
    fprintf(panel->out, "<path d='M%.1f %dL%.1f %d'", chart_x(0), BOTTOM, chart_x(1), TOP);
    chart_write_stroke(panel->out, BOUND_STYLE);
    chart_draw_legend_row(panel->out, rows - 1, rows, "equal use", BOUND_STYLE);
    free(sorted);
    return STATUS_OK;
}

/* ---- The whole picture ---- */

static size_t panels_of(const Sweep *sweep, ChartKind kind) {
    return kind == CHART_LAYERS || kind == CHART_TIME ? sweep->size_count : 1;
}

static Status draw_panel(ChartPanel panel, ChartKind kind, size_t position) {
    size_t most_points =
        max_u64(max_u64(MOST_SIZES, MOST_PERIODS), max_u64(POPULARITY_STEPS + 1, panel.sweep->header.layers));
    panel.points = calloc(most_points, sizeof *panel.points);
    if (!panel.points)
        return FAIL_NO_MEMORY();
    Status status = STATUS_OK;
    fprintf(panel.out, "<g transform='translate(0 %zu)'>\n", position * PANEL_HEIGHT);
    if (kind == CHART_SIZES)
        draw_sizes(&panel);
    else if (kind == CHART_LAYERS)
        draw_layers(&panel);
    else if (kind == CHART_TIME)
        draw_time(&panel);
    else
        status = draw_popularity(&panel);
    fputs("</g>\n", panel.out);
    free(panel.points);
    return status;
}

static size_t longest_label(const HitReport *report, ChartKind kind) {
    if (kind == CHART_POPULARITY)
        return strlen(LONGEST_POPULARITY_LABEL);
    size_t longest = 0;
    for (size_t index = 0; index < report->shown_count; index++)
        longest = max_u64(longest, strlen(report->variants[index].label));
    return longest;
}

Status hits_draw_svg(const HitReport *report, ChartKind kind, const char *caption, FILE *out) {
    size_t width = LEGEND_TEXT + (longest_label(report, kind) + 1) * LETTER_WIDTH;
    size_t height = caption ? CAPTION_HEIGHT : 0;
    for (size_t i = 0; i < report->sweep_count; i++)
        height += panels_of(&report->sweeps[i], kind) * PANEL_HEIGHT;
    chart_begin(out, width, height, kind == CHART_POPULARITY ? "Expert popularity" : "Expert cache hit rate");
    size_t position = 0;
    for (const Sweep *sweep = report->sweeps; sweep < report->sweeps + report->sweep_count; sweep++) {
        for (size_t size = 0; size < panels_of(sweep, kind); size++) {
            TRY(draw_panel((ChartPanel){.out = out, .report = report, .sweep = sweep, .size = size}, kind,
                           position));
            position++;
        }
    }
    if (caption) {
        fprintf(out, "<text x='20' y='%zu' font-size='11'>", height - 12);
        chart_write_text(out, caption);
        fputs("</text>\n", out);
    }
    fputs("</svg>\n", out);
    return STATUS_OK;
}
