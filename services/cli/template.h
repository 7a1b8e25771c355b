#ifndef REKNIT_CLI_TEMPLATE_H
#define REKNIT_CLI_TEMPLATE_H

/* Replaces each ${NAME} whose name is in `pairs` (NAME, VALUE, ..., NULL), and keeps all other
 * text. The caller frees the result. */
char *template_expand(const char *template, const char *const *pairs);

#endif
