/* The table of settings as data, for the code that walks it. */
#pragma once

#include "daemon/settings/kinds.h"

enum setting_reload { SETTING_FIXED, SETTING_LIVE };

struct setting {
    const char *name;
    size_t offset; /* in struct settings */
    size_t size;
    const struct kind *kind;
    const char *initial;
    const char *range;
    enum setting_reload reload;
    const char *help;
};

extern const struct setting setting_table[SETTING_COUNT];

/* The first setting in a group such as "rdma", or NULL. */
const struct setting *setting_in_group(const char *group);

/* The setting that an unknown name most likely stands for, or NULL if none is close to it. */
const struct setting *setting_suggest(const char *typed);

/* Returns NULL, and an error that may suggest a name, if there is no such setting. */
const struct setting *setting_find(const char *name, struct error *err);

/* Blanks around text do not count. On failure the value is undefined. */
enum status setting_assign(struct settings *settings, const struct setting *setting,
                           const char *text, int origin, struct error *err);

char *setting_format(const struct settings *settings, const struct setting *setting,
                     char out[SETTING_TEXT_SIZE]);

/* Puts the setting's name, and the place that gave its value, before the error. */
enum status setting_blame(const struct settings *settings, enum setting_id id, struct error *err);

/* Fails with a message that blames one setting. */
#define REFUSE(settings, field, err, ...)                                                          \
    (error_set((err), STATUS_INVALID, __VA_ARGS__),                                                \
     setting_blame((settings), SETTING_##field, (err)))
