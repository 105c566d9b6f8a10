/* The users that auth.users_file lists. */
#pragma once

#include "proto/auth/secret.h"
#include "proto/base/limits.h"

enum { USERS_MOST = 256, USER_MAX_PREFIX = 256 };

/* What a user may do. */
struct rule {
    bool read_only;
    uint32_t prefix_size;
    uint8_t prefix[USER_MAX_PREFIX]; /* with which all its keys start; the rest is zeros */
};

struct listed_user {
    char name[WIRE_NAME_SIZE];
    int line;
    struct secret_pair secrets;
    struct rule rule;
};

struct user_list {
    uint32_t count;
    struct listed_user items[USERS_MOST];
};

/* Reads the users' secrets too. Errors start with "FILE:LINE:" where a line is at fault. */
enum status user_list_load(struct user_list *list, const char *path, struct error *err);

/* The same for the file's text. With `read_secret`, a test can do without the secrets' files. */
enum status user_list_parse(struct user_list *list, const char *path, struct bytes text,
                            enum status (*read_secret)(struct secret *, const char *,
                                                       struct error *),
                            struct error *err);

/* NULL if there is no such user. */
const struct listed_user *user_list_find(const struct user_list *list, const char *name);
