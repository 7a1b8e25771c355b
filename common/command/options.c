#include "common/command/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/settings/settings.h"

void texts_add(struct texts *texts, const char *text) {
    texts->items = reserve(texts->items, &texts->capacity, texts->count + 2, sizeof *texts->items);
    texts->items[texts->count++] = text;
}

void texts_add_pair(struct texts *texts, const char *name, const char *value) {
    texts_add(texts, name);
    texts_add(texts, value);
}

void texts_add_all(struct texts *texts, const struct texts *more) {
    for (size_t i = 0; i < more->count; i++)
        texts_add(texts, more->items[i]);
}

error_t parse_operand(int key, const char *argument, struct argp_state *state,
                      const char **operand) {
    if (key == ARGP_KEY_NO_ARGS)
        argp_usage(state);
    if (key != ARGP_KEY_ARG)
        return ARGP_ERR_UNKNOWN;
    if (*operand)
        argp_error(state, "unexpected argument '%s'", argument);
    *operand = argument;
    return 0;
}

error_t parse_operand_and_command(int key, const char *argument, struct argp_state *state,
                                  const char **operand, struct texts *command) {
    if (key == ARGP_KEY_ARG && !state->quoted && *operand)
        argp_error(state, "unexpected argument '%s': a worker's command must follow `--`",
                   argument);
    if (key != ARGP_KEY_ARG || !state->quoted)
        return parse_operand(key, argument, state, operand);
    texts_add(command, argument);
    return 0;
}

static void print_settings_help(void) {
    char *help = settings_help();
    printf("\n%s", help);
    free(help);
}

/* The text is laid out already and argp would wrap it again, so it follows when argp exits. */
char *help_with_settings(int key, const char *text, void *input) {
    (void)input;
    if (key == ARGP_KEY_HELP_EXTRA)
        atexit(print_settings_help);
    return (char *)text;
}

void warn_of_deprecated_variables(void) {
    char *warnings = settings_deprecations((const char *const *)environ);
    fputs(warnings, stderr);
    free(warnings);
}

int complain(enum exit_status status, const struct error *error) {
    fprintf(stderr, "reknit: %s\n", error->text);
    return status;
}

int finish_output(void) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return EXIT_OK;
    struct error error;
    error_set_errno(&error, "cannot write the output");
    return complain(EXIT_TOOL_FAILED, &error);
}
