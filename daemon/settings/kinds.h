/* A kind parses, checks and formats one type of setting. Its text is what -o takes. */
#pragma once

#include "daemon/settings/settings.h"

enum { SETTING_TEXT_SIZE = 8192 };

/* How a value is printed. BARE leaves the quotes off numbers, true and false. */
enum spelling { SPELLING_STRING, SPELLING_BARE, SPELLING_LIST };

struct kind {
    /* value starts zeroed, and out empty. text is shorter than SETTING_TEXT_SIZE. */
    enum status (*parse)(const char *range, const char *text, void *value, struct error *err);
    void (*format)(const char *range, const void *value, char out[SETTING_TEXT_SIZE]);
    enum spelling spelling;
    bool takes_list;
};

extern const struct kind size_kind, count_kind, number_kind, mode_kind, choice_kind, flag_kind,
    text_kind, name_kind, duration_kind, cpus_kind, endpoints_kind, urls_kind, members_kind,
    devices_kind;

/* Copies size bytes of text without the blanks around them. size is below SETTING_TEXT_SIZE. */
char *copy_trimmed(char out[SETTING_TEXT_SIZE], const char *text, size_t size);
