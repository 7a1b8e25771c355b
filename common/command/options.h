/* What the commands share in reading their arguments and in giving up. */
#ifndef REKNIT_COMMAND_OPTIONS_H
#define REKNIT_COMMAND_OPTIONS_H

#include <argp.h>

#include "common/base/error.h"

enum option_key {
    OPTION_SET = 256, /* above every character, so none has a short form */
    OPTION_DIR,
    OPTION_JOIN,
    OPTION_JSON,
    OPTION_OWN, /* the first of those that only one command has */
};

#define SET_OPTION                                                                                 \
    { "set", OPTION_SET, "KEY=VALUE", 0, "Override a setting; may be repeated", 0 }
#define JSON_OPTION                                                                                \
    { "json", OPTION_JSON, NULL, 0, "Print one JSON object", 0 }

/* A list of borrowed strings that ends with NULL once it has any. Free `items`. */
struct texts {
    const char **items;
    size_t count, capacity;
};

void texts_add(struct texts *texts, const char *text);
void texts_add_pair(struct texts *texts, const char *name, const char *value);
void texts_add_all(struct texts *texts, const struct texts *more);

/* The end of an argp parser whose command takes exactly one operand. */
error_t parse_operand(int key, const char *argument, struct argp_state *state,
                      const char **operand);
/* The same for [OPERAND] [-- COMMAND...], with ARGP_IN_ORDER. At least one must be given. */
error_t parse_operand_and_command(int key, const char *argument, struct argp_state *state,
                                  const char **operand, struct texts *command);
/* An argp help filter that ends --help with every setting. */
char *help_with_settings(int key, const char *text, void *input);

void warn_of_deprecated_variables(void);
/* Prints the error as one line, and returns `status`. */
int complain(enum exit_status status, const struct error *error);
/* EXIT_OK, unless what was printed could not be written. */
int finish_output(void);

#endif
