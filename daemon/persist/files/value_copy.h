/* Copies part of a large value between its extent and a buffer in host memory. */
#pragma once

#include "daemon/store/store.h"
#include "proto/memory/gpu.h"

/*
 * The caller holds a pin on the extent. Only a value in GPU memory needs `gpu`, and only its copy
 * can fail. That copy blocks, so these are not for a worker that is serving.
 */
enum status value_copy_out(struct gpu *gpu, const struct extent *extent, uint32_t offset,
                           uint8_t *to, uint32_t size, struct error *err);
enum status value_copy_in(struct gpu *gpu, const struct extent *extent, uint32_t offset,
                          const uint8_t *from, uint32_t size, struct error *err);
