#include "bench/chart.h"

#include <math.h>
#include <utf8proc.h>

#include "io/base/basics.h"

/* A curve with more points than this has no dots on them. */
enum { MOST_DOTS = 16 };

static const char *const COLOURS[] = {"#0b62c4", "#c8500a", "#1a7f56", "#8250df",
                                      "#bf3989", "#9a6700", "#1b9aaa"};
static const char *const DASHES[] = {"none", "none", "2 4", "10 3", "8 3 2 3"};

CurveStyle chart_style(size_t index) {
    return (CurveStyle){.colour = COLOURS[index % COUNT_OF(COLOURS)],
                        .dashes = DASHES[index % COUNT_OF(DASHES)],
                        .width = index == 0 ? 3 : 1.75};
}

void chart_write_text(FILE *out, const char *text) {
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

double chart_x(double x) {
    return LEFT + INSET + (RIGHT - LEFT - 2 * INSET) * x;
}

double chart_y(double y) {
    return BOTTOM - (BOTTOM - TOP) * y;
}

void chart_draw_tick(FILE *out, double x, double value, const char *unit) {
    fprintf(out, "<path d='M%.1f %dv5' stroke='#8c959f'/>\n", chart_x(x), BOTTOM);
    fprintf(out, "<text x='%.1f' y='%d' text-anchor='middle' fill='#1f2328'>%.10g%s</text>\n", chart_x(x),
            BOTTOM + 19, value, unit);
}

void chart_write_stroke(FILE *out, CurveStyle style) {
    fprintf(out,
            " fill='none' stroke='%s' stroke-width='%g' stroke-dasharray='%s' stroke-linejoin='round'/>\n",
            style.colour, style.width, style.dashes);
}

void chart_draw_curve(FILE *out, const ChartPoint *points, size_t count, CurveStyle style) {
    fputs("<polyline points='", out);
    for (size_t i = 0; i < count; i++)
        fprintf(out, "%s%.1f,%.1f", i > 0 ? " " : "", chart_x(points[i].x), chart_y(points[i].y));
    fputc('\'', out);
    chart_write_stroke(out, style);
    for (size_t i = 0; count <= MOST_DOTS && i < count; i++)
        fprintf(out, "<circle cx='%.1f' cy='%.1f' r='%g' fill='%s'/>\n", chart_x(points[i].x),
                chart_y(points[i].y), style.width + 0.75, style.colour);
}

void chart_draw_legend_row(FILE *out, size_t row, size_t rows, const char *label, CurveStyle style) {
    double y = TOP + (double)row * fmin(LEGEND_ROW, (double)(PANEL_HEIGHT - TOP) / (double)rows);
    fprintf(out, "<path d='M%d %.1fh30'", LEGEND_LINE, y);
    chart_write_stroke(out, style);
    fprintf(out, "<text x='%d' y='%.1f' font-weight='bold' fill='%s'>", LEGEND_TEXT, y + 4, style.colour);
    chart_write_text(out, label);
    fputs("</text>\n", out);
}

void chart_draw_axes(FILE *out, const char *axis_title) {
    fprintf(out, "<text x='%d' y='%d' text-anchor='middle'>%s</text>\n", (LEFT + RIGHT) / 2, BOTTOM + 56,
            axis_title);
    for (int percent = 0; percent <= 100; percent += 20) {
        double y = chart_y(percent / 100.0);
        fprintf(out, "<path d='M%d %.1fH%d' stroke='%s'/>\n", LEFT, y, RIGHT,
                percent ? "#e6e9ed" : "#8c959f");
        fprintf(out, "<text x='%d' y='%.1f' text-anchor='end'>%d%%</text>\n", LEFT - 8, y + 4, percent);
    }
}

void chart_begin(FILE *out, size_t width, size_t height, const char *title) {
    fprintf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' width='%zu' height='%zu' viewBox='0 0 %zu %zu' role='img' "
        "font-family='Helvetica, Arial, sans-serif' font-size='13' fill='#57606a'>\n"
        "<title>%s</title>\n"
        "<rect width='100%%' height='100%%' fill='#fff'/>\n",
        width, height, width, height, title);
}
