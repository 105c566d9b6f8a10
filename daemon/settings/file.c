#include <stdlib.h>

#include "daemon/settings/syntax.h"
#include "daemon/settings/table.h"

/* Gives a list the form that -o takes. What does not fit is long enough to be refused. */
static const char *join_list(const config_setting_t *list, char out[SETTING_TEXT_SIZE + 1])
{
    out[0] = '\0';
    for (int i = 0; i < config_setting_length(list); i++) {
        size_t used = strlen(out);
        snprintf(out + used, SETTING_TEXT_SIZE + 1 - used, "%s%s", i > 0 ? "," : "",
                 config_setting_get_string_elem(list, i));
    }
    return out;
}

static enum status read_value(struct settings *settings, const char *name,
                              const config_setting_t *node, struct error *err)
{
    int line = (int)config_setting_source_line(node);
    const struct setting *setting = setting_find(name, err);
    char joined[SETTING_TEXT_SIZE + 1];

    if (!setting)
        return syntax_blame(settings->file, line, err);
    int earlier = settings->origins[setting - setting_table];
    if (earlier > 0)
        error_set(err, STATUS_INVALID, "%s is already set on line %d; keep one", name, earlier);
    else if (config_setting_is_group(node))
        error_set(err, STATUS_INVALID, "%s takes a value, not a group", name);
    else if (!config_setting_is_array(node))
        return setting_assign(settings, setting, config_setting_get_string(node), line, err);
    else if (setting->kind->takes_list)
        return setting_assign(settings, setting, join_list(node, joined), line, err);
    else
        error_set(err, STATUS_INVALID, "%s takes one value, not a list", name);
    return syntax_blame(settings->file, line, err);
}

static enum status read_group(struct settings *settings, const char *group,
                              const config_setting_t *parent, struct error *err)
{
    char name[SYNTAX_NAME_SIZE];

    for (int i = 0; i < config_setting_length(parent); i++) {
        const config_setting_t *node = config_setting_get_elem(parent, (unsigned)i);
        syntax_name(name, group, node);
        if (read_value(settings, name, node, err))
            return err->status;
    }
    return STATUS_OK;
}

/* A misspelt group is named together with its first setting, which makes the better guess. */
static enum status refuse_group(struct settings *settings, const char *group,
                                const config_setting_t *node, struct error *err)
{
    char name[SYNTAX_NAME_SIZE];

    if (config_setting_length(node) == 0 || setting_find(group, err))
        return read_value(settings, group, node, err);
    syntax_name(name, group, config_setting_get_elem(node, 0));
    setting_find(name, err);
    return syntax_blame(settings->file, (int)config_setting_source_line(node), err);
}

static enum status read_root(struct settings *settings, const config_setting_t *root,
                             struct error *err)
{
    enum status status = STATUS_OK;
    char name[SYNTAX_NAME_SIZE];

    for (int i = 0; status == STATUS_OK && i < config_setting_length(root); i++) {
        const config_setting_t *node = config_setting_get_elem(root, (unsigned)i);
        syntax_name(name, "", node);
        if (!config_setting_is_group(node))
            status = read_value(settings, name, node, err);
        else if (setting_in_group(name))
            status = read_group(settings, name, node, err);
        else
            status = refuse_group(settings, name, node, err);
    }
    return status;
}

enum status settings_parse(struct settings *settings, const char *file, struct bytes text,
                           struct error *err)
{
    config_t config;

    settings->file = file;
    if (syntax_parse(&config, file, text, SYNTAX_PLAIN_LISTS, err))
        return err->status;
    enum status status = read_root(settings, config_root_setting(&config), err);
    config_destroy(&config);
    return status;
}

static enum status read_file(struct settings *settings, const char *path, struct error *err)
{
    struct bytes text;

    if (syntax_read_file(path, "settings", &text, err))
        return err->status;
    enum status status = settings_parse(settings, path, text, err);
    free((void *)text.data);
    return status;
}

enum status settings_load(struct settings *settings, const struct settings_source *source,
                          struct error *err)
{
    settings_init(settings);
    if (source->file && read_file(settings, source->file, err))
        return err->status;
    for (size_t i = 0; i < source->option_count; i++) {
        if (settings_override(settings, source->options[i], err))
            return err->status;
    }
    return settings_finish(settings, err);
}
