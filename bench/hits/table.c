/* Derives the figures of `offload-bench hits` from the counts, and prints them as a table or as JSON. */
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "bench/hits/hits.h"
#include "io/base/basics.h"

/* The figures of one variant at one size. One that does not apply is NAN. */
typedef struct {
    double hit_rate, vram_hit_rate, swapped_share, gap_closed; /* from 0 to 1 */
    double misses, prefetched, wasted, bytes;                  /* for each decoded token */
    double tokens_per_second;
    double cpu_microseconds; /* for each token */
} HitFigures;

/* The gap lies between the misses of lru and belady, so it says nothing of a variant that avoids misses in
 * other ways than by evicting well. */
static double gap_closed(const HitReport *report, const Sweep *sweep, size_t index, size_t size) {
    const PolicyVariant *variant = &report->variants[index];
    if (!report->belady || variant->prefetch || variant->prefer_cached > 0)
        return NAN;
    double lru = (double)sweep_counts(sweep, (size_t)(report->lru - report->variants), size)->total.misses;
    double best =
        (double)sweep_counts(sweep, (size_t)(report->belady - report->variants), size)->total.misses;
    double own = (double)sweep_counts(sweep, index, size)->total.misses;
    return lru > best ? (lru - own) / (lru - best) : NAN;
}

/* A token waits for its misses. Prefetched experts are read during its arithmetic, as far as the disk has
 * time. */
static void forecast(const HitReport *report, const Sweep *sweep, const HitCounts *counts,
                     HitFigures *figures) {
    double missed_bytes = 0;
    double guessed_bytes = 0;
    for (uint32_t layer = 0; layer < sweep->header.layers; layer++) {
        const UseCounts *uses = &counts->layers[layer];
        double bytes = (double)sweep->expert_bytes[layer] / (double)sweep->decoded;
        missed_bytes += (double)uses->misses * bytes;
        guessed_bytes += (double)(uses->prefetched + uses->wasted) * bytes;
    }
    double speed = report->disk_bytes_per_second;
    double seconds = missed_bytes / speed + fmax(report->compute_seconds, guessed_bytes / speed);
    figures->bytes = missed_bytes + guessed_bytes;
    figures->tokens_per_second = seconds > 0 ? 1 / seconds : NAN;
}

static HitFigures find_figures(const HitReport *report, const Sweep *sweep, size_t index, size_t size) {
    const HitCounts *counts = sweep_counts(sweep, index, size);
    const UseCounts *total = &counts->total;
    double decoded = (double)sweep->decoded;
    HitFigures figures = {.hit_rate = counts_hit_rate(total),
                          .vram_hit_rate = (double)total->vram_hits / (double)total->uses,
                          .swapped_share = (double)total->swapped / (double)total->uses,
                          .gap_closed = gap_closed(report, sweep, index, size),
                          .misses = (double)total->misses / decoded,
                          .prefetched = (double)total->prefetched / decoded,
                          .wasted = (double)total->wasted / decoded,
                          .bytes = NAN,
                          .tokens_per_second = NAN,
                          .cpu_microseconds = NAN};
    if (sweep->expert_bytes)
        forecast(report, sweep, counts, &figures);
    if (report->variants[index].policy->method != EVICT_BY_FUTURE)
        figures.cpu_microseconds = counts->cpu_seconds * 1e6 / (double)sweep->tokens;
    return figures;
}

/* ---- The table ---- */

typedef struct {
    const char *title, *unit;
    double value;
    int decimals;
    bool shown;
} TableCell;

/* Prints the figures of one row, or with `titles` their columns' titles. */
static void print_cells(const HitReport *report, const Sweep *sweep, HitFigures figures, bool titles) {
    bool has_vram = sweep->counts[0].vram_slots > 0;
    bool has_bytes = sweep->expert_bytes != NULL;
    const TableCell cells[] = {
        {.title = "hit rate", .value = 100 * figures.hit_rate, .decimals = 1, .unit = "%", .shown = true},
        {.title = "in VRAM",
         .value = 100 * figures.vram_hit_rate,
         .decimals = 1,
         .unit = "%",
         .shown = has_vram},
        {.title = "misses/token", .value = figures.misses, .decimals = 1, .unit = "", .shown = true},
        {.title = "prefetched",
         .value = figures.prefetched,
         .decimals = 1,
         .unit = "",
         .shown = report->prefetch},
        {.title = "wasted", .value = figures.wasted, .decimals = 1, .unit = "", .shown = report->prefetch},
        {.title = "swapped",
         .value = 100 * figures.swapped_share,
         .decimals = 1,
         .unit = "%",
         .shown = report->prefer_cached},
        {.title = "MB/token", .value = figures.bytes / 1e6, .decimals = 1, .unit = "", .shown = has_bytes},
        {.title = "tokens/s",
         .value = figures.tokens_per_second,
         .decimals = 2,
         .unit = "",
         .shown = has_bytes},
        {.title = "gap closed",
         .value = 100 * figures.gap_closed,
         .decimals = 0,
         .unit = "%",
         .shown = report->belady != NULL},
        {.title = "CPU/token",
         .value = figures.cpu_microseconds,
         .decimals = 0,
         .unit = " us",
         .shown = true},
    };
    for (const TableCell *cell = cells; cell < cells + COUNT_OF(cells); cell++) {
        char text[32] = "-";
        if (!isnan(cell->value))
            snprintf(text, sizeof text, "%.*f%s", cell->decimals, cell->value, cell->unit);
        if (cell->shown)
            printf("  %*s", (int)strlen(cell->title), titles ? cell->title : text);
    }
    putchar('\n');
}

static void print_assumptions(const HitReport *report, const Sweep *sweep) {
    if (sweep->counts[0].vram_slots > 0)
        printf("Each cache has %u more slots in VRAM.\n", sweep->counts[0].vram_slots);
    if (!sweep->expert_bytes)
        return;
    printf("The speed is a forecast for a disk of %g GB/s", report->disk_bytes_per_second / 1e9);
    if (report->compute_seconds > 0)
        printf(" and %g tokens/s from memory.\n", 1 / report->compute_seconds);
    else
        puts(" alone; --resident-speed adds the arithmetic.");
}

static void print_layers(const HitReport *report, const Sweep *sweep, size_t size) {
    enum { LEAST_WIDTH = sizeof "100.0%" - 1 };
    printf("\nHit rate by layer with %u slots\n  layer", sweep_counts(sweep, 0, size)->slots);
    for (size_t index = 0; index < report->shown_count; index++)
        printf("  %*s", LEAST_WIDTH, report->variants[index].label);
    putchar('\n');
    for (uint32_t layer = 0; layer < sweep->header.layers; layer++) {
        printf("%7u", layer);
        for (size_t index = 0; index < report->shown_count; index++) {
            int width = (int)max_u64(strlen(report->variants[index].label), LEAST_WIDTH);
            printf("  %*.1f%%", width - 1,
                   100 * counts_hit_rate(&sweep_counts(sweep, index, size)->layers[layer]));
        }
        putchar('\n');
    }
}

void hits_print_table(const HitReport *report, const Sweep *sweep) {
    const TraceHeader *header = &sweep->header;
    printf("%s%s: %s, %u layers choosing %u of %u experts; %" PRIu64 " prompt and %" PRIu64
           " decoded tokens\n",
           sweep == report->sweeps ? "" : "\n", sweep->name, header->model, header->layers, header->top_k,
           header->experts, sweep->tokens - sweep->decoded, sweep->decoded);
    print_assumptions(report, sweep);
    int width = (int)strlen("policy");
    for (size_t index = 0; index < report->shown_count; index++)
        width = (int)max_u64(width, strlen(report->variants[index].label));
    printf("  slots   share  %-*s", width, "policy");
    print_cells(report, sweep, (HitFigures){0}, true);
    for (size_t size = 0; size < sweep->size_count; size++) {
        for (size_t index = 0; index < report->shown_count; index++) {
            if (index == 0)
                printf("%7u %6.1f%%", sweep_counts(sweep, 0, size)->slots, 100 * sweep_share(sweep, size));
            else
                printf("%15s", "");
            printf("  %-*s", width, report->variants[index].label);
            print_cells(report, sweep, find_figures(report, sweep, index, size), false);
        }
    }
    for (size_t size = 0; report->per_layer && size < sweep->size_count; size++)
        print_layers(report, sweep, size);
    fflush(stdout);
}

/* ---- JSON ---- */

static json_t *number_or_null(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

/* JSON is UTF-8, but file and model names need not be. In such a name, each byte beyond ASCII becomes '?'. */
static json_t *lenient_string(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char ascii[4096];
    size_t length = 0;
    for (; text[length] && length < sizeof ascii; length++)
        ascii[length] = text[length] & 0x80 ? '?' : text[length];
    return json_stringn(ascii, length);
}

static json_t *layer_hit_rates(const Sweep *sweep, const HitCounts *counts) {
    json_t *list = json_array();
    for (uint32_t layer = 0; layer < sweep->header.layers; layer++) {
        if (json_array_append_new(list, json_real(counts_hit_rate(&counts->layers[layer]))) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *describe(const HitReport *report, const Sweep *sweep, size_t index, size_t size) {
    const PolicyVariant *variant = &report->variants[index];
    const HitCounts *counts = sweep_counts(sweep, index, size);
    HitFigures figures = find_figures(report, sweep, index, size);
    // clang-format off
    return json_pack("{so so so sb sf sI sI sf sf sf sf sf sf sf so so so sI sI sI so so}",
                     "trace", lenient_string(sweep->path),
                     "model", lenient_string(sweep->header.model),
                     "policy", lenient_string(variant->policy->name),
                     "prefetch", variant->prefetch,
                     "prefer_cached", variant->prefer_cached,
                     "slots", (json_int_t)counts->slots,
                     "vram_slots", (json_int_t)counts->vram_slots,
                     "share", sweep_share(sweep, size),
                     "hit_rate", figures.hit_rate,
                     "vram_hit_rate", figures.vram_hit_rate,
                     "misses_per_token", figures.misses,
                     "prefetched_per_token", figures.prefetched,
                     "wasted_per_token", figures.wasted,
                     "swapped_share", figures.swapped_share,
                     "bytes_per_token", number_or_null(figures.bytes),
                     "decode_tok_s", number_or_null(figures.tokens_per_second),
                     "gap_closed", number_or_null(figures.gap_closed),
                     "decoded_tokens", (json_int_t)sweep->decoded,
                     "misses", (json_int_t)counts->total.misses,
                     "prompt_misses", (json_int_t)counts->prompt_misses,
                     "cpu_us_per_token", number_or_null(figures.cpu_microseconds),
                     "layer_hit_rates", report->per_layer ? layer_hit_rates(sweep, counts) : json_null());
    // clang-format on
}

Status hits_print_json(const HitReport *report) {
    json_t *list = json_array();
    bool whole = list != NULL;
    for (const Sweep *sweep = report->sweeps; sweep < report->sweeps + report->sweep_count; sweep++)
        for (size_t size = 0; size < sweep->size_count; size++)
            for (size_t index = 0; whole && index < report->shown_count; index++)
                whole = json_array_append_new(list, describe(report, sweep, index, size)) == 0;
    if (whole) {
        json_dumpf(list, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
        putchar('\n');
    }
    json_decref(list);
    return whole ? STATUS_OK : FAIL_NO_MEMORY();
}
