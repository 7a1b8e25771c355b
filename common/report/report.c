/* Gathers the page's data, and writes the files. */
#include "common/report/report.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/files.h"
#include "common/io/history_parts.h"
#include "common/report/parts.h"
#include "common/report/text.h"

#define MAX_VERDICT_TEXT_BYTES (64 * KIB)
#define MAX_LABEL_BYTES 300
#define MAX_LIVE_HISTORY_BYTES (2 * MIB) /* that are parsed, apart from events */

/* make/report.mk has this object depend on the files. */
#define EMBED(symbol, file)                                                                        \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"common/report/page/" file "\"\n"         \
            ".byte 0\n.popsection");                                                               \
    extern const char(symbol)[] __attribute__((visibility("hidden")))

EMBED(page_html, "page.html");
EMBED(page_style, "page.css");
EMBED(page_chart_script, "chart.js");
EMBED(page_timeline_script, "timeline.js");
EMBED(page_script, "page.js");
EMBED(page_live_script, "live.js");

/* ---- The data */

static json_t *describe_run(const struct timeline *run, const char *directory) {
    json_int_t step = 0, plans = 0, workers = 0;
    const struct event *end = NULL;
    for (size_t i = 0; i < run->count; i++) {
        const struct event *event = &run->events[i];
        if (event->kind == EVENT_COMMIT || event->kind == EVENT_RESUME)
            step = event->step;
        if (event->kind == EVENT_SWAP || event_ends_job(event))
            end = event_ends_job(event) ? event : NULL;
        plans += event->kind == EVENT_PLAN;
        workers =
            MAX(workers, (json_int_t)json_array_size(json_object_get(event->line, "workers")));
    }
    char *path = realpath(directory, NULL);
    const char *name = basename(path ? path : directory);
    json_t *description =
        json_pack("{so sf sf sI sI sI sO? sI}", "name", report_text(name, strlen(name)), "start",
                  run->count ? run->events[0].time : 0, "seconds",
                  run->count ? page_time(run, run->events[run->count - 1].time) : 0, "step", step,
                  "generations", plans, "most_workers", workers, "end", end ? end->line : NULL,
                  "damaged_lines", (json_int_t)run->damaged_lines);
    free(path);
    return description;
}

static json_t *page_data(const struct timeline *run, const struct timeline *reference,
                         const json_t *verdict, const char *directory) {
    json_t *whole = json_pack("{ss so so so so so so so so?}", "release", REKNIT_RELEASE, "run",
                              describe_run(run, directory), "pace", report_pace(run), "lanes",
                              report_lanes(run), "faults", report_faults(run, verdict), "swaps",
                              report_swaps(run), "marks", report_marks(run), "progress",
                              report_progress(run), "metric", report_metric(run, reference));
    json_t *data = report_clean(whole, MAX_LABEL_BYTES);
    json_decref(whole);
    json_t *summary = verdict ? json_deep_copy(verdict) : json_null();
    json_object_del(summary, "faults");
    json_object_set_new(data, "verdict", summary);
    return data;
}

/* ---- The files */

/* Only a '<' can end a script element or open a comment in it, and JSON has one only in a string.
 */
static int print_inert(const char *json, size_t bytes, void *out) {
    for (size_t i = 0; i < bytes; i++)
        if (json[i] == '<')
            fputs("\\u003c", out);
        else
            fputc(json[i], out);
    return 0;
}

/* Prints the template up to the placeholder, and returns what follows that. */
static const char *print_until(FILE *out, const char *template, const char *placeholder) {
    const char *found = strstr(template, placeholder);
    fwrite(template, 1, found - template, out);
    return found + strlen(placeholder);
}

static void print_page(FILE *out, const json_t *data) {
    bool is_live = json_is_true(json_object_get(data, "live"));
    const char *rest = print_until(out, page_html, "{{connect}}");
    fputs(is_live ? "'self'" : "'none'", out);
    rest = print_until(out, rest, "{{style}}");
    fputs(page_style, out);
    rest = print_until(out, rest, "{{data}}");
    json_dump_callback(data, print_inert, out, JSON_COMPACT | JSON_REAL_PRECISION(12));
    rest = print_until(out, rest, "{{script}}");
    fprintf(out, "%s%s%s%s%s", page_chart_script, page_timeline_script, page_script,
            is_live ? page_live_script : "", rest);
}

static bool write_file(const char *directory, const char *name,
                       void (*print)(FILE *, const json_t *), const json_t *value,
                       struct error *error) {
    char *path = file_path(directory, name), *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (out)
        print(out, value);
    bool written = out && fclose(out) == 0 ? file_replace(path, text, bytes, error)
                                           : fail_errno(error, "cannot write %s", path);
    free(text);
    free(path);
    return written;
}

bool report_write(const char *run_directory, const char *reference_directory, const json_t *verdict,
                  const char *out_directory, struct error *error) {
    json_t *clean = report_clean(verdict, MAX_VERDICT_TEXT_BYTES), *data = NULL;
    struct timeline run = {0}, reference = {0};
    /* CI gets its verdict even if a history cannot be read. */
    if ((!clean || write_file(out_directory, JUNIT_FILE, report_print_junit, clean, error)) &&
        timeline_load(&run, run_directory, error) &&
        (!reference_directory || timeline_load(&reference, reference_directory, error)))
        data = page_data(&run, &reference, clean, run_directory);
    bool written = data && write_file(out_directory, PAGE_FILE, print_page, data, error);
    json_decref(data);
    json_decref(clean);
    timeline_release(&run);
    timeline_release(&reference);
    return written;
}

bool report_print_live(FILE *out, const char *run_directory, struct error *error) {
    uint64_t stride = thinning_stride(history_bytes(run_directory), MAX_LIVE_HISTORY_BYTES);
    struct timeline run;
    bool loaded = timeline_load_thinned(&run, run_directory, stride, error);
    if (loaded) {
        json_t *data = page_data(&run, &(struct timeline){0}, NULL, run_directory);
        json_object_set_new(data, "live", json_true());
        print_page(out, data);
        json_decref(data);
    }
    timeline_release(&run);
    return loaded;
}
