/* From a file that people type to libconfig's tree, in which every value is a string. */
#pragma once

#include <libconfig.h>

#include "daemon/settings/prepare.h"

enum { SYNTAX_NAME_SIZE = 128 };

/* `what` is "settings" or "users". The caller frees the text. */
enum status syntax_read_file(const char *path, const char *what, struct bytes *text,
                             struct error *err);

/* On success the caller destroys the config. `path` is only for messages. */
enum status syntax_parse(config_t *config, const char *path, struct bytes text, enum syntax syntax,
                         struct error *err);

/* "rdma.port" for the node port in the group rdma. group is "" at the top. Returns name. */
char *syntax_name(char name[SYNTAX_NAME_SIZE], const char *group, const config_setting_t *node);

/* Puts "FILE:LINE" before the error, and returns its status. */
enum status syntax_blame(const char *path, int line, struct error *err);
