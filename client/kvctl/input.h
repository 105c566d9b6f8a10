/* Reading a stream into a buffer that grows only as bytes really arrive. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "proto/base/error.h"

/* Zero it and set the file, which stays the caller's. */
struct input {
    FILE *file;
    uint8_t *data;
    size_t size;
    size_t capacity;
};

/* Replaces the contents with the next `most` bytes, or with fewer where the stream ends. */
enum status input_read(struct input *input, size_t most, struct error *err);
void input_release(struct input *input);

/* Reads the answer to a question that ends in "[y/N]". */
bool input_says_yes(FILE *file);
