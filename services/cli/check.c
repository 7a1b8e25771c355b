#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/command/options.h"
#include "common/io/job_file.h"
#include "services/cli/commands.h"
#include "services/drill/drill.h"

struct check_arguments {
    const char *job_file;
    struct texts overrides;
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct check_arguments *arguments = state->input;
    if (key != OPTION_SET)
        return parse_operand(key, argument, state, &arguments->job_file);
    texts_add(&arguments->overrides, argument);
    return 0;
}

static const struct argp parser = {
    .options = (const struct argp_option[]){SET_OPTION, {0}},
    .parser = parse_option,
    .args_doc = "FILE.yaml",
    .doc =
        "Validates a job or a drill and prints the settings in effect, as a file of the same kind.",
    .help_filter = help_with_settings,
};

/* A step takes ceil(shares / workers) share times. */
static void note_balance(uint64_t shares, uint64_t workers) {
    if (workers > shares)
        printf("# Note: %" PRIu64 " workers outnumber %" PRIu64 " shares, so %" PRIu64
               " will compute nothing and stand by as hot spares.\n",
               workers, shares, workers - shares);
    else if (workers > 1 && divide_up(shares, workers - 1) >= 2 * divide_up(shares, workers))
        printf("# Note: with %" PRIu64 " shares on %" PRIu64 " workers, losing one doubles the "
               "step time until it is replaced. A spare worker avoids that.\n",
               shares, workers);
}

int command_check(int argc, char **argv) {
    struct check_arguments arguments = {0};
    argp_parse(&parser, argc, argv, 0, NULL, &arguments);
    if (drill_recognize(arguments.job_file)) {
        int status =
            drill_check(arguments.job_file, arguments.overrides.items, arguments.overrides.count);
        free(arguments.overrides.items);
        return status;
    }

    struct settings settings;
    struct error error;
    bool loaded = job_file_load(&settings, arguments.job_file, arguments.overrides.items,
                                arguments.overrides.count, &error);
    free(arguments.overrides.items);
    if (!loaded || !job_file_find_plugins(&settings, &error))
        return complain(EXIT_BAD_INPUT, &error);
    warn_of_deprecated_variables();

    char *text = settings_dump(&settings);
    fputs(text, stdout);
    free(text);
    note_balance(settings.batch.shares, settings_count_workers(&settings));
    return finish_output();
}
