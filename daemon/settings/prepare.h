/*
 * Makes a settings file, as people really save one, safe for libconfig.
 *
 * libconfig 1.5 wraps large integers, drops the rest of a file after an unclosed comment or quote,
 * joins neighbouring strings, and can exit on @include. So it is given text with no comments, in
 * which every value is one closed string. Each line keeps its number.
 */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/error.h"

/* libconfig allows no dot in a name, so "rdma.port = 1" reaches it with this in the dot's place. */
#define PREPARED_DOT '*'

enum syntax { SYNTAX_PLAIN_LISTS, SYNTAX_LISTS_OF_GROUPS /* as well as those */ };

/* On success the caller frees *prepared. On failure *line is the line at fault. */
enum status settings_prepare(struct bytes text, enum syntax syntax, char **prepared, int *line,
                             struct error *err);
