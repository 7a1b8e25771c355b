#include <string.h>

#include "common/report/parts.h"

static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* A parser would turn a plain tab or newline in an attribute into a space. */
static void print_text(FILE *out, const char *text) {
    for (; *text; text++)
        if (strchr("<>&\"\t\n", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
}

static void print_attribute(FILE *out, const char *name, const char *text) {
    fprintf(out, " %s=\"", name);
    print_text(out, text);
    fputc('"', out);
}

static bool has_status(const json_t *check, const char *status) {
    return strcmp(text_at(check, "status"), status) == 0;
}

static void print_check(FILE *out, const json_t *verdict, const json_t *check) {
    const char *detail = text_at(check, "detail"), *replay = text_at(verdict, "replay");
    fputs("    <testcase", out);
    print_attribute(out, "classname", text_at(verdict, "name"));
    print_attribute(out, "name", text_at(check, "name"));
    if (has_status(check, "passed")) {
        fputs("><system-out>", out);
        print_text(out, detail);
        fputs("</system-out>", out);
    } else if (has_status(check, "skipped")) {
        fputs("><skipped", out);
        print_attribute(out, "message", detail);
        fputs("/>", out);
    } else {
        fputs("><failure", out);
        print_attribute(out, "message", detail);
        fputc('>', out);
        print_text(out, detail);
        fputs(*replay ? "\nTo replay it: " : "", out);
        print_text(out, replay);
        fputs("</failure>", out);
    }
    fputs("</testcase>\n", out);
}

void report_print_junit(FILE *out, const json_t *verdict) {
    const json_t *checks = json_object_get(verdict, "checks");
    size_t count = json_array_size(checks), passed = 0, skipped = 0;
    for (size_t i = 0; i < count; i++) {
        passed += has_status(json_array_get(checks, i), "passed");
        skipped += has_status(json_array_get(checks, i), "skipped");
    }
    fputs("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite", out);
    print_attribute(out, "name", text_at(verdict, "name"));
    fprintf(out, " tests=\"%zu\" failures=\"%zu\" errors=\"0\" skipped=\"%zu\" time=\"%.3f\">\n",
            count, count - passed - skipped, skipped,
            json_number_value(json_object_get(verdict, "seconds")));
    for (size_t i = 0; i < count; i++)
        print_check(out, verdict, json_array_get(checks, i));
    fputs("  </testsuite>\n</testsuites>\n", out);
}
