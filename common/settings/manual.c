/* The table of settings, for people to read. */
#include <stdio.h>
#include <string.h>

#include "common/settings/printout.h"
#include "common/settings/table.h"

enum { HELP_COLUMNS = 79, HELP_INDENT = 6 };

static const char *scope_name(enum setting_scope scope) {
    return scope == SCOPE_FIXED ? "fixed" : scope == SCOPE_LIVE ? "live" : "host";
}

static const char *default_text(const struct setting *setting) {
    return !setting->initial ? "unset" : *setting->initial ? setting->initial : "\"\"";
}

static struct phrase allowed_values(const struct setting *setting) {
    struct phrase least = scalar_spell_whole(setting->least, setting->measure);
    struct phrase most = scalar_spell_whole(setting->most, setting->measure);
    struct phrase allowed;
    switch (setting->type) {
    case TYPE_WHOLE:
        snprintf(allowed.text, sizeof allowed.text, "%s to %s", least.text, most.text);
        return allowed;
    case TYPE_REAL:
        return (struct phrase){"0 or more"};
    case TYPE_FRACTION:
        return (struct phrase){"0 to below 1"};
    case TYPE_BOOLEAN:
        return (struct phrase){"true or false"};
    case TYPE_CHOICE:
        return scalar_spell_choices(setting->choices);
    case TYPE_PATH:
        return (struct phrase){"a path"};
    case TYPE_WIDTHS:
        snprintf(allowed.text, sizeof allowed.text, "up to %d numbers, %s to %s", MAX_HIDDEN_LAYERS,
                 least.text, most.text);
        return allowed;
    case TYPE_CAPS:
        snprintf(allowed.text, sizeof allowed.text, "%s to %s, or up to %d such", least.text,
                 most.text, MAX_BUCKET_CAPS);
        return allowed;
    case TYPE_PATTERNS:
        snprintf(allowed.text, sizeof allowed.text, "up to %d patterns", MAX_IGNORE_PATTERNS);
        return allowed;
    case TYPE_RULES:
        snprintf(allowed.text, sizeof allowed.text, "up to %d of {match: PATTERN, policy: POLICY}",
                 MAX_BUFFER_RULES);
        return allowed;
    default:
        snprintf(allowed.text, sizeof allowed.text, "text, up to %s bytes", most.text);
        return allowed;
    }
}

static void print_wrapped(struct printout *out, const char *text) {
    while (*text) {
        size_t length = strlen(text);
        if (length > HELP_COLUMNS - HELP_INDENT)
            for (length = HELP_COLUMNS - HELP_INDENT; text[length] != ' ';)
                length--;
        printout_add(out, "%*s%.*s\n", HELP_INDENT, "", (int)length, text);
        text += length + (text[length] == ' ');
    }
}

char *settings_help(void) {
    struct printout out = {0};
    printout_add(
        &out,
        "Settings, with their defaults. The job file, then %s and the\n"
        "like, then --set KEY=VALUE each win over what came before. A fixed setting\n"
        "never changes, a live one can be reloaded, and a host one may differ by host.\n\n",
        setting_variable("workers.count").text);
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        printout_add(&out, "%s  %s = %s (%s; %s)\n", setting_opens_section(setting) ? "\n" : "",
                     setting->key, default_text(setting), scope_name(setting->scope),
                     allowed_values(setting).text);
        print_wrapped(&out, setting->help);
    }
    return out.text;
}

char *settings_markdown(void) {
    static const char HEAD[] =
        "| Key | Default | Values | Scope | Meaning |\n|---|---|---|---|---|";
    struct printout out = {0};
    printout_add(&out, "### Top level\n\n%s\n", HEAD);
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        if (setting_opens_section(setting))
            printout_add(&out, "\n### %.*s\n\n%s\n", (int)setting_section_length(setting),
                         setting->key, HEAD);
        const char *tick = setting->initial ? "`" : "";
        printout_add(&out, "| `%s` | %s%s%s | %s | %s | %s |\n", setting->key, tick,
                     default_text(setting), tick, allowed_values(setting).text,
                     scope_name(setting->scope), setting->help);
    }
    return out.text;
}
