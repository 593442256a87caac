/* Hit rate against cache size. The size axis is logarithmic, since small caches are where policies
 * differ. Curves differ in dash as well as colour, and each is named where it starts. */
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "bench/hits/hits.h"

enum {
    WIDTH = 760,
    PANEL_HEIGHT = 440,
    CAPTION_HEIGHT = 22,
    LEFT = 64,
    FIRST_X = LEFT + 84, /* the curves' names lie between the axis and their first points */
    RIGHT = WIDTH - 32,
    TOP = 68,
    BOTTOM = PANEL_HEIGHT - 70,
    LABEL_HEIGHT = 16,
    TICK_WIDTH = 44,
};

static const struct {
    const char *colour, *dashes;
    double width;
} STYLES[RULE_COUNT] = {
    [RULE_LFU] = {"#0b62c4", "none", 3},
    [RULE_LRU] = {"#c8500a", "none", 1.75},
    [RULE_LFU_PLAIN] = {"#1a7f56", "2 4", 1.75},
    [RULE_BELADY] = {"#57606a", "7 5", 1.75},
};

static void write_escaped(FILE *out, const char *text) {
    while (*text) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &code);
        if (length < 1 || code < ' ' || code == 0xfffe || code == 0xffff)
            fputc('?', out);
        else if (code == '<' || code == '>' || code == '&')
            fprintf(out, "&#%d;", code);
        else
            fwrite(text, 1, (size_t)length, out);
        text += length < 1 ? 1 : length;
    }
}

static double x_of(const Sweep *sweep, size_t size) {
    double first = sweep_share(sweep, 0), last = sweep_share(sweep, sweep->size_count - 1);
    if (sweep->size_count == 1)
        return (FIRST_X + RIGHT) / 2.0;
    return FIRST_X + (RIGHT - FIRST_X) * log(sweep_share(sweep, size) / first) / log(last / first);
}

static double y_of(double hit_rate) {
    return BOTTOM - (BOTTOM - TOP) * hit_rate;
}

static void draw_titles(FILE *out, const Sweep *sweep) {
    const TraceHeader *header = &sweep->header;
    fputs("<text x='20' y='28' font-size='17' font-weight='bold' fill='#1f2328'>Expert cache hit rate: ",
          out);
    write_escaped(out, header->model);
    fputs("</text>\n<text x='20' y='47'>", out);
    write_escaped(out, sweep->name);
    fprintf(out, ": %zu tokens, %u layers choosing %u of %u experts, no prefetch</text>\n", sweep->decoded,
            header->layers, header->top_k, header->experts);
    fprintf(out,
            "<text x='%d' y='%d' text-anchor='middle'>Cache size: share of all experts, and slots</text>\n",
            (LEFT + RIGHT) / 2, BOTTOM + 56);
}

static void draw_axes(FILE *out, const Sweep *sweep) {
    for (int percent = 0; percent <= 100; percent += 20) {
        double y = y_of(percent / 100.0);
        fprintf(out, "<path d='M%d %.1fH%d' stroke='%s'/>\n", LEFT, y, RIGHT,
                percent ? "#e6e9ed" : "#8c959f");
        fprintf(out, "<text x='%d' y='%.1f' text-anchor='end'>%d%%</text>\n", LEFT - 8, y + 4, percent);
    }
    double free_from = 0;
    for (size_t size = 0; size < sweep->size_count; size++) {
        double x = x_of(sweep, size), percent = 100 * sweep_share(sweep, size);
        if (x < free_from)
            continue;
        free_from = x + TICK_WIDTH;
        fprintf(out, "<path d='M%.1f %dv5' stroke='#8c959f'/>\n", x, BOTTOM);
        fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle' fill='#1f2328'>%.*g%%</text>\n", x,
                BOTTOM + 19, percent < 10 ? 2 : 3, percent);
        fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle' font-size='11'>%u</text>\n", x, BOTTOM + 34,
                sweep->tallies[RULE_LRU][size].slots);
    }
}

static void draw_curve(FILE *out, const Sweep *sweep, ReplayPolicy rule) {
    fprintf(out, "<polyline fill='none' stroke='%s' stroke-width='%g' stroke-dasharray='%s' points='",
            STYLES[rule].colour, STYLES[rule].width, STYLES[rule].dashes);
    for (size_t size = 0; size < sweep->size_count; size++)
        fprintf(out, "%s%.1f,%.1f", size ? " " : "", x_of(sweep, size),
                y_of(sweep_hit_rate(sweep, rule, size)));
    fputs("'/>\n", out);
    for (size_t size = 0; size < sweep->size_count; size++)
        fprintf(out, "<circle cx='%.1f' cy='%.1f' r='%g' fill='%s'/>\n", x_of(sweep, size),
                y_of(sweep_hit_rate(sweep, rule, size)), STYLES[rule].width + 0.75, STYLES[rule].colour);
}

/* From the lowest curve up, each name is pushed clear of the one below and leaves room for the rest. */
static void draw_names(FILE *out, const HitReport *report, const Sweep *sweep) {
    bool named[RULE_COUNT] = {false};
    double lowest_free = BOTTOM - 4;
    for (size_t left = report->rule_count; left-- > 0;) {
        ReplayPolicy lowest = RULE_LFU;
        double y = -INFINITY;
        for (size_t i = 0; i < report->rule_count; i++) {
            ReplayPolicy rule = report->rules[i];
            double start = y_of(sweep_hit_rate(sweep, rule, 0)) + 4;
            if (!named[rule] && start > y) {
                lowest = rule;
                y = start;
            }
        }
        named[lowest] = true;
        y = fmin(fmax(y, TOP + 4 + (double)left * LABEL_HEIGHT), lowest_free);
        lowest_free = y - LABEL_HEIGHT;
        fprintf(out, "<text x='%.1f' y='%.1f' text-anchor='end' font-weight='bold' fill='%s'>%s</text>\n",
                x_of(sweep, 0) - 10, y, STYLES[lowest].colour, RULE_NAMES[lowest]);
    }
}

void hits_draw_svg(const HitReport *report, const char *caption, FILE *out) {
    size_t height = report->sweep_count * PANEL_HEIGHT + (caption ? CAPTION_HEIGHT : 0);
    fprintf(out,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%zu' viewBox='0 0 %d %zu' role='img' "
            "font-family='Helvetica, Arial, sans-serif' font-size='13' fill='#57606a'>\n"
            "<title>Expert cache hit rate against cache size</title>\n"
            "<rect width='100%%' height='100%%' fill='#fff'/>\n",
            WIDTH, height, WIDTH, height);
    for (size_t panel = 0; panel < report->sweep_count; panel++) {
        const Sweep *sweep = &report->sweeps[panel];
        fprintf(out, "<g transform='translate(0 %zu)'>\n", panel * PANEL_HEIGHT);
        draw_titles(out, sweep);
        draw_axes(out, sweep);
        for (size_t i = report->rule_count; i-- > 0;)
            draw_curve(out, sweep, report->rules[i]);
        draw_names(out, report, sweep);
        fputs("</g>\n", out);
    }
    if (caption) {
        fprintf(out, "<text x='20' y='%zu' font-size='11'>", height - 12);
        write_escaped(out, caption);
        fputs("</text>\n", out);
    }
    fputs("</svg>\n", out);
}
