/* The parts of the benchmarks' SVG charts. A chart is a panel of curves against an axis from 0 to 100%, with
 * a legend beside it. Curves differ in dash as well as colour. */
#ifndef BENCH_CHART_H
#define BENCH_CHART_H

#include <stdio.h>

/* All are in pixels. */
enum {
    PANEL_HEIGHT = 440,
    CAPTION_HEIGHT = 22,
    LEFT = 64,
    RIGHT = 640,
    TOP = 68,
    BOTTOM = PANEL_HEIGHT - 70,
    INSET = 16, /* between the plot's sides and the curves' ends */
    TICK_WIDTH = 44,
    LEGEND_LINE = RIGHT + 16,
    LEGEND_TEXT = LEGEND_LINE + 38,
    LEGEND_ROW = 19,
    LETTER_WIDTH = 8, /* a little more than the font's mean */
};

typedef struct {
    const char *colour, *dashes;
    double width;
} CurveStyle;

/* Both run from 0 to 1 across the plot. */
typedef struct {
    double x, y;
} ChartPoint;

/* Writes the opening of the SVG. The caller closes it. */
void chart_begin(FILE *out, size_t width, size_t height, const char *title);
/* Writes any text so that it stays text. */
void chart_write_text(FILE *out, const char *text);
/* These turn a point's coordinates into pixels. */
double chart_x(double x);
double chart_y(double y);
/* Draws the lines of the percentages, and the title of the horizontal axis. */
void chart_draw_axes(FILE *out, const char *axis_title);
void chart_draw_tick(FILE *out, double x, double value, const char *unit);
/* Returns the style of a curve by its number. The first is the boldest. */
CurveStyle chart_style(size_t index);
/* Ends a path or a polyline with the attributes of this style. */
void chart_write_stroke(FILE *out, CurveStyle style);
void chart_draw_curve(FILE *out, const ChartPoint *points, size_t count, CurveStyle style);
void chart_draw_legend_row(FILE *out, size_t row, size_t rows, const char *label, CurveStyle style);

#endif
