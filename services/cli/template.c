#include "services/cli/template.h"

#include <string.h>

#include "common/base/basics.h"

/* The pair whose placeholder the text begins with, or NULL. */
static const char *const *find_placeholder(const char *text, const char *const *pairs) {
    for (; *pairs && strncmp(text, "${", 2) == 0; pairs += 2)
        if (strncmp(text + 2, *pairs, strlen(*pairs)) == 0 && text[2 + strlen(*pairs)] == '}')
            return pairs;
    return NULL;
}

char *template_expand(const char *template, const char *const *pairs) {
    size_t length = 0, capacity = 0;
    char *result = reserve(NULL, &capacity, strlen(template) + 1, 1);
    while (*template) {
        const char *const *pair = find_placeholder(template, pairs);
        size_t bytes = pair ? strlen(pair[1]) : 1;
        result = reserve(result, &capacity, length + bytes + 1, 1);
        memcpy(result + length, pair ? pair[1] : template, bytes);
        length += bytes;
        template += pair ? strlen("${}") + strlen(pair[0]) : 1;
    }
    return result;
}
