/*
 * The memory behind a buffer. A process has one backing for each such range, however many handles
 * have it as a buffer, so that they share its descriptor and its registrations with NICs.
 *
 * Threads: any. A child of fork() starts with none, and may only release those that it inherited.
 */
#pragma once

#include "client/lib/link/link.h"

/* New memory: on the GPU with the ordinal *device, or on the host if device is NULL. */
enum status backing_allocate(const int *device, size_t size, struct exposed **out,
                             struct error *err);

/* The backing that holds the caller's memory, which is a new one unless another handle has it. */
enum status backing_adopt(void *address, size_t size, struct exposed **out, struct error *err);

/* The last release ends the registrations, and frees memory that backing_allocate() made. */
void backing_release(struct exposed *exposed);
