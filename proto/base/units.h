/* Sizes, counts, times and CPU lists as users type them. Errors name the text and the forms. */
#pragma once

#include <sched.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/base/error.h"

enum { UNITS_TEXT_SIZE = 32 };

/* "64", "4G", "4Gi", "4 GiB", "1.5m": powers of 1024. Counts take the same forms. */
enum status units_parse_size(const char *text, uint64_t *size, struct error *err);

/* "250ms", "10s", "5m", "2h", "1d"; a bare number is seconds. */
enum status units_parse_time(const char *text, uint64_t *ms, struct error *err);

/* "0-3,8". */
enum status units_parse_cpus(const char *text, cpu_set_t *cpus, struct error *err);

/* The shortest exact form, which units_parse_size() reads back: "608M". Returns out. */
char *units_format_size(char out[UNITS_TEXT_SIZE], uint64_t size);

/* The same for units_parse_time(): "90s". Returns out. */
char *units_format_time(char out[UNITS_TEXT_SIZE], uint64_t ms);

/* A rounded form for people: "1.5 GiB". Returns out. */
char *units_format_bytes(char out[UNITS_TEXT_SIZE], uint64_t size);
