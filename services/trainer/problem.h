/* What went wrong, as one line for a person. */
#ifndef REKNIT_TRAINER_PROBLEM_H
#define REKNIT_TRAINER_PROBLEM_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

struct problem {
    char text[PATH_MAX + 512];
    bool bad_input; /* the user can put it right, by other files or settings */
};

#define SET_PROBLEM(problem, is_bad_input, ...)                                                    \
    ((problem)->bad_input = (is_bad_input),                                                        \
     (void)snprintf((problem)->text, sizeof(problem)->text, __VA_ARGS__), false)

/* For `return reject(problem, format, ...)`: both are false. */
#define reject(problem, ...) SET_PROBLEM(problem, true, __VA_ARGS__)
#define give_up(problem, ...) SET_PROBLEM(problem, false, __VA_ARGS__)

#endif
